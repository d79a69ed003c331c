"""A noiseless airglow spectrum."""

import numpy as np

from skyaffiliate.numerics.lines import (
    FWHM_PER_SIGMA,
)
from skyaffiliate.sky.catalogue import load_catalogue

from ..helpers import RED, evaluate_gaussian


def render_catalogue(shift, width):
    """Return the catalogue on the grid ``RED``, with a shift and a FWHM in channels."""
    lines = load_catalogue()[np.abs(load_catalogue()["wavelength"] - RED.mean()) < 600]
    centre = (lines["wavelength"] - RED[0]) / 1.25 + shift
    height = evaluate_gaussian(np.arange(RED.size)[:, None], centre, width / FWHM_PER_SIGMA)
    height = height @ lines["strength"]
    return 300 * height / height.max()
