"""Integral-field scenes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from .airglow import FWHM_PER_SIGMA, Airglow, Spectrograph
from .scene import Line, Scene, add_noise
from .sources import add_sources, draw_stellar_spectrum, evaluate_gaussian, find_strong_sky_lines

Pattern = Literal["slices", "rotated", "dithered", "none"]

# rms of the wavelength error (in line widths), width, flat field and skew.
ERROR_RMS = np.array([0.06 / 2.5, 0.03, 0.008, 0.015])
SLICE_LENGTH, SLICES_PER_IFU = 75, 12
# How those errors divide between an IFU, a slice and a spaxel.
ERROR_WEIGHTS = np.array([0.66, 0.66, 0.36])


def draw_error_maps(
    rng: np.random.Generator, shape: tuple[int, int], pattern: Pattern
) -> np.ndarray:
    """Return 4 x 3 maps of unit variance, flattened."""
    y, x = np.indices(shape)

    def draw_slicer_maps(angle: float, dy: float = 0, dx: float = 0) -> np.ndarray:
        sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
        row = np.rint(y * cos + x * sin + dy).astype(int)
        stack = np.rint(x * cos - y * sin + dx).astype(int) // SLICE_LENGTH
        row, stack = row - row.min(), stack - stack.min()
        ifu_errors, slice_errors = rng.normal(size=(2, 4, 3, row.max() + 1, stack.max() + 1))
        spaxel_errors = rng.normal(size=(4, 3, *shape))
        levels = [
            ifu_errors[..., row // SLICES_PER_IFU, stack],
            slice_errors[..., row, stack],
            spaxel_errors,
        ]
        return np.tensordot(ERROR_WEIGHTS, levels, 1)

    if pattern == "none":
        maps = rng.normal(size=(4, 3, *shape))
    elif pattern == "dithered":
        maps = (
            np.sum([draw_slicer_maps(90 * i, *rng.uniform(0, 12, 2)) for i in range(8)], 0) / 8**0.5
        )
    else:
        maps = draw_slicer_maps({"slices": 0, "rotated": 33}[pattern])
    return maps.reshape(4, 3, -1).astype(np.float32)


def _simulate_sky_cube(
    rng: np.random.Generator,
    spectrograph: Spectrograph,
    shape: tuple[int, int],
    pattern: Pattern,
    bands: np.ndarray,
) -> np.ndarray:
    fwhm = spectrograph.sigma * FWHM_PER_SIGMA
    error_rms = (ERROR_RMS * [fwhm, 1, 1, 1]).astype(np.float32)
    errors = draw_error_maps(rng, shape, pattern) * error_rms[:, None, None]
    position = np.indices(shape).reshape(2, -1) / np.array(shape)[:, None] - 0.5
    gradient = rng.normal(0, 0.002 * 6**0.5, (bands.size, 2)) @ position
    brightness = (bands[:, None] * (1 + gradient)).astype(np.float32)
    sky = np.empty((spectrograph.at_channels.shape[0], position.shape[1]), np.float32)
    for start in range(0, sky.shape[1], 64):
        part = slice(start, start + 64)
        sky[:, part] = spectrograph.compute_sky(errors[..., part], brightness[:, part])
    return sky.reshape(-1, *shape)


def _get_grid(wavelength: Sequence[float] | np.ndarray | None) -> np.ndarray:
    return 4750 + 1.25 * np.arange(3681) if wavelength is None else np.asarray(wavelength, float)


def muse_like(
    shape: tuple[int, int] = (150, 150),
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    fwhm: float = 2.5,
    continuum: float = 40.0,
    read_noise: float = 4.0,
    density: float = 1.0,
    pattern: Pattern = "slices",
    correlated_noise: bool = False,
    airglow: Airglow | None = None,
) -> Scene:
    """Simulate a sparse field seen through an image slicer, with the sky still in.

    Parameters
    ----------
    shape : (int, int)
        Rows and columns. A full MUSE field is (320, 320).
    seed : int
    wavelength : array, optional
        Ascending, linear or logarithmic, in Angstrom. By default 3681 channels of
        1.25 Angstrom from 4750.
    fwhm : float
        Line width in Angstrom.
    continuum, read_noise : float
        Sky continuum and read noise, in counts.
    density : float
        Number of sources, relative to a field that they cover by about 15 %.
    pattern : {"slices", "rotated", "dithered", "none"}
        How neighbouring spaxels share their errors: along rows, at 33 degrees, as the
        mean of eight turned and shifted exposures, or not at all.
    correlated_noise : bool
        Correlate neighbouring voxels by 0.37 along each axis, as resampling does.
    airglow : Airglow, optional
        By default the one that `Airglow.covering` gives.

    Returns
    -------
    Scene

    Examples
    --------
    >>> from skyaffiliate.simulate import muse_like
    >>> muse_like((20, 30), seed=1).data.shape
    (3681, 20, 30)
    """
    rng, grid = np.random.default_rng(seed), _get_grid(wavelength)
    airglow = airglow or Airglow.covering(grid)
    spectrograph = Spectrograph(airglow, grid, fwhm)
    sky = _simulate_sky_cube(rng, spectrograph, shape, pattern, np.ones(airglow.n_bands))
    sky *= continuum
    nominal, source = continuum * spectrograph.compute_nominal_sky(), np.zeros_like(sky)
    truth = add_sources(rng, source, grid, fwhm, nominal, np.sqrt(nominal + read_noise**2), density)
    flux, variance = add_noise(rng, source, sky, read_noise, correlated_noise)
    return Scene(grid, flux, variance, sky, read_noise, *truth)


def filled_field(
    shape: tuple[int, int] = (75, 75),
    *,
    seed: int = 0,
    wavelength: Sequence[float] | np.ndarray | None = None,
    fwhm: float = 2.5,
    offset_shape: tuple[int, int] | None = None,
    offset_wavelength: Sequence[float] | np.ndarray | None = None,
    offset_depth: float = 120 / 900,
    airglow_change: float = 0.05,
    n_offsets: int = 1,
) -> tuple[Scene, ...]:
    """Simulate a rotating galaxy that fills the field, and blank offset exposures.

    The instrument is that of `muse_like`. The galaxy's H-alpha lies on a strong sky line.

    Parameters
    ----------
    shape, seed, wavelength, fwhm
        As in `muse_like`.
    offset_shape, offset_wavelength : optional
        The size and grid of the offset exposures, where they differ.
    offset_depth : float
        Exposure time of an offset, relative to the galaxy's. Offsets come scaled to the
        galaxy's exposure time, as flux calibration leaves them.
    airglow_change : float
        The rms change of each airglow band between the exposures.
    n_offsets : int

    Returns
    -------
    tuple of Scene
        The galaxy, then each offset exposure.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> galaxy, offset = sa.simulate.filled_field((16, 16), wavelength=range(7000, 7400))
    >>> bool(galaxy.source_mask.all()), bool(offset.source_mask.any())
    (True, False)
    """
    rng, grid = np.random.default_rng(seed), _get_grid(wavelength)
    airglow, continuum, read_noise = Airglow.covering(grid), 40.0, 4.0
    spectrograph = Spectrograph(airglow, grid, fwhm)
    sky = continuum * _simulate_sky_cube(
        rng, spectrograph, shape, "slices", np.ones(airglow.n_bands)
    )
    nominal = continuum * spectrograph.compute_nominal_sky()

    y, x = np.indices(shape) / np.array(shape)[:, None, None] - 0.5
    radius = np.hypot(x, y / 0.8)
    targets = find_strong_sky_lines(nominal)
    target_wavelength = rng.uniform(6800, 7400) * max(np.quantile(grid, 0.3) / 7100, 1) ** (
        grid[0] > 10_000
    )
    channel = targets[np.argmin(abs(grid[targets] - target_wavelength))]
    redshift = grid[channel] / 6562.8 - 1
    stars = draw_stellar_spectrum(rng, grid, fwhm, redshift)[:, None, None]
    source = (stars * 3 * continuum * np.exp(-radius / 0.3)).astype(np.float32)
    doppler = 1 + 150 / 299792 * np.tanh(radius / 0.1) * x / (radius + 1e-3)
    peak = 30 * np.sqrt(nominal[channel]) * np.exp(-radius / 0.25)
    region = (slice(max(channel - 9, 0), channel + 10), slice(None), slice(None))
    emission = sum(
        ratio
        * peak
        * evaluate_gaussian(grid[:, None, None], rest * (1 + redshift) * doppler, 0.64 * fwhm)
        for rest, ratio in [(6562.8, 1), (6548.0, 0.1), (6583.5, 0.3), (6716.4, 0.15)]
    )
    source += emission
    lines = [Line("bright", region, float(np.asarray(emission)[region].sum()))]
    all_spaxels = np.ones(shape, bool)
    observed = add_noise(rng, source, sky, read_noise)
    scenes = [Scene(grid, *observed, sky, read_noise, all_spaxels, all_spaxels, lines)]

    shape = offset_shape or shape
    grid = grid if offset_wavelength is None else _get_grid(offset_wavelength)
    for _ in range(n_offsets):
        bands = 1 + rng.normal(0, airglow_change, airglow.n_bands)
        sky = continuum * _simulate_sky_cube(
            rng, Spectrograph(airglow, grid, fwhm), shape, "slices", bands
        )
        flux, variance = add_noise(rng, np.zeros_like(sky), sky * offset_depth, read_noise)
        flux /= offset_depth
        variance /= offset_depth**2
        no_spaxels = np.zeros(shape, bool)
        scenes.append(Scene(grid, flux, variance, sky, read_noise, no_spaxels, no_spaxels, []))
    return tuple(scenes)
