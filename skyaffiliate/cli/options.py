"""From arguments to the objects that they name."""

import hashlib
import os
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

lazy import numpy as np

from ..exceptions import SkySubtractionError, wrap_errors
from ..io.output import CHUNK_SIZE
from .parser import METHODS
lazy from .. import subtractors
lazy from ..core.units import choose_wavelength_unit
lazy from ..io import Exposure, read

CONTINUA = {"weight": "weighted", "fit": "polynomial"}
ZAP_WIDTH = 300
EXTRAS = ("report", "save_model", "skycube", "varcurve")
IGNORED_OPTIONS = (
    "command_line",
    "inputs",
    "output",
    "output_dir",
    "overwrite",
    "scheduler",
    "ncpu",
    "stack",
    *EXTRAS,
)
FILES = ("mask", "throughput", "uncertainty_file", "model", "offset_sky")
MAX_HASHED_SIZE = 2**26  # bytes of a file; a longer one is also known by its size and time


def read_exposure(path: str, args: Namespace, offset: bool = False) -> Exposure:
    """Open an input, or an offset sky of the same layout."""
    names = ["hdu", "mask_hdu", "wavelength_hdu", "wavelength_unit"]
    if not (offset and args.uncertainty_file):
        names += ["uncertainty_hdu", "uncertainty_file", "uncertainty_type"]
    return read(
        path,
        **{name: getattr(args, name) for name in names},
        memmap=bool(getattr(args, "joint", False)),
    )


def list_input_files(args: Namespace) -> list[str]:
    """Return the files, apart from the exposures to clean, that the command reads."""
    paths = [
        args.mask,
        args.throughput,
        args.uncertainty_file,
        getattr(args, "model", None),
        *(args.offset_sky or ()),
    ]
    return [path for path in paths if path]


def _hash_file(path: str | Path) -> str:
    """Return a code that changes with a file's content."""
    with wrap_errors(f"Cannot read {path}"), Path(path).expanduser().open("rb") as stream:
        status, file_hash = os.fstat(stream.fileno()), hashlib.sha256()
        for _ in range(MAX_HASHED_SIZE // CHUNK_SIZE):
            file_hash.update(stream.read(CHUNK_SIZE))
    code = file_hash.hexdigest()
    return (
        code
        if status.st_size <= MAX_HASHED_SIZE
        else f"{code} {status.st_size} {status.st_mtime_ns}"
    )


def compute_digest(path: str | Path, args: Namespace) -> str:
    """Return a short code for the files and the options that decide the result."""
    relevant = {
        name: value for name, value in vars(args).items() if value and name not in IGNORED_OPTIONS
    }
    relevant |= {name: np.size(relevant[name]) for name in FILES if name in relevant}
    file_hashes = [_hash_file(file) for file in (path, *list_input_files(args))]
    return hashlib.sha256(repr([file_hashes, sorted(relevant.items())]).encode()).hexdigest()[:16]


def collect_field_inputs(args: Namespace) -> dict[str, Any]:
    """Return the keywords of `~skyaffiliate.SkySubtractor.run`."""
    protect = [[low, high] * choose_wavelength_unit(unit) for low, high, unit in args.protect or ()]
    inputs = {"source_mask": args.mask, "is_sky": args.sky_fibres, "protect": protect or None}
    inputs |= {
        name: getattr(args, name)
        for name in ("sky_state", "lines_only", "offset_scale", "throughput")
    }
    if args.offset_sky:
        inputs["offset_sky"] = [read_exposure(path, args, offset=True) for path in args.offset_sky]
    return inputs


def create_subtractor(method: str, n_threads: int | None) -> subtractors.SkySubtractor:
    """Return the subtractor that a ``--method`` names."""
    name, preset = METHODS[method]
    kind = getattr(subtractors, name)
    return (getattr(kind, preset) if preset else kind)(n_threads=n_threads)


def with_zap_options(
    subtractor: subtractors.SkySubtractor, args: Namespace
) -> subtractors.SkySubtractor:
    """Apply the options that zap users know."""
    continuum, widths = CONTINUA.get(args.cftype, args.cftype), [args.cfwidthSVD, args.cfwidthSP]
    if getattr(subtractor, "continuum", None) == "blocks" and continuum != "blocks" and any(widths):
        continuum, widths = continuum or "median", [width or ZAP_WIDTH for width in widths]
    requested = {
        "--nevals": ("n_components", args.nevals),
        "--zlevel": ("zero_level", args.zlevel),
        "--cftype": ("continuum", continuum),
        "--cfwidthSVD": ("continuum_width", widths[0]),
        "--cfwidthSP": ("projection_width", widths[1]),
        "--no-auto-mask": ("auto_mask", False if args.no_auto_mask else None),
        "--no-clean": ("fill_nans", False if args.no_clean else None),
    }
    requested = {flag: option for flag, option in requested.items() if option[1] is not None}
    field_names = {field.name for field in fields(subtractor)}
    if unknown := [flag for flag, (name, _) in requested.items() if name not in field_names]:
        raise SkySubtractionError(
            f"{unknown[0]} does not apply to {type(subtractor).__name__}; use --method zap."
        )
    return replace(subtractor, **dict(requested.values()))
