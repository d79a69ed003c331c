"""Cross-fitting in space: which blank spectra may stand for the sky of each part of the field.

Those nearest to a spectrum are left out, so that a source too faint to be masked is not part of
its own sky.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

TILES_PER_AXIS = 8  # the index of a tile fits in an int8
# The fraction of the blank spaxels that the mean of a tile excludes, by the field's spaxel count.
# It is the area of a compact source in a small field, and of a nebula in a large one.
GUARD_FRACTIONS = {300: 0.62, 500: 0.4, 10_000: 0.4, 40_000: 0.1}
GUARD_TAPER = 0.1  # fraction of the blank spaxels over which the weight rises from 0 to 1
DISTANCE_TOLERANCE = 1e-6  # spaxels; keeps rounding from ordering tiles at equal distances
MIN_TILE_WEIGHT = 1e-4  # lets the nearest tiles supply channels in which no other has data

ROW_TILE_COUNTS = 32, 100  # along a slit; within these, a tile is as long as its guard
GUARD_ROWS = 6  # beyond a tile; about twice the seeing
MAX_GUARD_FRACTION = 0.15  # of the blank rows, on either side
MIN_GUARDED_ROW_COUNT = 15  # blank rows; a guard would cost fewer too much of their weight


@dataclass(frozen=True, eq=False)
class Tiling:
    """A division of the field into tiles.

    Attributes
    ----------
    tile_index : ndarray of int, (spectra,)
    weights : ndarray, (tiles, tiles)
        Row ``T`` holds the weight of each tile's spectra in the mean sky of tile ``T``.
    centres : ndarray, (tiles, 2)
        In units of the field's size.
    """

    tile_index: np.ndarray
    weights: np.ndarray
    centres: np.ndarray


def build_single_tile(spectrum_count: int) -> Tiling:
    """Return the tiling in which all spectra share one mean."""
    return Tiling(
        tile_index=np.zeros(spectrum_count, np.int8),
        weights=np.ones((1, 1), np.float32),
        centres=np.full((1, 2), 0.5),
    )


def _split_axis(length: int) -> np.ndarray:
    """Return the band of each pixel. The bands are symmetric, so a flip does not change them."""
    band_count = min(TILES_PER_AXIS - length % 2, length)
    offsets = np.arange(length) - (length - 1) / 2
    steps = np.floor(np.abs(offsets) * band_count / length + band_count % 2 / 2).astype(int)
    return np.where(offsets < 0, (band_count - 1) // 2 - steps, band_count // 2 + steps)


def build_image_tiling(shape: tuple[int, ...], blank_index: np.ndarray) -> Tiling:
    """Return tiles whose means exclude the nearest `GUARD_FRACTIONS` of the blank spaxels."""
    bands = [_split_axis(length) for length in shape]
    band_centres = [np.bincount(band, np.arange(band.size)) / np.bincount(band) for band in bands]
    tile_index = np.add.outer(bands[0] * band_centres[1].size, bands[1], dtype=np.int8).ravel()
    centres = np.array(list(product(*band_centres)))

    distance = np.linalg.norm(centres[:, None] - centres, axis=-1)
    blank_counts = np.bincount(tile_index[blank_index], minlength=len(centres))
    is_nearer = distance[:, None, :] <= distance[:, :, None] + DISTANCE_TOLERANCE
    nearer_fraction = is_nearer @ blank_counts / blank_index.size
    log_sizes, log_fractions = np.log(list(GUARD_FRACTIONS.items())).T
    guard_fraction = np.exp(np.interp(np.log(tile_index.size), log_sizes, log_fractions))
    weights = ((nearer_fraction - guard_fraction) / GUARD_TAPER + 0.5).clip(MIN_TILE_WEIGHT, 1)
    return Tiling(
        tile_index=tile_index, weights=weights.astype(np.float32), centres=centres / shape
    )


def build_row_tiling(row_count: int, blank_index: np.ndarray) -> Tiling:
    """Return runs of blank rows, whose means exclude the rows within `GUARD_ROWS` of them.

    The other rows form the last tile. They are in no mean, so theirs has all blank rows.
    """
    if blank_index.size < MIN_GUARDED_ROW_COUNT:
        return build_single_tile(row_count)
    longest, shortest = (-(-row_count // count) for count in ROW_TILE_COUNTS)
    tile_length = max(min(longest, GUARD_ROWS), shortest)
    tile_count = -(-row_count // tile_length)
    tile_index = np.full(row_count, tile_count, np.int8)
    tile_index[blank_index] = blank_index // tile_length
    tiles = np.arange(tile_count + 1)
    gaps = (np.abs(tiles[:, None] - tiles) - 1) * tile_length
    weights = np.where(
        gaps < min(GUARD_ROWS, MAX_GUARD_FRACTION * blank_index.size), MIN_TILE_WEIGHT, 1
    ).astype(np.float32)
    weights[-1] = 1
    return Tiling(tile_index=tile_index, weights=weights, centres=np.full((tiles.size, 2), 0.5))
