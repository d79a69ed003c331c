"""``skyaffiliate subtract``."""

from argparse import Namespace

from ..exceptions import SkySubtractionError
from .files import clean_file
from .options import EXTRAS
from .terminal import print_line
lazy from . import batch, fibre_files, joint


def run_command(args: Namespace) -> int:
    """Clean one file or many."""
    if (args.stack and not args.joint) or (args.joint and not args.output_dir):
        raise SkySubtractionError("--stack needs --joint, and --joint needs --output-dir.")
    if args.as_fibres and (args.joint or args.scheduler or not args.output_dir):
        raise SkySubtractionError(
            "--as-fibres needs --output-dir, and takes neither --joint nor --scheduler."
        )
    if args.output_dir:
        if any(getattr(args, name) for name in EXTRAS) or args.uncertainty_file:
            raise SkySubtractionError(
                "--report, --save-model, --skycube, --varcurve and --uncertainty-file need -o."
            )
        if args.as_fibres:
            return fibre_files.run_command(args)
        if args.joint:
            return joint.run_command(args)
        jobs = batch.plan_jobs(args)
        return batch.run_jobs([clean_file] * len(jobs), jobs, args)
    if len(args.inputs) > 1 or args.scheduler:
        raise SkySubtractionError(
            "Several inputs, or --scheduler, need --output-dir instead of -o."
        )
    verdict, line = clean_file(args.inputs[0], args.output, args)
    print_line(f"Wrote {args.output}. Verdict: {verdict}. {line}")
    return 0
