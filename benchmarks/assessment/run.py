"""Assess correct subtractions, spoiled ones, and those of other programs."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import skyaffiliate as sa
from skyaffiliate.assessment.sky_residuals import select_strong_line_channels

from ..battery.hazards import draw_exposure
from ..battery.judge import score_sky
from ..common import REFERENCE_COMMIT, WORK, extract_commit
from ..real_data.dataset import Dataset, build_input, flatten_spectra, get_flux_view
from ..real_data.observations import OBSERVATIONS_BY_NAME, load_observation
from ..real_data.variants import make_variant
from .faults import FAULTS, LOSS, SKY_ERROR, Case

MAX_SPOILED_SAMPLES = 500_000  # of a larger observation, a crop is spoiled
MAX_CORRECT_ERROR = 1  # sigma; half of the error that counts as a fault
# The observations that the reference commit got wrong with is_sky="auto".
REFERENCE_FAILURES = "koala_red", "koala_blue", "deimos_1209", "deimos_1254"
REFERENCE_HAZARDS = "dark", "background", "unflat"


@dataclass(frozen=True)
class Outcome:
    """The verdict on one subtraction, and on each spoiled copy of it by the fault's name."""

    name: str
    verdict: str
    reason: str
    time_ratio: float
    spoiled: dict
    has_passed: bool = True
    true_error: float = np.nan
    stated_error: float = np.nan


def assess_arrays(dataset, clean, added=0.0):
    dataset = replace(dataset, path=None)
    output = replace(dataset, flux=np.reshape(clean, dataset.flux.shape), variance=None)
    return sa.assess_subtraction(build_input(dataset, added), build_input(output, 0), n_threads=1)


def spoil_result(dataset, result, seed):
    """Return the verdict on each fault that can be put into ``result``."""
    overview, native = result._field.overview, result._field.native
    if native.wavelength.ndim > 1 or native.encoding.descending:
        return {}  # the faults are made on one ascending grid
    clean, scale = flatten_spectra(get_flux_view(result.clean)), native.encoding.scale
    clean = np.where(np.isfinite(flatten_spectra(dataset.flux)), clean, np.nan)
    on_lines = np.zeros(overview.noise.size, bool)
    on_lines[select_strong_line_channels(overview)] = overview.on_line.any()
    noise, lines = (scale * curve.astype(float) for curve in (overview.noise, overview.lines))
    case = Case(native.shape, clean, noise, lines, on_lines, overview.line_width)
    verdicts, rng = {}, np.random.default_rng(seed)
    for fault in FAULTS:
        if (changes := fault(case, rng)) is not None:
            added = np.broadcast_to(changes[0], clean.shape).reshape(dataset.flux.shape)
            verdicts[fault.__name__] = str(
                assess_arrays(dataset, clean + changes[1], added).verdict
            )
    return verdicts


def run_dataset(name, dataset, options):
    """Return the result of the default method, and its `Outcome` without faults."""
    method = sa.ZAPSkySubtractor if dataset.is_cube else sa.TemplateSkySubtractor
    data, start = build_input(dataset, 0), time.perf_counter()
    result = method(n_threads=1).run(data, **options)
    fitted = time.perf_counter()
    verdict = result.verdict
    assessed = time.perf_counter()
    get_flux_view(result.clean)
    time_ratio = (assessed - fitted) / (time.perf_counter() - assessed + fitted - start)
    return result, Outcome(name, str(verdict), verdict.reason, time_ratio, {})


def convert_exposure(exposure):
    """Return an exposure of the battery as a `Dataset`, and the options for it."""
    shape, variance = (*exposure.shape, -1), exposure.input_variance
    variance = None if variance is None else variance.reshape(shape)
    options = {"is_sky": "auto" if exposure.is_sky_auto else exposure.is_sky}
    return Dataset(exposure.flux.reshape(shape), exposure.wave, variance), options


def load_real_dataset(name):
    dataset = load_observation(OBSERVATIONS_BY_NAME[name])
    return dataset, {} if dataset.is_cube else {"is_sky": "auto"}


def run_simulated(kind, seed, is_spoiled):
    exposure = draw_exposure(kind, seed)
    dataset, options = convert_exposure(exposure)
    try:
        result, outcome = run_dataset(f"{kind} {seed}", dataset, options)
    except sa.SkySubtractionError:
        return None
    figures, faults = score_sky(exposure, flatten_spectra(get_flux_view(result.sky)))
    is_correct = not faults and figures["error"] < MAX_CORRECT_ERROR
    return replace(
        outcome,
        spoiled=spoil_result(dataset, result, seed) if is_correct and is_spoiled else {},
        has_passed=not faults,
        true_error=figures["error"],
        stated_error=result.sky_error,
    )


def run_real(name, seed):
    dataset, options = load_real_dataset(name)
    result, outcome = run_dataset(name, dataset, options)
    if dataset.flux.size > MAX_SPOILED_SAMPLES:
        dataset = make_variant(dataset, "crop", OBSERVATIONS_BY_NAME[name].variant_channels)
        try:
            result, _ = run_dataset(name, dataset, options)
        except sa.SkySubtractionError:
            return outcome
    is_good = result.verdict == "good"
    return replace(outcome, spoiled=spoil_result(dataset, result, seed) if is_good else {})


def subtract_with_reference(dataset, options):
    """Return the flux as the reference commit cleans it; None if it refuses."""
    directory = extract_commit(REFERENCE_COMMIT) / "package_only"
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "case.pickle"
        path.write_bytes(pickle.dumps((dataset, options)))
        search_path = os.pathsep.join(map(str, [directory, WORK.parents[1]]))
        command = [sys.executable, "-P", "-m", f"{__package__}.reference", path]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, check=True)
        return pickle.loads(path.read_bytes())


def assess_reference(name, seed):
    """Return the verdict on the reference commit's output, if that is grossly wrong."""
    exposure = None if seed is None else draw_exposure(name, seed)
    dataset, options = load_real_dataset(name) if seed is None else convert_exposure(exposure)
    if (clean := subtract_with_reference(dataset, options)) is None:
        return None
    if exposure is not None:
        figures, _ = score_sky(exposure, exposure.flux - flatten_spectra(clean))
        if figures["error"] < SKY_ERROR and abs(figures.get("continuum", 0)) < LOSS:
            return None
    return str(assess_arrays(dataset, clean).verdict)


def assess_other_programs(pool, seeds):
    """Return the verdicts on zap2's Abell 478, and on the reference commit's failures."""
    directory = extract_commit(REFERENCE_COMMIT)
    shutil.copytree(
        directory / "skyaffiliate", directory / "package_only/skyaffiliate", dirs_exist_ok=True
    )
    cases = [(name, None) for name in REFERENCE_FAILURES]
    cases += [(kind, seed) for kind in REFERENCE_HAZARDS for seed in seeds]
    verdicts = dict(zip(cases, pool.map(assess_reference, *zip(*cases, strict=True)), strict=True))
    data = build_input(load_real_dataset("abell_478")[0], 0)
    verdicts["zap2"] = str(sa.assess_subtraction(data, sa.ZAPSkySubtractor.zap2()(data)).verdict)
    return {case: verdict for case, verdict in verdicts.items() if verdict}
