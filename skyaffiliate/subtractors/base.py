"""What every sky subtractor does."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..containers import Container, is_fibre_file_list, is_one_exposure, open_container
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
from ..core import display, parallel
from ..core.estimate import SkyEstimate
from ..core.spectra import BLOCK_SIZE, Spectra
from ..core.validation import validate_spectra
from ..exceptions import SkySubtractionError, warn
from ..fitting import Field, prepare_exposure
from ..fitting.lines_only import extract_airglow
from ..fitting.mean_sky import estimate_full_mean_sky, is_all_sky
from ..io.part import FILES
from ..numerics.grids import resample_if_needed
from ..sky import SkyState
from ..sources import Inputs, masks, user
from .keywords import State, collect_inputs, expand_docstring
from .learned import Learned
from .model import SUBTRACTORS, SkyModel
from .offsets import stack_exposures
from .parts import has_parts, run_parts, split_own_offset
from .result import SkyResult

type OptionValue = bool | float | str | tuple[float, ...] | None
Guide = Callable[[Spectra, Inputs], Inputs]  # adds what other exposures have shown
SUBTRACTED_BY_FORMAT = SkyState("subtracted", "no spectrum is blank, and the file's format says so")


def _remove_continuum_from_model(learned: Learned, field: Field) -> Learned:
    """Return the model with only the airglow lines in its level."""
    grid, curves = field.spectra.wavelength, learned.curves
    mean = resample_if_needed(learned.level + curves.get("kept", 0), learned.wavelength, grid)
    error = curves.get("error", field.overview.noise / np.sqrt(field.sources.sky_index.size))
    airglow = extract_airglow(field, mean, error)
    field.notes.extend(airglow.warnings)
    field.remarks.extend(airglow.log_messages)
    unsubtracted = resample_if_needed(mean - airglow.lines, grid, learned.wavelength)
    return replace(
        learned,
        level=learned.level + curves.get("kept", 0) - unsubtracted,
        curves=curves | {"kept": unsubtracted},
    )


@dataclass(frozen=True, kw_only=True)
class SkySubtractor(ABC):
    """The settings of a method of sky subtraction. It holds no data, and never changes.

    A subclass is a frozen dataclass with the methods `learn` and `estimate`. Containers,
    units, masks, offset skies, Dask and saved models then work without further code.

    Parameters
    ----------
    auto_mask : bool
        Find the sources in a cube, and join them with ``source_mask``.
    false_alarm_rate : float
        The chance that a blank spectrum is found to hold a line. A false alarm only keeps a
        few samples out of the fit. A line that is missed is still cross-fitted, which keeps
        its flux where there are many sky lines.
    n_threads : int, optional
        By default, all cores.
    block_size : int
        The samples that a thread works on at a time.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> sa.MedianSkySubtractor(auto_mask=False).settings
    {'auto_mask': False, 'false_alarm_rate': 0.001}
    """

    auto_mask: bool = True
    false_alarm_rate: float = user.FALSE_ALARM_RATE
    n_threads: int | None = field(default=None, compare=False, repr=False)
    block_size: int = field(default=BLOCK_SIZE, compare=False, repr=False)

    #: Whether the method works on each spectrum's own grid, through ``field.native``.
    own_grids: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        SUBTRACTORS[cls.__name__] = cls

    def __post_init__(self) -> None:
        self._require_numbers(1, "n_threads", "block_size")
        for name in (f.name for f in fields(self) if f.type is bool):
            if not isinstance(value := getattr(self, name), Integral | np.bool_):
                raise SkySubtractionError(f"{name} must be True or False, not {value!r}.")
            object.__setattr__(self, name, bool(value))
        if not (isinstance(self.false_alarm_rate, Real) and 0 < self.false_alarm_rate < 1):
            raise SkySubtractionError(
                f"false_alarm_rate must be between 0 and 1, not {self.false_alarm_rate!r}."
            )

    def _require_numbers(self, min_value: float, *names: str, kind: type = Integral) -> None:
        """Require numbers of at least ``min_value``, or None or a tuple if the type allows."""
        types = {f.name: str(f.type) for f in fields(self)}
        for name in names:
            if (value := getattr(self, name)) is None and "None" in types[name]:
                continue
            is_sequence = (
                "tuple" in types[name] and np.iterable(value) and not isinstance(value, str)
            )
            items = [
                x.item() if isinstance(x, np.generic) else x
                for x in (value if is_sequence else [value])
            ]
            if not all(isinstance(x, kind) and min_value <= x < np.inf for x in items):  # type: ignore[operator]
                expected = "a number" if kind is Real else "a whole number"
                raise SkySubtractionError(
                    f"{name} must be {expected} of at least {min_value}, not {value!r}."
                )
            object.__setattr__(self, name, tuple(items) if is_sequence else items[0])

    def _require_choice(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise SkySubtractionError(
                f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}."
            )

    @property
    def settings(self) -> dict[str, OptionValue]:
        """The options that determine the result."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare}

    def _repr_html_(self) -> str:
        return display.format_html_table(type(self).__name__, self.settings)

    @abstractmethod
    def learn(self, field: Field) -> Learned:
        """
        Learn the sky from an exposure. A subclass writes this; users call `fit`.

        Parameters
        ----------
        field : `~skyaffiliate.subtractors.Field`

        Returns
        -------
        `~skyaffiliate.subtractors.Learned`
        """

    @abstractmethod
    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """
        Return the sky of every spectrum. A subclass writes this; users call `run`.

        Parameters
        ----------
        learned : `~skyaffiliate.subtractors.Learned`
            What `learn` returned, brought to the grid of ``field``.
        field : `~skyaffiliate.subtractors.Field`

        Returns
        -------
        `~skyaffiliate.subtractors.SkyEstimate`
        """

    def _open(
        self,
        data: Any,
        *,
        uncertainty: Any = None,
        source_mask: Any = None,
        is_sky: Any = None,
        throughput: Any = None,
        protect: Any = None,
        sky_state: Any = None,
        lines_only: Any = False,
        positions: Any = None,
        offset_scale: Any = None,
        _guide: Guide | None = None,
    ) -> tuple[Container, Spectra, Inputs]:
        container = open_container(data, uncertainty)
        spectra = validate_spectra(
            replace(container.spectra, n_threads=self.n_threads, block_size=self.block_size)
        )
        spectra = spectra.with_input_files(*getattr(data, FILES, ()))
        paths = [
            value for value in (source_mask, throughput) if isinstance(value, str | os.PathLike)
        ]
        spectra = spectra.with_input_files(*(Path(path).expanduser().absolute() for path in paths))
        is_auto = isinstance(is_sky, str) and is_sky.strip().lower() == "auto"
        is_sky = None if is_auto else spectra.is_sky if is_sky is None else is_sky
        state = None if sky_state is None else SkyState(sky_state, "as given by sky_state")
        if state is None and is_sky is None and spectra.is_subtracted:
            state = SUBTRACTED_BY_FORMAT
        throughput = None if throughput is None else user.parse_throughput(throughput, spectra)
        if throughput is not None and throughput.ndim == 2:
            spectra, throughput = spectra.with_encoding(flat=throughput), None
        positions = spectra.positions if positions is None else positions
        mask, lines = (
            (None, None) if source_mask is None else masks.parse_source_mask(source_mask, spectra)
        )
        inputs = Inputs(
            mask,
            None if is_sky is None else user.parse_sky_fibres(is_sky, spectra),
            throughput,
            user.parse_protected_ranges(protect, spectra),
            state,
            None,
            self.auto_mask,
            self.false_alarm_rate,
            bool(lines_only),
            None if offset_scale is None else user.parse_offset_scale(offset_scale),
            None if positions is None else user.parse_positions(positions, spectra),
            spectra.groups if np.any(spectra.groups) else None,
            is_auto and not spectra.is_cube,
            lines,
        )
        return container, spectra, inputs if _guide is None else _guide(spectra, inputs)

    def _mask_sources(self, field: Field) -> Field:
        """Return the field with any sources masked that only this method looks for."""
        return field

    def _prepare_field(self, spectra: Spectra, inputs: Inputs, is_own: bool = True) -> Field:
        # A file of objects alone has lost its sky as its format says, unless an offset is given.
        has_only_objects = inputs.is_sky is not None and not inputs.is_sky.any()
        if is_own and has_only_objects and spectra.is_subtracted and inputs.sky_state is None:
            inputs = replace(inputs, sky_state=SUBTRACTED_BY_FORMAT)
        with parallel.one_blas_thread:
            field = prepare_exposure(spectra, inputs)
            return self._mask_sources(field) if is_own else replace(field, is_fitted_exposure=False)

    def _learn(self, field: Field) -> Learned:
        if field.sources.refusal:
            raise SkySubtractionError(field.sources.refusal)
        with parallel.one_blas_thread:
            learned = self.learn(field)
            only_lines = field.inputs.lines_only and field.overview.state == "present"
            return _remove_continuum_from_model(learned, field) if only_lines else learned

    def _prepare_training_field(
        self, data: Any, blank: bool = False, flat: np.ndarray | None = None, **keywords: Any
    ) -> Field:
        """Open one exposure, or stack several; the fibres of ``blank`` ones are all sky.

        Those that have the shape of the fibre flat ``flat`` are taken to have its fibres.
        """
        exposures = []
        is_single = is_one_exposure(data) or (is_fibre_file_list(data) and not blank)
        for exposure in [data] if is_single else data:
            _, spectra, inputs = self._open(exposure, **keywords)
            if flat is not None and flat.shape == spectra.stored.flux.shape:
                spectra = spectra.with_encoding(flat=flat)
            if blank and not spectra.is_cube and (inputs.is_sky is None or not inputs.is_sky.any()):
                inputs = replace(inputs, is_sky=np.ones(spectra.n_spectra, bool))
            exposures.append(self._prepare_field(spectra, inputs))
        with parallel.one_blas_thread:
            return exposures[0] if len(exposures) == 1 else stack_exposures(exposures)

    def _fit(self, field: Field) -> SkyModel:
        learned = self._learn(field)
        if (
            "kept" in learned.curves
            and not np.isin(field.sources.sky_index, field.sample.index).all()
            and is_all_sky(field)
            and not field.inputs.lines_only
        ):
            # The estimator refines the fitted exposure's level; other exposures need it now.
            mean, error = estimate_full_mean_sky(field, learned.level + learned.curves["kept"])
            deep = np.array([mean - learned.curves["kept"], error])
            learned = replace(learned, curves=learned.curves | {"deep": deep})
        return SkyModel._from_field(self, learned, field)

    def _run(
        self, container: Container, spectra: Spectra, inputs: Inputs, model: SkyModel | None = None
    ) -> SkyResult:
        """Clean an exposure with its own sky, or with the ``model`` of another."""
        field = self._prepare_field(spectra, inputs, is_own=model is None)
        if model is not None:
            return model._with_target(field)._apply(container, field)
        learned = self._learn(field)
        return SkyModel._from_field(self, learned, field)._apply(container, field, learned.cache)

    @expand_docstring
    def fit(
        self,
        data: DataLike,
        *,
        uncertainty: UncertaintyLike | None = None,
        source_mask: MaskLike | None = None,
        is_sky: SkyIndexLike | None = None,
        throughput: ThroughputLike | None = None,
        positions: PositionsLike | None = None,
        protect: RangesLike | None = None,
        sky_state: State = None,
        lines_only: bool = False,
    ) -> SkyModel:
        """Learn the sky from an exposure, or from a list of blank exposures together.

        Parameters
        ----------
        {data}
        {inputs}

        Returns
        -------
        SkyModel

        {raises}
        """
        keywords = collect_inputs(locals())
        if split_own_offset(data, keywords):
            model = self._run_one(data, None, keywords).model
        else:
            model = self._fit(self._prepare_training_field(data, **keywords))
        warn(model.notes)
        return model

    @expand_docstring
    def run[Data](
        self,
        data: Data,
        *,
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
    ) -> SkyResult[Data]:
        """Fit and apply in one go, and return everything.

        Parameters
        ----------
        {data}
        {inputs}
        {offset_sky}
        {offset_scale}

        Returns
        -------
        SkyResult
            Or `~skyaffiliate.subtractors.PartResults`, for an `Exposure` of several parts.

        {raises}

        Examples
        --------
        >>> import skyaffiliate as sa
        >>> result = sa.ZAPSkySubtractor().run(sa.simulate.muse_like((30, 30)).data)
        >>> print(result.verdict)
        good
        """
        result = self._run_without_warnings(data, **collect_inputs(locals()))
        warn(result.notes)
        return result

    def _run_without_warnings(self, data: Any, *, offset_sky: Any = None, **inputs: Any) -> Any:
        if has_parts(data):
            return run_parts(self._run_one, data, offset_sky, inputs)
        return self._run_one(data, offset_sky, inputs)

    def _fit_offset_model(self, offset_sky: Any, spectra: Spectra) -> SkyModel:
        try:
            return self._fit(self._prepare_training_field(offset_sky, True, spectra.encoding.flat))
        except SkySubtractionError as error:
            raise SkySubtractionError(f"In the offset sky: {error}") from None

    def _run_one(self, data: Any, offset_sky: Any, inputs: dict[str, Any]) -> SkyResult:
        if own_offset := split_own_offset(data, inputs):
            data = own_offset.target
            inputs = inputs | {"sky_state": inputs.get("sky_state") or "present"}
            if offset_sky is None:
                offset_sky = own_offset.sky
                if inputs.get("offset_scale") is None:
                    inputs = inputs | {"offset_scale": own_offset.scale}
        if inputs.get("offset_scale") is not None and offset_sky is None:
            raise SkySubtractionError(
                f"offset_scale={inputs['offset_scale']!r} needs an offset_sky (--offset-sky)."
            )
        container, spectra, parsed_inputs = self._open(data, **inputs)
        model = None if offset_sky is None else self._fit_offset_model(offset_sky, spectra)
        return self._run(container, spectra, parsed_inputs, model)

    @expand_docstring
    def __call__[Data](
        self,
        data: Data,
        *,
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
    ) -> Data:
        """Remove the sky.

        Parameters
        ----------
        {data}
        {inputs}
        {offset_sky}
        {offset_scale}

        Returns
        -------
        clean
            A new object of the class of ``data``.

        {raises}
        """
        result = self._run_without_warnings(data, **collect_inputs(locals()))
        warn(result.notes)
        return result.clean
