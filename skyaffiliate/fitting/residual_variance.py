"""The variance of a fit's residuals: the noise model, checked, plus what the terms miss."""

from dataclasses import dataclass

import numpy as np

from ..sky import Overview
from .window_selection import WindowSelection

# Before any fit, the terms are taken to miss this part of the scatter beyond the noise, and this
# fraction of each line's flux.
INITIAL_MISSED_FRACTION, INITIAL_LINE_ERROR = 0.1, 1 / 300
INITIAL_FEATURE_DEPTH = 0.03  # rms of a source's features, over its continuum


@dataclass(frozen=True, eq=False)
class ResidualVariance:
    """The variance of a blank spectrum about the sky's terms, in the selected windows.

    Attributes
    ----------
    channel_noise, channel_missed : ndarray, (channels,)
        The variance of the noise, and of the changes of the lines' shapes that the terms miss.
    window_noise, window_missed : ndarray, (windows,)
        The same for the sum over each window.
    correlation : float
        Of the noise in adjacent channels.
    flux_feature_power, shape_feature_power : float
        The variance that a typical source's features add to each channel, over its squared
        brightness: as the window sums show it, and as the shapes do.
    source_weights : ndarray, (windows,)
        The weight of each window in a source's spectrum: low where most sources have a line.
    """

    channel_noise: np.ndarray
    channel_missed: np.ndarray
    window_noise: np.ndarray
    window_missed: np.ndarray
    correlation: float
    flux_feature_power: float
    shape_feature_power: float
    source_weights: np.ndarray

    @classmethod
    def from_overview(cls, overview: Overview, selection: WindowSelection) -> ResidualVariance:
        """Return the variance before any fit."""
        noise = overview.noise[selection.channels] ** 2
        missed = (overview.scatter[selection.channels] ** 2 - noise).clip(0)
        missed = (
            INITIAL_MISSED_FRACTION
            * selection.sum_windows(missed)
            / selection.channel_counts.clip(1)
        )
        line_flux = selection.sum_windows(overview.lines[selection.channels])
        return cls(
            channel_noise=noise,
            channel_missed=missed[selection.window_index].astype(np.float32),
            window_noise=selection.sum_windows(noise),
            window_missed=np.square(INITIAL_LINE_ERROR * line_flux),
            correlation=0.0,
            flux_feature_power=INITIAL_FEATURE_DEPTH**2,
            shape_feature_power=INITIAL_FEATURE_DEPTH**2,
            source_weights=np.ones(selection.windows.size, np.float32),
        )

    @property
    def window_variance(self) -> np.ndarray:
        """The total variance of each window's sum."""
        return self.window_noise + self.window_missed

    @property
    def missed_ratio(self) -> float:
        """The variance that the terms miss in the channels, over that of their noise."""
        return float(self.channel_missed.sum() / self.channel_noise.sum())


class ShapeWhitener:
    """Maps spectra to the measurements of the shape terms, which have unit variance.

    Attributes
    ----------
    sigma : ndarray, (channels,)
        The standard deviation of each channel about the terms.
    line_axis : ndarray, (channels,)
        The whitened sky lines, at unit length in each window.
    inflation : float
        The factor on ``sigma`` for correlated noise, which resembles a shape more closely.
    """

    def __init__(self, selection: WindowSelection, variance: ResidualVariance) -> None:
        self._selection = selection
        self.sigma = np.sqrt(variance.channel_noise + variance.channel_missed)
        self.inflation = float(np.sqrt(1 + variance.correlation))
        line = selection.profile / self.sigma
        self.line_axis = line / np.sqrt(selection.sum_windows(line**2))[selection.window_index]
        self._line_matrix = (selection.sum_matrix * self.line_axis).tocsr()

    def project_out_lines(self, whitened: np.ndarray) -> np.ndarray:
        """Return ``whitened`` spectra less the best-fitting sky line in each window."""
        whitened = np.asfortranarray(whitened)
        return whitened - (self._line_matrix.T @ (self._line_matrix @ whitened.T)).T

    def whiten_spectra(self, high_pass: np.ndarray) -> np.ndarray:
        """Return the measurements of (spectra, channels) flux in the selected channels."""
        scale = self._selection.is_fitted_channel / (self.sigma * np.float32(self.inflation))
        return self.project_out_lines(high_pass * scale)

    def whiten_terms(self, terms: np.ndarray) -> np.ndarray:
        """Return the measurements of complete spectra, such as terms."""
        return self.whiten_spectra(self._selection.filter_high_pass(terms))

    def compute_chi_square(self, whitened: np.ndarray) -> np.ndarray:
        """Return the (spectra, windows) sum of squares of `project_out_lines`."""
        line_amplitudes = (self._line_matrix @ whitened.T).T
        return self._selection.sum_windows(np.square(whitened)) - np.square(line_amplitudes)
