"""When an exposure was taken, and for how long."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from astropy.io import fits

from ..core.spectra import Timing

SECONDS_PER_DAY = 86_400
MJD_EPOCH = np.datetime64("1858-11-17")
DURATION_CARDS = "EXPTIME", "XPOSURE", "EXPOSURE", "EXPOSED"
MJD_CARDS = "MJD-OBS", "MJD-BEG", "UTMJD"
DATE_CARDS = "DATE-OBS", "DATE-BEG", "OBSTIME"
TIME_OF_DAY_CARDS = "TIME-OBS", "UTSTART", "UT", "UTC"  # complete a date that has no time
TIMING_CARDS = (*DURATION_CARDS, *MJD_CARDS, *DATE_CARDS, *TIME_OF_DAY_CARDS)


def _get_values(headers: list[Any], keys: tuple[str, ...]) -> list[Any]:
    """Return the non-empty values of the cards ``keys``, in that order."""
    return [header[key] for key in keys for header in headers if header.get(key)]


def _generate_mjds(headers: list[Any]) -> Iterator[float]:
    for value in _get_values(headers, MJD_CARDS):
        with suppress(TypeError, ValueError):
            yield float(value)


def _generate_start_times(headers: list[Any]) -> Iterator[float]:
    """Yield each MJD of the start that the cards give with a time of day."""
    yield from (mjd for mjd in _generate_mjds(headers) if not mjd.is_integer())
    dates = [str(value).strip() for value in _get_values(headers, DATE_CARDS)]
    times = [str(value).strip() for value in _get_values(headers, TIME_OF_DAY_CARDS)]
    for timestamp in [*dates, *(f"{date}T{time}" for date in dates for time in times)]:
        with suppress(ValueError):
            if ":" in timestamp:
                yield (np.datetime64(timestamp, "ms") - MJD_EPOCH) / np.timedelta64(1, "D")


def parse_timing(*sources: Any) -> Timing:
    """Read each card from the first of ``sources`` that has it: headers, or objects' ``meta``."""
    headers = [source for source in sources if isinstance(source, Mapping | fits.Header)]
    headers += [
        meta["header"]
        for meta in headers
        if isinstance(meta, Mapping) and isinstance(meta.get("header"), Mapping | fits.Header)
    ]
    seconds = np.nan
    with suppress(IndexError, TypeError, ValueError):
        seconds = float(_get_values(headers, DURATION_CARDS)[0])
    seconds = seconds if 0 < seconds < np.inf else np.nan
    start = next(_generate_start_times(headers), np.nan)
    may_be_date = bool(np.isnan(start))
    if may_be_date:  # wcslib derives a whole MJD from a date that has no time
        start = next(_generate_mjds(headers), np.nan)
    return Timing(seconds, start + np.nan_to_num(seconds) / 2 / SECONDS_PER_DAY, may_be_date)
