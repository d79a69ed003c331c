"""``skyaffiliate compare``."""

from argparse import Namespace

import astropy.units as u

from ..diagnostics import compare
from ..io.output import check_output, write_atomically
from . import options


def run_command(args: Namespace) -> int:
    """Print the table of `~skyaffiliate.compare`."""
    if args.output:
        check_output(args.output, args.overwrite, args.input, *options.list_input_files(args))
    methods = args.methods and {
        name: options.create_subtractor(name, args.ncpu) for name in args.methods
    }
    line = args.line and args.line * u.AA
    table = compare(
        options.read_exposure(args.input, args),
        methods,
        line=line,
        **options.collect_field_inputs(args),
    )
    table.pprint_all()
    if args.output:
        with write_atomically(args.output, args.overwrite) as temporary_path:
            table.write(temporary_path, format="ascii.ecsv")
    return 0
