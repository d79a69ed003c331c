"""The uncertainty and the quality flags that go with a flux."""

import re
from dataclasses import replace
from functools import reduce

import numpy as np

from ..core.blocks import Kind
from ..exceptions import SkySubtractionError
from . import conventions
from .array_locations import (
    ArrayLocation,
    Key,
    belongs_to_other_flux,
    find_named_arrays,
    format_locations,
    list_array_locations,
    select_matching_arrays,
)
from .conventions import Convention
from .fitsfile import FitsFile
from .headers import get_text

KINDS: dict[str, Kind] = {"variance": "var", "sigma": "std", "ivar": "ivar"}


def is_none(key: Key) -> bool:
    """Return whether the user has asked for no such array."""
    return isinstance(key, str) and key.strip().lower() == "none"


def _find_by_card(
    data: ArrayLocation, locations: list[ArrayLocation], cards: tuple[str, ...]
) -> list[ArrayLocation]:
    names = {
        get_text(header, key).upper()
        for header in (data.header, data.file.headers[0])
        for key in cards
    }
    return [
        candidate
        for candidate in locations
        if candidate.is_whole and candidate.file.get_name(candidate.hdu) in names - {""}
    ]


def _require_same_shape(
    data: ArrayLocation, matches: list[ArrayLocation], what: str
) -> list[ArrayLocation]:
    if not (
        matching := [
            replace(candidate, shape=data.shape)
            for candidate in matches
            if candidate.extent == data.extent
        ]
    ):
        raise SkySubtractionError(
            f"The {what} has shape {matches[0].shape}, but the data has {data.shape}."
        )
    return matching


def _find_candidates(
    data: ArrayLocation, locations: list[ArrayLocation], key: Key, role: str, cards: tuple[str, ...]
) -> list[list[ArrayLocation]]:
    """Return the user's choice; or else the arrays that cards name, and then by their names."""
    if is_none(key):
        return []
    if key is not None:
        matches = _require_same_shape(data, find_named_arrays(locations, key, data.file), role)
        matches = [candidate for candidate in matches if candidate.role == role] or matches
        is_exact = isinstance(key, tuple) or re.search(r"(^|,)\s*\d+\W*$", str(key))
        unclaimed = [
            candidate
            for candidate in matches
            if is_exact
            or candidate.version == data.version
            or not belongs_to_other_flux(candidate, data, locations)
        ]
        if not (
            selected := unclaimed
            if len(unclaimed) == 1
            else select_matching_arrays(data, unclaimed, locations)
        ):
            raise SkySubtractionError(
                f"None of {format_locations(matches)} goes with the flux in HDU {data}."
            )
        if selected[0].address == data.address:
            raise SkySubtractionError(f"HDU {data} holds the flux, and cannot be its {role} too.")
        return [selected]
    same_shape = [
        replace(candidate, shape=data.shape)
        for candidate in locations
        if candidate.extent == data.extent
    ]
    declared = [
        candidate
        for candidate in _find_by_card(data, same_shape, cards)
        if candidate.role in (role, "") or not candidate.word
    ]
    by_name = [
        candidate
        for candidate in same_shape
        if candidate.role == role and (not candidate.is_by_product or candidate.group == data.group)
    ]
    return [
        select_matching_arrays(data, declared, locations)
        or [
            candidate
            for candidate in declared
            if not belongs_to_other_flux(candidate, data, locations)
        ],
        select_matching_arrays(data, by_name, locations),
    ]


def _detect_kind(location: ArrayLocation, user_kind: str | None) -> Kind:
    declared = (
        kinds.get(get_text(location.header, key).upper())
        for key, kinds in conventions.KIND_CARDS.items()
        if location.is_whole
    )
    kind = (
        KINDS[user_kind]
        if user_kind
        else next(filter(None, declared), conventions.UNCERTAINTY_NAMES.get(location.word))
    )
    if kind is None:
        raise SkySubtractionError(
            f"HDU {location} of {location.file.path.name} does not say what it holds. "
            f"Choose {', '.join(KINDS)} with uncertainty_type= (--uncertainty-type)."
        )
    return kind


def find_uncertainty(
    data: ArrayLocation,
    locations: list[ArrayLocation],
    separate_file: FitsFile | None,
    key: Key,
    kind: str | None,
) -> tuple[ArrayLocation | None, Kind]:
    """Return the uncertainty of ``data``, in its file or the ``separate_file``, and its kind."""
    if kind is not None and kind not in KINDS:
        raise SkySubtractionError(
            f"The uncertainty type is one of {', '.join(KINDS)}, not {kind!r}."
        )
    if separate_file is None or is_none(key):
        matches = next(
            filter(
                None,
                _find_candidates(
                    data, locations, key, "uncertainty", conventions.UNCERTAINTY_CARDS
                ),
            ),
            [],
        )
    elif (
        matches := list_array_locations(separate_file)
        if key is None
        else find_named_arrays(list_array_locations(separate_file), key, separate_file)
    ):
        matches = _require_same_shape(data, matches, "uncertainty")
        matches = [candidate for candidate in matches if candidate.role == "uncertainty"] or matches
        matches = select_matching_arrays(data, matches, locations) or matches
    else:
        raise SkySubtractionError(
            f"{separate_file.path.name} holds no array to use as the uncertainty."
        )
    if kind is not None and not matches:
        raise SkySubtractionError(
            "No uncertainty was found to have that type. Name it with uncertainty_hdu= "
            "(--uncertainty-hdu)."
        )
    return (matches[0], _detect_kind(matches[0], kind)) if matches else (None, "var")


def _read_bad_samples(location: ArrayLocation, convention: Convention) -> np.ndarray:
    declared = get_text(location.header, "QUALMASK")
    # The flags of MaNGA's cubes have other meanings than those of its frames.
    format_bits = convention.bad_bits if len(location.extent) < 3 else None
    flags, bits = location.array, int(declared) if declared else format_bits
    if location.is_whole and get_text(location.header, "HDUCLAS3").upper() == "MASKONE":
        return flags == 0
    if isinstance(bits, int) and flags.dtype.kind in "iu":
        return flags & np.array(bits % 2**64, np.uint64).astype(flags.dtype) != 0
    return flags


def find_quality(
    data: ArrayLocation, locations: list[ArrayLocation], key: Key, convention: Convention
) -> tuple[list[ArrayLocation], np.ndarray | None]:
    """Return the arrays of flags, and one array that is non-zero where any marks a sample."""
    matches = {
        candidate.address: candidate
        for selected in _find_candidates(data, locations, key, "quality", conventions.QUALITY_CARDS)
        for candidate in selected
    }
    arrays = [_read_bad_samples(location, convention) for location in matches.values()]
    if key is None and convention.good_map:
        maps = [
            candidate
            for candidate in locations
            if candidate.name == convention.good_map and candidate.extent == data.extent
        ]
        arrays += [candidate.array.reshape(data.shape) <= 0 for candidate in maps]
        matches |= {candidate.address: candidate for candidate in maps}
    return list(matches.values()), reduce(np.logical_or, arrays) if arrays else None
