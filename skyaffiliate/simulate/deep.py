"""Dithered and rotated exposures of one field."""

from collections.abc import Callable, Sequence

import numpy as np

from .airglow import FWHM_PER_SIGMA, Airglow, Spectrograph
from .cubes import ERROR_RMS, SLICE_LENGTH, SLICES_PER_IFU, draw_error_maps
from .scene import Scene, add_noise
from .sources import draw_stellar_spectrum, evaluate_gaussian

Light = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
STAR_AREA = 1500  # spaxels for each star


def deep_field(
    n_exposures: int = 6,
    shape: tuple[int, int] = (60, 60),
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    dither: float = 5.0,
    rotation: float = 90.0,
    moonlight: float = 20.0,
    light: Light | None = None,
) -> list[Scene]:
    """Simulate exposures of a few stars through one image slicer, with the sky still in.

    The instrument is that of `muse_like`, and its errors are the same in each exposure. The
    airglow bands and the continuum change by 5 % between them. Each scene has its own WCS.

    Parameters
    ----------
    n_exposures : int
    shape : (int, int)
    seed : int
    wavelength : array, optional
        Ascending, in Angstrom. By default 800 channels of 1.25 Angstrom from 7000.
    dither : float
        The largest offset along each axis, in spaxels.
    rotation : float
        The degrees by which each exposure is turned from the one before.
    moonlight : float
        Counts that add to the sky's continuum of 40. Their flat field is off by 1.4 % from slice
        to slice, in a pattern that the sky lines do not share.
    light : callable, optional
        Gives the counts of further sources from the wavelengths, and the spaxels north and west
        of the field's centre. It does not change the noise that a seed draws.

    Returns
    -------
    list of Scene

    Examples
    --------
    >>> from skyaffiliate.simulate import deep_field
    >>> [scene.data.shape for scene in deep_field(2, (20, 20))]
    [(800, 20, 20), (800, 20, 20)]
    """
    rng, fwhm, continuum, read_noise = np.random.default_rng(seed), 2.5, 40.0, 4.0
    grid = 7000 + 1.25 * np.arange(800) if wavelength is None else np.asarray(wavelength, float)
    airglow = Airglow.covering(grid)
    spectrograph, error_rms = (
        Spectrograph(airglow, grid, fwhm),
        (ERROR_RMS * [fwhm, 1, 1, 1]).astype("f4"),
    )
    errors = draw_error_maps(rng, shape, "slices") * error_rms[:, None, None]
    y, x = np.indices(shape)
    ifus, slices = rng.normal(0, 0.01, (2, *shape))
    flat = 1 + ifus[y // SLICES_PER_IFU, x // SLICE_LENGTH] + slices[y, x // SLICE_LENGTH]
    positions = rng.uniform(-0.4, 0.4, (1 + np.prod(shape) // STAR_AREA, 2)) * shape
    stars = np.array(
        [10 ** rng.uniform(-0.5, 1.5) * draw_stellar_spectrum(rng, grid, fwhm) for _ in positions],
        "f4",
    )
    scenes = []
    for i in range(n_exposures):
        level, *bands = 1 + rng.normal(0, 0.05, airglow.n_bands + 1)
        lines = np.divide(bands, level).astype("f4")[:, None]
        sky = np.hstack(
            [
                spectrograph.compute_sky(part, lines)
                for part in np.array_split(errors, shape[0], axis=2)
            ]
        )
        sky = np.float32(level) * (
            continuum * sky.reshape(-1, *shape) + (moonlight * flat).astype("f4")
        )
        centre, angle = (np.array(shape) - 1) / 2 + rng.uniform(-dither, dither, 2), i * rotation
        y, x = np.indices(shape) - centre[:, None, None]
        sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
        north, west = sin * x + cos * y, cos * x - sin * y
        images = evaluate_gaussian(
            np.hypot(north - positions[:, :1, None], west - positions[:, 1:, None]),
            0,
            3.5 / FWHM_PER_SIGMA,
        )
        source = np.tensordot(stars.T, images.astype("f4"), 1)
        if light is not None:
            source += light(grid[:, None, None], north, west)
        mask = source.max(axis=0) > 0.1
        flux, variance = add_noise(rng, source, sky, read_noise)
        scenes.append(
            Scene(
                grid,
                flux,
                variance,
                sky,
                read_noise,
                mask,
                mask,
                [],
                pointing=(centre[0], centre[1], angle),
            )
        )
    return scenes
