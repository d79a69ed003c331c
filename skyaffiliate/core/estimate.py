"""The sky of every spectrum in compact form, and the products made from it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..numerics.arrays import gather_rows, multiply_fortran
from ..numerics.grids import fill_gaps
from ..numerics.voxels import Voxels
from .blocks import POWER, Encoding, Kind, Stored

Product = Literal["clean", "sky", "uncertainty"]
type Index = slice | np.ndarray
MIN_VARIANCE_RATIO = 0.05  # after the subtraction, over that before
PRODUCT_CHANNELS, PRODUCT_SIZE = 256, 500_000  # channels and coefficients in one product


def _select_rows(rows: np.ndarray, spectra: Index) -> np.ndarray:
    if isinstance(spectra, np.ndarray) and spectra.dtype != bool:
        return gather_rows(rows, spectra)
    return rows[spectra]


def _sum_products(factors: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the sum of ``rows @ basis`` over the pairs, with one product for a run of channels."""
    rows, basis = factors[0]
    if len(factors) == 1:
        return multiply_fortran(rows, basis)
    result = np.empty((basis.shape[1], len(rows)), np.result_type(rows, basis))
    for start in range(0, len(result), PRODUCT_CHANNELS):
        run, bases, columns = slice(start, start + PRODUCT_CHANNELS), [], []
        for rows, basis in factors:
            # Rows of a basis that cover only a few channels are skipped elsewhere.
            used_rows = np.flatnonzero(basis[:, run].any(axis=1))
            item = slice(used_rows[0], used_rows[-1] + 1) if used_rows.size else slice(0)
            bases.append(basis[item, run])
            columns.append(rows.T[item])
        basis = np.concatenate(bases)
        for first in range(0, len(rows), step := PRODUCT_SIZE // (len(basis) + 1) + 1):
            piece = np.concatenate([item[:, first : first + step] for item in columns])
            np.matmul(basis.T, piece, out=result[run, first : first + step])
    return result.T


@dataclass(frozen=True, eq=False)
class Table:
    """A (spectra, channels) array, held as ``rows @ basis``, or whole as ``rows``.

    With ``choice``, each spectrum has one factor in ``rows``, and its own row of ``basis``.
    The tables in ``parts`` are added.
    """

    rows: np.ndarray
    basis: np.ndarray | None = None
    choice: np.ndarray | None = None
    parts: tuple[Table, ...] = ()

    @classmethod
    def of(cls, n_spectra: int, common: np.ndarray, *terms: tuple[np.ndarray, np.ndarray]) -> Table:
        """Build from one spectrum for all, plus (coefficients, basis) pairs."""
        rows = np.vstack([np.ones(n_spectra, np.float32), *(t[0].T for t in terms)]).T
        basis = np.vstack([common, *(t[1] for t in terms)])
        return cls(rows.astype(np.float32, copy=False), basis.astype(np.float32))

    def add_table(self, other: Table) -> Table:
        """Return the sum of two tables."""
        return replace(self, parts=(*self.parts, other))

    def _iter_tables(self) -> Iterator[Table]:
        yield self
        for part in self.parts:
            yield from part._iter_tables()

    def _get_factors(self, spectra: Index, channels: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return a part as ``rows`` and a ``basis``, whose product it is."""
        assert self.basis is not None
        rows = _select_rows(self.rows, spectra)
        if self.choice is None:
            return rows, self.basis[:, channels]
        choice = self.choice[spectra]
        used_choices = np.flatnonzero(np.bincount(choice)).astype(choice.dtype)
        selection = (choice == used_choices[:, None]).astype(rows.dtype)
        return np.multiply(selection, rows.T, out=selection).T, self.basis[used_choices, channels]

    def __call__(self, spectra: Index = slice(None), channels: slice = slice(None)) -> np.ndarray:
        """Return a part, as a new array."""
        tables = list(self._iter_tables())
        factors = [
            table._get_factors(spectra, channels) for table in tables if table.basis is not None
        ]
        dense_parts = [table.rows[spectra, channels] for table in tables if table.basis is None]
        result = _sum_products(factors) if factors else dense_parts.pop(0).copy()
        for part in dense_parts:
            result += part
        return result

    def scale_rows(self, factors: np.ndarray | None) -> Table:
        """Scale each spectrum by its factor, if there are any."""
        if factors is None:
            return self
        parts = tuple(part.scale_rows(factors) for part in self.parts)
        return replace(self, rows=self.rows * factors[:, None], parts=parts)

    def select_spectra(self, spectra: np.ndarray) -> Table:
        """Return the table of only these spectra."""
        choice = None if self.choice is None else self.choice[spectra]
        parts = tuple(part.select_spectra(spectra) for part in self.parts)
        return Table(_select_rows(self.rows, spectra), self.basis, choice, parts)

    def map_channels(self, function: Any) -> Table:
        """Apply a function that is linear and acts along the channels."""
        parts = tuple(part.map_channels(function) for part in self.parts)
        if self.basis is None:
            return Table(function(self.rows), parts=parts)
        return replace(self, basis=function(self.basis), parts=parts)


@dataclass(frozen=True, eq=False)
class SkyEstimate:
    """What a method makes of one exposure.

    Attributes
    ----------
    sky : Table
    variance_ratio : Table or None
        The variance after the subtraction over that before; None if it is 1.
    left_out : Voxels or None
        Samples that were kept out of the fit. There the ratio's departure from 1 changes
        sign: the sky's error adds to the noise, instead of having absorbed some of it.
    coefficients : ndarray, Table or None
        (spectra, components), for display.
    error : ndarray or None
        The variance of a faint spectrum's sky in each channel, over that of its noise.
    source_mask : ndarray of bool or None
        The sources, if the fit has shown more than were known before it.
    colours : ndarray or None
        The continuum of a cube, less what its sky lines predict, in white light and two colours.
    warnings : tuple of str
        Messages for the user.
    """

    sky: Table
    variance_ratio: Table | None = None
    left_out: Voxels | None = None
    coefficients: np.ndarray | Table | None = None
    error: np.ndarray | None = None
    source_mask: np.ndarray | None = None
    colours: np.ndarray | None = None
    warnings: tuple[str, ...] = ()


class Renderer:
    """Makes any part of any product in the user's own order, unit and precision."""

    def __init__(self, estimate: SkyEstimate, encoding: Encoding, dtype: np.dtype) -> None:
        self.encoding, self.dtype = encoding, dtype
        order = slice(None, None, -1 if encoding.descending else 1)

        def convert_to_stored(curves: np.ndarray) -> np.ndarray:
            out = np.empty(curves.shape, dtype)
            return np.multiply(curves[:, order], np.float64(encoding.scale), out=out)

        self.sky = estimate.sky.map_channels(convert_to_stored)
        ratio, left_out = estimate.variance_ratio, estimate.left_out
        self.ratio = ratio and ratio.map_channels(lambda a: np.ascontiguousarray(a[:, order]))
        self.left_out = left_out and left_out.reorder_channels(order)
        self.flat = (
            None
            if encoding.flat is None
            else np.array([fill_gaps(row, 1) for row in encoding.flat])
        )
        self.held: np.ndarray | None = None

    def select_spectra(self, spectra: np.ndarray) -> Renderer:
        """Return a renderer that holds, and makes, the sky of exactly these spectra."""
        other = copy.copy(self)
        other.sky, other.held = self.sky.select_spectra(spectra), spectra
        return other

    def with_kind(self, kind: Kind) -> Renderer:
        """Return a renderer of the same sky for another kind of uncertainty."""
        other = copy.copy(self)
        other.encoding = replace(self.encoding, kind=kind)
        return other

    def __call__(
        self, products: tuple[Product, ...], stored: Stored, spectra: Index, channels: slice
    ) -> list[np.ndarray]:
        """Return ``products`` for the given spectra and channels, which ``stored`` holds.

        Samples that hold no data come back as they were, with a sky of zero. Flagged ones
        lose their sky, and keep their uncertainty.
        """
        flux = stored.flux.astype(self.dtype, copy=False)
        padding, unusable = stored.find_gaps(flux, self.encoding, spectra, channels)
        result = []
        for product in products:
            if product == "uncertainty":
                result.append(
                    self._render_uncertainty(stored.uncertainty, unusable, spectra, channels)
                )
                continue
            sky = self.sky(spectra if self.held is None else slice(None), channels)
            if self.flat is not None:
                sky *= self.flat[spectra, channels]
            if padding is not None:
                np.copyto(sky, 0, where=padding)
            if product == "sky":
                np.copyto(sky, 0, where=~np.isfinite(flux))
            result.append(sky if product == "sky" else np.subtract(flux, sky, out=sky))
        return result

    def _render_uncertainty(
        self, stored: np.ndarray, unusable: np.ndarray | None, spectra: Index, channels: slice
    ) -> np.ndarray:
        if self.ratio is None:
            return stored.astype(get_float_type(stored.dtype))
        ratio = self.ratio(spectra, channels).astype(get_float_type(stored.dtype), copy=False)
        if self.left_out is not None:
            samples = self.left_out.get_indices(spectra, channels)
            ratio[samples] = 1 + np.abs(ratio[samples] - 1)
        ratio.clip(MIN_VARIANCE_RATIO, np.inf, out=ratio)
        if unusable is not None:
            np.copyto(ratio, 1, where=unusable)
        if self.encoding.kind != "var":
            ratio **= POWER[self.encoding.kind] / 2
        return np.multiply(stored, ratio, out=ratio)


def get_float_type(dtype: np.dtype) -> np.dtype:
    """Return the native type for results: the data's own, or float32 for small integers."""
    return np.promote_types(dtype, np.float32).newbyteorder("=")
