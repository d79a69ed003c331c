"""How the lines of one exposure's sky must change to match another's mean spectrum.

The change is a sum of terms with Gaussian priors, whose scales are learned. The spectrum is cut
into cells of about half a line width, and each cell gets the fit that leaves out all cells within
a guard. A source's line is therefore not part of the sky that is subtracted from it.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import lines
from ..sky.decomposition import SkyDecomposition
from .basis import TermFamilies, build_bumps
from .mean_spectrum_fit import FitSettings, Terms, compute_line_height, fit_mean_spectrum

SETTINGS = FitSettings(
    is_cross_fitted=True,
    iteration_count=4,
    continuum_error=0.03,
    height_exponent=0.6,  # faint lines are known less well than strong ones, for their height
    inlier_sigma=2.0,
    absorption_weight=1 / 1.5,  # a source's absorption is weaker than its emission
)
MAX_BUMP_COUNT = 30  # bounds the number of terms
BUMP_LINE_WIDTHS = 8  # of line channels in each bump, so that none follows a single line
LINE_FRACTION = 0.02  # of the 99th percentile of the lines; only spaces the bumps
QUIET_SIGMA = 3  # a channel with weaker sky lines shows the noise and the sources' features
ISOLATED_PRIOR = 3  # times its own flux; wide, so that the data sets an isolated line
MAX_ISOLATED_CHANGE = 10  # times its own flux; any more is taken to be a source's
MIN_VALID_FRACTION = 0.5  # of an isolated line's flux, for it to be reported as fitted
UNFITTED_ERROR = 0.1  # relative error of lines that could not be fitted
MAX_RELATIVE_ERROR = 0.5  # bounds the error that is interpolated between faint cells

# The initial prior scales, as relative changes. The fit learns a factor on each.
GROUP_PRIORS = {"OH": 0.3, "level": 0.1, "band": 0.03, "O2": 0.5, "atom": 0.1, "thermal": 0.1}
# These changes multiply the result of the groups', so they are relative to the current estimate.
DETAIL_PRIORS = {
    "temperature": 0.03,
    "temperature of a level": 0.01,
    "hot": 0.05,
    "rotation": 0.02,
    "hot of a level": 0.02,
    "energy": 0.05,
    "shape of O2": 0.1,
}
THROUGHPUT_PRIOR = 0.02  # of a slope and a curvature in wavelength
LOCAL_FLUX_PRIOR = 0.01  # of the lines in one bump
BLEND_PRIOR = 0.2  # of the OH within the bands of O2
# The shift, width, skew and kurtosis of the profiles, per standard deviation of a line.
SHAPE_PRIORS = (0.05, 0.03, 0.005, 0.002)
SHAPE_POLYNOMIAL_COUNTS = (6, 5, 3, 2)  # in wavelength; all but the constant have half the prior
LOCAL_SHIFT_PRIOR, LOCAL_WIDTH_PRIOR = 0.02, 0.01  # of the lines in one bump
ALIASING_PRIOR = 0.5  # of the correction to the derivatives of undersampled lines


@dataclass(frozen=True, eq=False)
class ScaledLines:
    """The other exposure's ``lines``, their ``error``, and the fitted ``isolated_lines``."""

    lines: np.ndarray
    error: np.ndarray
    isolated_lines: tuple[str, ...]


def _build_group_families(
    reference: SkyDecomposition, priors: dict[str, float], sky: np.ndarray
) -> list[np.ndarray]:
    """Return the changes of ``sky`` for each mode of ``reference`` that is in ``priors``."""
    fractions = reference.group_fractions
    return [prior * sky * fractions[name] for name, prior in priors.items() if name in fractions]


def _build_shape_families(
    derivatives: np.ndarray, polynomials: np.ndarray, bumps: np.ndarray
) -> list[np.ndarray]:
    """Return the changes of the profiles: the sky's ``derivatives`` times smooth functions."""
    families = []
    for derivative, prior, polynomial_count in zip(
        derivatives, SHAPE_PRIORS, SHAPE_POLYNOMIAL_COUNTS, strict=True
    ):
        families.append(prior * derivative[None])
        families.append(prior / 2 * derivative * polynomials[1:polynomial_count])
    families.append(LOCAL_SHIFT_PRIOR * derivatives[0] * bumps)
    families.append(LOCAL_WIDTH_PRIOR * derivatives[1] * bumps)
    return families


def _build_terms(reference: SkyDecomposition, template: np.ndarray, current: np.ndarray) -> Terms:
    """Return the changes of the lines, about their first and their ``current`` estimate."""
    factor = np.abs(template).sum() / np.abs(reference.lines).sum()
    polynomials = lines.build_legendre_basis(current.size, max(SHAPE_POLYNOMIAL_COUNTS))
    polynomials = polynomials.astype(np.float32)
    derivatives = lines.compute_derivatives(current, reference.width).astype(np.float32)
    is_on_line = template > LINE_FRACTION * np.quantile(template, 0.99)
    bump_count = is_on_line.sum() / (BUMP_LINE_WIDTHS * reference.width)
    bumps = build_bumps(is_on_line, int(np.clip(bump_count, 2, MAX_BUMP_COUNT)))

    groups = [
        template[None],
        THROUGHPUT_PRIOR * polynomials[1:3] * current,
        LOCAL_FLUX_PRIOR * bumps * current,
        BLEND_PRIOR * factor * reference.blend_spectra,
        *_build_group_families(reference, GROUP_PRIORS, template),
        *_build_group_families(reference, DETAIL_PRIORS, current),
        *_build_shape_families(derivatives, polynomials, bumps),
        ALIASING_PRIOR * factor * reference.aliasing_correction,
        *(ISOLATED_PRIOR * factor * line[None] for line in reference.isolated_lines.values()),
    ]
    families = TermFamilies.from_groups([group for group in groups if len(group)])
    return Terms(
        families.terms, family=families.family, isolated_count=len(reference.isolated_lines)
    )


def fit_airglow_change(
    reference: SkyDecomposition,
    *,
    factor: float,
    mean: np.ndarray,
    noise: np.ndarray,
    valid: np.ndarray,
) -> ScaledLines:
    """Return the sky lines in ``mean``, a spectrum with sources but without the sky's continuum.

    They are ``factor * reference.lines + a @ basis``. Only the channels ``valid`` are fitted.
    """
    template = (factor * reference.lines).astype(np.float32)
    fit = fit_mean_spectrum(
        mean,
        template=template,
        build_terms=lambda sky, _: _build_terms(reference, template, sky),
        noise=noise,
        valid=valid,
        quiet=valid & (compute_line_height(template, reference.width) < QUIET_SIGMA * noise),
        line_width=reference.width,
        settings=SETTINGS,
        expected_lines=template + sum(reference.isolated_lines.values()),
    )
    if fit is None:
        return ScaledLines(template, UNFITTED_ERROR * np.abs(template), ())
    sky = fit.lines
    fitted_names = []
    first_isolated = fit.coefficients.size - len(reference.isolated_lines)
    changes = ISOLATED_PRIOR * fit.coefficients[first_isolated:]
    for (name, line), change in zip(reference.isolated_lines.items(), changes, strict=True):
        sky -= max(change - MAX_ISOLATED_CHANGE, 0) * factor * line
        if line @ valid > MIN_VALID_FRACTION * line.sum() and np.any(line > noise):
            fitted_names.append(name)
    error = fit.relative_error.clip(max=MAX_RELATIVE_ERROR) * np.abs(sky)
    return ScaledLines(sky, error.astype(np.float32), tuple(fitted_names))
