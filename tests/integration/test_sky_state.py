"""The state of the sky, and what a model remembers of its exposure, as a user meets them."""

import warnings
from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..helpers import (
    ALL,
    DEFAULTS,
    FIBRE_GRID,
    allow_warnings,
    build_spectrum,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    parametrize_methods,
    replace_flux,
    run_scene,
)

SEED = 0
CUBE, OTHER = get_cube_scene((20, 22), seed=SEED), get_cube_scene((20, 22), seed=SEED + 100)
FIBRES = get_fibre_scene(seed=SEED)
SUBTRACTED = replace_flux(CUBE, CUBE.flux - CUBE.sky.mean(axis=(1, 2), keepdims=True))
PROTECT = [(7700 * u.AA, 8000 * u.AA)]
ZAP, TEMPLATE = ALL["zap"], ALL["template"]


def build_difference(a, b, scene=CUBE):
    """Return the largest difference between two results, in sigma."""
    return np.abs((get_flux(a.clean) - get_flux(b.clean)) / np.sqrt(scene.variance)).max()


def is_recognised(model, flux):
    """Return whether the model takes ``flux`` for its exposure, as a written file records it."""
    variance = np.resize(CUBE.variance, flux.shape)
    replace(CUBE, flux=flux, variance=variance).write("in.fits", overwrite=True)
    model.apply(sa.read("in.fits")).clean.write("out.fits", overwrite=True)
    return fits.getval("out.fits", "SKYAOWN")


@pytest.mark.parametrize(("scene", "state"), [(CUBE, "present"), (SUBTRACTED, "subtracted")])
def test_result_has_sky_state_and_reason(scene, state):
    measured = run_scene(scene).sky_state
    assert measured == state
    assert "sky lines" in measured.reason


@pytest.mark.parametrize(("scene", "state"), [(CUBE, "subtracted"), (SUBTRACTED, "present")])
@allow_warnings("share a smooth level")
def test_state_can_be_given(scene, state):
    measured = run_scene(scene, sky_state=state).sky_state
    assert measured == state
    assert "sky_state" in measured.reason


def test_given_state_is_remembered_for_the_fitted_exposure_only():
    ZAP.fit(SUBTRACTED.data, sky_state="present").write("model.fits")
    model = sa.SkyModel.read("model.fits")
    assert model.apply(SUBTRACTED.data).sky_state == "present"
    other = replace_flux(OTHER, OTHER.flux - OTHER.sky.mean(axis=(1, 2), keepdims=True))
    assert model.apply(other.data).sky_state == "subtracted"


@pytest.mark.parametrize("state", ["raw", "Present", "", True, 0, ["present"]])
def test_bad_state_is_refused(state):
    with pytest.raises(sa.SkySubtractionError, match="sky_state is 'present' or 'subtracted'"):
        run_scene(CUBE, sky_state=state)


@pytest.mark.parametrize(
    ("options", "state"), [([], "present"), (["--sky-state", "subtracted"], "subtracted")]
)
@allow_warnings("share a smooth level")
def test_command_records_the_state(options, state):
    CUBE.write("in.fits")
    assert main(["subtract", "in.fits", "-o", "out.fits", "--ncpu", "1", *options]) == 0
    header = fits.getheader("out.fits")
    assert header["SKYASTAT"] == state
    assert ("as given by sky_state" in "".join(header["HISTORY"])) == bool(options)


def test_command_refuses_a_bad_state(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["subtract", "in.fits", "-o", "out.fits", "--sky-state", "raw"])
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(word in message for word in ("--sky-state", "raw", "present", "subtracted"))


def test_false_alarm_rate_decides_how_much_noise_is_masked():
    strict, loose = (run_scene(CUBE, sa.ZAPSkySubtractor(false_alarm_rate=r)) for r in (1e-6, 0.2))
    assert loose.source_mask.mean() > strict.source_mask.mean() + 0.05
    loose.model.write("model.fits")
    assert sa.SkyModel.read("model.fits").subtractor.false_alarm_rate == 0.2


@pytest.mark.parametrize("rate", [0, 1, -0.1, 5, np.nan, "0.01", None, True])
def test_bad_false_alarm_rate_is_refused(rate):
    with pytest.raises(sa.SkySubtractionError, match="false_alarm_rate must be between 0 and 1"):
        sa.TemplateSkySubtractor(false_alarm_rate=rate)


@pytest.mark.parametrize(
    "fitted", [[CUBE], [OTHER], [CUBE, OTHER]], ids=["same", "another", "several"]
)
def test_protected_ranges_are_remembered(fitted):
    data = [scene.data for scene in fitted]
    model = ZAP.fit(data if len(data) > 1 else data[0], protect=PROTECT)
    model.write("model.fits")
    expected = model.apply(CUBE.data, protect=PROTECT)
    assert build_difference(model.apply(CUBE.data), expected) == 0
    assert build_difference(sa.SkyModel.read("model.fits").apply(CUBE.data), expected) < 1e-3
    assert build_difference(model.apply(CUBE.data, protect=[]), expected) > 0.05


@pytest.mark.parametrize("scene", [CUBE, OTHER], ids=["same", "another"])
def test_apply_reports_a_new_mask(scene):
    old, new = np.indices((20, 22)) < 4
    model = sa.ZAPSkySubtractor(auto_mask=False).fit(CUBE.data, source_mask=old)
    assert np.array_equal(model.apply(scene.data, source_mask=new).source_mask, new)
    assert np.array_equal(model.apply(scene.data).source_mask, old & (scene is CUBE))


@parametrize_methods(DEFAULTS)
@pytest.mark.parametrize("scene", [CUBE, FIBRES], ids=["cube", "fibres"])
def test_fit_then_apply_equals_run(method, scene):
    inputs = {"uncertainty": scene.uncertainty, "is_sky": scene.is_sky}
    whole = method.run(scene.data, **inputs)
    parts = method.fit(scene.data, **inputs).apply(scene.data, uncertainty=scene.uncertainty)
    assert build_difference(parts, whole, scene) < 1e-3
    np.testing.assert_allclose(parts.uncertainty.array, whole.uncertainty.array, rtol=1e-4)
    assert np.array_equal(parts.source_mask, whole.source_mask)
    assert parts.sky_state == whole.sky_state


@pytest.mark.parametrize("value", [1e4, np.nan])
def test_exposure_is_recognised_with_one_voxel_changed(value):
    model, flux = ZAP.fit(CUBE.data), CUBE.flux.copy()
    flux[model._record.origin.channels[1], 7, 9] = value
    assert is_recognised(model, flux)


def test_other_exposures_are_not_recognised():
    model, one_row = ZAP.fit(CUBE.data), CUBE.flux.copy()
    one_row[:, 7] *= 2
    assert not is_recognised(model, one_row)
    assert not is_recognised(model, CUBE.flux.repeat(2, axis=1))
    assert not is_recognised(model, OTHER.flux)


def test_fibres_with_doubled_rows_do_not_inherit_the_inputs_of_the_fit():
    mask = np.arange(FIBRES.is_sky.size) == np.argmax(FIBRES.is_sky)
    model = TEMPLATE.fit(FIBRES.data, is_sky=FIBRES.is_sky, source_mask=mask)
    assert model.apply(FIBRES.data).source_mask[mask].all()
    flux = FIBRES.flux * np.where(FIBRES.is_sky, 1, 2)[:, None]
    other = build_spectrum(flux, FIBRE_GRID, FIBRES.variance)
    assert not model.apply(other, is_sky=FIBRES.is_sky).source_mask[mask].any()


@parametrize_methods(["zap", "pca"])
def test_same_component_count_preserves_offset_result(method):
    result = run_scene(CUBE, method, offset_sky=OTHER.data, uncertainty=CUBE.uncertainty)
    again = result.with_components(result.model.segment_counts)
    assert build_difference(again, result) < 1e-3
    np.testing.assert_allclose(again.uncertainty.array, result.uncertainty.array, rtol=1e-4)
    assert again.notes == result.notes
    assert build_difference(result.with_components(0), result) > 0.1


@pytest.mark.parametrize("scene", [CUBE, FIBRES], ids=["cube", "fibres"])
def test_nmf_has_a_coefficient_for_each_component(scene):
    result = run_scene(scene, sa.NMFSkySubtractor())
    n = result.model.n_components
    assert n > 0
    assert result.model.components.shape == (n, scene.wavelength.size)
    assert result.coefficients.shape == (n, *scene.source_mask.shape)
    assert np.isfinite(result.coefficients).all()


@parametrize_methods(["template", "pca", "nmf", "bspline", "median"])
def test_wavelength_gap_warns_and_inflates_uncertainty(method):
    gap, objects = (FIBRE_GRID > 7700) & (FIBRE_GRID < 7800), ~FIBRES.is_sky
    scene = replace_flux(FIBRES, np.where(np.outer(FIBRES.is_sky, gap), np.nan, FIBRES.flux))
    with pytest.warns(sa.SkySubtractionWarning, match=r"No sky spectrum covers 770\d-7(79\d|800) "):
        result = run_scene(scene, method)
    error, variance = get_flux(result.clean) - FIBRES.source, result.uncertainty.array
    inside = np.ix_(objects, gap)
    assert compute_rms((error / np.sqrt(FIBRES.variance))[inside]) > 3
    assert 0.5 < compute_rms((error / np.sqrt(variance))[inside]) < 1.5
    assert np.median((variance / FIBRES.variance)[np.ix_(objects, ~gap)]) < 1.3


def test_one_sky_fibre_with_a_gap_gives_no_warning():
    flux = FIBRES.flux.copy()
    flux[np.argmax(FIBRES.is_sky), 600:720] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error", sa.SkySubtractionWarning)
        assert run_scene(replace_flux(FIBRES, flux)).notes == ()


def test_sky_of_a_fourier_transform_cube_is_present():
    y, x = np.indices((30, 30))
    wavenumber = np.linspace(15430, 14600, 300)
    shift = 1 + (80 * np.square(np.hypot(x - 15, y - 15) / 21) + 20 * x / 30)[..., None] / 3e5
    lines = {6498.7: 300, 6533: 250, 6553.6: 200, 6577.3: 150, 6604: 50, 6828: 250, 6834: 300}
    sky = 100 + sum(
        peak * np.sinc((wavenumber - 1e8 / centre * shift) / 3.5) for centre, peak in lines.items()
    )
    flux = sky + np.random.default_rng(0).normal(0, 10, sky.shape)
    result = ZAP.run(build_spectrum(flux, 1e8 / wavenumber, spectral_axis_index=2))
    assert result.sky_state == "present"
    assert compute_rms(get_flux(result.sky) - sky) < 0.4 * compute_rms(
        np.median(flux, axis=(0, 1)) - sky
    )
