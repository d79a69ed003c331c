"""A penalized smoother for values along a slit or over a plate, with steps at any row.

The model is ``y = constant + B @ c + noise``. The columns of ``B`` are smooth modes along the rows,
steps, and polynomials of the positions. Each hypothesis on a grid gives the coefficients ``c`` a
Gaussian prior, in units of the unknown noise. The fits are averaged by their marginal likelihood.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, ndimage

from . import evidence, robust

MAX_MODE_COUNT = 24  # twice the largest cutoff, where the power has fallen to 4 %
MIN_ROWS_PER_MODE = 3  # a mode that varies faster resembles noise
POLYNOMIAL_MODE_COUNT = 3  # a constant, a slope and a parabola
CUTOFF_MODES = np.array([1.5, 4, 12])  # grid of the mode at which the power has fallen to a quarter

MIN_ROW_COUNT = 5  # fewer rows cannot tell a trend from noise
TREND_MODE_COUNT = 7  # a curve with more would follow a galaxy
SIGNAL_TO_NOISE_GRID = np.array([4, 15, 60, 500])  # of a trend, summed over the fitted rows
# The prior odds of each kind of structure, as deviances. Most frames have none.
SLOPE_DEVIANCE, CURVE_DEVIANCE, PLATE_DEVIANCE, STEP_DEVIANCE, WING_DEVIANCE = 7, 11, 5, 6, 3
# Rows, beyond which two kinds of wings fall with the squared distance.
WING_CORES = np.array([3, 15])

MAX_STEP_COUNT = 3  # the edges of four amplifiers
STEP_SIGNAL_TO_NOISE = 60  # the prior of a step; broad, so that a clear one is hardly shrunk
# Steps are this far apart and from the ends, in fitted rows, and as a fraction of the fitted and
# of all rows. A shorter plateau may be a source.
MIN_SEGMENT_ROWS, MIN_SEGMENT_FRACTION = 3, 0.1
MAX_EXTRAPOLATION = 0.5  # of the range of the fitted rows; farther out, a slope levels off
MEDIAN_LENGTH = 7  # rows, so that the last two of a slit may be outliers
OUTLIER_SIGMA = 3  # from which a row's weight falls


def build_row_modes(row_count: int) -> np.ndarray:
    """Return (rows, modes) of unit rms: Legendre polynomials, then cosines."""
    position = (np.arange(row_count) + 0.5) / row_count
    polynomials = np.polynomial.legendre.legvander(2 * position - 1, POLYNOMIAL_MODE_COUNT - 1)
    polynomials = polynomials * np.sqrt(2 * np.arange(POLYNOMIAL_MODE_COUNT) + 1)
    mode_count = min(MAX_MODE_COUNT, row_count // MIN_ROWS_PER_MODE)
    frequencies = np.arange(POLYNOMIAL_MODE_COUNT, mode_count)
    cosines = np.sqrt(2) * np.cos(np.pi * np.outer(position, frequencies))
    return np.hstack([polynomials, cosines])


def build_power_spectra(mode_count: int) -> np.ndarray:
    """Return the (cutoffs, modes) spectra ``P_m ~ (1 + (m / cutoff)**2)**-2``."""
    power = (1 + np.square(np.arange(mode_count) / CUTOFF_MODES[:, None])) ** -2.0
    return power / power.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class _Component:
    """Some columns of the model, and the hypotheses about them.

    Attributes
    ----------
    basis : ndarray, (rows, terms)
    scales : ndarray, (hypotheses, terms)
        The prior rms of each term, as a signal-to-noise ratio summed over the fitted rows.
    deviances : ndarray, (hypotheses,)
        The prior of each hypothesis.
    """

    basis: np.ndarray
    scales: np.ndarray
    deviances: np.ndarray


def _build_component(basis: np.ndarray, shapes: np.ndarray, deviances: np.ndarray) -> _Component:
    """Return the hypotheses that ``basis`` is absent, or has one of ``shapes`` at any strength."""
    shapes = shapes / np.linalg.norm(shapes, axis=1, keepdims=True)
    scales = (SIGNAL_TO_NOISE_GRID[:, None, None] * shapes).reshape(-1, basis.shape[1])
    return _Component(
        basis=basis,
        scales=np.pad(scales, ((1, 0), (0, 0))),
        deviances=np.r_[0, np.tile(deviances, SIGNAL_TO_NOISE_GRID.size)],
    )


def _build_row_component(row_count: int, rows: np.ndarray, is_curved: bool) -> _Component:
    """Return the slope along the rows and, if ``is_curved``, curves of each cutoff."""
    span = int(np.ptp(rows)) + 1
    offsets = np.arange(row_count) - rows[0]
    reach = MAX_EXTRAPOLATION * span
    slope = np.sqrt(12) * offsets.clip(-reach, span + reach)[:, None] / span  # of unit rms
    if not is_curved:
        return _build_component(slope, np.ones((1, 1)), np.array([SLOPE_DEVIANCE]))
    # A curve diverges beyond the fitted rows, so it is continued by its last value.
    modes = build_row_modes(span)[offsets.clip(0, span - 1), :TREND_MODE_COUNT]
    # A cosine would turn the slopes beside a wide gap, which a source's wings cause, into a bump.
    for mode in modes.T[POLYNOMIAL_MODE_COUNT:]:
        mode[:] = np.interp(np.arange(row_count), rows, mode[rows])
    modes = modes[:, 1:]
    curves = np.sqrt(build_power_spectra(modes.shape[1] + 1)[:, 1:])
    return _build_component(
        np.hstack([slope, modes]),
        linalg.block_diag(1, curves),
        np.r_[SLOPE_DEVIANCE, [CURVE_DEVIANCE] * len(curves)],
    )


def _build_plate_component(positions: np.ndarray) -> _Component:
    """Return a plane and a paraboloid over the (rows, 2) ``positions``, as moonlight has."""
    x, y = positions.T
    basis = np.column_stack([x, y, x * x + y * y, x * y, x * x - y * y])
    shapes = np.array([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]])
    return _build_component(basis, shapes, np.array([PLATE_DEVIANCE, CURVE_DEVIANCE]))


def _build_wing_component(source_light: np.ndarray, rows: np.ndarray) -> _Component:
    """Return the wings that sources with the light ``source_light`` would have in each row."""
    distance = np.arange(1 - source_light.size, source_light.size)
    kernels = 1 / (1 + np.square(distance / WING_CORES[:, None]))
    basis = np.array([np.convolve(kernel, source_light, "valid") for kernel in kernels]).T
    basis /= basis[rows].std(axis=0) + 1e-300
    return _build_component(basis, np.ones((1, WING_CORES.size)), np.array([WING_DEVIANCE]))


def _find_step(y: np.ndarray, rows: np.ndarray, steps: list[int], *, row_count: int) -> int | None:
    """Return the ``k`` for which a step before ``rows[k]`` explains most, beside ``steps``."""
    position = np.arange(rows.size)
    known = np.column_stack([np.ones(rows.size), rows, *(position >= step for step in steps)])
    orthonormal = np.linalg.qr(known).Q
    residual = y - orthonormal @ (y @ orthonormal)
    # A step is a sum of unit vectors, so its projections are cumulative sums.
    candidates = position[1:]
    explained = np.square(np.cumsum(residual)[:-1])
    norm = candidates - np.square(np.cumsum(orthonormal, axis=0)[:-1]).sum(axis=1)

    min_count = max(MIN_SEGMENT_ROWS, MIN_SEGMENT_FRACTION * rows.size)
    edge_rows = np.r_[0, (rows[1:] + rows[:-1] + 1) / 2, row_count]
    boundaries = np.array([0, rows.size, *steps])[:, None]
    is_allowed = np.all(np.abs(candidates - boundaries) >= min_count, axis=0)
    distance = np.abs(edge_rows[candidates] - edge_rows[boundaries])
    is_allowed &= np.all(distance >= MIN_SEGMENT_FRACTION * row_count, axis=0)
    if not is_allowed.any():
        return None
    return int(candidates[is_allowed][np.argmax(explained[is_allowed] / norm[is_allowed])])


def _build_step_component(y: np.ndarray, rows: np.ndarray, *, row_count: int) -> _Component:
    """Return the likeliest steps, and the hypotheses that the first few of them are real."""
    steps: list[int] = []
    step_sets = [steps]
    while len(steps) < MAX_STEP_COUNT:
        if (step := _find_step(y, rows, steps, row_count=row_count)) is None:
            break
        steps = [*steps, step]
        # Each earlier step was located without the new one, so it is located again.
        for _ in steps[1:]:
            moved = _find_step(y, rows, steps[1:], row_count=row_count)
            steps = [*steps[1:], steps[0] if moved is None else moved]
        step_sets.append(steps)
    all_steps = np.unique(np.concatenate(step_sets)).astype(int)
    # Between two fitted rows, a step is equally likely anywhere, so its mean is a ramp.
    start, stop = rows[all_steps - 1], rows[all_steps]
    ramps = ((np.arange(row_count)[:, None] - start) / (stop - start)).clip(0, 1)
    is_included = np.array([np.isin(all_steps, step_set) for step_set in step_sets])
    # A step could have been before any fitted row, which lowers the prior of each.
    deviance = STEP_DEVIANCE + 2 * np.log(rows.size)
    return _Component(
        2 * ramps, STEP_SIGNAL_TO_NOISE * is_included, deviance * is_included.sum(axis=1)
    )


def _average_fits(
    design: np.ndarray, y: np.ndarray, scales: np.ndarray, prior_deviances: np.ndarray
) -> np.ndarray:
    """Return the mean coefficients of the centred ``design`` over the hypotheses ``scales``.

    With ``N`` a hypothesis's normal matrix and ``R2`` the fraction of ``y @ y`` that it explains,
    its deviance is ``log(det(I + N)) + (len(y) - 1) * log(1 - R2)``, whatever the noise.
    """
    y = y - y.mean(dtype=float)
    y_norm = np.linalg.norm(y) + 1e-300
    normal = design.T @ design * scales[:, :, None] * scales[:, None, :]
    projection = y / y_norm @ design * scales
    log_determinant, explained = evidence.compute_evidence_terms(normal, projection)
    deviance = prior_deviances + log_determinant + (y.size - 1) * np.log1p(-explained)
    means = np.linalg.solve(normal + np.eye(design.shape[1]), projection[..., None])[..., 0]
    return y_norm * evidence.compute_posterior_weights(deviance) @ (scales * means)


def _shrink_outliers(y: np.ndarray, expected: np.ndarray, noise_sample: np.ndarray) -> np.ndarray:
    """Return ``y`` with each outlier moved to ``expected``, by 1 less its robust weight."""
    residual = (y - expected).astype(float)
    limit = OUTLIER_SIGMA * robust.compute_rms(noise_sample).astype(float) + 1e-100
    return y - residual * (1 - robust.compute_robust_weights(np.square(residual / limit)))


def remove_outlier_rows(y: np.ndarray) -> np.ndarray:
    """Return ``y`` without outliers from its running median along the first axis; steps stay."""
    if len(y) < MEDIAN_LENGTH:
        return y
    median = ndimage.median_filter(y, MEDIAN_LENGTH, mode="mirror", axes=0)
    return _shrink_outliers(y, median, np.diff(y, axis=0) / np.sqrt(2))


def _fit_components(
    y: np.ndarray, rows: np.ndarray, components: list[_Component]
) -> list[np.ndarray]:
    """Return each component's part of the fit, averaged over all combinations of hypotheses."""
    bases = [component.basis - component.basis[rows].mean(axis=0) for component in components]
    design = np.hstack(bases)[rows]
    scales = np.array([np.concatenate(parts) for parts in product(*(c.scales for c in components))])
    scales /= np.sqrt(rows.size)
    deviances = np.array([sum(parts) for parts in product(*(c.deviances for c in components))])

    # A curve would bend towards an outlier, so the first fit does not see them.
    inliers = remove_outlier_rows(y)
    coefficients = _average_fits(design, inliers, scales, deviances)
    fitted = design @ coefficients + inliers.mean()
    if not np.array_equal(refined := _shrink_outliers(y, fitted, y - fitted), inliers):
        coefficients = _average_fits(design, refined, scales, deviances)
    boundaries = np.cumsum([basis.shape[1] for basis in bases[:-1]], dtype=int)
    return list(map(np.matmul, bases, np.split(coefficients, boundaries), strict=True))


class TrendParts(NamedTuple):
    """The ``smooth`` part of a trend in each row, and the part that consists of ``steps``."""

    smooth: np.ndarray
    steps: np.ndarray


def fit_trend_parts(
    y: np.ndarray,
    rows: np.ndarray,
    *,
    row_count: int,
    positions: np.ndarray | None = None,
    is_curved: bool = True,
    has_steps: bool = True,
) -> TrendParts:
    """Return the trend in all ``row_count`` rows, from the values ``y`` of the ascending ``rows``.

    Its mean over ``rows`` is zero.

    Parameters
    ----------
    y, rows : ndarray
    row_count : int
    positions : ndarray, (row_count, 2), optional
    is_curved, has_steps : bool
        Whether the trend along the rows may have these, besides a slope.
    """
    if rows.size < MIN_ROW_COUNT:
        return TrendParts(np.zeros(row_count), np.zeros(row_count))
    components = [_build_row_component(row_count, rows, is_curved)]
    if positions is not None:
        components.append(_build_plate_component(positions))
    if has_steps:
        components.append(_build_step_component(remove_outlier_rows(y), rows, row_count=row_count))
    parts = _fit_components(y, rows, components)
    steps = parts.pop() if has_steps else np.zeros(row_count)
    return TrendParts(np.sum(parts, axis=0), steps)


def fit_trend(y: np.ndarray, rows: np.ndarray, **options: Any) -> np.ndarray:
    """Return the sum of `fit_trend_parts`, which has the same parameters."""
    return np.add(*fit_trend_parts(y, rows, **options))


def fit_wings(y: np.ndarray, rows: np.ndarray, source_light: np.ndarray) -> np.ndarray:
    """Return the part of the values ``y`` of ``rows`` that is the wings of sources, not a trend.

    ``source_light`` has the light of the sources in all rows.
    """
    if rows.size < MIN_ROW_COUNT or not source_light.any():
        return np.zeros(rows.size)
    trend = _build_row_component(source_light.size, rows, is_curved=True)
    wing_component = _build_wing_component(source_light, rows)
    steps = _build_step_component(remove_outlier_rows(y), rows, row_count=source_light.size)
    wings = _fit_components(y, rows, [trend, wing_component, steps])[1][rows]
    if wings @ wing_component.basis[rows].sum(axis=1) <= 0:  # no source has negative wings
        return np.zeros(rows.size)
    return wings - np.quantile(wings, robust.LOWER_SIGMA_QUANTILE)
