"""The robust fit of airglow terms to one deep mean spectrum that also holds sources.

The model is ``spectrum = template + a @ basis + continuum + noise``, with unit Gaussian priors on
``a``. A sample with the noise ``sigma``, under sky lines of height ``h``, has the weight

    W = w / (sigma**2 + (f * h)**2).

``f`` is the fractional error of the model, and ``w`` is the robust weight, which is small on a
source's features. The fit alternates between the continuum, ``a``, ``f`` and ``w``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from ..numerics import crossfit, gaussian, lines, robust
from ..numerics.continuum import PenalizedSplineContinuum, build_binning_matrix
from ..sky.sample_statistics import get_block_width

CELL_WIDTH = 0.55  # line widths; narrow enough to resolve a shift or a broadening
GUARD_WIDTH = 3.5  # line widths on either side of a cell; covers a source's line with its wings
MAX_CELLS = 1600  # bounds the time; fainter cells follow the strong ones
CONTINUUM_INLIER_SIGMA = 3.3  # the knee of the weight that keeps emission out of the continuum
SOURCE_KERNEL = np.array([0.6, 1, 0.6]) / 1.4  # a source's line over three samples
DATA_WEIGHT = 30  # of the spectrum in the marginal likelihood, where the hyperprior has 1
MAX_PRIOR_SCALE = 4  # beyond it, a term follows single lines
INITIAL_FRACTIONAL_ERROR = 0.05  # a typical change of the airglow between exposures
MIN_FRACTIONAL_ERROR = 5e-4  # keeps the weights of the strongest lines finite
STRONG_LINE_FRACTION = 0.2  # of the 95th percentile of height / noise; weaker lines show noise
CHI_SQUARE_MEDIAN = 0.455  # for one degree of freedom
SCATTER_BLOCKS = 6  # continuum blocks in the running median that gives the local noise


@dataclass(frozen=True, eq=False)
class Terms:
    """The terms of a fit, each scaled to the standard deviation of its prior.

    Attributes
    ----------
    basis : ndarray or sparse array, (terms, channels)
        Dense for a cross-fit, and sparse for a direct fit.
    family : ndarray of int, (terms,), optional
        In a cross-fit, terms with the same index share one learned prior scale.
    isolated_count : int
        In a cross-fit, the last terms are lines that no other line predicts. They keep their
        priors, and are fitted to what the other terms' predictions leave.
    source_count : int
        In a direct fit, the last terms describe the sources and not the sky.
    """

    basis: np.ndarray | sparse.csr_array
    family: np.ndarray | None = None
    isolated_count: int = 0
    source_count: int = 0


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """What differs between the uses of the fit, besides the terms.

    Attributes
    ----------
    is_cross_fitted : bool
        Whether each cell is predicted from the cells beyond a guard, with learned prior scales.
        Otherwise all channels are fitted at once, with the given priors.
    iteration_count : int
    continuum_error : float
        The fraction of a line's height that counts as noise when the continuum is measured.
    height_exponent : float
        The model's error grows as this power of a line's height.
    inlier_sigma : float
        The knee of the robust weight. A lower one keeps more source flux, and leaves more sky.
    absorption_weight : float
        The factor on a negative residual in the robust weight; at 0, only emission is an outlier.
    """

    is_cross_fitted: bool
    iteration_count: int
    continuum_error: float
    height_exponent: float
    inlier_sigma: float
    absorption_weight: float


@dataclass(frozen=True, eq=False)
class MeanSpectrumFit:
    """The result. Arrays but ``coefficients`` have a value for each channel.

    Attributes
    ----------
    lines : ndarray
        The template and the fitted sky terms.
    coefficients : ndarray, (terms,)
        From all samples.
    residual : ndarray
        The spectrum less the lines, the sources' terms and the continuum.
    relative_error : ndarray
        The error of ``lines``, over their height.
    local_noise : ndarray
        The scatter of ``residual`` between the sky lines; at least the given noise.
    robust_weights : ndarray
    """

    lines: np.ndarray
    coefficients: np.ndarray
    residual: np.ndarray
    relative_error: np.ndarray
    local_noise: np.ndarray
    robust_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class _Samples:
    """The runs of ``width`` channels whose sums are fitted.

    ``valid_sums`` and ``all_sums`` are (samples, channels) matrices. ``guard`` and ``neighbours``
    hold sample indices around each sample, and ``sample_index`` that of each channel; -1 is none.
    """

    width: int
    cell_indices: np.ndarray
    valid_sums: sparse.csr_array
    all_sums: sparse.csr_array
    guard: np.ndarray
    neighbours: np.ndarray
    sample_index: np.ndarray


@dataclass(frozen=True, eq=False)
class _Solution:
    """One linear solution: ``sky`` and ``source`` by channel, the residuals by sample."""

    coefficients: np.ndarray
    sky: np.ndarray
    source: np.ndarray
    full_residual: np.ndarray
    prediction_residual: np.ndarray
    prediction_variance: np.ndarray | float


def compute_line_height(spectrum: np.ndarray, line_width: float) -> np.ndarray:
    """Return the largest ``abs(spectrum)`` within half a ``line_width`` of each channel."""
    return ndimage.maximum_filter1d(np.abs(spectrum), 2 * round(line_width / 2) + 1)


def estimate_fractional_error(
    squared_residual: np.ndarray, noise: np.ndarray, height: np.ndarray, use: np.ndarray
) -> float:
    """Return the fraction ``f`` of their ``height`` by which a model misses the strong lines.

    Among the samples ``use``, ``f**2 = median((residual**2 / 0.455 - noise**2) / height**2)``.
    """
    use = use & (height > 0)
    if not use.any():
        return MIN_FRACTIONAL_ERROR
    signal_to_noise = height / noise
    strong = use & (
        signal_to_noise >= STRONG_LINE_FRACTION * np.quantile(signal_to_noise[use], 0.95)
    )
    excess_variance = (squared_residual / CHI_SQUARE_MEDIAN - noise**2)[strong]
    squared_fraction = np.median(excess_variance / height[strong] ** 2)
    return float(np.sqrt(max(squared_fraction, MIN_FRACTIONAL_ERROR**2)))


def _select_samples(
    height: np.ndarray, noise: np.ndarray, valid: np.ndarray, *, line_width: float, use_cells: bool
) -> _Samples:
    """Return the cells whose lines stand highest above the noise, or else all single channels."""
    width = max(round(CELL_WIDTH * line_width), 1) if use_cells else 1
    all_sums = build_binning_matrix(np.ones(valid.size), width)
    cell_count = all_sums.shape[0]
    cell_indices = np.arange(cell_count)
    if use_cells:
        signal_to_noise = all_sums @ height / np.sqrt(all_sums @ noise**2)
        cell_indices = lines.select_strongest(signal_to_noise, signal_to_noise > 1, MAX_CELLS)
    radius = int(np.ceil(GUARD_WIDTH * line_width / width))
    padded_index = np.full(cell_count + 2 * radius, -1)
    padded_index[cell_indices + radius] = np.arange(cell_indices.size)
    guard = padded_index[cell_indices[:, None] + np.arange(2 * radius + 1)]
    return _Samples(
        width=width,
        cell_indices=cell_indices,
        valid_sums=build_binning_matrix(valid, width)[cell_indices],
        all_sums=all_sums[cell_indices],
        guard=guard,
        neighbours=guard[:, radius - 1 : radius + 2],
        sample_index=padded_index[radius + np.arange(valid.size) // width],
    )


def _solve_held_out(
    terms: Terms,
    data: np.ndarray,
    weights: np.ndarray,
    *,
    samples: _Samples,
    continuum: PenalizedSplineContinuum,
) -> _Solution:
    """Learn the prior scales, and give each cell the posterior mean without its guard.

    The terms and the data pass through the same linear continuum filter.
    """
    assert terms.family is not None
    node_sums = samples.valid_sums @ continuum.interpolation_matrix
    design, y = (
        samples.valid_sums @ x.T - node_sums @ continuum.compute_nodes(x)
        for x in (terms.basis, data)
    )
    scales = gaussian.estimate_prior_scales(
        design.T, y, weights, family=terms.family, data_weight=DATA_WEIGHT, iteration_count=6
    ).clip(max=MAX_PRIOR_SCALE)
    isolated = slice(scales.size - terms.isolated_count, None)
    scales[isolated] = 1
    root_weights = np.sqrt(weights)
    scaled_design = design * scales
    predicted_design = scaled_design.copy()
    predicted_design[:, isolated] = 0
    full, held_out, variance = crossfit.fit_held_out(
        scaled_design * root_weights[:, None], y * root_weights, samples.guard, predicted_design
    )
    full *= scales
    held_out *= scales
    if terms.isolated_count:
        held_out[:, isolated] = 0
        remainder = y - np.sum(design * held_out, axis=1)
        full[isolated] = gaussian.solve_posterior_mean(design[:, isolated].T, remainder, weights)
        held_out[:, isolated] = full[isolated]
    sky = full.astype(np.float32) @ terms.basis
    channels = np.flatnonzero(samples.sample_index >= 0)
    channel_coefficients = held_out.astype(np.float32)[samples.sample_index[channels]]
    sky[channels] = np.einsum("ck,kc->c", channel_coefficients, terms.basis[:, channels])
    return _Solution(
        coefficients=full,
        sky=sky,
        source=np.zeros_like(sky),
        full_residual=y - design @ full,
        prediction_residual=y - np.sum(design * held_out, axis=1),
        prediction_variance=variance,
    )


def _solve_direct(terms: Terms, data: np.ndarray, weights: np.ndarray) -> _Solution:
    """Return the posterior mean ``inv(I + B W B.T) B W data`` for a sparse basis ``B``.

    With a term for each of thousands of lines, the normal matrix is too large to invert densely.
    """
    term_count = terms.basis.shape[0]
    weighted_basis = terms.basis * weights
    precision = weighted_basis @ terms.basis.T + sparse.eye_array(term_count)
    coefficients = sparse.linalg.spsolve(precision.tocsc(), weighted_basis @ data, "NATURAL")
    is_sky = np.arange(term_count) < term_count - terms.source_count
    sky = (coefficients * is_sky) @ terms.basis
    source = (coefficients * ~is_sky) @ terms.basis
    residual = data - sky - source
    return _Solution(
        coefficients=coefficients,
        sky=sky,
        source=source,
        full_residual=residual,
        prediction_residual=residual,
        prediction_variance=0.0,
    )


def _compute_sample_weights(
    z: np.ndarray, neighbours: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """Return the robust weight of the worst residual ``z`` in and beside each sample."""
    # A source's emission line covers several samples, and shows best in their sum.
    filtered = np.r_[z, 0][neighbours] @ SOURCE_KERNEL
    deviation = np.maximum(np.maximum(z, -settings.absorption_weight * z), filtered)
    deviation = np.r_[deviation, 0][neighbours].max(axis=1)
    return robust.compute_robust_weights(np.square(deviation / settings.inlier_sigma))


def fit_mean_spectrum(
    spectrum: np.ndarray,
    *,
    template: np.ndarray,
    build_terms: Callable[[np.ndarray, np.ndarray], Terms],
    noise: np.ndarray,
    valid: np.ndarray,
    quiet: np.ndarray,
    line_width: float,
    settings: FitSettings,
    expected_lines: np.ndarray | None = None,
    unmodelled_error: np.ndarray | float = 0.0,
) -> MeanSpectrumFit | None:
    """Fit the sky lines of ``spectrum``; return None if no valid sample has any.

    Parameters
    ----------
    spectrum, noise : ndarray
    template : ndarray
        The prior mean of the sky lines.
    build_terms : callable
        Takes the current sky lines and the current sum of the sources' terms, and returns the
        `Terms`, linearised about them.
    valid, quiet : ndarray of bool
        The channels that are fitted, and those without sky lines, which give the local noise.
    line_width : float
        FWHM in channels.
    settings : FitSettings
    expected_lines : ndarray, optional
        The lines by which the cells are chosen; by default ``template``.
    unmodelled_error : ndarray or float
        The height of the sky lines that no term describes.
    """
    expected_lines = template if expected_lines is None else expected_lines
    samples = _select_samples(
        compute_line_height(expected_lines, line_width),
        noise,
        valid,
        line_width=line_width,
        use_cells=settings.is_cross_fitted,
    )
    has_data = samples.valid_sums.sum(axis=1) > 0
    if not has_data.any():
        return None
    block_width = get_block_width(line_width, spectrum.size)
    white_noise = np.where(has_data, np.sqrt(samples.valid_sums @ noise.astype(float) ** 2), 1)
    sample_unmodelled_error = samples.valid_sums @ np.broadcast_to(unmodelled_error, noise.shape)

    sky = template
    source = np.zeros_like(template)
    fractional_error = INITIAL_FRACTIONAL_ERROR
    robust_weights = has_data.astype(float)
    continuum_weights = np.ones(spectrum.size)
    for _ in range(settings.iteration_count):
        # The continuum, and the local noise, which includes the sources' own features.
        height = compute_line_height(sky, line_width)
        channel_error = np.sqrt(
            noise**2 + (settings.continuum_error * height) ** 2 + unmodelled_error**2
        )
        continuum = PenalizedSplineContinuum(
            np.where(valid, channel_error / np.sqrt(continuum_weights), np.inf), block_width
        )
        smooth = continuum(spectrum - sky - source)
        residual = spectrum - sky - source - smooth
        scatter = lines.measure_local_scatter(
            ndimage.uniform_filter1d(residual, samples.width), quiet, SCATTER_BLOCKS * block_width
        )
        sample_noise = np.maximum(white_noise, samples.valid_sums @ scatter)
        sample_noise = np.hypot(sample_noise, sample_unmodelled_error)

        # The coefficients.
        sample_height = samples.all_sums @ height + 1e-30
        exponent = settings.height_exponent
        error_height = sample_height**exponent * np.quantile(sample_height, 0.9) ** (1 - exponent)
        weights = robust_weights / (sample_noise**2 + (fractional_error * error_height) ** 2)
        terms = build_terms(sky, source)
        if settings.is_cross_fitted:
            solution = _solve_held_out(
                terms, spectrum - template, weights, samples=samples, continuum=continuum
            )
        else:
            solution = _solve_direct(terms, spectrum - template - smooth, weights)
        sky = template + solution.sky
        source = solution.source

        # The model's error. The full fit understates it, and the held-out fit overstates it.
        squared_residual = (solution.full_residual**2 + solution.prediction_residual**2) / 2
        fractional_error = estimate_fractional_error(
            squared_residual, sample_noise, error_height, has_data
        )
        model_variance = solution.prediction_variance + (fractional_error * error_height) ** 2

        # The robust weights.
        z = has_data * solution.prediction_residual / np.sqrt(sample_noise**2 + model_variance)
        robust_weights = has_data * _compute_sample_weights(z, samples.neighbours, settings)
        emission = residual.clip(0) / np.hypot(channel_error, scatter)
        continuum_weights = robust.compute_robust_weights(
            np.square(emission / CONTINUUM_INLIER_SIGMA)
        )

    cell_position = np.arange(spectrum.size) / samples.width
    relative_error = np.sqrt(model_variance) / sample_height
    return MeanSpectrumFit(
        lines=sky,
        coefficients=solution.coefficients,
        residual=spectrum - smooth - sky - source,
        relative_error=np.interp(cell_position, samples.cell_indices, relative_error),
        local_noise=np.maximum(scatter, noise),
        robust_weights=np.r_[robust_weights, 1][samples.sample_index],
    )
