"""The grade of a subtraction, from its figures and its warnings."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

from ..exceptions import CHECK, SERIOUS
from .metrics import Findings, Measurement
from .source_loss import TOLERATED_LOSS
from .subtraction import MIN_SAMPLE_SIZE

GRADES = "good", "check", "bad"
LOSS_SIGMA = 4  # high, since the worst of many lines and sources is taken
RESIDUAL_ERROR_SIGMA = 3
BAD_MARGIN_SIGMA = 2
FRACTION_SIGMA = 1.4  # reached by two spectra, and not by one
# Beyond the first of each pair the grade is "check", and beyond the second "bad".
LOSS_LIMITS = TOLERATED_LOSS, 0.1  # of a source's flux
SPECTRUM_FRACTION_LIMITS = 0.05, 0.15  # with a fault
NEGATIVE_LINE_LIMITS = 0.02, 0.15  # lower, since defects rarely share one wavelength
RESIDUAL_LIMITS = 1, 2  # sigma
LINES_LEFT_LIMITS = 0.05, 0.5  # of the input's; the first applies to single spectra only
CONTINUUM_LEFT_LIMIT = 1  # sigma

LOSS_ADVICE = "Cover the source with source_mask (--mask), or give an offset_sky (--offset-sky)."
SKY_ADVICE = "Check that the sky spectra are blank, or choose them with is_sky (--sky-fibres)."


class Verdict(str):
    """Equal to ``"good"``, ``"check"`` or ``"bad"``.

    Attributes
    ----------
    reason : str
        The deciding figure and, unless the grade is ``"good"``, the next step.
    """

    reason: str

    def __new__(cls, grade: str, reason: str = "") -> Self:
        """Make one of the three."""
        self = super().__new__(cls, grade)
        self.reason = reason
        return self

    def __repr__(self) -> str:
        return f"<{self}: {self.reason}>"


def select_worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the first of the lowest grade."""
    return max(verdicts, key=GRADES.index)


def classify_notes(notes: Iterable[str]) -> Iterator[Verdict]:
    """Yield the verdict that each serious or doubtful warning calls for."""
    for note in notes:
        for grade, prefix in ("bad", SERIOUS), ("check", CHECK):
            if note.startswith(prefix):
                yield Verdict(grade, note.removeprefix(prefix))


def _classify_measurement(
    measurement: Measurement, limits: tuple[float, float], sigma: float, reason: str
) -> Iterator[Verdict]:
    if measurement.exceeds(limits[0], sigma):
        is_bad = abs(measurement.value) > limits[1] + BAD_MARGIN_SIGMA * measurement.error
        yield Verdict("bad" if is_bad else "check", reason)


def classify_source_loss(findings: Findings) -> Iterator[Verdict]:
    """Yield a verdict for each kind of source light that is significantly in what was removed."""
    for (loss, location), kind in (
        (findings.source_lines_removed, "line"),
        (findings.source_continuum_removed, "continuum"),
    ):
        change = f"lost {min(loss.value, 1):.0%}" if loss.value > 0 else f"gained {-loss.value:.0%}"
        reason = f"A source's {kind} {location} has {change} of its flux. {LOSS_ADVICE}"
        yield from _classify_measurement(loss, LOSS_LIMITS, LOSS_SIGMA, reason)


def _classify_faulty_spectra(findings: Findings) -> Iterator[Verdict]:
    negative_lines, location = findings.negative_lines
    bad_spectra, examples = findings.bad_spectra
    reason = (
        f"{negative_lines.value:.0%} of the spectra have a negative line {location} that the input "
        f"did not have. {SKY_ADVICE}"
    )
    yield from _classify_measurement(negative_lines, NEGATIVE_LINE_LIMITS, FRACTION_SIGMA, reason)
    for fraction, fault in (
        (
            findings.negative_continuum,
            f"a negative continuum that the input did not have. {SKY_ADVICE}",
        ),
        (
            bad_spectra,
            f"far more left of the sky lines than the others, most of all {examples}. Check their "
            "wavelengths and flat field, or leave them out: see is_bad in the table quality.",
        ),
    ):
        reason = f"{fraction.value:.0%} of the spectra have {fault}"
        yield from _classify_measurement(fraction, SPECTRUM_FRACTION_LIMITS, FRACTION_SIGMA, reason)


def describe_residual(findings: Findings) -> str:
    """Return what is left of the sky lines, as a phrase."""
    sigma, fraction = findings.residual_sigma, findings.sky_lines_left
    if not sigma.exceeds(0, RESIDUAL_ERROR_SIGMA):
        return "no more than the noise"
    text = f"{sigma.value:.1f} times the noise"
    return f"{100 * fraction.value:.{2 if fraction.value < 1 else 3}g}% of the input's, or {text}"


def _classify_sky_left(findings: Findings) -> Iterator[Verdict]:
    sigma, fraction = findings.residual_sigma, findings.sky_lines_left
    reason = f"What is left on the sky lines is {describe_residual(findings)}."
    is_large = sigma.exceeds(RESIDUAL_LIMITS[1], RESIDUAL_ERROR_SIGMA)
    if fraction.exceeds(LINES_LEFT_LIMITS[1], RESIDUAL_ERROR_SIGMA) and (
        is_large or findings.has_sky_lines
    ):
        yield Verdict("bad", f"{reason} Check the wavelengths, and sky_state (--sky-state).")
    # One spectrum shows its sky's change only once, so its noise is no standard.
    is_tolerated = findings.spectrum_count == 1 and fraction.value < LINES_LEFT_LIMITS[0]
    if sigma.exceeds(RESIDUAL_LIMITS[0], RESIDUAL_ERROR_SIGMA) and not is_tolerated:
        yield Verdict("check", f"{reason} Distrust features in the channels of sky_line_mask.")
    level = findings.continuum_left
    if level.value > 0 and level.exceeds(CONTINUUM_LEFT_LIMIT, RESIDUAL_ERROR_SIGMA):
        yield Verdict(
            "check",
            f"All spectra keep a uniform continuum of {level.value:.1f} times the noise. Unless a "
            "source fills the field, it is sky: give sky_state='present' (--sky-state).",
        )


def classify_findings(findings: Findings, notes: Iterable[str]) -> Verdict:
    """Return the worst verdict that the figures and the warnings ``notes`` call for."""
    residual = f"What is left on the sky lines is {describe_residual(findings)}."
    if math.isnan(findings.residual_sigma.value):
        residual = "The input shows no sky lines."
    loss = "No source light was found in what was removed."
    if findings.spectrum_count < MIN_SAMPLE_SIZE:
        loss = "There are too few spectra to look for source light in what was removed."
    return select_worst(
        [
            Verdict("good", f"{residual} {loss}"),
            *classify_source_loss(findings),
            *classify_notes(notes),
            *_classify_sky_left(findings),
            *_classify_faulty_spectra(findings),
        ]
    )
