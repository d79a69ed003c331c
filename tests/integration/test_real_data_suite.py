"""The real-data suite's baseline and metrics, on synthetic frames with a known sky."""

import numpy as np
import pytest

from benchmarks.real_data import baseline, metrics, report, runner, statistics
from benchmarks.real_data.dataset import Dataset
from benchmarks.real_data.sources import render_sources

SHAPE = (60, 600)
CHANNELS = np.arange(SHAPE[1])
SKY = 50 + sum(800 * np.exp(-0.5 * ((CHANNELS - centre) / 1.5) ** 2) for centre in (90, 260, 470))


def make_experiment(throughput=1):
    flux = np.reshape(throughput, (-1, 1)) * SKY + np.random.default_rng(0).normal(size=SHAPE)
    dataset = Dataset(
        flux=flux,
        wavelength=6000.0 + CHANNELS,
        variance=np.ones(SHAPE),
        is_blank=np.ones(SHAPE[0], bool),
    )
    return runner.prepare_experiment(dataset, source_sigma=0, line_tracer="flux")


def make_result(**figures):
    errors = {"line_residual": 1.0, "continuum_error": 1.0, "negative_count": 2}
    kept = dict.fromkeys(metrics.KEPT_FIGURES, 1.0)
    return {"refusal": None, "baseline": errors, "figures": errors | kept | figures}


def test_polynomial_recovers_sky_with_gradient():
    throughput = np.linspace(0.8, 1.2, SHAPE[0])
    experiment = make_experiment(throughput)
    sky = baseline.compute_polynomial_sky(experiment.dataset.flux, experiment.is_sky)
    assert np.sqrt(np.mean((sky - throughput[:, None] * SKY) ** 2)) < 0.4


def test_baseline_scales_median_for_random_throughput():
    experiment = make_experiment(np.random.default_rng(1).uniform(0.8, 1.2, SHAPE[0]))
    figures, _ = runner.evaluate_baseline(experiment, has_sky_lines=True)
    assert figures["method"] == "line median"
    assert figures["line_residual"] == pytest.approx(1, abs=0.2)


def test_noise_estimate_matches_known_noise():
    noise = statistics.estimate_noise(make_experiment().dataset.flux)
    assert np.median(noise) == pytest.approx(1, abs=0.05)


def test_sources_are_held_out_from_sky_rows():
    experiment = make_experiment()
    has_source = render_sources(experiment.sources, SHAPE).any(axis=1)
    np.testing.assert_array_equal(experiment.is_sky, ~has_source)


def test_sky_errors_separate_lines_from_continuum():
    experiment = make_experiment()
    residual = experiment.dataset.flux - SKY
    offset_errors = runner.measure_sky_errors(experiment, residual + 2)
    line_errors = runner.measure_sky_errors(experiment, residual + 0.02 * (SKY - 50))
    assert offset_errors == pytest.approx({"line_residual": 1, "continuum_error": 2}, abs=0.15)
    assert line_errors["line_residual"] > 5
    assert line_errors["continuum_error"] < 0.2


def test_negative_count_includes_only_features_below_zero():
    clean = np.random.default_rng(0).normal(size=SHAPE)
    clean[0] += 30
    clean[0, 100:104] -= 20  # an object's absorption line
    clean[1] -= 10  # a continuum error
    assert metrics.count_negative_features(clean, np.ones(SHAPE)) == 0
    clean[10:17, 300:304] -= 8
    assert metrics.count_negative_features(clean, np.ones(SHAPE)) == 7


def test_kept_flux_measures_loss_of_one_source():
    sources = make_experiment().sources
    difference = render_sources(sources, SHAPE) - 0.3 * render_sources(sources[:1], SHAPE)
    expected = {"kept_faint_line": 0.7, "kept_bright_line": 1, "kept_continuum": 1}
    assert metrics.measure_kept_flux(difference, sources) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "passing_value", "failing_value"),
    [
        ("line_residual", 1.05, 1.06),
        ("continuum_error", 1.05, np.nan),
        ("negative_count", 2, 3),
        ("kept_faint_line", 0.95, 0.94),
    ],
)
def test_criteria_and_regressions(name, passing_value, failing_value):
    failing_result = make_result(**{name: failing_value})
    assert metrics.list_failures(make_result(**{name: passing_value})) == []
    assert metrics.list_failures(failing_result) == [name]
    assert len(report.list_regressions({"run": failing_result}, {"run": make_result()})) == 1
