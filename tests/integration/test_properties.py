"""What must hold for every method, whatever the data."""

from dataclasses import replace

import astropy.units as u
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from specutils import Spectrum

from skyaffiliate.simulate import lamost_like, muse_like

from ..helpers import allow_warnings, compute_rms, get_flux, parametrize_methods

GRID = 7700 + 1.25 * np.arange(240)


@st.composite
def draw_exposure(draw):
    """Draw a cube or a fibre frame, spectral axis last, with its noise, a mask and the inputs."""
    seed = draw(st.integers(0, 1000))
    if draw(st.booleans()):
        scene = muse_like(
            (draw(st.integers(12, 17)), draw(st.integers(12, 17))),
            seed=seed,
            wavelength=GRID,
            density=0,
        )
        flux, sigma = (np.moveaxis(a, 0, -1) for a in (scene.flux, np.sqrt(scene.variance)))
    else:
        scene = lamost_like(
            draw(st.integers(12, 30)), draw(st.integers(3, 8)), seed=seed, wavelength=GRID
        )
        flux, sigma = scene.flux, np.sqrt(scene.variance)
    mask = np.random.default_rng(seed).random(flux.shape) < draw(st.sampled_from([0.002, 0.03]))
    return flux, sigma, mask, {"is_sky": scene.is_sky}


def wrap_flux(flux, mask, axis=GRID * u.AA):
    return Spectrum(
        u.Quantity(flux, u.count, dtype=flux.dtype),
        spectral_axis=axis,
        mask=mask,
        spectral_axis_index=flux.ndim - 1,
    )


@parametrize_methods()
@settings(max_examples=5)
@given(draw_exposure())
@allow_warnings("did not converge")
def test_result_is_additive_deterministic_and_ignores_masked_values(method, exposure):
    flux, _, mask, inputs = exposure
    data = wrap_flux(flux.copy(), mask.copy())
    result = method.fit(data, **inputs).apply(data)
    clean = get_flux(result.clean)
    np.testing.assert_allclose(clean + get_flux(result.sky), flux, atol=2e-3)
    np.testing.assert_array_equal(get_flux(data), flux)
    np.testing.assert_array_equal(data.mask, mask)
    np.testing.assert_array_equal(get_flux(method(data, **inputs)), clean)
    other = get_flux(method(wrap_flux(np.where(mask, np.float32(-3e9), flux), mask), **inputs))
    np.testing.assert_array_equal(other[~mask], clean[~mask])


@parametrize_methods()
@settings(max_examples=5)
@given(
    draw_exposure(),
    st.floats(-22, 14),
    st.sampled_from([u.nm, u.GHz, u.eV]),
    st.integers(1, 3),
    st.integers(1, 20000),
)
@allow_warnings("did not converge")
def test_result_is_invariant_to_units_order_and_threads(
    method, exposure, power, unit, n_threads, block_size
):
    flux, sigma, mask, inputs = exposure
    expected = get_flux(method(wrap_flux(flux, mask), **inputs))
    axis = (GRID * u.AA).to(unit, u.spectral())
    others = [
        get_flux(method(wrap_flux(flux * np.float32(10.0**power), mask), **inputs))
        / np.float64(10.0**power),
        get_flux(
            method(wrap_flux(flux[..., ::-1].astype(">f4"), mask[..., ::-1], axis[::-1]), **inputs)
        )[..., ::-1],
        get_flux(
            replace(method, n_threads=n_threads, block_size=block_size)(
                wrap_flux(flux, mask), **inputs
            )
        ),
    ]
    for other in others:
        assert compute_rms((other - expected) / sigma) < 0.01
