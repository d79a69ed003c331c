"""The detection of a source's emission at an atomic sky line."""

import numpy as np
import pytest

from skyaffiliate.fitting.isolated_lines import _has_excess_slope


@pytest.mark.parametrize("flat_field_error", [0, 0.05])
@pytest.mark.parametrize("source_flux", [0, 10])
def test_only_a_source_line_has_an_excess_slope(source_flux, flat_field_error):
    rng = np.random.default_rng(0)
    brightness = rng.uniform(0, 1, 200)
    line_flux = np.r_[rng.uniform(100, 300, 20), np.zeros(40)]
    window_flux = rng.normal(size=(brightness.size, line_flux.size))
    window_flux += flat_field_error * np.outer(brightness, line_flux)
    window_flux[:, 3] += source_flux * brightness
    has_excess = _has_excess_slope(
        window_flux, brightness, line_flux=line_flux, noise=np.ones(line_flux.size), window=3
    )
    assert has_excess == (source_flux > 0)
