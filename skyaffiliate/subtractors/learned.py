"""What a method learns from an exposure."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..exceptions import SkySubtractionError


@dataclass(frozen=True, eq=False)
class Learned:
    """Plain arrays, which is what lets any model be saved, resampled and rescaled.

    Attributes
    ----------
    wavelength : ndarray
        In Angstrom, ascending.
    level : ndarray
        The sky that all spectra share.
    curves : dict of ndarray
        Other spectra: in flux units, with ``wavelength`` along the last axis. The one named
        ``"components"`` is shown in plots.
    values : dict of ndarray
        Everything that changes with neither grid nor unit.
    cache : object
        Work that ``estimate`` may reuse if it follows at once. A model does not keep it.
    """

    wavelength: np.ndarray
    level: np.ndarray
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    cache: Any = None

    def with_spectra(self, function: Callable[[np.ndarray], np.ndarray]) -> Learned:
        """Return a copy with ``function`` applied to the level and to every curve."""

        def convert_curve(array: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(function(array), np.float32)

        curves = {name: convert_curve(curve) for name, curve in self.curves.items()}
        return replace(self, level=convert_curve(self.level), curves=curves)

    def check(self) -> None:
        """Raise ValueError unless the level and every curve lie on rising wavelengths."""
        spectra = [self.level, *self.curves.values()]
        if {array.shape[-1:] for array in spectra} != {self.wavelength.shape}:
            raise ValueError("its arrays do not fit its wavelengths")
        if "counts" in self.values and self.select_components().max(initial=-1) >= len(
            self.curves["components"]
        ):
            raise ValueError("it lacks components")
        if not (np.all(np.diff(self.wavelength) > 0) and np.isfinite(self.wavelength).all()):
            raise ValueError("its wavelengths do not rise")

    def select_components(self, n_components: Any = None) -> np.ndarray:
        """Return which stored components are in use, given a count for all segments or each.

        This needs the values ``segment`` (of each stored component, in order of strength)
        and ``counts`` (the automatic choice for each segment).
        """
        segment, automatic = self.values["segment"], self.values["counts"]
        counts = (
            automatic
            if n_components is None
            else broadcast_to_segments(n_components, automatic.size, "n_components")
        )
        stored = np.bincount(segment, minlength=automatic.size)
        if np.any(counts > stored):
            raise SkySubtractionError(
                f"The model holds {', '.join(map(str, stored))} components; got "
                f"n_components={n_components!r}. Fit again with that count; the data may "
                "support no more."
            )
        return np.flatnonzero(
            np.arange(segment.size) - np.searchsorted(segment, segment) < counts[segment]
        )


def broadcast_to_segments(value: Any, n_segments: int, name: str) -> np.ndarray:
    """Return an option that is given for all segments, or for each, as one value for each."""
    if np.size(value) not in (1, n_segments):
        raise SkySubtractionError(
            f"{name} has {np.size(value)} values, but the data spans {n_segments} segments."
        )
    return np.broadcast_to(value, n_segments)


def build_segment_values(
    components: list[np.ndarray], variances: list[np.ndarray], counts: list[int]
) -> dict[str, np.ndarray]:
    """Return the values of `Learned` that describe each segment's principal components."""
    table = np.full((len(variances), max(map(len, variances))), np.nan, np.float32)
    for row, values in zip(table, variances, strict=True):
        row[: values.size] = values
    segment = np.repeat(
        np.arange(len(components)), [len(segment_components) for segment_components in components]
    )
    return {"variances": table, "segment": segment, "counts": np.array(counts)}
