"""Non-negative matrix factorisation with the cost of Zhang, Zhang & Ye (2016).

As in the paper, ``X`` is (channels, spectra) and is approximated by ``W @ H``.
"""

from dataclasses import dataclass

import numpy as np

EPSILON = np.float32(1e-12)
CHECK_INTERVAL = 10  # steps between evaluations of the cost, which is as expensive as a step
INITIAL_MOMENTUM = 0.9  # the fraction of the previous step that is added to the next
MOMENTUM_DECAY = 0.7  # factor on the momentum whenever the cost rises
MIN_MOMENTUM = 0.1  # below it the momentum is switched off


def compute_cost(
    x: np.ndarray, w: np.ndarray, h: np.ndarray, alpha: float = 0, beta: float = 0
) -> float:
    """Return equation 5: the Kullback-Leibler divergence, sparsity and consistency."""
    model = w @ h + EPSILON
    divergence = (x * np.log((x + EPSILON) / model) - x + model).sum(dtype=float)
    return float(
        divergence + alpha * h.sum(dtype=float) + beta * np.linalg.norm(w, axis=1).sum(dtype=float)
    )


def _compute_ratio(
    x: np.ndarray, w: np.ndarray, h: np.ndarray, missing: np.ndarray | None
) -> np.ndarray:
    """Return ``x / (w @ h)``."""
    model = w @ h
    model += EPSILON
    np.divide(x, model, out=model)
    if missing is not None:
        model[missing] = 1  # a missing sample is imputed by the model
    return model


def update_h(
    x: np.ndarray, w: np.ndarray, h: np.ndarray, alpha: float, missing: np.ndarray | None = None
) -> np.ndarray:
    """Return the factor by which equation 11 multiplies the activities."""
    return (
        w.T
        @ _compute_ratio(x, w, h, missing)
        / (w.sum(axis=0)[:, None] + np.float32(alpha) + EPSILON)
    )


def update_w(
    x: np.ndarray, w: np.ndarray, h: np.ndarray, beta: float, missing: np.ndarray | None = None
) -> np.ndarray:
    """Return the factor by which equation 13 multiplies the basis."""
    penalty = (
        np.float32(beta) * w / (np.linalg.norm(w, axis=1, keepdims=True) + EPSILON) if beta else 0
    )
    return _compute_ratio(x, w, h, missing) @ h.T / (h.sum(axis=1) + EPSILON + penalty)


@dataclass(frozen=True)
class Factorisation:
    """A basis with columns of unit length, activities, and the cost at every tenth step."""

    w: np.ndarray
    h: np.ndarray
    costs: list[float]
    converged: bool


def initialize_factors(x: np.ndarray, rank: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random factors whose product has the mean of ``x``."""
    rng = np.random.default_rng(seed)
    w, h = (
        rng.uniform(0.1, 1, shape).astype(np.float32)
        for shape in [(len(x), rank), (rank, x.shape[1])]
    )
    w /= np.linalg.norm(w, axis=0)
    return w, h * np.float32(np.nanmean(x) / (w @ h).mean())


def factorise_matrix(
    x: np.ndarray,
    w: np.ndarray,
    h: np.ndarray,
    alpha: float = 0,
    beta: float = 0,
    max_iter: int = 2000,
    tol: float = 1e-4,
    momentum: bool = False,
) -> Factorisation:
    """Run the paper's steps 2 to 8 from the factors ``w`` and ``h``.

    NaNs in ``x`` are ignored. It has converged when ten steps change the cost by less than
    the fraction ``tol``. With ``momentum``, each step is extended along the last one; where
    that raises the cost, it is undone and the extension is shortened.
    """
    missing = np.isnan(x) if np.isnan(x).any() else None
    x, w, h = (np.array(a, np.float32, order="C") for a in (x, w, h))
    costs: list[float] = []
    momentum_factor = INITIAL_MOMENTUM * momentum
    best = w, h
    previous_w, previous_h = w, h
    for step in range(max_iter + 1):
        if step % CHECK_INTERVAL == 0:
            cost = compute_cost(
                x if missing is None else np.where(missing, w @ h, x), w, h, alpha, beta
            )
            if momentum_factor and costs and not cost <= costs[-1]:
                w, h = previous_w, previous_h = best
                momentum_factor = (
                    MOMENTUM_DECAY * momentum_factor if momentum_factor > MIN_MOMENTUM else 0.0
                )
            else:
                costs.append(cost)
                best = w, h
                if len(costs) > 1 and abs(costs[-2] - cost) <= tol * abs(cost):
                    return Factorisation(w, h, costs, True)
        h = h * update_h(x, w, h, alpha, missing)
        if momentum_factor:
            extrapolated = np.maximum(h + momentum_factor * (h - previous_h), 0.5 * h)
            previous_h = h
            h = extrapolated
        w = w * update_w(x, w, h, beta, missing)
        w /= np.sqrt(np.einsum("ik,ik->k", w, w)) + EPSILON
        if momentum_factor:
            extrapolated = np.maximum(w + momentum_factor * (w - previous_w), 0.5 * w)
            previous_w = w
            w = extrapolated
        if (step + 1) % CHECK_INTERVAL == 0:
            # Subnormal numbers slow every product down.
            w, h = np.maximum(w, EPSILON), np.maximum(h, EPSILON)
    return Factorisation(*best, costs, False)


def fit_activities(x: np.ndarray, w: np.ndarray, alpha: float, n_iter: int = 300) -> np.ndarray:
    """Return the activities of the columns of ``x`` for a fixed basis (equation 15)."""
    missing = np.isnan(x) if np.isnan(x).any() else None
    h = np.ones((w.shape[1], 1), np.float32) * (np.nansum(x, axis=0) / (w.sum() + EPSILON))
    for _ in range(n_iter):
        h = np.maximum(h * update_h(x, w, h, alpha, missing), EPSILON)
    return h
