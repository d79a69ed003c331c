"""One set of spectra of a file: as arrays, as the user's objects, and as it is to be written."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
lazy from astropy.nddata import InverseVariance, StdDevUncertainty, VarianceUncertainty
lazy from spectral_cube import BooleanArrayMask, SpectralCube
lazy from specutils import Spectrum, SpectrumCollection

from ..core.blocks import POWER, Encoding, Stored
from ..core.estimate import Product, get_float_type
from ..core.spectra import Backing, PartKey, Spectra, Timing
from ..core.units import convert_to_angstrom, parse_unit
from ..exceptions import filter_library_warnings, wrap_errors
from . import axes, headers
from .array_locations import ArrayLocation
from .checksums import check_checksums
from .file_layout import FileLayout
from .fitsfile import RECORD, FitsFile
from .headers import Card
from .output_hdus import encode_array
from .timing import TIMING_CARDS, parse_timing
from .writer import ArrayUpdate, ProductSource

FILES = "_skyaffiliate_files"  # the attribute in which the user's objects remember their files


@dataclass(frozen=True, eq=False)
class Replacement:
    """A ``product`` that replaces a file's flux, with its header ``cards`` and input ``files``.

    If there is a ``source``, it computes the values when they are needed.
    """

    product: Product
    cards: Sequence[Card]
    files: tuple[Path, ...]
    source: ProductSource | None = None


class Part:
    """A cube or a frame of a file.

    Its arrays are copied into memory when the user first asks for them. From then on those copies
    are cleaned and written, so that changes in place take effect.
    """

    def __init__(
        self,
        layout: FileLayout,
        replacement: Replacement | None = None,
        loaded: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.layout, self.replacement = layout, replacement
        self._loaded = {} if loaded is None else loaded

    def __getstate__(self) -> dict[str, Any]:
        # In a copy, the user's objects would no longer share the memory of the loaded arrays.
        return {name: vars(self)[name] for name in ("layout", "replacement", "_loaded")}

    def check_files(self) -> None:
        """Raise an error if a file has changed since it was read."""
        for location in filter(None, (self.layout.data, self.layout.uncertainty)):
            location.file.check()

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that went into this part."""
        locations = filter(None, (self.layout.data, self.layout.uncertainty))
        paths = tuple(location.file.path for location in locations)
        return paths + (self.replacement.files if self.replacement else ())

    @property
    def _pending_products(self) -> dict[str, Product]:
        if self.replacement is None or self.replacement.source is None:
            return {}
        if self.replacement.product == "clean" and self.layout.uncertainty is not None:
            return {"flux": "clean", "uncertainty": "uncertainty"}
        return {"flux": self.replacement.product}

    def _move_spectral_axis(self, array: np.ndarray | None) -> Any:
        return None if array is None else np.moveaxis(array, self.layout.axis, -1)

    def _get_array(self, key: str, *, load: bool) -> Any:
        """Return the flux or the uncertainty, with the spectral axis last."""
        location = self.layout.data if key == "flux" else self.layout.uncertainty
        if location is None or key in self._loaded:
            return self._loaded.get(key)
        self.check_files()
        stored, replacement = self.layout.read_array(location), self.replacement
        if replacement and replacement.source and key in self._pending_products:
            self._loaded[key] = replacement.source.render(self._pending_products[key])
        elif load:
            self._loaded[key] = stored.astype(get_float_type(stored.dtype))
        return self._loaded.get(key, stored)

    @property
    def unit(self) -> u.UnitBase:
        """The unit of `data`."""
        unit = parse_unit(self.layout.unit) or u.one
        try:
            with filter_library_warnings():
                unit.to_string("fits")
        except ValueError:  # spectral-cube needs that; the text then stays in its meta
            return u.one if len(self.layout.data.shape) == 3 else unit
        return unit

    @property
    def public_axis(self) -> int:
        """Where `data` has its spectral axis: first in a cube, else last."""
        return 0 if len(self.layout.data.shape) == 3 else -1

    @property
    def timing(self) -> Timing:
        """When the exposure was taken, and for how long."""
        return parse_timing(self.layout.data.header, self.layout.data.file.headers[0])

    @property
    def is_single(self) -> bool:
        """Whether the file holds one spectrum, and not a frame with one row."""
        data = self.layout.data
        is_vector = bool(data.column) or data.file.get_data(data.hdu).ndim == 1
        return len(data.extent) == 1 and is_vector

    def _to_public_axes(self, array: np.ndarray) -> np.ndarray:
        return array[0] if self.is_single else np.moveaxis(array, -1, self.public_axis)

    def _build_uncertainty(self, unit: u.UnitBase) -> Any:
        if (array := self._get_array("uncertainty", load=True)) is None:
            return None
        if (kind := self.layout.kind) == "istd":  # Astropy has no class for it
            array, kind = np.square(array), "ivar"
            array.flags.writeable = False
        classes = {"var": VarianceUncertainty, "std": StdDevUncertainty, "ivar": InverseVariance}
        return classes[kind](self._to_public_axes(array), unit=unit ** POWER[kind], copy=False)

    @cached_property
    def uncertainty(self) -> Any:
        """See `Exposure.uncertainty`."""
        return self._build_uncertainty(self.unit)

    def _load_flux_and_mask(self) -> tuple[np.ndarray, np.ndarray]:
        self.check_files()
        flux = self._get_array("flux", load=True)
        is_bad = ~np.isfinite(flux)
        for flags in self.layout.bad, self.layout.absent:
            is_bad |= False if flags is None else self._move_spectral_axis(flags) != 0
        return self._to_public_axes(flux), self._to_public_axes(is_bad)

    @cached_property
    def data(self) -> Any:
        """See `Exposure.data`."""
        flux, is_bad = self._load_flux_and_mask()
        with wrap_errors(f"Cannot make an object of HDU {self.layout.data}"):
            if (header := self._build_cube_header()) is not None:
                data = self._build_cube(flux << self.unit, is_bad, header)
            else:
                data = self._build_spectrum(flux << self.unit, is_bad, self.uncertainty)
                data.mask.flags.writeable = False  # the flags are written back as they came
        setattr(data, FILES, self.files)
        return data

    def to_spectrum(self) -> Any:
        """See `Exposure.to_spectrum`."""
        flux, is_bad = self._load_flux_and_mask()
        unit = parse_unit(self.layout.unit) or u.one
        with wrap_errors(f"Cannot make a Spectrum of HDU {self.layout.data}"):
            header = self._build_cube_header()
            wcs = None if header is None else axes.parse_wcs(header)
            spectrum = self._build_spectrum(
                flux << unit, is_bad, self._build_uncertainty(unit), wcs
            )
        setattr(spectrum, FILES, self.files)
        return spectrum

    def _build_header(self) -> fits.Header:
        """Return the header of the axes, with the primary's cards on when it was taken."""
        header, primary = self.layout.header.copy(), self.layout.data.file.headers[0]
        header.update(
            {key: primary[key] for key in TIMING_CARDS if key in primary and key not in header}
        )
        if self.replacement is not None:
            headers.mark_as_processed(header, self.replacement.cards)
        return header

    def _build_cube_header(self) -> fits.Header | None:
        """Return a standard header, if this is a cube with celestial axes and regular channels."""
        layout = self.layout
        if len(layout.data.shape) != 3 or layout.axis != 0:
            return None
        if axes.parse_celestial_wcs(layout.header) is None:
            return None
        return axes.build_cube_header(self._build_header(), layout.spectral)

    def _build_cube(self, flux: u.Quantity, is_bad: np.ndarray, header: fits.Header) -> Any:
        header.remove("BUNIT", ignore_missing=True)
        wcs = axes.parse_wcs(header)
        with filter_library_warnings():
            cube = SpectralCube(flux, wcs, mask=BooleanArrayMask(~is_bad, wcs), header=header)
        if self.layout.unit and self.unit == u.one:
            cube.meta["BUNIT"] = self.layout.unit
        return cube

    def _build_spectrum(
        self, flux: u.Quantity, is_bad: np.ndarray, uncertainty: Any, wcs: Any = None
    ) -> Any:
        spectral_axis = self.layout.spectral.values
        arguments = {
            "spectral_axis": spectral_axis,
            "uncertainty": uncertainty,
            "mask": is_bad,
            "meta": {"header": self._build_header()},
        }
        if spectral_axis.ndim == 2:
            return SpectrumCollection(flux, **arguments)
        with filter_library_warnings():
            return Spectrum(
                flux, wcs=wcs, spectral_axis_index=self.public_axis % flux.ndim, **arguments
            )

    def build_spectra(self) -> Spectra:
        """Return the part as the methods see it."""
        layout, file = self.layout, self.layout.data.file
        stored = Stored(
            flux=self._get_array("flux", load=False),
            bad=self._move_spectral_axis(layout.bad),
            uncertainty=self._get_array("uncertainty", load=False),
            absent=self._move_spectral_axis(layout.absent),
        )
        backing = Backing(
            files=self.files,
            notes=layout.notes + check_checksums(file),
            remarks=layout.remarks,
            check=self.check_files,
            part=PartKey(layout.data.group, layout.data.version),
        )
        return Spectra(
            stored,
            wavelength=convert_to_angstrom(layout.spectral.values),
            encoding=Encoding(kind=layout.kind),
            unit=layout.unit,
            medium=layout.spectral.medium,
            is_sky=layout.is_sky,
            celestial=partial(axes.parse_celestial_wcs, layout.header),
            backing=backing,
            is_subtracted=layout.is_subtracted,
            timing=self.timing,
            positions=layout.positions,
            groups=layout.groups,
        )

    def with_layout(self, layout: FileLayout) -> Part:
        """Return a part of the same file. If it has the same flux, it shares the loaded arrays."""
        if layout.data.address != self.layout.data.address:
            return Part(layout)
        return Part(layout, self.replacement, self._loaded)

    def with_variance(self, variance: np.ndarray) -> Part:
        """Return this part with a ``variance`` that is not in its file; spectral axis last."""
        layout = self.layout
        array = np.zeros(layout.data.shape, variance.dtype)
        array[layout.section] = np.moveaxis(variance, -1, layout.axis)
        with wrap_errors("Cannot write a temporary file"), tempfile.TemporaryFile() as stream:
            stream.write(fits.PrimaryHDU(array).header.tostring().encode())
            stream.write(memoryview(encode_array(array)))
            stream.write(bytes(-array.nbytes % RECORD))
            file = FitsFile.from_stream(stream, "variance.fits")
        location = ArrayLocation(file, 0, "VAR", array.shape)
        layout = replace(layout, uncertainty=location, kind="var")
        return Part(layout, self.replacement, dict(self._loaded))

    def with_replacement(
        self, replacement: Replacement, loaded: dict[str, np.ndarray] | None = None
    ) -> Part:
        """Return this part with a product in place of its flux; ``loaded`` if that is computed."""
        earlier_cards = self.replacement.cards if self.replacement else ()
        history = [card for card in earlier_cards if card[0] == "HISTORY"]
        return Part(self.layout, replace(replacement, cards=[*history, *replacement.cards]), loaded)

    def build_update(self) -> ArrayUpdate:
        """Return what the writer needs."""
        if (replacement := self.replacement) is None:
            return ArrayUpdate(layout=self.layout, loaded=self._loaded)
        return ArrayUpdate(
            layout=self.layout,
            loaded=self._loaded,
            product=replacement.product,
            cards=replacement.cards,
            pending=self._pending_products,
            source=replacement.source,
        )
