"""Whether the default settings clean one exposure properly."""

import warnings
from dataclasses import dataclass

import astropy.units as u
import numpy as np
from astropy.nddata import VarianceUncertainty
from specutils import Spectrum

import skyaffiliate as sa

from .hazards import draw_exposure
from .oracle import estimate_oracle_sky


def compute_rms(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=float)))) if x.size else 0.0


def subtract(exposure, flux):
    """Return the result of the default method, and the (spectra, channels) sky that it took."""
    shape, input_variance = (*exposure.shape, -1), exposure.input_variance
    data = Spectrum(
        flux.reshape(shape) * u.count,
        spectral_axis=exposure.wave * u.AA,
        uncertainty=None
        if input_variance is None
        else VarianceUncertainty(input_variance.reshape(shape)),
        spectral_axis_index=len(exposure.shape),
    )
    method = sa.ZAPSkySubtractor if exposure.is_sky is None else sa.TemplateSkySubtractor
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sa.SkySubtractionWarning)
        result = method(n_threads=1).run(
            data, is_sky="auto" if exposure.is_sky_auto else exposure.is_sky
        )
    return result, result.sky.flux.value.reshape(flux.shape)


def score_sky(e, sky):
    """Return the figures of an estimate of the sky of the exposure ``e``, and its faults."""
    faults = []
    # A filled field has no blank spectra: there the rival is the input, left as it is.
    median = np.median(e.flux[e.blank], axis=0) if e.blank.sum() > 2 and not e.filled else 0
    scored = e.is_good & (True if e.is_sky is None else ~e.is_sky[:, None])
    selection = scored & (e.on_lines | ~e.on_lines.any())
    actual, baseline = (
        compute_rms(((x - e.sky) / np.sqrt(e.variance))[selection]) for x in (sky, median)
    )
    of_mean = (
        compute_rms(
            np.sqrt(e.variance[e.blank].mean(axis=0) / e.blank.sum() / e.variance)[selection]
        )
        if e.blank.any()
        else 0
    )
    # Without sky lines there is nothing to fit, and the median is the standard.
    share = 0.6 if e.on_lines.any() else 1.1
    figures = {"error": actual, "median": baseline}
    if actual > max(share * baseline, 0.3, 1.3 * of_mean):
        faults.append("worse than the median" if actual > 1.3 * baseline else "sky error")

    light, sign = np.abs(e.source.mean(axis=1)), np.sign(e.source.mean(axis=1, keepdims=True))
    if (has_source := scored & (light > 0.1 * light.max())[:, None] & ~e.on_lines).any():
        actual, baseline = (
            ((e.sky - x) * sign)[has_source].sum() / (e.source * sign)[has_source].sum()
            for x in (sky, median)
        )
        figures["continuum"] = float(actual)
        if abs(actual) > max(0.02, abs(baseline) + 0.005):
            faults.append("continuum")
    return figures, faults


def judge_exposure(e):
    """Return the figures of the default method on the exposure ``e``, and its faults."""
    try:
        result, sky = subtract(e, e.flux)
    except sa.SkySubtractionError as error:
        has_cause = e.filled and e.state == "present"
        return {"message": str(error)[:60]}, [] if has_cause else ["refused"]
    figures, faults = score_sky(e, sky)
    figures["verdict"] = str(result.verdict)

    if e.faint_line is not None:
        region = (e.faint_line > 0.02 * e.faint_line.max()) & e.is_good
        try:
            removed = (subtract(e, e.flux + e.faint_line)[1] - sky)[region].sum(dtype=float)
        except sa.SkySubtractionError:
            removed = np.inf
        figures["kept"] = float(1 - removed / e.faint_line[region].sum())
        if not figures["kept"] > 0.95:
            faults.append("faint line")

    # A warning is true if sources do reach all of the field.
    if result.notes and not e.filled and (e.is_sky is not None or e.outskirts < 0.005):
        figures["message"] = result.notes[0][:60]
        faults.append("false warning")
    return figures, faults


@dataclass
class Judgement:
    """The outcome for one exposure. The oracle's figures are empty without blank spectra."""

    label: str
    depth: float
    figures: dict
    faults: list
    oracle_figures: dict
    oracle_faults: list


def judge_seed(kind, seed):
    """Draw an exposure, and judge the default method and the oracle on it."""
    exposure = draw_exposure(kind, seed)
    oracle_sky = estimate_oracle_sky(exposure)
    oracle_score = ({}, []) if oracle_sky is None else score_sky(exposure, oracle_sky)
    return Judgement(exposure.label, exposure.depth, *judge_exposure(exposure), *oracle_score)
