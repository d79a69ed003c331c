"""Small scenes, and shortcuts that the tests share."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.nddata import VarianceUncertainty
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.cli.options import create_subtractor
from skyaffiliate.cli.parser import METHODS
from skyaffiliate.diagnostics import score
from skyaffiliate.simulate import filled_field, lamost_like, muse_like

RED = 7200 + 1.25 * np.arange(800)
FIBRE_GRID = np.linspace(7200, 8200, 1240)
ALL = {name: create_subtractor(name, None) for name in METHODS}
DEFAULTS = ["zap", "template", "pca", "nmf", "bspline", "median"]


def mark_expected_failure(reason):
    """Mark a bound that the package does not meet; docs/performance.rst describes each."""
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


def allow_warnings(*fragments):
    """Mark the warnings that a test may give, by part of their text. Any other fails it."""
    pattern = "|".join(map(re.escape, fragments))
    return pytest.mark.filterwarnings(f"ignore:.*({pattern}):skyaffiliate.SkySubtractionWarning")


def parametrize_methods(names=tuple(ALL)):
    return pytest.mark.parametrize("method", [pytest.param(ALL[name], id=name) for name in names])


def _make_read_only(scene):
    for array in (scene.flux, scene.variance, scene.sky):
        array.flags.writeable = False
    return scene


@cache
def get_cube_scene(shape=(36, 40), **options):
    return _make_read_only(muse_like(shape, **{"wavelength": RED, "density": 0.0} | options))


def get_small_cube_scene(**options):
    """Return a cube with sources, for tests that compare two runs and set no bound on accuracy."""
    return get_cube_scene((20, 22), wavelength=tuple(RED[400:700]), density=1.0, **options)


def get_small_fibre_scene(**options):
    """Return the same for fibres."""
    return get_fibre_scene(30, 10, wavelength=tuple(FIBRE_GRID[600:1060]), **options)


@cache
def get_fibre_scene(n_fibres=60, n_sky=10, **options):
    return _make_read_only(lamost_like(n_fibres, n_sky, **{"wavelength": FIBRE_GRID} | options))


@cache
def get_filled_scenes(**options):
    return filled_field(
        (36, 40),
        **{"wavelength": 6500 + 1.25 * np.arange(1400), "offset_shape": (72, 80)} | options,
    )


def replace_flux(scene, flux):
    return replace(scene, flux=np.asarray(flux, np.float32))


def with_source(scene, source, seed=0):
    """Add a source, and its photon noise."""
    noise = np.random.default_rng(seed).normal(size=source.shape) * np.sqrt(source.clip(0))
    flux, variance = scene.flux + source + noise, scene.variance + source
    return replace(scene, flux=flux.astype("f4"), variance=variance.astype("f4"))


def get_flux(data):
    if isinstance(data, sa.Exposure):
        return get_flux(data.data)
    if isinstance(data, list):
        return np.array([item.flux.value for item in data])
    return data.flux.value if hasattr(data, "flux") else np.asarray(data.unmasked_data[:].value)


def run_scene(scene, method=None, **inputs):
    method = method or ALL["zap" if scene.is_sky is None else "template"]
    return method.run(scene.data, **{"is_sky": scene.is_sky} | inputs)


_SHARED_RESULTS = {}


def subtract_scene_sky(scene, method=None, **inputs):
    """Return the cleaned flux. That of a read-only scene is computed once for each method."""
    if inputs or scene.flux.flags.writeable:
        return get_flux(run_scene(scene, method, **inputs).clean)
    key = id(scene), id(method)
    if key not in _SHARED_RESULTS:  # the entry holds both objects, so their ids stay theirs
        _SHARED_RESULTS[key] = get_flux(run_scene(scene, method).clean), scene, method
    return _SHARED_RESULTS[key][0].copy()


def compute_rms(x):
    return float(np.sqrt(np.nanmean(np.square(x, dtype=float))))


def measure_sky_error(scene, clean, selection=...):
    """Return the rms error of the subtracted sky, in sigma, over all channels."""
    return compute_rms(((scene.flux - clean - scene.sky) / np.sqrt(scene.variance))[selection])


_NEGATED_SCENES = {}


def negate_noise(scene):
    """Return the scene with its noise reversed. That of a read-only scene is shared."""
    if id(scene) in _NEGATED_SCENES:
        return _NEGATED_SCENES[id(scene)][0]
    negated = replace_flux(scene, 2 * (scene.sky + scene.source) - scene.flux)
    if not scene.flux.flags.writeable:
        _NEGATED_SCENES[id(scene)] = _make_read_only(negated), scene
    return negated


def measure_line_bias(scene, clean):
    """Return the bias of the bright lines; the noise cancels between ``clean`` of two scenes."""
    scores = (score(item, clean(item)) for item in (scene, negate_noise(scene)))
    return np.mean([measured.get("bright_bias", 0) for measured in scores])


def measure_kept_flux(scene, source, method=None, mirror=False):
    """Add ``source``, and return the fraction that survives where it is above 2 % of its peak.

    A source changes which spectra count as blank, and with them the noise of the sky. With
    ``mirror``, that noise cancels in the mean of two runs.
    """
    pairs, region = (
        [(scene, with_source(scene, source))],
        np.abs(source) > 0.02 * np.abs(source).max(),
    )
    pairs += [tuple(map(negate_noise, pairs[0]))] * mirror
    removed = [
        b.flux - subtract_scene_sky(b, method) - a.flux + subtract_scene_sky(a, method)
        for a, b in pairs
    ]
    return 1 - np.mean(removed, axis=0)[region].sum(dtype=float) / source[region].sum()


def evaluate_gaussian(x, centre, sigma):
    return np.exp(-0.5 * ((x - centre) / sigma) ** 2)


def build_gaussian_image(shape, centre, sigma):
    return np.outer(
        *(evaluate_gaussian(np.arange(n), c, sigma) for n, c in zip(shape, centre, strict=True))
    )


def build_spectrum(flux, wavelength, variance=None, **options):
    uncertainty = None if variance is None else VarianceUncertainty(variance)
    return Spectrum(
        flux * u.count, spectral_axis=wavelength * u.AA, uncertainty=uncertainty, **options
    )


def find_real_data(pattern):
    if "SKYAFFILIATE_DATA" not in os.environ:
        pytest.skip("SKYAFFILIATE_DATA does not name the directory of real observations")
    measured = sorted(Path(os.environ["SKYAFFILIATE_DATA"]).glob(pattern))
    assert measured, pattern
    return measured
