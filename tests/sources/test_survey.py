"""What the one pass over an exposure measures."""

import numpy as np
import pytest

from skyaffiliate.sources.survey import survey_exposure

from ..fitting.fields import prepare_scene
from ..helpers import compute_rms, get_cube_scene, get_fibre_scene, replace_flux


def test_throughput_of_fibres_comes_from_their_sky_lines():
    scene = get_fibre_scene(throughput_scatter=0.0)
    expected = np.random.default_rng(0).uniform(0.6, 1.4, 60)
    field = prepare_scene(scene)
    spectra = prepare_scene(replace_flux(scene, scene.flux * expected[:, None])).spectra
    spectra = spectra.with_encoding(scale=field.spectra.encoding.scale)
    throughput = survey_exposure(spectra, field.overview, None).throughput
    assert np.median(np.abs(throughput.values[:, 0] - expected)) < 0.02


@pytest.mark.parametrize("seed", range(2))
def test_cosmic_rays_in_many_voxels_are_no_source(seed):
    scene, rng = get_cube_scene((24, 24)), np.random.default_rng(seed)
    flux = scene.flux.copy()
    channels, y, x = rng.integers(0, [796, 24, 22], (2300, 3)).T
    charges = 10 ** rng.uniform(2, 4, channels.size)
    for offset in range(4):
        flux[channels + offset, y, x + offset // 2] += charges
    with_hits, without = (
        prepare_scene(item).detection for item in (replace_flux(scene, flux), scene)
    )
    assert with_hits.mask.mean() < 0.2
    assert not with_hits.outskirts
    assert compute_rms(with_hits.colours[0]) < 1.3 * compute_rms(without.colours[0])
