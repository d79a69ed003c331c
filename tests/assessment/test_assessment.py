"""The assessment of a subtraction from its input and its output alone."""

from functools import cache
from importlib.resources import files
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from specutils import Spectrum

import skyaffiliate as sa
from benchmarks import pairs
from benchmarks.assessment import faults
from skyaffiliate.cli import main
from skyaffiliate.diagnostics import sky_line_channels

from ..helpers import (
    ALL,
    allow_warnings,
    build_spectrum,
    find_real_data,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    run_scene,
)

SCENES = {"cube": get_cube_scene((24, 26)), "fibres": get_fibre_scene(60, 20)}
# The figure that each fault must raise, and its expected value.
FIGURES = {
    "lose_line_between_sky_lines": ("source_lines_removed", 0.2),
    "lose_line_on_sky_line": ("source_lines_removed", 0.2),
    "lose_nebula": ("source_lines_removed", 0.2),
    "lose_star": ("source_continuum_removed", 0.2),
    "brighten_star": ("source_continuum_removed", -0.2),
    "subtract_source_line_from_all": ("negative_lines", 1),
    "leave_sky_lines": ("residual_sigma", 2),
    "oversubtract_sky_lines": ("residual_sigma", 2),
    "shift_sky_lines": ("residual_sigma", 2),
    "ruin_quarter_of_spectra": ("bad_spectra", 0.25),
    "oversubtract_continuum": ("negative_continuum", 1),
}


@cache
def build_case(kind):
    """Return the (spectra, channels) input without sources, and its perfect subtraction."""
    scene = SCENES[kind]
    arrays = scene.flux - scene.source, scene.sky, scene.variance
    flux, sky, variance = (x.reshape(len(x), -1).T if kind == "cube" else x for x in arrays)
    mean_sky = sky.mean(axis=0)
    case = faults.Case(
        shape=scene.source_mask.shape,
        clean=flux - sky,
        noise=np.sqrt(np.median(variance, axis=0)),
        lines=(mean_sky - np.quantile(mean_sky, 0.2)).clip(0),
        on_lines=sky_line_channels(mean_sky),
        line_width=2 if kind == "cube" else 4,
    )
    return flux, case


def assess_case(kind, added_to_input=0, added_to_output=0):
    flux, case = build_case(kind)
    data, clean = (
        build_spectrum(x.reshape(*case.shape, -1), SCENES[kind].wavelength, spectral_axis_index=-1)
        for x in (flux + added_to_input, case.clean + added_to_output)
    )
    return sa.assess_subtraction(data, clean)


@pytest.mark.parametrize("kind", SCENES)
def test_perfect_subtraction_is_good_and_names_no_spectrum(kind):
    assessment = assess_case(kind)
    assert assessment.verdict == "good"
    assert assessment.metrics["sky_lines_left"].value < 0.02
    assert not assessment.quality["is_bad"].any()


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("kind", SCENES)
def test_fault_is_found_and_measured(kind, fault):
    assessment = assess_case(kind, *fault(build_case(kind)[1], np.random.default_rng(0)))
    name, expected = FIGURES[fault.__name__]
    assert assessment.verdict != "good"
    assert assessment.metrics[name].value == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize("kind", SCENES)
def test_sky_that_is_left_in_is_bad(kind):
    assessment = sa.assess_subtraction(SCENES[kind].data, SCENES[kind].data)
    assert assessment.verdict == "bad"
    assert assessment.metrics["sky_lines_left"].value == pytest.approx(1, abs=0.05)


def test_uniform_continuum_that_is_left_is_reported_unless_it_was_meant():
    assert "uniform continuum of" in assess_case("cube", 0, 30).verdict.reason
    assert run_scene(SCENES["cube"], lines_only=True).verdict == "good"


def test_bad_rows_are_named_and_a_bright_star_is_not():
    _, case = build_case("fibres")
    rng, star, error = np.random.default_rng(0), *np.zeros((2, *case.clean.shape))
    star[7] = 300 * np.median(case.noise) * (1 - 0.3 * (rng.uniform(size=case.noise.size) < 0.05))
    error[[11, 30, 31, 50]] = 3 * faults.scale_to_sky_error(case, np.gradient(case.lines))
    assessment = assess_case("fibres", star, star + error)
    assert np.flatnonzero(assessment.quality["is_bad"]).tolist() == [11, 30, 31, 50]
    assert assessment.summary()["Bad spectra"].startswith("4 of 60, most of all row ")
    assert assessment.verdict.reason.startswith("7% of the spectra")


def test_output_in_another_unit_and_order_is_converted():
    scene = SCENES["fibres"]
    data = Spectrum(scene.flux * u.mJy, scene.wavelength * u.AA)
    clean = Spectrum(((scene.flux - scene.sky) * u.mJy).to(u.Jy)[:, ::-1], data.spectral_axis[::-1])
    assert sa.assess_subtraction(data, clean).verdict == "good"


def test_output_with_other_samples_is_refused():
    scene = SCENES["fibres"]
    with pytest.raises(sa.SkySubtractionError, match=r"\(60, 1240\); got \(59, 1240\)"):
        sa.assess_subtraction(scene.data, build_spectrum(scene.flux[1:], scene.wavelength))
    with pytest.raises(sa.SkySubtractionError, match=r"differ by up to 1\.2 channels"):
        sa.assess_subtraction(scene.data, build_spectrum(scene.flux, scene.wavelength + 1))


@allow_warnings("fails its checksum", "has no blank sky", "seems to have no blank sky")
def test_erasing_the_gas_of_abell_478_is_bad():
    exposure = sa.read(files("mpdaf") / "data/sdetect/minicube.fits")
    assert ALL["zap"].run(exposure).verdict == "good"
    erased = ALL["zap2"].run(exposure)
    for verdict in erased.verdict, sa.assess_subtraction(exposure, erased.clean).verdict:
        assert verdict == "bad"
        assert "A source's line at 71" in verdict.reason
    erased.clean.write("clean.fits")
    assert b"SKYAVERD= 'bad" in Path("clean.fits").read_bytes()


@pytest.mark.parametrize("name", ["sky_fors_0918", "NGC4594-FORS_1"])
@allow_warnings(
    "All sky lines are about", "continuum comes from the offset", "source seems to emit"
)
def test_one_real_spectrum_is_judged_by_the_share_of_its_lines_that_is_left(name):
    find_real_data("sky_pairs")
    data, reference = map(pairs.read_spectrum, (name, "sky_fors_0919"))
    assessment = sa.assess_subtraction(data, sa.subtract_sky(data, offset_sky=reference))
    assert assessment.verdict == "good"
    assert sa.assess_subtraction(data, data).verdict == "bad"


def test_command_prints_the_summary_and_writes_a_report(capsys):
    SCENES["fibres"].write("in.fits")
    sa.subtract_sky(sa.read("in.fits")).write("clean.fits")
    assert main(["assess", "in.fits", "clean.fits", "--report", "page.html"]) == 0
    assert "good. What is left on the sky lines" in capsys.readouterr().out
    page = Path("page.html").read_text("utf-8")
    assert page.count("<figcaption>") == 5
    assert "source_lines_removed" in page
    assert main(["assess", "in.fits", "clean.fits", "--report", "clean.fits", "--overwrite"]) == 1
    assert get_flux(sa.read("clean.fits")).shape == (60, 1240)
