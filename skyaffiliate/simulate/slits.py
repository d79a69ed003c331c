"""Long-slit scenes."""

from collections.abc import Sequence

import numpy as np

from .airglow import FWHM_PER_SIGMA, Airglow, Spectrograph
from .scene import Line, Scene, add_noise
from .sources import draw_stellar_spectrum, evaluate_gaussian, find_strong_sky_lines


def long_slit(
    n_rows: int = 200,
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    fwhm: float = 4.0,
    continuum: float = 150.0,
    peak: float = 600.0,
    size: float = 3.0,
    curvature: float = 0.0,
    tilt: float = 0.0,
    airglow: Airglow | None = None,
) -> Scene:
    """Simulate one object on a long slit, with the sky still in.

    Along the slit, wavelengths drift by 3 % of a line width, widths by 3.5 % and the illumination
    by 2 %. Each row's throughput is off by 0.4 % besides. The object has an emission line on a
    strong sky line. The sky rows are those in which it is under 0.1 % of the sky.

    Parameters
    ----------
    n_rows : int
    seed : int
    wavelength : array, optional
        Ascending, in Angstrom. By default 2048 channels from 6400 to 8400.
    fwhm, continuum, airglow
        As in `muse_like`.
    peak, size : float
        The object's continuum at its centre in counts, and its Moffat radius in rows.
    curvature, tilt : float
        The channels by which the sky lines lie further to the red in the last row than in the
        middle one, as a parabola and as a straight line. The scene's wavelengths do not say so.

    Returns
    -------
    Scene

    Examples
    --------
    >>> from skyaffiliate.simulate import long_slit
    >>> long_slit(60, curvature=2).data.shape
    (60, 2048)
    """
    rng, read_noise = np.random.default_rng(seed), 4.0
    grid = np.linspace(6400, 8400, 2048) if wavelength is None else np.asarray(wavelength, float)
    airglow, x = airglow or Airglow.covering(grid), np.linspace(-1, 1, n_rows)
    smooth = np.polynomial.legendre.legvander(x, 3)[:, 1:] * np.sqrt([3, 5, 7])
    errors = rng.normal(size=(4, 3, 3)) @ smooth.T / 3**0.5
    errors *= np.array([0.03 * fwhm, 0.035, 0.02, 0])[:, None, None]
    errors[2, 0] += rng.normal(0, 0.004, n_rows)
    errors, bands = errors.astype(np.float32), np.ones((airglow.n_bands, 1), np.float32)
    grids = grid - np.outer(curvature * x**2 + tilt * x, np.gradient(grid))
    shared = Spectrograph(airglow, grid, fwhm)
    sky = np.float32(continuum) * np.array([
        (Spectrograph(airglow, row_grid, fwhm) if curvature or tilt else shared).compute_sky(
            errors[..., [row]], bands
        )[:, 0]
        for row, row_grid in enumerate(grids)
    ])  # fmt: skip

    image = (1 + np.square((np.arange(n_rows) - rng.uniform(0.4, 0.6) * n_rows) / size)) ** -3
    channel = rng.choice(find_strong_sky_lines(shared.compute_nominal_sky()))
    line = (
        peak
        * image[:, None]
        * 2
        * evaluate_gaussian(grids, grid[channel], 1.5 * fwhm / FWHM_PER_SIGMA)
    )
    star = draw_stellar_spectrum(rng, grid, fwhm)
    source = peak * image[:, None] * [np.interp(row_grid, grid, star) for row_grid in grids] + line
    rows, channels = (np.flatnonzero(line.max(axis=axis) >= 0.02 * line.max()) for axis in (1, 0))
    region = slice(rows[0], rows[-1] + 1), slice(channels[0], channels[-1] + 1)
    mask, truth = peak * image > 1e-3 * continuum, Line("bright", region, float(line[region].sum()))
    flux, variance = add_noise(rng, source.astype(np.float32), sky, read_noise)
    return Scene(grid, flux, variance, sky, read_noise, mask, mask, [truth] * bool(peak), ~mask)
