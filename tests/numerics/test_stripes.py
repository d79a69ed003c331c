"""Detection and prediction of stripes."""

import numpy as np
import pytest

from skyaffiliate.numerics.stripes import Slices

from ..helpers import build_gaussian_image, compute_rms


def simulate_stripes(shape, angle, seed, length=1000):
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
    levels = rng.normal(0, 5, (1000, 20))
    true = levels[
        np.rint(y * cos + x * sin).astype(int),
        np.rint(x * cos - y * sin + 500).astype(int) // length,
    ]
    return true - true.mean(), rng.normal(size=shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("angle", "length", "max_error"),
    [(0, 1000, 0.1), (90, 1000, 0.1), (0, 50, 0.2), (33, 1000, 0.55)],
)
def test_stripes_are_found_at_any_angle(angle, length, max_error, seed):
    (true, noise), valid = (
        simulate_stripes((100, 150), angle, seed, length),
        build_gaussian_image((100, 150), (40, 60), 8) < 0.3,
    )
    prediction = Slices.find(true + noise, valid).predict_stripes(true + noise, valid)
    assert compute_rms(prediction.image - true) < max_error * compute_rms(true)
    assert prediction.slice_rms == pytest.approx(5, rel=0.4)


@pytest.mark.parametrize("seed", range(20))
def test_noise_and_round_sources_have_no_stripes(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(14, 120, 2))
    image = rng.normal(size=shape) + 3 * build_gaussian_image(shape, (7, 9), 4)
    assert Slices.find(image, np.ones(shape, bool)) is None


def test_compact_source_is_excluded_from_its_stripe():
    (true, noise), valid, source = (
        simulate_stripes((60, 60), 0, 0),
        np.ones((60, 60), bool),
        build_gaussian_image((60, 60), (30, 20), 1.5),
    )
    slices = Slices.find(true + noise, valid)
    loss = slices.predict_stripes(true + noise + source, valid).image
    loss -= slices.predict_stripes(true + noise, valid).image
    assert abs(loss[source > 0.02].sum()) < 0.03 * source.sum()
