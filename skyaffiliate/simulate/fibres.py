"""Multi-fibre scenes."""

from collections.abc import Sequence

import numpy as np

from .airglow import FWHM_PER_SIGMA, Airglow, Spectrograph
from .scene import Line, Scene, add_noise
from .sources import draw_stellar_spectrum, evaluate_gaussian, find_strong_sky_lines


def lamost_like(
    n_fibres: int = 250,
    n_sky: int = 10,
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    fwhm: float = 4.0,
    continuum: float = 150.0,
    read_noise: float = 4.0,
    throughput_scatter: float = 0.02,
    sky_broadening: float = 0.0,
    own_grids: bool = False,
    objects: np.ndarray | None = None,
    airglow: Airglow | None = None,
) -> Scene:
    """Simulate a multi-fibre exposure with the sky still in.

    Wavelengths are off by 3 % of a line width, and widths by 3.5 %: half of the variance is
    smooth along the slit, and half is each fibre's own. Airglow bands change by 1.2 % across
    the plate. Objects are 0.07 to 7 times the sky continuum, and half of them have an
    emission line on a strong sky line.

    Parameters
    ----------
    n_fibres, n_sky : int
        All fibres, and those among them that see only sky.
    seed : int
    wavelength : array, optional
        Ascending, in Angstrom. By default 4096 channels from 5700 to 9000.
    fwhm, continuum, read_noise, airglow
        As in `muse_like`.
    throughput_scatter : float
        The rms of the fibres' throughput.
    sky_broadening : float
        The fraction by which lines are broader in the sky fibres.
    own_grids : bool
        Shift each fibre's grid by up to two channels.
    objects : ndarray, (objects, channels), optional
        Spectra to use in turn, each with a median of 1, instead of simulated stars.

    Returns
    -------
    Scene

    Examples
    --------
    >>> from skyaffiliate.simulate import lamost_like
    >>> scene = lamost_like(40, 5)
    >>> scene.data.shape, int(scene.is_sky.sum())
    ((40, 4096), 5)
    """
    rng = np.random.default_rng(seed)
    grid = np.linspace(5700, 9000, 4096) if wavelength is None else np.asarray(wavelength, float)
    airglow = airglow or Airglow.covering(grid)
    is_sky = np.zeros(n_fibres, bool)
    is_sky[
        [rng.choice(part) for part in np.array_split(np.arange(n_fibres), n_sky or 1)][:n_sky]
    ] = True

    along_slit = np.polynomial.legendre.legvander(np.linspace(-1, 1, n_fibres), 3)[:, 1:] * np.sqrt(
        [3, 5, 7]
    )
    errors = rng.normal(size=(4, 3, 3)) @ along_slit.T / 3**0.5 + rng.normal(size=(4, 3, n_fibres))
    errors *= np.array([0.03 * fwhm, 0.035, throughput_scatter, 0])[:, None, None] / 2**0.5
    errors[1, 0, is_sky] += sky_broadening / 0.873  # the first drift term is 0.873 everywhere
    x, y = rng.uniform(-1, 1, (2, n_fibres)) * 3**0.5
    across_plate = np.stack([x, y, x * y]) / 3**0.5
    bands = (1 + rng.normal(0, 0.012, (airglow.n_bands, 3)) @ across_plate).astype(np.float32)
    errors, shared = errors.astype(np.float32), Spectrograph(airglow, grid, fwhm)

    grids = grid + rng.uniform(-2, 2, (n_fibres, 1)) * np.gradient(grid) * own_grids
    sky = np.empty(grids.shape, np.float32)
    step = 1 if own_grids else 64
    for i in range(0, n_fibres, step):
        spectrograph = Spectrograph(airglow, grids[i], fwhm) if own_grids else shared
        sky[i : i + step] = (
            continuum
            * spectrograph.compute_sky(errors[..., i : i + step], bands[:, i : i + step]).T
        )

    source, lines, targets = (
        np.zeros_like(sky),
        [],
        find_strong_sky_lines(shared.compute_nominal_sky()),
    )
    for count, i in enumerate(np.flatnonzero(~is_sky).tolist()):
        shape = (
            draw_stellar_spectrum(rng, grids[i], fwhm)
            if objects is None
            else objects[count % len(objects)]
        )
        source[i] = continuum * 0.07 * 100 ** rng.uniform() * shape
        if count % 2:
            channel, sigma = rng.choice(targets), fwhm / FWHM_PER_SIGMA * rng.uniform(1.2, 2.2)
            profile = evaluate_gaussian(
                grids[i], grid[channel] + rng.uniform(-0.4, 0.4) * fwhm, sigma
            )
            region = np.flatnonzero(profile > 0.02)
            profile *= rng.uniform(10, 60) * np.sqrt(
                sky[i, channel] + source[i, channel] + read_noise**2
            )
            source[i] += profile
            lines.append(
                Line("bright", (i, slice(region[0], region[-1] + 1)), float(profile[region].sum()))
            )
    flux, variance = add_noise(rng, source, sky, read_noise)
    return Scene(
        grids if own_grids else grid,
        flux,
        variance,
        sky,
        read_noise,
        ~is_sky,
        ~is_sky,
        lines,
        is_sky,
    )
