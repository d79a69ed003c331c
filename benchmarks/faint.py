"""How much is kept of lines far below detection that lie on OH lines."""

from dataclasses import replace

import numpy as np
from scipy import signal

import skyaffiliate as sa
from skyaffiliate.simulate import lamost_like, muse_like

from .common import check_target, exit_with_status, print_scores

SEEDS = range(100, 106)
HEIGHT = 0.3  # of the noise in one sample


def get_sky(scene, added=0):
    data = replace(scene, flux=scene.flux + added).data
    if scene.flux.ndim == 3:
        return sa.ZAPSkySubtractor().run(data).sky.unmasked_data[:].value
    return sa.TemplateSkySubtractor().run(data, is_sky=scene.is_sky).sky.flux.value


def build_line_on_oh(wavelength, level, noise, rng):
    """Return a line on one of the 30 strongest sky lines beyond 6800 Angstrom."""
    peaks = signal.find_peaks(level * (wavelength > 6800))[0]
    centre = rng.choice(peaks[np.argsort(level[peaks])[-30:]])
    return HEIGHT * noise[centre] * np.exp(-0.5 * ((np.arange(level.size) - centre) / 1.5) ** 2)


def measure_kept_flux(scene, before, source):
    region = source > 0.02 * source.max()
    removed = get_sky(scene, source.astype("f4")) - before
    return float(1 - removed[region].sum(dtype=float) / source[region].sum())


def main():
    measured = {"compact": [], "extended": [], "shared by fibres": []}
    for seed in SEEDS:
        rng, scene = np.random.default_rng(seed), muse_like((70, 70), seed=seed)
        level, noise = scene.sky.mean(axis=(1, 2)), np.sqrt(scene.variance.mean(axis=(1, 2)))
        before = get_sky(scene)
        for name, size in ("compact", 1.5), ("extended", 6):
            y, x = np.exp(-0.5 * ((np.arange(70) - rng.uniform(10, 60, (2, 1))) / size) ** 2)
            line = build_line_on_oh(scene.wavelength, level, noise, rng)
            measured[name].append(
                measure_kept_flux(scene, before, line[:, None, None] * np.outer(y, x))
            )
        scene = lamost_like(seed=seed)
        level, noise = scene.sky.mean(axis=0), np.sqrt(scene.variance.mean(axis=0))
        line = build_line_on_oh(scene.wavelength, level, noise, rng)
        measured["shared by fibres"].append(
            measure_kept_flux(scene, get_sky(scene), np.outer(~scene.is_sky, line))
        )
    for (name, fractions), min_value in zip(measured.items(), (0.99, 0.95, 0.97), strict=True):
        print_scores(name, {"mean": np.mean(fractions), "least": min(fractions)})
        check_target(f"{name}: flux kept", np.mean(fractions), min_value=min_value)
    exit_with_status()


if __name__ == "__main__":
    main()
