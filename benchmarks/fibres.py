"""The fibre methods on the LAMOST-like scene, and their speed beside pydl and scikit-learn."""

import warnings

import numpy as np
from pydl.pydlutils.bspline import iterfit
from sklearn.decomposition import non_negative_factorization

import skyaffiliate as sa
from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.numerics import nmf, splines
from skyaffiliate.simulate import lamost_like

from .common import (
    average_scores,
    check_target,
    compute_rms,
    exit_with_status,
    measure_best_time,
    print_scores,
)

METHODS = {
    "median": sa.MedianSkySubtractor(),
    "bspline": sa.BSplineSkySubtractor(),
    "bspline, 2-D": sa.BSplineSkySubtractor(slit_degree=2),
    "zhang2016, alpha 1.5": sa.NMFSkySubtractor.zhang2016(alpha=1.5, beta=6),
    "zhang2016": sa.NMFSkySubtractor.zhang2016(),
    "pca, sky fibres only": sa.PCASkySubtractor(n_training=0),
    "zap": sa.ZAPSkySubtractor(),
    "nmf": sa.NMFSkySubtractor(),
    "pca": sa.PCASkySubtractor(),
    "template": sa.TemplateSkySubtractor(),
}


def scored(scene, method):
    result = method.run(scene.data, is_sky=scene.is_sky)
    z = (result.clean.flux.value - scene.source) / np.sqrt(result.uncertainty.array)
    on = sky_line_channels(scene.sky.mean(axis=0))
    return score(scene, result.clean) | {
        "z_on": compute_rms(z[:, on]),
        "z_between": compute_rms(z[:, ~on]),
    }


def check_accuracy():
    scenes = [lamost_like(seed=seed) for seed in range(100, 106)]
    mean = average_scores([score(s, s.flux - s.flux[s.is_sky].mean(axis=0)) for s in scenes])
    print_scores("mean of the sky fibres", mean)
    measured = {
        name: average_scores([scored(scene, method) for scene in scenes])
        for name, method in METHODS.items()
    }
    for name, scores in measured.items():
        print_scores(name, scores)
    check_target("template: sky error", measured["template"]["on_lines"], max_value=0.33)
    for name, max_value, bias in ("template", 0.25, 0.01), ("nmf", 0.6, 0.02), ("pca", 0.6, 0.02):
        check_target(
            f"{name}: sky error over the mean's",
            measured[name]["on_lines"] / mean["on_lines"],
            max_value=max_value,
        )
        check_target(f"{name}: line bias", measured[name]["bright_bias"], -bias, bias)
        for key in "z_on", "z_between":
            check_target(f"{name}: error over uncertainty, {key}", measured[name][key], 0.95, 1.05)


def check_spline_speed():
    scene = lamost_like(seed=100, own_grids=True)
    wavelength, flux = scene.wavelength[scene.is_sky], scene.flux[scene.is_sky]
    weights, knots = (
        1 / scene.variance[scene.is_sky],
        np.linspace(wavelength.min(), wavelength.max(), 2900),
    )
    skies = {}

    def actual():
        fit = splines.SplineFit(wavelength, knots, np.ones((len(flux), 1)))
        skies["mine"] = splines.evaluate_splines(
            knots, fit.solve(flux, weights)[0], scene.wavelength
        )[0]

    def baseline():
        spline, _ = iterfit(
            wavelength.ravel(),
            flux.ravel().astype(float),
            invvar=weights.ravel().astype(float),
            bkpt=knots.copy(),
            maxiter=0,
        )
        skies["theirs"] = np.array([spline.value(row)[0] for row in scene.wavelength])

    seconds = {"skyaffiliate": measure_best_time(actual), "pydl": measure_best_time(baseline, 1)}
    data = scene.data
    seconds["whole subtractor"] = measure_best_time(
        lambda: METHODS["bspline"](data, is_sky=scene.is_sky)
    )
    print_scores("B-spline, seconds", seconds)
    difference = ((skies["mine"] - skies["theirs"]) / np.sqrt(scene.variance))[:, 20:-20]
    check_target("B-spline: difference from pydl, sigma", compute_rms(difference), max_value=0.01)
    check_target(
        "B-spline: speed over pydl's", seconds["pydl"] / seconds["skyaffiliate"], min_value=10
    )


def check_nmf_speed():
    scene = lamost_like(150, 150, seed=100)
    x = np.ascontiguousarray(scene.flux[:, scene.sky.mean(axis=0) > 250].T)
    start, measured = nmf.initialize_factors(x, 15, 0), {}

    def baseline():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            measured["w"], measured["h"], _ = non_negative_factorization(
                x, *(a.copy() for a in start), n_components=15, init="custom", solver="mu",
                beta_loss="kullback-leibler", tol=0, max_iter=2000,
            )  # fmt: skip

    their_seconds, cost = (
        measure_best_time(baseline),
        nmf.compute_cost(x, measured["w"], measured["h"]),
    )
    for steps in range(50, 3001, 50):
        if nmf.factorise_matrix(x, *start, max_iter=steps, tol=0, momentum=True).costs[-1] <= cost:
            break
    seconds = measure_best_time(
        lambda: nmf.factorise_matrix(x, *start, max_iter=steps, tol=0, momentum=True)
    )
    print_scores(
        "NMF to one cost, seconds",
        {"skyaffiliate": seconds, "steps": steps, "scikit-learn": their_seconds},
    )
    check_target("NMF: speed over scikit-learn's", their_seconds / seconds, min_value=2)


def check_scaling():
    scenes = [lamost_like(n, n // 25, seed=100) for n in (250, 1000, 5000)]
    for name in "template", "nmf", "pca", "bspline", "zhang2016", "median":
        seconds = {
            len(scene.flux): measure_best_time(
                lambda s=scene, m=METHODS[name]: m(s.data, is_sky=s.is_sky), 2
            )
            for scene in scenes
        }
        print_scores(f"{name}, seconds", seconds)
        check_target(
            f"{name}: time for 20 times the fibres", seconds[5000] / seconds[250], max_value=22
        )


if __name__ == "__main__":
    check_accuracy()
    check_spline_speed()
    check_nmf_speed()
    check_scaling()
    exit_with_status()
