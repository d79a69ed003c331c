"""The exact wavelengths of a DRAGONS frame, whose header has only a linear approximation."""

import io
from dataclasses import replace

import numpy as np
lazy import asdf

from ..exceptions import filter_library_warnings, wrap_errors
from .array_locations import ArrayLocation
from .axes import SpectralAxis
from .headers import get_text

COLUMN = "gWCS"


def is_approximate(data: ArrayLocation) -> bool:
    """Return whether the header of a frame calls its own WCS approximate."""
    return get_text(data.header, "FITS-WCS") == "APPROXIMATE" and len(data.shape) < 3


def read_exact_axis(data: ArrayLocation, axis: SpectralAxis) -> SpectralAxis | None:
    """Return ``axis`` with the wavelengths of the extension WCS; None if the file lacks that."""
    file = data.file
    indices = [
        index
        for index in file.tables
        if file.get_name(index) == "WCS" and file.headers[index].get("EXTVER", 1) == data.version
    ]
    if not indices:
        return None
    with (
        wrap_errors(f"Cannot read the WCS in HDU {indices[0]} of {file.path.name}"),
        filter_library_warnings(),
    ):
        column = file.get_data(indices[0])[COLUMN]
        content = "\n".join(column).encode() if column.dtype.kind == "U" else column.tobytes()
        with asdf.open(io.BytesIO(content)) as document:
            wcs = document["wcs"]
            world = wcs.pixel_to_world_values(*np.indices(data.shape)[::-1])
        world_index = wcs.output_frame.axes_type.index("SPECTRAL")
        values = world if wcs.world_n_dim == 1 else world[world_index]
        values = np.moveaxis(values, -axis.number, -1) * wcs.output_frame.unit[world_index]
    is_rectified = values.ndim == 2 and np.all(values == values[0])
    return replace(axis, values=values[0] if is_rectified else values)
