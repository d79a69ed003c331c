"""Pairs of exposures between which the telescope has nodded."""

from collections.abc import Sequence

import numpy as np

from .airglow import Airglow, Spectrograph
from .cubes import ERROR_RMS, draw_error_maps
from .scene import Line, Scene, add_noise
from .sources import draw_stellar_spectrum, evaluate_gaussian, find_strong_sky_lines


def nod_pair(
    shape: int | tuple[int, int] = 120,
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    fwhm: float = 5.0,
    peak: float = 200.0,
    airglow_change: float = 0.05,
    flexure: float = 0.03,
) -> tuple[Scene, Scene]:
    """Simulate two exposures of one object, which the second has at another place.

    The object has an emission line on a strong sky line. Both exposures have the errors of one
    instrument, as in `muse_like`. Their difference is ``a - b``.

    Parameters
    ----------
    shape : int or (int, int)
        The rows of a slit, or the rows and columns of a cube.
    seed : int
    wavelength : array, optional
        Ascending, in Angstrom. By default the H band, in 1400 channels of 2 Angstrom.
    fwhm : float
        Line width in Angstrom.
    peak : float
        The object's continuum at its centre, in counts. The sky's is 60.
    airglow_change, flexure : float
        The rms change between the exposures: of each band and of the continuum, and of the
        wavelengths in line widths.

    Returns
    -------
    a, b : Scene

    Examples
    --------
    >>> from skyaffiliate.simulate import nod_pair
    >>> a, b = nod_pair(60)
    >>> (a - b).data.shape
    (60, 1400)
    """
    rng, is_cube, continuum, read_noise = (
        np.random.default_rng(seed),
        np.ndim(shape) == 1,
        60.0,
        4.0,
    )
    grid = 15_000 + 2.0 * np.arange(1400) if wavelength is None else np.asarray(wavelength, float)
    airglow, field = Airglow.covering(grid), np.r_[shape, 1][:2]
    spectrograph = Spectrograph(airglow, grid, fwhm)
    errors = (
        draw_error_maps(rng, tuple(field), "slices")
        * (ERROR_RMS * [fwhm, 1, 1, 1]).astype("f4")[:, None, None]
    )
    channel = rng.choice(find_strong_sky_lines(spectrograph.compute_nominal_sky()))
    line = 3 * evaluate_gaussian(grid, grid[channel], 0.6 * fwhm)
    spectrum, line_channels = (
        peak * (draw_stellar_spectrum(rng, grid, fwhm) + line),
        slice(max(channel - 6, 0), channel + 7),
    )

    def simulate_exposure(position: float) -> Scene:
        exposure_errors = errors.copy()
        exposure_errors[0, 0] += rng.normal(0, flexure * fwhm / 2**0.5)
        level, *bands = 1 + rng.normal(0, airglow_change / 2**0.5, airglow.n_bands + 1)
        lines = np.divide(bands, level).astype("f4")[:, None]
        sky = np.hstack(
            [
                spectrograph.compute_sky(part, lines)
                for part in np.array_split(exposure_errors, field[0], axis=2)
            ]
        )
        sky = np.float32(continuum * level) * sky.reshape(-1, *field)
        distance = np.linalg.norm(np.indices(tuple(field)).T - position * (field - 1), axis=-1).T
        image = (1 + np.square(distance / 3)) ** -3
        source, mask = (spectrum[:, None, None] * image).astype("f4"), image * peak > 0.1
        total = float(peak * line[line_channels].sum() * image[mask].sum())
        if is_cube:
            truth = [Line("bright", (line_channels, mask), total)]
            return Scene(
                grid, *add_noise(rng, source, sky, read_noise), sky, read_noise, mask, mask, truth
            )
        source, sky, mask = source[..., 0].T.copy(), sky[..., 0].T.copy(), mask[:, 0]
        truth = [Line("bright", (mask, line_channels), total)]
        return Scene(
            grid,
            *add_noise(rng, source, sky, read_noise),
            sky,
            read_noise,
            mask,
            mask,
            truth,
            ~mask,
        )

    return simulate_exposure(0.3), simulate_exposure(0.7)
