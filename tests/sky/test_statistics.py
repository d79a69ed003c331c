"""The statistics of a whole frame, against the simulation."""

import numpy as np
import pytest

from benchmarks.battery import judge
from benchmarks.battery.hazards import draw_exposure

from ..fitting.helpers import train_on_fibres


def test_noise_is_that_of_the_sky_fibres_on_and_off_the_lines():
    scene, field, _ = train_on_fibres()
    overview = field.overview
    ratio = overview.noise / np.sqrt(scene.variance[scene.is_sky].mean(axis=0))
    assert np.median(ratio[overview.on_line]) == pytest.approx(1, abs=0.1)
    assert np.median(ratio[~overview.on_line]) == pytest.approx(1, abs=0.1)


def test_airglow_is_present_and_no_line_is_nebular():
    overview = train_on_fibres()[1].overview
    assert overview.state == "present"
    assert overview.registration is not None
    assert not overview.is_nebular.any()


def test_bright_sky_line_at_the_end_of_the_range_is_not_garbage():
    exposure = draw_exposure("fibres", 11_000)
    assert judge.subtract(exposure, exposure.flux)[0]._field.overview.valid_channels.all()
