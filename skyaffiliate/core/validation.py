"""Checking an exposure before any work, and settling how its values are to be read."""

import hashlib
from dataclasses import replace

import numpy as np

from ..exceptions import SkySubtractionError
from ..numerics import robust
from ..numerics.arrays import subsample
from ..numerics.grids import is_same_grid
from .blocks import Block
from .spectra import Spectra

MIN_CHANNEL_COUNT = 8
MAX_FLAGGED_FRACTION = 0.9  # of the samples that have a value


def validate_spectra(spectra: Spectra) -> Spectra:
    """Check the data, and settle its direction, scale and the meaning of its zeros."""
    spectra = spectra.cache_arrays()
    wavelength = _validate_wavelength(spectra)
    descending = bool(wavelength.flat[1] < wavelength.flat[0])
    wavelength = np.ascontiguousarray(wavelength[..., ::-1] if descending else wavelength)
    if wavelength.ndim == 2 and all(is_same_grid(wavelength[0], row) for row in wavelength):
        wavelength = wavelength[0]

    all_index = np.arange(spectra.n_spectra)
    counts, parts = zip(*spectra.map(_sample_block, only=subsample(all_index, 96, 8)), strict=True)
    _check_flags(spectra, *np.sum(counts, axis=0))
    probe = np.vstack(parts)
    if not np.any(np.abs(probe) > 0):
        has_data = np.concatenate(list(spectra.map(_has_data)))
        if not has_data.any():
            raise SkySubtractionError("The data holds no valid sample: all is NaN or zero.")
        probe = np.vstack(
            list(spectra.map(_read_stored_values, only=subsample(all_index[has_data], 96)))
        )
    measured = np.abs(probe) > 0
    values = probe[measured]
    size = float(robust.compute_median(np.abs(values)))
    scale = 1.0 if 1e-2 < size < 1e5 else 2.0 ** round(np.log2(size))
    digest = hashlib.sha256(f"{spectra.shape}".encode() + np.nan_to_num(probe).tobytes())
    validated = replace(spectra, wavelength=wavelength, fingerprint=digest.hexdigest()[:32])
    validated = validated.with_encoding(scale=scale, descending=descending)

    # Padding comes in runs. Zeros scattered among measurements are counts.
    in_valid_channels = measured[:, measured.any(axis=0)]
    is_isolated_zero = (
        (probe == 0)[:, measured.any(axis=0)][:, 1:-1]
        & in_valid_channels[:, :-2]
        & in_valid_channels[:, 2:]
    )
    if is_isolated_zero.sum() > max(1e-3 * in_valid_channels.sum(), 3) or np.all(
        values == np.rint(values)
    ):
        channels, rows = zip(*spectra.map(_find_data_extent), strict=True)
        # In a handful of spectra, a channel can be zero in all by chance.
        dead = ~np.any(channels, axis=0) & (
            measured.any(axis=1).sum() > 30 or not is_isolated_zero.any()
        )
        validated = validated.with_encoding(dead=dead, empty=~np.concatenate(rows))
    return validated


def _check_flags(spectra: Spectra, flagged_count: int, valid_count: int) -> None:
    """Refuse data that is nearly all flagged, given the counts in a few spectra."""
    if flagged_count > MAX_FLAGGED_FRACTION * valid_count or not valid_count:
        flagged_count, valid_count = np.sum(list(spectra.map(_count_flags)), axis=0).tolist()
    if flagged_count <= MAX_FLAGGED_FRACTION * valid_count:
        return
    raise SkySubtractionError(
        f"Flags or a mask cover {flagged_count / valid_count:.1%} of the samples, which leaves "
        "no valid sample or too few. If they mark the good ones, invert them (spectral-cube's "
        'mask is True for good voxels), or ignore a file\'s with mask_hdu="none" '
        "(--mask-hdu none)."
    )


def _validate_wavelength(spectra: Spectra) -> np.ndarray:
    if spectra.n_channels < MIN_CHANNEL_COUNT or not spectra.n_spectra:
        raise SkySubtractionError(
            f"The data holds {spectra.n_spectra} spectra of {spectra.n_channels} channels; sky "
            f"subtraction needs spectra of at least {MIN_CHANNEL_COUNT} channels."
        )
    steps = np.diff(spectra.wavelength)
    ordered = np.all(steps > 0) or np.all(steps < 0)
    if not (ordered and np.isfinite(steps).all() and spectra.wavelength.min() > 0):
        raise SkySubtractionError(
            "The wavelengths must be finite and positive, and only rise or only fall along "
            "every spectrum."
        )
    return spectra.wavelength


def _read_stored_values(block: Block) -> np.ndarray:
    values = np.array(block.stored.flux, float, order="C")
    masked = block.stored.find_gaps(np.ones_like(values), block.encoding, block.index)[1]
    values[~np.isfinite(values) | (False if masked is None else masked)] = np.nan
    return values


def _count_flags(block: Block) -> tuple[int, int]:
    stored, flagged = block.stored, block.stored.get_flags(block.encoding)
    if flagged is None:
        return 0, 1
    has_value = np.isfinite(stored.flux) & (stored.flux != 0)
    has_value &= True if stored.absent is None else ~stored.absent
    return int(np.count_nonzero(has_value & flagged)), int(np.count_nonzero(has_value))


def _sample_block(block: Block) -> tuple[tuple[int, int], np.ndarray]:
    return _count_flags(block), _read_stored_values(block)


def _find_data_extent(block: Block) -> tuple[np.ndarray, np.ndarray]:
    measured = np.abs(_read_stored_values(block)) > 0
    return measured.any(axis=0), measured.any(axis=1)


def _has_data(block: Block) -> np.ndarray:
    return _find_data_extent(block)[1]
