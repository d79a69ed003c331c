"""Random exposures that each have one feature which misleads the choice of sky spectra."""

from dataclasses import replace
from itertools import count

import numpy as np
from scipy import ndimage

from .exposures import READ_NOISE, draw_base_exposure, draw_log_uniform

SEED_STRIDE = 100_001  # between the draws that are tried; odd, since odd seeds give a nodded slit
LINE_SIGMA = 1.5  # channels
QUIET_HALF_WIDTH = 8  # channels without a sky line on either side of a line between them


def draw_base(kind, seed, is_suitable=lambda exposure: True):
    """Return the first exposure that has blank spectra, no dim column, and its sky or a nod's."""
    for attempt in count():
        exposure = draw_base_exposure(kind, seed + SEED_STRIDE * (attempt + 1))
        has_sky = exposure.state == "present" or kind == "nod"
        is_plain = not exposure.filled and "dim columns" not in exposure.label
        if has_sky and is_plain and is_suitable(exposure):
            return exposure


def rebuild(exposure, label, *, sky, source=None):
    """Return ``exposure`` with another sky and source, and its noise rescaled to them."""
    source = exposure.source if source is None else source
    variance = ((sky + source).clip(0) + READ_NOISE**2).astype("f4")
    ratio = variance / exposure.variance
    noise = (exposure.flux - exposure.sky - exposure.source) * np.sqrt(ratio)
    return replace(
        exposure,
        label=f"{exposure.label}; {label}",
        flux=(sky + source + noise).astype("f4"),
        variance=variance,
        input_variance=None if exposure.input_variance is None else exposure.input_variance * ratio,
        sky=sky.astype("f4"),
        source=source.astype("f4"),
    )


def scale_spectra(exposure, label, throughput):
    factor = throughput.reshape(-1, 1)
    return rebuild(exposure, label, sky=exposure.sky * factor, source=exposure.source * factor)


def draw_dark(seed, rng):
    """Unilluminated or vignetted rows at the ends of a slit, or at the edges of a cube."""
    exposure = draw_base("cube" if seed % 2 else "slit", seed)
    row_count = exposure.shape[0]
    rows = np.indices(exposure.shape)[0].ravel()
    first, last = np.rint(rng.uniform(0.02, 0.15, 2) * row_count)
    is_dark = (rows < first) | (rows >= row_count - last)
    transmission = rng.choice([0.001, rng.uniform(0.1, 0.9)])
    exposure = scale_spectra(
        exposure, f"dark at {transmission:.2g}", np.where(is_dark, transmission, 1)
    )
    return replace(
        exposure,
        is_good=exposure.is_good & ~is_dark[:, None],
        blank=exposure.blank & ~is_dark,
    )


def draw_unflat(seed, rng):
    """Fibres or rows without a flat field."""
    exposure = draw_base("fibres" if seed % 2 else "slit", seed)
    scatter = draw_log_uniform(rng, 0.02, 0.15)
    position = np.linspace(-1, 1, len(exposure.flux))
    throughput = np.exp(rng.normal(0, scatter * (1 if seed % 2 else 0.2), position.size))
    throughput *= 1 - rng.uniform(0, 0.25) * position**2
    return scale_spectra(exposure, f"no flat, {scatter:.2g}", throughput)


def find_quiet_channels(exposure):
    """Return the channels that are far from the ends, and from any line of the sky."""
    sky = exposure.variance[exposure.blank].mean(axis=0)
    width = 2 * QUIET_HALF_WIDTH + 1
    excess = ndimage.maximum_filter1d(sky, width) - ndimage.minimum_filter1d(sky, 5 * width)
    is_quiet = excess < np.sqrt(sky)
    is_quiet[:width] = is_quiet[-width:] = False
    return np.flatnonzero(is_quiet)


def build_line(exposure, channel):
    """Return a line whose peak is the noise."""
    noise = np.sqrt(np.median(exposure.variance[exposure.blank, channel]))
    return noise * np.exp(-0.5 * ((np.arange(exposure.wave.size) - channel) / LINE_SIGMA) ** 2)


def draw_line_source(seed, rng):
    """A line without continuum, on or off a sky line, in a slit whose sky rows are to be found."""
    kind = "nod" if seed % 4 == 0 else "slit"
    exposure = draw_base(kind, seed, lambda exposure: len(exposure.shape) == 1)
    channels = np.arange(QUIET_HALF_WIDTH, exposure.wave.size - QUIET_HALF_WIDTH)
    is_on_line = exposure.on_lines[channels]
    channel = rng.choice(channels[is_on_line] if seed % 3 and is_on_line.any() else channels)
    rows = np.arange(len(exposure.flux))
    profile = np.exp(-0.5 * ((rows - rng.choice(rows[exposure.blank])) / 2) ** 2)
    peak = draw_log_uniform(rng, 0.5, 100)
    return replace(
        exposure,
        label=f"{exposure.label}; line of {peak:.2g} sigma",
        faint_line=np.outer(peak * profile, build_line(exposure, channel)).astype("f4"),
        is_sky_auto=True,
    )


def draw_nebula(seed, rng):
    """A line between the sky lines that covers the field, and varies across it by a half."""
    exposure = draw_base(
        "cube" if seed % 2 else "slit", seed, lambda exposure: find_quiet_channels(exposure).size
    )
    position = np.indices(exposure.shape)[0].ravel() / exposure.shape[0]
    image = 1 + 0.5 * np.sin(2 * np.pi * (rng.uniform(1, 3) * position + rng.uniform()))
    peak = draw_log_uniform(rng, 3, 50)
    line = build_line(exposure, rng.choice(find_quiet_channels(exposure)))
    return replace(
        exposure,
        label=f"{exposure.label}; nebula of {peak:.2g} sigma",
        faint_line=np.outer(peak * image, line).astype("f4"),
    )


def draw_background(seed, rng):
    """A continuum that slopes along a slit, or has a step at any row."""
    exposure = draw_base("slit", seed)
    position = np.linspace(-1, 1, len(exposure.flux))
    profile = position if seed % 2 else np.sign(position - rng.uniform(-0.7, 0.7))
    fraction = draw_log_uniform(rng, 0.01, 0.15) * rng.choice([-1, 1])
    change = fraction * np.quantile(exposure.sky, 0.1) * profile[:, None]
    label = f"{'slope' if seed % 2 else 'step'} of {fraction:.2g}"
    return rebuild(exposure, label, sky=exposure.sky + change)


def draw_bad_pixels(seed, rng):
    """Four to nine sky fibres, with tracks of cosmic rays and cold pixels that are not flagged."""
    exposure = draw_base("fibres", seed, lambda exposure: " fibres " in exposure.label)
    sky_index = rng.permutation(np.flatnonzero(exposure.is_sky))[: rng.integers(4, 10)]
    is_sky = np.isin(np.arange(len(exposure.flux)), sky_index)
    flux, is_good = exposure.flux.copy(), exposure.is_good.copy()
    for _ in range(1 + sky_index.size * exposure.wave.size // 300):
        start = rng.integers(exposure.wave.size)
        track = rng.choice(sky_index), slice(start, start + rng.integers(1, 5))
        sigma = draw_log_uniform(rng, 5, 300) * rng.choice([1, -0.1], p=[0.8, 0.2])
        flux[track] += sigma * np.sqrt(exposure.variance[track])
        is_good[track] = False
    return replace(
        exposure,
        label=f"{exposure.label}; bad pixels in {sky_index.size} sky fibres",
        flux=flux,
        is_good=is_good,
        is_sky=is_sky,
        blank=is_sky,
    )


HAZARDS = {
    "dark": draw_dark,
    "unflat": draw_unflat,
    "emitter": draw_line_source,
    "nebula": draw_nebula,
    "background": draw_background,
    "bad_pixels": draw_bad_pixels,
}


def draw_exposure(kind, seed):
    """Return an exposure of one of `HAZARDS`, or of one of the kinds of `draw`."""
    if kind not in HAZARDS:
        return draw_base_exposure(kind, seed)
    return HAZARDS[kind](seed, np.random.default_rng([seed, list(HAZARDS).index(kind)]))
