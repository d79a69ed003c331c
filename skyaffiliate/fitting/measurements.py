"""One pass over an exposure, which reduces each spectrum to what the prediction needs."""

from dataclasses import dataclass

import numpy as np

from ..core import memmaps
from ..core.blocks import Block
from ..numerics.arrays import multiply_fortran
from .field import BlockReader, Field
from .fitter import Fitter
from .shape_flux import ShapeFluxCorrection

PROBE_COUNT = 3  # maps of pure noise, which show its correlation between spaxels
PROBE_CLIP_SIGMA = 4


@dataclass(frozen=True, eq=False)
class Measurements:
    """Arrays of (quantities, spectra). The prediction updates them in place.

    Attributes
    ----------
    throughput_change, throughput_weights : ndarray, (1, spectra)
        See `~.fitter.FitResult`.
    flux_coefficients, shape_coefficients : ndarray, (terms, spectra)
    window_fluxes : ndarray, (line windows, spectra)
        Each window's sum over its sigma. The prediction replaces it by the sky's flux.
    shape_flux_changes : ndarray, (corrected windows, spectra)
        See `~.shape_flux.ShapeFluxCorrection`.
    flux_precision, shape_precision : ndarray, (1, spectra)
        The mean weight of each spectrum in the two fits.
    noise_probes : ndarray, (PROBE_COUNT, spectra)
        Sums of the residuals with random signs.
    window_weights : ndarray, (line windows, spectra)
        The weight of each window's flux. It has no rows if the spectra are smoothed as maps.
    """

    throughput_change: np.ndarray
    throughput_weights: np.ndarray
    flux_coefficients: np.ndarray
    shape_coefficients: np.ndarray
    window_fluxes: np.ndarray
    shape_flux_changes: np.ndarray
    flux_precision: np.ndarray
    shape_precision: np.ndarray
    noise_probes: np.ndarray
    window_weights: np.ndarray


def _reduce_precision(
    coefficients: np.ndarray, precision: np.ndarray, snr: np.ndarray, factor: np.ndarray
) -> None:
    """Multiply the ``precision`` of each spectrum by ``factor``, and update its posterior mean."""
    rows = np.flatnonzero(factor < 1)
    power = np.outer(precision[rows], snr**2)
    coefficients[rows] *= factor[rows, None] * (1 + power) / (1 + factor[rows, None] * power)
    precision *= factor


class _BlockFitter:
    """Fits one block. It holds only small arrays, since it may be sent to other processes."""

    def __init__(
        self,
        reader: BlockReader,
        fitter: Fitter,
        correction: ShapeFluxCorrection,
        *,
        is_source: np.ndarray,
        as_maps: bool,
    ) -> None:
        self.reader = reader
        self.fitter = fitter
        self.correction = correction
        self.is_source = is_source
        self.as_maps = as_maps
        channel_count = fitter.selection.channels.size
        signs = np.random.default_rng(0).choice([-1, 1], (PROBE_COUNT, channel_count))
        self.probe_signs = (signs / np.sqrt(max(channel_count, 1))).astype(np.float32)

    def __call__(self, block: Block) -> Measurements:
        fitter = self.fitter
        has_line = self.reader.flag_windows(block.index, fitter.selection.windows)
        fit = fitter.fit(self.reader(block), self.is_source[block.index], has_line)
        line_windows = slice(fitter.selection.line_window_count)
        window_weights = fit.flux_weights[:, line_windows]
        window_fluxes = fit.window_sums[:, line_windows] / fitter.flux_sigma[line_windows]
        flux_precision = 1 - (1 - fit.flux_weights) @ fitter.flux.window_shares
        shape_precision = 1 - (1 - fit.shape_weights) @ fitter.shape.window_shares
        shape_flux_changes = self.correction.compute_changes(fitter, fit)
        if self.as_maps:
            # A spaxel of quite another throughput tells its neighbours nothing.
            factor = fit.throughput_weights
            flux_design = fitter.flux.design[:, line_windows]
            window_fluxes -= multiply_fortran(fit.flux_coefficients, flux_design)
            window_fluxes *= window_weights * factor[:, None]
            _reduce_precision(fit.flux_coefficients, flux_precision, fitter.flux.snr, factor)
            _reduce_precision(fit.shape_coefficients, shape_precision, fitter.shape.snr, factor)
            shape_flux_changes *= factor
            # Maps are filtered whole, so the model takes the place of each outlier.
            window_fluxes += multiply_fortran(fit.flux_coefficients, flux_design)
            window_weights = np.empty((len(factor), 0), np.float32)
        probes = (self.probe_signs @ fit.residual.T).clip(-PROBE_CLIP_SIGMA, PROBE_CLIP_SIGMA)
        return Measurements(
            throughput_change=fit.throughput_change[None],
            throughput_weights=fit.throughput_weights[None],
            flux_coefficients=fit.flux_coefficients.T,
            shape_coefficients=fit.shape_coefficients.T,
            window_fluxes=window_fluxes.T,
            shape_flux_changes=shape_flux_changes,
            flux_precision=flux_precision[None],
            shape_precision=shape_precision[None],
            noise_probes=probes * np.minimum(flux_precision, shape_precision) ** 4,
            window_weights=window_weights.T,
        )


def measure_spectra(
    field: Field,
    mean: np.ndarray,
    fitter: Fitter,
    correction: ShapeFluxCorrection,
    *,
    as_maps: bool,
) -> Measurements:
    """Fit every spectrum of ``field``, less the spectrum ``mean``."""
    spectrum_count = field.spectra.n_spectra
    block_fitter = _BlockFitter(
        BlockReader(field, mean),
        fitter,
        correction,
        is_source=field.sources.mask.ravel(),
        as_maps=as_maps,
    )
    arrays: dict[str, np.ndarray] = {}
    start = 0
    for block in field.spectra.map(block_fitter, "Fitting"):
        stop = start + block.flux_precision.size
        for name, values in vars(block).items():
            if name not in arrays:
                shape = len(values), spectrum_count
                arrays[name] = memmaps.allocate_maps(shape, np.float32, spectrum_count)
            arrays[name][:, start:stop] = values
        start = stop
    return Measurements(**arrays)
