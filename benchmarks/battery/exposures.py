"""Whole exposures, drawn at random."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from skyaffiliate.numerics.grids import convert_air_to_vacuum

from .skies import BANDS, Sky, draw_absorption, draw_drift, draw_instrument

READ_NOISE = 4.0


@dataclass
class Exposure:
    """Arrays are (spectra, channels), in counts."""

    label: str
    shape: tuple
    wave: np.ndarray
    flux: np.ndarray
    variance: np.ndarray
    input_variance: np.ndarray | None
    sky: np.ndarray  # what should be subtracted
    source: np.ndarray
    is_good: np.ndarray  # samples without a cosmic ray, outside dim columns
    blank: np.ndarray  # spectra without a source
    is_sky: np.ndarray | None
    on_lines: np.ndarray
    faint_line: np.ndarray | None  # an undetectable line on strong OH, to be added
    state: str
    filled: bool
    outskirts: float  # source light in the faintest fifth of the field, over the sky's continuum
    is_sky_auto: bool  # the method is not told ``is_sky``
    depth: float  # counts, over those of an ordinary exposure


def draw_log_uniform(rng, low, high):
    return low * (high / low) ** rng.uniform()


def _draw_grid(rng, band):
    low, high, _ = BANDS[band]
    fwhm = (low + high) / 2 / draw_log_uniform(rng, 500, 8000)
    step = min(fwhm / rng.uniform(2.2, 4.5), (high - low) / 80)
    n = min(round(draw_log_uniform(rng, 80, 4000)), int((high - low) / step))
    return rng.uniform(low, max(high - n * step, low)) + step * np.arange(n), fwhm


def _draw_star(rng, wave, fwhm, sky, telluric):
    item = draw_absorption(rng, wave, int(np.ptp(wave) / 60), 0.08, fwhm / 2)
    solar = np.interp(wave, sky.fine, sky.solar) ** rng.uniform(0, 1.5)
    spectrum = (wave / wave.mean()) ** rng.normal(0, 2) * item * solar * telluric
    return spectrum / spectrum.mean()


def _describe_result(rng, wave, fwhm, centre=None):
    centre = rng.uniform(wave[0], wave[-1]) if centre is None else centre
    return np.exp(-0.5 * ((wave - centre) / (fwhm / 2.355 * rng.uniform(1.1, 2))) ** 2)


def _draw_images(rng, shape, kind):
    """Return (sources, spectra) surface brightnesses, in units of the usual sky continuum."""
    y, x = np.indices(shape).reshape(2, -1)
    if kind == "filled":
        return 5 * np.exp(-np.hypot(y / shape[0] - 0.5, x / shape[1] - 0.45) / 0.3)[None]
    count = {"none": 0, "sparse": 1 + y.size // 1200, "busy": 1 + y.size // 400}[kind]
    size, beta = rng.uniform(1.5, 2.8), rng.uniform(2.5, 4)
    brightest = 20 * min(y.size / 1600, 1) ** 2
    return np.array(
        [
            draw_log_uniform(rng, 0.2, brightest + 0.5)
            * (
                1
                + ((y - rng.uniform(0, shape[0])) ** 2 + (x - rng.uniform(0, shape[1])) ** 2)
                / size**2
            )
            ** -beta
            for _ in range(count)
        ]
    ).reshape(count, y.size)


def draw_base_exposure(kind, seed):
    """Return a ``"cube"``, or ``"fibres"`` of which a quarter are the rows of a slit.

    A ``"nod"`` is a cube or a slit, less an exposure in which its sources lie elsewhere. A
    ``"slit"`` has its sky in, lines that may be curved, and sky rows that are to be found.
    """
    rng = np.random.default_rng([seed, ["fibres", "cube", "nod", "slit"].index(kind)])
    band = rng.choice(list(BANDS), p=[0.1, 0.15, 0.35, 0.13, 0.14, 0.13])
    wave, fwhm = _draw_grid(rng, band)
    is_cube, is_sky = kind == "cube" or (kind == "nod" and seed % 2 == 0), None
    if is_cube:
        side = draw_log_uniform(rng, 14, 80)
        shape = tuple(int(np.clip(side * rng.uniform(0.85, 1.2), 14, 80)) for _ in range(2))
        content = rng.choice(["none", "sparse", "busy", "filled"], p=[0.1, 0.55, 0.27, 0.08])
    else:
        shape, content = (
            (round(draw_log_uniform(rng, 30, 500)),),
            rng.choice(["fibres"] * 3 + ["slit"]),
        )
    if kind in ("nod", "slit"):
        content = "sparse" if is_cube else "slit"
    n = int(np.prod(shape))
    moon = draw_log_uniform(rng, 0.5, 15) * (rng.uniform() < 0.3) * (band not in "JHK")
    depth = (
        draw_log_uniform(rng, 0.1, 1000) if rng.uniform() < 0.5 else draw_log_uniform(rng, 0.5, 3)
    )
    level = BANDS[band][2] * depth * (1 if is_cube else 3)
    sky = Sky.draw(rng, band, wave, fwhm, moon)

    errors, size = draw_instrument(rng, shape), rng.uniform(0.5, 1.5)
    shift, stretch, flat = (draw_drift(rng, errors, wave.size) * size for _ in range(3))
    skew = 0.05 + 0.015 * size * errors()[:, None].astype("f4")
    flat = 1 + flat * (0.008 if is_cube or content == "slit" else 0.02)
    position = np.indices(shape).reshape(len(shape), -1).T / shape * 2 - 1
    position = rng.uniform(-1, 1, (n, 2)) if content == "fibres" else position
    n_groups = sky.group.max() + 1
    slopes = rng.normal(0, 0.012 if content == "fibres" else 0.002, (position.shape[1], n_groups))
    true_wave, bend = wave + 0.025 * fwhm * shift, 0.0
    if kind == "slit" and rng.uniform() < 0.6:
        bend = draw_log_uniform(rng, 0.3, 10) * rng.choice([-1, 1])
        angle = rng.uniform(0, np.pi / 2)
        arc = (
            np.cos(angle) ** 2 * (1 - np.cos(position)) / (1 - np.cos(1))
            + np.sin(angle) ** 2 * position
        )
        true_wave = true_wave + bend * arc * (wave[1] - wave[0]) * wave / wave.mean()

    def observed(change=0.0, flexure=0.0):
        groups = (1 + change + position @ slopes).astype("f4")
        lines, continuum = sky(true_wave + flexure * fwhm, 0.03 * stretch, skew, groups)
        return (level * flat * (lines + continuum)).astype("f4")

    first = observed()
    mean, continuum = first.mean(axis=0), level * np.interp(wave, sky.fine, sky.continuum[1])
    height = level * np.interp(wave, sky.fine, sky.lines[1])
    sigma = np.sqrt(mean + READ_NOISE**2)
    on_lines = (height > 2 * level) & (height > 0.5 * sigma)

    telluric = draw_absorption(rng, wave, int(np.ptp(wave) / 100), 0.25, fwhm / 2)
    if is_cube:
        images = _draw_images(rng, shape, content)
    elif content == "slit":
        distance = np.abs(np.arange(n) - rng.uniform(0.3, 0.7) * n)
        images = draw_log_uniform(rng, 0.5, 30) * (1 + (distance[None] / 2.5) ** 2) ** -3
        is_sky = np.isin(np.arange(n), rng.permutation(np.flatnonzero(distance > 11))[:50])
    else:
        n_sky = min(round(draw_log_uniform(rng, 5, 50)), n // 2)
        is_sky = np.isin(np.arange(n), rng.permutation(n)[:n_sky])
        images = np.diag(0.1 * 100 ** rng.uniform(size=n))[~is_sky]
    spectra = np.zeros((len(images), wave.size))
    for spectrum, image in zip(spectra, images, strict=True):
        spectrum += level * (1 + moon / 3) * _draw_star(rng, wave, fwhm, sky, telluric)
        if rng.uniform() < 0.5:
            spectrum += (
                sigma.mean() * rng.uniform(3, 50) / image.max() * _describe_result(rng, wave, fwhm)
            )
    source = (images.T @ spectra).astype("f4")
    nodded = 0 * source
    if kind == "nod":
        throw = [round(rng.uniform(0.25, 0.4) * side) for side in shape]
        nodded = np.roll(source.reshape(*shape, -1), throw, range(len(shape))).reshape(n, -1)
    light = (source + nodded).mean(axis=1)
    if kind == "nod" and is_sky is not None:
        is_sky = light <= max(np.quantile(light, 0.15), 1e-4 * light.max())
    blank = light < max(0.1 * np.median(sigma), 0.003 * level) if is_sky is None else is_sky

    state = rng.choice(["present", "pipeline", "pair"], p=[0.55, 0.3, 0.15])
    state = {"nod": "pair", "slit": "present"}.get(kind, state)
    variance, residual = first + source + nodded + READ_NOISE**2, first
    source = source - nodded
    change, flexure = rng.uniform(-0.1, 0.1, n_groups), rng.uniform(-0.1, 0.1)
    if state == "pipeline":
        residual = first - observed(change, flexure).mean(axis=0)
    elif state == "pair":
        second = observed(change, flexure)
        residual, variance = first - second, variance + second + READ_NOISE**2
    noise = rng.standard_normal((*shape, wave.size), "f4")
    if correlated := rng.uniform() < 0.35:
        kernel = np.array([0.2, 1, 0.2]) / np.sqrt(1.08)
        for axis in range(3) if is_cube else [1]:
            noise = ndimage.correlate1d(noise, kernel, axis, mode="wrap")
    flux = residual + source + noise.reshape(n, -1) * np.sqrt(variance)
    is_good, input_variance = np.ones(flux.shape, bool), variance.copy()
    if cosmic := rng.uniform() < 0.25:
        is_good = rng.uniform(size=flux.shape) > draw_log_uniform(rng, 1e-4, 5e-3)
        flux[~is_good] += np.sqrt(variance[~is_good]) * 10 ** rng.uniform(1, 3, (~is_good).sum())
    if dim := is_cube and rng.uniform() < 0.15:
        columns = np.isin(np.arange(n) % shape[1], rng.choice(shape[1], 1 + shape[1] // 20))
        flux[columns] *= rng.uniform(0.05, 0.6)
        is_good[columns], blank = False, blank & ~columns
    factor = rng.choice([np.nan, 1, draw_log_uniform(rng, 0.3, 3)], p=[0.3, 0.45, 0.25])

    if kind == "slit":
        is_sky = blank = distance > 11

    faint_line = None
    oh = height * (np.interp(wave, sky.fine, sky.oh) > 0.5) * (wave > 6400)
    oh[:8] = oh[-8:] = 0
    peaks = np.flatnonzero((oh == ndimage.maximum_filter1d(oh, 7)) & on_lines & (oh > oh.max() / 2))
    if peaks.size:
        peak = rng.choice(peaks)
        profile = sigma[peak] * _describe_result(
            rng, wave, fwhm, wave[peak] + rng.normal(0, 0.2 * fwhm)
        )
        if is_cube:
            centre = rng.uniform(0.25, 0.75, 2) * shape
            image = 0.3 * np.exp(-np.sum((np.indices(shape).T - centre) ** 2, axis=-1).T / 5.1)
        elif kind == "slit":
            image = 0.3 * images[0] / images.max()
        else:
            image = 0.3 * ~is_sky * (rng.uniform(size=n) < rng.choice([0.3, 1]))
        faint_line = np.outer(image, profile).astype("f4")

    stated = wave + rng.normal(0, 1.2) * fwhm * (rng.uniform() < 0.4)
    if rng.uniform() < 0.5:
        stated = np.linspace(*convert_air_to_vacuum(stated[[0, -1]]), wave.size)
    extras = {"moon": moon, "correlated": correlated, "cosmic rays": cosmic, "dim columns": dim}
    extras[f"bent by {bend:.1f}"] = bend
    label = (
        f"{band} {wave[0]:.0f}-{wave[-1]:.0f} R{wave.mean() / fwhm:.0f} "
        f"{'x'.join(map(str, (*shape, wave.size)))} {content} {state} depth {depth:.3g} "
        f"variance x{factor:.2g} {', '.join(name for name, on in extras.items() if on)}"
    )
    outskirts = float(np.quantile(light, 0.2) / np.median(continuum))
    return Exposure(
        label,
        shape,
        stated,
        flux.astype("f4"),
        variance,
        None if np.isnan(factor) else input_variance * factor,
        residual,
        source,
        is_good,
        blank,
        is_sky,
        on_lines,
        faint_line,
        state,
        content == "filled",
        outskirts,
        kind == "slit",
        depth,
    )
