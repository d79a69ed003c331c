"""Emission lines that all blank spectra have, but that vary over the field more than airglow does.

Such a line is a source in every spectrum, so the mean sky is interpolated beneath it. If the
catalogue has airglow there, the two cannot be separated. A line that is uniform is sky.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, sparse

from ..numerics import lines, robust
from ..numerics.arrays import fill_nan, smooth_triangular
from .airglow import SkyLineTemplate

MIN_SPECTRUM_COUNT = 10  # fewer do not show a variation
DETECTION_SIGMA = 6  # of a line in the median spectrum
MIN_VALID_FRACTION = 0.75  # of the spectra; with more missing, the scatter comes out low
MAX_AIRGLOW_SHARE = 1 / 3  # of a line; the catalogue's strengths are too uncertain to remove more
CATALOGUE_WIDTH = 5  # FWHM, within which a missing line discredits the catalogue's others
# Without a match of the catalogue, these lines are taken to be airglow, within the distance.
ATOMIC_LINES = np.array([5577.3, 5890.0, 5895.9, 6300.3, 6363.8])
ATOMIC_LINE_DISTANCE = 5  # Angstrom; covers air and vacuum, and a barycentric correction

THROUGHPUT_LINE_COUNT, MIN_THROUGHPUT_LINE_COUNT = 15, 3  # the strongest lines of airglow
RUN_LENGTHS = 4, 16  # adjacent spectra that are averaged; gas varies smoothly, unlike noise
MIN_RUN_COUNT = 8
NOISE_MARGIN = 6  # over the square root of the number of runs: five times the error of a scatter
MIN_VARIATION_SIGMA = 0.5  # of one spectrum's noise; the patterns of a detector reach that
# A sky line varies by less than these fractions of itself, its neighbours and its continuum.
LINE_VARIATION, NEIGHBOUR_VARIATION, CONTINUUM_VARIATION = 0.1, 0.02, 0.003
NEIGHBOUR_LINE_WIDTHS = 1.5
WIDE_FILTER_RATIO = 2  # of its width over that of the lines
FLANK_LINE_WIDTHS = np.r_[-12:-1, 2:13]  # from a line, at which the local noise is measured
FLANK_QUANTILE = 0.25  # of the scatter there, since many of those channels can be on sky lines
FLANK_MARGIN = 1.3  # by which the noise may change over that distance
TYPICAL_VARIATION_RATIO = 3  # over the strong lines' variation, if there are enough of them
MIN_TYPICAL_LINE_COUNT = 5
MAX_HALF_WIDTH = 5  # of a source's line, in FWHM of the sky lines
WING_HALF_WIDTHS = 4  # of a source's own line; a Gaussian has fallen to 2e-5 there
NEXT_LINE_SIGMA = 4  # by which the median spectrum rises again at the next line


@dataclass(frozen=True, eq=False)
class SourceLines:
    """The lines that vary over the field. Each array is (channels,).

    Attributes
    ----------
    mask : ndarray of bool
        The channels of those that are no airglow.
    airglow : ndarray
        The catalogue's lines in those channels.
    blended_variation : ndarray
        At the peak of each of the others, its rms variation over its height; zero elsewhere.
    """

    mask: np.ndarray
    airglow: np.ndarray
    blended_variation: np.ndarray

    @classmethod
    def build_empty(cls, channel_count: int) -> SourceLines:
        """Return the result for an exposure without such lines."""
        zeros = np.zeros(channel_count, np.float32)
        return cls(mask=zeros.astype(bool), airglow=zeros, blended_variation=zeros.copy())


def _measure_height(spectrum: np.ndarray, line_width: float) -> np.ndarray:
    """Return the matched-filtered ``spectrum`` above the lowest level around each channel."""
    filtered = lines.apply_matched_filter(spectrum - np.median(spectrum), line_width)
    return ndimage.white_tophat(filtered, 2 * round(MAX_HALF_WIDTH * line_width) + 1)


def _fit_airglow(template: SkyLineTemplate, height: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the catalogue's model, lowered so that its lines fit under the filtered ``height``.

    A catalogued line under a source's line is limited by its own far side, and is discounted as
    far as the catalogued lines around it are missing.
    """
    if template.registration is None:
        return np.zeros_like(height)
    model = template.registration.model
    filtered = lines.apply_matched_filter(model, template.width)
    fitting_part = np.minimum(filtered, height + error)
    ratio = (height + error) / np.maximum(filtered, height + error)
    line_ratio = ndimage.minimum_filter1d(ratio, 2 * round(template.width) + 1)
    local_sums = smooth_triangular(
        np.array([fitting_part, filtered]), CATALOGUE_WIDTH * template.width
    )
    reliability = (local_sums[0] + error) / (local_sums[1] + error)
    return model * line_ratio * reliability**2


def _filter_channels(spectra: np.ndarray, channels: np.ndarray, line_width: float) -> np.ndarray:
    """Return `lines.apply_matched_filter` of ``spectra`` in ``channels`` alone, which is faster."""
    offsets = np.arange(-round(2 * line_width), round(2 * line_width) + 1)
    kernel = lines.apply_matched_filter((offsets == 0).astype(np.float32), line_width)
    columns = channels[:, None] + offsets
    rows, taps = np.nonzero((columns >= 0) & (columns < spectra.shape[1]))
    shape = channels.size, spectra.shape[1]
    return (sparse.csr_array((kernel[taps], (rows, columns[rows, taps])), shape) @ spectra.T).T


def _measure_run_scatter(values: np.ndarray, run_length: int) -> np.ndarray:
    """Return the scatter of the means of ``run_length`` adjacent rows, as half of them show it."""
    run_count = len(values) // run_length
    means = np.mean([values[i::run_length][:run_count] for i in range(run_length)], axis=0)
    return robust.SIGMA_PER_MAD * robust.compute_median(
        np.abs(means - robust.compute_median(means))
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _VariationMeter:
    """Measures how much the matched-filtered flux varies beyond noise and throughput.

    Attributes
    ----------
    deviations : ndarray, (spectra, channels)
    is_complete : ndarray of bool, (channels,)
        The channels in and around which most spectra have data.
    height, noise : ndarray, (channels,)
    line_width : float
    throughputs : list of ndarray, (spectra,)
        Estimates of the throughput less 1. In each channel, the one that explains most counts.
    """

    deviations: np.ndarray
    is_complete: np.ndarray
    height: np.ndarray
    noise: np.ndarray
    line_width: float
    throughputs: list[np.ndarray]

    def measure_scatter(self, channels: np.ndarray, run_lengths: list[int]) -> list[np.ndarray]:
        """Return the scatter in ``channels`` for each length of the runs that are averaged."""
        filtered = _filter_channels(self.deviations, channels, self.line_width)
        residuals = [filtered - np.outer(x, self.height[channels]) for x in self.throughputs]
        return [
            np.min([_measure_run_scatter(x, run_length) for x in residuals], axis=0)
            for run_length in run_lengths
        ]

    @property
    def run_lengths(self) -> list[int]:
        """The lengths of which the spectra have enough runs."""
        count = len(self.deviations)
        return [1, *(length for length in RUN_LENGTHS if count >= MIN_RUN_COUNT * length)]

    def measure_variation(self, peaks: np.ndarray) -> np.ndarray:
        """Return the (run lengths, peaks) scatter that the noise model does not explain."""
        scatters = np.array(self.measure_scatter(peaks, self.run_lengths))
        noise_variance = self.noise[peaks] ** 2 / np.array(self.run_lengths)[:, None]
        return np.sqrt((scatters**2 - noise_variance).clip(0))

    def measure_excess(self, peak: int) -> float:
        """Return the variation at ``peak`` that is significant against the channels around it."""
        flanks = np.rint(peak + FLANK_LINE_WIDTHS * self.line_width).astype(int)
        flanks = flanks[(flanks >= 0) & (flanks < self.noise.size)]
        channels = np.r_[peak, flanks[self.is_complete[flanks]]]
        if channels.size == 1:
            return 0.0
        scatters = self.measure_scatter(channels, self.run_lengths)
        variance = 0.0
        for run_length, scatter in zip(self.run_lengths, scatters, strict=True):
            noise_ratio = np.quantile((scatter / self.noise[channels])[1:], FLANK_QUANTILE)
            margin = FLANK_MARGIN + NOISE_MARGIN / np.sqrt(len(self.deviations) // run_length)
            limit = margin * noise_ratio * self.noise[peak]
            variance = max(variance, scatter[0] ** 2 - limit**2)
        return variance**0.5


def _select_line_channels(
    peak: int, median_spectrum: np.ndarray, error: np.ndarray, line_width: float
) -> slice:
    """Return the channels between the minima on either side of the line at ``peak``."""
    distance = np.arange(round(MAX_HALF_WIDTH * line_width) + 1)
    ends = []
    for side in peak - distance, peak + distance:
        side = side.clip(0, error.size - 1)
        flux = median_spectrum[side]
        is_wing = flux < np.minimum.accumulate(flux) + NEXT_LINE_SIGMA * error[side]
        is_wing |= distance <= line_width / 2
        flux = flux[: np.argmin(np.r_[is_wing, False])]
        half_width = max(int(np.argmax(flux < (flux[0] + flux.min()) / 2)), line_width / 2)
        ends.append(side[np.argmin(flux[: round(WING_HALF_WIDTHS * half_width) + 1])])
    return slice(ends[0], ends[1] + 1)


def _compute_max_variation(
    variation: np.ndarray, peaks: np.ndarray, *, meter: _VariationMeter, continuum: np.ndarray
) -> np.ndarray:
    """Return the most by which sky lines at ``peaks`` would vary; they do by ``variation``."""
    height, width = meter.height, meter.line_width
    neighbours = ndimage.maximum_filter1d(height, 2 * round(NEIGHBOUR_LINE_WIDTHS * width) + 1)
    other_flux = NEIGHBOUR_VARIATION * neighbours
    other_flux += CONTINUUM_VARIATION * np.abs(lines.apply_matched_filter(continuum, width))
    other_flux += MIN_VARIATION_SIGMA * meter.noise
    limit = np.hypot(LINE_VARIATION * height, other_flux)[peaks]
    strongest = np.argsort(-(height / meter.noise)[peaks])[:THROUGHPUT_LINE_COUNT]
    if strongest.size < MIN_TYPICAL_LINE_COUNT:
        return limit
    typical_fraction = np.quantile((variation / height[peaks])[strongest], 0.25)
    return np.maximum(limit, TYPICAL_VARIATION_RATIO * typical_fraction * height[peaks])


def find_source_lines(
    deviations: np.ndarray,
    continuum_changes: np.ndarray,
    *,
    median_spectrum: np.ndarray,
    template: SkyLineTemplate,
    continuum: np.ndarray,
    noise: np.ndarray,
    wavelength: np.ndarray,
) -> SourceLines:
    """Find the lines that vary over the field, in an exposure that has its sky.

    Parameters
    ----------
    deviations : ndarray, (spectra, channels)
        The blank spectra less their median and each one's continuum.
    continuum_changes : ndarray, (spectra,)
        Each one's continuum over the median's, less 1.
    median_spectrum : ndarray, (channels,)
    template : SkyLineTemplate
    continuum, noise, wavelength : ndarray, (channels,)
        Those of the median spectrum; ``noise`` is that of one spectrum.
    """
    width = template.width
    result = SourceLines.build_empty(noise.size)
    height = _measure_height(median_spectrum, width)
    error = noise / np.sqrt(len(deviations))
    is_complete = robust.count_valid(deviations) > MIN_VALID_FRACTION * len(deviations)
    is_complete = ndimage.binary_erosion(is_complete, iterations=round(width))
    peaks = lines.find_peaks(height, np.where(is_complete, DETECTION_SIGMA * error, np.inf), width)
    if len(deviations) < MIN_SPECTRUM_COUNT or not peaks.size:
        return result

    airglow = _fit_airglow(template, height, error)
    is_airglow = lines.apply_matched_filter(airglow, width) > MAX_AIRGLOW_SHARE * height
    if template.registration is None:
        is_airglow = np.abs(wavelength[:, None] - ATOMIC_LINES).min(axis=1) < ATOMIC_LINE_DISTANCE

    deviations = fill_nan(deviations)
    throughputs = [np.zeros(len(deviations), np.float32), continuum_changes]
    strong = peaks[
        lines.select_strongest((height / noise)[peaks], is_airglow[peaks], THROUGHPUT_LINE_COUNT)
    ]
    if strong.size >= MIN_THROUGHPUT_LINE_COUNT:
        changes = _filter_channels(deviations, strong, width) / height[strong]
        throughputs.append(robust.compute_median(changes.T))
    meter = _VariationMeter(
        deviations=deviations,
        is_complete=is_complete,
        height=height,
        noise=noise,
        line_width=width,
        throughputs=throughputs,
    )
    variations = meter.measure_variation(peaks)
    limits = _compute_max_variation(variations[0], peaks, meter=meter, continuum=continuum)
    is_candidate = variations.max(axis=0) > limits
    peaks, limits = peaks[is_candidate], limits[is_candidate]
    # A shift or a broadening changes a line's peak, but hardly its flux in a wider filter.
    wide_meter = replace(meter, line_width=WIDE_FILTER_RATIO * width)
    is_candidate = wide_meter.measure_scatter(peaks, [1])[0] > limits
    for peak, limit in zip(peaks[is_candidate], limits[is_candidate], strict=True):
        if (excess := meter.measure_excess(peak)) <= limit:
            continue
        if is_airglow[peak]:
            result.blended_variation[peak] = excess / height[peak]
        else:
            channels = _select_line_channels(peak, median_spectrum, error, width)
            result.mask[channels] = True
            result.airglow[channels] = airglow[channels]
    return result
