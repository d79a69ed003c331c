"""The figures of an assessment."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Measurement(NamedTuple):
    """A ``value`` and its standard ``error``. Both are NaN if the data cannot show it."""

    value: float = np.nan
    error: float = np.nan

    def exceeds(self, limit: float, sigma: float) -> bool:
        """Return whether the size of the value is over ``limit``, and over ``sigma`` errors."""
        return bool(abs(self.value) > max(limit, sigma * self.error))

    def __repr__(self) -> str:
        return "unknown" if np.isnan(self.value) else f"{self.value:.2g} +/- {self.error:.1g}"


NOT_MEASURED = Measurement()


class Finding(NamedTuple):
    """A ``measurement``, and the ``location`` at which it was made, in words."""

    measurement: Measurement = NOT_MEASURED
    location: str = ""


NOT_FOUND = Finding()


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that is measured. `Assessment.metrics` defines the figures."""

    spectrum_count: int
    has_sky_lines: bool
    sky_lines_left: Measurement = NOT_MEASURED
    residual_sigma: Measurement = NOT_MEASURED
    continuum_left: Measurement = NOT_MEASURED
    negative_lines: Finding = NOT_FOUND
    negative_continuum: Measurement = NOT_MEASURED
    source_lines_removed: Finding = NOT_FOUND
    source_continuum_removed: Finding = NOT_FOUND
    bad_spectra: Finding = NOT_FOUND


def measure_fraction(count: int | np.integer, total_count: int) -> Measurement:
    """Return the fraction ``count / total_count``, with its binomial error."""
    fraction = float(count / total_count)
    return Measurement(fraction, float(np.sqrt(max(count * (1 - fraction), 1)) / total_count))
