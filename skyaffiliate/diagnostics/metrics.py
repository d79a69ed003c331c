"""Scores against simulated truth."""

import numpy as np
from scipy import ndimage
lazy from spectral_cube import SpectralCube
lazy from specutils import Spectrum

lazy from ..simulate import Scene

APERTURE_SIZE = 5


def sky_line_channels(sky: np.ndarray) -> np.ndarray:
    """Return where a sky spectrum exceeds 3 times its 301-channel running median.

    Parameters
    ----------
    sky : ndarray

    Returns
    -------
    ndarray of bool

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.diagnostics.sky_line_channels(frame.sky[0]).shape
    (300,)
    """
    return sky > 3 * ndimage.median_filter(sky, 301)


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values), dtype=float))) if values.size else np.nan


def _sum_apertures(cube: np.ndarray) -> np.ndarray:
    n, ny, nx = cube.shape[0], cube.shape[1] // APERTURE_SIZE, cube.shape[2] // APERTURE_SIZE
    tiles = cube[:, : ny * APERTURE_SIZE, : nx * APERTURE_SIZE].reshape(
        n, ny, APERTURE_SIZE, nx, APERTURE_SIZE
    )
    return tiles.sum(axis=(2, 4))


def score(scene: Scene, clean: SpectralCube | Spectrum | np.ndarray) -> dict[str, float]:
    """Score a cleaned exposure against the truth.

    Parameters
    ----------
    scene : `~skyaffiliate.simulate.Scene`
    clean : cube, spectra or ndarray
        ``scene.data`` or ``scene.flux`` with the sky removed.

    Returns
    -------
    dict
        Sky errors are the rms of (subtracted sky - true sky) / noise. For a cube they
        are ``blank``, ``under_sources`` and ``aperture`` (5x5 spaxels) on the sky lines;
        for a fibre frame, ``on_lines`` in the object fibres. Both have
        ``between_lines``. ``bright_bias`` and ``faint_bias`` are the mean relative flux
        errors of source lines that lie on sky lines. A fibre frame also has ``e``, the
        mean variance of the cleaned object spectra (Zhang et al. 2016).

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> clean = sa.subtract_sky(frame.data, is_sky=frame.is_sky)
    >>> sa.diagnostics.score(frame, clean)["on_lines"] < 1
    True
    """
    if not isinstance(clean, np.ndarray):
        clean = clean.flux if hasattr(clean, "flux") else clean.unmasked_data[:]
    error = scene.flux - scene.sky
    error -= np.asarray(clean)
    if error.ndim == 3:
        is_on_line = sky_line_channels(scene.sky.mean(axis=(1, 2)))
        relative = error[is_on_line] / np.sqrt(scene.variance[is_on_line])
        quiet_channels = np.flatnonzero(~is_on_line)[::5]
        scores = {
            "blank": _compute_rms(relative[:, ~scene.source_mask]),
            "under_sources": _compute_rms(relative[:, scene.source_mask]),
            "aperture": _compute_rms(
                _sum_apertures(error[is_on_line])
                / np.sqrt(_sum_apertures(scene.variance[is_on_line]))
            ),
            "between_lines": _compute_rms(
                error[quiet_channels] / np.sqrt(scene.variance[quiet_channels])
            ),
        }
    else:
        objects = scene.source_mask
        is_on_line = np.array([sky_line_channels(sky) for sky in scene.sky[objects]])
        relative = (error / np.sqrt(scene.variance))[objects]
        scores = {
            "on_lines": _compute_rms(relative[is_on_line]),
            "between_lines": _compute_rms(relative[~is_on_line]),
            "e": float(np.asarray(clean)[objects].var(axis=1).mean()),
        }
    for kind in ("bright", "faint"):
        bias = [-error[x.region].sum() / x.flux for x in scene.lines if x.kind == kind]
        if bias:
            scores[f"{kind}_bias"] = float(np.mean(bias))
    return scores
