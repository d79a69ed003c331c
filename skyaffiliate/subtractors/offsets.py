"""Transfer of a sky model from one exposure to another."""

from dataclasses import replace

import numpy as np

from ..core.blocks import Stored
from ..core.spectra import Spectra, Timing
from ..core.units import compute_flux_factor, is_proportional_to_time
from ..core.validation import validate_spectra
from ..exceptions import SkySubtractionError
from ..fitting import Field, prepare_exposure
from ..fitting.continuum_scaling import ScalePrior
from ..fitting.field import flag_source_channels
from ..fitting.offset_transfer import shift_spectra, transfer_mean_sky
from ..numerics import robust
from ..numerics.arrays import convolve_binomial, find_runs, subsample
from ..numerics.denoise import denoise_spectra
from ..numerics.grids import (
    convert_air_to_vacuum,
    convert_vacuum_to_air,
    fill_gaps,
    resample_if_needed,
    resample_spectra,
)
from ..sky.noise_model import estimate_spectrum_noise
from .learned import Learned
from .origin import Origin

MAX_STACKED_COUNT = 32_000  # spectra that are kept of several offset exposures together


def _subtract_continuum(spectrum: np.ndarray, field: Field) -> np.ndarray:
    return spectrum - field.overview.continuum()(spectrum)


def _correlate_lines(learned: Learned, wavelength: np.ndarray, field: Field) -> float:
    """Return how well the model's sky lines, at ``wavelength``, line up with the data's."""
    overview = field.overview
    level = fill_gaps(resample_spectra(learned.level, wavelength, field.spectra.wavelength, 3))
    a, b = (
        np.sqrt(convolve_binomial(_subtract_continuum(x, field)).clip(0)) * overview.valid_channels
        for x in (level, overview.median_spectrum)
    )
    return float(np.corrcoef(a, b)[0, 1]) if a.any() and b.any() else 0.0


def _convert_medium(learned: Learned, origin: Origin, field: Field) -> np.ndarray:
    """Return the model's wavelengths in the data's medium; if that is unknown, by the lines."""
    wavelength, medium = learned.wavelength, field.native.medium
    candidates = [wavelength, convert_air_to_vacuum(wavelength), convert_vacuum_to_air(wavelength)]
    if origin.lines_in and field.overview.has_sky_lines:
        matches = [_correlate_lines(learned, candidate, field) for candidate in candidates]
        if max(matches) > matches[0] + 0.02:
            return candidates[int(np.argmax(matches))]
    if not (medium and origin.medium) or medium == origin.medium or origin.lines_in:
        return wavelength
    return candidates[1 if medium == "vacuum" else 2]


def _check_coverage(wavelength: np.ndarray, field: Field) -> None:
    required = field.spectra.wavelength[field.overview.valid_channels]
    # The tolerance is the step between air and vacuum, plus a channel.
    tolerance = 3e-4 * required[[0, -1]] + np.diff(wavelength)[[0, -1]]
    if wavelength[0] > required[0] + tolerance[0] or wavelength[-1] < required[-1] - tolerance[1]:
        raise SkySubtractionError(
            f"The sky model covers {wavelength[0]:.1f}-{wavelength[-1]:.1f} Angstrom, but the "
            f"data needs {required[0]:.1f}-{required[-1]:.1f}. Cut the data to that range."
        )


def _get_scale_prior(offset_seconds: float, offset_unit: str, data: Spectra) -> ScalePrior:
    """Return what the units and the exposure times say of the scale."""
    kinds, ratio = (
        {is_proportional_to_time(offset_unit), is_proportional_to_time(data.unit)},
        data.timing.seconds / offset_seconds,
    )
    if False in kinds or np.isnan(ratio):
        return ScalePrior()
    return ScalePrior(ratio, True in kinds or ratio == 1, "the ratio of the exposure times")


def _interpolate_in_time(learned: Learned, timing: Timing, remarks: list[str]) -> Learned:
    """Return the model of several exposures with its level interpolated in time."""
    if "epochs" not in learned.values or np.isnan(timing.middle) or timing.may_be_date:
        return learned
    times = learned.values["epochs"]
    weights = np.array(
        [np.interp(timing.middle, times, indicator) for indicator in np.eye(times.size)]
    )
    remarks.append(
        f"In order of time, the offsets have the weights {', '.join(f'{w:.2f}' for w in weights)}."
    )
    return replace(learned, level=learned.level + weights @ learned.curves["epochs"])


def transfer_model(
    learned: Learned, origin: Origin, field: Field, keep_grid: bool
) -> tuple[Learned, Field]:
    """Return the model for another exposure, and that exposure with its source lines protected."""
    spectra, overview = field.spectra, field.overview
    grid, wavelength = spectra.wavelength, _convert_medium(learned, origin, field)
    _check_coverage(wavelength, field)
    # A few weak lines need not show beside a bright source, so a given state is accepted.
    is_state_known = field.inputs.sky_state == "present"
    if (
        origin.lines_in
        and not is_state_known
        and (overview.state != "present" or _correlate_lines(learned, wavelength, field) < 0.3)
    ):
        raise SkySubtractionError(
            "The sky lines of the model are not in the data. Is the data already subtracted, or "
            "are its wavelengths shifted? If neither, give sky_state='present' "
            "(--sky-state present)."
        )
    if (
        overview.has_sky_lines
        and not origin.lines_in
        and overview.on_line.sum() > 20 * overview.line_width
    ):
        raise SkySubtractionError(
            "data has sky_state='present' and sky lines, but offset_sky or the model has none."
        )
    if "deep" in learned.curves:
        level, error = learned.curves["deep"]
        learned = replace(learned, level=level, curves=learned.curves | {"error": error})
    unit_factor = compute_flux_factor(origin.unit, spectra.unit, wavelength) * (
        origin.scale / field.native.encoding.scale
    )
    learned = learned.with_spectra(lambda curve: curve * unit_factor)
    learned = _interpolate_in_time(learned, field.native.timing, field.remarks)
    scale_prior = _get_scale_prior(
        float(learned.values.get("seconds", np.nan)), origin.unit, field.native
    )
    if field.inputs.offset_scale is not None:
        scale_prior = ScalePrior(field.inputs.offset_scale, True, "as given by offset_scale")
    offset_level, error = (
        resample_if_needed(learned.level, wavelength, grid),
        learned.curves.get("error"),
    )
    if error is None:
        error = estimate_spectrum_noise(offset_level)
    else:
        error = resample_if_needed(error, wavelength, grid).clip(1e-3 * np.median(error))
    transferred = transfer_mean_sky(offset_level, error, origin.lines_in, scale_prior, field)
    field.notes.extend(transferred.warnings)
    field.remarks.extend(transferred.log_messages)
    level, factor, new_curves = (
        transferred.level,
        transferred.continuum_factor,
        {"kept": transferred.unsubtracted_mean, "error": transferred.error},
    )
    if keep_grid:
        level = factor * learned.level + resample_if_needed(
            level - factor * offset_level, grid, wavelength
        )
        grid = wavelength
    learned = learned.with_spectra(
        lambda curve: transferred.line_factor * resample_if_needed(curve, wavelength, grid)
    )
    if not keep_grid and np.abs(transferred.shift).max() > 0.1 * overview.line_width:
        learned = learned.with_spectra(lambda curve: shift_spectra(curve, transferred.shift))
    curves = learned.curves | new_curves if "error" in learned.curves else learned.curves
    learned = replace(learned, wavelength=grid, level=level, curves=curves).with_spectra(np.asarray)
    protect = np.vstack(
        [field.inputs.protect, spectra.wavelength[find_runs(flag_source_channels(field))]]
    )
    return learned, replace(field, inputs=replace(field.inputs, protect=protect))


def stack_exposures(fields: list[Field]) -> Field:
    """Return several blank exposures as one, on the first one's grid and at their mean sky."""
    first = fields[0]
    grid, is_cube = first.spectra.wavelength, first.native.is_cube
    if any(exposure.native.is_cube != is_cube for exposure in fields):
        raise SkySubtractionError(
            f"offset_sky must be all cubes or all fibre frames; got the shapes "
            f"{[exposure.native.shape for exposure in fields]}."
        )
    parts: list[np.ndarray] = []
    levels: list[np.ndarray] = []
    for exposure in fields:
        if exposure.sources.refusal:
            raise SkySubtractionError(exposure.sources.refusal)
        spectra = exposure.spectra
        level = fill_gaps(robust.compute_clipped_mean(exposure.sky_sample(4000)[1], 5))
        wavelength = _convert_medium(
            Learned(spectra.wavelength, level), Origin.from_field(exposure), first
        )
        _check_coverage(wavelength, first)
        width = spectra.n_spectra // spectra.shape[0]
        rows = np.sort(
            subsample(
                np.arange(spectra.shape[0]), max(MAX_STACKED_COUNT // len(fields) // width, 8), 8
            )
        )
        index = (rows[:, None] * width + np.arange(width)).ravel()
        flux = spectra.flux(index)
        flux[~np.isin(index, exposure.sources.sky_index)] = np.nan
        unit_factor = compute_flux_factor(spectra.unit, first.spectra.unit, grid)
        unit_factor *= exposure.native.encoding.scale / first.native.encoding.scale
        level, flux = (
            resample_if_needed(x, wavelength, grid) * np.float32(unit_factor) for x in (level, flux)
        )
        # Exposures of unequal length are brought to the first one's, by their levels if need be.
        scale = _get_scale_prior(
            exposure.native.timing.seconds, exposure.native.unit, first.native
        ).factor
        if (
            scale is None
            and levels
            and first.overview.has_sky_lines
            and is_proportional_to_time(spectra.unit) is not False
        ):
            scale = first.overview.average_continuum(levels[0]) / first.overview.average_continuum(
                level
            )
            scale = scale if abs(np.log(abs(scale))) > 0.2 else None
        scale = float(scale or 1)
        levels.append(level * scale)
        parts.append(((flux - level) * scale).reshape(rows.size, width, -1))
    width = max(part.shape[1] for part in parts)
    parts = [
        np.pad(p, ((0, 0), (0, width - p.shape[1]), (0, 0)), constant_values=np.nan) for p in parts
    ]
    flux = (np.concatenate(parts) + np.mean(levels, axis=0)) * first.native.encoding.scale
    native = first.native
    stack = Spectra(
        Stored(flux if is_cube else flux[:, 0]), grid, unit=native.unit, medium=native.medium
    )
    stack = validate_spectra(
        replace(
            stack, n_threads=native.n_threads, block_size=native.block_size, timing=native.timing
        )
    )
    stack = stack.with_input_files(
        *(file for exposure in fields for file in exposure.native.backing.files)
    )
    is_empty = np.isnan(flux).all(axis=-1).reshape(stack.shape)
    field = prepare_exposure(
        stack,
        replace(
            first.inputs,
            source_mask=is_empty,
            is_sky=None,
            throughput=None,
            positions=None,
            groups=None,
            lines=None,
        ),
    )
    times = np.array([exposure.native.timing.middle for exposure in fields])
    # One exposure of a series can start exactly at midnight; several have only their dates.
    has_only_dates = sum(exposure.native.timing.may_be_date for exposure in fields) > 1
    if has_only_dates or not np.all(np.diff(np.sort(times)) > 0):
        return field
    changes = (levels - np.mean(levels, axis=0)) * native.encoding.scale / stack.encoding.scale
    error = field.overview.noise / np.sqrt(
        min(4000, *(exposure.sources.sky_index.size for exposure in fields))
    )
    return replace(
        field,
        epochs=(
            np.sort(times),
            denoise_spectra(changes[np.argsort(times)], error, field.overview.line_width),
        ),
    )
