"""Many exposures in one command."""

import sys
import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..exceptions import SkySubtractionError, SkySubtractionWarning
from ..io.fitsfile import FitsFile
from . import options
from .terminal import escape_text, print_line

Clean = Callable[[str, str, Namespace], tuple[str, str]]  # returns the verdict, and a line
Job = tuple[Path, Path]
PATHS = ("mask", "model", "throughput")


class Outcome(NamedTuple):
    """What became of one file."""

    status: str
    seconds: float
    detail: str
    verdict: str = ""


def read_card(output: Path, card: str = "SKYAOPTS") -> str | None:
    """Return the digest of what went into ``output``, or another card, if it is a whole file."""
    try:
        return FitsFile(output).headers[0].get(card)
    except SkySubtractionError:
        return None


def is_done(path: Path, output: Path, args: Namespace) -> bool:
    """Return whether an earlier run has made ``output``; one made otherwise is an error."""
    if args.overwrite or not (digest := read_card(output)):
        return False
    if digest != options.compute_digest(path, args):
        raise SkySubtractionError(
            f"{output} was made with other options, or from another input, mask, model or "
            "offset sky; use another directory, or --overwrite."
        )
    return True


def _try_file(clean_function: Clean, path: Path, output: Path, args: Namespace) -> Outcome:
    start, verdict = time.perf_counter(), ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SkySubtractionWarning)
        try:
            if is_done(path, output, args):
                return Outcome("skipped", 0, "already done", read_card(output, "SKYAVERD") or "")
            status, (verdict, detail) = "cleaned", clean_function(str(path), str(output), args)
        except Exception as error:  # whatever is wrong with one file must not stop the rest
            status, detail = (
                "FAILED",
                str(error) if isinstance(error, SkySubtractionError) else repr(error),
            )
    notes = [str(item.message) for item in caught if item.category is SkySubtractionWarning]
    return Outcome(status, time.perf_counter() - start, " ".join([detail, *notes]), verdict)


def execute_tasks[R](
    tasks: Sequence[Callable[[Namespace], R]], args: Namespace
) -> Iterator[R | BaseException]:
    """Yield what each task returns, here or on a cluster. There, it may be what it raised."""
    if not args.scheduler:
        yield from (task(args) for task in tasks)
        return
    try:
        from distributed import Client
    except ImportError:
        raise SkySubtractionError(
            "--scheduler needs the 'distributed' package: pip install distributed."
        ) from None
    # Workers have their own working directories.
    absolute_paths = {
        name: getattr(args, name) and str(Path(getattr(args, name)).absolute()) for name in PATHS
    }
    offsets = [str(Path(path).absolute()) for path in args.offset_sky or ()]
    args = Namespace(**vars(args) | absolute_paths | {"offset_sky": offsets})
    try:
        client = Client(args.scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SkySubtractionError(
            f"Cannot reach the scheduler at {args.scheduler}: {error}"
        ) from None
    with client:
        for future in [client.submit(task, args, pure=False) for task in tasks]:
            yield future.exception() or future.result()


def plan_jobs(args: Namespace) -> list[Job]:
    """Make the output directory, and return each input with its output."""
    paths, output_directory = (
        list(dict.fromkeys(Path(path).absolute() for path in args.inputs)),
        Path(args.output_dir).absolute(),
    )
    # Astropy reads the old .Z format, but nothing writes it.
    names = [path.name.removesuffix(".Z") for path in paths]
    name, max_count = Counter(names).most_common(1)[0]
    if max_count > 1:
        raise SkySubtractionError(
            f"{max_count} inputs are named {name}, and would share one output."
        )
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SkySubtractionError(f"Cannot write in {args.output_dir}: {error.strerror}.") from None
    return [(path, output_directory / name) for path, name in zip(paths, names, strict=True)]


def run_jobs(clean_functions: Sequence[Clean], jobs: list[Job], args: Namespace) -> int:
    """Clean every input, each with its own function; return 1 if any failed."""
    tasks = [
        partial(_try_file, clean, *job) for clean, job in zip(clean_functions, jobs, strict=True)
    ]
    paths, outcomes = [path for path, _ in jobs], []
    for task_result in execute_tasks(tasks, args):
        outcome = (
            task_result
            if isinstance(task_result, Outcome)
            else Outcome("FAILED", 0, repr(task_result))
        )
        outcomes.append(outcome)
        print_line(
            f"[{len(outcomes)}/{len(jobs)}] {paths[len(outcomes) - 1].name}: {outcome.status}",
            file=sys.stderr,
        )

    names = [escape_text(path.name) for path in paths]
    width = max(4, *map(len, names))
    print_line(f"{'File':<{width}}  Status   Verdict  Seconds  Detail")
    for name, (status, seconds, detail, verdict) in zip(names, outcomes, strict=True):
        print_line(f"{name:<{width}}  {status:<7}  {verdict:<7}  {seconds:7.1f}  {detail}")
    counts = Counter(outcome.status for outcome in outcomes)
    print_line(
        f"{counts['cleaned']} cleaned, {counts['skipped']} skipped, {counts['FAILED']} failed."
    )
    return int(counts["FAILED"] > 0)
