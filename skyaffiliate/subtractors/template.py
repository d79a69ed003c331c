"""One sky from the sky fibres, reshaped to each fibre."""

from dataclasses import dataclass

from .. import fitting
from ..core.estimate import SkyEstimate
from ..fitting import Field
from .base import SkySubtractor
from .components import build_learned, fit_components, rank_components
from .learned import Learned


@dataclass(frozen=True, kw_only=True)
class TemplateSkySubtractor(SkySubtractor):
    """Take the sky from the sky fibres, and reshape it to each fibre. The default for fibres.

    Each fibre gets its own throughput, shift, line width and airglow band strengths. The flux
    of each sky line is predicted from the fibre's other lines, so a source's line on it stays,
    detected or not.

    Parameters
    ----------
    auto_mask, false_alarm_rate, n_threads, block_size
        As in `SkySubtractor`.

    References
    ----------
    - Davies 2007, MNRAS 375, 1099, and Noll et al. 2014, A&A 567, A25, for the groups of lines
    - Noll et al. 2025, Geoscientific Model Development 18, 4353, for the catalogue
    - MacKay 1992, Neural Computation 4, 415, for the priors

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.TemplateSkySubtractor()(frame.data, is_sky=frame.is_sky).shape
    (30, 300)
    """

    def learn(self, field: Field) -> Learned:
        """Average the sky fibres, and learn from all fibres how the sky differs between them."""
        trained = fitting.fit_priors(field)
        components, is_flux, _ = rank_components(trained.terms, field)
        return build_learned(field, trained, {"components": components}, {"is_flux": is_flux})

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Fit the terms to each spectrum."""
        return fit_components(learned, field)
