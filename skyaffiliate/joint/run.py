"""Clean each exposure, search their stack, and clean each again."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from ..containers import open_container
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
from ..core.memmaps import copy_to_memmap
from ..core.spectra import Spectra
from ..core.validation import validate_spectra
from ..exceptions import SkySubtractionError, warn
from ..io import Exposure, read
from ..subtractors import SkyResult, SkySubtractor, ZAPSkySubtractor
from ..subtractors.keywords import State, collect_inputs, expand_docstring
from .exposure_summary import ExposureSummary, summarize_exposure
from .grid import StackGrid
from .result import JointResult
from .stack_detection import detect_stack_sources


@contextmanager
def prefix_errors(name: str) -> Generator[None]:
    """Say in which exposure an error is."""
    try:
        yield
    except SkySubtractionError as error:
        raise SkySubtractionError(f"In {name}: {error}") from None


def open_spectra(data: DataLike, name: str) -> Spectra:
    """Return an exposure as the methods see it."""
    with prefix_errors(name):
        return validate_spectra(open_container(data).spectra)


def summarize_result(result: SkyResult, grid: StackGrid) -> ExposureSummary:
    """Return what the comparison and the search of the stack need of a result."""
    with parallel.one_blas_thread:
        return summarize_exposure(result._field, result._estimate, grid)


@expand_docstring
def subtract_jointly(
    exposures: Sequence[DataLike],
    *,
    subtractor: SkySubtractor | None = None,
    uncertainty: Sequence[UncertaintyLike | None] | Literal["auto"] | None = None,
    source_mask: MaskLike | None = None,
    is_sky: SkyIndexLike | None = None,
    throughput: ThroughputLike | None = None,
    positions: PositionsLike | None = None,
    protect: RangesLike | None = None,
    sky_state: State = None,
    lines_only: bool = False,
    offset_sky: OffsetLike | None = None,
    offset_scale: float | None = None,
) -> JointResult:
    """Remove the sky from several exposures of one field, and keep what only their stack shows.

    Each exposure is cleaned. Their stack gives a mask of the sources, and the pattern that is
    fixed to the instrument. With those, each is cleaned again. None is resampled.

    Parameters
    ----------
    exposures : sequence of cubes, `Exposure` or paths
        At least two, each with a celestial WCS. They may be dithered and rotated.
    subtractor : `SkySubtractor`, optional
        By default `ZAPSkySubtractor`.
    uncertainty : sequence of `~astropy.nddata.NDUncertainty`, or "auto", optional
        One for each exposure. By default those that they carry.
    source_mask, is_sky, throughput, positions, protect, sky_state, lines_only : optional
        As in `SkySubtractor.run`. They hold for every exposure.
    {offset_sky}
    {offset_scale}

    Returns
    -------
    `~skyaffiliate.joint.JointResult`

    Raises
    ------
    SkySubtractionError
        If an exposure has no celestial WCS, overlaps no other, or cannot be cleaned.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> scenes = sa.simulate.deep_field(3, (30, 30))
    >>> joint = sa.subtract_jointly([scene.data for scene in scenes])
    >>> len(joint.results), joint.stack.shape[1:] == joint.source_mask.shape
    (3, True)
    """
    inputs = collect_inputs(locals())
    if isinstance(exposures, str | os.PathLike) or not isinstance(exposures, Sequence | Iterator):
        raise SkySubtractionError("subtract_jointly takes a list of exposures.")
    exposures = [
        read(item, memmap=True) if isinstance(item, str | os.PathLike) else item
        for item in exposures
    ]
    if uncertainty is None or isinstance(uncertainty, str):
        uncertainty = [uncertainty] * len(exposures)
    if not isinstance(uncertainty, Sequence) or len(uncertainty) != len(exposures):
        raise SkySubtractionError("uncertainty must be a list with one for each exposure.")
    method, indices = subtractor or ZAPSkySubtractor(), range(len(exposures))
    names = [
        item.path.name if isinstance(item, Exposure) else f"exposure {index}"
        for index, item in enumerate(exposures)
    ]
    grid = StackGrid.from_exposures(list(map(open_spectra, exposures, names, strict=True)), names)

    def clean_exposure(index: int, **keywords: Any) -> SkyResult:
        keywords |= inputs | {"uncertainty": uncertainty[index]}
        with prefix_errors(names[index]):
            return method._run_without_warnings(exposures[index], **keywords)

    summaries = [copy_to_memmap(summarize_result(clean_exposure(index), grid)) for index in indices]
    with parallel.one_blas_thread:
        detection = detect_stack_sources(
            summaries,
            names,
            grid,
            false_alarm_rate=method.false_alarm_rate,
            n_threads=method.n_threads,
        )
    results = [
        clean_exposure(index, _guide=partial(detection.add_stack_inputs, index))._map_arrays(
            copy_to_memmap
        )
        for index in indices
    ]
    has_file_inputs = all(isinstance(item, Exposure) for item in exposures)
    joint = JointResult(results, names, detection, has_file_inputs)
    warn(joint.notes)
    return joint
