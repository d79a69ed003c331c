"""Messages about the atomic sky lines, which are fitted to the data that they are removed from."""

from dataclasses import dataclass

import numpy as np

from ..exceptions import CHECK
from ..numerics import lines, robust
from ..numerics.arrays import fill_nan
from ..sky.catalogue import ISOLATED_LINES
from ..sky.decomposition import SkyDecomposition
from .field import Field
from .mean_spectrum_fit import SCATTER_BLOCKS
from .window_selection import CONTINUUM_TOLERANCE

# The strong lines of ionised gas and of H2, in Angstrom, midway between air and vacuum.
NEBULAR_WAVELENGTHS = np.array([
    3726.6, 3729.3, 4341.1, 4862.0, 4959.6, 5007.5, 5876.4, 6549.0, 6563.7, 6584.4, 6717.4, 6731.7,
    7136.8, 9069.9, 9532.0, 10831.8, 10939.6, 12819.8, 16437.7, 20584.1, 21215.4, 21658.3,
])  # fmt: skip
WAVELENGTH_TOLERANCE = 2e-4  # relative, or 60 km/s; includes both air and vacuum
MIN_SPECTRA = 4  # for a regression on the sources' brightness to leave a scatter
MAX_SPECTRA = 1000  # bounds the cost
REFERENCE_LINE_COUNT = 30  # the strongest other lines, which measure the flat field's slope
CORRELATION_SIGMA = 4  # of the regression's slope; trades missed against false warnings
GALACTIC_LINE_SIGMA = 6  # of a nebular line at rest, which implies these at rest
NEBULAR_SKY_LINES = ISOLATED_LINES["OI_6300"], ISOLATED_LINES["HeI_10830"]
UNLISTED_SIGMA = 10  # of an uncatalogued line of the offset, for it to be listed
UNLISTED_FRACTION = 0.05  # of the sky's strongest line; every real sky has weaker ones
MAX_LISTED_COUNT = 10


@dataclass(frozen=True)
class IsolatedLineReport:
    """The ``warnings`` and ``log_messages`` about the isolated lines that were fitted."""

    warnings: tuple[str, ...] = ()
    log_messages: tuple[str, ...] = ()


def flag_galactic_lines(field: Field) -> np.ndarray:
    """Return the channels of the strong lines of gas in the Galaxy."""
    wavelength = field.spectra.wavelength
    half_width = field.overview.line_width * np.gradient(wavelength) / 2
    distance = np.abs(wavelength[:, None] - NEBULAR_WAVELENGTHS).min(axis=1)
    return distance < WAVELENGTH_TOLERANCE * wavelength + half_width


def _has_excess_slope(
    window_flux: np.ndarray,
    brightness: np.ndarray,
    *,
    line_flux: np.ndarray,
    noise: np.ndarray,
    window: int,
) -> bool:
    """Return whether the flux in ``window`` rises with ``brightness`` more than in other lines.

    Each window's slope is the projection of its column of the (spectra, windows) ``window_flux``
    on the normalised ``brightness``. An error of the flat field adds ``c * line_flux`` to all
    slopes, so ``c`` is measured on the other sky lines and removed. ``line_flux`` and ``noise``
    are the sky's in each window.
    """
    if brightness.size < MIN_SPECTRA:
        return False
    brightness = brightness - brightness.mean()
    if not brightness.any():
        return False
    norm = np.linalg.norm(brightness)
    slopes = brightness @ window_flux / norm
    # The sources' other features are proportional to their brightness too.
    feature_scatter = robust.compute_rms(slopes[line_flux < np.median(line_flux) + noise])

    others = np.flatnonzero(np.arange(line_flux.size) != window)
    references = others[np.argsort(-line_flux[others] / noise[others])[:REFERENCE_LINE_COUNT]]
    weights = np.square(line_flux[references])
    ratios = slopes[references] / (line_flux[references] + noise[references])
    common_ratio = np.quantile(ratios, 0.5, weights=weights + 1e-30, method="inverted_cdf")
    slopes -= common_ratio * line_flux

    residual_scatter = np.std(window_flux[:, window] - slopes[window] * brightness / norm)
    # The features also enter through the common ratio.
    leverage = 2 * line_flux[window] ** 2 / (weights.sum() + noise[window] ** 2)
    slope_error = np.hypot(residual_scatter, feature_scatter * np.sqrt(1 + leverage))
    return bool(slopes[window] > CORRELATION_SIGMA * slope_error)


def _is_correlated_with_source(field: Field, line: np.ndarray) -> bool:
    """Return whether the sky line with the spectrum ``line`` rises with the sources' continuum."""
    overview = field.overview
    windows = overview.windows
    index = field.sample.select_indices(field.sample.index, MAX_SPECTRA)
    flux = field.sample.read_flux(index, field.inputs.throughput)
    flux -= overview.median_spectrum
    smooth = overview.continuum(tolerance=CONTINUUM_TOLERANCE)(flux)
    return _has_excess_slope(
        window_flux=fill_nan(windows.reduce_sum(flux - smooth)),
        brightness=np.nan_to_num(smooth @ overview.continuum_weights),
        line_flux=windows.reduce_sum(overview.lines),
        noise=np.sqrt(windows.reduce_sum(overview.noise**2)),
        window=int(np.argmax(windows.reduce_sum(line))),
    )


def _has_galactic_emission(field: Field, residual: np.ndarray, noise: np.ndarray) -> bool:
    """Return whether the spectrum ``residual`` has a significant nebular line at rest."""
    overview = field.overview
    valid = overview.valid_channels
    high_pass = (residual - overview.continuum()(residual)) * valid
    scatter = lines.measure_local_scatter(high_pass, valid, SCATTER_BLOCKS * overview.block_width)
    is_emission = high_pass > GALACTIC_LINE_SIGMA * np.maximum(scatter, noise)
    return bool(is_emission[flag_galactic_lines(field)].any())


def describe_uncatalogued_lines(
    sky: SkyDecomposition, error: np.ndarray, wavelength: np.ndarray
) -> tuple[str, ...]:
    """Return a message that lists the strongest lines of ``sky`` that the catalogue lacks."""
    height = sky.uncatalogued_lines
    threshold = np.maximum(UNLISTED_SIGMA * error, UNLISTED_FRACTION * sky.lines.max())
    peaks = lines.find_peaks(height, np.maximum(threshold, sky.lines / 2), sky.width)
    if not peaks.size:
        return ()
    strongest = np.sort(wavelength[peaks[np.argsort(-height[peaks])[:MAX_LISTED_COUNT]]])
    return (
        f"The offset sky has lines that the catalogue lacks, at "
        f"{', '.join(f'{value:.1f}' for value in strongest)} Angstrom. They are taken to have "
        "changed as the lines around them have.",
    )


def check_isolated_lines(
    field: Field,
    *,
    sky: SkyDecomposition,
    fitted_names: tuple[str, ...],
    residual: np.ndarray,
    noise: np.ndarray,
) -> IsolatedLineReport:
    """Report which isolated lines were fitted, and warn if a source is likely to emit at one.

    ``residual`` is the mean spectrum minus the sky, and has the ``noise``.
    """
    is_sky = field.inputs.is_sky
    if not fitted_names or (is_sky is not None and is_sky.any()):
        return IsolatedLineReport()
    log_messages = (f"A source's line on {', '.join(fitted_names)} is taken for sky.",)
    has_galactic_emission = _has_galactic_emission(field, residual, noise)
    blended_names = [
        name
        for name in fitted_names
        if (has_galactic_emission and name in NEBULAR_SKY_LINES)
        or _is_correlated_with_source(field, sky.isolated_lines[name])
    ]
    if not blended_names:
        return IsolatedLineReport(log_messages=log_messages)
    warning = (
        f"{CHECK}The source seems to emit at the sky's {', '.join(blended_names)}. No other line "
        "predicts that, so the source's flux there may be lost. With protect= (--protect), "
        "the sky line is taken to have changed as the others have."
    )
    return IsolatedLineReport((warning,), log_messages)
