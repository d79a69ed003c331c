"""A fitted sky."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np

from ..containers import Container
from ..containers.types import (
    MaskLike,
    PositionsLike,
    RangesLike,
    SkyIndexLike,
    ThroughputLike,
    UncertaintyLike,
)
from ..core import display, parallel
from ..core.estimate import SkyEstimate, Table
from ..core.spectra import Spectra
from ..core.units import parse_unit
from ..exceptions import SkySubtractionError, warn, wrap_errors
from ..fitting import Field
from ..fitting.wavelength_gaps import inflate_gap_variance
from ..io import archive
from ..io.fitsfile import PathLike
from ..numerics.grids import fill_gaps, resample_if_needed
from ..sky.common_grid import resample_rows
from ..sources import Inputs
from . import groups
from .keywords import State, collect_inputs, expand_docstring
from .learned import Learned
from .offsets import transfer_model
from .parts import split_own_offset
from .record import ExposureRecord
from .result import SkyResult
lazy from .base import SkySubtractor

SUBTRACTORS: dict[str, type[SkySubtractor]] = {}
TARGET_PREFIX = "target_"  # of the groups of arrays in a file


@dataclass(frozen=True, eq=False, repr=False)
class SkyModel:
    """The sky as one subtractor learned it from one exposure. Made by `SkySubtractor.fit`.

    Attributes
    ----------
    subtractor : SkySubtractor
    learned : `~skyaffiliate.subtractors.Learned`
        The method's own arrays.
    rejected : dict
        The index of each sky fibre that was left out, with the reason.
    notes : tuple of str
        The warnings of the fit.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((30, 30)).data
    >>> model = sa.ZAPSkySubtractor().fit(cube)
    >>> model.apply(cube, n_components=2).clean.shape
    (3681, 30, 30)
    """

    subtractor: SkySubtractor
    learned: Learned
    rejected: dict[int, str]
    notes: tuple[str, ...]
    _record: ExposureRecord  # of the fitted exposure
    _mask: np.ndarray
    _target: ExposureRecord | None = None  # of the exposure whose offset sky was fitted
    _files: tuple[Path, ...] = ()  # that went into it
    _path: Path | None = None  # that it was read from

    @classmethod
    def _from_field(cls, subtractor: SkySubtractor, learned: Learned, field: Field) -> SkyModel:
        values = {name: np.array(value, order="C") for name, value in learned.values.items()}
        values["seconds"] = np.array(field.native.timing.seconds)
        if field.epochs is not None:
            values["epochs"], changes = field.epochs
            changes = resample_if_needed(changes, field.spectra.wavelength, learned.wavelength)
            learned = replace(learned, curves=learned.curves | {"epochs": changes})
        learned = replace(learned.with_spectra(np.asarray), values=values, cache=None)
        backing, sources = field.native.backing, field.sources
        notes = tuple(dict.fromkeys([*backing.notes, *sources.notes, *field.notes]))
        return cls(
            subtractor=subtractor,
            learned=learned,
            rejected=sources.rejected,
            notes=notes,
            _record=ExposureRecord.from_field(field),
            _mask=sources.mask,
            _files=backing.files,
        )

    def _with_target(self, field: Field) -> SkyModel:
        """Return the model of an offset sky, with the record of the exposure that it is for."""
        return replace(self, _target=ExposureRecord.from_field(field))

    def _to_quantity(self, curve: np.ndarray) -> u.Quantity:
        origin = self._record.origin
        return curve.astype(float) * origin.scale << (parse_unit(origin.unit) or u.one)

    @property
    def wavelength(self) -> u.Quantity:
        """The wavelengths of `level` and `components`, ascending."""
        return self.learned.wavelength * u.AA

    @property
    def level(self) -> u.Quantity:
        """The sky that all spectra share."""
        return self._to_quantity(self.learned.level)

    def _get_counts(self) -> np.ndarray | None:
        stored, requested = (
            self.learned.values.get("counts"),
            getattr(self.subtractor, "n_components", None),
        )
        if stored is None or requested is None:
            return stored
        return np.broadcast_to(requested, stored.shape)

    @property
    def components(self) -> u.Quantity:
        """The eigenspectra or other components in use, one in each row."""
        stored = self.learned.curves.get("components", np.empty((0, self.learned.level.size)))
        counts = self._get_counts()
        return self._to_quantity(
            stored if counts is None else stored[self.learned.select_components(counts)]
        )

    @property
    def n_components(self) -> int:
        """The number of components in use, over all segments."""
        return len(self.components)

    @property
    def segment_counts(self) -> tuple[int, ...]:
        """The number of components in use in each wavelength segment."""
        counts = self._get_counts()
        return (self.n_components,) if counts is None else tuple(counts.tolist())

    @property
    def variance_curves(self) -> list[np.ndarray]:
        """For each segment, the variance that each component explains; none without PCA."""
        return [row[np.isfinite(row)] for row in self.learned.values.get("variances", ())]

    def with_components(self, n_components: int | Sequence[int]) -> SkyModel:
        """Return this model with another number of components, without a refit.

        Parameters
        ----------
        n_components : int or sequence of int
            For all segments, or for each.

        Returns
        -------
        SkyModel
        """
        if "counts" not in self.learned.values:
            raise SkySubtractionError(
                f"{type(self.subtractor).__name__} has no component count to change."
            )
        model = replace(self, subtractor=replace(self.subtractor, n_components=n_components))  # type: ignore[call-arg]
        self.learned.select_components(model.subtractor.n_components)  # type: ignore[attr-defined]
        return model

    @expand_docstring
    def apply[Data](
        self,
        data: Data,
        *,
        n_components: int | Sequence[int] | None = None,
        uncertainty: UncertaintyLike | None = None,
        source_mask: MaskLike | None = None,
        is_sky: SkyIndexLike | None = None,
        throughput: ThroughputLike | None = None,
        positions: PositionsLike | None = None,
        protect: RangesLike | None = None,
        sky_state: State = None,
        lines_only: bool = False,
        offset_scale: float | None = None,
    ) -> SkyResult[Data]:
        """Subtract this sky from an exposure: the one that was fitted, or another.

        For another exposure the model is first brought to its grid, unit, level and airglow, and
        ``protect`` and ``lines_only`` are remembered. For the fitted one, and for the one that an
        ``offset_sky`` was fitted for, all inputs are.

        Parameters
        ----------
        {data}
        n_components : int or sequence of int, optional
            See `with_components`.
        {inputs}
        {offset_scale}

        Returns
        -------
        SkyResult

        {raises}
        """
        model = self if n_components is None else self.with_components(n_components)
        result = model._apply_without_warnings(data, **collect_inputs(locals()))
        warn(note for note in result.notes if note not in self.notes)
        return result

    def _find_record(self, spectra: Spectra) -> ExposureRecord | None:
        """Return the record of ``spectra``, if they are the target or the fitted exposure."""
        records = filter(None, (self._target, self._record))
        return next((record for record in records if record.origin.is_of(spectra)), None)

    def _apply_without_warnings(self, data: Any, **keywords: Any) -> SkyResult:
        container, spectra, inputs = self.subtractor._open(data, **keywords)
        record = self._find_record(spectra)
        is_fitted_exposure = record is self._record
        if not is_fitted_exposure and (own_offset := split_own_offset(data, keywords)):
            container, spectra, inputs = self.subtractor._open(own_offset.target, **keywords)
        fitted = self._record.inputs
        if is_fitted_exposure and (
            inputs.offset_scale is not None or inputs.lines_only > fitted.lines_only
        ):
            raise SkySubtractionError(
                "This is the exposure that was fitted: give lines_only to the fit, and "
                "offset_scale only for another exposure."
            )
        if is_fitted_exposure and inputs.throughput is not None and fitted.throughput is not None:
            # The level belongs to the scale that the throughputs had in the fit.
            inputs = replace(inputs, throughput=inputs.throughput * np.median(fitted.throughput))
        inputs = (record or self._target or self._record).restore_options(inputs, keywords)
        if record is not None:
            inputs = record.restore_inputs(inputs, keywords)
            if keywords.get("throughput") is None:
                spectra = spectra.with_encoding(flat=record.flat)
        return self._apply(
            container, self.subtractor._prepare_field(spectra, inputs, is_fitted_exposure)
        )

    def _estimate(self, field: Field, cache: Any) -> SkyEstimate:
        """Return each spectrum's sky on its own grid. What is to be said goes to ``field``."""
        method, native, learned = (
            self.subtractor,
            field.native,
            replace(self.learned, cache=cache),
        )
        if not field.is_fitted_exposure:
            learned, field = transfer_model(learned, self._record.origin, field, method.own_grids)
        estimate = method.estimate(learned, field)
        field.notes.extend(estimate.warnings)
        if field.is_fitted_exposure and (native.wavelength.ndim == 1 or not method.own_grids):
            correction = inflate_gap_variance(field, estimate)
            field.notes.extend(correction.warnings)
            estimate = correction.estimate
        if native.wavelength.ndim == 1 or method.own_grids:
            return estimate

        def on_own_grids(table: Table, order: int) -> Table:
            grids = field.spectra.wavelength, native.wavelength
            rows = resample_rows(table(), *grids, order, native.n_threads)
            return Table(np.array([fill_gaps(row) for row in rows]))

        ratio = estimate.variance_ratio and on_own_grids(estimate.variance_ratio, 1)
        return replace(
            estimate, sky=on_own_grids(estimate.sky, 5), variance_ratio=ratio, left_out=None
        )

    def _fit_group(self, spectra: Spectra, inputs: Inputs) -> tuple[SkyEstimate, list[str]]:
        """Return the sky of some of the fitted fibres as they alone give it, and the warnings."""
        field = self.subtractor._prepare_field(spectra, inputs)
        learned = self.subtractor._learn(field)
        model = self._from_field(self.subtractor, learned, field)
        return model._estimate(field, learned.cache), field.notes

    def _apply(self, container: Container, input_field: Field, cache: Any = None) -> SkyResult:
        native, field = input_field.native, replace(input_field, notes=[], remarks=[])
        if field.is_fitted_exposure and field.sources.refusal:
            raise SkySubtractionError(field.sources.refusal)
        with parallel.one_blas_thread:
            estimate_all = partial(self._estimate, field, cache)
            estimate = (
                groups.merge_estimates(field, self._fit_group, estimate_all)
                if groups.list_groups(field)
                else estimate_all()
            )
        notes = tuple(dict.fromkeys([*self.notes, *native.backing.notes, *field.notes]))
        input_field = replace(
            input_field,
            remarks=field.remarks,
            native=native.with_input_files(*self._files, *filter(None, [self._path])),
        )
        files = tuple(dict.fromkeys([*self._files, *native.backing.files]))
        model = self if files == self._files else replace(self, _files=files)
        return SkyResult(model, notes, container, input_field, estimate)

    def summary(self) -> dict[str, str]:
        """
        Return the main facts.

        Returns
        -------
        dict of str
        """
        wavelength, settings = self.learned.wavelength, self.subtractor.settings
        defaults = {f.name: f.default for f in fields(self.subtractor)}
        options = ", ".join(f"{k}={v}" for k, v in settings.items() if v != defaults[k])
        mask = self._mask
        rows = {
            "Method": type(self.subtractor).__name__ + (f" ({options})" if options else ""),
            "Wavelengths": f"{wavelength[0]:.1f} to {wavelength[-1]:.1f} Angstrom",
            "Blank spectra": f"{np.count_nonzero(~mask) - len(self.rejected)} of {mask.size}",
        }
        if "components" in self.learned.curves:
            rows["Components"] = " + ".join(map(str, self.segment_counts))
        return rows

    def __repr__(self) -> str:
        return display.format_text_table("SkyModel", self.summary(), self.notes)

    def _repr_html_(self) -> str:
        return display.format_html_table(
            "SkyModel", display.abbreviate_notes(self.summary(), self.notes)
        )

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """
        Save the model as FITS, which every later release can read.

        Parameters
        ----------
        path : path-like
            Never a file that went into the model.
        overwrite : bool
            Whether to replace an existing file.
        """
        learned = self.learned
        metadata, groups = self._record.serialize()
        metadata |= {
            "subtractor": type(self.subtractor).__name__,
            "settings": self.subtractor.settings,
            "rejected": list(self.rejected.items()),
            "notes": self.notes,
        }
        groups["input"]["source_mask"] = self._mask
        groups |= {
            "model": {"wavelength": learned.wavelength, "level": learned.level},
            "curve": learned.curves,
            "value": learned.values,
        }
        if self._target is not None:
            metadata["target"], target_groups = self._target.serialize(TARGET_PREFIX)
            groups |= target_groups
        archive.write_archive(path, metadata, groups, overwrite, *self._files)

    @classmethod
    def read(cls, path: PathLike) -> SkyModel:
        """
        Load a model that `write` saved.

        Parameters
        ----------
        path : path-like

        Returns
        -------
        SkyModel

        Raises
        ------
        SkySubtractionError
            If the file is no model, is damaged, or comes from a later release.
        """
        with wrap_errors(f"{path} is damaged"):
            model = cls._from_archive(path, *archive.read_archive(path))
            model.learned.check()
            _ = model.summary(), model.level, model.components
        return replace(model, _path=Path(path).expanduser().absolute())

    @classmethod
    def _from_archive(
        cls, path: PathLike, metadata: dict[str, Any], arrays: archive.Groups
    ) -> SkyModel:
        if metadata["subtractor"] not in SUBTRACTORS:
            raise SkySubtractionError(
                f"{path} needs the class {metadata['subtractor']}; import it first."
            )
        try:
            subtractor = SUBTRACTORS[metadata["subtractor"]](**metadata["settings"])
        except TypeError as error:
            raise SkySubtractionError(
                f"{path} has settings of a newer release ({error}); upgrade."
            ) from None
        learned = Learned(**arrays["model"], curves=arrays["curve"], values=arrays["value"])
        target = metadata.get("target")
        return cls(
            subtractor=subtractor,
            learned=learned,
            rejected=dict(metadata["rejected"]),
            notes=tuple(metadata["notes"]),
            _record=ExposureRecord.deserialize(metadata, arrays),
            _mask=arrays["input"]["source_mask"],
            _target=ExposureRecord.deserialize(target, arrays, TARGET_PREFIX) if target else None,
        )
