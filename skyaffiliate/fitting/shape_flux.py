"""Cross-fitting the flux that the shape terms move between windows.

Where sky lines blend, a shift or a broadening changes the sum over a window. The shape
coefficients ``b`` are fitted to all windows, so a source's line would reach its own sky through
that flux. Each window therefore takes it from the coefficients without its guard ``G``:

    b_G = b - inv(I + N - N_G) @ design_G @ residual_G,

where ``N`` is the normal matrix, and ``N_G`` the guard's part of it.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import crossfit, gaussian, lines
from .fitter import FitResult, Fitter

MAX_WINDOWS = 32  # that are corrected; in the others the effect is smaller still
MIN_LEAKAGE = 0.002  # of a line's flux, below which a window needs no correction


@dataclass(frozen=True, eq=False)
class ShapeFluxCorrection:
    """The linear map from a fit's residuals to the change of each window's flux.

    Attributes
    ----------
    windows : ndarray of int
        The corrected windows, as indices into the selection.
    channels : ndarray of int
        Those of their guards, as indices into the selected channels.
    matrix : ndarray, (windows, channels)
        The map for a spectrum whose weights are all 1.
    term_power : ndarray, (windows,)
        The typical squared signal-to-noise ratio of the shape terms that move each one's flux.
    variance : ndarray, (line windows,)
        The variance that leaving out the guard adds to each window's flux.
    """

    windows: np.ndarray
    channels: np.ndarray
    matrix: np.ndarray
    term_power: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_fitter(cls, fitter: Fitter, targets: np.ndarray) -> ShapeFluxCorrection:
        """Build the map. ``targets`` is the (flux terms, line windows) flux of each flux term."""
        selection, shape = fitter.selection, fitter.shape
        count = selection.line_window_count
        # The flux terms take back the part of the moved flux that other windows predict.
        moved = fitter.shape_flux[:, :count]
        predicted, _ = crossfit.predict_held_out(
            fitter.flux.design[:, :count],
            targets,
            np.ones((1, count)),
            (moved / fitter.flux_sigma[:count]).T,
            selection.guard,
        )
        moved = moved - predicted[0].T
        posterior_variance = 1 / (1 + shape.snr.astype(float) ** 2)

        # The first-order response of each window's flux to a unit of flux in each of its channels.
        is_line_channel = selection.window_index < count
        response = np.zeros(selection.channels.size)
        response[is_line_channel] = np.einsum(
            "kc,kc->c",
            (moved * posterior_variance[:, None])[:, selection.window_index[is_line_channel]],
            shape.design[:, is_line_channel],
        )
        response /= fitter.whitener.sigma
        leakage = np.sqrt(selection.sum_windows(response**2) / selection.channel_counts.clip(1))
        windows = lines.select_strongest(leakage, leakage > MIN_LEAKAGE, MAX_WINDOWS)

        matrix = np.zeros((windows.size, selection.channels.size), np.float32)
        variance = np.zeros(count)
        for row, window in enumerate(windows):
            in_guard = np.flatnonzero(np.isin(selection.window_index, selection.guard[window]))
            design = shape.design[:, in_guard].astype(float)
            normal = np.diag(shape.snr.astype(float) ** 2) - design @ design.T
            gain = gaussian.compute_posterior_covariance(normal) @ moved[:, window]
            matrix[row, in_guard] = -gain @ design / fitter.whitener.inflation
            variance[window] = (gain - posterior_variance * moved[:, window]) @ moved[:, window]
        shares = np.square(moved[:, windows].T * shape.snr * posterior_variance)
        term_power = np.exp(shares @ np.log(shape.snr**2) / (shares.sum(axis=1) + 1e-300))
        channels = np.flatnonzero(matrix.any(axis=0))
        return cls(
            windows=windows,
            channels=channels,
            matrix=matrix[:, channels],
            term_power=term_power.astype(np.float32),
            variance=variance.clip(0),
        )

    def compute_changes(self, fitter: Fitter, fit: FitResult) -> np.ndarray:
        """Return the (windows, spectra) changes of flux.

        In a spectrum of mean weight ``w``, a term with the power ``p`` responds to a residual by
        ``(1 + p) / (1 + w p)`` times the window's weight, relative to one of weight 1.
        """
        if not self.windows.size:
            return np.zeros((0, len(fit.residual)), np.float32)
        weighted = fit.residual[:, self.channels]
        weighted *= fit.shape_weights[:, fitter.selection.window_index[self.channels]]
        mean_weights = fit.shape_weights @ fitter.shape.window_shares
        power = self.term_power[:, None]
        return self.matrix @ weighted.T * ((1 + power) / (1 + mean_weights * power))
