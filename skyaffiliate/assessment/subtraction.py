"""A sky subtraction as the assessment sees it, and the sample of it that is measured."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from ..core.blocks import Block
from ..core.spectra import Spectra
from ..numerics import robust
from ..numerics.arrays import fill_nan, gather_rows, subsample
from ..numerics.grids import resample_spectra
from ..sky import Overview

RANDOM_SAMPLE_SIZE = 256  # spectra; they measure a fraction to 3 %
BRIGHT_SAMPLE_SIZE = 48  # spectra with the brightest continuum, and as many with a line
MIN_SAMPLE_SIZE = 8  # spectra; of fewer, neither the typical sky nor a fraction is known
RUN_LENGTH = 2  # adjacent spectra that are sampled together
MAX_SEARCHED_SAMPLES = 20_000_000  # of a larger exposure, only some channels are searched
MIN_VALID_FRACTION = 0.3  # of the most complete spectrum's channels
CATALOGUE_MARGIN = 3  # of a measured sky line over the catalogue's, whose strengths are approximate


def _dilate_lines(height: np.ndarray, overview: Overview) -> np.ndarray:
    return ndimage.maximum_filter1d(height, 2 * round(overview.line_width) + 1)


def select_airglow(overview: Overview) -> np.ndarray:
    """Return the sky lines, as far as they are catalogued; without a match, all shared lines."""
    if overview.registration is None:
        return overview.lines
    model = _dilate_lines(overview.registration.model, overview)
    return np.minimum(overview.lines, CATALOGUE_MARGIN * model)


@dataclass(frozen=True, eq=False)
class Subtraction:
    """The input of a sky subtraction, and what was removed from it.

    Attributes
    ----------
    native, spectra : Spectra
        The input on its own grids, and on one grid.
    overview : Overview
        The input's noise, and the catalogue's fit to its sky lines.
    read_native_sky : callable
        Returns the input less the output of the spectra with the given indices, on their own grids.
    is_lines_only : bool
        The sky's continuum was meant to stay.
    """

    native: Spectra
    spectra: Spectra
    overview: Overview
    read_native_sky: Callable[[np.ndarray], np.ndarray]
    is_lines_only: bool = False

    def read_sky(self, index: np.ndarray) -> np.ndarray:
        """Return what was removed from the spectra ``index``, on the grid of ``spectra``."""
        sky = self.read_native_sky(index)
        if self.native.wavelength.ndim == 1:
            return sky
        return resample_spectra(sky, self.native.wavelength[index], self.spectra.wavelength)

    @cached_property
    def airglow(self) -> np.ndarray:
        """See `select_airglow`."""
        return select_airglow(self.overview)

    def dilate_lines(self, height: np.ndarray) -> np.ndarray:
        """Return the maximum of ``height`` within a line width of each channel."""
        return _dilate_lines(height, self.overview)

    def describe_channel(self, channel: int) -> str:
        """Return a channel's wavelength in words."""
        return f"{self.spectra.wavelength[channel]:.0f} Angstrom"

    @property
    def spectrum_noun(self) -> str:
        """What one spectrum is called. A frame has fibres if its file describes them."""
        native = self.native
        if native.is_cube:
            return "spaxel"
        return "row" if native.is_sky is None and native.positions is None else "fibre"

    def describe_spectrum(self, index: int) -> str:
        """Return the position of a spectrum in words."""
        *y, x = np.unravel_index(index, self.native.shape)
        return f"spaxel y={y[0]} x={x}" if y else f"{self.spectrum_noun} {x}"


@dataclass(frozen=True, eq=False)
class Decomposition:
    """Some (spectra, channels) flux as a ``continuum`` and the ``features`` on it."""

    continuum: np.ndarray
    features: np.ndarray

    @classmethod
    def from_flux(cls, flux: np.ndarray, overview: Overview) -> Decomposition:
        """Split ``flux``. The features are NaN where it is, and in invalid channels."""
        continuum = overview.continuum()(flux)
        features = flux - continuum
        features[:, ~overview.valid_channels] = np.nan
        return cls(continuum, features)

    def compute_level(self, overview: Overview) -> np.ndarray:
        """Return each spectrum's mean continuum between the sky lines."""
        return self.continuum @ (overview.continuum_weights / overview.continuum_weights.sum())


@dataclass(frozen=True, eq=False)
class Sample:
    """Some spectra of a subtraction.

    Attributes
    ----------
    index : ndarray of int
    clean, sky : Decomposition
        The output, and what was removed.
    random_rows : ndarray of int
        The rows that represent the field. The others were chosen for their sources.
    faint_rows : ndarray of int
        The half of ``random_rows`` whose output is closest to zero.
    """

    index: np.ndarray
    clean: Decomposition
    sky: Decomposition
    random_rows: np.ndarray
    faint_rows: np.ndarray


def _measure_brightness(spectra: Spectra, overview: Overview) -> np.ndarray:
    """Return the (spectra, 2) continuum and highest line of the input; zero without data."""
    step = 2 * int(np.ceil(spectra.n_spectra * spectra.n_channels / MAX_SEARCHED_SAMPLES))
    starts = np.arange(0, spectra.n_channels - 1, step)
    channels = np.column_stack([starts, starts + 1]).ravel()
    median = overview.median_spectrum[channels]
    weights = (overview.valid_channels / overview.scatter)[channels].astype(np.float32)

    def measure_block(block: Block) -> np.ndarray:
        deviation = block.read(channels)
        deviation -= median
        deviation *= weights
        # A line fills both channels of a pair, and most cosmic rays do not.
        deviation = fill_nan(np.minimum(deviation[:, ::2], deviation[:, 1::2]))
        level = deviation.mean(axis=1)
        return np.column_stack([level, deviation.max(axis=1) - level])

    return np.vstack(list(spectra.map(measure_block)))


def read_sample(subtraction: Subtraction) -> Sample:
    """Return a random sample of the spectra, and the input's brightest sources."""
    spectra, overview = subtraction.spectra, subtraction.overview
    index = random_index = np.arange(spectra.n_spectra)
    if spectra.n_spectra > RANDOM_SAMPLE_SIZE + 2 * BRIGHT_SAMPLE_SIZE:
        brightness = _measure_brightness(spectra, overview)
        candidates = np.flatnonzero(brightness.any(axis=1))
        random_index = subsample(candidates, RANDOM_SAMPLE_SIZE, RUN_LENGTH)
        index = np.union1d(random_index, np.argsort(brightness, axis=0)[-BRIGHT_SAMPLE_SIZE:])
    sky = np.asfortranarray(subtraction.read_sky(index), np.float32)
    clean = spectra.flux(index) - sky
    valid_counts = robust.count_valid(clean.T)
    rows = np.flatnonzero(valid_counts >= MIN_VALID_FRACTION * valid_counts.max())
    clean, sky = gather_rows(clean, rows), gather_rows(sky, rows)
    np.copyto(sky, np.nan, where=np.isnan(clean))

    decomposition = Decomposition.from_flux(clean, overview)
    is_random = np.isin(index[rows], random_index)
    random_rows = np.flatnonzero(is_random | ~is_random.any())
    order = np.argsort(np.abs(decomposition.compute_level(overview)[random_rows]))
    return Sample(
        index=index[rows],
        clean=decomposition,
        sky=Decomposition.from_flux(sky, overview),
        random_rows=random_rows,
        faint_rows=random_rows[order[: max(order.size // 2, MIN_SAMPLE_SIZE // 2)]],
    )
