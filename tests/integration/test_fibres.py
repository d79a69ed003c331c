"""The fibre methods against simulated truth."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from specutils import SpectralRegion, SpectrumList

import skyaffiliate as sa
from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.simulate import lamost_like

from ..helpers import (
    ALL,
    DEFAULTS,
    FIBRE_GRID,
    allow_warnings,
    build_spectrum,
    compute_rms,
    evaluate_gaussian,
    get_fibre_scene,
    get_flux,
    measure_sky_error,
    parametrize_methods,
    replace_flux,
    run_scene,
    subtract_scene_sky,
    with_source,
)

SKY = get_fibre_scene().sky.mean(axis=0)
ON_LINE = int(SKY.argmax())
OFF_LINE = int(np.convolve(SKY, np.ones(41), "same")[60:-60].argmin()) + 60


def measure_mean_error(scene):
    return score(scene, scene.flux - scene.flux[scene.is_sky].mean(axis=0))["on_lines"]


@pytest.mark.parametrize(
    ("name", "max_value", "bias"),
    [("template", 0.25, 0.01), ("pca", 0.6, 0.02), ("nmf", 0.6, 0.02), ("bspline", 1.0, 0.02)],
)
def test_accuracy(name, max_value, bias):
    scene = lamost_like(seed=11)
    measured = score(scene, subtract_scene_sky(scene, ALL[name]))
    assert measured["on_lines"] < max_value * measure_mean_error(scene)
    assert abs(measured["bright_bias"]) < bias


def test_default_for_fibres_is_the_template():
    scene = get_fibre_scene()
    np.testing.assert_array_equal(
        get_flux(sa.subtract_sky(scene.data, is_sky=scene.is_sky)),
        subtract_scene_sky(scene, ALL["template"]),
    )


def test_the_papers_penalty_shrinks_the_sky_and_the_default_does_not():
    scene = get_fibre_scene()
    strong = 0.3 * SKY.max() < SKY

    def height(method):
        return (get_flux(run_scene(scene, method).sky)[:, strong] - 150).sum() / (
            scene.sky[:, strong] - 150
        ).sum()

    assert height(sa.NMFSkySubtractor.zhang2016(alpha=1.5, beta=6)) < 0.95
    assert height(sa.NMFSkySubtractor(alpha=1.5, beta=6)) == pytest.approx(1, abs=0.005)


def test_nmf_warns_without_convergence():
    with pytest.warns(sa.SkySubtractionWarning, match="did not converge"):
        run_scene(get_fibre_scene(), sa.NMFSkySubtractor.zhang2016(max_iter=3))


def test_two_dimensional_spline_follows_the_slit():
    scene = get_fibre_scene(60, 20)
    tilt = np.gradient(np.gradient(SKY)) * np.linspace(-1, 1, 60)[:, None]
    scene = replace(scene, flux=(scene.flux + tilt).astype("f4"), sky=scene.sky + tilt)
    flat, sloped = (
        measure_sky_error(scene, subtract_scene_sky(scene, sa.BSplineSkySubtractor(slit_degree=d)))
        for d in (0, 1)
    )
    assert sloped < 0.5 * flat


@pytest.mark.parametrize("n_sky", [1, 2, 3])
@pytest.mark.parametrize("n_fibres", [6, 60])
@pytest.mark.parametrize(
    "grid",
    [FIBRE_GRID, np.linspace(5450, 5800, 440), np.linspace(4300, 5000, 800)],
    ids=["many", "one", "none"],
)
@allow_warnings("comes from one spectrum")
def test_default_is_never_worse_than_the_median(n_sky, n_fibres, grid):
    errors = np.zeros(2)
    for seed in range(3):
        scene = lamost_like(n_fibres, n_sky, wavelength=grid, seed=seed)
        errors += [
            measure_sky_error(scene, subtract_scene_sky(scene, ALL[name]), ~scene.is_sky)
            for name in ("template", "median")
        ]
    assert errors[0] <= errors[1]


@parametrize_methods()
@allow_warnings("did not converge")
def test_bad_sky_fibres_are_left_out_and_reported(method):
    scene = get_fibre_scene()
    star, dead = np.flatnonzero(scene.is_sky)[[2, 5]]
    flux = scene.flux.copy()
    flux[star] += 60
    flux[dead] = 0
    with pytest.warns(sa.SkySubtractionWarning, match=f"{star} .holds a source., {dead} .no data"):
        result = run_scene(replace_flux(scene, flux), method)
    assert set(result.model.rejected) == {star, dead}
    clean, objects = get_flux(result.clean), ~scene.is_sky
    assert not clean[dead].any()
    assert clean[star].mean() == pytest.approx(60, abs=6)
    assert measure_sky_error(scene, clean, objects) < 1.25 * measure_sky_error(
        scene, subtract_scene_sky(scene, method), objects
    )


@parametrize_methods()
def test_cosmic_rays_in_sky_fibres(method):
    scene = get_fibre_scene()
    flux = scene.flux.copy()
    for fibre, channel in zip(np.flatnonzero(scene.is_sky), [ON_LINE, OFF_LINE, 700], strict=False):
        flux[fibre, channel] += 1000 * np.sqrt(scene.variance[fibre, channel])
    objects = ~scene.is_sky
    assert measure_sky_error(
        scene, subtract_scene_sky(replace_flux(scene, flux), method), objects
    ) < 1.25 * measure_sky_error(scene, subtract_scene_sky(scene, method), objects)


@parametrize_methods()
@allow_warnings("comes from one spectrum", "did not converge")
def test_degenerate_frames(method):
    scene = get_fibre_scene()
    with pytest.raises(sa.SkySubtractionError, match=r"No sky fibres.*is_sky"):
        method(scene.data)
    with pytest.raises(sa.SkySubtractionError, match="No sky fibres"):
        method(scene.data, is_sky=[])
    with pytest.raises(sa.SkySubtractionError, match="indices from 0 to 59"):
        method(scene.data, is_sky=[60])
    with pytest.raises(sa.SkySubtractionError, match="one spectrum"):
        method(scene.data[0])
    pair = lamost_like(2, 1, wavelength=FIBRE_GRID)
    assert measure_sky_error(pair, subtract_scene_sky(pair, method)) < 3


@parametrize_methods(DEFAULTS)
def test_low_counts_are_not_biased(method):
    scene = get_fibre_scene(60, 30, continuum=2.0, read_noise=0.0)
    counts = np.random.default_rng(4).poisson(scene.variance).astype("f4")
    clean = subtract_scene_sky(replace(scene, flux=counts, variance=counts), method)
    assert abs(np.mean(counts - clean - scene.sky)) < 0.035


@pytest.mark.parametrize(
    "options",
    [
        {"sky_broadening": 0.1},
        {"throughput_scatter": 0.08},
    ],
)
def test_template_with_unlike_fibres(options):
    default, harder = (lamost_like(seed=3, **item) for item in ({}, options))
    assert (
        score(harder, subtract_scene_sky(harder))["on_lines"]
        < 1.3 * score(default, subtract_scene_sky(default))["on_lines"]
    )


@parametrize_methods(["template", "pca", "nmf"])
@pytest.mark.parametrize("channel", [ON_LINE, OFF_LINE], ids=["on", "off"])
@pytest.mark.parametrize("kind", ["emission", "absorption"])
def test_feature_that_all_objects_share(method, channel, kind):
    plain = get_fibre_scene(120, 15)
    if (kind, channel) == ("absorption", ON_LINE):
        # Beside the brightest line's own 1.2 % changes, a star's absorption is hardly there.
        channel = int(
            np.argmin(
                np.abs(SKY - 5 * 150) + 1e6 * (np.maximum(np.roll(SKY, 1), np.roll(SKY, -1)) > SKY)
            )
        )
    profile = evaluate_gaussian(np.arange(SKY.size), channel, 3.5) * ~plain.is_sky[:, None]
    source = (
        15 * np.sqrt(SKY[channel]) * profile
        if kind == "emission"
        else -0.6 * plain.source * profile
    )
    scene = with_source(plain, source)
    removed = (scene.flux - subtract_scene_sky(scene, method)) - (
        plain.flux - subtract_scene_sky(plain, method)
    )
    assert 1 - removed[profile > 0.02].sum() / source[profile > 0.02].sum() == pytest.approx(
        1, abs=0.03
    )


@parametrize_methods()
@allow_warnings("did not converge")
def test_own_grids_and_lengths(method):
    scene = get_fibre_scene(own_grids=True)
    cuts = [slice(i % 7, -1 - i % 11) for i in range(60)]
    data = SpectrumList(
        build_spectrum(f[c], w[c])
        for f, w, c in zip(scene.flux, scene.wavelength, cuts, strict=True)
    )
    result = method.run(data, is_sky=scene.is_sky)
    errors = []
    for i, (old, new, sky) in enumerate(zip(data, result.clean, result.sky, strict=True)):
        assert np.array_equal(new.spectral_axis, old.spectral_axis)
        np.testing.assert_allclose(new.flux + sky.flux, old.flux, atol=1e-2 * u.count)
        errors.append(
            compute_rms(
                (sky.flux.value - scene.sky[i, cuts[i]]) / np.sqrt(scene.variance[i, cuts[i]])
            )
        )
    common = get_fibre_scene()
    assert compute_rms(errors) < 1.5 * measure_sky_error(common, subtract_scene_sky(common, method))


@parametrize_methods(DEFAULTS)
def test_given_throughput(method):
    scene = get_fibre_scene(throughput_scatter=0.0)
    gain = np.random.default_rng(0).uniform(0.5, 1.5, 60)
    clean = subtract_scene_sky(
        replace(scene, flux=(scene.flux * gain[:, None]).astype("f4")), method, throughput=gain
    )
    assert (
        measure_sky_error(scene, clean / gain[:, None])
        < 1.2 * measure_sky_error(scene, subtract_scene_sky(scene, method)) + 0.02
    )


@parametrize_methods(["template", "bspline"])
def test_throughput_comes_from_the_sky_lines(method):
    scene = get_fibre_scene(throughput_scatter=0.0)
    gain = np.random.default_rng(0).uniform(0.7, 1.3, (60, 1))
    sky = get_flux(run_scene(replace_flux(scene, scene.flux * gain), method).sky)
    assert compute_rms(sky.sum(axis=1) / (scene.sky * gain).sum(axis=1) - 1) < 0.015


@parametrize_methods(["template", "pca", "nmf", "zhang2016", "zap", "zap2"])
@pytest.mark.parametrize("form", ["pair", "list", "region"])
def test_protected_range_takes_no_part_in_the_fit(method, form):
    scene = get_fibre_scene()
    row, centre = int(np.flatnonzero(~scene.is_sky)[0]), FIBRE_GRID[ON_LINE]
    limits = (centre - 12) * u.AA, ((centre + 12) * u.AA).to(u.nm)
    protect = {
        "pair": limits,
        "list": [limits],
        "region": SpectralRegion(limits[0], limits[1].to(u.AA)),
    }[form]
    model, flux = method.fit(scene.data, is_sky=scene.is_sky), scene.flux.copy()
    flux[row] += 2 * np.sqrt(SKY[ON_LINE]) * evaluate_gaussian(np.arange(SKY.size), ON_LINE, 2.5)
    with_line = get_flux(model.apply(replace_flux(scene, flux).data, protect=protect).sky)
    without = get_flux(model.apply(scene.data, protect=protect).sky)
    assert abs((with_line - without)[row].sum() / (flux - scene.flux)[row].sum()) < 0.01
    assert without[row, ON_LINE] == pytest.approx(scene.sky[row, ON_LINE], rel=0.1)


@parametrize_methods(["template", "pca", "nmf", "median"])
def test_uncertainty_matches_the_errors(method):
    scene = lamost_like(seed=12)
    result = run_scene(scene, method)
    z = (get_flux(result.clean) - scene.source) / np.sqrt(result.uncertainty.array)
    on = sky_line_channels(scene.sky.mean(axis=0))
    assert compute_rms(z[:, on]) == pytest.approx(1, abs=0.05)
    assert compute_rms(z[:, ~on]) == pytest.approx(1, abs=0.05)


def test_subtracted_frame_loses_its_residuals():
    scene = lamost_like(seed=2)
    mean = scene.flux[scene.is_sky].mean(axis=0)
    measured = score(scene, subtract_scene_sky(replace_flux(scene, scene.flux - mean)))
    assert measured["on_lines"] < 0.4 * measure_mean_error(scene)
    assert abs(measured["bright_bias"]) < 0.01


@parametrize_methods(["template", "pca", "nmf"])
def test_protecting_a_sky_line_with_sources_on_it_adds_nothing(method):
    scene = lamost_like(100, 10, seed=3)
    clean = subtract_scene_sky(scene, method, protect=[7900, 7925] * u.AA)
    near = np.abs(scene.wavelength - 7914) < 6
    error = (scene.flux - clean - scene.sky)[:, near].sum(axis=1)
    assert compute_rms(error / np.sqrt(scene.variance[:, near].sum(axis=1))) < 1


@allow_warnings("Sky fibres left out")
def test_very_uneven_fibres_still_count_as_unsubtracted():
    scene = lamost_like(100, 10, seed=1, throughput_scatter=0.2)
    assert score(scene, subtract_scene_sky(scene))["on_lines"] < 0.4


@parametrize_methods(["template", "pca", "nmf", "zap"])
def test_broken_fibres_are_fitted_without_affecting_others(method):
    scene = get_fibre_scene()
    broken, gains = np.flatnonzero(~scene.is_sky)[:4], np.array([[0.4], [0.2], [0.05], [0]])
    flux = scene.flux.copy()
    flux[broken] = flux[broken] * gains + np.random.default_rng(0).normal(0, 4, flux[broken].shape)
    sky = get_flux(run_scene(replace_flux(scene, flux), method).sky)
    assert np.abs((sky[broken] - gains * scene.sky[broken]).mean(axis=1)).max() < 0.03 * SKY.mean()
    others = np.delete(np.arange(len(flux)), broken)
    default = measure_sky_error(scene, subtract_scene_sky(scene, method), others)
    assert measure_sky_error(scene, scene.flux - sky, others) < 1.2 * default


@parametrize_methods()
def test_sky_fibres_counted_from_one_are_refused(method):
    scene = get_fibre_scene()
    with pytest.raises(sa.SkySubtractionError, match="counts from 0"):
        run_scene(scene, method, is_sky=(np.flatnonzero(scene.is_sky) + 1) % scene.is_sky.size)


@parametrize_methods(["template", "pca", "nmf"])
def test_many_lines_at_one_redshift_in_all_objects(method):
    grid = np.linspace(5700, 9000, 3000)
    scene, rng = lamost_like(80, 12, wavelength=grid, seed=2), np.random.default_rng(0)
    rest = {5876: 60, 6300: 75, 6364: 25, 6548: 150, 6563: 1500, 6583: 450, 6678: 18, 6716: 225}
    rest |= {6731: 165, 7065: 30, 7136: 75, 7320: 30, 7330: 25}
    shift = 1.165 * (1 + rng.normal(0, 1e-4, (80, 1)))
    gas = sum(
        height * evaluate_gaussian(grid, centre * shift, 1.9) for centre, height in rest.items()
    )
    source = (gas * rng.uniform(0.7, 1.3, (80, 1)) + 100) * ~scene.is_sky[:, None]
    variance = scene.sky + source + 16
    flux = scene.sky + source + rng.normal(size=source.shape) * np.sqrt(variance)
    scene = replace(replace_flux(scene, flux), variance=variance)
    error = (scene.flux - subtract_scene_sky(scene, method) - scene.sky) / np.sqrt(variance)
    assert np.abs(np.median(error, axis=0)).max() < 1.5
    assert compute_rms(error) < 0.45
