"""The Gaussian linear model behind every fit: its posterior and its marginal likelihood.

The model is ``y = a @ basis + noise``. The coefficients ``a`` have independent unit Gaussian
priors, so the scale of a basis vector is the standard deviation of its prior. With ``W`` the
diagonal matrix of inverse noise variances, the *normal matrix* is ``N = basis @ W @ basis.T`` and
the *projection* of the data is ``p = basis @ W @ y``. The posterior of ``a`` is

    covariance  C = inv(I + N),    mean  a = C @ p.
"""

import numpy as np

# Relative ridge on the normal matrix. It exceeds the rounding error of single-precision sums.
ROUNDING_RIDGE = 1e-6
MAX_PRIOR_SCALE = 1e3  # keeps the normal matrix well conditioned


def compute_posterior_covariance(normal: np.ndarray) -> np.ndarray:
    """Return ``inv(I + N)`` for the (..., terms, terms) normal matrices ``N``."""
    precision = normal.astype(float)
    diagonal = np.einsum("...kk->...k", precision)
    diagonal += 1 + ROUNDING_RIDGE * diagonal
    return np.linalg.inv(precision)


def solve_posterior_mean(basis: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the posterior mean of the coefficients of each data set.

    Parameters
    ----------
    basis : ndarray, (terms, samples)
    y : ndarray, ([data sets,] samples)
    weights : ndarray, ([data sets,] samples)
        Inverse noise variances. A 1-D array applies to all data sets.

    Returns
    -------
    ndarray, ([data sets,] terms)
    """
    if weights.ndim == 1:
        normal = (basis * weights) @ basis.T
    else:
        rows, columns = np.triu_indices(len(basis))
        normal = np.empty((len(weights), len(basis), len(basis)))
        products = basis[rows] * basis[columns]
        normal[:, rows, columns] = normal[:, columns, rows] = weights @ products.T
    return np.matvec(compute_posterior_covariance(normal), (weights * y) @ basis.T)


class _MarginalLikelihood:
    """The marginal likelihood of some data sets, as a function of their common prior.

    Data set ``i`` has the inverse variances ``precisions[i] * weights``. It also counts only as
    ``precisions[i]`` data sets, since what makes some of them noisy may be common to them.
    """

    def __init__(
        self, basis: np.ndarray, y: np.ndarray, weights: np.ndarray, precisions: np.ndarray | None
    ) -> None:
        y = np.atleast_2d(y)
        weighted_basis = basis * weights.astype(float)
        self.precisions = np.ones((len(y), 1)) if precisions is None else precisions[:, None]
        self.data_set_count = self.precisions.sum()
        self.normal = weighted_basis @ basis.T
        self.projections = self.precisions * (y @ weighted_basis.T)

    def compute_gradient_terms(self, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``sum(outer(a, a))`` and ``sum(I - C)`` for the basis ``factor @ basis``.

        The sums run over the data sets. The difference of the two is the gradient of the log
        marginal likelihood with respect to ``factor``, so they are equal at its maximum.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(factor @ self.normal @ factor.T)
        variances = 1 / (1 + self.precisions * eigenvalues.clip(0))
        means = self.projections @ (factor.T @ eigenvectors) * variances
        power = eigenvectors @ (means.T @ (self.precisions * means)) @ eigenvectors.T
        information = (
            eigenvectors * np.sum(self.precisions * (1 - variances), axis=0) @ eigenvectors.T
        )
        return power, information


def estimate_prior_scales(
    basis: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    *,
    family: np.ndarray,
    data_weight: float | None = None,
    precisions: np.ndarray | None = None,
    iteration_count: int = 30,
) -> np.ndarray:
    """Return the scale of each term's prior that maximises the marginal likelihood.

    This is the fixed point of MacKay (1992). For each family of terms,

        scale**2 = (sum(a**2) + 1) / (sum(1 - diag(C)) + 1),

    where ``a`` and ``C`` are the posterior mean and covariance at the current scales, and the sums
    run over the family and the data sets. The ones are a hyperprior: one pseudo-observation at a
    scale of 1.

    Parameters
    ----------
    basis : ndarray, (terms, samples)
    y : ndarray, ([data sets,] samples)
    weights : ndarray, (samples,)
        Inverse noise variances.
    family : ndarray of int, (terms,)
        Terms with the same index share one scale.
    data_weight : float, optional
        The number of data sets that ``y`` counts as. By default, its number of rows.
    precisions : ndarray, (data sets,), optional
        A factor on ``weights`` for each data set.
    iteration_count : int

    Returns
    -------
    ndarray, (terms,)
    """
    likelihood = _MarginalLikelihood(basis, y, weights, precisions)
    multiplicity = 1 if data_weight is None else data_weight / likelihood.data_set_count
    scales = np.ones(len(basis))
    for _ in range(iteration_count):
        power, information = likelihood.compute_gradient_terms(np.diag(scales))
        family_power = multiplicity * np.bincount(family, np.diag(power) * scales**2).clip(0)
        degrees_of_freedom = multiplicity * np.bincount(family, np.diag(information)).clip(0)
        variances = (family_power + 1) / (degrees_of_freedom + 1)
        scales = np.sqrt(variances)[family].clip(max=MAX_PRIOR_SCALE)
    return scales


def estimate_prior_mixing(
    basis: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    *,
    prior_weight: float,
    precisions: np.ndarray | None = None,
    iteration_count: int = 10,
) -> np.ndarray:
    """Return the matrix ``L`` for which ``L @ basis`` maximises the marginal likelihood.

    ``L.T @ L`` is the full covariance of the coefficients. Each iteration is a step of
    expectation-maximisation, with ``prior_weight`` pseudo-observations of the identity:

        covariance = (sum(outer(a, a) + C) + prior_weight * I) / (data sets + prior_weight).

    The other parameters are those of `estimate_prior_scales`.
    """
    likelihood = _MarginalLikelihood(basis, y, weights, precisions)
    identity = np.eye(len(basis))
    mixing = identity
    for _ in range(iteration_count):
        power, information = likelihood.compute_gradient_terms(mixing)
        moment = power + likelihood.data_set_count * identity - information
        covariance = mixing.T @ moment @ mixing + prior_weight * identity
        mixing = np.linalg.cholesky(covariance / (likelihood.data_set_count + prior_weight)).T
    return mixing
