"""Run PypeIt's global sky on the frames in an .npz file. This runs in PypeIt's own environment."""

import sys
import time
from unittest import mock

import numpy as np
from astropy.coordinates import EarthLocation

# The import looks observatories up online, which the sky fit does not need.
with mock.patch.object(EarthLocation, "of_site", return_value=EarthLocation.from_geodetic(0, 0)):
    from pypeit.core.skysub import global_skysub

# The defaults of these two fail on rectified rows. Of the values tried, these fit best.
SETTINGS = {"bsp": 1.0, "pos_mask": False}


def fit_sky(flux, variance, is_sky):
    """Return the sky of a rectified (rows, channels) frame, from the rows ``is_sky``."""
    row_count, channel_count = flux.shape
    is_valid = np.isfinite(flux)
    sky = global_skysub(
        np.where(is_valid, flux, 0).T,
        (is_valid / variance).T,
        np.linspace(0, 1, channel_count)[:, None] * np.ones(row_count),
        np.ones((channel_count, row_count), bool),
        np.zeros(channel_count),
        np.full(channel_count, row_count - 1.0),
        inmask=(is_valid & is_sky[:, None]).T,
        trim_edg=(0, 0),
        **SETTINGS,
    )
    return sky.reshape(channel_count, row_count).T


if __name__ == "__main__":
    input_path, output_path = sys.argv[1:]
    arrays = dict(np.load(input_path))
    start = time.process_time()
    skies = [
        fit_sky(flux, arrays["variance"], is_sky)
        for flux, is_sky in zip(arrays["flux"], arrays["is_sky"], strict=True)
    ]
    np.savez(output_path, sky=skies, cpu_time=time.process_time() - start)
