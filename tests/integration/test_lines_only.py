"""Removing the airglow lines, and no continuum, without blank sky."""

import numpy as np
import pytest
from astropy.io import fits
from scipy import ndimage

import skyaffiliate as sa
from benchmarks.filled import score_lines
from skyaffiliate.cli import main

from ..helpers import (
    ALL,
    allow_warnings,
    compute_rms,
    evaluate_gaussian,
    find_real_data,
    get_cube_scene,
    get_fibre_scene,
    get_filled_scenes,
    get_flux,
    parametrize_methods,
    replace_flux,
    run_scene,
)


def split_continuum_and_lines(scene, result):
    """Return the sky taken between the lines, and the narrow sky error in sigma."""
    sky, true, variance = (
        np.moveaxis(x, 0, -1) if x.ndim == 3 else x
        for x in (get_flux(result.sky), scene.sky, scene.variance)
    )
    mean = true.reshape(-1, true.shape[-1]).mean(axis=0)
    error = sky - true
    error = error - np.apply_along_axis(ndimage.median_filter, -1, error, 101)  # fastest in 1-D
    return sky[..., mean < np.quantile(mean, 0.2)].mean(), compute_rms(error / np.sqrt(variance))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_filled_field(seed):
    galaxy = get_filled_scenes(seed=seed)[0]
    result = run_scene(galaxy, lines_only=True)
    scores = score_lines(galaxy, get_flux(result.sky))
    assert scores["under_sources"] < 0.5
    assert abs(scores["bright_bias"]) < 0.12
    assert abs(split_continuum_and_lines(galaxy, result)[0]) < 0.01 * 40
    assert result.notes == ()


@parametrize_methods()
@pytest.mark.parametrize("kind", ["blank sky", "filled", "fibres"])
def test_every_method_leaves_the_continuum(method, kind):
    scene = {
        "blank sky": lambda: get_cube_scene((20, 22)),
        "filled": lambda: get_filled_scenes()[0],
        "fibres": get_fibre_scene,
    }[kind]()
    smooth, narrow = split_continuum_and_lines(scene, run_scene(scene, method, lines_only=True))
    assert abs(smooth) < 0.05 * np.median(scene.sky)
    assert narrow < (
        1
        if kind == "filled"
        else 1.1 * split_continuum_and_lines(scene, run_scene(scene, method))[1] + 0.1
    )


@allow_warnings("sources do not change")
def test_one_spectrum_keeps_its_lines_between_those_of_the_sky():
    scene = get_fibre_scene()
    grid, row = scene.wavelength, int(np.flatnonzero(scene.is_sky)[0])
    line = 200 * (evaluate_gaussian(grid, 7650, 2) - 0.3 * evaluate_gaussian(grid, 8170, 3))
    plain, added = (
        ALL["template"].run(
            replace_flux(scene, scene.flux + 300 + extra).data[row], lines_only=True
        )
        for extra in (0, line)
    )
    error = get_flux(plain.sky) - scene.sky[row]
    assert (
        compute_rms((error - ndimage.median_filter(error, 101)) / np.sqrt(scene.variance[row])) < 1
    )
    assert np.median(get_flux(plain.clean)) == pytest.approx(450, rel=0.03)
    assert (get_flux(added.clean) - get_flux(plain.clean)) @ line / (line @ line) == pytest.approx(
        1, abs=0.03
    )
    assert "taken for sky" in plain.notes[0]


def test_uniform_gas_at_rest_is_not_airglow():
    galaxy = get_filled_scenes()[0]
    line = (60 * evaluate_gaussian(galaxy.wavelength, 6716.4, 1.1))[:, None, None]
    removed = np.subtract(
        *(
            get_flux(run_scene(replace_flux(galaxy, galaxy.flux + x), lines_only=True).sky)
            for x in (line, 0)
        )
    )
    assert abs((removed * (line > 1)).mean(axis=(1, 2)).sum()) < 0.05 * line.sum()


def test_with_an_offset_or_a_saved_model():
    galaxy, offset = get_filled_scenes()
    ALL["zap"].fit(offset.data, lines_only=True).write("model.fits")
    for result in (
        run_scene(galaxy, offset_sky=offset.data, lines_only=True),
        sa.SkyModel.read("model.fits").apply(galaxy.data),
    ):
        smooth, narrow = split_continuum_and_lines(galaxy, result)
        assert abs(smooth) < 1
        assert narrow < 0.25
    with pytest.raises(sa.SkySubtractionError, match="give lines_only to the fit"):
        ALL["zap"].fit(offset.data).apply(offset.data, lines_only=True)


def test_lines_only_in_error_messages_and_command_line(capsys):
    galaxy = get_filled_scenes()[0]
    for data in get_fibre_scene().data, get_fibre_scene().data[0]:
        with pytest.raises(sa.SkySubtractionError, match="lines_only=True"):
            sa.subtract_sky(data)
    galaxy.write("in.fits")
    assert main(["subtract", "in.fits", "-o", "out.fits"]) == 1
    assert "--lines-only" in capsys.readouterr().err
    assert main(["subtract", "in.fits", "-o", "out.fits", "--lines-only"]) == 0
    assert score_lines(galaxy, galaxy.flux - fits.getdata("out.fits"))["under_sources"] < 0.5
    assert "Only the airglow lines" in "".join(fits.getheader("out.fits")["HISTORY"])


@pytest.mark.parametrize("name", ["sky_fors_0918", "sky_sinfo_1", "sky_sinfo_7", "*1h_VIS"])
@allow_warnings("sources do not change")
def test_real_skies(name):
    data = sa.read(find_real_data(f"sky_pairs/{name}.fits")[0]).data
    before, after = (
        np.nan_to_num(get_flux(x))[1000:] for x in (data, sa.subtract_sky(data, lines_only=True))
    )
    height = before - ndimage.percentile_filter(before, 20, 201)
    on = height > 0.05 * np.quantile(height, 0.995)
    assert np.abs(after - ndimage.median_filter(after, 201))[on].mean() < 0.2 * height[on].mean()
