"""The errors and warnings that users can cause."""

import threading
import warnings
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Literal

from astropy.utils.exceptions import AstropyUserWarning

__all__ = ["SkySubtractionError", "SkySubtractionWarning"]

# Every warning starts with one of these: the result is wrong, may be wrong, or is fine.
SERIOUS, CHECK, MINOR = "Serious: ", "Check: ", "Minor: "

# The warning filters belong to the process, so only one thread at a time may swap them.
_FILTERS = threading.RLock()


class SkySubtractionError(ValueError):
    """The input cannot be cleaned as given. The message names the cause.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> try:
    ...     sa.ZAPSkySubtractor(zero_level="mode")
    ... except sa.SkySubtractionError as error:
    ...     print(error)
    zero_level must be one of mean, median, sigclip, none; got 'mode'.
    """


class SkySubtractionWarning(AstropyUserWarning):
    """Something about a result deserves a look.

    The message starts with ``Serious`` if the result is wrong, with ``Check`` if it may be, and
    else with ``Minor``.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.filterwarnings("error", "Serious|Check", sa.SkySubtractionWarning)
    ...     clean = sa.subtract_sky(sa.simulate.long_slit(60).data, is_sky="auto")
    """


def merge_notes(notes: Iterable[tuple[str, Iterable[str]]]) -> tuple[str, ...]:
    """Return each of the notes of several named inputs once, with the inputs that gave it."""
    inputs_by_note: dict[str, list[str]] = {}
    for name, input_notes in notes:
        for note in input_notes:
            inputs_by_note.setdefault(note, []).append(name)
    return tuple(
        note.replace(": ", f": In {', '.join(names)}: ", 1)
        for note, names in inputs_by_note.items()
    )


def warn(notes: Iterable[str]) -> None:
    """Warn of each note, at the caller's caller."""
    with _FILTERS:
        for note in notes:
            warnings.warn(note, SkySubtractionWarning, stacklevel=3)


@contextmanager
def filter_library_warnings(action: Literal["ignore", "error"] = "ignore") -> Generator[None]:
    """Hide what a library warns of, or raise it."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter(action)
        yield


@contextmanager
def wrap_errors(what: str) -> Generator[None]:
    """Report any failure to parse outside input as one line that starts with ``what``."""
    try:
        yield
    except SkySubtractionError:
        raise
    except MemoryError:
        raise SkySubtractionError(f"{what}: it claims more data than fits in memory.") from None
    except Exception as error:  # parsers raise every kind of error on damaged input
        text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        cause = " ".join(text.split())[:200].rstrip(".")
        raise SkySubtractionError(f"{what}: {cause}.") from error
