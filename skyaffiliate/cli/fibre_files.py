"""``skyaffiliate subtract --as-fibres``: files that each hold one fibre of the same exposure."""

from argparse import Namespace

from ..exceptions import warn
from ..io.output import check_output
from . import batch, options
from .files import subtract_exposure
from .terminal import print_line


def run_command(args: Namespace) -> int:
    """Clean all inputs as one frame, and write each to its own file."""
    paths, outputs = zip(*batch.plan_jobs(args), strict=True)
    for output in outputs:
        check_output(output, args.overwrite, *options.list_input_files(args))
    result = subtract_exposure([options.read_exposure(str(path), args) for path in paths], args)
    warn(result.notes)
    for exposure, output in zip(result.clean, outputs, strict=True):
        exposure.write(output, overwrite=args.overwrite)
    print_line(
        f"Wrote {len(outputs)} files to {args.output_dir}. "
        f"Verdict: {result.verdict}. {result.verdict.reason}"
    )
    return 0
