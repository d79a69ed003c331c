"""The outcome of a sky subtraction."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
lazy from astropy.nddata import NDUncertainty
lazy from astropy.table import QTable
lazy from ipywidgets import VBox
lazy from matplotlib.figure import Figure
lazy from specutils import Spectrum

from ..assessment import Assessment, Subtraction, Verdict
from ..containers import Container
from ..containers.types import ApertureLike
from ..core import display, parallel
from ..core.estimate import MIN_VARIANCE_RATIO, Renderer, SkyEstimate, Table
from ..core.spectra import Spectra
from ..exceptions import SkySubtractionError
from ..fitting import Field
from ..io.fitsfile import PathLike
from ..io.headers import Card
from ..numerics.grids import resample_spectra
from ..sky.line_calibration import LineCalibration, describe_offset
from ..version import __version__
from . import extraction, quality, sky_lines
from .measured_variance import VarianceModel
from .origin import Origin
lazy from .model import SkyModel


def _import_diagnostics() -> Any:
    """Return the plots and the report of a result. This is the only import of a higher layer."""
    return import_module("skyaffiliate.diagnostics")


class SkyResult[Data]:
    """What `SkyModel.apply` and `SkySubtractor.run` return.

    `clean`, `sky` and `uncertainty` are computed when first used, from the input. If that has
    been replaced in place by then, they raise an error.

    Attributes
    ----------
    model : SkyModel
    source_mask : ndarray of bool
        The spectra that were taken to hold sources.
    sky_state : str
        ``"present"`` or ``"subtracted"``: whether the input was taken to hold its sky. Its
        attribute ``reason`` gives the evidence.
    notes : tuple of str
        The warnings of the fit and the subtraction.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> scene = sa.simulate.lamost_like(60)
    >>> result = sa.TemplateSkySubtractor().run(scene.data, is_sky=scene.is_sky)
    >>> result.sky_state == "present", len(result.quality)
    (True, 60)
    """

    def __init__(
        self,
        model: SkyModel,
        notes: tuple[str, ...],
        container: Container,
        field: Field,
        estimate: SkyEstimate,
    ) -> None:
        mask = field.sources.mask if estimate.source_mask is None else estimate.source_mask
        self.model, self.source_mask, self.notes = model, mask.copy(), notes
        self.sky_state = field.overview.state
        self._container, self._estimate = container, estimate
        self._field = replace(field, sample=field.sample.release_flux())
        self._origin = Origin.from_field(field) if field.native.is_local else None

    @property
    def _renderer(self) -> Renderer:
        return self._field.native.build_renderer(self._estimate)

    def _get_input(self) -> Spectra:
        native = self._field.native
        native.backing.check()
        if self._origin is not None and not self._origin.is_of(native):
            raise SkySubtractionError("The input has changed since its sky was fitted. Run again.")
        return native

    @cached_property
    def _variance_model(self) -> VarianceModel:
        with parallel.one_blas_thread:
            return VarianceModel.from_subtraction(self._subtraction)

    @cached_property
    def _container_with_variance(self) -> Container:
        return self._container.with_variance(self._variance_model.evaluate_stored())

    def _open_output(self) -> tuple[Container, Spectra]:
        """Return the input, with a measured variance if the user has asked for one."""
        spectra = self._get_input()
        if not self._container.needs_variance:
            return self._container, spectra
        container = self._container_with_variance
        stored = replace(spectra.stored, uncertainty=container.spectra.stored.uncertainty)
        return container, replace(spectra, stored=stored).with_encoding(kind="var", sigma_unit=1.0)

    def _read_clean(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flux and the variance of the cleaned spectra ``index``, on one grid."""
        native, estimate = self._field.native, self._estimate
        flux, variance = native.flux(index) - estimate.sky(index), native.variance(index)
        if variance is None:
            variance = self._variance_model.evaluate(index)
        if estimate.variance_ratio is not None:
            variance *= estimate.variance_ratio(index).clip(MIN_VARIANCE_RATIO)
        if (flat := native.encoding.flat) is not None:
            flat = flat[index, ::-1] if native.encoding.descending else flat[index]
            flux, variance = flux * flat, variance * flat**2
        if native.wavelength.ndim == 1 or native.stated is not None:
            return flux, variance
        grids = native.wavelength[index], self._field.spectra.wavelength
        return resample_spectra(flux, *grids), resample_spectra(variance, *grids, order=1)

    def _map_arrays(self, function: Callable[[Any], Any]) -> SkyResult:
        """Return the result with its computed arrays passed through ``function``."""
        field, result = self._field, copy.copy(self)
        names = "inputs", "overview", "detection", "sources"
        result.model, result._estimate, result._origin, parts = function(
            (
                self.model,
                self._estimate,
                self._origin,
                {name: getattr(field, name) for name in names},
            )
        )
        result._field = replace(field, **parts)
        return result

    def _with_input_files(self, files: tuple[Path, ...]) -> SkyResult:
        """Return the result with ``files`` as those that no output of it may replace."""
        native, result = self._field.native, copy.copy(self)
        native = replace(native, backing=replace(native.backing, files=files))
        result.model = replace(self.model, _files=files)
        result._field = replace(self._field, native=native)
        return result

    def _list_remarks(self) -> list[str]:
        """Return what is recorded, but needs no warning."""
        remarks = ["Only the airglow lines were removed."] * self._field.inputs.lines_only
        remarks += ["The sources were found in a stack."] * (
            self._field.inputs.stack_mask is not None
        )
        return [*self._field.native.backing.remarks, *remarks, *self._field.remarks]

    def _build_cards(self, description: str) -> list[Card]:
        subtractor = self.model.subtractor
        name = type(subtractor).__name__
        settings = ", ".join(f"{key}={value!r}" for key, value in subtractor.settings.items())
        ranges = ", ".join(f"{low:.2f}-{high:.2f}" for low, high in self._field.inputs.protect)
        history = [f"skyaffiliate {__version__}: {description}, by {name}({settings})", *self.notes]
        history += [f"Verdict: {self.verdict}. {self.verdict.reason}", *self._list_remarks()]
        history += [f"The sky was {self.sky_state}: {self.sky_state.reason}"]
        history += [f"Kept out of the fit (Angstrom): {ranges}"] * bool(ranges)
        return [
            ("SKYAVER", __version__, "version of skyaffiliate"),
            ("SKYAMETH", ascii(name)[1:-1], "sky subtractor"),
            ("SKYANCMP", self.model.n_components, "components in the sky model"),
            (
                "SKYAMASK",
                round(float(self.source_mask.mean()), 4),
                "fraction of spectra with sources",
            ),
            (
                "SKYAOWN",
                self._field.is_fitted_exposure,
                "sky was learned from this exposure",
            ),
            ("SKYASTAT", str(self.sky_state), "state of the sky in the input"),
            ("SKYAVERD", str(self.verdict), "good, check or bad; see HISTORY"),
            *(("HISTORY", ascii(line)[1:-1], "") for line in history),
        ]

    @cached_property
    def clean(self) -> Data:
        """The data without the sky, as a new object of the class of the input."""
        container, spectra = self._open_output()
        return container.build(
            spectra,
            spectra.build_renderer(self._estimate),
            "clean",
            self._build_cards("sky removed"),
        )

    @cached_property
    def sky(self) -> Data:
        """What was subtracted, in the same form; zero where the input holds no data."""
        return self._container.build(
            self._get_input(), self._renderer, "sky", self._build_cards("the sky alone")
        )

    @cached_property
    def uncertainty(self) -> NDUncertainty | list[NDUncertainty] | None:
        """The uncertainty of `clean`, in the class and unit of the input's.

        If the input has none, it is None, or with ``uncertainty="auto"`` a measured variance.
        """
        container, spectra = self._open_output()
        return container.render_uncertainty(spectra, spectra.build_renderer(self._estimate))

    @property
    def coefficients(self) -> np.ndarray | None:
        """The amplitude of each component in each spectrum, with components first."""
        if (coefficients := self._estimate.coefficients) is None:
            return None
        coefficients = coefficients() if isinstance(coefficients, Table) else coefficients
        return coefficients.T.reshape(coefficients.shape[1], *self._field.native.shape)

    @cached_property
    def sky_line_mask(self) -> np.ndarray | list[np.ndarray]:
        """True in the channels on sky lines that are higher than the noise of one spectrum.

        It has a row for each spectrum if they have their own wavelengths.
        """
        return self._container.split_channels(sky_lines.flag_sky_lines(self._field))

    @cached_property
    def _calibration(self) -> LineCalibration:
        with parallel.one_blas_thread:
            return sky_lines.calibrate_lines(self._field)

    @cached_property
    def line_calibration(self) -> QTable:
        """A `~astropy.table.QTable` of the sky lines' ``offset`` and ``fwhm`` by ``wavelength``.

        ``offset`` is the stated less the true wavelength, in the medium ``meta["medium"]``. If the
        input does not say whether that is air or vacuum, it is the one that fits better. The
        columns ``offset_error`` and ``fwhm_error`` give the errors. Ranges in which no catalogued
        line matches have no row, and neither has data whose sky was already subtracted.
        """
        return sky_lines.build_calibration_table(self._calibration)

    @property
    def _subtraction(self) -> Subtraction:
        field = self._field
        return Subtraction(
            native=field.native,
            spectra=field.spectra,
            overview=field.overview,
            read_native_sky=self._estimate.sky,
            is_lines_only=field.inputs.lines_only,
        )

    @cached_property
    def assessment(self) -> Assessment:
        """The `~skyaffiliate.Assessment` of the input and the output, with the warnings.

        It uses neither the source mask nor the model, so it does not share their mistakes.
        """
        self._get_input()
        return Assessment(self._subtraction, self.notes)

    @property
    def verdict(self) -> Verdict:
        """``"good"``, ``"check"`` or ``"bad"``, from `assessment`.

        Its attribute ``reason`` gives the deciding figure and the next step. For lines too faint
        to detect, see `flux_kept`.
        """
        return self.assessment.verdict

    @property
    def sky_error(self) -> float:
        """The rms error of the subtracted sky on the strong sky lines, over the noise.

        It is the fit's own prediction, or the residual in `assessment` if that exceeds both it and
        the noise.
        """
        return quality.estimate_sky_error(self._field, self._estimate, self.assessment)

    @cached_property
    def flux_kept(self) -> QTable:
        """A `~astropy.table.QTable` of the fraction of an emission line that survives.

        Lines with a peak of 1 sigma are added at 6 to 12 wavelengths, and a copy of the data is
        cleaned again, about 6 to 10 times. Of a large cube, 96 x 96 spaxels are taken. A
        ``compact`` line has a sigma of 1.7 spaxels, or is in single objects of a frame. An
        ``extended`` one has 5 spaxels, or is in all objects. A ``filling`` one is in every
        spectrum. NaN means that the method then refuses the data.
        """
        return _import_diagnostics().injection.measure_flux_kept(self)

    @cached_property
    def quality(self) -> QTable:
        """A `~astropy.table.QTable` with a row for each spectrum.

        ``residual`` and ``is_bad`` are those of `Assessment.quality`.
        ``throughput``, ``shift`` and ``width`` (FWHM) describe the sky lines that
        were subtracted, the first two relative to the median spectrum's. They are NaN if the input
        had no sky lines. ``is_sky`` marks the spectra that gave the sky.
        """
        self._get_input()
        return quality.build_quality_table(
            self._field, self._estimate.sky, self.assessment, self.source_mask
        )

    def extract_spectrum(self, aperture: ApertureLike, *, bin_size: int = 1) -> Spectrum:
        """
        Sum the cleaned spectra in an aperture, with errors that include their covariance.

        The covariance is measured on the blank spectra around the aperture. Errors are scaled so
        that they add in quadrature over an emission line. For a broad band they do not, since
        the continuum's error is common to its channels: use ``bin_size``.

        Parameters
        ----------
        aperture : aperture, region or array
            A photutils aperture or a region, in pixels or on the sky; or a boolean or a weight for
            each spectrum.
        bin_size : int
            The number of channels to average in each sample of the result.

        Returns
        -------
        `~specutils.Spectrum`
            A missing sample is interpolated along its spectrum, and a channel is masked if over
            half of the aperture is missing. Data without an uncertainty gets a measured one.

        Examples
        --------
        >>> import skyaffiliate as sa
        >>> from photutils.aperture import CircularAperture
        >>> cube = sa.simulate.muse_like((30, 30), wavelength=range(7500, 8200)).data
        >>> result = sa.subtract_sky(cube, full_output=True)
        >>> result.extract_spectrum(CircularAperture((15, 15), r=4)).uncertainty.array.shape
        (700,)
        """
        native, field = self._get_input(), self._field
        sky_count = field.sources.sky_index.size
        if not field.is_fitted_exposure:
            sky_count = int(np.count_nonzero(~self.model._mask))
        wavelength = field.spectra.wavelength if native.stated is None else native.stated
        has_mean_sky = sky_count > 0 and not (field.is_fitted_exposure and field.sources.filled)
        is_blank = ~self.source_mask
        is_blank.flat[list(field.sources.rejected)] = False
        data = extraction.CleanSpectra(
            spectra=native,
            wavelength=wavelength,
            read=self._read_clean,
            is_blank=is_blank,
            line_width=field.overview.line_width,
            sky_count=sky_count if has_mean_sky else np.inf,
            self_subtraction=extraction.estimate_self_subtraction(field, self._estimate),
        )
        return extraction.extract_spectrum(data, aperture, bin_size)

    def with_components(self, n_components: int | Sequence[int]) -> SkyResult[Data]:
        """
        Return the result for another number of components, without a refit.

        Parameters
        ----------
        n_components : int or sequence of int
            For all wavelength segments, or for each.

        Returns
        -------
        SkyResult
        """
        return self.model.with_components(n_components)._apply(self._container, self._field)

    def summary(self) -> dict[str, str]:
        """
        Return the verdict, what was done, and the worst spectra.

        Returns
        -------
        dict of str
        """
        native, findings = self._field.native, self.assessment.summary()
        rows = {"Verdict": findings.pop("Verdict")} | self.model.summary()
        blank_counts = rows.pop("Blank spectra")
        noun = self._subtraction.spectrum_noun
        rows["Spectra"] = quality.describe_spectra(self._field, self.source_mask, noun)
        if not self._field.is_fitted_exposure:
            rows["Blank in the offset"] = blank_counts
        rows["Channels"] = f"{native.n_channels}" + f", in {native.unit}" * bool(native.unit)
        rows["Sky in the input"] = f"{self.sky_state}: {self.sky_state.reason}"
        rows["Error on sky lines"] = f"{self.sky_error:.2g} times the noise"
        rows |= findings
        rows["Wavelength offset"] = describe_offset(self._calibration)
        rows["Remarks"] = " ".join(self._list_remarks())
        return {name: text for name, text in rows.items() if text}

    def __repr__(self) -> str:
        return display.format_text_table("SkyResult", self.summary(), self.notes)

    def _repr_html_(self) -> str:
        return display.format_html_table(
            "SkyResult", display.abbreviate_notes(self.summary(), self.notes)
        )

    def plot(self) -> Figure:
        """
        Draw an overview. `skyaffiliate.diagnostics` has the single panels.

        Returns
        -------
        `~matplotlib.figure.Figure`
        """
        return _import_diagnostics().plot_overview(self)

    def explore(self) -> VBox:
        """
        Return a Jupyter widget for choosing a spectrum and a component count.

        It needs ``skyaffiliate[all]``.

        Returns
        -------
        ``ipywidgets.VBox``
        """
        return _import_diagnostics().explore(self)

    def report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """
        Write the verdict, the summary and the plots as one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            Never one of the inputs.
        overwrite : bool
            Whether to replace an existing file.
        """
        _import_diagnostics().write_report(self, path, overwrite=overwrite)
