"""Adding emission lines to the data, to see how much of them a method takes for sky."""

from dataclasses import dataclass, replace
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable

from ..core import parallel
from ..core.estimate import Table
from ..core.spectra import Spectra
from ..exceptions import SkySubtractionError
from ..fitting import Field
from ..fitting.mean_sky import is_all_sky
from ..numerics import lines
from ..numerics.arrays import multiply_fortran
from ..sky import Overview
from ..sources import Inputs
from ..subtractors import SkyModel, SkyResult, SkySubtractor

KINDS = "compact", "extended", "filling"
SOURCE_SIGMAS = {"compact": 1.7, "extended": 5.0}  # sigma in spaxels
LINE_SIGMA = 0.6  # a line's sigma, over the FWHM of the sky lines
MIN_LINE_COUNT = 6  # of each kind
# Many lines in one spectrum would pass for a change of the airglow. So a spectrum gets one for
# this many sky lines, up to a limit.
SKY_LINES_PER_LINE, MAX_LINES_PER_SPECTRUM = 30, 4
RUNS_PER_KIND = 3  # if there are enough sky lines for that
MAX_CONCURRENT_RUNS = 4
OBJECTS_PER_LINE = 30  # has a compact line
MAX_FIELD_SIZE = 96  # spaxels on a side, of the part of a cube that is tried


def build_line_profile(field: Field, channel: int) -> np.ndarray:
    """Return a line whose peak is the noise; zero where it is under 2 % of that."""
    x = (np.arange(field.spectra.n_channels) - channel) / (LINE_SIGMA * field.overview.line_width)
    line = np.exp(-0.5 * x**2)
    return (field.overview.noise[channel] * line * (line > 0.02)).astype(np.float32)


def build_gaussian_image(shape: tuple[int, ...], centre: Any, sigma: float) -> np.ndarray:
    """Return a flattened Gaussian with a peak of 1; zero where it is under 2 % of that."""
    image = np.exp(-0.5 * np.sum(np.square((np.indices(shape).T - centre) / sigma), axis=-1).T)
    return (image * (image > 0.02)).ravel()


@dataclass(frozen=True, eq=False)
class Trial:
    """A copy of an exposure on one grid, which can be cleaned again with something added."""

    template: Spectra
    shape: tuple[int, ...]
    flux: np.ndarray
    variance: np.ndarray | None
    inputs: Inputs

    @classmethod
    def from_field(cls, field: Field, box: tuple[slice, ...] = (slice(None),)) -> Trial:
        """Copy the spectra within ``box``."""
        spectra, inputs = field.spectra, field.inputs
        index = np.arange(spectra.n_spectra).reshape(spectra.shape)[box]
        shape, index = index.shape, index.ravel()
        parts: dict[str, Any] = {
            "lines": inputs.lines and replace(inputs.lines, cell=inputs.lines.cell[index])
        }
        for name, selection in (
            ("source_mask", box),
            ("stack_mask", box),
            ("superflat", (slice(None), *box)),
            ("is_sky", index),
            ("throughput", index),
        ):
            parts[name] = None if (value := getattr(inputs, name)) is None else value[selection]
        return cls(
            spectra, shape, spectra.flux(index), spectra.variance(index), replace(inputs, **parts)
        )

    def run(self, method: SkySubtractor, offset: SkyModel | None, added: Any = 0.0) -> SkyResult:
        """Clean the copy plus ``added`` with its own sky, or with that of an ``offset``."""
        spectra = Spectra.from_arrays(self.template, self.flux + added, self.variance, self.shape)
        inputs = replace(
            self.inputs, auto_mask=method.auto_mask, false_alarm_rate=method.false_alarm_rate
        )
        return method._run(None, spectra, inputs, offset)  # type: ignore[arg-type]


def convert_model_units(field: Field, model: SkyModel) -> SkyModel:
    """Return an offset's model for a `Trial`, whose flux is in the field's internal unit."""
    origin = model._record.origin
    origin = replace(origin, scale=origin.scale / field.native.encoding.scale)
    return replace(model, _record=replace(model._record, origin=origin))


def _select_typical_box(mask: np.ndarray, valid: np.ndarray) -> tuple[slice, ...]:
    """Return the part of a large field that has data, and about the same share of sources."""
    starts = [np.linspace(0, max(n - MAX_FIELD_SIZE, 0), 5).astype(int) for n in mask.shape]
    boxes = [
        np.s_[y : y + MAX_FIELD_SIZE, x : x + MAX_FIELD_SIZE] for y in starts[0] for x in starts[1]
    ]
    return min(
        boxes, key=lambda box: abs(mask[box].mean() - mask[valid].mean()) - valid[box].mean()
    )


def _count_lines_per_spectrum(overview: Overview) -> int:
    """Return how many lines one spectrum may get in one run."""
    peaks = lines.find_peaks(overview.lines / overview.noise, 1, 2 * overview.line_width)
    return int(np.clip(peaks.size // SKY_LINES_PER_LINE, 1, MAX_LINES_PER_SPECTRUM))


def _select_line_channels(overview: Overview) -> np.ndarray:
    """Return the strongest sky line, or every fourth time a gap, in equal ranges of channels."""
    height = overview.lines / overview.noise
    line_count = max(RUNS_PER_KIND * _count_lines_per_spectrum(overview), MIN_LINE_COUNT)
    valid_channels, margin = np.flatnonzero(overview.valid_channels), int(2 * overview.line_width)
    valid_channels = (
        valid_channels[margin:-margin] if valid_channels.size > 4 * margin else valid_channels
    )
    parts = np.array_split(valid_channels, min(line_count, valid_channels.size))
    gaps = overview.line_envelope + overview.lines
    values = [
        part[np.argmin(gaps[part] + 1e-6 * np.abs(part - part.mean()))]
        if i % 4 == 3 or not overview.on_line[part].any()
        else part[np.argmax(height[part])]
        for i, part in enumerate(parts)
    ]
    return np.array(values)


def _build_source_image(kind: str, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return where a line of this kind lies, given the spectra that hold sources."""
    if kind == "filling":
        return np.ones(mask.size)
    if mask.ndim == 2:
        return build_gaussian_image(
            mask.shape, rng.uniform(0.2, 0.8, 2) * mask.shape, SOURCE_SIGMAS[kind]
        )
    objects = np.flatnonzero(mask) if mask.any() else np.arange(mask.size)
    if kind == "compact":
        objects = rng.permutation(objects)[: max(objects.size // OBJECTS_PER_LINE, 1)]
    return np.isin(np.arange(mask.size), objects) * 1.0


@dataclass(frozen=True, eq=False)
class _AddedLine:
    """A source of one ``kind``, with the flattened ``image`` and the spectrum ``profile``."""

    kind: str
    channel: int
    image: np.ndarray
    profile: np.ndarray

    def measure_kept_fraction(self, sky: Table, reference: Table, flux: np.ndarray) -> float:
        """Return the part of the line by which ``sky`` has not risen above ``reference``."""
        rows = np.flatnonzero(self.image)
        first, last = np.flatnonzero(self.profile)[[0, -1]]
        channels = slice(first, last + 1)
        has_data = np.isfinite(flux[rows, channels])
        added = np.outer(self.image[rows], self.profile[channels]).sum(dtype=float, where=has_data)
        change = sky(rows, channels) - reference(rows, channels)
        return 1 - change.sum(dtype=float, where=has_data) / added if added else np.nan


def _plan_runs(field: Field, channels: np.ndarray, mask: np.ndarray) -> list[list[_AddedLine]]:
    """Return the lines of each run: of one kind, and as many as do not affect each other."""
    rng = np.random.default_rng(0)
    lines_per_spectrum = _count_lines_per_spectrum(field.overview)
    is_mean_subtracted = field.is_fitted_exposure and is_all_sky(field)
    is_mean_subtracted &= not (field.sources.filled or field.inputs.lines_only)
    runs = []
    for kind in KINDS:
        added_lines = [
            _AddedLine(
                kind=kind,
                channel=channel,
                image=_build_source_image(kind, mask, rng).astype(np.float32),
                profile=build_line_profile(field, channel),
            )
            for channel in channels
        ]
        overlap = np.count_nonzero([line.image for line in added_lines], axis=0).max()
        run_count = -(-overlap // lines_per_spectrum)
        if kind == "filling" and is_mean_subtracted:
            run_count = 1  # such lines go into the mean sky, and so do not reach the fit
        runs += [added_lines[start::run_count] for start in range(run_count)]
    return runs


def _build_table(field: Field, kept: dict[tuple[str, int], float], channels: np.ndarray) -> QTable:
    """Return the fractions ``kept``, which are by kind and channel, with NaN for the missing."""
    table = QTable()
    table["wavelength"] = field.spectra.wavelength[channels] * u.AA
    table["wavelength"].info.format = ".1f"
    table["on_sky_line"] = (field.overview.lines > field.overview.noise)[channels]
    for kind in KINDS:
        table[kind] = [kept.get((kind, channel), np.nan) for channel in channels]
        table[kind].info.format = ".2f"
    return table


def measure_flux_kept(result: SkyResult) -> QTable:
    """Return the table `~skyaffiliate.SkyResult.flux_kept`.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`

    Returns
    -------
    `~astropy.table.QTable`
    """
    result._get_input()
    field, method = result._field, result.model.subtractor
    box: tuple[slice, ...] = (slice(None),)
    if field.detection and field.spectra.is_cube:
        box = _select_typical_box(result.source_mask, np.isfinite(field.detection.white))
    trial = Trial.from_field(field, box)
    offset = None if field.is_fitted_exposure else convert_model_units(field, result.model)

    def fit_sky(added_lines: list[_AddedLine]) -> Table | None:
        added: np.ndarray | float = 0.0
        if added_lines:
            images = np.array([line.image for line in added_lines])
            added = multiply_fortran(images.T, np.array([line.profile for line in added_lines]))
        try:
            return trial.run(method, offset, added)._estimate.sky
        except SkySubtractionError:  # which loses nothing, but shows nothing either
            return None

    channels = _select_line_channels(field.overview)
    runs = _plan_runs(field, channels, result.source_mask[box])
    thread_count = min(method.n_threads or parallel.count_available_cores(), MAX_CONCURRENT_RUNS)
    reference, *skies = parallel.map_in_threads(fit_sky, [[], *runs], thread_count, "Adding lines")
    kept = {
        (line.kind, line.channel): line.measure_kept_fraction(sky, reference, trial.flux)
        for added_lines, sky in zip(runs, skies, strict=True)
        if reference is not None and sky is not None
        for line in added_lines
    }
    return _build_table(field, kept, channels)
