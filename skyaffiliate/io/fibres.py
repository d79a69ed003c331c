"""A file's table of fibres: which are sky, which are unusable, and where they point."""

from dataclasses import dataclass

import numpy as np

from ..exceptions import wrap_errors
from .array_locations import ArrayLocation, find_hdu_index
from .conventions import Bits, Columns, Convention, Rules
from .headers import get_text


@dataclass(frozen=True, eq=False, kw_only=True)
class FibreTable:
    """One value for each spectrum. See `~skyaffiliate.io.conventions.Convention`.

    Attributes
    ----------
    is_sky : ndarray of bool or None
        The sky fibres that are fit for use; None if the table does not mark any kind.
    points_at_sky : ndarray of bool
        All sky fibres.
    is_unused, is_barred : ndarray of bool
    positions : ndarray, (fibres, 2), or None
    groups : ndarray of int or None
    """

    is_sky: np.ndarray | None
    points_at_sky: np.ndarray
    is_unused: np.ndarray
    is_barred: np.ndarray
    positions: np.ndarray | None
    groups: np.ndarray | None


def project_coordinates(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Return (fibres, 2) offsets in degrees, for coordinates in degrees within a small field."""
    angle = np.radians(longitude)
    centre = np.arctan2(np.nansum(np.sin(angle)), np.nansum(np.cos(angle)))
    east = (np.degrees(angle - centre) + 180) % 360 - 180
    return np.column_stack([east * np.cos(np.radians(latitude)), latitude])


def _read_positions(convention: Convention, columns: Columns) -> np.ndarray | None:
    for x_name, y_name in convention.positions:
        if x_name in columns and y_name in columns:
            x, y = columns[x_name].astype(float), columns[y_name].astype(float)
            return project_coordinates(x, y) if y_name.endswith("DEC") else np.column_stack([x, y])
    return None


def _read_groups(convention: Convention, columns: Columns) -> np.ndarray | None:
    labels = [columns[name].astype(str) for name in convention.spectrograph if name in columns]
    return np.unique(labels, axis=1, return_inverse=True)[1] if labels else None


def _match_rules(rules: Rules, columns: Columns, arm: str) -> np.ndarray:
    """Return the fibres that match any of ``rules``."""
    is_match = np.zeros(len(next(iter(columns.values()))), bool)
    for name in rules.keys() & columns.keys():
        if isinstance(rule := rules[name], Bits):
            bits = {*rule.bits, rule.by_arm.get(arm, rule.bits[0])}
            is_match |= columns[name].astype(np.int64) & sum(1 << bit for bit in bits) != 0
        else:
            is_match |= np.isin([str(value).strip().upper() for value in columns[name]], rule)
    return is_match


def read_fibre_table(data: ArrayLocation, convention: Convention) -> FibreTable | None:
    """Return the fibres that the file lists, or None if it has no list."""
    file = data.file
    if (index := find_hdu_index(file, convention.fibres)) is None:
        return None
    with wrap_errors(f"Cannot read the list of fibres in HDU {index} of {file.path.name}"):
        if not (columns := convention.read_columns(file.headers[index], file.get_data(index))):
            return None
        camera = get_text(data.header, "CAMERA") or get_text(file.headers[0], "CAMERA")
        arm = min(data.group, default=camera.upper()[:1])
        points_at_sky = _match_rules(convention.sky, columns, arm)
        is_unused = _match_rules(convention.unused, columns, arm)
        is_barred = _match_rules(convention.barred, columns, arm)
        is_excluded = is_unused | is_barred | _match_rules(convention.not_sky, columns, arm)
        return FibreTable(
            is_sky=points_at_sky & ~is_excluded if convention.sky.keys() & columns.keys() else None,
            points_at_sky=points_at_sky,
            is_unused=is_unused,
            is_barred=is_barred,
            positions=_read_positions(convention, columns),
            groups=_read_groups(convention, columns),
        )
