"""``skyaffiliate subtract --joint``."""

import hashlib
import shutil
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..assessment import Verdict
from ..core import parallel
from ..core.memmaps import copy_to_memmap
from ..exceptions import SkySubtractionError, warn, wrap_errors
from ..io.fitsfile import FitsFile
from ..io.output import check_output, write_atomically
from ..joint.exposure_summary import ExposureSummary
from ..joint.grid import StackGrid
from ..joint.report import JointReport
from ..joint.run import open_spectra, prefix_errors, summarize_result
from ..joint.stack_detection import StackDetection, detect_stack_sources
from ..joint.stack_file import write_stack
from ..joint.stack_input import StackInput
from ..sources.user import FALSE_ALARM_RATE
from ..version import __version__
from . import batch, options
from .files import clean_file, subtract_file
from .terminal import print_line


def _run_first_pass(path: Path, summary_path: Path, grid: StackGrid, args: Namespace) -> str:
    if summary_path.exists():
        return "already done"
    with prefix_errors(path.name):
        summarize_result(subtract_file(str(path), args), grid).write(summary_path)
    return "done"


def _detect_sources(
    jobs: list[batch.Job], grid: StackGrid, work_directory: Path, args: Namespace
) -> StackDetection:
    """Clean each exposure a first time, unless an earlier run has, and search their stack."""
    with wrap_errors(f"Cannot write in {work_directory.parent}"):
        work_directory.mkdir(exist_ok=True)
    names = [path.name for path, _ in jobs]
    summary_paths = [work_directory / f"{index}.npz" for index in range(len(jobs))]
    tasks = [
        partial(_run_first_pass, path, summary_path, grid)
        for (path, _), summary_path in zip(jobs, summary_paths, strict=True)
    ]
    for index, outcome in enumerate(batch.execute_tasks(tasks, args)):
        if isinstance(outcome, BaseException):
            raise SkySubtractionError(str(outcome))
        print_line(f"[{index + 1}/{len(jobs)}] {names[index]}: first pass {outcome}", sys.stderr)
    summaries = [copy_to_memmap(ExposureSummary.read(path)) for path in summary_paths]
    with parallel.one_blas_thread:
        detection = detect_stack_sources(
            summaries, names, grid, false_alarm_rate=FALSE_ALARM_RATE, n_threads=args.ncpu
        )
    warn(detection.notes)
    return detection


def _read_verdict(path: Path) -> Verdict:
    grade = FitsFile(path, memmap=True).headers[0]["SKYAVERD"]
    return Verdict(grade, f"Its verdict is {grade}; HISTORY in its cleaned file has the reason.")


def _write_stack(jobs: list[batch.Job], detection: StackDetection, args: Namespace) -> None:
    """Stack the cleaned files."""
    grid, comparison = detection.grid, detection.comparison
    report = JointReport(
        names=[path.name for path, _ in jobs],
        verdicts=[_read_verdict(output) for _, output in jobs],
        comparison=comparison,
        source_mask=detection.mask,
        stack_notes=detection.notes,
    )
    inputs = []
    for index in np.flatnonzero(comparison.is_used):
        output = jobs[index][1]
        spectra = open_spectra(options.read_exposure(str(output), args), output.name)
        spectra = replace(spectra, n_threads=args.ncpu)
        inputs.append(StackInput.from_spectra(spectra, None, grid, comparison.flux_scale[index]))
    card = "SKYAOPTS", args.joint, "hash of the inputs and the options"
    with write_atomically(args.stack, args.overwrite) as path, path.open("wb") as stream:
        write_stack(stream, inputs, grid, report, [card])
    print_line(
        f"Wrote {args.stack}: the stack of {len(inputs)} exposures. "
        f"Verdict: {report.verdict}. {report.verdict.reason}"
    )


def run_command(args: Namespace) -> int:
    """Clean the inputs together into the output directory; return 1 if any failed."""
    jobs = batch.plan_jobs(args)
    grid = StackGrid.from_exposures(
        [open_spectra(options.read_exposure(str(path), args), path.name) for path, _ in jobs],
        [path.name for path, _ in jobs],
    )
    # Every output depends on every input.
    digests = "".join([__version__, *(options.compute_digest(path, args) for path, _ in jobs)])
    args = Namespace(**vars(args) | {"joint": hashlib.sha256(digests.encode()).hexdigest()[:16]})
    input_paths: list[str | Path] = [*(path for path, _ in jobs), *options.list_input_files(args)]
    pending = [output for path, output in jobs if not batch.is_done(path, output, args)]
    for output in pending:
        check_output(output, args.overwrite, *input_paths)
    needs_stack = args.stack and (
        args.overwrite or batch.read_card(Path(args.stack).expanduser()) != args.joint
    )
    if needs_stack:
        stack_path = check_output(args.stack, args.overwrite, *input_paths)
        if stack_path in {output.resolve() for _, output in jobs}:
            raise SkySubtractionError("The stack and a cleaned exposure have the same name.")

    work_directory = jobs[0][1].with_name(f".skyaffiliate-{args.joint}")
    detection = None
    if pending or needs_stack:
        detection = _detect_sources(jobs, grid, work_directory, args)
    cleaners = [
        partial(clean_file, guide=partial(detection.add_stack_inputs, index) if detection else None)
        for index in range(len(jobs))
    ]
    if batch.run_jobs(cleaners, jobs, args):
        return 1
    if detection and needs_stack:
        _write_stack(jobs, detection, args)
    shutil.rmtree(work_directory, ignore_errors=True)
    return 0
