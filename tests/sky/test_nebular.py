"""Gas against airglow, in simulated residuals."""

import numpy as np
import pytest

from skyaffiliate.sky.airglow import SkyLineTemplate
from skyaffiliate.sky.nebular import flag_nebular_windows
from skyaffiliate.sky.windows import Windows

from .helpers import render_catalogue


@pytest.mark.parametrize(("variation", "is_gas"), [(0.02, False), (0.5, True)])
def test_a_line_that_varies_far_more_than_the_airglow_is_gas(variation, is_gas):
    random, lines = np.random.default_rng(0), render_catalogue(0, 3)
    windows = Windows.from_line_minima(lines, 3)
    window = windows.window_index[lines.argmax()]
    deviations = 0.02 * random.normal(size=(200, 1)) * lines + random.normal(size=(200, lines.size))
    deviations += (
        variation * random.normal(size=(200, 1)) * lines * (windows.window_index == window)
    )
    is_nebular = flag_nebular_windows(
        deviations,
        lines,
        noise=np.ones(lines.size),
        template=SkyLineTemplate(lines, lines, 3, None),
        windows=windows,
        is_sky_present=True,
    )
    assert np.flatnonzero(is_nebular).tolist() == [window] * is_gas
