"""Conversion between the arrays that a model stores and the terms that the estimator fits."""

from dataclasses import replace
from typing import Any

import numpy as np

from .. import fitting
from ..core.estimate import SkyEstimate, Table
from ..fitting import Field
from ..fitting.basis import BasisSpectra, build_flux_basis, build_shape_basis
from ..fitting.mean_sky import check_unsubtracted_continuum, denoise_mean_sky
from ..fitting.priors import TrainingResult
from .learned import Learned


def build_learned(
    field: Field,
    trained: TrainingResult,
    curves: dict[str, np.ndarray],
    values: dict[str, np.ndarray],
) -> Learned:
    """Return a model of the given arrays, and of the sky that all spectra share."""
    mean, fitter = trained.mean.copy(), trained.fitter
    if field.sources.filled:
        channels = fitter.selection.channels
        mean[channels] -= fitter.features.depth * field.overview.continuum()(mean)[channels]
    sky = fitting.extract_sky(field, mean, trained.error)
    field.notes.extend(check_unsubtracted_continuum(field, trained.mean, sky))
    curves = curves | {"error": trained.error, "kept": trained.mean - sky}
    return Learned(
        field.spectra.wavelength,
        denoise_mean_sky(field, sky, trained.error)[0],
        curves,
        values,
    )


def rank_components(terms: BasisSpectra, field: Field) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return independent mixtures of the terms, strongest first; their kind; and their power."""
    overview, mixtures = field.overview, []
    for basis in terms.flux, terms.shape:
        whitened = (
            (basis - overview.continuum().filter_linear(basis))
            * overview.valid_channels
            / overview.noise.astype(float)
        )
        power, rotation = np.linalg.eigh(whitened @ whitened.T)
        is_kept = power > max(1e-4, 1e-12 * power.max(initial=0))
        mixtures.append((rotation.T[is_kept] @ basis, power[is_kept]))
    components, power = (np.concatenate(parts) for parts in zip(*mixtures, strict=True))
    order = np.argsort(-power, kind="stable")
    return components[order], order < len(mixtures[0][0]), power[order]


def reconstruct_skies(trained: TrainingResult, field: Field, min_count: int) -> np.ndarray:
    """Return the observed skies of the sky fibres, and of faint objects up to ``min_count`` in all.

    An object's lines are kept out: each window has the flux that the fit gives it, and the mean
    of the objects' residuals is removed.
    """
    fitter, fit, training = trained.fitter, trained.fit, trained.training
    selection, weight = fitter.selection, fit.shape_weights @ fitter.shape.window_shares
    order = np.argsort(np.where(training.is_sky, -np.inf, -weight), kind="stable")
    usable_count = np.count_nonzero(training.is_sky | (weight > 0.4))
    rows = np.sort(order[: min(max(min_count, training.is_sky.sum()), usable_count)])
    sky = (
        fit.flux_coefficients[rows] @ fitter.flux.terms
        + fit.shape_coefficients[rows] @ fitter.shape.terms
    )
    residual = (
        fit.residual[rows]
        * fitter.whitener.sigma
        * (fit.shape_weights[rows] * selection.is_fitted)[:, selection.window_index]
    )
    is_source = training.is_source[rows]
    residual[is_source] -= residual[is_source].sum(axis=0) / max(is_source.sum(), 1)
    sky[:, selection.channels] += (
        residual - selection.sum_windows(residual)[:, selection.window_index] * selection.profile
    )
    return sky + trained.mean


def fit_components(
    learned: Learned,
    field: Field,
    selected: np.ndarray | slice = slice(None),
    name: str = "components",
    **options: Any,
) -> SkyEstimate:
    """Fit the ``selected`` of the curves ``name``; the estimate has a coefficient for each."""
    components, overview = learned.curves[name][selected], field.overview
    if "is_flux" in learned.values:
        is_flux = learned.values["is_flux"][selected]
        terms = BasisSpectra(components[is_flux], components[~is_flux])
    else:
        terms = BasisSpectra.split(components, overview)
        if not field.is_fitted_exposure:
            # Another exposure shows only its largest distortions, so the usual ones are added.
            default_terms = build_flux_basis(overview).terms, build_shape_basis(overview).terms
            terms = BasisSpectra(
                np.vstack([terms.flux, default_terms[0] / 3]),
                np.vstack([terms.shape, default_terms[1] / 3]),
            )
    estimate = fitting.estimate_sky(
        field,
        learned.level,
        terms,
        error=learned.curves["error"],
        unsubtracted_mean=learned.curves.get("kept"),
        **options,
    )
    assert isinstance(estimate.coefficients, Table)
    if "is_flux" in learned.values:
        columns = np.argsort(np.argsort(~is_flux, kind="stable"))
        return replace(
            estimate, coefficients=estimate.coefficients.map_channels(lambda a: a[:, columns])
        )
    return replace(
        estimate, coefficients=project_sky(estimate.sky, learned.level, components, field)
    )


def project_sky(sky: Table, level: np.ndarray, components: np.ndarray, field: Field) -> Table:
    """Return the mixture of ``components`` that is closest to each ``sky``, less ``level``."""
    noise, throughput = field.overview.noise, field.inputs.throughput
    solver = np.linalg.pinv(components / noise, 1e-5) / noise[:, None]
    coefficients = sky.map_channels(lambda curves: curves @ solver)
    coefficients = coefficients if throughput is None else coefficients.scale_rows(1 / throughput)
    return coefficients.add_table(Table.of(field.spectra.n_spectra, -level @ solver))
