"""The line search, the detection of sources, and the user's masks."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

import skyaffiliate as sa
from benchmarks.battery import judge
from benchmarks.battery.hazards import draw_exposure
from skyaffiliate.containers import open_container
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.fitting import prepare_exposure
from skyaffiliate.sky.windows import Windows
from skyaffiliate.sources import Inputs, detect_sources
from skyaffiliate.sources.search import compute_detection_threshold, find_emission
from skyaffiliate.sources.survey import STEPS_PER_SIGMA, LinePlanes

from ..helpers import (
    RED,
    build_gaussian_image,
    evaluate_gaussian,
    get_cube_scene,
    get_fibre_scene,
    replace_flux,
    run_scene,
    with_source,
)

SEED = 0
BLANK, FIBRES = get_cube_scene(seed=SEED), get_fibre_scene(seed=SEED)
SHAPE, CENTRE = BLANK.flux.shape[1:], (12, 26)
DISTANCE = np.hypot(*(np.indices(SHAPE) - np.reshape(CENTRE, (2, 1, 1))))


def prepare_field(scene, **inputs):
    spectra = validate_spectra(open_container(scene.data, scene.uncertainty).spectra)
    return prepare_exposure(spectra, Inputs(**inputs))


@cache
def add_star():
    return with_source(
        BLANK, np.full((RED.size, 1, 1), 60.0) * build_gaussian_image(SHAPE, CENTRE, 1.5), SEED
    )


def flag_lines(emission):
    """Return the voxels on lines as a cube of booleans."""
    out = np.zeros((DISTANCE.size, RED.size), bool)
    out[emission.voxels.get_indices(slice(None))] = True
    return out.T.reshape(-1, *SHAPE)


def count_false_alarms(rate):
    """Return the fraction of cells of pure noise in which the search finds a line."""
    n, cells = 30, (100, 100)
    noise = np.random.default_rng(SEED).normal(size=(n, *cells))
    is_searched = np.ones(2 * np.array(cells), bool)
    emission = find_emission(
        LinePlanes(np.rint(STEPS_PER_SIGMA * noise).astype(np.int8), np.zeros(n)),
        Windows(np.arange(n), np.arange(n)),
        is_searched=is_searched,
        has_continuum=~is_searched,
        false_alarm_rate=rate,
        n_threads=1,
    )
    return np.mean(emission.significance > 1)


@pytest.mark.parametrize(("rate", "n_windows"), [(1e-3, 1), (1e-3, 400), (0.05, 90)])
def test_threshold_shares_the_rate_between_the_windows(rate, n_windows):
    assert n_windows * stats.norm.sf(compute_detection_threshold(rate, n_windows)) == pytest.approx(
        rate
    )


def test_false_alarms_follow_the_rate():
    rare, some, many = (count_false_alarms(rate) for rate in (1e-5, 0.01, 0.1))
    # Two sizes and two widths of line are tried, each at the given rate.
    assert rare < 0.002
    assert 0.005 < some < 0.05
    assert 0.05 < many < 0.4
    assert many > 4 * some


def test_rate_reaches_the_search_of_a_cube():
    field = prepare_field(BLANK)
    strict, loose = (
        detect_sources(field.spectra, field.overview, Inputs(false_alarm_rate=r)).emission
        for r in (1e-6, 0.5)
    )
    assert flag_lines(strict).mean() < 0.002
    assert np.mean(strict.significance > 1) < 0.02
    assert np.mean(loose.significance > 1) > 0.1


@pytest.mark.parametrize("selection", ["between sky lines", "on a sky line"])
def test_search_finds_an_injected_line(selection):
    sky = BLANK.sky.mean(axis=(1, 2))
    smooth = np.convolve(sky, np.ones(15), "same")
    channel = 50 + (smooth[50:-50].argmin() if "between" in selection else sky[50:-50].argmax())
    profile = 8 * np.sqrt(sky[channel] + 16) * evaluate_gaussian(np.arange(RED.size), channel, 1.3)
    source = profile[:, None, None] * build_gaussian_image(SHAPE, CENTRE, 1.5)
    field = prepare_field(with_source(BLANK, source, SEED))
    emission = field.detection.emission
    measured = flag_lines(emission)
    assert emission.significance[CENTRE] > 1.5
    assert source[measured].sum() > 0.98 * source.sum()
    assert measured.mean() < 0.02
    assert field.sources.mask[DISTANCE <= 2].all()


def test_blank_field_is_nearly_unmasked():
    field = prepare_field(BLANK)
    assert field.detection.mask.mean() < 0.1
    assert not field.detection.filled
    assert not field.detection.is_dark.any()
    assert field.sources.sky_index.size > 0.9 * DISTANCE.size
    assert (field.sources.notes, field.sources.refusal) == ((), "")


def test_star_is_masked_with_its_wings():
    field = prepare_field(add_star())
    assert field.sources.mask[DISTANCE <= 5].all()
    assert field.sources.mask[DISTANCE > 12].mean() < 0.1
    assert DISTANCE.flat[field.sources.sky_index].min() > 5
    assert not field.sources.filled


def test_dark_column_is_not_learned_from():
    column = np.indices(SHAPE)[1] == 9
    field = prepare_field(replace_flux(BLANK, BLANK.flux * np.where(column, 0.5, 1)))
    assert np.array_equal(field.detection.is_dark, column)
    assert not column.flat[field.sources.sky_index].any()


def test_user_mask_joins_the_detections():
    mask = np.indices(SHAPE)[0] >= 30
    sources = prepare_field(add_star(), source_mask=mask).sources
    assert sources.mask[mask | (DISTANCE <= 5)].all()
    assert not sources.mask.flat[sources.sky_index].any()
    assert sources.sky_index.size > 0.5 * mask.size


def test_only_user_mask_is_used_without_auto_mask():
    mask = np.indices(SHAPE)[0] >= 30
    sources = prepare_field(add_star(), source_mask=mask, auto_mask=False).sources
    assert np.array_equal(sources.mask, mask)
    assert np.array_equal(sources.sky_index, np.flatnonzero(~mask))


def test_masked_light_stays_out_of_the_level():
    mask = np.indices(SHAPE)[1] >= 16
    scene = with_source(BLANK, np.full((RED.size, 1, 1), 5.0) * mask, SEED)
    result = run_scene(scene, sa.TemplateSkySubtractor(auto_mask=False), source_mask=mask)
    truth = BLANK.sky[:, ~mask].mean(axis=1)
    assert abs(np.median(result.model.level.value - truth)) < 0.25


def test_mask_that_leaves_no_sky_is_refused():
    with pytest.raises(sa.SkySubtractionError, match="No sky spectrum is left"):
        run_scene(BLANK, source_mask=np.ones(SHAPE, bool))


def test_masked_sky_fibre_is_not_learned_from():
    first, *others = np.flatnonzero(FIBRES.is_sky)
    mask = np.arange(FIBRES.is_sky.size) == first
    sources = prepare_field(FIBRES, is_sky=FIBRES.is_sky, source_mask=mask).sources
    assert sources.sky_index.tolist() == others


def test_bad_sky_fibres_are_rejected_with_a_reason():
    star, broken, empty, *good = np.flatnonzero(FIBRES.is_sky).tolist()
    flux = FIBRES.flux.copy()
    flux[star] += 150
    flux[broken] *= 0.2
    flux[empty] = np.nan
    sources = prepare_field(replace_flux(FIBRES, flux), is_sky=FIBRES.is_sky).sources
    assert sources.rejected == {star: "holds a source", broken: "too faint", empty: "no data"}
    assert sources.sky_index.tolist() == good


def test_line_that_masks_its_rows_stays_out_of_their_fit():
    # A line of 14 sigma on the flank of one of few sky lines; the terms could fit 27 % of it.
    figures, _ = judge.judge_exposure(draw_exposure("emitter", 31))
    assert figures["kept"] > 0.95
