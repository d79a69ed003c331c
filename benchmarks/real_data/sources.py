"""Synthetic sources for real data: two emission lines on sky lines, and flat continua."""

from dataclasses import dataclass

import numpy as np
from scipy import signal

FAINT_LINE = "faint_line"
LINE_SIGNAL_TO_NOISE = {FAINT_LINE: 5, "bright_line": 100}  # of a matched filter
CONTINUUM = "continuum"
CONTINUUM_FACTORS = (1, 3)  # times the reference level; the objects alternate
MINIMUM_CONTINUUM_LEVEL = 2  # times the noise: the reference level where the sky is faint or absent
PROFILE_RADIUS = 2.2  # sigma; a wider profile would hold out too many spectra of a short slit
MINIMUM_SOURCE_COUNT = 3  # one of each kind
MAXIMUM_SOURCE_COUNT = 14  # more would make the field more crowded than the observation's
MAXIMUM_HELD_OUT_FRACTION = 1 / 3  # of the blank spectra; the rest must suffice for the sky
LINE_FWHM_RANGE = (3, 20)  # channels; excludes single-channel spikes and blended bands
EDGE_FRACTION = 0.04  # of the channels at either end, which receive no line
FWHM_TO_SIGMA = 1 / 2.3548


@dataclass(frozen=True)
class Source:
    """A source whose flux in the spectra ``indices`` is ``profile[:, None] * spectrum``."""

    kind: str
    indices: np.ndarray
    profile: np.ndarray
    spectrum: np.ndarray

    @property
    def flux(self):
        return self.profile[:, None] * self.spectrum


def choose_profiles(is_available, sigma):
    """Return the flat indices and Gaussian profiles of sources that do not overlap.

    Each lies wholly in ``is_available``, which has the spatial shape. The choice is seeded.
    """
    positions = np.indices(is_available.shape).reshape(is_available.ndim, -1).T
    radius = PROFILE_RADIUS * sigma
    margin = int(radius)
    is_interior = np.all(
        (positions >= margin) & (positions < np.array(is_available.shape) - margin), axis=1
    )
    is_free = is_available.ravel().copy()
    maximum_held_out_count = MAXIMUM_HELD_OUT_FRACTION * is_free.sum()
    profiles = []
    for centre in np.random.default_rng(0).permutation(np.flatnonzero(is_free & is_interior)):
        distance = np.linalg.norm(positions - positions[centre], axis=1)
        indices = np.flatnonzero(distance <= radius)
        if not is_free[indices].all():
            continue
        is_over_limit = (len(profiles) + 1) * indices.size > maximum_held_out_count
        if len(profiles) >= (MINIMUM_SOURCE_COUNT if is_over_limit else MAXIMUM_SOURCE_COUNT):
            break
        is_free[indices] = False
        profile = np.exp(-0.5 * (distance[indices] / sigma) ** 2) if sigma else np.ones(1)
        profiles.append((indices, profile))
    if len(profiles) < MINIMUM_SOURCE_COUNT:
        raise ValueError(
            f"is_available has room for {len(profiles)} sources of sigma={sigma}; "
            f"expected at least {MINIMUM_SOURCE_COUNT}"
        )
    return profiles


def make_line_shapes(line_height, is_valid):
    """Return Gaussians of the position and width of the two highest sky lines in ``is_valid``.

    If ``line_height`` is None, they are at one and two thirds of the valid channels.
    """
    channels = np.arange(is_valid.size)
    if line_height is None:
        centres = np.quantile(channels[is_valid], [1 / 3, 2 / 3], method="nearest")
        widths = np.full(2, LINE_FWHM_RANGE[0])
    else:
        peaks = signal.find_peaks(line_height, distance=2 * LINE_FWHM_RANGE[1])[0]
        is_interior = np.abs(peaks / channels.size - 0.5) < 0.5 - EDGE_FRACTION
        peaks = peaks[is_interior & is_valid[peaks]]
        centres = peaks[np.argsort(-line_height[peaks])[:2]]
        widths = np.clip(signal.peak_widths(line_height, centres)[0], *LINE_FWHM_RANGE)
    return np.exp(-0.5 * ((channels - centres[:, None]) / (FWHM_TO_SIGMA * widths[:, None])) ** 2)


def make_sources(profiles, *, noise, sky_level, line_height):
    """Return a faint line, a bright line, and a continuum for each remaining profile."""
    line_profiles = profiles[: len(LINE_SIGNAL_TO_NOISE)]
    line_indices = np.concatenate([indices for indices, _ in line_profiles])
    shapes = make_line_shapes(line_height, np.isfinite(noise[line_indices]).all(axis=0))
    sources = []
    for kind, (indices, profile), shape in zip(
        LINE_SIGNAL_TO_NOISE, line_profiles, shapes, strict=True
    ):
        unit_signal_to_noise = np.sqrt(np.nansum((profile[:, None] * shape / noise[indices]) ** 2))
        spectrum = LINE_SIGNAL_TO_NOISE[kind] / unit_signal_to_noise * shape
        sources.append(Source(kind=kind, indices=indices, profile=profile, spectrum=spectrum))
    for number, (indices, profile) in enumerate(profiles[len(line_profiles) :]):
        reference_level = max(sky_level, MINIMUM_CONTINUUM_LEVEL * np.nanmedian(noise[indices]))
        level = CONTINUUM_FACTORS[number % len(CONTINUUM_FACTORS)] * reference_level
        spectrum = np.full(noise.shape[1], level)
        sources.append(Source(kind=CONTINUUM, indices=indices, profile=profile, spectrum=spectrum))
    return sources


def render_sources(sources, shape):
    """Return the flux of all ``sources`` in an array of (spectrum_count, channel_count)."""
    flux = np.zeros(shape)
    for source in sources:
        flux[source.indices] += source.flux
    return flux
