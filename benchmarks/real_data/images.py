"""Pictures of the input, the subtracted sky and the output of a run."""

import numpy as np
from matplotlib.figure import Figure

from .dataset import flatten_spectra


def draw_run(dataset, clean, path):
    """Write a PNG with one row for each spectrum, and for a cube also the white-light images."""
    panels = {"input": dataset.flux, "subtracted sky": dataset.flux - clean, "output": clean}
    figure = Figure(figsize=(16, 9), layout="constrained")
    figure.suptitle(path.stem)
    width_ratios = [4, 1] if dataset.is_cube else [1]
    axes = figure.subplots(len(panels), len(width_ratios), width_ratios=width_ratios, squeeze=False)
    for row_axes, (title, flux) in zip(axes, panels.items(), strict=True):
        draw_image(row_axes[0], flatten_spectra(flux), title)
        if dataset.is_cube:
            draw_image(row_axes[1], np.nanmean(flux, axis=-1), "mean over channels")
    axes[-1, 0].set(xlabel="channel", ylabel="spectrum")
    figure.savefig(path, dpi=100)


def draw_image(axes, image, title):
    lower, upper = np.nanpercentile(image, [2, 95])
    mappable = axes.imshow(image, origin="lower", aspect="auto", vmin=lower, vmax=upper)
    axes.set_title(title)
    axes.figure.colorbar(mappable, ax=axes, pad=0.01)
