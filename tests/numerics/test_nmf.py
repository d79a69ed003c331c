"""NMF against the paper's equations and scikit-learn."""

import numpy as np
import pytest
from sklearn.decomposition import non_negative_factorization

from skyaffiliate.numerics import nmf


def make_counts(seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.gamma(1, 10, (120, 3)) @ rng.gamma(2, 1, (3, 25)) + 1).astype("f4")


def test_updates_follow_equations_11_and_13():
    x, alpha, beta = make_counts()[:9, :4], 1.5, 6.0
    w, h = nmf.initialize_factors(x, 3, 0)
    new_h = np.array(
        [
            [
                h[k, j]
                * sum(w[i, k] * x[i, j] / (w[i] @ h[:, j]) for i in range(9))
                / (w[:, k].sum() + alpha)
                for j in range(4)
            ]
            for k in range(3)
        ]
    )
    new_w = np.array(
        [
            [
                w[i, k]
                * sum(x[i, j] / (w[i] @ new_h[:, j]) * new_h[k, j] for j in range(4))
                / (new_h[k].sum() + beta * w[i, k] / np.linalg.norm(w[i]))
                for k in range(3)
            ]
            for i in range(9)
        ]
    )
    np.testing.assert_allclose(h * nmf.update_h(x, w, h, alpha), new_h, rtol=1e-5)
    np.testing.assert_allclose(w * nmf.update_w(x, w, new_h, beta), new_w, rtol=1e-5)
    divergence = np.sum(x * np.log(x / (w @ h)) - x + w @ h)
    assert nmf.compute_cost(x, w, h, alpha, beta) == pytest.approx(
        divergence + alpha * h.sum() + beta * np.hypot.reduce(w, 1).sum(), rel=1e-5
    )


@pytest.mark.parametrize("momentum", [False, True])
def test_unpenalised_nmf_matches_scikit_learn(momentum):
    x = make_counts()
    start = nmf.initialize_factors(x, 3, 0)
    result = nmf.factorise_matrix(x, *start, tol=1e-7, max_iter=5000, momentum=momentum)
    w, h, _ = non_negative_factorization(
        x.astype(float),
        *(a.astype(float) for a in start),
        n_components=3,
        init="custom",
        solver="mu",
        beta_loss="kullback-leibler",
        tol=1e-10,
        max_iter=5000,
    )
    assert result.costs[-1] == pytest.approx(nmf.compute_cost(x, w, h), rel=2e-3)
    assert np.std((result.w @ result.h - w @ h) / np.sqrt(w @ h)) < 0.05


def test_penalised_nmf_converges_and_is_seeded():
    x = make_counts()
    first, repeated, other = (
        nmf.factorise_matrix(x, *nmf.initialize_factors(x, 5, seed), 0.1, 3) for seed in (0, 0, 1)
    )
    assert first.converged
    assert first.costs[-1] < 0.5 * first.costs[0]
    np.testing.assert_allclose(np.linalg.norm(first.w, axis=0), 1, rtol=1e-4)
    np.testing.assert_array_equal(first.w, repeated.w)
    assert not np.array_equal(first.w, other.w)


def test_nmf_ignores_missing_samples():
    x = make_counts()
    incomplete = np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x)
    complete, partial = (
        nmf.factorise_matrix(a, *nmf.initialize_factors(a, 3, 0)) for a in (x, incomplete)
    )
    assert (partial.w @ partial.h).sum() == pytest.approx((complete.w @ complete.h).sum(), rel=0.01)
