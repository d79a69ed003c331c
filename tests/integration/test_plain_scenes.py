"""Scenes unlike the simulator's: constant noise, and a few sky lines that vary far beyond it."""

import numpy as np
import pytest

import skyaffiliate as sa

from ..helpers import (
    DEFAULTS,
    allow_warnings,
    build_gaussian_image,
    build_spectrum,
    compute_rms,
    evaluate_gaussian,
    get_flux,
    parametrize_methods,
)

CHANNEL, NOISE = np.arange(500), 5.0


def simulate_scene(shape, n_lines=15, height=1500, seed=0):
    """Return the sky, the noise, and the channel of the brightest line."""
    rng = np.random.default_rng(seed)
    centres, heights = rng.uniform(15, 485, n_lines), height * np.linspace(1, 0.1, n_lines)
    shift, width, gain = (rng.normal(0, size, (*shape, 1)) for size in (0.05, 0.03, 0.02))
    lines = sum(
        h * evaluate_gaussian(CHANNEL, c + shift, 1.3 * (1 + width))
        for c, h in zip(centres, heights, strict=True)
    )
    return 50 + lines * (1 + gain) / (1 + width), rng.normal(0, NOISE, (*shape, 500)), centres[0]


def wrap_flux(flux):
    return build_spectrum(
        flux,
        6000 + 1.25 * CHANNEL,
        np.full(flux.shape, NOISE**2),
        spectral_axis_index=flux.ndim - 1,
    )


@parametrize_methods(DEFAULTS)
@pytest.mark.parametrize("height", [1500, 20000])
@allow_warnings("did not converge")
def test_sky_is_recognised_however_much_it_varies(method, height):
    sky, noise, _ = simulate_scene((24, 24), height=height)
    error = (get_flux(method(wrap_flux(sky + noise))) - noise).mean(axis=(0, 1))
    # The lines' variation is skewed, so their median is not their mean.
    limit = 0.002 * height if isinstance(method, sa.MedianSkySubtractor) else 0.5 * NOISE
    assert np.abs(error).max() < limit


@pytest.mark.parametrize(
    "image",
    [build_gaussian_image((30, 30), (15, 15), 3), np.indices((30, 30))[0] < 12],
    ids=["blob", "strip"],
)
def test_gas_at_two_per_cent_of_a_sky_line(image):
    sky, noise, centre = simulate_scene((30, 30))
    source = 30 * image[..., None] * evaluate_gaussian(CHANNEL, centre, 1.5)
    data, region = wrap_flux(sky + noise + source), source > 1
    assert (
        0.97 < (get_flux(sa.subtract_sky(data)) - noise)[region].sum() / source[region].sum() < 1.1
    )
    assert sa.make_source_mask(data)[image > 0.5].all()


@parametrize_methods(["template", "pca"])
def test_subtracted_fibres_whose_variance_shows_no_lines(method):
    sky, noise, _ = simulate_scene((100,))
    residual = sky - np.median(sky, axis=0)
    clean = get_flux(method(wrap_flux(residual + noise), is_sky=np.arange(0, 100, 5)))
    assert compute_rms(clean - noise) < 0.2 * compute_rms(residual)


@pytest.mark.parametrize("seed", range(3))
def test_a_line_on_one_of_two_sky_lines_is_kept(seed):
    sky, noise, centre = simulate_scene((40,), n_lines=2, seed=seed)
    source = np.outer(np.arange(40) == 7, 30 * evaluate_gaussian(CHANNEL, centre, 1.3))
    before, after = (
        get_flux(sa.subtract_sky(wrap_flux(sky + noise + x), is_sky=np.arange(0, 40, 5)))
        for x in (0, source)
    )
    region = source > 0.02 * source.max()
    assert (after - before)[region].sum() / source[region].sum() == pytest.approx(1, abs=0.03)
