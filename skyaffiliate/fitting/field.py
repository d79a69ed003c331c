"""An exposure together with what is known about its sky and its sources."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..core.blocks import Block
from ..core.estimate import Table
from ..core.spectra import Spectra
from ..numerics import lines, robust
from ..numerics.arrays import subsample
from ..sky import Overview, measure_sky_statistics
from ..sky.common_grid import resample_to_common_grid
from ..sky.curvature import correct_line_curvature
from ..sky.sample import SpectrumSample, sample_spectra
from ..sky.sample_statistics import MIN_NOISE_SAMPLE_SIZE
from ..sources import Detection, Inputs, Sources, detect_sources, select_sky_spectra
from ..sources.selection import find_sky_rows, is_unguided

MIN_BLANK_COUNT = 200  # in the sample; if the sources leave fewer, it is extended
MAX_SOURCE_COVERAGE = 0.1  # of the field; a more extended line is not clipped from the mean
RESIDUAL_SAMPLE_SIZE = 400  # spectra on which a method's residuals are measured
PRECISION_CHANNEL_STEP = 16  # between the channels on which a spectrum's variance is compared


@dataclass(frozen=True, eq=False)
class Field:
    """What a method is given.

    Attributes
    ----------
    native : Spectra
        The spectra on their own grids.
    spectra : Spectra
        The same on one grid: `native`, or a resampled copy that only serves the fit.
    sample : `~skyaffiliate.sky.sample.SpectrumSample`
        Some of ``spectra``, which the steps share so that they are read once.
    inputs : Inputs
        What the user has said: ``source_mask``, ``is_sky``, ``throughput`` and ``protect``.
    overview : Overview
        The noise and the sky lines.
    detection : Detection or None
        What was found; None for a frame without sky spectra.
    sources : Sources
        The ``mask`` of the sources, and the ``sky_index`` of the spectra to learn from.
    is_fitted_exposure : bool
        Whether the sky is learned from this exposure, rather than from another.
    notes, remarks : list of str
        A method appends what the user should be warned of, and what is only to be recorded.
    epochs : (ndarray, ndarray) or None
        For a stack of exposures, the MJD of each, and how its sky differs from their mean.
    """

    native: Spectra
    spectra: Spectra
    sample: SpectrumSample
    inputs: Inputs
    overview: Overview
    detection: Detection | None
    sources: Sources
    is_fitted_exposure: bool = True
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    epochs: tuple[np.ndarray, np.ndarray] | None = None

    def protected(self) -> np.ndarray:
        """Return which channels stay out of fits."""
        wavelength = self.spectra.wavelength[:, None]
        # A limit that lies on a channel includes it, however its unit was rounded.
        low, high = (self.inputs.protect * [1 - 1e-9, 1 + 1e-9]).T
        return np.any((wavelength >= low) & (wavelength <= high), axis=1)

    def sky_sample(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and flux of up to ``max_count`` sky spectra; NaN on source lines."""
        index = subsample(self.sources.sky_index, max_count, 4)
        flux = self.spectra.flux(index)
        if self.detection and not self.sources.declared:
            flux[self.detection.emission.voxels.get_indices(index)] = np.nan
        return index, flux

    def variance_ratio(self, sky: Table, sky_noise: float | np.ndarray) -> Table:
        """Return by what factor subtracting ``sky`` raises the variance, as measured on the data.

        ``sky_noise`` is the variance of the sky's own noise, relative to a blank spectrum's.
        """
        overview, spectra = self.overview, self.spectra
        index = subsample(self.sample.index, RESIDUAL_SAMPLE_SIZE, 4)
        residual = self.sample.read_flux(index) - sky(index)
        residual -= overview.continuum()(residual)
        variance = spectra.variance(index)
        residual /= overview.noise if variance is None else np.sqrt(variance)
        excess = lines.measure_excess_variance(residual, overview.line_envelope / overview.noise)
        if self.is_fitted_exposure and self.sources.filled:
            sky_noise = 0.0
        # The sky's noise matters less in a bright object, whose own is larger.
        precision = np.ones(spectra.n_spectra, np.float32)
        if variance is not None and not spectra.is_cube:
            channels = slice(None, None, PRECISION_CHANNEL_STEP)

            def measure_precision(block: Block) -> np.ndarray:
                assert block.variance is not None
                ratios = overview.noise[channels] ** 2 / block.variance[:, channels]
                return robust.compute_median(ratios.T)

            precision = np.concatenate(list(spectra.map(measure_precision)))
            precision = np.nan_to_num(precision, nan=1).clip(max=1)
        sky_term = precision[:, None], np.full(excess.size, sky_noise)
        return Table.of(precision.size, 1 + excess, sky_term)


def flag_source_channels(field: Field) -> np.ndarray:
    """Return the channels in which much of the field has a source's line."""
    has_source_line = field.overview.is_nebular
    if field.detection is not None:
        is_extended = field.detection.emission.coverage > MAX_SOURCE_COVERAGE
        has_source_line = has_source_line | is_extended
    return has_source_line[field.overview.windows.window_index]


def flag_unfitted_channels(field: Field) -> np.ndarray:
    """Return the channels from which the sky is not measured.

    In a filled field, the mean spectrum includes the sources' lines. Every spaxel without such a
    line would then seem to lack sky there.
    """
    return field.protected() | (flag_source_channels(field) & field.sources.filled)


class BlockReader:
    """Reads blocks for a fit: at unit throughput, and less a mean spectrum."""

    def __init__(self, field: Field, mean: np.ndarray | float = 0.0) -> None:
        self.mean = np.broadcast_to(mean, field.spectra.n_channels).astype(np.float32)
        self.throughput = field.inputs.throughput
        self.voxels = field.detection.emission.voxels if field.detection else None

    def __call__(self, block: Block) -> np.ndarray:
        """Return a new (spectra, channels) array."""
        result = np.empty(block.stored.flux.shape, np.float32, order="F")
        for channels in block.split_channels():
            flux = block.read(channels)
            if self.throughput is not None:
                flux /= self.throughput[block.index, None]
            np.subtract(flux, self.mean[channels], out=result[:, channels])
        return result

    def read_without_lines(self, block: Block) -> np.ndarray:
        """Return the same with NaN on the source lines."""
        flux = self(block)
        if self.voxels:
            flux[self.voxels.get_indices(block.index)] = np.nan
        return flux

    def flag_windows(self, index: np.ndarray, windows: np.ndarray) -> np.ndarray | None:
        """Return which of the ``windows`` of the spectra ``index`` have such a line."""
        if not self.voxels:
            return None
        cells = self.voxels.cell[index]
        has_line = self.voxels.coarse[cells.min() : cells.max() + 1].toarray()
        return has_line.T[windows].take(cells - cells.min(), axis=1).T


def _find_sky_rows(native: Spectra, inputs: Inputs) -> np.ndarray:
    """Return the blank spectra of a frame, from the statistics of all its spectra."""
    spectra = resample_to_common_grid(correct_line_curvature(native, None))
    candidates = np.arange(spectra.n_spectra)
    overview = measure_sky_statistics(
        sample_spectra(spectra, candidates),
        candidates,
        throughput=inputs.throughput,
        state=inputs.sky_state,
    )
    return find_sky_rows(detect_sources(spectra, overview, inputs), overview)


def _list_sky_candidates(spectra: Spectra, inputs: Inputs) -> np.ndarray:
    """Return the spectra that may be blank, according to the user."""
    min_count = MIN_NOISE_SAMPLE_SIZE if spectra.is_cube else 1
    if inputs.is_sky is not None and inputs.is_sky.sum() >= min_count:
        return np.flatnonzero(inputs.is_sky)
    if inputs.source_mask is not None and not inputs.source_mask.all():
        return np.flatnonzero(~inputs.source_mask)
    return np.arange(spectra.n_spectra)


def prepare_exposure(native: Spectra, inputs: Inputs) -> Field:
    """Sample an exposure, measure its sky, find its sources, and select its sky spectra."""
    if inputs.is_sky_found and inputs.is_sky is None:
        inputs = replace(inputs, is_sky=_find_sky_rows(native, inputs))
    native = correct_line_curvature(native, inputs.is_sky)
    spectra = resample_to_common_grid(native)
    candidates = _list_sky_candidates(spectra, inputs)
    sample = sample_spectra(spectra, candidates)
    overview = measure_sky_statistics(
        sample,
        candidates,
        throughput=inputs.throughput,
        state=inputs.sky_state,
        input_variance=inputs.variance,
    )
    detection = None
    if native.is_cube or not is_unguided(inputs):
        detection = detect_sources(spectra, overview, inputs)
    sources = select_sky_spectra(spectra, inputs, overview, detection)
    return Field(
        native=native,
        spectra=spectra,
        sample=sample.ensure_count(sources.sky_index, MIN_BLANK_COUNT),
        inputs=inputs,
        overview=overview,
        detection=detection,
        sources=sources,
    )


def extend_source_mask(field: Field, mask: np.ndarray, auto_mask: bool) -> Field:
    """Return ``field`` with more sources masked, and with or without those that were detected."""
    if field.inputs.source_mask is not None:
        mask = mask | field.inputs.source_mask
    inputs = replace(field.inputs, source_mask=mask, auto_mask=auto_mask)
    sources = select_sky_spectra(field.spectra, inputs, field.overview, field.detection)
    sample = field.sample.ensure_count(sources.sky_index, MIN_BLANK_COUNT)
    return replace(field, inputs=inputs, sources=sources, sample=sample)
