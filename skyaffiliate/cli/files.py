"""Cleaning one file as the arguments ask."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy from astropy.io import fits

from ..exceptions import SkySubtractionError, warn, wrap_errors
from ..io.output import check_output, preallocate_file, write_atomically
from . import options
from .options import EXTRAS
lazy from ..core.parallel import count_available_cores
lazy from ..diagnostics import write_report
lazy from ..subtractors import SkyModel, SkyResult, get_default_subtractor
lazy from ..subtractors.base import Guide
lazy from ..subtractors.parts import has_parts


def _write_variance_curves(model: SkyModel, path: str, overwrite: bool) -> None:
    table = model.learned.values["variances"]
    columns = [fits.Column(f"col{i}", "E", array=np.asarray(row)) for i, row in enumerate(table)]
    with write_atomically(path, overwrite) as temporary_path:
        fits.BinTableHDU.from_columns(columns).writeto(temporary_path, checksum=True)


def subtract_file(path: str, args: Namespace, guide: Guide | None = None) -> Any:
    """Return the result for one file, without warning of its notes."""
    return subtract_exposure(options.read_exposure(path, args), args, guide)


def subtract_exposure(exposure: Any, args: Namespace, guide: Guide | None = None) -> Any:
    """Return the result for an exposure, or for a list of them with one fibre each."""
    inputs = options.collect_field_inputs(args) | {"uncertainty": args.uncertainty, "_guide": guide}
    if has_parts(exposure) and (args.model or args.save_model or args.report or args.varcurve):
        raise SkySubtractionError(
            f"{exposure.path.name} has the parts {', '.join(exposure.parts)}, and --model, "
            "--save-model, --report and --varcurve are for one. Choose it with --hdu."
        )
    model = SkyModel.read(args.model) if args.model else None
    if model is not None:
        method = replace(model.subtractor, n_threads=args.ncpu)
        if (
            args.offset_sky
            or options.with_zap_options(method, Namespace(**vars(args) | {"nevals": None}))
            != method
        ):
            raise SkySubtractionError(
                "A saved --model is already fitted; of the fit's options only --nevals applies."
            )
    elif args.method:
        method = options.create_subtractor(args.method, args.ncpu)
    else:
        method = replace(get_default_subtractor(exposure), n_threads=args.ncpu)
    method = options.with_zap_options(method, args)
    if args.varcurve and "n_components" not in method.settings:
        raise SkySubtractionError(
            f"--varcurve needs a method with eigenspectra, not {type(method).__name__}."
        )
    return (
        method._run_without_warnings(exposure, **inputs)
        if model is None
        else replace(model, subtractor=method)._apply_without_warnings(exposure, **inputs)
    )


def _describe_result(result: SkyResult) -> str:
    line = (
        f"{type(result.model.subtractor).__name__}, {result.model.n_components} components, "
        f"sources in {result.source_mask.mean():.0%} of the spectra."
    )
    return " ".join([line, *result._list_remarks()]).removesuffix(".")


def clean_file(
    path: str, output: str, args: Namespace, guide: Guide | None = None
) -> tuple[str, str]:
    """Clean one file, and return its verdict and a line about it."""
    targets = [output, *filter(None, (getattr(args, name) for name in EXTRAS))]
    resolved = [
        check_output(target, args.overwrite, path, *options.list_input_files(args))
        for target in targets
    ]
    if len(set(resolved)) < len(resolved):
        raise SkySubtractionError("Two outputs have the same name.")
    with wrap_errors(f"Cannot read {path}"):
        size = Path(path).expanduser().stat().st_size * ((args.ncpu or count_available_cores()) > 1)
    with write_atomically(
        output, args.overwrite, path, *options.list_input_files(args)
    ) as temporary_path:
        with preallocate_file(temporary_path, size):  # which starts before the libraries load
            card = (
                "SKYAOPTS",
                options.compute_digest(path, args),
                "hash of the inputs and the options",
            )
            result = subtract_file(path, args, guide)
        warn(result.notes)
        result.clean._write_file(temporary_path, card)
    if args.skycube:
        result.sky.write(args.skycube, overwrite=args.overwrite)
    if args.varcurve:
        _write_variance_curves(result.model, args.varcurve, args.overwrite)
    if args.save_model:
        result.model.write(args.save_model, overwrite=args.overwrite)
    if args.report:
        write_report(result, args.report, overwrite=args.overwrite, options=args.command_line)
    line = (
        _describe_result(result)
        if isinstance(result, SkyResult)
        else "; ".join(
            f"{name}: {_describe_result(part_result)}" for name, part_result in result.items()
        )
    )
    return str(result.verdict), f"{result.verdict.reason} {line}."
