"""The plots that show whether to trust a result."""

import numpy as np
lazy from matplotlib.axes import Axes

from ..assessment import plots as assessment_plots
from ..core.plotting import ACCENT_COLOUR, AFTER_COLOUR, BEFORE_COLOUR, WAVELENGTH_LABEL
from ..numerics import robust
from ..numerics.arrays import fill_nan
from ..subtractors import SkyResult
from .axes import format_flux_label, get_axes, get_field_axes
from .injection import KINDS
from .views import read_view, select_blank_spectra

MAX_BLANK_COUNT = 600  # spectra in a mean residual
MIN_KEPT_RANGE = 0.8, 1.2  # of the axis for the fraction of flux that is kept


def plot_residuals(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot what each spectrum has left on the sky lines, over its noise.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_residuals(result)
    """
    ax = get_field_axes(result, ax)
    assessment_plots.draw_residuals(result._subtraction, result.assessment.quality, ax=ax)
    return ax


def plot_removed(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot the mean flux that each spectrum has lost. A source that shows here has lost flux.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_removed(result)
    """
    ax, label = get_field_axes(result, ax), format_flux_label(result, "Removed")
    assessment_plots.draw_removed_level(result._subtraction, label, ax=ax)
    return ax


def plot_sky(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot the subtracted sky as an image, with a row for each spectrum.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_sky(result)
    """
    ax = get_axes(ax)
    assessment_plots.draw_sky(result._subtraction, ax=ax)
    return ax


def plot_mean_residual(result: SkyResult, stage: str = "after", *, ax: Axes | None = None) -> Axes:
    """Plot the mean of the blank spectra, and the band in which two thirds of them lie.

    Without blank spectra, all are taken, each without its continuum.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.
    stage : {"after", "before"}
        As in `plot_spectrum`. The axes of both have the same range.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_mean_residual(result)
    """
    field, view = result._field, read_view(result, select_blank_spectra(result, MAX_BLANK_COUNT))

    def compute_band(flux: np.ndarray) -> np.ndarray:
        if result.source_mask.all():
            scale = field.native.encoding.scale
            flux = flux - field.overview.continuum()(flux / scale).astype(float) * scale
        low = robust.compute_quantile(flux, robust.LOWER_SIGMA_QUANTILE)
        high = robust.compute_quantile(flux, 1 - robust.LOWER_SIGMA_QUANTILE)
        return np.array([low, robust.compute_mean(flux), high])

    low, mean, high = compute_band(view.get_flux(stage))
    bands = fill_nan(np.vstack([compute_band(view.before), compute_band(view.after)]))
    limit = 1.1 * np.abs(bands).max() or 1
    ax, colour = get_axes(ax), BEFORE_COLOUR if stage == "before" else AFTER_COLOUR
    ax.fill_between(view.wavelength, low, high, color=colour, alpha=0.35, lw=0.3)
    ax.plot(view.wavelength, mean, color=colour, lw=0.6)
    ax.set(xlabel=WAVELENGTH_LABEL, ylabel=format_flux_label(result))
    ax.set(xlim=view.wavelength[[0, -1]], ylim=(-limit, limit))
    ax.set_title(view.get_title(stage), fontsize="medium")
    return ax


def plot_flux_kept(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot `~skyaffiliate.SkyResult.flux_kept`.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_flux_kept(result)
    """
    table, ax = result.flux_kept, get_axes(ax, (6, 4))
    for kind, colour, marker in zip(
        KINDS, (AFTER_COLOUR, BEFORE_COLOUR, ACCENT_COLOUR), "osx", strict=True
    ):
        ax.plot(table["wavelength"].value, table[kind], marker, color=colour, ms=4, label=kind)
    ax.axhline(1, color="k", lw=0.6, zorder=0)
    ax.set(xlabel=WAVELENGTH_LABEL, ylabel="Fraction of a line that is kept")
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, MIN_KEPT_RANGE[0]), max(high, MIN_KEPT_RANGE[1]))
    ax.legend(
        ncols=3,
        fontsize="small",
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        frameon=False,
        columnspacing=0.8,
        handletextpad=0.1,
    )
    return ax
