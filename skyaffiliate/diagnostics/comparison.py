"""Judging methods on data whose truth is unknown."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable

from .. import subtractors as methods
from ..containers.types import (
    DataLike,
    MaskLike,
    OffsetLike,
    PositionsLike,
    RangesLike,
    SkyIndexLike,
    ThroughputLike,
    UncertaintyLike,
)
from ..core import parallel
from ..core.units import convert_to_angstrom
from ..exceptions import SkySubtractionError
from ..fitting import Field
from ..numerics import lines, robust
from ..subtractors import SkyResult, SkySubtractor
from ..subtractors.keywords import State, collect_inputs, expand_docstring
from ..subtractors.parts import split_own_offset
from .injection import Trial, convert_model_units

LINE_PEAKS = {"bright": 20.0, "faint": 3.0}  # of the injected lines, in sigma
MIN_RESIDUAL, MAX_KEPT_FRACTION = 0.9, 1.05  # a residual, and a kept flux, that need a note
COLUMNS = (
    "method", "residual", "residual_spread", "bright_kept", "bright_spread", "faint_kept",
    "faint_spread", "time", "note",
)  # fmt: skip


def _list_default_methods(is_cube: bool) -> dict[str, SkySubtractor]:
    zap = {"zap": methods.ZAPSkySubtractor()}
    fibres = {
        "template": methods.TemplateSkySubtractor(),
        "pca": methods.PCASkySubtractor(),
        "nmf": methods.NMFSkySubtractor(),
        "bspline": methods.BSplineSkySubtractor(),
    }
    selected = zap | {"zap2": methods.ZAPSkySubtractor.zap2()} if is_cube else fibres
    return {**selected, "median": methods.MedianSkySubtractor()}


def _select_held_out_spectra(
    field: Field, rng: np.random.Generator, from_offset: bool
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the spectra to judge on, and the inputs that keep a method from learning on them."""
    inputs: dict[str, Any] = {}
    if from_offset or field.sources.filled:
        blank = np.flatnonzero(~field.sources.mask)
        blank = blank if blank.size else np.arange(field.native.n_spectra)
        return np.sort(rng.permutation(blank)[:500]), inputs
    if field.sources.refusal:
        raise SkySubtractionError(field.sources.refusal)
    blank = field.sources.sky_index
    if blank.size < 3:
        raise SkySubtractionError(
            "Comparing needs at least three sky spectra, so that one can be held out."
        )
    held_out = np.sort(rng.permutation(blank)[: min(max(blank.size // 5, 1), 500)])
    flags = np.isin(np.arange(field.native.n_spectra), held_out)
    if field.inputs.is_sky is not None:
        return held_out, {"is_sky": field.inputs.is_sky & ~flags}
    flags = flags.reshape(field.native.shape)
    return held_out, {
        "source_mask": flags
        if field.inputs.source_mask is None
        else flags | field.inputs.source_mask
    }


def _build_test_lines(
    field: Field, rng: np.random.Generator, line: u.Quantity | None
) -> list[tuple[str, Any, np.ndarray]]:
    """Return the kind, samples and flux of emission lines to add."""
    overview, grid, shape = field.overview, field.spectra.wavelength, field.native.shape
    targets = lines.find_peaks(overview.line_envelope / overview.noise, 0, overview.line_width)
    targets = targets[np.argsort(-(overview.line_envelope / overview.noise)[targets])][:40]
    targets = targets if targets.size else np.flatnonzero(overview.valid_channels)
    if line is not None:
        if not grid[0] <= convert_to_angstrom(line, "line") <= grid[-1]:
            raise SkySubtractionError(
                f"The line at {line} is outside the data, {grid[0]:.0f}-{grid[-1]:.0f} Angstrom."
            )
        targets = np.array([np.abs(grid - convert_to_angstrom(line, "line")).argmin()])
    if field.detection and field.spectra.is_cube:
        positions = np.argwhere(np.isfinite(field.detection.white)[7::14, 7::14]) * 14 + 7
        positions = positions if len(positions) else np.array([shape]) // 2
        positions = rng.permutation(positions)[: max(min(len(positions) // 2, 24), 2)]
    else:
        objects = np.flatnonzero(field.sources.mask)
        positions = rng.permutation(objects if objects.size else np.arange(shape[0]))[
            : max(min(objects.size // 2, 40), 2), None
        ]
    added = []
    for i, position in enumerate(positions):
        kind, centre, sigma = (
            list(LINE_PEAKS)[i % 2],
            rng.choice(targets),
            0.6 * overview.line_width,
        )
        channels = np.arange(
            max(int(centre - 4 * sigma), 0), min(int(centre + 4 * sigma) + 1, grid.size)
        )
        profile = (
            LINE_PEAKS[kind]
            * overview.noise[centre]
            * np.exp(-0.5 * ((channels - centre) / sigma) ** 2)
        )
        distance = np.linalg.norm(np.indices(shape).reshape(len(shape), -1).T - position, axis=1)
        index = np.flatnonzero(distance <= (5 if field.native.is_cube else 0))
        added.append(
            (
                kind,
                np.ix_(index, channels),
                np.outer(np.exp(-0.5 * (distance[index] / 1.7) ** 2), profile),
            )
        )
    return added


def _measure_figures(
    result: SkyResult, with_lines: SkyResult, held_out: np.ndarray, added: list
) -> list[float]:
    """Return the mean and the scatter of the residual, and of each kind of line's kept flux."""
    values = {"residual": np.asarray(result.assessment.quality["residual"])[held_out]}
    for kind, (index, channels), line in added:
        removed = with_lines._estimate.sky(index[:, 0]) - result._estimate.sky(index[:, 0])
        kept = 1 - removed[:, channels[0]].sum() / line.sum()
        values[kind] = np.append(values.get(kind, []), kept)
    figures: list[Any] = []
    for name in "residual", *LINE_PEAKS:
        selected = values.get(name, np.array([np.nan]))
        mean = robust.compute_mean(selected)
        figures += [
            mean,
            np.sqrt(robust.compute_mean((selected - mean) ** 2)) if selected.size > 1 else np.nan,
        ]
    return figures


def _describe_figures(row: dict[str, float], is_filled: bool) -> str:
    """Return what a reader needs to know of odd figures."""
    kept = [row[f"{kind}_kept"] for kind in LINE_PEAKS]
    remarks = {
        "No spectrum is blank, so the residual includes the source's lines.": is_filled,
        "A residual under 1 means that the method fits noise.": row["residual"] < MIN_RESIDUAL,
        "A line that gains flux has changed the fit, which is unstable.": max(kept)
        > MAX_KEPT_FRACTION,
        "A line that ends below zero has spread into the sky of its neighbours.": min(kept) < 0,
        "NaN: the data has room for too few test lines or held-out spectra.": bool(
            np.isnan(list(row.values())).any()
        ),
    }
    return " ".join(text for text, applies in remarks.items() if applies)


@expand_docstring
def compare(
    data: DataLike,
    subtractors: Mapping[str, SkySubtractor] | Sequence[SkySubtractor] | None = None,
    *,
    line: u.Quantity | None = None,
    seed: int = 0,
    uncertainty: UncertaintyLike | None = None,
    source_mask: MaskLike | None = None,
    is_sky: SkyIndexLike | None = None,
    throughput: ThroughputLike | None = None,
    positions: PositionsLike | None = None,
    protect: RangesLike | None = None,
    sky_state: State = None,
    lines_only: bool = False,
    offset_sky: OffsetLike | None = None,
    offset_scale: float | None = None,
) -> QTable:
    """Try several methods on real data, to see what they leave of the sky and of lines.

    Each method runs twice on a copy of the data in memory, once with emission lines added.

    Parameters
    ----------
    {data}
    subtractors : list or dict of `~skyaffiliate.SkySubtractor`, optional
        By default, those made for this kind of data, and the median.
    line : `~astropy.units.Quantity`, optional
        Where to add the lines. By default on strong sky lines, which is the hardest case.
    seed : int
        For the choice of the held-out spectra, and of the lines' positions.
    {inputs}
    {offset_sky}
    {offset_scale}

    Returns
    -------
    `~astropy.table.QTable`
        ``residual`` is the rms on strong sky lines, over the noise, in sky spectra that were
        kept out of the fit: 1 is ideal. ``bright_kept`` and ``faint_kept`` are the fractions of
        flux that survive in lines of 20 and 3 sigma. Each ``_spread`` is the standard deviation
        between spectra or lines. ``note`` explains a refusal, a NaN or an odd value.

    {raises}

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> scene = sa.simulate.lamost_like(60)
    >>> methods = {"median": sa.MedianSkySubtractor(), "template": sa.TemplateSkySubtractor()}
    >>> table = sa.compare(scene.data, methods, is_sky=scene.is_sky)
    >>> str(table["method"][table["residual"].argmin()])
    'template'
    """
    inputs, median_method = collect_inputs(locals()), methods.MedianSkySubtractor()
    del inputs["offset_sky"]
    if offset_sky is None and (own_offset := split_own_offset(data, inputs)):
        data, offset_sky, scale = own_offset
        inputs["offset_scale"] = inputs.get("offset_scale") or scale
    field = median_method._prepare_field(*median_method._open(data, **inputs)[1:])
    subtractors = subtractors or _list_default_methods(field.native.is_cube)
    if not isinstance(subtractors, Mapping):
        subtractors = {
            f"{i + 1}: {type(method).__name__}": method for i, method in enumerate(subtractors)
        }
    if not all(isinstance(method, SkySubtractor) for method in subtractors.values()):
        raise SkySubtractionError("compare takes subtractors, such as [ZAPSkySubtractor()].")
    rng, trial = np.random.default_rng(seed), Trial.from_field(field)
    held_out, held_out_inputs = _select_held_out_spectra(field, rng, offset_sky is not None)
    trial = replace(trial, inputs=replace(trial.inputs, **held_out_inputs))
    added, added_flux = _build_test_lines(field, rng, line), np.zeros_like(trial.flux)
    for _, samples, values in added:
        added_flux[samples] += values

    def measure_method(name: str, method: SkySubtractor) -> tuple[Any, ...]:
        try:
            start, model = time.perf_counter(), None
            if offset_sky is not None:
                model = convert_model_units(
                    field, method._fit_offset_model(offset_sky, field.native)
                )
            result = trial.run(method, model)
            seconds = time.perf_counter() - start
            with_lines = trial.run(method, model, added_flux)
        except SkySubtractionError as error:
            return name, *[np.nan] * len(COLUMNS[1:-1]), f"Refused: {error}"
        figures = _measure_figures(result, with_lines, held_out, added)
        note = _describe_figures(
            dict(zip(COLUMNS[1:], figures, strict=False)), field.sources.filled
        )
        return name, *figures, seconds, note

    results = starmap(measure_method, subtractors.items())
    rows = list(parallel.show_progress(results, "Comparing methods", len(subtractors)))
    table = QTable(rows=rows, names=COLUMNS, units={"time": u.s})
    for name in COLUMNS[1:-1]:
        table[name].info.format = ".2f"
    return table
