"""Principal components of the sky residuals of fibres."""

from dataclasses import dataclass

import numpy as np

from .. import fitting
from ..core.estimate import SkyEstimate
from ..fitting import Field
from ..numerics import eigen
from .base import SkySubtractor
from .components import build_learned, fit_components, reconstruct_skies
from .learned import Learned, build_segment_values


@dataclass(frozen=True, kw_only=True)
class PCASkySubtractor(SkySubtractor):
    """Subtract the mean sky and the eigenspectra of its residuals.

    This follows Wild & Hewett (2005) and Sharp & Parkinson (2010). The eigenspectra are
    fitted on the sky lines, with each object's own features left out.

    Parameters
    ----------
    n_components : int, optional
        By default, those that stand above the noise.
    n_training : int
        Where there are fewer sky fibres than this, the faintest objects make up the number.

    References
    ----------
    - Wild & Hewett 2005, MNRAS 358, 1083
    - Sharp & Parkinson 2010, MNRAS 408, 2495

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.PCASkySubtractor()(frame.data, is_sky=frame.is_sky).shape
    (30, 300)
    """

    n_components: int | tuple[int] | None = None
    n_training: int = 150

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_numbers(0, "n_components", "n_training")

    def learn(self, field: Field) -> Learned:
        """Find the eigenspectra of the sky fibres and faint objects."""
        overview, trained = field.overview, fitting.fit_priors(field)
        deviations = reconstruct_skies(trained, field, self.n_training) - trained.mean
        channels, max_count = (
            overview.select_strongest_channels(1400),
            max(30, int(np.max(self.n_components or 0))),
        )
        factors = eigen.fit_factors(deviations, overview.noise, channels, max_count)
        # The skies hold no more than white noise, whose largest eigenvalue is known.
        edge = (1 + np.sqrt(channels.size / len(deviations))) ** 2
        count = int(np.sum(factors.variances[: len(factors.loadings)] > edge))
        loadings, error = factors.loadings.copy(), overview.noise / np.sqrt(len(deviations))
        smooth = overview.continuum().filter_linear(loadings[:count])
        loadings[:count] = smooth + eigen.denoise_loadings(
            loadings[:count] - smooth, error, int(24 * overview.line_width)
        )
        values = build_segment_values([loadings], [factors.variances], [count])
        return build_learned(field, trained, {"components": loadings}, values)

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Fit the eigenspectra to each spectrum."""
        return fit_components(learned, field, learned.select_components(self.n_components))
