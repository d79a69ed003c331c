"""Run the package on each variant of each observation, and measure the output.

Each run subtracts three times: the data as it is, with the faint line, and with the other added
sources, which would change the sky under the faint line by more than its flux. Only names that the
reference commit also has are used.
"""

import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

import skyaffiliate as sa

from . import metrics, statistics
from .baseline import generate_baseline_skies
from .dataset import Dataset, build_input, flatten_spectra, get_flux_view
from .images import draw_run
from .observations import OBSERVATIONS_BY_NAME, load_observation
from .sources import FAINT_LINE, Source, choose_profiles, make_sources, render_sources
from .variants import WHOLE, make_variant

MINIMUM_VALID_FRACTION = 0.5  # of the channels, for a spectrum to count as blank or take a source


@dataclass(frozen=True)
class Experiment:
    """What the runs on one dataset share. Arrays have one row for each spectrum."""

    dataset: Dataset
    noise: np.ndarray  # NaN in invalid samples
    residual_noise: np.ndarray  # NaN also in cosmic rays
    line_mask: np.ndarray | None
    sources: list[Source]
    is_sky: np.ndarray  # blank spectra that are not held out; none, if the field is filled


def prepare_experiment(dataset, *, source_sigma, line_tracer):
    """Measure the noise and the sky lines, and hold blank spectra out for the added sources."""
    flux = flatten_spectra(dataset.flux)
    is_valid = np.isfinite(flux)
    is_usable = is_valid.mean(axis=1) > MINIMUM_VALID_FRACTION
    is_blank = dataset.is_blank.ravel() & is_usable
    is_background = is_blank if is_blank.any() else is_usable
    sky = statistics.fill_gaps(statistics.compute_median(flux[is_background], axis=0))

    if dataset.variance is None:
        noise = statistics.estimate_noise(flux[is_background])
    else:
        noise = np.sqrt(flatten_spectra(dataset.variance))
    noise = np.where(is_valid, noise, np.nan)

    line_mask = line_height = None
    if line_tracer == "flux":
        line_mask, line_height = statistics.find_sky_lines(sky)
    elif line_tracer == "variance":
        variance = statistics.compute_median(noise[is_background], axis=0) ** 2
        line_mask, line_height = statistics.find_sky_lines(variance)

    is_sky = is_blank.copy()
    is_available = is_background.copy()
    if dataset.is_sky_fibre is not None:
        is_sky &= dataset.is_sky_fibre
        is_available &= ~dataset.is_sky_fibre
    profiles = choose_profiles(is_available.reshape(dataset.is_blank.shape), source_sigma)
    sources = make_sources(profiles, noise=noise, sky_level=np.median(sky), line_height=line_height)
    for source in sources:
        is_sky[source.indices] = False
    return Experiment(
        dataset=dataset,
        noise=noise,
        residual_noise=np.where(metrics.find_outliers(flux, sky, noise), np.nan, noise),
        line_mask=line_mask,
        sources=sources,
        is_sky=is_sky,
    )


def measure_sky_errors(experiment, residual):
    return metrics.measure_sky_errors(
        residual,
        noise=experiment.residual_noise,
        sources=experiment.sources,
        line_mask=experiment.line_mask,
    )


def evaluate_baseline(experiment, has_sky_lines):
    """Return the baseline's figures, and the noise against which negative features are counted.

    The baseline is the method with the smallest product of the two errors. None of the methods
    responds to a flat continuum in a held-out spectrum, so they run without the added sources.
    Without blank spectra, the input itself is the baseline for the negative features.
    """
    flux = flatten_spectra(experiment.dataset.flux)
    figures = {"method": "input"}
    clean = flux
    noise_indices = np.s_[:]
    if experiment.is_sky.any():
        skies = generate_baseline_skies(
            flux,
            experiment.is_sky,
            is_cube=experiment.dataset.is_cube,
            line_mask=experiment.line_mask if has_sky_lines else None,
            throughput=experiment.dataset.throughput,
        )
        outputs = {method: flux - sky for method, sky in skies}
        errors = {method: measure_sky_errors(experiment, outputs[method]) for method in outputs}
        best_method = min(errors, key=lambda method: np.prod(list(errors[method].values())))
        figures = {"method": best_method, **errors[best_method]}
        clean = outputs[best_method]
        noise_indices = np.concatenate([source.indices for source in experiment.sources])
    feature_noise = experiment.noise * metrics.estimate_feature_noise_scale(
        clean[noise_indices], experiment.noise[noise_indices]
    )
    figures["negative_count"] = metrics.count_negative_features(clean, feature_noise)
    return figures, feature_noise


def run_subtractor(dataset, added_flux, options):
    """Return the package's output. A valid sample that it leaves NaN counts as not subtracted."""
    data = build_input(dataset, added_flux)
    clean = get_flux_view(sa.subtract_sky(data, **options))
    input_flux = dataset.flux + added_flux
    is_subtracted = np.isfinite(clean) & np.isfinite(input_flux)
    return flatten_spectra(np.where(is_subtracted, clean, input_flux))


def evaluate_package(experiment, feature_noise, options, image_path):
    """Return the ``figures`` of one run, and the message of its ``refusal`` or None."""
    dataset = experiment.dataset
    try:
        clean = run_subtractor(dataset, 0, options)
    except sa.SkySubtractionError as error:
        return {"figures": {}, "refusal": str(error)}
    if image_path is not None:
        draw_run(dataset, clean.reshape(dataset.flux.shape), image_path)
    figures = {"negative_count": metrics.count_negative_features(clean, feature_noise)}
    faint_sources = [source for source in experiment.sources if source.kind == FAINT_LINE]
    bright_sources = [source for source in experiment.sources if source.kind != FAINT_LINE]
    for sources in faint_sources, bright_sources:
        added_flux = render_sources(sources, experiment.noise.shape)
        try:
            output = run_subtractor(dataset, added_flux.reshape(dataset.flux.shape), options)
        except sa.SkySubtractionError as error:
            return {"figures": figures, "refusal": f"With added sources: {error}"}
        figures |= metrics.measure_kept_flux(output - clean, sources)
    if experiment.is_sky.any():
        figures |= measure_sky_errors(experiment, output - added_flux)
    return {"figures": figures, "refusal": None}


def run_case(case, image_directory=None):
    """Return the result of each mode for a ``case`` of (observation name, variant)."""
    name, variant = case
    observation = OBSERVATIONS_BY_NAME[name]
    with warnings.catch_warnings(action="ignore"):
        dataset = make_variant(load_observation(observation), variant, observation.variant_channels)
        experiment = prepare_experiment(
            dataset, source_sigma=observation.source_sigma, line_tracer=observation.line_tracer
        )
        baseline, feature_noise = evaluate_baseline(experiment, observation.line_tracer == "flux")
        modes = {"auto": {"is_sky": "auto"}, "named": {"is_sky": experiment.is_sky}}
        if dataset.is_cube:
            modes = {"default": {}}
        results = {}
        for mode, options in modes.items():
            is_drawn = image_directory is not None and variant == WHOLE
            image_path = image_directory / f"{name}_{mode}.png" if is_drawn else None
            result = evaluate_package(experiment, feature_noise, options, image_path)
            results[f"{name}/{variant}/{mode}"] = result | {"baseline": baseline}
    return results


def generate_results(cases, job_count=1, image_directory=None):
    """Yield the results of each of ``cases``, in order."""
    run = partial(run_case, image_directory=image_directory)
    if job_count == 1:
        yield from map(run, cases)
        return
    with ProcessPoolExecutor(job_count) as pool:
        yield from pool.map(run, cases)
