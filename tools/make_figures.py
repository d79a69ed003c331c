"""Redraw the pictures in docs/_static. Those of real data need ``SKYAFFILIATE_DATA``."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import astropy.units as u
import numpy as np
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure

import skyaffiliate as sa

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "docs/_static"
WAVELENGTH_LABEL = "Wavelength (Å)"
BEFORE_COLOUR, AFTER_COLOUR = "#e69f00", "#0060a8"


def save_figure(figure, name):
    figure.savefig(OUTPUT_DIRECTORY / name, dpi=90)


def clean_real_file(pattern, **options):
    """Return the wavelengths, and the flux before and after; the spectral axis is last."""
    path = min(Path(os.environ["SKYAFFILIATE_DATA"]).glob(pattern))
    exposure = sa.read(path)
    before, after = (x.to_spectrum() for x in (exposure, sa.subtract_sky(exposure, **options)))
    axis = before.spectral_axis_index
    arrays = (np.moveaxis(x.flux.value, axis, -1) for x in (before, after))
    return before.spectral_axis.to_value(u.AA), *arrays


def draw_real_frame(pattern, name, row_label, limits):
    """Draw a frame before and after, with one stretch about each image's background."""
    wavelength, before, after = clean_real_file(pattern, is_sky="auto")
    channels = (wavelength > limits[0]) & (wavelength < limits[1])
    before, after = before[:, channels], after[:, channels]
    noise = 1.5 * np.nanmedian(np.abs(after - np.nanmedian(after)))
    norm = AsinhNorm(4 * noise, -4 * noise, np.nanquantile(before, 0.999))
    figure = Figure((10, 5), layout="constrained")
    extent = *wavelength[channels][[0, -1]], -0.5, len(before) - 0.5
    for ax, image, title in zip(
        figure.subplots(2, sharex=True), (before, after), ("Before", "After"), strict=True
    ):
        ax.imshow(image, "gray_r", norm, aspect="auto", origin="lower", extent=extent)
        ax.set(title=title, xlabel=WAVELENGTH_LABEL, ylabel=row_label, xlim=limits)
        ax.label_outer()
    figure.savefig(OUTPUT_DIRECTORY / name, dpi=90, pil_kwargs={"quality": 85})


def draw_real_cube():
    wavelength, before, after = clean_real_file("cubes/koala_pox4_grid_*")
    brightness = np.nan_to_num(after).mean(axis=-1)
    low, high = np.quantile(brightness, [0.7, 0.8])
    is_outskirts = (brightness > low) & (brightness < high)
    figure = Figure((10, 4.5), layout="constrained")
    axes = figure.subplots(2, 2, width_ratios=[1, 2], sharex="col")
    sky_line = np.nanmedian(before, axis=(0, 1)).argmax()
    norm = AsinhNorm(100, -100, np.nanmax(before[..., sky_line]))
    rows = zip(
        axes, (before, after), ("Before", "After"), (BEFORE_COLOUR, AFTER_COLOUR), strict=True
    )
    for (image_axes, spectrum_axes), cube, title, colour in rows:
        image_axes.imshow(cube[..., sky_line], "gray_r", norm, origin="lower")
        image_axes.set_title(f"{title}, at {wavelength[sky_line]:.0f} Å")
        spectrum_axes.plot(wavelength, np.nanmean(cube[is_outskirts], axis=0), color=colour, lw=0.7)
        spectrum_axes.set(title=f"{title}, in the galaxy's outskirts", ylabel="Counts")
    axes[1, 1].set_xlabel(WAVELENGTH_LABEL)
    save_figure(figure, "real_cube.png")


def draw_terms():
    """Draw the mean sky of a simulated frame, and its strongest terms of each kind."""
    scene = sa.simulate.lamost_like(120, 30, wavelength=np.linspace(7700, 8050, 440))
    model = sa.TemplateSkySubtractor().fit(scene.data, is_sky=scene.is_sky)
    components, is_flux = model.components.value, model.learned.values["is_flux"]
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots(3, sharex=True)
    curves = model.level.value[None], components[is_flux][:2], components[~is_flux][:2]
    titles = "The level", "Flux terms: they change line strengths", "Shape terms: they add no flux"
    for ax, rows, title in zip(axes, curves, titles, strict=True):
        ax.plot(scene.wavelength, rows.T, lw=0.9)
        ax.set(title=title, ylabel="Counts", xlabel=WAVELENGTH_LABEL)
        ax.label_outer()
    save_figure(figure, "terms.png")


def draw_cross_fitting():
    """Draw a line on a sky line, as a projection and as the cross-fitted estimator leave it."""
    scene = sa.simulate.muse_like((30, 30), wavelength=7700 + 1.25 * np.arange(240), density=0)
    sky = scene.sky[:, 15, 15]
    peak = 60 + sky[60:180].argmax()
    line = 250 * np.exp(-0.5 * ((np.arange(sky.size) - peak) / 1.4) ** 2)
    image = np.exp(-np.square(np.indices((30, 30)) - 15).sum(axis=0) / 18)
    data = replace(scene, flux=(scene.flux + line[:, None, None] * image).astype("f4")).data
    figure = Figure((9, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(scene.wavelength, sky, color="0.4", lw=0.9)
    top.axvspan(*scene.wavelength[[peak - 9, peak + 9]], color=BEFORE_COLOUR, alpha=0.3)
    top.set(
        title="The sky's flux in the shaded range is predicted from outside it", ylabel="Counts"
    )
    methods = {
        "Projection (zap2)": sa.ZAPSkySubtractor.zap2(),
        "Cross-fitted": sa.ZAPSkySubtractor(),
    }
    for (name, method), colour in zip(methods.items(), (BEFORE_COLOUR, AFTER_COLOUR), strict=True):
        clean = method(data).unmasked_data[:, 14:17, 14:17].value
        bottom.plot(scene.wavelength, clean.mean(axis=(1, 2)), color=colour, label=name)
    bottom.plot(scene.wavelength, line * image[14:17, 14:17].mean(), "k:", label="The source")
    bottom.set(title="So a source's line there is kept", xlabel=WAVELENGTH_LABEL, ylabel="Counts")
    bottom.legend()
    save_figure(figure, "cross_fitting.png")


def main():
    warnings.simplefilter("ignore", sa.SkySubtractionWarning)
    result = sa.ZAPSkySubtractor().run(sa.simulate.muse_like((100, 150), seed=2).data)
    result.plot().savefig(OUTPUT_DIRECTORY / "overview.png", dpi=80)
    draw_terms()
    draw_cross_fitting()
    draw_real_cube()
    draw_real_frame("fibres/koala/koala_10mar*", "real_fibres.jpg", "Fibre", (6450, 8100))
    draw_real_frame("slits/alfosc_*", "real_slit.jpg", "Row", (5400, 8900))


if __name__ == "__main__":
    main()
