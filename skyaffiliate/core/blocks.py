"""One block of spectra: from the user's arrays to float32, and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..numerics.arrays import gather_spectra

Kind = Literal["var", "std", "ivar", "istd"]
POWER = {"var": 2, "std": 1, "ivar": -2, "istd": -1}  # of the standard deviation, in each kind
SLAB_SIZE = 250_000  # samples
MAX_FLUX = 1e15  # flux whose square is safe in single precision


@dataclass(frozen=True, eq=False)
class Encoding:
    """How stored values relate to those that the methods see.

    Attributes
    ----------
    scale : float
        Stored flux per internal unit. It keeps squares of the flux within single precision.
    descending : bool
        The stored wavelengths fall. Internal ones always rise.
    dead, empty : ndarray of bool or None
        An exact zero is normally padding. In photon counts it is a measurement, except
        in these stored channels and these spectra, which hold nothing else.
    kind : {"var", "std", "ivar", "istd"}
        What the uncertainty array holds. A zero in an inverse one flags the sample.
    sigma_unit : float
        Flux units per unit of the standard deviation.
    flat : ndarray or None
        The (spectra, stored channels) throughput, by which the flux is divided; NaN if unknown.
    """

    scale: float = 1.0
    descending: bool = False
    dead: np.ndarray | None = None
    empty: np.ndarray | None = None
    kind: Kind = "var"
    sigma_unit: float = 1.0
    flat: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Stored:
    """The user's arrays or a part of them, with the spectral axis last.

    ``bad`` is non-zero where a sample is flagged, and ``absent`` where it saw no sky.
    """

    flux: Any
    bad: Any = None
    uncertainty: Any = None
    absent: Any = None

    def map_arrays(self, function: Any) -> Stored:
        """Apply ``function`` to each array."""
        arrays = (self.flux, self.bad, self.uncertainty, self.absent)
        return Stored(*(None if a is None else function(a) for a in arrays))

    def select_part(self, index: Any) -> Stored:
        """Return a part as (spectra, channels) arrays; a view where possible."""
        return self.map_arrays(lambda a: (part := np.asarray(a[index])).reshape(-1, part.shape[-1]))

    def get_flags(self, encoding: Encoding) -> np.ndarray | None:
        """Return where samples are flagged; None if none can be."""
        is_flagged = None if self.bad is None else self.bad.astype(bool, copy=False)
        if self.uncertainty is not None and POWER[encoding.kind] < 0:
            is_flagged = (
                self.uncertainty == 0
                if is_flagged is None
                else is_flagged | (self.uncertainty == 0)
            )
        return is_flagged

    def find_gaps(
        self, flux: np.ndarray, encoding: Encoding, spectra: Any, channels: Any = slice(None)
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return where samples are padding, and where they are that or flagged; None if nowhere."""
        padding, flagged = flux == 0, self.get_flags(encoding)
        if encoding.dead is not None and encoding.empty is not None:
            no_counts = encoding.dead[channels] | encoding.empty[spectra, None]
            padding &= no_counts if flagged is None else no_counts | flagged
        if self.absent is not None:
            padding |= self.absent
        padding_or_none = padding if padding.any() else None
        if flagged is None or not flagged.any():
            return padding_or_none, padding_or_none
        return padding_or_none, flagged if padding_or_none is None else padding_or_none | flagged


def _reverse_channels(channels: slice | np.ndarray, n: int) -> slice | np.ndarray:
    """Return the same channels of ``n``, counted and ordered from the other end."""
    if isinstance(channels, slice):
        start, stop, _ = channels.indices(n)
        return slice(n - stop, n - start)
    return n - 1 - channels[::-1]


@dataclass(frozen=True, eq=False)
class Block:
    """Some spectra, converted when first asked for.

    Attributes
    ----------
    index : ndarray of int
        Which spectra these are, counted along the flattened field.
    rows : ndarray of int or None
        Their rows in ``stored.uncertainty``, if that is a whole field.
    """

    index: np.ndarray
    stored: Stored
    encoding: Encoding
    rows: np.ndarray | None = None

    @classmethod
    def from_stored(
        cls, stored_field: Stored, encoding: Encoding, index: np.ndarray, rows: np.ndarray
    ) -> Block:
        """Return the spectra ``index``, which are ``rows`` in the flattened ``stored_field``."""
        if POWER[encoding.kind] < 0 or stored_field.uncertainty is None:
            return cls(index, stored_field.map_arrays(lambda a: gather_spectra(a, rows)), encoding)
        # Most work never looks at the uncertainty, so its rows are only taken if it does.
        stored = replace(stored_field, uncertainty=None).map_arrays(
            lambda a: gather_spectra(a, rows)
        )
        return cls(index, replace(stored, uncertainty=stored_field.uncertainty), encoding, rows)

    def _reorder_channels(self, array: np.ndarray) -> np.ndarray:
        return array[:, ::-1] if self.encoding.descending else array

    def _scale_values(self, array: np.ndarray, factor: float, power: int = 1) -> np.ndarray:
        array = self._reorder_channels(array)
        if factor == 1:
            return np.array(array, np.float32, order="F")
        # In double precision, which the factor may need.
        out = np.empty(array.shape, np.float32, order="F")
        return np.multiply(array, np.float64(factor) ** power, out=out, casting="unsafe")

    def read(self, channels: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return the flux as a new (spectra, channels) array, with NaN for no data."""
        encoding, stored = self.encoding, self.stored
        if encoding.descending:
            channels = _reverse_channels(channels, stored.flux.shape[1])
        if self.rows is not None:
            stored = replace(stored, uncertainty=None)
        stored = stored.map_arrays(lambda a: a[:, channels])
        with np.errstate(over="ignore", invalid="ignore"):
            flux = self._scale_values(stored.flux, encoding.scale, -1)
        stored_order = self._reorder_channels(flux)
        unusable = stored.find_gaps(stored_order, encoding, self.index, channels)[1]
        if encoding.flat is not None:
            stored_order /= encoding.flat[:, channels][self.index]
        if unusable is not None:
            np.copyto(stored_order, np.nan, where=unusable)
        # Infinities, and values whose squares would overflow, are no data either.
        if flux.size and max(np.fmax.reduce(flux, None), -np.fmin.reduce(flux, None)) > MAX_FLUX:
            np.copyto(flux, np.nan, where=np.abs(flux) > MAX_FLUX)
        return flux

    def split_channels(self) -> list[slice]:
        """Return runs of channels that are small enough to stay in the processor's cache."""
        n, step = self.stored.flux.shape[1], max(SLAB_SIZE // self.index.size, 1)
        return [slice(start, min(start + step, n)) for start in range(0, n, step)]

    def read_variance(self) -> np.ndarray | None:
        """Return the variance as a new array: NaN where it is unknown, and infinite where huge."""
        if self.stored.uncertainty is None:
            return None
        kind, factor = self.encoding.kind, self.encoding.sigma_unit / self.encoding.scale
        stored = self.stored.uncertainty
        with np.errstate(all="ignore"):
            values = self._scale_values(
                stored if self.rows is None else gather_spectra(stored, self.rows),
                factor,
                POWER[kind],
            )
            variance = values if kind == "var" else values ** (2 // POWER[kind])
            if self.encoding.flat is not None:
                variance /= self._reorder_channels(self.encoding.flat[self.index]) ** 2
            np.copyto(variance, np.nan, where=variance <= 0)
            np.copyto(variance, np.inf, where=variance >= MAX_FLUX**2)
        return variance

    @cached_property
    def variance(self) -> np.ndarray | None:
        """The variance, with NaN where it is unknown or infinite; None if the data has none."""
        if (variance := self.read_variance()) is not None:
            np.copyto(variance, np.nan, where=variance == np.inf)
        return variance
