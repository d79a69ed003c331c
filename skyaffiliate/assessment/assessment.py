"""The assessment of one subtraction."""

from dataclasses import replace
from functools import cached_property

import numpy as np
lazy from astropy.table import QTable

from ..core import display, parallel
from ..core.blocks import Block
from ..io.fitsfile import PathLike
from ..io.output import write_atomically
from . import sky_residuals, source_loss, zero_level
from .line_maps import compute_line_maps
from .metrics import Finding, Findings, Measurement, measure_fraction
from .subtraction import MIN_SAMPLE_SIZE, Decomposition, Sample, Subtraction, read_sample
from .verdict import Verdict, classify_findings, classify_source_loss, describe_residual
lazy from ..core import plotting
lazy from . import plots

NAMED_SPECTRUM_COUNT = 3  # bad spectra that a summary names


def _describe_worst_spectra(subtraction: Subtraction, index: np.ndarray, rms: np.ndarray) -> str:
    worst_index = index[np.argsort(-rms, kind="stable")[:NAMED_SPECTRUM_COUNT]]
    return ", ".join(map(subtraction.describe_spectrum, worst_index))


def _measure_sample(subtraction: Subtraction, sample: Sample) -> tuple[Findings, float]:
    """Return the findings, and the residual with which a bad spectrum is compared."""
    overview, rows = subtraction.overview, sample.random_rows
    line_residuals = sky_residuals.LineResiduals.from_output(sample.clean, overview)
    residuals = sky_residuals.measure_spectrum_residuals(line_residuals, overview)
    reference_rms = residuals.compute_reference_rms(rows)
    findings = Findings(spectrum_count=sample.index.size, has_sky_lines=overview.has_sky_lines)
    if overview.on_line.any():
        sigma, fraction = sky_residuals.measure_field_residual(sample, line_residuals)
        findings = replace(findings, residual_sigma=sigma, sky_lines_left=fraction)
    if sample.index.size < MIN_SAMPLE_SIZE:
        return findings, reference_rms

    maps = compute_line_maps(subtraction, sample)
    is_bad = residuals.flag_bad_spectra(reference_rms)
    findings = replace(
        findings,
        negative_lines=zero_level.measure_negative_lines(subtraction, sample, maps),
        negative_continuum=zero_level.measure_negative_continuum(overview, sample, maps),
        source_lines_removed=source_loss.measure_line_loss(subtraction, sample, maps),
        source_continuum_removed=source_loss.measure_continuum_loss(subtraction, sample, maps),
        bad_spectra=Finding(
            measure_fraction(np.count_nonzero(is_bad[rows]), rows.size),
            _describe_worst_spectra(subtraction, sample.index[is_bad], residuals.rms[is_bad]),
        ),
    )
    if not subtraction.is_lines_only:
        level = zero_level.measure_continuum_left(overview, sample)
        findings = replace(findings, continuum_left=level)
    return findings, reference_rms


class Assessment:
    """What `~skyaffiliate.assess_subtraction` returns. It prints as a summary.

    Attributes
    ----------
    verdict : str
        ``"good"``, ``"check"`` or ``"bad"``. Its attribute ``reason`` gives the deciding figure
        and the next step.
    notes : tuple of str
        The warnings that the verdict includes.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> scene = sa.simulate.lamost_like(60)
    >>> assessment = sa.assess_subtraction(scene.data, scene.data)
    >>> print(assessment.verdict, round(assessment.metrics["sky_lines_left"].value, 1))
    bad 1.0
    """

    def __init__(self, subtraction: Subtraction, notes: tuple[str, ...] = ()) -> None:
        self._subtraction, self.notes = subtraction, notes
        with parallel.one_blas_thread:
            sample = read_sample(subtraction)
            self._findings, self._reference_rms = _measure_sample(subtraction, sample)
        self.verdict: Verdict = classify_findings(self._findings, notes)

    @property
    def metrics(self) -> dict[str, Measurement]:
        """The figures by name, each with a ``value`` and an ``error``; NaN if unknown.

        ``sky_lines_left``, ``residual_sigma``
            The rms beyond the noise on the strong sky lines, in the fainter half of the spectra:
            over the input's, and over the noise.
        ``continuum_left``
            The level of the fainter spectra, over the noise. Its error is their scatter.
        ``negative_lines``, ``negative_continuum``
            The fraction of the spectra with significantly negative flux that the input did not
            have: in a line at one wavelength, and in the continuum.
        ``source_lines_removed``, ``source_continuum_removed``
            The fraction of a source's flux that was removed. Of all detected sources, it is the
            most significant loss, so it can reach four errors by chance.
        ``bad_spectra``
            The fraction of the spectra with far more left on the sky lines than the others.
        """
        findings = self._findings
        return {
            "sky_lines_left": findings.sky_lines_left,
            "residual_sigma": findings.residual_sigma,
            "continuum_left": findings.continuum_left,
            "negative_lines": findings.negative_lines.measurement,
            "negative_continuum": findings.negative_continuum,
            "source_lines_removed": findings.source_lines_removed.measurement,
            "source_continuum_removed": findings.source_continuum_removed.measurement,
            "bad_spectra": findings.bad_spectra.measurement,
        }

    @cached_property
    def quality(self) -> QTable:
        """A `~astropy.table.QTable` with a row for each spectrum.

        ``residual`` is the rms on the strong sky lines, over the spectrum's own noise and
        features: 1 is ideal. ``is_bad`` marks those that are far worse than the others.
        """
        subtraction = self._subtraction
        overview, shape = subtraction.overview, subtraction.spectra.shape

        def measure_block(block: Block) -> tuple[np.ndarray, np.ndarray]:
            clean = block.read() - subtraction.read_sky(block.index)
            line_residuals = sky_residuals.LineResiduals.from_output(
                Decomposition.from_flux(clean, overview), overview
            )
            residuals = sky_residuals.measure_spectrum_residuals(line_residuals, overview)
            return residuals.rms, residuals.flag_bad_spectra(self._reference_rms)

        blocks = subtraction.spectra.map(measure_block, "Measuring residuals")
        residual, is_bad = map(np.concatenate, zip(*blocks, strict=True))
        names = ["y", "x"] if subtraction.spectra.is_cube else ["index"]
        coordinates = np.indices(shape).reshape(len(shape), -1)
        table = QTable([*coordinates, residual, is_bad], names=[*names, "residual", "is_bad"])
        table["residual"].info.format = ".2f"
        return table

    def summary(self) -> dict[str, str]:
        """Return the verdict and the figures in words.

        Returns
        -------
        dict of str
        """
        findings, residual = self._findings, np.asarray(self.quality["residual"])
        rows = {"Verdict": f"{self.verdict}. {self.verdict.reason}"}
        if np.isfinite(findings.residual_sigma.value):
            rows["Left on sky lines"] = describe_residual(findings)
        if findings.spectrum_count < MIN_SAMPLE_SIZE:
            return rows
        losses = [verdict.reason.split(". ")[0] for verdict in classify_source_loss(findings)]
        rows["Source light removed"] = ". ".join(losses) or "none found"
        (fraction, location), continuum = findings.negative_lines, findings.negative_continuum
        faults = [f"a line {location} in {fraction.value:.1%} of the spectra"] * (
            fraction.value > 0
        )
        faults += [f"the continuum in {continuum.value:.1%} of the spectra"] * (continuum.value > 0)
        rows["New negative flux"] = "; ".join(faults) or "none found"
        bad_index = np.flatnonzero(self.quality["is_bad"])
        worst = _describe_worst_spectra(self._subtraction, bad_index, residual[bad_index])
        count = f"{bad_index.size} of {residual.size}, most of all {worst}"
        rows["Bad spectra"] = count if bad_index.size else "none"
        return rows

    def __repr__(self) -> str:
        return display.format_text_table("Assessment", self.summary(), self.notes)

    def _repr_html_(self) -> str:
        return display.format_html_table(
            "Assessment", display.abbreviate_notes(self.summary(), self.notes)
        )

    def report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the verdict, the figures, and images of the subtraction as one HTML page.

        Parameters
        ----------
        path : path-like
            Never one of the inputs.
        overwrite : bool
            Whether to replace an existing file.
        """
        input_files = self._subtraction.native.backing.files
        with write_atomically(path, overwrite, *input_files) as temporary_path:
            page = plotting.format_page(
                title="Assessment of a sky subtraction",
                grade=self.verdict,
                reason=self.verdict.reason,
                notes=self.notes,
                summary=self.summary(),
                panels=plots.build_panels(self._subtraction, self.quality),
                appendix={"Figures": self.metrics},
            )
            temporary_path.write_text(page, "utf-8", "replace")
