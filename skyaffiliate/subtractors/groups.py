"""Frames that hold the fibres of several spectrographs, each of which has its own sky."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.estimate import SkyEstimate, Table
from ..core.spectra import Spectra
from ..fitting import Field
from ..sources import Inputs

Estimator = Callable[[Spectra, Inputs], tuple[SkyEstimate, list[str]]]
MIN_SKY_COUNT = 2  # fibres, without which a spectrograph takes the sky of all


def list_groups(field: Field) -> list[np.ndarray]:
    """Return the fibres of each spectrograph that can be fitted alone."""
    groups, sources = field.inputs.groups, field.sources
    if groups is None or sources.filled or not field.is_fitted_exposure:
        return []
    counts = np.bincount(groups[sources.sky_index])
    return [np.flatnonzero(groups == group) for group in np.flatnonzero(counts >= MIN_SKY_COUNT)]


def _select_fibres(field: Field, index: np.ndarray) -> tuple[Spectra, Inputs]:
    native, inputs = field.native, field.inputs
    spectra = Spectra.from_arrays(native, native.flux(index), native.variance(index), index.shape)
    grid = native.wavelength if native.stated is None else native.stated
    return replace(spectra, wavelength=grid if grid.ndim == 1 else grid[index]), replace(
        inputs,
        source_mask=None,
        is_sky=np.isin(index, field.sources.sky_index),
        throughput=None if inputs.throughput is None else inputs.throughput[index],
        positions=None if inputs.positions is None else inputs.positions[index],
        groups=None,
        sky_state=field.overview.state,
    )


def merge_estimates(
    field: Field, estimator: Estimator, estimate_all: Callable[[], SkyEstimate]
) -> SkyEstimate:
    """Return each spectrograph's sky from ``estimator``, and the rest from ``estimate_all``."""
    groups, shape = list_groups(field), (field.native.n_spectra, field.native.n_channels)
    sky, ratio = np.zeros(shape, np.float32), np.ones(shape, np.float32)

    def store_estimate(index: np.ndarray | slice, estimate: SkyEstimate) -> None:
        sky[index] = estimate.sky()
        ratio[index] = 1 if estimate.variance_ratio is None else estimate.variance_ratio()

    if sum(map(len, groups)) < len(sky):
        store_estimate(slice(None), estimate_all())
    for index in groups:
        estimate, notes = estimator(*_select_fibres(field, index))
        store_estimate(index, estimate)
        field.notes.extend(notes)
    field.remarks.append(f"The fibres of {len(groups)} spectrographs were fitted apart.")
    return SkyEstimate(Table(sky), Table(ratio))
