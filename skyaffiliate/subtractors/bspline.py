"""One spline through every sky sample (Kelson 2003)."""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from ..core.estimate import SkyEstimate, Table
from ..fitting import Field, extract_sky
from ..numerics import robust, splines
from ..numerics.grids import resample_spectra
from .base import SkySubtractor
from .learned import Learned
from .throughput import Throughputs, estimate_mean_spectrum, sample_sky_spectra


@dataclass(frozen=True, kw_only=True)
class BSplineSkySubtractor(SkySubtractor):
    """Fit one cubic B-spline to all sky samples, each at its own wavelength.

    The spline is evaluated on each fibre's own grid and scaled by its throughput, so
    nothing is resampled. Weights come from the typical noise at each wavelength, because
    those of the noisy samples themselves would bias the sky low.

    Parameters
    ----------
    slit_degree : int
        The degree of a polynomial in fibre number (in a cube, row number) that multiplies
        the spline. Above 0 this is the 2-D method. It is lowered to what the number of sky
        fibres supports.
    knot_spacing : float, optional
        In channels. By default it follows the line width.

    References
    ----------
    Kelson 2003, PASP 115, 688

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.BSplineSkySubtractor(slit_degree=1)(frame.data, is_sky=frame.is_sky).shape
    (30, 300)
    """

    slit_degree: int = 0
    knot_spacing: float | None = None
    own_grids: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_numbers(0, "slit_degree")
        self._require_numbers(0.1, "knot_spacing", kind=Real)

    def _build_knots(self, field: Field, sample: np.ndarray) -> np.ndarray:
        """Return knots over the range that the sky spectra ``sample`` cover."""
        covered = np.flatnonzero(robust.count_valid(sample))
        grid = field.spectra.wavelength[covered[0] : covered[-1] + 1]
        min_spacing = 0.7 if field.native.wavelength.ndim == 2 and len(sample) >= 5 else 1.0
        spacing = self.knot_spacing or max(field.overview.line_width / 3.5, min_spacing)
        positions = np.linspace(0, grid.size - 1, max(round((grid.size - 1) / spacing) + 1, 4))
        return np.interp(positions, np.arange(grid.size), grid)

    @staticmethod
    def _build_polynomials(field: Field, degree: int, ends: np.ndarray) -> np.ndarray:
        """Return the polynomials at every spectrum; constant beyond the outermost sky fibres."""
        position = np.repeat(
            np.linspace(-1, 1, field.native.shape[0]),
            field.native.n_spectra // field.native.shape[0],
        )
        return np.polynomial.legendre.legvander(position.clip(*ends), degree)

    def learn(self, field: Field) -> Learned:
        """Fit the spline to the sky fibres, rejecting outliers."""
        native, overview, grid = field.native, field.overview, field.spectra.wavelength
        index, resampled = field.sky_sample(sample_sky_spectra(field).size)
        mean, throughput = estimate_mean_spectrum(field, index, resampled)
        native_grid = native.wavelength if native.wavelength.ndim == 1 else native.wavelength[index]
        flux = (resampled if native_grid.ndim == 1 else native.flux(index)) / throughput[:, None]
        position = self._build_polynomials(field, 1, np.array([-1, 1]))[index, 1]
        ends, degree = position[[0, -1]], min(self.slit_degree, (np.unique(position).size - 1) // 2)
        fit = splines.SplineFit(
            native_grid,
            self._build_knots(field, resampled),
            self._build_polynomials(field, degree, ends)[index],
        )

        # The first rejection is against the clipped mean, which a cosmic ray cannot pull.
        scatter = np.fmax(
            robust.compute_rms(resampled / throughput[:, None] - mean), overview.noise
        )
        noise, limit = (np.interp(native_grid, grid, x) for x in (overview.noise, 5 * scatter))
        residual = (flux - np.interp(native_grid, grid, mean)) / (1 if native_grid.ndim == 1 else 3)
        for _ in range(2):
            values, model = fit.solve(flux, (np.abs(residual) <= limit) / noise**2)
            residual = flux - model
        unsubtracted = np.interp(
            fit.knots, grid, mean - extract_sky(field, mean, overview.noise / np.sqrt(index.size))
        )
        noise_fraction = (degree + 1) / index.size * fit.knots.size / grid.size
        return Learned(
            fit.knots,
            values[0] - unsubtracted,
            {"components": values[1:]},
            {"ends": ends, "noise": np.array(noise_fraction)},
        )

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Evaluate the spline for every fibre."""
        native_grid, grid, knots = (
            field.native.wavelength,
            field.spectra.wavelength,
            learned.wavelength,
        )
        values = np.vstack([learned.level, learned.curves["components"]])
        throughputs = Throughputs(field, splines.evaluate_splines(knots, values[:1], grid)[0])
        throughput = np.concatenate(
            list(field.spectra.map(lambda block: throughputs(block.index, block.read())))
        )
        rows = (
            self._build_polynomials(field, len(values) - 1, learned.values["ends"])
            * throughput[:, None]
        ).astype(np.float32)
        sky = Table(rows, splines.evaluate_splines(knots, values, grid))
        ratio = field.variance_ratio(sky, learned.values["noise"])
        if native_grid.ndim == 2:
            sky = Table(
                np.einsum("fk,kfc->fc", rows, splines.evaluate_splines(knots, values, native_grid))
            )
            ratio = Table(resample_spectra(ratio(), grid, native_grid, 1))
        return SkyEstimate(sky, ratio, coefficients=rows[:, 1:])
