"""Classification of raw and sky-subtracted scenes."""

import numpy as np
import pytest

from skyaffiliate.containers import open_container
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.sky import SkyState, measure_sky_statistics
from skyaffiliate.sky.sample import sample_spectra

from ..helpers import get_cube_scene, get_fibre_scene, replace_flux

SCENES = {
    "cube": lambda: get_cube_scene((20, 22), seed=0),
    "fibres": lambda: get_fibre_scene(seed=0),
}


def measure_statistics(scene, state=None):
    spectra = validate_spectra(open_container(scene.data, scene.uncertainty).spectra)
    index = np.arange(spectra.n_spectra)
    candidates = index if scene.is_sky is None else index[scene.is_sky]
    return measure_sky_statistics(sample_spectra(spectra, candidates), candidates, state=state)


@pytest.mark.parametrize("kind", SCENES)
def test_raw_scene_is_classified_as_present(kind):
    scene = SCENES[kind]()
    statistics = measure_statistics(scene)
    assert statistics.state == "present"
    assert statistics.has_sky_lines
    sky = scene.sky.mean(axis=(1, 2) if kind == "cube" else 0)
    assert np.corrcoef(statistics.lines, sky)[0, 1] > 0.98
    assert np.median(statistics.noise / np.sqrt(sky + scene.read_noise**2)) == pytest.approx(
        1, abs=0.15
    )


@pytest.mark.parametrize("kind", SCENES)
def test_subtracted_scene_is_classified_by_its_variance(kind):
    scene = SCENES[kind]()
    sky = scene.sky.mean(axis=(1, 2) if kind == "cube" else 0, keepdims=True)
    statistics = measure_statistics(replace_flux(scene, scene.flux - sky))
    assert statistics.state == "subtracted"
    assert "variance" in statistics.state.reason
    assert not statistics.has_sky_lines
    assert np.corrcoef(statistics.lines, sky.ravel())[0, 1] > 0.9


def test_explicit_state_overrides_the_classification():
    statistics = measure_statistics(SCENES["cube"](), SkyState("subtracted", "as given"))
    assert (statistics.state, statistics.state.reason, statistics.has_sky_lines) == (
        "subtracted",
        "as given",
        False,
    )
