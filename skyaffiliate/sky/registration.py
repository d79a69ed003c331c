"""Registration of the airglow catalogue to a spectrum: its shift, line width and response.

The model of the spectrum's emission lines is

    model(c) = response(c) * sum_j strength_j * gaussian(c - centre_j - shift(centre_j), width),

where ``c`` is the channel, ``shift`` is a quadratic, and ``response`` is smooth.
`register_catalogue` lists the steps of the fit. Widths of filters are in units of the lines' FWHM.
The thresholds are empirical, unless their comment derives them.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from ..numerics.arrays import smooth_triangular
from ..numerics.grids import fill_gaps
from ..numerics.lines import FWHM_PER_SIGMA, compute_derivatives, measure_line_width
from .catalogue import build_line_groups, load_catalogue

# The search for the shift.
AIR_REFRACTIVITY = 2.9e-4  # relative difference between air and vacuum wavelengths
MAX_CALIBRATION_ERROR = 5  # FWHM; the search radius in addition to that difference
SHIFT_TERM_COUNT = 3  # Legendre polynomials: offset, dispersion error and its curvature
SHIFT_RIDGE = 1e-9, 0.01, 0.01  # for each of them; with one segment, only the offset is determined
MAX_SEGMENT_COUNT = 10  # segments are cross-correlated separately, to follow a dispersion error
MIN_SEGMENT_WIDTH = 50  # FWHM; a segment needs several lines
LAG_CHANGE_PENALTY = 0.02  # of the peak score, for a change of one FWHM between segments
HIGH_PASS_WIDTH = 6  # FWHM; removes structure that is broader than a blend

# The fit of shift, width and response.
PEAK_QUANTILE = 0.995  # a robust maximum of the spectrum
MIN_PEAK_FRACTION = 0.2  # of that maximum, for the lines that give the initial FWHM
ITERATION_COUNT = 6
STEP_DAMPING = 1e-3  # ridge on the Gauss-Newton step, relative to the trace of the normal matrix
MAX_LOG_WIDTH_STEP = 0.3  # keeps a step within the range of the linearisation
MIN_LINE_WIDTH = 1.5  # channels; the sampled Gaussian is unreliable for narrower lines
RESPONSE_WIDTH = 60  # FWHM; averages over many lines
MAX_RESPONSE_ELEMENTS = 12  # resolution elements of the response along the spectrum
RESPONSE_RIDGE = 0.02  # shrinks the response towards its mean where there are no lines
MAX_RESPONSE_RATIO = 4  # over its median; keeps faint lines from fitting a source's lines

# Acceptance of the fit.
MIN_CORRELATION = 0.5
MIN_FISHER_Z = 4  # standard errors; a short spectrum reaches a high correlation by chance

# The strength of each band.
STRENGTH_ERROR = 0.05  # relative error of the model and of the data in each channel
MIN_BAND_FACTOR = 0.05  # keeps the strengths positive
MAX_OH_BAND_FACTOR = 4  # keeps a faint band from fitting a source's lines
MAX_SPECIES_FACTOR = 8  # the same for other species, which vary more
LIGHT_POLLUTION_BANDS = "Hg", "Na_D", "Na_city"  # depend on the site, so they have no upper limit

# Use of the result.
WING_WIDTH_RATIO = 1.3  # broadens the Gaussians, since real profiles have stronger wings
MAX_ATTRIBUTED_RATIO = 2  # measured flux beyond this multiple of the model is uncatalogued
BAND_WIDTH = 20  # FWHM; the range over which uncatalogued lines are assigned to bands
LINE_SCALING_WIDTH = 1.5  # FWHM; resolves individual lines
MAX_LINE_SCALE = 3  # keeps a source's line from inflating a catalogue line
DERIVATIVE_ORDERS = 1, 2, 3, 4  # those of `compute_derivatives`


@dataclass(frozen=True, eq=False)
class Registration:
    """The catalogue, fitted to a spectrum.

    Attributes
    ----------
    model : ndarray, (channels,)
        The fitted emission lines.
    group_fractions : dict of ndarray
        For each mode of airglow variation, the (groups, channels) relative changes of ``model``.
    aliasing_error : ndarray, (4, channels)
        The analytic minus the numerical derivatives of ``model``, relative to its local flux.
        The samples of a narrow line do not determine its sub-channel position; the catalogue does.
    width : float
        FWHM of a line in channels.
    shift : float
        The mean of the input wavelength minus the vacuum wavelength, in channels.
    correlation : float
        Between the model and the spectrum, after compression and a high-pass filter.
    lines : ndarray
        The catalogue's rows within the spectrum.
    centres : ndarray, (lines,)
        Their fitted positions, in channels.
    profiles : sparse array, (lines, channels)
        The contribution of each of those rows to ``model``.
    """

    model: np.ndarray
    group_fractions: dict[str, np.ndarray]
    aliasing_error: np.ndarray
    width: float
    shift: float
    correlation: float
    lines: np.ndarray
    centres: np.ndarray
    profiles: sparse.csr_array

    def compute_group_fractions(self, lines: np.ndarray) -> dict[str, np.ndarray]:
        """Return `group_fractions` for the measured ``lines``.

        Flux that the catalogue lacks gets the flux-weighted mean fractions of the adjacent lines.
        """
        model_flux = smooth_triangular(self.model, self.width)
        measured_flux = smooth_triangular(lines, self.width)
        catalogued_fraction = MAX_ATTRIBUTED_RATIO * model_flux / (measured_flux + 1e-30)
        catalogued_fraction = catalogued_fraction.clip(0, 1).astype(np.float32)

        band_width = BAND_WIDTH * self.width
        # Far from any line the running sums contain only rounding errors, hence the floor.
        band_flux = smooth_triangular(self.model, band_width) + 1e-6 * self.model.max() + 1e-30
        result = {}
        for name, fractions in self.group_fractions.items():
            mean_fractions = smooth_triangular(fractions * self.model, band_width) / band_flux
            uncatalogued = mean_fractions * (1 - catalogued_fraction)
            result[name] = fractions * catalogued_fraction + uncatalogued
        return result

    def scale_model(self, lines: np.ndarray) -> np.ndarray:
        """Return `model`, with each line scaled to the measured ``lines`` by least squares."""
        filter_width = LINE_SCALING_WIDTH * self.width
        cross_product = smooth_triangular(lines * self.model, filter_width)
        model_power = smooth_triangular(self.model**2, filter_width)
        return self.model * (cross_product / (model_power + 1e-30)).clip(0, MAX_LINE_SCALE)

    def compute_aliasing_correction(self, lines: np.ndarray, width: float) -> np.ndarray:
        """Return the aliasing correction to add to ``compute_derivatives(lines, width)``."""
        measured_flux = smooth_triangular(lines, 2 * self.width)
        model_flux = smooth_triangular(self.model, 2 * self.width)
        catalogued_flux = np.minimum(measured_flux, MAX_ATTRIBUTED_RATIO * model_flux)
        unit_conversion = (width / self.width) ** np.array(DERIVATIVE_ORDERS)[:, None]
        return self.aliasing_error * catalogued_flux * unit_conversion


@dataclass(frozen=True, eq=False)
class _LineSpectrum:
    """The data of the fit. Each array is (channels,).

    Attributes
    ----------
    height : ndarray
        The emission lines; non-negative, and zero in invalid channels.
    noise_floor : ndarray
        A smooth lower envelope of the noise.
    valid_channels : ndarray of bool
    """

    height: np.ndarray
    noise_floor: np.ndarray
    valid_channels: np.ndarray

    def compress_lines(self, lines: np.ndarray, width: float) -> np.ndarray:
        """Return `_compress_and_filter` of ``lines``, with those below the noise suppressed."""
        return _compress_and_filter(lines + self.noise_floor, width) * self.valid_channels


@dataclass(frozen=True, eq=False)
class _ProfileFit:
    """The result of `_fit_profiles`.

    Attributes
    ----------
    shift_coefficients : ndarray, (SHIFT_TERM_COUNT,)
    centres : ndarray, (lines,)
        The shifted line centres in channels.
    width : float
        FWHM in channels.
    profiles : sparse array, (lines, channels)
        Gaussians of unit area. These, ``response`` and ``model`` precede the last update of the
        shift and the width.
    response, model : ndarray, (channels,)
    """

    shift_coefficients: np.ndarray
    centres: np.ndarray
    width: float
    profiles: sparse.csr_array
    response: np.ndarray
    model: np.ndarray


def build_profiles(
    centres: np.ndarray, width: float, channel_count: int, *, order: int = 0
) -> sparse.csr_array:
    """Return (lines, channels) Gaussians of unit area, or their ``order``-th derivatives.

    ``centres`` and the FWHM ``width`` are in channels. Derivatives are per standard deviation.
    """
    sigma = width / FWHM_PER_SIGMA
    radius = int(2 * width) + 1
    channels = np.rint(centres).astype(int)[:, None] + np.arange(-radius, radius + 1)
    offsets = (channels - centres[:, None]) / sigma
    values = np.exp(-0.5 * offsets**2) / (sigma * (2 * np.pi) ** 0.5)
    if order:
        values *= np.polynomial.HermiteE.basis(order)(-offsets)
    values *= (channels >= 0) & (channels < channel_count)
    columns = channels.clip(0, channel_count - 1).ravel()
    row_starts = np.arange(len(centres) + 1) * channels.shape[1]
    return sparse.csr_array((values.ravel(), columns, row_starts), (len(centres), channel_count))


def _build_shift_polynomials(channels: np.ndarray, channel_count: int) -> np.ndarray:
    """Return the (SHIFT_TERM_COUNT, channels) Legendre polynomials at these ``channels``."""
    coordinate = 2 * channels / channel_count - 1
    return np.polynomial.legendre.legvander(coordinate, SHIFT_TERM_COUNT - 1).T


def _compress_and_filter(spectrum: np.ndarray, width: float) -> np.ndarray:
    """Return the high-pass filtered square root, in which a few strong lines cannot dominate."""
    root = np.sqrt(spectrum.clip(0))
    return root - smooth_triangular(root, HIGH_PASS_WIDTH * width)


def _compute_search_radius(wavelength: np.ndarray, width: float) -> int:
    """Return the maximum shift in channels."""
    air_shift = AIR_REFRACTIVITY * np.max(wavelength / np.gradient(wavelength))
    return int(MAX_CALIBRATION_ERROR * width + air_shift) + 1


def _select_catalogue_lines(wavelength: np.ndarray, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the catalogue rows within ``margin`` channels of the grid, and their channels."""
    dispersion = np.gradient(wavelength)
    min_wavelength = wavelength[0] - margin * dispersion[0]
    max_wavelength = wavelength[-1] + margin * dispersion[-1]
    catalogue = load_catalogue()
    start, stop = np.searchsorted(catalogue["wavelength"], [min_wavelength, max_wavelength])
    lines = catalogue[start:stop]

    padded_wavelength = np.r_[min_wavelength, wavelength, max_wavelength]
    padded_channels = np.r_[-margin, np.arange(wavelength.size), wavelength.size - 1 + margin]
    return lines, np.interp(lines["wavelength"], padded_wavelength, padded_channels)


def _estimate_noise_floor(noise: np.ndarray, width: float) -> np.ndarray:
    """Return the noise between the lines: a running minimum over 10 FWHM, smoothed over 30."""
    lower_envelope = ndimage.minimum_filter1d(fill_gaps(noise), int(10 * width))
    return smooth_triangular(lower_envelope, 30 * width)


def _find_best_path(scores: list[np.ndarray], transition_cost: np.ndarray) -> list[int]:
    """Return one index into each of ``scores``, maximising their sum minus the transition costs.

    This is the Viterbi algorithm.
    """
    path_scores = scores[0]
    predecessors = []
    for score in scores[1:]:
        candidates = path_scores - transition_cost
        predecessors.append(np.argmax(candidates, axis=1))
        path_scores = score + np.max(candidates, axis=1)
    path = [int(np.argmax(path_scores))]
    for predecessor in reversed(predecessors):
        path.insert(0, predecessor[path[0]])
    return path


def _search_shift(
    spectrum: _LineSpectrum,
    *,
    centres: np.ndarray,
    strengths: np.ndarray,
    width: float,
    search_radius: int,
) -> np.ndarray:
    """Return the Legendre coefficients of the shift, to a precision of about one channel.

    Each segment of the spectrum is cross-correlated with the catalogue. The polynomial is fitted
    to the best sequence of lags, weighted by their scores.
    """
    channel_count = spectrum.height.size
    observed = spectrum.compress_lines(spectrum.height, width)
    profiles = build_profiles(centres + search_radius, width, channel_count + 2 * search_radius)
    padded_model = _compress_and_filter(strengths @ profiles, width)

    segment_count = int(np.clip(channel_count / (MIN_SEGMENT_WIDTH * width), 1, MAX_SEGMENT_COUNT))
    segments = np.array_split(np.arange(channel_count), segment_count)
    scores = []
    for segment in segments:
        segment_model = padded_model[segment[0] : segment[-1] + 2 * search_radius + 1]
        cross_correlation = np.correlate(segment_model, observed[segment])[::-1]
        # The response is unknown, so the catalogue's strong segments are down-weighted.
        scores.append(cross_correlation / (np.linalg.norm(segment_model) or 1) ** 0.5)

    lags = np.arange(-search_radius, search_radius + 1)
    squared_change = np.square(lags[:, None] - lags) / width**2
    path = _find_best_path(scores, squared_change * LAG_CHANGE_PENALTY * np.max(scores))

    weights = np.array([score[index] for score, index in zip(scores, path, strict=True)]).clip(0)
    segment_centres = np.array([segment.mean() for segment in segments])
    design = _build_shift_polynomials(segment_centres, channel_count)
    weighted_design = design * weights / (weights.max() or 1)
    normal = weighted_design @ design.T + np.diag(SHIFT_RIDGE)
    return np.linalg.solve(normal, weighted_design @ lags[path])


def fit_response(observed: np.ndarray, model: np.ndarray, filter_width: float) -> np.ndarray:
    """Return the smooth, non-negative factor that scales ``model`` to ``observed``.

    It is the local least-squares solution ``<observed * model> / <model**2>``, where ``<>`` is a
    triangular filter of ``filter_width`` channels, shrunk towards the global solution.
    """
    cross_product = smooth_triangular(observed * model, filter_width)
    model_power = smooth_triangular(model**2, filter_width)
    numerator = (cross_product + RESPONSE_RIDGE * cross_product.mean()).clip(0)
    return numerator / (model_power + RESPONSE_RIDGE * model_power.mean() + 1e-30)


def _fit_bounded_response(height: np.ndarray, model: np.ndarray, width: float) -> np.ndarray:
    """Return the response, fitted to square roots and limited to `MAX_RESPONSE_RATIO`."""
    filter_width = max(RESPONSE_WIDTH * width, height.size / MAX_RESPONSE_ELEMENTS)
    response = fit_response(np.sqrt(height), np.sqrt(model), filter_width) ** 2
    median_response = np.quantile(response, 0.5, weights=model + 1e-30, method="inverted_cdf")
    return response.clip(max=MAX_RESPONSE_RATIO * median_response)


def _solve_profile_step(
    spectrum: _LineSpectrum, model: np.ndarray, *, width: float, polynomials: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return a damped Gauss-Newton step in the shift coefficients, and in ``ln(width)``.

    With primes for derivatives by channel, the Jacobian has the rows ``-model' * polynomials``
    for the shift, ``model'' * sigma**2`` for the width, and ``model`` for a free amplitude.
    """
    slope = np.gradient(model)
    width_derivative = np.gradient(slope) * (width / FWHM_PER_SIGMA) ** 2
    jacobian = np.vstack([-slope * polynomials, width_derivative, model])
    # Poisson-like weights keep the strongest lines from dominating.
    weights = spectrum.valid_channels / (model + spectrum.height + 3 * spectrum.noise_floor + 1e-30)
    weighted_jacobian = jacobian * weights
    normal = weighted_jacobian @ jacobian.T
    damping = np.eye(len(normal)) * (STEP_DAMPING * np.trace(normal) + 1e-30)
    step = np.linalg.solve(normal + damping, weighted_jacobian @ (spectrum.height - model))
    shift_step = step[:SHIFT_TERM_COUNT].clip(-width / 2, width / 2)
    log_width_step = step[SHIFT_TERM_COUNT].clip(-MAX_LOG_WIDTH_STEP, MAX_LOG_WIDTH_STEP)
    return shift_step, log_width_step


def _fit_profiles(
    spectrum: _LineSpectrum,
    *,
    centres: np.ndarray,
    strengths: np.ndarray,
    width: float,
    shift_coefficients: np.ndarray,
) -> _ProfileFit:
    """Refine ``shift_coefficients`` and ``width``, in alternation with fits of the response."""
    channel_count = spectrum.height.size
    line_polynomials = _build_shift_polynomials(centres, channel_count)
    channel_polynomials = _build_shift_polynomials(np.arange(channel_count), channel_count)
    for _ in range(ITERATION_COUNT):
        shifted_centres = centres + shift_coefficients @ line_polynomials
        profiles = build_profiles(shifted_centres, width, channel_count)
        model = strengths @ profiles * spectrum.valid_channels
        response = _fit_bounded_response(spectrum.height, model, width)
        model *= response
        shift_step, log_width_step = _solve_profile_step(
            spectrum, model, width=width, polynomials=channel_polynomials
        )
        shift_coefficients = shift_coefficients + shift_step
        width = max(width * np.exp(log_width_step), MIN_LINE_WIDTH)
    return _ProfileFit(
        shift_coefficients=shift_coefficients,
        centres=centres + shift_coefficients @ line_polynomials,
        width=width,
        profiles=profiles,
        response=response,
        model=model,
    )


def _compute_min_correlation(valid_channel_count: int, width: float) -> float:
    """Return the correlation that a match requires.

    Fisher's ``z = artanh(r)`` has a standard error of ``1 / sqrt(n)``, with one independent sample
    for every two FWHM.
    """
    standard_error = np.sqrt(2 * width / valid_channel_count)
    return max(MIN_CORRELATION, np.tanh(MIN_FISHER_Z * standard_error))


def _fit_band_factors(spectrum: _LineSpectrum, lines: np.ndarray, fit: _ProfileFit) -> np.ndarray:
    """Return the factor on each line's strength, which the lines of one band or species share.

    The factors have independent Gaussian priors, with a mean and a standard deviation of 1.
    """
    bands, band_index = np.unique(lines["band"], return_inverse=True)
    band_strengths = (band_index == np.arange(bands.size)[:, None]) * lines["strength"].astype(
        float
    )
    band_spectra = band_strengths @ fit.profiles * fit.response
    error = STRENGTH_ERROR * fit.model + STRENGTH_ERROR * spectrum.height + spectrum.noise_floor
    weighted_spectra = band_spectra * (spectrum.valid_channels / (error + 1e-30) ** 2)
    precision = weighted_spectra @ band_spectra.T + np.eye(bands.size)
    changes = np.linalg.solve(precision, weighted_spectra @ (spectrum.height - fit.model))

    max_factors = np.where(lines["level"] > 0, MAX_OH_BAND_FACTOR, MAX_SPECIES_FACTOR)
    max_factors = np.where(np.isin(lines["band"], LIGHT_POLLUTION_BANDS), np.inf, max_factors)
    return (1 + changes[band_index]).clip(MIN_BAND_FACTOR, max_factors)


def _build_registration(
    fit: _ProfileFit,
    *,
    lines: np.ndarray,
    strengths: np.ndarray,
    valid_channels: np.ndarray,
    correlation: float,
) -> Registration:
    """Return the model for the final ``strengths``, with its group fractions and aliasing error."""
    channel_count = valid_channels.size
    broad_profiles = build_profiles(fit.centres, WING_WIDTH_RATIO * fit.width, channel_count)
    total_flux = strengths @ broad_profiles + 1e-6 * strengths.max()
    group_fractions = {
        name: ((changes * strengths) @ broad_profiles / total_flux).astype(np.float32)
        for name, changes in build_line_groups(lines).items()
    }

    emitted = strengths @ fit.profiles
    analytic_derivatives = np.array(
        [
            strengths @ build_profiles(fit.centres, fit.width, channel_count, order=order)
            for order in DERIVATIVE_ORDERS
        ]
    )
    local_flux = smooth_triangular(emitted, 2 * fit.width) + 1e-6 * total_flux.max()
    aliasing_error = (analytic_derivatives - compute_derivatives(emitted, fit.width)) / local_flux

    response = fit.response * valid_channels
    return Registration(
        model=(emitted * response).astype(np.float32),
        group_fractions=group_fractions,
        aliasing_error=aliasing_error * valid_channels,
        width=float(fit.width),
        shift=float(fit.shift_coefficients[0]),
        correlation=correlation,
        lines=lines,
        centres=fit.centres,
        profiles=(fit.profiles * strengths[:, None] * response).tocsr(),
    )


def register_catalogue(
    wavelength: np.ndarray, height: np.ndarray, noise: np.ndarray
) -> Registration | None:
    """Fit the catalogue to the emission lines of a spectrum.

    Parameters
    ----------
    wavelength : ndarray, (channels,)
        In Angstrom, in air or in vacuum.
    height : ndarray, (channels,)
        The spectrum minus its baseline.
    noise : ndarray, (channels,)
        The standard error of ``height``; NaN in channels without data.

    Returns
    -------
    Registration or None
        None if the catalogue does not match.
    """
    # 1. Measure the line width, and select the catalogue's lines.
    # By significance, since the thermal background has far higher lines than OH, but broad ones.
    filled_noise = fill_gaps(noise)
    min_height = (
        MIN_PEAK_FRACTION * np.quantile(height / filled_noise, PEAK_QUANTILE) * filled_noise
    )
    width = measure_line_width(height, min_height, filled_noise)
    search_radius = _compute_search_radius(wavelength, width)
    lines, centres = _select_catalogue_lines(wavelength, search_radius)
    strengths = lines["strength"].astype(float)
    valid_channels = np.isfinite(noise)
    height = (height * valid_channels).clip(0).astype(float)
    if not lines.size or not height.any():
        return None
    spectrum = _LineSpectrum(height, _estimate_noise_floor(noise, width), valid_channels)

    # 2. Find the shift by cross-correlation, and refine it with the width and the response.
    initial_shift = _search_shift(
        spectrum, centres=centres, strengths=strengths, width=width, search_radius=search_radius
    )
    fit = _fit_profiles(
        spectrum,
        centres=centres,
        strengths=strengths,
        width=width,
        shift_coefficients=initial_shift,
    )

    # 3. Reject a fit that does not correlate with the spectrum.
    observed = spectrum.compress_lines(height, width)
    fitted = spectrum.compress_lines(fit.model, fit.width)
    norm = np.linalg.norm(observed) * np.linalg.norm(fitted)
    correlation = float(observed @ fitted / (norm or 1))
    if correlation < _compute_min_correlation(int(valid_channels.sum()), fit.width):
        return None

    # 4. Fit the strength of each band, since bands and species vary independently.
    return _build_registration(
        fit,
        lines=lines,
        strengths=strengths * _fit_band_factors(spectrum, lines, fit),
        valid_channels=valid_channels,
        correlation=correlation,
    )
