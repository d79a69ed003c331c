"""Decomposition of a sky spectrum into components that vary independently between exposures.

Widths of filters are in units of the lines' FWHM. The thresholds are empirical.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ..numerics.arrays import dilate_mask, smooth_triangular
from ..numerics.continuum import PenalizedSplineContinuum
from . import airglow
from .catalogue import ISOLATED_LINES, compute_temperature_derivative, encode_one_hot
from .registration import BAND_WIDTH, MAX_ATTRIBUTED_RATIO, Registration
from .sample_statistics import get_block_width

THERMAL_WAVELENGTH = 22_700  # Angstrom; beyond it, the lines are the atmosphere's thermal emission

# Separation of the lines from the continuum.
MIN_LINE_SIGMA = 5  # height of the lines from which the FWHM is measured
ERROR_FILTER_CHANNELS = 151  # wide enough for a running median to ignore the lines
CONTINUUM_ERROR = 0.03  # relative; the continuum has structure that the spline cannot follow

# Attribution of the measured flux to species.
WING_SIGMA = 0.35  # FWHM; broadens the model, since real profiles have stronger wings
O2_BAND_WIDTH = 15  # FWHM; averages over the lines of a band of O2
OH_ERROR_RATIO = 0.25  # relative error of the catalogue's strengths for OH, over that for O2
O2_LEAKAGE = 0.3  # error of O2 between its catalogued lines, relative to the band's mean flux
MIN_BLEND_FRACTION = 0.01  # of all OH under O2; bands that contribute less get no term
BLEND_TEMPERATURE_ERROR = 0.1  # relative error of the catalogue's rotational temperature

# Modes of variation.
ROTATION_TERM_COUNT = 12  # Gaussian radial basis functions of sqrt(energy)
ROTATION_TERM_SPACING = 4  # in sqrt(1/cm); sqrt(energy) is about linear in the quantum number
HOT_REFERENCE_ENERGY = 2000  # 1/cm; the pivot of the hot population's slope with energy
O2_TILT_SCALE = 100  # gives a tilt of 1 at 1 % from the central wavelength of a band

# An atomic line whose peak fraction of the flux is within this range gets a mixture of the
# catalogue's profile (for a blend) and the measured profile (for an unblended line).
MIN_UNBLENDED_FRACTION = 0.5
UNBLENDED_FRACTION_RANGE = 0.3


@dataclass(frozen=True, eq=False)
class SkyDecomposition:
    """A sky spectrum, with the modes in which it varies.

    Attributes
    ----------
    lines, continuum : ndarray, (channels,)
        Their sum is the spectrum.
    width : float
        FWHM of a line in channels.
    group_fractions : dict of ndarray
        For each mode of variation, the (groups, channels) relative changes of ``lines``.
    blend_spectra : ndarray, (groups, channels)
        The catalogue's OH within the bands of O2, which spans the error of their separation.
    aliasing_correction : ndarray, (2, channels)
        The aliasing correction to the first two derivatives of undersampled lines.
    isolated_lines : dict of ndarray
        The spectrum of each of the `ISOLATED_LINES` within the range, by display name.
    uncatalogued_lines : ndarray, (channels,)
        The part of ``lines`` that the catalogue does not explain.
    """

    lines: np.ndarray
    continuum: np.ndarray
    width: float
    group_fractions: dict[str, np.ndarray]
    blend_spectra: np.ndarray
    aliasing_correction: np.ndarray
    isolated_lines: dict[str, np.ndarray]
    uncatalogued_lines: np.ndarray

    @classmethod
    def from_unmatched(
        cls, lines: np.ndarray, continuum: np.ndarray, width: float
    ) -> SkyDecomposition:
        """Return a decomposition without modes, for a sky that does not match the catalogue."""
        no_rows = lines[None][:0]
        return cls(
            lines=lines,
            continuum=continuum,
            width=width,
            group_fractions={},
            blend_spectra=no_rows,
            aliasing_correction=no_rows,
            isolated_lines={},
            uncatalogued_lines=lines,
        )


@dataclass(frozen=True, eq=False)
class _FluxAttribution:
    """The measured line flux, attributed to species. Each array is (channels,).

    Attributes
    ----------
    oh_model, o2_model : ndarray
        The catalogue's broadened flux of OH and of O2.
    o2_band_model : ndarray
        ``o2_model``, averaged over a band.
    total_flux : ndarray
        The catalogue's flux, corrected for the measured O2 and for uncatalogued lines.
    o2_fraction : ndarray
        The fraction of ``total_flux`` that is O2.
    uncatalogued_fraction : ndarray
        The fraction of ``total_flux`` that is uncatalogued.
    uncatalogued_ratio : ndarray
        The uncatalogued flux, over the mean flux of the adjacent catalogued lines.
    epsilon : float
        A negligible flux, which keeps denominators positive.
    """

    oh_model: np.ndarray
    o2_model: np.ndarray
    o2_band_model: np.ndarray
    total_flux: np.ndarray
    o2_fraction: np.ndarray
    uncatalogued_fraction: np.ndarray
    uncatalogued_ratio: np.ndarray
    epsilon: float


def _flag_oh_lines(catalogue: np.ndarray) -> np.ndarray:
    """Return whether each row of ``catalogue`` is a line of OH."""
    return catalogue["level"] > 0


def _flag_o2_lines(catalogue: np.ndarray) -> np.ndarray:
    """Return whether each row of ``catalogue`` is a line of O2."""
    return np.char.startswith(catalogue["band"], "O2")


def _compute_model(registration: Registration, line_weights: np.ndarray) -> np.ndarray:
    """Return the catalogue's spectrum for each row of the (..., lines) ``line_weights``."""
    return line_weights.astype(np.float32) @ registration.profiles


def _compute_broadened_model(registration: Registration, line_weights: np.ndarray) -> np.ndarray:
    """Return `_compute_model`, broadened so that flux ratios are defined in the lines' wings."""
    model = _compute_model(registration, line_weights)
    return ndimage.gaussian_filter1d(model, WING_SIGMA * registration.width)


def _scale_isolated_lines(lines: np.ndarray, registration: Registration) -> Registration:
    """Return the registration with each of the `ISOLATED_LINES` as bright as it is in ``lines``.

    The registration bounds every strength, since its spectrum may have sources. A laser or an
    aurora exceeds any such bound, and ``lines`` are known to be the sky's.
    """
    bands = registration.lines["band"]
    members = encode_one_hot(bands, np.isin(bands, list(ISOLATED_LINES)))
    profiles = _compute_broadened_model(registration, members).astype(float)
    others = _compute_broadened_model(registration, ~members.any(axis=0))
    observed = ndimage.gaussian_filter1d(lines, WING_SIGMA * registration.width)
    excess = observed - MAX_ATTRIBUTED_RATIO * others
    factors = profiles @ excess.clip(0) / (np.square(profiles).sum(axis=1) + 1e-300)
    line_factors = 1 + (factors - 1).clip(0) @ members
    scaled_profiles = registration.profiles * line_factors.astype(np.float32)[:, None]
    return replace(registration, profiles=scaled_profiles.tocsr())


def _attribute_flux(lines: np.ndarray, registration: Registration) -> _FluxAttribution:
    """Attribute the difference between the measured ``lines`` and the catalogue's model.

    Within a band of O2, the fraction ``var(O2) / (var(O2) + var(OH))`` of the difference is
    attributed to O2, where ``var`` is the catalogue's error variance. Any remaining flux beyond
    `MAX_ATTRIBUTED_RATIO` times the model is uncatalogued.
    """
    width = registration.width
    is_oh = _flag_oh_lines(registration.lines)
    selections = np.array([is_oh, _flag_o2_lines(registration.lines), np.ones_like(is_oh)])
    oh_model, o2_model, total_model = _compute_broadened_model(registration, selections)
    observed = ndimage.gaussian_filter1d(lines.clip(0), WING_SIGMA * width)
    epsilon = 1e-6 * total_model.max()

    oh_band_model, o2_band_model = smooth_triangular(
        np.array([oh_model, o2_model]), O2_BAND_WIDTH * width
    )
    # This ramp rises from 0 to 1 as the band's flux of O2 goes from 2 % to 10 % of that of OH.
    band_membership = 3 * o2_band_model / (o2_band_model + 0.1 * oh_band_model + epsilon) - 0.5
    o2_variance = np.square(o2_model + O2_LEAKAGE * o2_band_model)
    oh_variance = np.square(OH_ERROR_RATIO * oh_model)
    o2_gain = band_membership.clip(0, 1) * (o2_variance / (o2_variance + oh_variance + epsilon**2))
    o2_flux = (o2_model + o2_gain * (observed - total_model)).clip(0)

    catalogued_flux = total_model - o2_model + o2_flux + epsilon
    uncatalogued_flux = (observed - MAX_ATTRIBUTED_RATIO * catalogued_flux).clip(0)
    total_flux = catalogued_flux + uncatalogued_flux
    band_flux = smooth_triangular(total_model, BAND_WIDTH * width) + epsilon
    return _FluxAttribution(
        oh_model=oh_model,
        o2_model=o2_model,
        o2_band_model=o2_band_model,
        total_flux=total_flux,
        o2_fraction=o2_flux / total_flux,
        uncatalogued_fraction=uncatalogued_flux / total_flux,
        uncatalogued_ratio=uncatalogued_flux / band_flux,
        epsilon=epsilon,
    )


def _build_variation_modes(catalogue: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (groups, lines) relative changes of each mode of OH and of the atoms."""
    is_oh = _flag_oh_lines(catalogue)
    is_isolated = np.isin(catalogue["band"], list(ISOLATED_LINES))
    is_other_atom = ~is_oh & ~_flag_o2_lines(catalogue) & ~is_isolated
    levels = encode_one_hot(catalogue["level"], is_oh)
    temperature_derivative = compute_temperature_derivative(catalogue)
    hot_fraction = catalogue["hot"]
    energy = catalogue["energy"].clip(0)
    term_offsets = np.sqrt(energy) / ROTATION_TERM_SPACING - np.arange(ROTATION_TERM_COUNT)[:, None]
    return {
        "OH": is_oh[None],
        "level": levels,
        "band": encode_one_hot(catalogue["band"], is_oh),
        "temperature": (temperature_derivative * is_oh)[None],
        "temperature of a level": levels * temperature_derivative,
        "hot": hot_fraction[None],
        "hot of a level": levels * hot_fraction,
        "energy": (hot_fraction * (np.sqrt(energy / HOT_REFERENCE_ENERGY) - 1))[None],
        "rotation": np.exp(-2 * np.square(term_offsets)) * is_oh,
        "atom": encode_one_hot(catalogue["band"], is_other_atom),
    }


def _compute_group_fractions(
    registration: Registration, attribution: _FluxAttribution
) -> dict[str, np.ndarray]:
    """Return the (groups, channels) relative changes of each mode of OH and of the atoms.

    Uncatalogued flux varies like the flux-weighted mean of the adjacent lines.
    """
    modes = _build_variation_modes(registration.lines)
    group_flux = _compute_broadened_model(registration, np.vstack(list(modes.values())))
    band_flux = smooth_triangular(group_flux, BAND_WIDTH * registration.width)
    fractions = (group_flux + attribution.uncatalogued_ratio * band_flux) / attribution.total_flux
    boundaries = np.cumsum([len(groups) for groups in modes.values()])[:-1]
    return dict(zip(modes, np.split(fractions, boundaries), strict=True))


def _compute_o2_fractions(
    registration: Registration, attribution: _FluxAttribution
) -> dict[str, np.ndarray]:
    """Return the (groups, channels) relative changes of the two modes of O2.

    Each band varies in amplitude, and in shape: with absorption, which is modelled as a tilt in
    wavelength, and with temperature.
    """
    catalogue = registration.lines
    width = registration.width
    bands = encode_one_hot(catalogue["band"], _flag_o2_lines(catalogue))
    band_flux = smooth_triangular(
        _compute_broadened_model(registration, bands), O2_BAND_WIDTH * width
    )
    amplitude_changes = band_flux / (attribution.o2_band_model + attribution.epsilon)

    central_wavelength = bands @ catalogue["wavelength"] / bands.sum(axis=1)
    tilt = bands * O2_TILT_SCALE * (catalogue["wavelength"] / central_wavelength[:, None] - 1)
    temperature = bands * (np.sqrt(compute_temperature_derivative(catalogue).clip(-1) + 1) - 1)
    shape_flux = _compute_broadened_model(registration, np.vstack([tilt, temperature]))
    o2_model = attribution.o2_model
    local_flux = smooth_triangular(o2_model, width) + 1e-4 * o2_model.max() + attribution.epsilon
    shape_changes = smooth_triangular(shape_flux, width) / local_flux
    return {
        "O2": amplitude_changes * attribution.o2_fraction,
        "shape of O2": shape_changes * attribution.o2_fraction,
    }


def _build_blend_spectra(registration: Registration, attribution: _FluxAttribution) -> np.ndarray:
    """Return the (groups, channels) errors of the OH that is blended with O2.

    Each band of OH has three: in its amplitude, its temperature and its hot population.
    """
    catalogue = registration.lines
    bands = encode_one_hot(catalogue["band"], _flag_oh_lines(catalogue))
    blended_flux = _compute_model(registration, bands) @ attribution.o2_fraction
    min_flux = MIN_BLEND_FRACTION * attribution.oh_model @ attribution.o2_fraction
    bands = bands[blended_flux > min_flux]
    temperature = BLEND_TEMPERATURE_ERROR * bands * compute_temperature_derivative(catalogue)
    line_weights = np.vstack([bands, temperature, bands * catalogue["hot"]])
    return _compute_model(registration, line_weights) * attribution.o2_fraction


def _extract_isolated_lines(
    lines: np.ndarray, registration: Registration, attribution: _FluxAttribution
) -> dict[str, np.ndarray]:
    """Return the spectrum of each of the `ISOLATED_LINES` within the range, by display name."""
    spectra = {}
    for band, display_name in ISOLATED_LINES.items():
        is_member = registration.lines["band"] == band
        if not is_member.any():
            continue
        fraction = _compute_broadened_model(registration, is_member) / attribution.total_flux
        measured_weight = np.clip(
            (fraction.max() - MIN_UNBLENDED_FRACTION) / UNBLENDED_FRACTION_RANGE, 0, 1
        )
        model = _compute_model(registration, is_member)
        spectra[display_name] = measured_weight * fraction * lines + (1 - measured_weight) * model
    return spectra


def _split_line_groups(
    lines: np.ndarray, continuum: np.ndarray, registration: Registration
) -> SkyDecomposition:
    """Return the decomposition of a sky that matches the catalogue."""
    registration = _scale_isolated_lines(lines, registration)
    attribution = _attribute_flux(lines, registration)
    group_fractions = _compute_group_fractions(registration, attribution)
    return SkyDecomposition(
        lines=lines,
        continuum=continuum,
        width=registration.width,
        group_fractions=group_fractions | _compute_o2_fractions(registration, attribution),
        blend_spectra=_build_blend_spectra(registration, attribution),
        aliasing_correction=registration.compute_aliasing_correction(lines, registration.width)[:2],
        isolated_lines=_extract_isolated_lines(lines, registration, attribution),
        uncatalogued_lines=attribution.uncatalogued_fraction * lines,
    )


def extract_lines(
    spectrum: np.ndarray, error: np.ndarray, template: airglow.SkyLineTemplate
) -> np.ndarray:
    """Return ``spectrum`` minus its continuum near the lines of ``template``, and zero elsewhere.

    The continuum is fitted with the height of the lines added to the ``error``, so that the result
    includes the lines' broad wings.
    """
    line_envelope = ndimage.maximum_filter1d(template.lines, 2 * round(template.width) + 1)
    continuum_error = np.maximum(
        ndimage.median_filter(error, ERROR_FILTER_CHANNELS),
        CONTINUUM_ERROR * np.abs(spectrum - template.height),
    )
    continuum_filter = PenalizedSplineContinuum(
        np.hypot(continuum_error, line_envelope), get_block_width(template.width, spectrum.size)
    )
    is_near_line = dilate_mask(template.lines > 0, round(template.width))
    return ((spectrum - continuum_filter(spectrum)) * is_near_line).astype(np.float32)


def decompose_sky(
    spectrum: np.ndarray, error: np.ndarray, valid_channels: np.ndarray, wavelength: np.ndarray
) -> SkyDecomposition:
    """Split a sky spectrum into its continuum, its lines, and the modes in which those vary.

    Parameters
    ----------
    spectrum, error : ndarray, (channels,)
        The sky, and its standard error.
    valid_channels : ndarray of bool, (channels,)
    wavelength : ndarray, (channels,)
        In Angstrom.
    """
    template = airglow.find_lines_in_spectrum(
        spectrum,
        error=error,
        min_height=MIN_LINE_SIGMA * error,
        valid_channels=valid_channels,
        wavelength=wavelength,
    )
    lines = extract_lines(spectrum, error, template) * valid_channels
    continuum = spectrum - lines
    if template.registration is None:
        decomposition = SkyDecomposition.from_unmatched(lines, continuum, template.width)
    else:
        decomposition = _split_line_groups(lines, continuum, template.registration)
    is_thermal = wavelength > THERMAL_WAVELENGTH
    if is_thermal.any():
        decomposition.group_fractions["thermal"] = is_thermal[None].astype(float)
    return decomposition
