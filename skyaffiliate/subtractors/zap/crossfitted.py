"""The default ZAP: the cross-fitted estimator, with ZAP's options."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ... import fitting
from ...fitting import Field
from ...fitting.basis import BasisSpectra
from ..components import build_learned, rank_components
from ..learned import Learned, build_segment_values
from .filters import Filter


def fit_eigenspectra(
    field: Field,
    zero_level: Callable[[np.ndarray], np.ndarray] | None,
    continuum: Filter,
    count_rule: Callable[[np.ndarray], int],
    max_count: int,
) -> Learned:
    """Learn each segment's components from the blank spectra.

    Those in use come first, by their strength; eigenspectra of the residuals make up ``max_count``.
    Without a ``zero_level`` function, the level is the estimator's own.
    """
    components, kinds, variances, counts = [], [], [], []
    for segment in continuum.segments:
        is_outside = np.ones(field.spectra.n_channels, bool)
        is_outside[segment] = False
        trained = fitting.fit_priors(
            field,
            False,
            ignore=is_outside,
            continuum=continuum.get_unless_default(),
            count_rule=count_rule,
            min_component_count=max_count,
        )
        terms = BasisSpectra(trained.terms.flux * ~is_outside, trained.terms.shape * ~is_outside)
        ranked_components, is_flux, power = rank_components(terms, field)
        components.append(np.vstack([ranked_components, trained.extra_components * ~is_outside]))
        kinds.append(np.r_[is_flux, np.zeros(len(trained.extra_components), bool)])
        variances.append(
            np.r_[power + trained.extra_variances.max(initial=1), trained.extra_variances]
        )
        counts.append(len(ranked_components))
    values = build_segment_values(components, variances, counts) | {
        "is_flux": np.concatenate(kinds)
    }
    learned = build_learned(field, trained, {"components": np.vstack(components)}, values)
    if zero_level is None:
        return learned
    level = fitting.extract_sky(field, zero_level(trained.training.flux), trained.error)
    return replace(learned, level=level, curves=learned.curves | {"kept": trained.mean - level})
