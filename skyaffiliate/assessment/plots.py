"""Pictures of a subtraction that need only its input and its output."""

from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib.colors import AsinhNorm

from ..core.blocks import Block
from ..core.plotting import (
    ACCENT_COLOUR,
    AFTER_COLOUR,
    MAX_IMAGE_SIZE,
    Panel,
    draw_map,
    draw_spectra,
)
from ..numerics import robust
from ..numerics.arrays import fill_nan
from .line_maps import fit_typical_sky
from .subtraction import Decomposition, Subtraction

COLOUR_QUANTILES = 0.001, 0.999
RESIDUAL_RANGE = 0.8, 2  # the least that a map of residuals covers


def _select_image_rows(subtraction: Subtraction) -> np.ndarray:
    count = subtraction.spectra.n_spectra
    return np.arange(0, count, int(np.ceil(count / MAX_IMAGE_SIZE)))


def _draw_rows(subtraction: Subtraction, ax: Any, values: np.ndarray, **options: Any) -> None:
    index, wavelength = _select_image_rows(subtraction), subtraction.spectra.wavelength
    draw_spectra(ax, values, wavelength=wavelength, index=index, **options)
    ax.set_ylabel(subtraction.spectrum_noun.capitalize())


def draw_sky(subtraction: Subtraction, *, ax: Any) -> None:
    """Draw what was removed from each spectrum."""
    sky = subtraction.read_sky(_select_image_rows(subtraction))
    sky = fill_nan(sky) * np.float64(subtraction.native.encoding.scale)
    low, high = np.quantile(sky, COLOUR_QUANTILES)
    width = np.median(np.abs(sky)) or high - low or 1
    norm = AsinhNorm(width, low, max(high, low + width))
    _draw_rows(subtraction, ax, sky, label="Removed flux", cmap="magma", norm=norm)
    set_asinh_ticks(ax.collections[-1].colorbar, norm)


def set_asinh_ticks(colorbar: Any, norm: Any) -> None:
    """Give a colour bar evenly spaced ticks, whose labels cannot overlap."""
    ticks = norm.inverse(np.linspace(0.05, 0.95, 5))
    colorbar.set_ticks(ticks, labels=[f"{float(f'{tick:.2g}'):g}" for tick in ticks])
    colorbar.minorticks_off()


def draw_sky_deviations(subtraction: Subtraction, *, ax: Any) -> None:
    """Draw what was removed, less the typical sky in each spectrum's throughput and profile."""
    overview, index = subtraction.overview, _select_image_rows(subtraction)
    features = Decomposition.from_flux(subtraction.read_sky(index), overview).features
    deviations = fit_typical_sky(subtraction, features, np.arange(index.size)).deviations
    _draw_rows(subtraction, ax, deviations / overview.noise, label=r"Deviation ($\sigma$)")


def draw_output(subtraction: Subtraction, *, ax: Any) -> None:
    """Draw the output without its continuum, in units of the noise."""
    overview, index = subtraction.overview, _select_image_rows(subtraction)
    clean = subtraction.spectra.flux(index) - subtraction.read_sky(index)
    features = Decomposition.from_flux(clean, overview).features
    _draw_rows(subtraction, ax, features / overview.noise, label=r"Output ($\sigma$)")


def draw_field(
    subtraction: Subtraction, ax: Any, values: np.ndarray, label: str, **options: Any
) -> None:
    """Draw a value for each spectrum: as an image with ``options``, or against the index."""
    if subtraction.spectra.is_cube:
        draw_map(ax, np.reshape(values, subtraction.spectra.shape), label, **options)
    else:
        ax.plot(values, ".", ms=4, color=AFTER_COLOUR)
        ax.set(xlabel=subtraction.spectrum_noun.capitalize(), ylabel=label)


def draw_removed_level(subtraction: Subtraction, label: str = "Removed flux", *, ax: Any) -> None:
    """Draw the mean flux that each spectrum has lost."""
    weights = subtraction.overview.valid_channels

    def measure_block(block: Block) -> np.ndarray:
        sky = np.where(np.isnan(block.read()), np.nan, subtraction.read_sky(block.index))
        return robust.compute_mean(sky.T, weights)

    level = np.concatenate(list(subtraction.spectra.map(measure_block)))
    level = level * np.float64(subtraction.native.encoding.scale)
    low, high = np.nanquantile(level, COLOUR_QUANTILES)
    draw_field(subtraction, ax, level, label, vmin=low, vmax=high)


def draw_residuals(subtraction: Subtraction, quality: Any, *, ax: Any) -> None:
    """Draw the column ``residual`` of the table ``quality``, and mark a frame's bad spectra."""
    residual, is_bad = np.asarray(quality["residual"]), np.asarray(quality["is_bad"])
    high = max(np.quantile(np.nan_to_num(residual), COLOUR_QUANTILES[1]), RESIDUAL_RANGE[1])
    label = "Residual on sky lines (noise)"
    draw_field(subtraction, ax, residual, label, cmap="magma_r", vmin=RESIDUAL_RANGE[0], vmax=high)
    if not subtraction.spectra.is_cube:
        ax.axhline(1, color="k", lw=0.6)
        ax.plot(np.flatnonzero(is_bad), residual[is_bad], "x", ms=5, color=ACCENT_COLOUR)


def build_panels(subtraction: Subtraction, quality: Any) -> list[Panel]:
    """Return the pictures that every report has."""
    noun, spectra = subtraction.spectrum_noun, subtraction.native
    wcs = spectra.celestial() if spectra.is_cube and spectra.celestial else None
    residual_caption = "Good is near 1 everywhere."
    panels = [
        Panel(
            "The light that was removed",
            "Good is even, or shows the instrument. It shows no source.",
            partial(draw_removed_level, subtraction),
            wcs,
        )
    ]
    if not spectra.is_cube:
        residual_caption += f" A cross marks a bad {noun}."
        caption = f"Good has the same lines in every {noun}, and no trace of an object."
        panels.append(Panel("The subtracted sky", caption, partial(draw_sky, subtraction)))
    return [
        *panels,
        Panel(
            f"How the sky differs between {noun}s",
            "Good has structure only on the sky lines. A spot elsewhere is a source's lost line.",
            partial(draw_sky_deviations, subtraction),
        ),
        Panel(
            "The output, without its continuum",
            "Good is noise, and the sources' own lines. A stripe on a sky line is a residual.",
            partial(draw_output, subtraction),
        ),
        Panel("Residuals", residual_caption, partial(draw_residuals, subtraction, quality), wcs),
    ]
