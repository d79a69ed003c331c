"""Astropy's ``NDData`` and ``CCDData``."""

import copy
from collections.abc import Sequence
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits

from ..core.estimate import Product, Renderer
from ..core.spectra import Spectra
from ..core.units import convert_to_angstrom
from ..exceptions import SkySubtractionError, filter_library_warnings
from ..io import axes, headers
from ..io.headers import Card
from ..io.timing import parse_timing
from .base import Container, wrap_arrays


def _find_spectral_axis(data: Any) -> tuple[int, u.Quantity, str]:
    """Return the NumPy index of the spectral axis, its values, and their medium."""
    wcs, shape = getattr(data.wcs, "low_level_wcs", data.wcs), data.data.shape
    if wcs is None or wcs.pixel_n_dim != len(shape):
        raise SkySubtractionError(
            f"This {type(data).__name__} has no WCS for its {len(shape)} axes to give wavelengths."
        )
    for world, kind in enumerate(wcs.world_axis_physical_types):
        if str(kind).startswith("em.") and wcs.axis_correlation_matrix[world].sum() == 1:
            pixel_axis = int(wcs.axis_correlation_matrix[world].argmax())
            pixels = np.outer(
                np.arange(len(shape)) == pixel_axis, np.arange(shape[-1 - pixel_axis])
            )
            with filter_library_warnings():
                values = np.atleast_2d(wcs.pixel_to_world_values(*pixels))[world]
            medium = "air" if "obs.atmos" in kind else "vacuum"
            return len(shape) - 1 - pixel_axis, values * u.Unit(wcs.world_axis_units[world]), medium
    # IRAF's headers give the axis a plain linear type, and say the rest in other cards.
    header = data.meta.copy() if isinstance(data.meta, fits.Header) else fits.Header()
    header.update(wcs.to_header() if hasattr(wcs, "to_header") else {})
    axis = axes.parse_spectral_axis(header, shape, None, "")
    return len(shape) - axis.number, axis.values, ""


class NDDataContainer(Container):
    """Adapts an ``NDData`` whose WCS has a spectral axis."""

    def __init__(self, data: Any, uncertainty: Any) -> None:
        self.data, unit = data, data.unit or u.one
        self.axis, values, medium = _find_spectral_axis(data)
        is_cube = data.data.ndim == 3
        self.spectra = Spectra(
            wrap_arrays(np.asarray(data.data), data.mask, self.axis),
            convert_to_angstrom(values),
            unit=str(unit),
            timing=parse_timing(data.meta),
            medium=medium * is_cube,
            celestial=data.wcs.celestial.deepcopy
            if getattr(data.wcs, "has_celestial", False)
            else None,
        )
        self.attach_uncertainty(uncertainty, data.uncertainty, unit)

    def get_shape(self) -> tuple[int, ...]:
        """Return the shape of the object's own arrays."""
        return self.data.data.shape

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a new object of the same class."""
        original, meta = self.data, copy.deepcopy(self.data.meta)
        if isinstance(meta, fits.Header):
            headers.mark_as_processed(meta, cards)
        copied = {name: copy.deepcopy(getattr(original, name)) for name in ("wcs", "mask", "psf")}
        return type(original)(
            self.render_array(spectra, renderer, product),
            uncertainty=self.render_uncertainty(spectra, renderer) if product == "clean" else None,
            meta=meta,
            unit=original.unit,
            **copied,
        )
