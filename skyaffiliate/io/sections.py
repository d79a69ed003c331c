"""Frames that hold several slits or echelle orders, each of which has its own sky."""

from dataclasses import replace

import numpy as np

from .array_locations import find_hdu_index
from .file_layout import FileLayout, OwnOffset, add_flags
from .wavelengths import extrapolate_wavelengths

MIN_CHANNEL_COUNT = 2  # that a row must have within a slit, for its wavelengths to be extrapolated


def _cut_section(layout: FileLayout, rows: slice, label: str) -> FileLayout:
    """Return the ``rows`` of a frame that has wavelengths for each row."""
    section = (slice(None), rows) if layout.axis == 0 else (rows, slice(None))
    return replace(
        layout,
        section=section,
        label=label,
        spectral=replace(layout.spectral, values=layout.spectral.values[rows]),
        bad=None if layout.bad is None else layout.bad[section],
        absent=None if layout.absent is None else layout.absent[section],
    )


def split_orders(layout: FileLayout) -> list[FileLayout]:
    """Return each row alone, with the same row of the layout's offset sky."""
    orders = []
    for row in range(len(layout.spectral.values)):
        rows = slice(row, row + 1)
        order = _cut_section(replace(layout, offset=None), rows, str(row))
        if layout.offset is not None:
            sky = _cut_section(layout.offset.sky, rows, str(row))
            order = replace(order, offset=OwnOffset(order, sky, layout.offset.scale))
        orders.append(order)
    return orders


def _assign_slits(columns: dict[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the index of the nearest slit, for each sample of a (rows, channels) frame."""
    suffix = "TWEAK" if "LEFT_TWEAK" in columns else "INIT"
    rows = np.arange(shape[0], dtype=np.float32)[:, None]
    slit_index, min_distance = np.zeros(shape, np.int16), np.full(shape, np.inf, np.float32)
    # The table has a row for each slit, or else one row for all.
    edges = (columns[f"{side}_{suffix}"].reshape(-1, shape[1]) for side in ("LEFT", "RIGHT"))
    for index, (left, right) in enumerate(zip(*edges, strict=True)):
        distance = np.maximum(left - rows, rows - right, dtype=np.float32)
        slit_index[distance < min_distance] = index
        np.minimum(min_distance, distance, out=min_distance)
    return slit_index


def split_slits(layout: FileLayout) -> list[FileLayout]:
    """Return each slit of a PypeIt spec2d frame. Curved slits can share rows of the frame.

    A sample that has a wavelength belongs to the nearest slit, since flexure moves the edges.
    """
    file = layout.data.file
    index = find_hdu_index(file, "-".join([*layout.data.group, "SLITS"]))
    if index is None or layout.spectral.values.ndim == 1:
        return [layout]
    table = file.get_data(index)
    columns = {name.upper(): table[name] for name in table.names}
    slit_ids = np.ravel(columns["SPAT_ID"])
    if slit_ids.size == 1:
        return [layout]
    slit_index = _assign_slits(columns, layout.spectral.values.shape)
    if layout.absent is not None:
        slit_index[np.moveaxis(layout.absent, layout.axis, -1)] = -1
    slits = []
    for index, slit_id in enumerate(slit_ids):
        is_inside = slit_index == index
        rows = np.flatnonzero(is_inside.sum(axis=1) >= MIN_CHANNEL_COUNT)
        if not rows.size:  # PypeIt has not reduced this slit
            continue
        slit = _cut_section(layout, slice(rows[0], rows[-1] + 1), str(slit_id))
        is_inside = is_inside[rows[0] : rows[-1] + 1]
        wavelengths = extrapolate_wavelengths(np.where(is_inside, slit.spectral.values, np.nan))
        slits.append(
            replace(
                slit,
                spectral=replace(slit.spectral, values=wavelengths),
                absent=add_flags(slit.absent, np.moveaxis(~is_inside, -1, layout.axis)),
            )
        )
    return slits
