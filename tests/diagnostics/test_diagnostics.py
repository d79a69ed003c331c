"""Summaries, plots, the report, the widget and the comparison."""

import re
from pathlib import Path

import astropy.units as u
import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import VarianceUncertainty
from ipyevents import Event

import skyaffiliate as sa
from skyaffiliate import diagnostics
from skyaffiliate.cli import main
from skyaffiliate.diagnostics.explorer import _Explorer
from skyaffiliate.diagnostics.report import _build_mean_residual_panels

from ..helpers import (
    ALL,
    allow_warnings,
    build_spectrum,
    get_cube_scene,
    get_fibre_scene,
    get_filled_scenes,
    get_flux,
    get_small_cube_scene,
    get_small_fibre_scene,
    parametrize_methods,
    replace_flux,
    run_scene,
)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@parametrize_methods()
@pytest.mark.parametrize(
    "scene", [get_small_cube_scene(), get_small_fibre_scene(own_grids=True)], ids=["cube", "fibres"]
)
@allow_warnings("did not converge")
def test_overview_and_summaries(method, scene):
    result = run_scene(scene, method)
    figure = result.plot()
    figure.canvas.draw()
    assert "ct" in figure.axes[0].get_ylabel()
    name = type(method).__name__
    assert all(
        name in text
        for text in (
            repr(result),
            result._repr_html_(),
            result.model._repr_html_(),
            method._repr_html_(),
        )
    )
    assert all(row in repr(result) for row in ("Verdict", "Error on sky lines", "Bad spectra"))


def test_plots_show_the_result_on_the_given_axes():
    result = run_scene(get_cube_scene(density=1.0))
    ax = plt.figure().add_subplot()
    assert diagnostics.plot_spectrum(result, (4, 7), radius=0, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[1].get_ydata(), get_flux(result.clean)[:, 4, 7], atol=1e-3)
    assert hasattr(diagnostics.plot_mask(result), "coords")
    np.testing.assert_array_equal(
        diagnostics.plot_coefficients(result, 1).images[0].get_array(), result.coefficients[1]
    )
    assert diagnostics.plot_variance_curve(result).lines[1].get_xdata() == [
        result.model.n_components
    ]
    with pytest.raises(sa.SkySubtractionError, match="not a position"):
        diagnostics.plot_spectrum(result, (99, 0))


def test_report_is_self_contained_and_escaped():
    get_cube_scene().write("<in>.fits")
    fits.setval("<in>.fits", "OBJECT", value="<script>alert(1)</script>")
    fits.setval("<in>.fits", "BUNIT", value="<b>$\\odd$</b>", ext=1)
    ALL["zap"].run(sa.read("<in>.fits")).report("page.html")
    page = Path("page.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page
    markup = re.sub(r"base64,[\w+/=]*", "", page)  # the pictures can spell any word
    assert not any(text in markup for text in ("<script", "<b>", "<in>", "http"))
    assert page.count('src="data:image/png') == page.count("<figcaption>") == 10
    assert page.index("Verdict: good") < page.index("<table")


@allow_warnings("comes from one spectrum")
def test_report_of_the_command_shows_its_options_the_sky_and_every_warning():
    scene = get_fibre_scene(30, 10)
    scene.write("in.fits")
    options = f"--sky-fibres {np.argmax(scene.is_sky)} --method median"
    assert (
        main(["subtract", "in.fits", "-o", "out.fits", *options.split(), "--report", "r.html"]) == 0
    )
    page = Path("r.html").read_text("utf-8")
    for text in (
        options,
        "The subtracted sky",
        "--offset-sky",
        "Check: The sky comes from one",
        "Serious",
    ):
        assert text in page


def test_report_of_a_filled_field_expects_the_lines_of_its_source():
    galaxy, offset = get_filled_scenes()
    panels = _build_mean_residual_panels(run_scene(galaxy, ALL["median"], offset_sky=offset.data))
    assert all("sources'" in panel.caption and "zero" not in panel.caption for panel in panels)


@pytest.mark.parametrize("scene", [get_cube_scene(), get_fibre_scene()], ids=["cube", "fibres"])
def test_explorer_redraws_without_a_refit(scene, monkeypatch):
    widget = run_scene(scene, ALL["pca"]).explore()
    monkeypatch.delattr(sa.PCASkySubtractor, "learn")
    controls, pictures, hint = widget.children
    picture = pictures.children[1]
    observed = {bytes(picture.value)}
    assert not hint.value
    for control, value in [(0, 3), (-1, 1), (-2, (7700, 7800))]:
        controls.children[control].value = value
        observed.add(bytes(picture.value))
    assert len(observed) == 4
    assert "result.with_components(1)" in hint.value


def run_with_ripple(scene, selection):
    """Give one spectrum a ripple on the sky lines that no model of the sky has."""
    flux = scene.flux.copy()
    sky = scene.sky[selection]
    flux[selection] += 0.3 * (sky - np.median(sky)) * np.random.default_rng(0).normal(size=sky.size)
    return run_scene(replace_flux(scene, flux))


def test_the_worst_fibre_is_named_and_explored_first():
    scene = get_fibre_scene()
    worst = int(np.flatnonzero(~scene.is_sky)[17])
    result = run_with_ripple(scene, worst)
    assert result.quality["residual"].argmax() == worst
    assert result.summary()["Bad spectra"] == f"1 of 60, most of all row {worst}"
    assert result.explore().children[0].children[0].value == worst


def test_a_variance_of_nan_gives_the_residuals_of_none():
    scene = get_fibre_scene()
    data = build_spectrum(scene.flux, scene.wavelength)
    given, without = (
        ALL["template"].run(data, is_sky=scene.is_sky, uncertainty=item).quality["residual"]
        for item in (VarianceUncertainty(np.full(scene.flux.shape, np.nan)), None)
    )
    assert np.isfinite(given).all()
    np.testing.assert_allclose(given, without, rtol=1e-5)


def test_explorer_starts_at_the_worst_spaxel_and_follows_a_click():
    explorer = _Explorer(run_with_ripple(get_cube_scene(), np.s_[:, 5, 31]), ipywidgets, Event)
    assert [slider.value for slider in explorer.position_sliders] == [5, 31]
    x, y = explorer.to_data.inverted().transform([8, 20])
    explorer.handle_click({"dataX": x, "dataY": explorer.image_height - y})
    assert [slider.value for slider in explorer.position_sliders] == [20, 8]


def test_compare_gives_spreads_and_explains_a_refusal():
    galaxy, _ = get_filled_scenes()
    (row,) = sa.compare(galaxy.data, [ALL["zap"]])
    assert np.isnan(row["residual"])
    assert row["note"].startswith("Refused: ")
    scene = get_cube_scene()
    table = sa.compare(
        scene.data, [ALL["zap"]], uncertainty=VarianceUncertainty(4 * scene.variance)
    )
    assert 0 < table["residual_spread"][0] < 0.2
    assert table["residual"][0] == pytest.approx(1, abs=0.05)  # although the variance is wrong


def test_compare_on_a_cube_shows_which_method_removes_line_flux():
    table = sa.compare(get_cube_scene((48, 48)).data)
    zap, zap2, median = table
    assert table["time"].unit == u.s
    assert zap["residual"] == pytest.approx(1, abs=0.05)
    assert median["residual"] > 1.1
    assert 0.99 < zap["bright_kept"] < 1.03
    assert zap2["bright_kept"] < 0.9


def test_compare_on_fibres():
    scene = get_fibre_scene(60, 20)
    template, median = sa.compare(
        scene.data, [ALL["template"], ALL["median"]], is_sky=scene.is_sky, line=791.3 * u.nm
    )
    assert template["residual"] < 1.1 < median["residual"]
    assert template["bright_kept"] == pytest.approx(1, abs=0.02)


def test_compare_with_an_offset_sky():
    galaxy, offset = get_filled_scenes()
    zap, median = sa.compare(galaxy.data, [ALL["zap"], ALL["median"]], offset_sky=offset.data)
    assert zap["residual"] < median["residual"]
    assert zap["bright_kept"] == pytest.approx(1, abs=0.03)
