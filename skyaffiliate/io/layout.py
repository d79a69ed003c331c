"""Finding the sets of spectra in a file, each with all that describes it."""

from collections import Counter
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..exceptions import CHECK, MINOR, SkySubtractionError
from . import conventions, gemini, sections
from .ancillary import find_quality, find_uncertainty, is_none
from .array_locations import (
    ArrayLocation,
    Key,
    belongs_to_other_flux,
    detect_convention,
    find_named_arrays,
    format_locations,
    list_array_locations,
    parse_key,
    select_matching_arrays,
)
from .axes import NoWavelengthsError
from .conventions import Convention
from .fibres import read_fibre_table
from .file_layout import FileLayout, OwnOffset, add_flags
from .fitsfile import FitsFile
from .headers import get_text
from .wavelengths import extrapolate_wavelengths, find_axis, matches_data_shape

ROLE_NAMES = {"uncertainty": "an uncertainty", "quality": "flags", "wavelength": "wavelengths"}
APPROXIMATE_AXIS = (
    f"{CHECK}The header calls its wavelengths approximate, and the extension WCS with the exact "
    "ones is missing. The sky lines may be misidentified."
)
OFFSET_FIBRES = (
    "The sky fibres point elsewhere, so they serve as an offset sky and are left as they were."
)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keywords of `~skyaffiliate.read`."""

    hdu: Key = None
    uncertainty_hdu: Key = None
    uncertainty_file: FitsFile | None = None
    uncertainty_type: str | None = None
    mask_hdu: Key = None
    wavelength_hdu: Key = None
    wavelength_unit: Any = None


def _find_wavelength_array(
    data: ArrayLocation, locations: list[ArrayLocation], key: Key
) -> ArrayLocation | None:
    if is_none(key) or (key is None and "COEFF0" in data.header and not data.column):
        return None
    if key is None:
        candidates = [
            location
            for location in locations
            if location.role == "wavelength"
            and (not location.is_by_product or location.group == data.group)
        ]
    else:
        candidates = find_named_arrays(locations, key, data.file)
        candidates = [array for array in candidates if array.role == "wavelength"] or candidates
    matching = [
        array
        for array in candidates
        if matches_data_shape(array, data) and array.address != data.address
    ]
    if key is not None and not matching:
        raise SkySubtractionError(
            f"The wavelengths have shape {candidates[0].shape}, which does not fit data of "
            f"{data.shape}."
        )
    selected = select_matching_arrays(data, matching, locations)
    return next(iter(selected if selected or key is None else matching), None)


def _list_flux_candidates(
    locations: list[ArrayLocation], file: FitsFile
) -> list[list[ArrayLocation]]:
    """Return the arrays that could be the flux, in three lists: cubes, frames, single spectra."""
    cards = (*conventions.UNCERTAINTY_CARDS, *conventions.QUALITY_CARDS)
    ancillary_names = {get_text(header, key).upper() for header in file.headers for key in cards}
    ancillary_names.discard("")
    candidates = [
        array
        for array in locations
        if array.role == "flux"
        or not (array.role or array.column or file.get_name(array.hdu) in ancillary_names)
    ]
    declared_name = get_text(file.headers[0], "FLUXEXT").upper()
    candidates = (
        [array for array in candidates if array.name and array.name == declared_name]
        or [array for array in candidates if not array.is_by_product]
        or candidates
    )
    return [[array for array in candidates if len(array.extent) == ndim] for ndim in (3, 2, 1)]


def _find_named_flux(
    file: FitsFile, locations: list[ArrayLocation], key: Key
) -> list[ArrayLocation]:
    matches = find_named_arrays(locations, key, file)
    matches = [
        array for array in matches if array.role == "flux" and not array.is_by_product
    ] or matches
    if matches[0].role in ROLE_NAMES:
        raise SkySubtractionError(
            f"HDU {matches[0]} holds {ROLE_NAMES[matches[0].role]}. Name the data with hdu= "
            "(--hdu)."
        )
    return [array for array in matches if not array.group] or matches


def _select_best_named(arrays: list[ArrayLocation]) -> list[ArrayLocation]:
    """Return those of ``arrays`` whose names call them a flux most plainly."""
    arrays = [x for x in arrays if x.word] or [x for x in arrays if x.role] or arrays
    return (
        [array for array in arrays if not array.group]
        or [array for array in arrays if array.words[-1] == array.word]
        or arrays
    )


def _find_flux(
    file: FitsFile, locations: list[ArrayLocation], convention: Convention, options: ReadOptions
) -> list[ArrayLocation]:
    """Return the fluxes: one, or one for each IFU, arm or EXTVER."""
    if options.hdu is not None:
        return _find_named_flux(file, locations, options.hdu)
    failure = SkySubtractionError(
        f"{file.path.name} holds no cube or spectra; its HDUs are {file.format_hdu_list()}."
    )
    for candidates in _list_flux_candidates(locations, file):
        matches = []
        for location in candidates:
            try:
                table = _find_wavelength_array(location, locations, options.wavelength_hdu)
                find_axis(location, table, locations, options.wavelength_unit, convention)
            except NoWavelengthsError as error:
                # An unnamed image without wavelengths is skipped; a cube or a named flux is not.
                failure = error
                if len(location.extent) < 3 and location.word in ("", "PRIMARY"):
                    continue
            except SkySubtractionError:
                pass  # it is raised again if this array is chosen
            matches.append(location)
        matches = _select_best_named(matches)
        if len(matches) > 1 and (len({x.word for x in matches}) > 1 or not matches[0].word):
            raise SkySubtractionError(
                f"{file.path.name} holds several sets of spectra: {format_locations(matches)}. "
                "Choose one with hdu= (--hdu)."
            )
        if matches:
            return matches
    raise failure


def _remove_degenerate_axes(data: ArrayLocation, number: int) -> tuple[ArrayLocation, int]:
    """Return the flux with two or three axes, and the index of the FITS axis ``number``."""
    ndim = len(data.shape)
    numbers = [n for n in range(ndim, 0, -1) if n <= 2 or n == number or data.shape[-n] > 1]
    if len(numbers) > 3:
        raise SkySubtractionError(
            f"HDU {data} has shape {data.shape}. Only a cube or row-stacked spectra can be cleaned."
        )
    shape = (1,) * (ndim == 1) + tuple(data.shape[-n] for n in numbers)
    return replace(data, shape=shape), numbers.index(number) + (ndim == 1)


def _apply_fibre_table(layout: FileLayout, convention: Convention) -> FileLayout:
    """Add what the file's list of fibres says."""
    shape, axis = layout.data.shape, layout.axis
    if len(shape) == 3 or (fibres := read_fibre_table(layout.data, convention)) is None:
        return layout
    fibre_count, spectrum_count = fibres.is_unused.size, prod(shape) // shape[axis]
    if fibre_count != spectrum_count:
        note = (
            f"{CHECK}The file lists {fibre_count} fibres for {spectrum_count} spectra, so the list "
            "is not used. Name the sky fibres with is_sky= (--sky-fibres)."
        )
        is_frame = min(spectrum_count, fibre_count) > 1
        return replace(layout, notes=(*layout.notes, note)) if is_frame else layout

    def add_rows(flags: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
        return add_flags(flags, np.broadcast_to(np.expand_dims(rows, axis), shape))

    remarks = tuple(
        f"{description}: {', '.join(map(str, np.flatnonzero(rows)))}."
        for description, rows in [
            ("Fibres that see no sky, left as they were", fibres.is_unused),
            ("Fibres that the file bars, kept out of the fit", fibres.is_barred),
        ]
        if rows.any()
    )
    layout = replace(
        layout,
        bad=add_rows(layout.bad, fibres.is_barred),
        absent=add_rows(layout.absent, fibres.is_unused),
        is_sky=fibres.is_sky,
        remarks=remarks,
        positions=fibres.positions,
        groups=fibres.groups,
    )
    if not convention.is_sky_offset or fibres.is_sky is None or not fibres.is_sky.any():
        return layout
    target = replace(
        layout,
        absent=add_rows(layout.absent, fibres.points_at_sky),
        is_sky=None,
        remarks=(*remarks, OFFSET_FIBRES),
    )
    sky = replace(layout, absent=add_rows(layout.absent, ~fibres.is_sky))
    return replace(layout, offset=OwnOffset(target, sky, scale=1.0))


def _find_by_product(
    data: ArrayLocation, locations: list[ArrayLocation], word: str
) -> ArrayLocation | None:
    """Return the array of the shape of ``data`` whose name has ``word`` in addition."""
    matches = (
        replace(array, shape=data.shape)
        for array in locations
        if word
        and array.group == data.group | {word}
        and array.role in ("", "flux")
        and array.extent == data.extent
        and array.address != data.address
    )
    return next(matches, None)


def _build_layout(
    data: ArrayLocation,
    locations: list[ArrayLocation],
    convention: Convention,
    options: ReadOptions,
) -> FileLayout:
    table = _find_wavelength_array(data, locations, options.wavelength_hdu)
    spectral, header = find_axis(data, table, locations, options.wavelength_unit, convention)
    notes: tuple[str, ...] = ()
    if options.wavelength_hdu is None and table is None and gemini.is_approximate(data):
        exact_axis = gemini.read_exact_axis(data, spectral)
        spectral, notes = (exact_axis, ()) if exact_axis else (spectral, (APPROXIMATE_AXIS,))
    data, axis = _remove_degenerate_axes(data, spectral.number)
    values, absent = spectral.values, None
    if values.ndim == 2 and not np.isfinite(values).all():
        absent = np.moveaxis(~np.isfinite(values), -1, axis)
        values = extrapolate_wavelengths(values)
    if values.ndim == 2 and len(values) == 1:
        values = values[0]
    # Many fibre files write WAVE for wavelengths in air.
    medium = spectral.medium if len(data.shape) == 3 or spectral.medium == "air" else ""
    uncertainty, kind = find_uncertainty(
        data, locations, options.uncertainty_file, options.uncertainty_hdu, options.uncertainty_type
    )
    flag_arrays, bad = find_quality(data, locations, options.mask_hdu, convention)
    sky_model = _find_by_product(data, locations, convention.sky_model)
    used_arrays = data, table, uncertainty, sky_model, *flag_arrays
    layout = FileLayout(
        data=data,
        uncertainty=uncertainty,
        header=header,
        axis=axis,
        spectral=replace(spectral, values=values, medium=medium),
        unit=data.unit or get_text(header, "BUNIT") or get_text(data.file.headers[0], "BUNIT"),
        kind=kind,
        bad=bad,
        absent=absent,
        used=frozenset(array.address for array in used_arrays if array),
        is_subtracted=convention.is_subtracted,
        notes=notes,
        sky_model=sky_model,
    )
    if sky_flux := _find_by_product(data, locations, convention.offset_flux):
        sky_options = ReadOptions(wavelength_unit=options.wavelength_unit)
        sky = _build_layout(sky_flux, locations, convention, sky_options)
        layout = replace(
            layout, offset=OwnOffset(layout, sky, scale=1.0), used=layout.used | sky.used
        )
    return _apply_fibre_table(layout, convention)


def _report_unused_arrays(
    layout: FileLayout, locations: list[ArrayLocation], used: set[Any], options: ReadOptions
) -> FileLayout:
    """List the arrays that were not read, and warn if one might be the uncertainty or flags."""
    data = layout.data
    unused = [array for array in locations if array.address not in used]
    same_shape = [array for array in unused if array.extent == data.extent]
    possible_roles = {""}
    if options.uncertainty_hdu is None and options.uncertainty_file is None:
        possible_roles.add("uncertainty")
    if options.mask_hdu is None:
        possible_roles.add("quality")
    ambiguous = [
        array
        for array in same_shape
        if array.role in possible_roles
        and not (array.is_by_product or array.column)
        and not belongs_to_other_flux(array, data, locations)
    ]
    # Such as a white-light image, or an extracted spectrum.
    projections = [
        array
        for array in unused
        if array.role in ("", "flux")
        and not (array.is_by_product or array.column)
        and Counter(array.extent) < Counter(data.extent)
    ]
    notes, remarks = list(layout.notes), []
    if ambiguous:
        notes.append(
            f"{MINOR}HDU {format_locations(ambiguous)} has the shape of the flux, but was not "
            "used. If it holds the uncertainty or flags, name it with uncertainty_hdu= "
            "(--uncertainty-hdu) or mask_hdu= (--mask-hdu)."
        )
    if others := [array for array in same_shape if array not in ambiguous]:
        remarks.append(f"Not used, and unchanged: HDU {format_locations(others)}.")
    if projections:
        remarks.append(
            f"Not recomputed, and so stale if made from the flux: HDU "
            f"{format_locations(projections)}."
        )
    if layout.sky_model is not None:
        remarks.append(f"The sky is written to HDU {layout.sky_model}; the flux keeps it.")

    def add_messages(part: FileLayout) -> FileLayout:
        return replace(part, notes=tuple(notes), remarks=(*part.remarks, *remarks))

    offset = layout.offset and replace(layout.offset, target=add_messages(layout.offset.target))
    return replace(add_messages(layout), offset=offset)


def _split_sections(
    layouts: list[FileLayout], convention: Convention, label: str
) -> list[FileLayout]:
    """Return the slits or the orders of each layout; only those with ``label``, if it is given."""
    split = sections.split_slits if convention.sections == "slits" else sections.split_orders
    parts = [part for layout in layouts for part in split(layout)]
    if selected := [part for part in parts if label in ("", part.label or str(part.data.version))]:
        return selected
    raise SkySubtractionError(
        f"hdu= (--hdu) asks for number {label}, but HDU {layouts[0].data} has the "
        f"{convention.sections} {', '.join(part.label or '1' for part in parts)}."
    )


def find_layouts(file: FitsFile, options: ReadOptions) -> list[FileLayout]:
    """Return the sets of spectra that ``file`` holds."""
    convention = detect_convention(file)
    locations = list_array_locations(file, convention)
    label = ""
    if convention.sections and options.hdu is not None:
        name, label = parse_key(options.hdu)
        options = replace(options, hdu=name)
    fluxes = _find_flux(file, locations, convention, options)
    layouts = [_build_layout(data, locations, convention, options) for data in fluxes]
    use_counts = Counter(layout.uncertainty.address for layout in layouts if layout.uncertainty)
    if max(use_counts.values(), default=0) > 1:
        raise SkySubtractionError(
            f"{format_locations(fluxes)} of {file.path.name} would share one uncertainty. Choose "
            "one flux with hdu= (--hdu)."
        )
    used = set().union(*(layout.used for layout in layouts))
    layouts = [_report_unused_arrays(layout, locations, used, options) for layout in layouts]
    return _split_sections(layouts, convention, label) if convention.sections else layouts
