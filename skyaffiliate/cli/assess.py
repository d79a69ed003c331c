"""``skyaffiliate assess``."""

from argparse import Namespace

from ..assessment import assess_subtraction
from ..exceptions import SkySubtractionError
from ..io import read
from ..io.output import check_output
from . import options
from .terminal import print_line


def run_command(args: Namespace) -> int:
    """Print the assessment of each part of a file."""
    if args.report:
        check_output(args.report, args.overwrite, args.input, args.clean)
    data_parts = options.read_exposure(args.input, args).parts
    clean_parts = read(
        args.clean,
        hdu=args.hdu if args.clean_hdu is None else args.clean_hdu,
        uncertainty_hdu="none",
        mask_hdu="none",
        wavelength_hdu=args.wavelength_hdu,
        wavelength_unit=args.wavelength_unit,
    ).parts
    if len(data_parts) != len(clean_parts) or (args.report and len(data_parts) > 1):
        raise SkySubtractionError(
            f"IN has the parts {'; '.join(data_parts)}, and CLEAN has {'; '.join(clean_parts)}. "
            "Choose one of each with --hdu and --clean-hdu."
        )
    for (name, data), clean in zip(data_parts.items(), clean_parts.values(), strict=True):
        assessment = assess_subtraction(data, clean, n_threads=args.ncpu)
        for line in f"{f'{name}: ' * (len(data_parts) > 1)}{assessment!r}".splitlines():
            print_line(line)
        if args.report:
            assessment.report(args.report, overwrite=args.overwrite)
    return 0
