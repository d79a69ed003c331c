"""Saved models, and a subtractor of one's own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from skyaffiliate.subtractors import Learned, SkyEstimate, Table

from ..helpers import (
    ALL,
    RED,
    allow_warnings,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    get_small_cube_scene,
    get_small_fibre_scene,
    measure_sky_error,
    parametrize_methods,
    replace_flux,
    run_scene,
)

SAMPLES = Path(__file__).parents[1] / "data"


@parametrize_methods()
@pytest.mark.parametrize("make", [get_small_cube_scene, get_small_fibre_scene])
@allow_warnings("continuum comes from the offset", "did not converge")
def test_reloaded_model_gives_identical_output(method, make):
    scene, other = make(), make(seed=9)
    model = method.fit(scene.data, is_sky=scene.is_sky)
    model.write("model.fits")
    reloaded = sa.SkyModel.read("model.fits")
    assert reloaded.subtractor == method
    assert repr(reloaded) == repr(model)
    for data, inputs in (scene.data, {}), (other.data, {"is_sky": other.is_sky}):
        first, second = (
            m.apply(data, uncertainty=scene.uncertainty, **inputs) for m in (model, reloaded)
        )
        np.testing.assert_array_equal(get_flux(first.clean), get_flux(second.clean))
        np.testing.assert_array_equal(first.uncertainty.array, second.uncertainty.array)
        np.testing.assert_array_equal(first.source_mask, second.source_mask)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", ALL)
def test_models_of_every_format_still_open(name, version):
    """The samples were fitted to this scene, with the keyword ``seed=1``."""
    grid = tuple(RED[540:620])
    scene = get_cube_scene((16, 16), wavelength=grid, seed=1)
    model = sa.SkyModel.read(SAMPLES / f"model-v{version}-{name}.fits.gz")
    assert model.subtractor == ALL[name]
    assert measure_sky_error(scene, get_flux(model.apply(scene.data).clean)) < 0.8
    assert (
        compute_rms(
            np.interp(grid, model.wavelength.value, model.level.value) / scene.sky.mean(axis=(1, 2))
            - 1
        )
        < 0.03
    )


def test_stored_inputs_of_format_3_still_open():
    """The sample was fitted to this scene, with this flat, these positions and ``lines_only``."""
    scene = get_fibre_scene(20, 6, wavelength=tuple(RED[540:620]))
    flat = np.linspace(0.9, 1.1, scene.flux.size).reshape(scene.flux.shape)
    data = replace_flux(scene, scene.flux * flat).data
    inputs = {"throughput": flat, "positions": np.arange(40).reshape(20, 2), "lines_only": True}
    stored = sa.SkyModel.read(SAMPLES / "model-v3-inputs.fits.gz").apply(data)
    fresh = ALL["template"].run(data, is_sky=scene.is_sky, **inputs)
    assert (
        compute_rms((get_flux(stored.clean) - get_flux(fresh.clean)) / np.sqrt(scene.variance))
        < 0.3
    )


def test_newer_damaged_and_foreign_files():
    ALL["zap"].fit(get_cube_scene().data).write("model.fits")
    whole = Path("model.fits").read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 4
    with fits.open("model.fits") as hdus:
        last = hdus[-1].fileinfo()["hdrLoc"]
    for content, message in [
        (
            whole.replace(b"FORMATV =                    4", b"FORMATV =                    5"),
            "version 5.*Upgrade",
        ),
        (flipped, "damaged"),
        (whole[:last], "damaged"),
        (whole[:50_000], "truncated"),
    ]:
        Path("bad.fits").write_bytes(content)
        with pytest.raises(sa.SkySubtractionError, match=message):
            sa.SkyModel.read("bad.fits")
    get_cube_scene().write("cube.fits")
    with pytest.raises(sa.SkySubtractionError, match="not a saved sky model"):
        sa.SkyModel.read("cube.fits")
    with pytest.raises(sa.SkySubtractionError, match="exists"):
        sa.SkyModel.read("model.fits").write("model.fits")


@dataclass(frozen=True, kw_only=True)
class MeanSkySubtractor(sa.SkySubtractor):
    most: int = 500

    def learn(self, field):
        return Learned(field.spectra.wavelength, np.nanmean(field.sky_sample(self.most)[1], axis=0))

    def estimate(self, learned, field):
        return SkyEstimate(Table.of(field.spectra.n_spectra, learned.level))


def test_subclass_supports_containers_and_model_files():
    scene = get_fibre_scene()
    result = run_scene(scene, MeanSkySubtractor(most=50))
    np.testing.assert_allclose(
        get_flux(result.clean), scene.flux - scene.flux[scene.is_sky].mean(axis=0), atol=1e-2
    )
    result.model.write("model.fits")
    assert sa.SkyModel.read("model.fits").subtractor == MeanSkySubtractor(most=50)
