"""The weighted mean of cleaned exposures, a few channels at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from ..core import parallel
from .grid import StackGrid
from .outliers import reject_outliers
from .stack_input import StackInput

MAX_BATCH_SIZE = 8  # exposures that are held together to find outliers; bounds the memory
BLOCKS_PER_BATCH = 2  # the samples of a batch's slabs, in blocks
MIN_SLAB_CHANNELS, MAX_SLAB_CHANNELS = 6, 64  # for a continuum to be measurable, and flat
MIN_COVERAGE = 0.5  # of a voxel by all exposures together, so that the edges keep their area


class StackSlab(NamedTuple):
    """The stack's (channels, y, x) ``flux`` and ``variance``, and the ``coverage`` summed."""

    flux: np.ndarray
    variance: np.ndarray
    coverage: np.ndarray


def _split_batches(inputs: Sequence[StackInput]) -> list[Sequence[StackInput]]:
    """Return groups of about equal size, whose exposures are close on the sky."""
    centres = np.array([[side.start + side.stop for side in x.spatial.box] for x in inputs])
    if len(inputs) <= MAX_BATCH_SIZE:
        return [inputs]
    order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
    halves = ([inputs[index] for index in half] for half in np.array_split(order, 2))
    return [batch for half in halves for batch in _split_batches(half)]


def _combine_slab(
    batches: list[Sequence[StackInput]], grid: StackGrid, unit: float, channels: slice
) -> StackSlab:
    """Return some channels of the stack. An exposure has one weight in each plane."""
    shape = (*grid.shape, channels.stop - channels.start)
    total, weight, variance, coverage = np.zeros((4, *shape), np.float32)
    for batch in batches:
        slabs = [slab for exposure in batch if (slab := exposure.resample(channels, unit))]
        reject_outliers(slabs, shape)
        for slab in slabs:
            weights = slab.coverage * np.nan_to_num(1 / slab.typical_variance)
            coverage[slab.box] += slab.coverage
            weight[slab.box] += weights
            total[slab.box] += weights * slab.flux
            variance[slab.box] += np.square(weights) * slab.variance
    is_covered = coverage >= MIN_COVERAGE
    factor = np.float32(unit) / np.where(is_covered, weight, np.nan)
    return StackSlab(
        flux=np.moveaxis(total * factor, -1, 0),
        variance=np.moveaxis(variance * factor * factor, -1, 0),
        coverage=np.sum(coverage, axis=-1, where=is_covered),
    )


def generate_stack_slabs(inputs: Sequence[StackInput], grid: StackGrid) -> Iterator[StackSlab]:
    """Yield the stack's channels in order, computed in parallel."""
    batches, first = _split_batches(inputs), inputs[0]
    plane_size = grid.shape[0] * grid.shape[1] * max(map(len, batches))
    step = BLOCKS_PER_BATCH * first.spectra.block_size // plane_size
    count = grid.wavelength.size
    slab_count = -(-count // int(np.clip(step, MIN_SLAB_CHANNELS, MAX_SLAB_CHANNELS)))
    edges = np.linspace(0, count, slab_count + 1).astype(int).tolist()
    slices = list(starmap(slice, pairwise(edges)))
    # Sums are taken in the first exposure's internal unit, whose squares suit single precision.
    combine = partial(_combine_slab, batches, grid, float(np.median(first.factor)))
    yield from parallel.map_in_threads(combine, slices, first.spectra.n_threads, "Stacking")
    for exposure in inputs:
        exposure.spectra.backing.check()
