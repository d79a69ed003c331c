"""Pooling on other instruments, and the claims of Soto et al. (2016) for their method."""

import numpy as np
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.simulate import muse_like

from .common import check_target, compute_rms, exit_with_status, print_scores

PATTERNS = [{"pattern": name} for name in ("slices", "none", "rotated", "dithered")]


def check_pooling():
    for options in [*PATTERNS, {"correlated_noise": True}]:
        scene = muse_like(seed=101, **options)
        pooled, alone = (
            score(scene, sa.ZAPSkySubtractor(pool=pool)(scene.data)) for pool in (True, False)
        )
        print_scores(f"{options}", pooled)
        print_scores("  each spaxel alone", alone)
        check_target(
            "  pooled over alone, blank", round(pooled["blank"] / alone["blank"], 2), max_value=1
        )


def check_paper_claims():
    scene = muse_like((100, 100), seed=102)
    result = sa.ZAPSkySubtractor.soto2016().run(scene.data)
    # Figure 1: the mean spectrum of an empty aperture, 1 arcsec across, against its Poisson error.
    room = ndimage.distance_transform_edt(np.pad(~scene.source_mask, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(room.argmax(), room.shape)
    aperture = np.hypot(*(np.indices(room.shape) - np.array([y, x])[:, None, None])) <= 2.5
    on, error = (
        sky_line_channels(scene.sky.mean(axis=(1, 2))),
        np.sqrt(scene.variance[:, aperture].sum(axis=1)),
    )
    for name, cube in (
        ("median sky", sa.MedianSkySubtractor()(scene.data)),
        ("soto2016", result.clean),
    ):
        ratio = compute_rms((cube.unmasked_data[:].value[:, aperture].sum(axis=1) / error)[on])
        print_scores(f"Figure 1, {name}", {"residual over Poisson error": ratio})
    check_target("Figure 1: residual over Poisson error", ratio, max_value=1.05)
    # Figure 4: about ten components in a segment.
    print("components in each segment:", result.model.segment_counts)
    check_target("Figure 4: median count", np.median(result.model.segment_counts), 5, 20)
    # Figure 5: more components remove more of a source's line.
    losses = []
    for count in 1, 10, 20, 30, 60:
        measured = score(scene, result.with_components(count).clean)
        print_scores(f"Figure 5, {count} components", measured)
        losses.append(-measured["bright_bias"])
    check_target(
        "Figure 5: smallest step in the line flux lost", np.diff(losses).min(), min_value=0
    )


if __name__ == "__main__":
    check_pooling()
    check_paper_claims()
    exit_with_status()
