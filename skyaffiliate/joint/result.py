"""The outcome of a joint run."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
lazy from astropy.nddata import VarianceUncertainty
lazy from astropy.table import QTable
lazy from spectral_cube import SpectralCube
lazy from specutils import Spectrum

from ..assessment import Verdict
from ..containers.types import ApertureLike
from ..core.validation import validate_spectra
from ..exceptions import merge_notes, wrap_errors
from ..io import Exposure
from ..io.exposure import read_stream
from ..io.fitsfile import PathLike
from ..io.output import write_atomically
from ..subtractors import SkyResult
from ..subtractors.extraction import CleanSpectra, estimate_self_subtraction, extract_spectrum
from .report import JointReport
from .stack_detection import StackDetection
from .stack_file import write_stack
from .stack_input import StackInput


class JointResult:
    """What `~skyaffiliate.subtract_jointly` returns.

    Attributes
    ----------
    results : list of `~skyaffiliate.SkyResult`
        One for each exposure, on its own grid and flux scale.
    source_mask : ndarray of bool
        The sources that the stack shows, on its grid.
    wcs : `~astropy.wcs.WCS`
        The celestial WCS of that grid: the first exposure's, extended to cover all.
    notes : tuple of str
        The warnings, each with the exposures that gave it.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> scenes = sa.simulate.deep_field(2, (24, 24), wavelength=range(7700, 8000))
    >>> joint = sa.subtract_jointly([scene.data for scene in scenes])
    >>> len(joint.results), len(joint.exposures)
    (2, 2)
    """

    def __init__(
        self,
        results: list[SkyResult],
        names: list[str],
        detection: StackDetection,
        has_file_inputs: bool,
    ) -> None:
        files = (file for result in results for file in result._field.native.backing.files)
        self._files: tuple[Path, ...] = tuple(dict.fromkeys(files))
        self.results = [result._with_input_files(self._files) for result in results]
        self.source_mask, self.wcs = detection.mask, detection.grid.wcs
        self._names, self._detection, self._has_file_inputs = names, detection, has_file_inputs
        exposure_notes = merge_notes(zip(names, (result.notes for result in results), strict=True))
        self.notes = (*detection.notes, *exposure_notes)

    def __repr__(self) -> str:
        ny, nx = self.source_mask.shape
        return (
            f"<JointResult of {len(self.results)} exposures on {ny} x {nx} spaxels, "
            f"{self.source_mask.mean():.0%} with sources>"
        )

    @cached_property
    def _report(self) -> JointReport:
        return JointReport(
            names=self._names,
            verdicts=[result.verdict for result in self.results],
            comparison=self._detection.comparison,
            source_mask=self.source_mask,
            stack_notes=self._detection.notes,
        )

    @property
    def verdict(self) -> Verdict:
        """``"good"``, ``"check"`` or ``"bad"``. Its attribute ``reason`` says why.

        It is the worst of the stacked exposures' verdicts, and at least ``"check"`` if an exposure
        is left out or has an astrometric offset.
        """
        return self._report.verdict

    @cached_property
    def exposures(self) -> QTable:
        """A `~astropy.table.QTable` with a row for each exposure.

        ``flux_scale`` is the flux of its sources over that in the stack, once units and exposure
        times are allowed for. Its ``flux_scale_error`` is NaN if no source gave it. ``weight`` is
        its typical share of the stack, and ``offset`` the distance of its sources from those of
        the other exposures. ``verdict`` is that of its own result. ``left_out`` says why it is not
        in the stack, and is empty if it is.
        """
        return self._report.build_table()

    def _write_stream(self, stream: IO[bytes]) -> None:
        grid, comparison = self._detection.grid, self._detection.comparison
        inputs = []
        for index in np.flatnonzero(comparison.is_used):
            result, scale = self.results[index], comparison.flux_scale[index]
            inputs.append(
                StackInput.from_spectra(result._get_input(), result._renderer, grid, scale)
            )
        write_stack(stream, inputs, grid, self._report)

    def write_stack(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `stack` to a FITS file, without holding it in memory.

        Parameters
        ----------
        path : path-like
            Never one of the inputs.
        overwrite : bool
            Whether to replace an existing file.
        """
        with (
            write_atomically(path, overwrite, *self._files) as temporary_path,
            temporary_path.open("wb") as stream,
        ):
            self._write_stream(stream)

    @cached_property
    def _stack(self) -> Exposure:
        # The file has no name, so none is left if the process is killed.
        with wrap_errors("Cannot write a temporary file"), tempfile.TemporaryFile() as stream:
            self._write_stream(stream)
            return read_stream(stream, "stack.fits", self._files)

    @property
    def stack(self) -> Exposure | SpectralCube:
        """The weighted mean of the cleaned exposures, made when it is first used.

        It is an `~skyaffiliate.Exposure` if they were files, and else a ``SpectralCube``.
        """
        return self._stack if self._has_file_inputs else self._stack.data

    def extract_spectrum(self, aperture: ApertureLike, *, bin_size: int = 1) -> Spectrum:
        """Sum the stack in an aperture, with errors that include the covariance of its spaxels.

        Parameters
        ----------
        aperture : aperture, region or array
            On the grid of the stack.
        bin_size : int
            See `~skyaffiliate.SkyResult.extract_spectrum`.

        Returns
        -------
        `~specutils.Spectrum`
        """
        spectra, field = validate_spectra(self._stack._part.build_spectra()), self.results[0]._field

        def read_clean(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return spectra.flux(index), spectra.gather(lambda block: block.variance, index)

        steps = [np.median(np.diff(x.wavelength)) for x in (field.spectra, spectra)]
        data = CleanSpectra(
            spectra=spectra,
            wavelength=spectra.wavelength,
            read=read_clean,
            is_blank=~self.source_mask,
            line_width=field.overview.line_width * steps[0] / steps[1],
            sky_count=np.mean([x._field.sources.sky_index.size for x in self.results]),
            self_subtraction=estimate_self_subtraction(field, self.results[0]._estimate),
        )
        return extract_spectrum(data, aperture, bin_size)

    @property
    def uncertainty(self) -> VarianceUncertainty:
        """The variance of `stack`. Exposures without an uncertainty give their measured noise."""
        return self._stack.uncertainty
