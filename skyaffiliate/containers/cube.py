"""spectral-cube's cubes, through their public interface alone."""

from collections.abc import Sequence
from typing import Any

import astropy.units as u
import numpy as np
lazy from spectral_cube import BooleanArrayMask

from ..core.blocks import Stored
from ..core.estimate import Product, Renderer
from ..core.spectra import Spectra
from ..core.units import convert_to_angstrom
from ..exceptions import filter_library_warnings
from ..io import headers
from ..io.headers import Card
from ..io.timing import parse_timing
from .base import Container
from .cube_arrays import get_header, get_values
lazy from .lazy import LazySpectra, convert_to_dask

WCS_TOLERANCE = 1e10  # accepts any difference; spectral-cube needs a finite number


def _evaluate_mask(cube: Any, values: Any, view: Any = ()) -> Any:
    """Return where a part of ``cube`` is good. The cube has already validated its mask's WCS."""
    return cube.mask.include(data=values, wcs=cube.wcs, view=view, wcs_tolerance=WCS_TOLERANCE)


class _ExcludedSamples:
    """A cube's mask, evaluated a part at a time, with the spectral axis last."""

    dtype = np.dtype(bool)

    def __init__(self, cube: Any, values: np.ndarray) -> None:
        self.cube, self.values, self.shape = cube, values, (*cube.shape[1:], cube.shape[0])

    def __getitem__(self, index: Any) -> np.ndarray:
        match index:
            case rows, slice() as columns:
                view = slice(None), rows, columns
            case rows, _, channels:
                view = channels, rows, slice(None)
            case _:
                view = slice(None), index, slice(None)
        return np.moveaxis(~_evaluate_mask(self.cube, self.values, view), 0, -1)


class CubeContainer(Container):
    """Adapts a ``SpectralCube``, with or without Dask and varying resolution."""

    axis = 0

    def __init__(self, cube: Any, uncertainty: Any) -> None:
        self.cube, self.header, self.values = cube, get_header(cube), get_values(cube)
        is_velocity = cube.spectral_axis.unit.is_equivalent(u.km / u.s)
        spectral_axis = (cube.with_spectral_unit(u.AA) if is_velocity else cube).spectral_axis
        is_lazy = not isinstance(self.values, np.ndarray)
        is_bad = None
        if cube.mask is not None and is_lazy:
            is_good = convert_to_dask(_evaluate_mask(cube, self.values), self.values.chunks)
            is_bad = np.moveaxis(~is_good, 0, -1)
        elif cube.mask is not None:
            is_bad = _ExcludedSamples(cube, self.values)
        self.spectra = (LazySpectra if is_lazy else Spectra)(
            Stored(np.moveaxis(self.values, 0, -1), is_bad),
            convert_to_angstrom(spectral_axis),
            unit=str(cube.meta.get("BUNIT", "") if cube.unit == u.one else cube.unit),
            medium="air" if cube.wcs.wcs.ctype[2].startswith("AWAV") else "vacuum",
            celestial=cube.wcs.celestial.deepcopy,
            timing=parse_timing(cube.meta, self.header),
        )
        self.attach_uncertainty(uncertainty, None, cube.unit)

    def _get_mask(self) -> Any:
        """Return the cube's mask; as an array, if its WCS matches only within a tolerance."""
        cube = self.cube
        try:
            if cube.mask is not None:
                cube.mask.include(data=self.values, wcs=cube.wcs.deepcopy(), view=(slice(1),) * 3)
        except ValueError:
            return BooleanArrayMask(_evaluate_mask(cube, self.values), cube.wcs)
        return cube.mask

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a cube that differs from the user's only in its values and the new cards."""
        cube, header = self.cube, self.header.copy()
        headers.mark_as_processed(header, cards)
        # The constructor takes a unit from BUNIT, which serves Dask arrays too.
        meta = cube.meta if cube.unit == u.one else cube.meta | {"BUNIT": cube.unit.to_string()}
        arguments = {
            "mask": self._get_mask(),
            "meta": dict(meta),
            "fill_value": cube.fill_value,
            "header": header,
            "allow_huge_operations": cube.allow_huge_operations,
        }
        if hasattr(cube, "unmasked_beams"):
            arguments |= {"beams": cube.unmasked_beams, "beam_threshold": cube.beam_threshold}
        with filter_library_warnings():
            values = self.render_array(spectra, renderer, product)
            result = type(cube)(values, cube.wcs.deepcopy(), **arguments)
        result.meta.clear()
        result.meta.update(cube.meta)
        return result
