"""specutils' spectra, collections and lists."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy from astropy.nddata import VarianceUncertainty

from ..core.blocks import POWER, Stored
from ..core.estimate import Product, Renderer
from ..core.spectra import Spectra, get_output_type
from ..core.units import compute_flux_factor, convert_to_angstrom
from ..exceptions import SkySubtractionError, filter_library_warnings
from ..io.headers import Card
from ..io.timing import parse_timing
from .base import (
    Container,
    describe_uncertainty,
    require_uncertainty,
    wrap_arrays,
    wrap_uncertainty,
)


def _rebuild_spectrum(spectrum: Any, flux: np.ndarray, uncertainty: Any) -> Any:
    """Return a spectrum like this one; its spectral axis carries redshift and rest value."""
    with filter_library_warnings():  # Spectrum1D is deprecated
        return type(spectrum)(
            flux=flux << spectrum.unit,
            spectral_axis=spectrum.spectral_axis,
            wcs=spectrum.wcs,
            spectral_axis_index=spectrum.spectral_axis_index,
            uncertainty=uncertainty,
            mask=copy.copy(spectrum.mask),
            meta=copy.deepcopy(spectrum.meta),
        )


class SpectrumContainer(Container):
    """Adapts a ``Spectrum`` of up to three dimensions."""

    def __init__(self, spectrum: Any, uncertainty: Any) -> None:
        self.spectrum, self.axis = spectrum, spectrum.spectral_axis_index
        wcs = spectrum.wcs
        self.spectra = Spectra(
            wrap_arrays(spectrum.data, spectrum.mask, self.axis),
            convert_to_angstrom(spectrum.spectral_axis),
            unit=str(spectrum.unit),
            timing=parse_timing(spectrum.meta),
            celestial=wcs.celestial.deepcopy if getattr(wcs, "has_celestial", False) else None,
        )
        self.attach_uncertainty(uncertainty, spectrum.uncertainty, spectrum.unit)

    def get_shape(self) -> tuple[int, ...]:
        """Return the shape of the object's own arrays."""
        return self.spectrum.data.shape

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a new spectrum."""
        uncertainty = self.render_uncertainty(spectra, renderer) if product == "clean" else None
        return _rebuild_spectrum(
            self.spectrum, self.render_array(spectra, renderer, product), uncertainty
        )


class CollectionContainer(Container):
    """Adapts a ``SpectrumCollection``."""

    def __init__(self, collection: Any, uncertainty: Any) -> None:
        self.collection, flux = collection, collection.flux
        self.spectra = Spectra(
            wrap_arrays(flux.value, collection.mask, -1),
            convert_to_angstrom(collection.spectral_axis).reshape(-1, flux.shape[-1]),
            unit=str(flux.unit),
            timing=parse_timing(collection.meta),
        )
        self.attach_uncertainty(uncertainty, collection.uncertainty, flux.unit)

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a new collection."""
        original = self.collection
        return type(original)(
            flux=self.render_array(spectra, renderer, product) << original.flux.unit,
            spectral_axis=original.spectral_axis,
            wcs=original.wcs,
            uncertainty=self.render_uncertainty(spectra, renderer) if product == "clean" else None,
            mask=copy.copy(original.mask),
            meta=copy.deepcopy(original.meta),
        )


def _pad_grid(grid: np.ndarray, size: int) -> tuple[np.ndarray, slice]:
    """Return a grid that ascends and goes on to ``size`` channels, and the slice of ``grid``."""
    channels = slice(0, grid.size) if grid[-1] > grid[0] else slice(grid.size - 1, None, -1)
    last, step = grid[channels][-1], np.diff(grid[channels][-2:])
    return np.r_[grid[channels], last + step * np.arange(1, size - grid.size + 1)], channels


class ListContainer(Container):
    """Adapts a list of 1-D spectra, each with its own grid, length, unit and uncertainty."""

    def __init__(self, items: Sequence[Any], uncertainty: Any) -> None:
        self.items, unit = items, items[0].unit
        self.uncertainties = self._parse_uncertainties(uncertainty)
        shape = (len(items), max(item.data.size for item in items))
        flux = np.full(
            shape, np.nan, np.result_type(np.float32, *{item.data.dtype for item in items})
        )
        variance = np.full(shape, np.nan)
        bad, grids, kinds = np.zeros(shape, bool), {}, {}
        self.channel_slices, self.factors = [], []
        for i, (item, error) in enumerate(zip(items, self.uncertainties, strict=True)):
            if id(axis := item.spectral_axis) not in grids:
                if axis.size < 2:
                    raise SkySubtractionError(f"Spectrum {i} has fewer than two channels.")
                grids[id(axis)] = _pad_grid(convert_to_angstrom(axis), shape[1])
            grid, channels = grids[id(axis)]
            factor = (
                1.0
                if item.unit == unit
                else compute_flux_factor(str(item.unit), str(unit), grid[channels])
            )
            flux[i, channels] = item.data * factor
            if item.mask is not None:
                bad[i, channels] = item.mask
            if (key := (type(error), error and error.unit, item.unit)) not in kinds:
                kinds[key] = describe_uncertainty(error, item.unit)
            if description := kinds[key]:
                with np.errstate(divide="ignore"):
                    item_variance = error.array.astype(float) ** (2 / POWER[description[0]])
                variance[i, channels] = item_variance * (description[1] * factor) ** 2
                if description[0] == "ivar":
                    bad[i, channels] |= error.array == 0
            self.channel_slices.append(channels)
            self.factors.append(factor)
        wavelength = [grids[id(item.spectral_axis)][0] for item in items]
        stored = Stored(flux, bad, None if np.isnan(variance).all() else variance)
        self.spectra = Spectra(
            stored,
            wavelength[0] if len(grids) == 1 else np.array(wavelength),
            unit=str(unit),
            timing=parse_timing(items[0].meta),
        )

    def _parse_uncertainties(self, user_uncertainty: Any) -> list[Any]:
        if user_uncertainty is None:
            return [item.uncertainty for item in self.items]
        if not isinstance(user_uncertainty, list | tuple):
            require_uncertainty(user_uncertainty, (len(self.items), self.items[0].data.size))
            user_uncertainty = [
                wrap_uncertainty(user_uncertainty, row) for row in user_uncertainty.array
            ]
        if len(user_uncertainty) != len(self.items):
            raise SkySubtractionError(
                f"There are {len(user_uncertainty)} uncertainties for {len(self.items)} spectra."
            )
        for item, error in zip(self.items, user_uncertainty, strict=True):
            require_uncertainty(error, item.data.shape)
        return list(user_uncertainty)

    def _split_variance(self, variance: np.ndarray) -> list[np.ndarray]:
        rows = zip(variance, self.channel_slices, self.factors, strict=True)
        return [row[channels] / factor**2 for row, channels, factor in rows]

    def with_variance(self, variance: np.ndarray) -> Container:
        """Return the same data with a ``variance``, which has the shape of the stored flux."""
        rows = self._split_variance(variance)
        return ListContainer(self.items, list(map(VarianceUncertainty, rows)))

    def split_channels(self, values: np.ndarray) -> Any:
        """Return one array if all spectra have the same values, and else a list."""
        padded = np.broadcast_to(values, self.spectra.stored.flux.shape)
        rows = [row[channels] for row, channels in zip(padded, self.channel_slices, strict=True)]
        return rows[0] if all(np.array_equal(row, rows[0]) for row in rows) else rows

    def render_uncertainty(self, spectra: Spectra, renderer: Renderer) -> Any:
        """Return a list with each spectrum's uncertainty, or None if none has any."""
        if all(error is None for error in self.uncertainties):
            return None
        ones = np.broadcast_to(np.float32(1), spectra.stored.flux.shape)
        unit_variance = replace(spectra, stored=replace(spectra.stored, uncertainty=ones))
        ratio, results = unit_variance.render(renderer, "uncertainty"), []
        for error, row, channels in zip(
            self.uncertainties, ratio, self.channel_slices, strict=True
        ):
            power = POWER.get(getattr(error, "uncertainty_type", ""), 0) / 2
            results.append(error and wrap_uncertainty(error, error.array * row[channels] ** power))
        return results

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a new list of the same class, with each spectrum on its own grid."""
        skies = spectra.render(renderer, "sky")
        errors = (product == "clean" and self.render_uncertainty(spectra, renderer)) or [
            None
        ] * len(skies)
        results = []
        for i, item in enumerate(self.items):
            sky = skies[i, self.channel_slices[i]] / self.factors[i]
            flux = item.data - sky if product == "clean" else sky
            dtype = get_output_type(item.data.dtype)
            results.append(_rebuild_spectrum(item, flux.astype(dtype, copy=False), errors[i]))
        return type(self.items)(results)  # type: ignore[call-arg]
