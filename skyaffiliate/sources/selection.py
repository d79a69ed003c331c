"""Which spectra of a field may stand for the sky."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..core.spectra import Spectra
from ..exceptions import CHECK, MINOR, SERIOUS, SkySubtractionError
from ..numerics import robust
from ..sky import Overview
from . import fibres
from .detection import Detection
from .outskirts import describe_outskirts, measure_slit_outskirts
from .segments import MIN_BLANK_FRACTION
from .user import Inputs

LINES_ONLY = "To remove the airglow lines alone, give lines_only=True (--lines-only)."
ONE_SKY_SPECTRUM = (
    f"{CHECK}The sky comes from one spectrum, so every other gains its noise and its bad pixels. "
    "Name more with is_sky (--sky-fibres)."
)
COVERED_BY_STACK = (
    f"{CHECK}The sources of the stack leave this exposure no blank sky, so their faint light is "
    "taken for sky here. An offset sky would keep it."
)
NO_BLANK_SKY = (
    f"{MINOR}The field has no blank sky, so only narrow residuals on sky lines are removed. "
    "If the sky is still in, give offset_sky."
)
SOURCES_AS_SKY = (
    f"{SERIOUS}The field seems to have no blank sky, so source light is being taken for "
    "sky. Give offset_sky (--offset-sky), or lines_only=True (--lines-only)."
)
BRIGHT_SIGMA = 2  # above the median of a filled field, from which a spaxel's features bias the mean
MIN_SKY_ROW_COUNT = 3  # that a search must leave
MAX_LISTED_COUNT = 20  # rejected fibres that a warning names


@dataclass(frozen=True, eq=False)
class Sources:
    """Where the sources are, and what that leaves to learn the sky from.

    Attributes
    ----------
    mask : ndarray of bool
        The spectra that hold sources, in the shape of the field.
    sky_index : ndarray of int
        The spectra to learn from: the blank ones, or all but the bright ones of a filled field.
    filled : bool
        Sources cover the field, and the user has not said where there is sky.
    declared : bool
        The user, and not a search, has said which spectra are sky.
    rejected : dict
        The sky fibres that are left out, each with the reason.
    notes : tuple of str
        What to tell a user who learns the sky from this exposure.
    refusal : str
        Why the sky cannot be learned from it; empty if it can.
    outskirts : bool
        The light of a source reaches the ends of the slit.
    """

    mask: np.ndarray
    sky_index: np.ndarray
    filled: bool = False
    declared: bool = False
    rejected: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    refusal: str = ""
    outskirts: bool = False


def is_unguided(inputs: Inputs) -> bool:
    """Return whether nothing says which of a frame's spectra are sky."""
    return inputs.source_mask is None if inputs.is_sky is None else not inputs.is_sky.any()


def find_sky_rows(detection: Detection, overview: Overview) -> np.ndarray:
    """Return the blank spectra of a frame; none, if sources fill one that has lost its sky."""
    is_sky = detection.is_usable & ~detection.mask
    if not detection.filled and is_sky.sum() >= MIN_SKY_ROW_COUNT:
        return is_sky
    if overview.state != "present":
        return np.zeros_like(is_sky)
    raise SkySubtractionError(
        "Sources fill the slit or the field, so no sky spectrum can be found. Name the "
        "faintest with is_sky= (--sky-fibres), or give offset_sky or lines_only=True."
    )


def _describe_refusal(spectra: Spectra, inputs: Inputs, sources: Sources, needs_sky: bool) -> str:
    """Return why no sky can be learned. ``needs_sky``: it is in, and no spectrum is blank."""
    needs_sky &= not inputs.lines_only
    if needs_sky and spectra.n_spectra == 1 and inputs.is_sky is None:
        return (
            "The data holds only one spectrum, so it cannot show what is sky. Pass it together "
            "with sky spectra, or give those as offset_sky= (--offset-sky). " + LINES_ONLY
        )
    if needs_sky and not spectra.is_cube:
        return (
            "No sky fibres are known. Name them with is_sky= (--sky-fibres), have them found with "
            'is_sky="auto" (--sky-fibres auto), or give a blank '
            "exposure as offset_sky= (--offset-sky). " + LINES_ONLY
        )
    if needs_sky and inputs.source_mask is None:
        return (
            "Sources fill the field and the sky is still in, so the two cannot be told "
            "apart. Give a blank exposure as offset_sky= (--offset-sky), or a source_mask= "
            "(--mask) that leaves the spaxels which you take to be sky. " + LINES_ONLY
        )
    if not sources.sky_index.size:
        return (
            "No sky spectrum is left: all are masked as sources, or hold no data. Check is_sky "
            "and source_mask (True marks a source), or give offset_sky."
        )
    return ""


def _select_all_spectra(is_included: np.ndarray, inputs: Inputs) -> Sources:
    """Return the selection of a filled field."""
    return Sources(
        mask=np.ones_like(is_included),
        sky_index=np.flatnonzero(is_included),
        filled=True,
        notes=() if inputs.lines_only else (NO_BLANK_SKY,),
    )


def _flag_ordinary_spaxels(detection: Detection) -> np.ndarray:
    """Return the spaxels of a filled field that are not much brighter than the median.

    Sources only add light, so the scatter is measured below the median. A fixed fraction of the
    brightest would select on the throughput where the sources have no continuum.
    """
    white = detection.white[detection.is_usable]
    one_sigma_below, median = np.quantile(white, [robust.LOWER_SIGMA_QUANTILE, 0.5])
    limit = median + BRIGHT_SIGMA * (median - one_sigma_below)
    return detection.is_usable & (detection.white <= limit)


def _check_blended_lines(spectra: Spectra, overview: Overview) -> tuple[str, ...]:
    """Return a warning if a source's line covers the field at the wavelength of a sky line."""
    variation = overview.source_lines.blended_variation
    if not variation.any():
        return ()
    peak = np.argmax(variation * overview.line_envelope / overview.noise)
    height = overview.line_envelope[peak] / overview.noise[peak]
    return (
        f"{CHECK}Line emission near {spectra.wavelength[peak]:.0f} Angstrom covers most of the "
        f"field: the sky line there varies by {variation[peak]:.0%}. What all spectra have of it, "
        f"up to {height:.0f} times the noise, is taken for sky; an offset sky would keep it.",
    )


def _check_dark_spectra(detection: Detection) -> tuple[str, ...]:
    """Return a warning if no sky line confirms that the dark spectra lack the sky."""
    dark_fraction = detection.is_dark.sum() / np.isfinite(detection.white).sum()
    if detection.throughput.is_measured or dark_fraction < MIN_BLANK_FRACTION:
        return ()
    return (
        f"{CHECK}{dark_fraction:.0%} of the spectra are much darker than the rest, and are taken "
        "to be unilluminated; no sky line confirms that. If they are the sky, and the rest is a "
        "source, give source_mask or is_sky.",
    )


def _select_spaxels(
    spectra: Spectra, inputs: Inputs, overview: Overview, detection: Detection, mask: np.ndarray
) -> Sources:
    """Return the selection of a cube, in which the user has masked ``mask``."""
    is_guided, is_present = inputs.source_mask is not None, overview.state == "present"
    if detection.filled and (
        (inputs.lines_only and not is_guided)
        or (inputs.auto_mask and not (is_guided and is_present))
    ):
        return _select_all_spectra(_flag_ordinary_spaxels(detection), inputs)
    if detection.filled or not inputs.auto_mask:
        is_trusted = not detection.filled or (is_guided and not inputs.auto_mask)
        return Sources(
            mask,
            np.flatnonzero(~mask),
            declared=not inputs.auto_mask,
            notes=() if is_trusted else (SOURCES_AS_SKY,),
        )
    mask = mask | detection.mask
    notes: tuple[str, ...] = ()
    if inputs.stack_mask is not None:
        if np.mean(~(mask | inputs.stack_mask)[detection.is_usable]) >= MIN_BLANK_FRACTION / 2:
            mask |= inputs.stack_mask
        else:
            notes = (COVERED_BY_STACK,)
    if is_present and not is_guided and not inputs.lines_only:
        if detection.outskirts:
            notes += (describe_outskirts("edge of the field", detection.outskirts),)
        notes += _check_blended_lines(spectra, overview) + _check_dark_spectra(detection)
    return Sources(mask, np.flatnonzero(~mask & detection.is_usable), notes=notes)


def _select_rows(
    spectra: Spectra, inputs: Inputs, overview: Overview, detection: Detection, mask: np.ndarray
) -> Sources:
    """Return the selection of a frame, whose sky spectra are those outside ``mask``."""
    sky_index = np.flatnonzero(~mask)
    rejected = fibres.find_bad_sky_fibres(spectra, sky_index, overview, inputs)
    notes = []
    if rejected and not inputs.is_sky_found:
        listed = [f"{index} ({reason})" for index, reason in rejected.items()]
        more = " and more" if len(listed) > MAX_LISTED_COUNT else ""
        notes.append(
            f"{MINOR}Sky fibres left out: {', '.join(listed[:MAX_LISTED_COUNT])}{more}. "
            "The others give the sky; leave these out of is_sky to silence this."
        )
    if sky_index.size == 1 and spectra.n_spectra > 1:
        notes.append(ONE_SKY_SPECTRUM)
    if inputs.is_sky_found and overview.state == "present":
        notes += _check_dark_spectra(detection)
    fall = measure_slit_outskirts(detection, overview, ~mask)
    if not inputs.lines_only:
        notes += _check_blended_lines(spectra, overview)
    if fall and not inputs.lines_only:
        notes.append(describe_outskirts("ends of the slit", fall))
    return Sources(
        mask,
        np.setdiff1d(sky_index, list(rejected)).astype(int),
        declared=True,
        rejected=rejected,
        notes=tuple(notes),
        refusal="" if inputs.is_sky_found else fibres.check_sky_fibres(detection, overview, ~mask),
        outskirts=bool(fall),
    )


def select_sky_spectra(
    spectra: Spectra, inputs: Inputs, overview: Overview, detection: Detection | None
) -> Sources:
    """Join what the user has said with the ``detection``, which an unguided frame does not have."""
    mask = np.zeros(spectra.shape, bool) if inputs.source_mask is None else inputs.source_mask
    if inputs.is_sky is not None:
        mask = mask | ~inputs.is_sky.reshape(mask.shape)
    is_present = overview.state == "present"
    if detection is None:
        sources = _select_all_spectra(np.ones_like(mask), inputs)
        # Without sky lines, only the user or the file can say that a frame has lost its sky.
        is_known = inputs.sky_state is not None or inputs.is_sky_found or overview.group_fractions
        needs_sky = is_present or not is_known
    elif spectra.is_cube:
        sources = _select_spaxels(spectra, inputs, overview, detection, mask)
        needs_sky = is_present and (detection.filled or spectra.n_spectra == 1)
    else:
        sources = _select_rows(spectra, inputs, overview, detection, mask)
        needs_sky = False
    refusal = _describe_refusal(spectra, inputs, sources, needs_sky)
    return replace(sources, refusal=refusal or sources.refusal)
