"""Sources that only show once the sky is gone."""

import numpy as np

from ..core.blocks import Block
from ..core.estimate import Table
from ..core.spectra import Spectra
from ..numerics import robust
from ..numerics.arrays import fill_nan
from ..numerics.lines import apply_matched_filter
from ..sky import Overview
from . import segments

FIBRE_SIGMA, SPAXEL_SIGMA = 5.5, 4.5  # of a line; in a cube, three spaxels must have it


def find_remaining_lines(spectra: Spectra, overview: Overview, sky: Table) -> np.ndarray:
    """Return the spectra that hold an emission line after ``sky`` is subtracted."""
    continuum = overview.continuum()

    def measure_strongest_line(block: Block) -> np.ndarray:
        x = block.read() - sky(block.index)
        z = apply_matched_filter(fill_nan(x - continuum(x)) / overview.noise, overview.line_width)
        return z.max(axis=1) / np.maximum(robust.compute_rms(z[:, ::8].T), 1)

    image = np.concatenate(list(spectra.map(measure_strongest_line, "Masking"))).reshape(
        spectra.shape
    )
    if not spectra.is_cube:
        return image > FIBRE_SIGMA
    return segments.mask_sources(
        segments.compute_source_distance(image, SPAXEL_SIGMA, min_pixel_count=3),
        np.ones(image.shape, bool),
    )
