"""mpdaf's cubes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from astropy.nddata import VarianceUncertainty

from ..core.estimate import Product, Renderer
from ..core.spectra import Backing, Spectra
from ..exceptions import SkySubtractionError
from ..io import headers
from ..io.headers import Card
from ..io.timing import parse_timing
from .base import Container, wrap_arrays


class MpdafContainer(Container):
    """Adapts an ``mpdaf.obj.Cube``."""

    axis = 0

    def __init__(self, cube: Any, uncertainty: Any) -> None:
        if cube.wave is None or cube.data is None:
            raise SkySubtractionError("This mpdaf Cube has no data, or no wavelengths.")
        self.cube, wcs = cube, cube.wcs and cube.wcs.wcs
        self.spectra = Spectra(
            wrap_arrays(cube.data.data, np.ma.getmaskarray(cube.data), 0),
            cube.wave.coord(unit=u.AA),
            unit=str(cube.unit),
            timing=parse_timing(cube.data_header, cube.primary_header),
            medium={"AWAV": "air", "WAVE": "vacuum"}.get(cube.wave.get_ctype()[:4], ""),
            celestial=wcs.celestial.deepcopy if getattr(wcs, "has_celestial", False) else None,
            backing=Backing((Path(cube.filename).absolute(),) if cube.filename else ()),
        )
        variance = None if cube.var is None else VarianceUncertainty(cube.var.data, copy=False)
        self.attach_uncertainty(uncertainty, variance, cube.unit)

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a new cube, with its variance."""
        original, error = (
            self.cube,
            self.render_uncertainty(spectra, renderer) if product == "clean" else None,
        )
        cube = type(original)(
            data=np.ma.array(
                self.render_array(spectra, renderer, product),
                mask=np.ma.getmaskarray(original.data).copy(),
            ),
            var=error and error.represent_as(VarianceUncertainty).array,
            wcs=original.wcs and original.wcs.copy(),
            wave=original.wave.copy(),
            unit=original.unit,
            primary_header=original.primary_header.copy(),
            data_header=original.data_header.copy(),
            copy=False,
        )
        headers.mark_as_processed(cube.primary_header, cards)
        headers.mark_as_processed(cube.data_header, ())
        return cube
