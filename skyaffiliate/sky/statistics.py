"""The statistics of an exposure: its noise, its sky lines, and the state of its sky."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from ..core import parallel
from ..numerics import lines, robust
from ..numerics.arrays import dilate_mask
from ..numerics.continuum import BlockContinuum
from . import airglow
from .airglow import SkyLineTemplate
from .nebular import flag_nebular_windows
from .noise_model import fill_nonpositive, fit_noise_model
from .registration import Registration
from .sample import SpectrumSample
from .sample_statistics import (
    MIN_NOISE_SAMPLE_SIZE,
    SampleStatistics,
    get_block_width,
    measure_sample_statistics,
)
from .source_lines import SourceLines, find_source_lines
from .state import SkyState, classify_sky_state, has_negative_objects
from .windows import Windows

BLANK_THRESHOLD_SIGMA = 0.3  # a subtracted spectrum with less light than this counts as blank
RESIDUAL_FRACTION = 0.1  # of a sky line, which a pipeline is taken to have left of it
LINE_ERROR_FRACTION = 1 / 3  # of a line's height, which counts as its error for the continuum
# A line is in the envelope if it is this high in one spectrum, and this significant in the median.
MIN_LINE_SIGMA, MIN_MEDIAN_LINE_SIGMA = 0.5, 6
CLIPPING_SIGMA = 5  # of the scatter; bounds the effect of cosmic rays and source lines
MIN_AIRGLOW_FRACTION = 0.3  # of a nebular window's envelope, for a channel to count as a sky line


@dataclass(frozen=True, eq=False, kw_only=True)
class Overview:
    """What a sample of the spectra shows. Arrays have a value for each channel, in flux units.

    Attributes
    ----------
    median_spectrum : ndarray
    noise : ndarray
        The read noise and photon noise of a faint spectrum.
    scatter : ndarray
        The robust rms between spectra: the noise, and the sky's own variation.
    valid_channels : ndarray of bool
        Channels that hold data.
    outlier_channels : ndarray of bool
        Channels at the ends with ten times the usual scatter: bad data, or else a sky line.
    lines : ndarray
        The sky lines, before any subtraction. If they have been subtracted, their scale is a guess.
    line_envelope : ndarray
        The height of the sky line in or beside a channel; zero if it is too faint to matter.
    line_width : float
        FWHM of the sky lines in channels.
    windows : `~skyaffiliate.sky.windows.Windows`
    is_nebular : ndarray of bool
        For each window, whether it holds a line that is too uneven to be airglow.
    source_lines : `~skyaffiliate.sky.source_lines.SourceLines`
        The lines that cover the field, if the sky is present.
    group_fractions : dict of ndarray
        How each group of airglow lines changes ``lines``; empty if the catalogue does not match.
    registration : `~skyaffiliate.sky.registration.Registration` or None
    aliasing_correction : ndarray, (4, channels)
        What the derivatives of the sampled ``lines`` lack, according to the catalogue.
    catalogue_model : ndarray
        ``lines`` in the catalogue's profiles; zero without a match, or if the sky is subtracted.
    state : SkyState
    has_sky_lines : bool
        The sky is present, and has lines.
    is_nodded : bool
        The data is the difference of two exposures, with the objects of the second negative.
    is_duplicated : bool
        Most spectra are copies of their neighbours, as in a binned cube.
    input_variance : ndarray or None
        The variance that the data gives for a faint spectrum.
    continuum_weights : ndarray
        Inverse-variance weights that nearly exclude the sky lines.
    """

    median_spectrum: np.ndarray
    noise: np.ndarray
    scatter: np.ndarray
    valid_channels: np.ndarray
    outlier_channels: np.ndarray
    lines: np.ndarray
    line_envelope: np.ndarray
    line_width: float
    windows: Windows
    is_nebular: np.ndarray
    source_lines: SourceLines
    group_fractions: dict[str, np.ndarray]
    registration: Registration | None
    aliasing_correction: np.ndarray
    catalogue_model: np.ndarray
    state: SkyState
    has_sky_lines: bool
    is_nodded: bool
    is_duplicated: bool
    input_variance: np.ndarray | None
    continuum_weights: np.ndarray = field(init=False)
    _default_continuum: BlockContinuum = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(
            self,
            "continuum_weights",
            _compute_continuum_weights(self.noise, self.line_envelope, self.valid_channels),
        )
        object.__setattr__(
            self, "_default_continuum", BlockContinuum(self.continuum_weights, self.block_width)
        )

    @property
    def on_line(self) -> np.ndarray:
        """The channels on sky lines."""
        return (self.line_envelope > 0) & self.valid_channels

    @property
    def block_width(self) -> int:
        """The channels in one block of the continuum."""
        return get_block_width(self.line_width, self.median_spectrum.size)

    def continuum(
        self, ignore: np.ndarray | None = None, width: int | None = None, tolerance: float = 0.0
    ) -> BlockContinuum:
        """Return the continuum filter that suits the data."""
        if width is None and (ignore is None or not ignore.any()):
            return self._default_continuum.with_tolerance(tolerance)
        weights = self.continuum_weights if ignore is None else self.continuum_weights * ~ignore
        return BlockContinuum(weights, width or self.block_width, tolerance)

    def get_noise(self, variance: np.ndarray | None) -> np.ndarray:
        """Return the noise of spectra: from their ``variance`` where that is known."""
        if variance is None:
            return self.noise
        return np.where(np.isnan(variance), self.noise, np.sqrt(variance))

    def average_continuum(self, spectrum: np.ndarray) -> float:
        """Return the mean of ``spectrum`` between the sky lines."""
        return float(np.average(spectrum, weights=self.continuum_weights))

    @property
    def white_noise(self) -> float:
        """The noise of a spectrum's `average_continuum`."""
        weights = self.continuum_weights
        return float(np.sqrt(np.square(weights * self.noise).sum()) / weights.sum())

    @property
    def blank_threshold(self) -> float:
        """The light below which a subtracted spectrum counts as blank."""
        return _compute_blank_threshold(
            self.median_spectrum, self.scatter, self.continuum(), self.valid_channels
        )

    def select_strongest_channels(self, max_count: int) -> np.ndarray:
        """Return the channels on the sky lines that stand highest above the noise."""
        return lines.select_strongest(self.line_envelope / self.noise, self.on_line, max_count)


def _compute_continuum_weights(
    noise: np.ndarray, line_height: np.ndarray, valid_channels: np.ndarray
) -> np.ndarray:
    """Return relative inverse variances, in which a fraction of each sky line counts as error."""
    variance = noise**2 + (LINE_ERROR_FRACTION * line_height) ** 2
    return (valid_channels * np.median(noise) ** 2 / variance).astype(np.float32)


def _compute_blank_threshold(
    median_spectrum: np.ndarray,
    scatter: np.ndarray,
    continuum: BlockContinuum,
    valid_channels: np.ndarray,
) -> float:
    """Return the light below which a subtracted spectrum counts as blank."""
    # Where the residuals of the sky lines blend, they make a smooth level of their own.
    residual = np.abs(median_spectrum - continuum(median_spectrum))[valid_channels].mean()
    return BLANK_THRESHOLD_SIGMA * float(max(np.median(scatter[valid_channels]), residual))


def _compute_line_envelope(faint: SampleStatistics, template: SkyLineTemplate) -> np.ndarray:
    """Return the height of the significant lines, dilated by half a line width."""
    min_sigma = max(MIN_LINE_SIGMA, MIN_MEDIAN_LINE_SIGMA / np.sqrt(len(faint.flux)))
    is_significant = (template.height > min_sigma * faint.noise) & (template.lines > 0)
    width = 2 * round(template.width / 2) + 1
    return ndimage.maximum_filter1d(template.height * is_significant, width)


def _build_continuum_filter(
    faint: SampleStatistics, noise: np.ndarray, line_height: np.ndarray, line_width: float
) -> BlockContinuum:
    weights = _compute_continuum_weights(noise, line_height, faint.valid_channels)
    return BlockContinuum(weights, get_block_width(line_width, noise.size))


@dataclass(frozen=True, eq=False)
class _SkyLines:
    """The ``template`` of the sky lines, the ``state`` of the sky, and whether it ``is_nodded``."""

    template: SkyLineTemplate
    state: SkyState
    is_nodded: bool


def _identify_sky_lines(
    sample: SpectrumSample,
    faint: SampleStatistics,
    with_objects: SampleStatistics,
    state: SkyState | None,
) -> _SkyLines:
    """Find the sky lines: in the flux if the sky is present, and in the variance otherwise."""
    spectra = sample.spectra
    in_flux = airglow.find_lines_in_median(faint, spectra.wavelength)
    in_variance = airglow.find_lines_in_variance(faint, with_objects, spectra.wavelength)
    all_lines = in_flux.lines + in_variance.lines
    weights = _compute_continuum_weights(faint.noise, all_lines, faint.valid_channels)
    # A cube that is a difference has negative spaxels among its faint ones too.
    is_nodded = (
        state != "present"
        and (not spectra.is_cube or has_negative_objects(faint.flux, faint, in_flux.lines, weights))
        and has_negative_objects(sample.flux, faint, in_flux.lines, weights)
    )
    if is_nodded and state is None:
        reason = "some objects are negative, as in the difference of two exposures"
        state = SkyState("subtracted", reason)
    if state == "subtracted" and in_flux.registration and not in_variance.catalogued_lines.any():
        # The variance does not show the sky lines, but their residuals do.
        model = in_flux.registration.model / RESIDUAL_FRACTION
        in_variance = replace(
            in_flux,
            height=in_flux.height / RESIDUAL_FRACTION,
            lines=in_flux.catalogued_lines / RESIDUAL_FRACTION,
            registration=replace(in_flux.registration, model=model),
        )
    state = state or classify_sky_state(faint, in_flux, in_variance, spectra.shape, weights)
    if state == "present":
        return _SkyLines(in_flux, state, is_nodded)

    continuum = _build_continuum_filter(faint, faint.noise, all_lines, in_variance.width)
    threshold = _compute_blank_threshold(
        faint.median_spectrum, faint.scatter, continuum, faint.valid_channels
    )
    if np.average(faint.median_spectrum, weights=weights) > threshold:
        # These spectra hold source light, whose features raise the variance too.
        height = np.minimum(in_variance.height, in_variance.catalogued_lines)
        in_variance = replace(in_variance, height=height, lines=in_variance.catalogued_lines)
    return _SkyLines(in_variance, state, is_nodded)


def measure_sky_statistics(
    sample: SpectrumSample,
    candidates: np.ndarray,
    *,
    throughput: np.ndarray | None = None,
    state: SkyState | None = None,
    input_variance: np.ndarray | None = None,
) -> Overview:
    """Measure the sky lines, the state of the sky and the noise on the faint spectra.

    Parameters
    ----------
    sample : SpectrumSample
    candidates : ndarray of int
        The spectra that may be blank.
    throughput : ndarray, optional
        One value for each spectrum of the exposure.
    state : SkyState, optional
        Overrides the state that the data shows.
    input_variance : ndarray, optional
        Replaces the variance of the data.
    """
    faint = with_objects = measure_sample_statistics(sample, candidates, throughput, input_variance)
    if len(faint.flux) < MIN_NOISE_SAMPLE_SIZE and candidates.size < sample.spectra.n_spectra:
        with_objects = measure_sample_statistics(
            sample, sample.index, throughput, faint.input_variance
        )
    sky_lines = _identify_sky_lines(sample, faint, with_objects, state)
    template, is_sky_present = sky_lines.template, sky_lines.state == "present"
    median, valid_channels = faint.median_spectrum, faint.valid_channels
    envelope = _compute_line_envelope(faint, template)
    is_on_line = (envelope > 0) & valid_channels

    # With the lines known, the continuum, the scatter and the noise can be measured properly.
    deviations = faint.flux - median
    continuum_filter = _build_continuum_filter(faint, faint.noise, envelope, template.width)
    continuum_deviations = continuum_filter(deviations)
    deviations -= continuum_deviations
    limit = CLIPPING_SIGMA * faint.scatter
    np.clip(deviations, -limit, limit, out=deviations)
    centred = deviations - np.nan_to_num(robust.compute_mean(deviations))
    scatter = parallel.map_columns(robust.compute_rms, centred, sample.spectra.n_threads)
    scatter = robust.limit_rms(scatter, deviations)
    continuum = ndimage.maximum_filter1d(median - template.lines, 5) * is_sky_present
    noise = fit_noise_model(
        faint.measured_variance,
        input_variance=faint.input_variance,
        line_flux=template.lines,
        continuum=continuum,
    )
    noise = np.maximum(noise, faint.epsilon)

    windows = Windows.from_line_minima(template.lines / noise, template.width)
    median_continuum = _build_continuum_filter(faint, noise, template.lines, template.width)(median)
    is_nebular = flag_nebular_windows(
        deviations,
        (median - median_continuum) * valid_channels,
        noise=noise,
        template=template,
        windows=windows,
        is_sky_present=is_sky_present,
    )
    source_lines = SourceLines.build_empty(median.size)
    if is_sky_present:
        source_lines = find_source_lines(
            deviations,
            continuum_deviations.mean(axis=1) / max(median_continuum.mean(), faint.epsilon),
            median_spectrum=median,
            template=template,
            continuum=median_continuum,
            noise=noise,
            wavelength=sample.spectra.wavelength,
        )
        is_nebular |= windows.reduce_sum(1.0 * source_lines.mask) > 0
    # In a nebular window, only the catalogue tells the airglow.
    registration = template.registration
    is_nebular_channel = is_nebular[windows.window_index]
    catalogued = 0 if registration is None else np.minimum(template.lines, registration.model)
    airglow_lines = np.where(is_nebular_channel, catalogued, template.lines).astype(np.float32)
    airglow_lines[source_lines.mask] = source_lines.airglow[source_lines.mask]
    has_airglow = dilate_mask(airglow_lines > MIN_AIRGLOW_FRACTION * envelope, 1)

    group_fractions = {}
    aliasing_correction = np.zeros((4, median.size))
    catalogue_model = np.zeros_like(median)
    if registration is not None:
        group_fractions = registration.compute_group_fractions(airglow_lines)
        aliasing_correction = registration.compute_aliasing_correction(
            airglow_lines, template.width
        )
        catalogue_model = registration.scale_model(airglow_lines) * is_sky_present
    return Overview(
        median_spectrum=median.astype(np.float32),
        noise=noise,
        scatter=np.maximum(fill_nonpositive(scatter, faint.epsilon), noise),
        valid_channels=valid_channels,
        outlier_channels=faint.outlier_channels,
        lines=airglow_lines,
        line_envelope=(envelope * (~is_nebular_channel | has_airglow)).astype(np.float32),
        line_width=template.width,
        windows=windows,
        is_nebular=is_nebular,
        source_lines=source_lines,
        group_fractions=group_fractions,
        registration=registration,
        aliasing_correction=aliasing_correction,
        catalogue_model=catalogue_model,
        state=sky_lines.state,
        has_sky_lines=is_sky_present and bool(is_on_line.any()),
        is_nodded=sky_lines.is_nodded,
        is_duplicated=faint.is_duplicated,
        input_variance=faint.input_variance,
    )
