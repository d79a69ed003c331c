"""Non-negative matrix factorisation with sparsity (Zhang, Zhang & Ye 2016)."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from .. import fitting
from ..core.blocks import Block
from ..core.estimate import SkyEstimate, Table
from ..exceptions import MINOR
from ..fitting import Field
from ..numerics import nmf, robust
from ..numerics.grids import fill_gaps
from ..numerics.medians import compute_running_median
from . import components
from .base import SkySubtractor
from .learned import Learned
from .throughput import Throughputs, estimate_mean_spectrum, sample_sky_spectra


@dataclass(frozen=True, kw_only=True)
class NMFSkySubtractor(SkySubtractor):
    """Rebuild the sky lines of each fibre from a non-negative basis (NMF+S).

    The paper's sparsity penalty shrinks the sky that is rebuilt, and its fit takes source
    lines for sky. The defaults avoid both; `zhang2016` is the method as printed.

    Parameters
    ----------
    rank : int
        The number of basis vectors.
    alpha, beta : float
        The weights of sparsity and consistency in the cost, for flux in photon counts.
    threshold : float
        Only channels whose sky lines exceed this fraction of the highest are factorised.
    continuum_width : int
        Channels in the running median that parts lines from continuum.
    faint_fibres : bool
        Learn from the faintest objects as well as the sky fibres.
    unbiased : bool
        Let the penalties only choose the basis vectors, and refit without them. Then fit
        each object by weighted least squares, with its own lines left out.
    max_iter, tol : int, float
        The factorisation stops when ten steps change the cost by less than ``tol`` of it.
    seed : int
        For the random start.

    References
    ----------
    Zhang, Zhang & Ye 2016, PASA 33, e058

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.NMFSkySubtractor(rank=5)(frame.data, is_sky=frame.is_sky).shape
    (30, 300)
    """

    rank: int = 15
    alpha: float = 0.1
    beta: float = 3.0
    threshold: float = 0.0
    continuum_width: int = 111
    faint_fibres: bool = True
    unbiased: bool = True
    max_iter: int = 3000
    tol: float = 1e-4
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_numbers(1, "rank", "continuum_width", "max_iter")
        self._require_numbers(0, "seed")
        self._require_numbers(0, "alpha", "beta", "threshold", "tol", kind=Real)

    @classmethod
    def zhang2016(cls, **options: Any) -> NMFSkySubtractor:
        """Return the paper's method, with its penalties for real data.

        For its simulated data the paper uses ``alpha=1.5, beta=6``.

        Parameters
        ----------
        **options
            Any parameters of `NMFSkySubtractor`, in place of the preset's.

        Returns
        -------
        NMFSkySubtractor
        """
        paper: dict[str, Any] = {"threshold": 0.1, "faint_fibres": False, "unbiased": False}
        return cls(**paper | options)

    def _filter_continuum(self, flux: np.ndarray) -> np.ndarray:
        has_gaps = np.isnan(flux).any()
        return compute_running_median(
            np.array([fill_gaps(row) for row in flux]) if has_gaps else flux, self.continuum_width
        )

    def _select_channels(self, lines: np.ndarray, field: Field) -> np.ndarray:
        """Return the channels to factorise."""
        overview = field.overview
        mean = np.nan_to_num(robust.compute_mean(lines))
        is_selected = np.isin(np.arange(mean.size), overview.select_strongest_channels(1400))
        if self.threshold:
            is_selected &= mean > self.threshold * mean.max()
        if not self.unbiased:
            is_selected &= ~np.any(lines < 0, axis=0)
        return np.flatnonzero(is_selected)

    def _factorise(self, x: np.ndarray, field: Field) -> nmf.Factorisation:
        start = nmf.initialize_factors(x, self.rank, self.seed)
        limits: dict[str, Any] = {"max_iter": self.max_iter, "tol": self.tol}
        if not self.unbiased:
            factors = nmf.factorise_matrix(x, *start, self.alpha, self.beta, **limits)
        else:
            factors = nmf.factorise_matrix(
                x, *start, self.alpha, self.beta, min(self.max_iter, 200), self.tol
            )
            is_used = factors.h.sum(axis=1) > 1e-3 * factors.h.sum()
            factors = nmf.factorise_matrix(
                x, factors.w[:, is_used], factors.h[is_used], momentum=True, **limits
            )
        if not factors.converged:
            field.notes.append(
                f"{MINOR}The factorisation did not converge in {self.max_iter} steps. Raise "
                "max_iter."
            )
        return factors

    def learn(self, field: Field) -> Learned:
        """Factorise the sky lines of the sky fibres."""
        overview = field.overview
        # Correct the efficiency of the fibres, and reject cosmic rays.
        trained = fitting.fit_priors(field) if self.unbiased or self.faint_fibres else None
        if trained is not None:
            skies = components.reconstruct_skies(trained, field, 150 * self.faint_fibres)
        else:
            skies = field.spectra.flux(index := sample_sky_spectra(field))
            skies /= estimate_mean_spectrum(field, index, skies)[1][:, None]
            deviation = skies - robust.compute_median(skies)
            skies[
                np.abs(deviation) > 6 * np.fmax(robust.compute_rms(deviation), overview.noise)
            ] = np.nan
        level = fill_gaps(robust.compute_mean(skies))
        # Part the lines from the continuum, and select the channels.
        continuum = self._filter_continuum(skies[:50]).mean(axis=0)
        lines = skies - continuum
        channels = self._select_channels(lines, field)
        # The cost is that of photon counts. The unbiased form keeps a pedestal under the
        # lines, which stands for the continuum's noise and lifts negative samples.
        noise = overview.noise[channels]
        pedestal = (5 * noise - np.minimum(level - continuum, 0)[channels]) * self.unbiased
        gain = (
            float(np.median(noise**2 / (np.abs(level[channels]) + 5 * noise)))
            if channels.size
            else 1.0
        )
        basis, activities = (
            np.zeros((0, level.size), np.float32),
            np.zeros((0, len(skies)), np.float32),
        )
        if channels.size:
            factors = self._factorise(((lines[:, channels] + pedestal) / gain).clip(0).T, field)
            basis, activities = np.zeros((len(factors.h), level.size), np.float32), factors.h
            basis[:, channels] = factors.w.T * gain
        if trained is None or not self.unbiased:
            curves = {"components": basis, "lines": level - continuum}
            return Learned(
                field.spectra.wavelength,
                fitting.extract_sky(field, level, overview.noise / np.sqrt(len(skies))),
                curves,
                {"n_sky": np.array(len(skies))},
            )

        # The spread of the activities is the prior of each object's fit.
        rebuilt = (activities.T - activities.mean(axis=1)) @ basis[:, channels] / noise
        scores, singular_values, axes = np.linalg.svd(rebuilt, full_matrices=False)
        is_significant = singular_values > np.sqrt(len(skies)) + np.sqrt(
            channels.size
        )  # above what noise alone gives
        loadings = scores.T[is_significant] @ overview.continuum()(skies - level)
        loadings[:, channels] = singular_values[is_significant, None] * axes[is_significant] * noise
        # The objects' mean sky differs from the sky fibres', so that is one more term.
        loadings = np.vstack([loadings / np.sqrt(len(skies)), level - trained.mean])
        origin = level - activities.mean(axis=1) @ basis
        curves = {
            "components": basis,
            "loadings": loadings,
            "origin": origin,
        }
        return components.build_learned(field, trained, curves, {})

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Fit the fixed basis to each object, and subtract as in equation 17."""
        if self.unbiased:
            estimate = components.fit_components(learned, field, name="loadings")
            origin = learned.curves.get("origin", self._filter_continuum(learned.level[None])[0])
            coefficients = components.project_sky(
                estimate.sky, origin, learned.curves["components"], field
            )
            return replace(estimate, coefficients=coefficients)
        basis = learned.curves["components"].clip(0)
        selected = basis.sum(axis=0) > 1e-3 * basis.sum(axis=0).max(initial=0)
        ignored = field.protected() | ~field.overview.valid_channels
        channels = np.flatnonzero(selected & ~ignored)
        scale = np.linalg.norm(basis, axis=1).max(initial=0) or 1.0
        level = learned.level - learned.curves["lines"] * selected * bool(channels.size)
        throughputs = Throughputs(field, learned.level)

        def fit_block(block: Block) -> np.ndarray:
            flux = block.read()
            flux[np.isnan(flux).all(axis=1)] = learned.level  # all flagged: it gets the mean sky
            flux[:, ignored] = np.nan
            throughput = throughputs(block.index, flux)[:, None]
            lines = (flux - self._filter_continuum(flux))[:, channels] / (throughput * scale)
            activities = nmf.fit_activities(
                lines.clip(0).T, basis[:, channels].T / scale, self.alpha
            )
            return throughput * np.hstack([np.ones_like(throughput), activities.T])

        rows = np.vstack(list(field.spectra.map(fit_block, "Fitting")))
        sky = Table(rows, np.vstack([level, basis * selected]))
        ratio = field.variance_ratio(sky, 1 / learned.values["n_sky"])
        return SkyEstimate(sky, ratio, coefficients=rows[:, 1:])
