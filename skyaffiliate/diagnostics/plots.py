"""Plots of a result. Each draws on ``ax``, or on a new figure, and returns the axes."""

import textwrap
from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import AsinhNorm
lazy from matplotlib.figure import Figure

from ..assessment.plots import draw_field, set_asinh_ticks
from ..core.plotting import (
    ACCENT_COLOUR,
    AFTER_COLOUR,
    BEFORE_COLOUR,
    MAX_IMAGE_SIZE,
    WAVELENGTH_LABEL,
    draw_map,
    draw_spectra,
)
from ..exceptions import SkySubtractionError
from ..numerics import robust
from ..numerics.arrays import fill_nan
from ..subtractors import SkyResult
from . import checks
from .axes import create_figure, format_flux_label, get_axes, get_field_axes, get_projection
from .views import compute_white_light, read_view, select_aperture

LINEAR_RANGE_SIGMA = 5  # of the blank spectra's scatter, in the stretch of a white-light image


def plot_spectrum(
    result: SkyResult,
    where: int | Sequence[int] | None = None,
    *,
    ax: Axes | None = None,
    radius: float = 2.5,
    before: bool = True,
) -> Axes:
    """Plot a spectrum before and after, with the 1-sigma noise and, behind it, the sky.

    This is Figure 1 of Soto et al. (2016). If the sky was still in, "before" is the data
    minus one sky for all spectra.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    where : int or (y, x), optional
        A fibre or spaxel. By default the faintest object fibre, or a blank position.
    ax : `~matplotlib.axes.Axes`, optional
    radius : float
        In a cube, the spaxels within this distance are averaged.
    before : bool
        Whether to draw "before" too. It is raised above the result.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_spectrum(result)
    """
    index = select_aperture(result, where, radius)
    ax, view, overview = get_axes(ax), read_view(result, index), result._field.overview
    *y, x = (round(axis.mean()) for axis in np.unravel_index(index, result.source_mask.shape))
    name = result._subtraction.spectrum_noun.capitalize()
    if index.size > 1:
        name = f"Mean of {index.size} spaxels"
    title = f"{name} at x = {x}, y = {y[0]}" if y else f"{name} {x}"
    ax.set_title(title, loc="right", fontsize="small")
    wavelength = view.wavelength
    mean_before, mean_after = robust.compute_mean(view.before), robust.compute_mean(view.after)
    noise = np.sqrt(robust.compute_mean(view.noise**2) / robust.count_valid(view.after).clip(1))
    scale = result._field.native.encoding.scale
    continuum = overview.continuum()(mean_after / scale).astype(float) * scale
    if before:
        # It is raised until it clears the cleaned spectrum.
        offset = float(f"{1.1 * (fill_nan(mean_after).max() - fill_nan(mean_before).min()):.2g}")
        label = f"{view.get_title('before').lower()} + {offset:g}"
        ax.plot(wavelength, mean_before + offset, color=BEFORE_COLOUR, lw=0.6, label=label)
    ax.plot(wavelength, mean_after, color=AFTER_COLOUR, lw=0.6, label="sky subtracted")
    ax.plot(wavelength, continuum + noise, color="k", lw=0.4, label=r"$\pm1\sigma$ noise")
    ax.plot(wavelength, continuum - noise, color="k", lw=0.4)
    if overview.has_sky_lines:
        sky_axes = ax.twinx()
        sky_axes.fill_between(wavelength, robust.compute_mean(view.sky), color="0.8", lw=0.4)
        sky_axes.set(
            ylabel=format_flux_label(result, "Sky"), ylim=(0, None), zorder=ax.get_zorder() - 1
        )
        sky_axes.yaxis.label.set_color("0.45")
        sky_axes.tick_params(axis="y", colors="0.45")
        ax.patch.set_visible(False)
    ax.set(xlabel=WAVELENGTH_LABEL, ylabel=format_flux_label(result), xlim=wavelength[[0, -1]])
    ax.set_ylim(np.array([[1, 0], [-0.15, 1.15]]) @ ax.get_ylim())
    legend = ax.legend(
        loc="upper left",
        ncols=3,
        fontsize="small",
        framealpha=0.9,
        columnspacing=0.8,
        handlelength=1,
    )
    for line in legend.get_lines():
        line.set_linewidth(1.5)
    return ax


def plot_mask(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot the source mask over the white-light image, or each fibre's brightness and role.

    For sky coordinates, leave out ``ax`` or make it with ``projection=cube.wcs.celestial``.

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
    >>> ax = sa.diagnostics.plot_mask(result)
    """
    ax, mask = get_field_axes(result, ax), result.source_mask
    draw_white_light(result, ax)
    if mask.ndim == 1:
        return ax
    if mask.any() and not mask.all():
        ny, nx = mask.shape
        style = {
            "extent": (-0.5, nx - 0.5, -0.5, ny - 0.5),
            "origin": "lower",
            "colors": ACCENT_COLOUR,
        }
        oversampled = mask.repeat(4, 0).repeat(4, 1)
        ax.contourf(oversampled, [0.5, 1.5], alpha=0.12, **style)
        ax.contour(oversampled, [0.5], linewidths=0.8, **style)
    ax.set_title("No blank sky" if mask.all() else "White light, sources tinted", fontsize="medium")
    return ax


def draw_white_light(result: SkyResult, ax: Axes) -> None:
    """Draw the white-light image of a cube, or each spectrum's brightness and role."""
    white_light, mask = compute_white_light(result), result.source_mask
    label = format_flux_label(result, "Mean flux")
    is_blank = ~mask & np.isfinite(white_light)
    scatter = robust.compute_rms(white_light[is_blank] if is_blank.any() else white_light.ravel())
    linear_width = LINEAR_RANGE_SIGMA * float(scatter) or 1.0
    if mask.ndim == 2:
        low, high = np.nanpercentile(white_light, [0.5, 99.9])
        norm = AsinhNorm(min(linear_width, (high - low) / 10) or 1.0, low, high)
        draw_map(ax, white_light, label, cmap="gray_r", norm=norm)
        set_asinh_ticks(ax.images[-1].colorbar, norm)
        return
    index = np.arange(mask.size)
    is_rejected = np.isin(index, list(result._field.sources.rejected))
    for is_selected, role, colour, marker in (
        (mask, "object", "0.6", "."),
        (~mask & ~is_rejected, "sky", AFTER_COLOUR, "o"),
        (is_rejected, "rejected", ACCENT_COLOUR, "x"),
    ):
        if is_selected.any():
            values = np.nan_to_num(white_light[is_selected])
            ax.plot(index[is_selected], values, marker, color=colour, ms=4, label=role)
    ax.set(xlabel=result._subtraction.spectrum_noun.capitalize(), ylabel=label)
    ax.legend(fontsize="small", framealpha=0.9)


def plot_variance_curve(result: SkyResult, *, ax: Axes | None = None) -> Axes:
    """Plot the variance that each component explains, and mark the last one in use.

    There is a curve for each segment. This is the slope of Figure 4 of Soto et al. (2016).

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
    >>> ax = sa.diagnostics.plot_variance_curve(result)
    """
    curves, counts = result.model.variance_curves, result.model.segment_counts
    if not curves:
        raise SkySubtractionError("Only ZAP and PCA have a variance curve.")
    ax = get_axes(ax, (5, 4))
    for curve, count in zip(curves, counts, strict=True):
        curve = curve[: max(3 * max(counts), 30)]
        curve = curve / (curve[-1] if curve.size and curve[-1] > 0 else 1)
        [line] = ax.plot(
            np.arange(1, curve.size + 1),
            curve,
            ".-",
            ms=3,
            lw=0.8,
            color=AFTER_COLOUR if len(curves) == 1 else None,
        )
        if 0 < count <= curve.size:
            ax.plot(
                count,
                curve[count - 1],
                "o",
                mfc="none",
                ms=9,
                color=ACCENT_COLOUR if len(curves) == 1 else line.get_color(),
            )
    ax.set(xlabel="Component", ylabel="Variance explained (relative)", yscale="log")
    ax.set_title(f"{sum(counts)} components in use", fontsize="medium")
    return ax


def plot_components(result: SkyResult, *, ax: Axes | None = None, most: int = 6) -> Axes:
    """Plot the largest eigenspectra, or the method's other components, one above the other.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.
    most : int
        How many to draw.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_components(result)
    """
    ax, model = get_axes(ax, (9, 4.5)), result.model
    components = model.components.value
    order = np.argsort(-np.linalg.norm(components, axis=1), kind="stable")[:most]
    for rank, i in enumerate(np.sort(order)):
        height = np.abs(components[i]).max() or 1
        ax.plot(
            model.wavelength.value, 0.55 * components[i] / height - rank, lw=0.5, color=AFTER_COLOUR
        )
    ax.set_yticks(-np.arange(order.size), np.sort(order) + 1)
    ax.set(
        xlabel=WAVELENGTH_LABEL,
        ylabel="Largest components (scaled)",
        xlim=model.wavelength.value[[0, -1]],
    )
    return ax


def plot_coefficients(result: SkyResult, component: int = 0, *, ax: Axes | None = None) -> Axes:
    """Plot how much of a component, counted from 0, each spaxel or fibre has.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.
    component : int

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_coefficients(result)
    """
    coefficients = result.coefficients
    if coefficients is None or not 0 <= component < len(coefficients):
        raise SkySubtractionError(
            f"The result has {0 if coefficients is None else len(coefficients)} components."
        )
    values, label = coefficients[component], f"Coefficient {component + 1}"
    if values.ndim == 2:
        values = np.where(np.isfinite(compute_white_light(result)), values, np.nan)
    centre = np.nanmedian(values)
    half_range = np.nanpercentile(np.abs(values - centre), 99) or 1
    limits = {"vmin": centre - half_range, "vmax": centre + half_range}
    ax = get_field_axes(result, ax)
    draw_field(result._subtraction, ax, values, label, cmap="RdBu_r", **limits)
    return ax


def plot_frame(result: SkyResult, stage: str = "after", *, ax: Axes | None = None) -> Axes:
    """Plot the spectra as an image, without their continuum and in units of the noise.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    ax : `~matplotlib.axes.Axes`, optional
        By default, those of a new figure.
    stage : {"after", "before"}
        As in `plot_spectrum`.

    Returns
    -------
    `~matplotlib.axes.Axes`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> ax = sa.diagnostics.plot_frame(result)
    """
    ax, field = get_axes(ax), result._field
    count, scale = field.native.n_spectra, field.native.encoding.scale
    index = np.arange(0, count, int(np.ceil(count / MAX_IMAGE_SIZE)))
    view = read_view(result, index)
    flux = view.get_flux(stage) / scale
    normalized = (flux - field.overview.continuum()(flux)) / (view.noise / scale)
    label = r"Residual ($\sigma$)"
    draw_spectra(ax, normalized, wavelength=view.wavelength, index=index, label=label)
    ax.set_ylabel(result._subtraction.spectrum_noun.capitalize())
    ax.set_title(view.get_title(stage), fontsize="medium")
    return ax


def plot_overview(result: SkyResult, *, figure: Figure | None = None) -> Figure:
    """Draw the verdict, the field's residuals before and after, and three maps.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    figure : `~matplotlib.figure.Figure`, optional

    Returns
    -------
    `~matplotlib.figure.Figure`

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> figure = sa.diagnostics.plot_overview(result)
    """
    figure = create_figure() if figure is None else figure
    figure.set_size_inches(12, 8)
    top, bottom = figure.subfigures(2, height_ratios=[5, 3.2], squeeze=False).flat
    for ax, stage in zip(top.subplots(2, sharex=True), ("before", "after"), strict=True):
        checks.plot_mean_residual(result, stage, ax=ax).label_outer()
    for i, draw in enumerate([plot_mask, checks.plot_removed, checks.plot_residuals]):
        draw(result, ax=bottom.add_subplot(1, 3, i + 1, projection=get_projection(result)))
    text = f"Verdict: {result.verdict}. {result.verdict.reason}"
    figure.suptitle(textwrap.fill(text, 130), parse_math=False, fontsize="medium")
    return figure
