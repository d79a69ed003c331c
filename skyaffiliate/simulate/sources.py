"""Stars, galaxies and line emitters."""

import numpy as np
from scipy import ndimage, signal

from .airglow import FWHM_PER_SIGMA
from .scene import Line

# H-beta, Mg b, Na D, H-alpha and the Ca triplet, in Angstrom.
ABSORPTION = np.array([4861.3, 5172.7, 5183.6, 5890.0, 5895.9, 6562.8, 8498.0, 8542.1, 8662.1])


def evaluate_gaussian(
    x: np.ndarray, centre: float | np.ndarray, sigma: float | np.ndarray
) -> np.ndarray:
    """Return a Gaussian of height 1."""
    return np.exp(-0.5 * ((x - centre) / sigma) ** 2)


def draw_stellar_spectrum(
    rng: np.random.Generator, wavelength: np.ndarray, fwhm: float, redshift: float = 0.0
) -> np.ndarray:
    """Return a tilted, curved continuum near 1, with absorption lines."""
    x = 2 * (wavelength - wavelength.min()) / np.ptp(wavelength) - 1
    spectrum = np.exp(rng.normal(0, 0.3) * x - rng.uniform(0, 0.3) * x**2)
    sigma = np.hypot(fwhm / FWHM_PER_SIGMA, rng.uniform(1, 3))
    for centre in ABSORPTION * (1 + redshift + rng.normal(0, 2e-4)):
        spectrum *= 1 - rng.uniform(0.1, 0.4) * evaluate_gaussian(wavelength, centre, sigma)
    return spectrum


def find_strong_sky_lines(sky: np.ndarray) -> np.ndarray:
    """Return the channels where the sky peaks at over 5 times its continuum."""
    peaks = signal.find_peaks(sky, height=5 * ndimage.median_filter(sky, 301))[0]
    peaks = peaks[(peaks > 10) & (peaks < sky.size - 10)]
    return peaks if peaks.size else np.arange(sky.size // 4, 3 * sky.size // 4)


def add_sources(
    rng: np.random.Generator,
    cube: np.ndarray,
    wavelength: np.ndarray,
    fwhm: float,
    sky: np.ndarray,
    noise: np.ndarray,
    density: float,
) -> tuple[np.ndarray, np.ndarray, list[Line]]:
    """Add a sparse field of sources to ``cube``.

    Returns the mask of all sources, the mask of their continuum (above 0.1 sigma a
    voxel), and their emission lines, each of which lies on a strong sky line.
    """
    _, ny, nx = cube.shape
    y, x = np.ogrid[:ny, :nx]
    typical_noise = np.median(noise)
    white_light, has_line, lines = np.zeros((ny, nx)), np.zeros((ny, nx), bool), []
    targets, channels = find_strong_sky_lines(sky), np.arange(wavelength.size)

    def find_box(image: np.ndarray, level: float) -> tuple[slice, ...]:
        return (ndimage.find_objects((image >= min(level, image.max())).astype(int)))[0]

    def add_continuum(image: np.ndarray, redshift: float) -> None:
        box = find_box(image, 1e-3 * typical_noise)
        spectrum = draw_stellar_spectrum(rng, wavelength, fwhm, redshift).astype(np.float32)
        cube[:, *box] += spectrum[:, None, None] * image[box].astype(np.float32)
        white_light[:] += image

    def add_line(image: np.ndarray, kind: str) -> None:
        channel = rng.choice(targets)
        peak = rng.uniform(10, 60) if kind == "bright" else rng.uniform(1.5, 3)
        step = np.gradient(wavelength)[channel]
        sigma = fwhm / FWHM_PER_SIGMA * rng.uniform(1.2, 2.2) / step
        profile = (
            noise[channel] * peak * evaluate_gaussian(channels, channel + rng.uniform(-1, 1), sigma)
        )
        line_box = find_box(profile, 1e-5 * profile.max()) + find_box(image, 1e-5)
        cube[line_box] += profile[line_box[0], None, None] * image[line_box[1:]]
        region = find_box(profile, 0.02 * profile.max()) + find_box(image, 0.05)
        lines.append(Line(kind, region, profile[region[0]].sum() * image[region[1:]].sum()))
        has_line[:] |= peak * image > 0.5

    def draw_radii(per_150x150: int) -> list[np.ndarray]:
        count = int(np.ceil(density * per_150x150 * ny * nx / 150**2))
        centres = 2 + rng.random((count, 2)) * [ny - 5, nx - 5]
        return [np.hypot(y - cy, x - cx) for cy, cx in centres]

    for r in draw_radii(5):
        add_continuum(typical_noise * 10 ** rng.uniform(0, 1.7) * (1 + (r / 3.0) ** 2) ** -3.5, 0)
    for r in draw_radii(10):
        image = np.exp(1 - np.hypot(r / rng.uniform(1.2, 2.2), 1))
        add_continuum(typical_noise * 10 ** rng.uniform(-0.3, 0.8) * image, rng.uniform(0.05, 0.6))
        add_line(image, "bright")
    for kind, count in [("bright", 6), ("faint", 24)]:
        for r in draw_radii(count):
            add_line(evaluate_gaussian(r, 0, rng.uniform(1.4, 2.0)), kind)
    continuum = white_light > 0.1 * typical_noise
    return continuum | has_line, continuum, lines
