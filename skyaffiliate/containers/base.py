"""What all containers share."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import astropy.units as u
import numpy as np
lazy from astropy.nddata import VarianceUncertainty

from ..core.blocks import POWER, Kind, Stored
from ..core.estimate import Product, Renderer
from ..core.spectra import Spectra
from ..core.units import parse_unit
from ..exceptions import SkySubtractionError
from ..io.headers import Card
from .cube_arrays import SPECTRAL_CUBE, convert_uncertainty_cube


def is_instance(data: Any, module: str, name: str) -> bool:
    """Return whether ``data`` is of a library's class, without the slow import of the library."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def describe_uncertainty(uncertainty: Any, unit: u.UnitBase) -> tuple[Kind, float] | None:
    """Return an uncertainty's kind and the flux units per unit of its sigma, if it is known."""
    kind = getattr(uncertainty, "uncertainty_type", None)
    if kind not in POWER:
        return None
    if uncertainty.unit is None or u.one in (unit, uncertainty.unit):
        return kind, 1.0
    try:
        return kind, float((uncertainty.unit ** (1 / POWER[kind])).to(unit))
    except u.UnitsError:
        raise SkySubtractionError(
            f"The uncertainty's unit, '{uncertainty.unit}', does not suit flux in '{unit}'."
        ) from None


def require_uncertainty(uncertainty: Any, shape: tuple[int, ...]) -> None:
    """Raise an error for an ``uncertainty=`` of unknown kind, or of another ``shape``."""
    if getattr(uncertainty, "uncertainty_type", None) not in POWER:
        raise SkySubtractionError(
            "The uncertainty must say what it holds: wrap it in VarianceUncertainty, "
            "StdDevUncertainty or InverseVariance from astropy.nddata."
        )
    if np.shape(uncertainty.array) != shape:
        raise SkySubtractionError(
            f"The uncertainty has shape {np.shape(uncertainty.array)}, but the data has {shape}."
        )


def wrap_uncertainty(uncertainty: Any, array: Any) -> Any:
    """Return ``array`` as an uncertainty of the same class and unit."""
    return type(uncertainty)(array, unit=uncertainty.unit, copy=False)


def wrap_arrays(flux: np.ndarray, mask: Any, axis: int) -> Stored:
    """Return a flux and its mask (True is bad) with the spectral axis last."""
    if flux.ndim > 3:
        raise SkySubtractionError(f"The flux has {flux.ndim} dimensions; at most 3 are supported.")
    bad = None if mask is None else np.broadcast_to(mask, flux.shape)
    return Stored(flux, bad).map_arrays(lambda a: np.atleast_2d(np.moveaxis(a, axis, -1)))


class Container(ABC):
    """An adapter for one kind of object.

    Attributes
    ----------
    spectra : Spectra
        The object's arrays, not yet inspected.
    """

    spectra: Spectra
    axis = -1  # where the object's own arrays have their spectral axis
    uncertainty: Any = None
    needs_variance = False  # the data has none, and the user has asked for a measured one

    def get_shape(self) -> tuple[int, ...]:
        """Return the shape of the object's own arrays."""
        return np.moveaxis(self.spectra.stored.flux, -1, self.axis).shape

    def attach_uncertainty(
        self, user_uncertainty: Any, data_uncertainty: Any, unit: u.UnitBase
    ) -> None:
        """Give `spectra` the user's uncertainty, or else the one that the data carries."""
        if is_instance(user_uncertainty, *SPECTRAL_CUBE):
            user_uncertainty = convert_uncertainty_cube(user_uncertainty, unit)
        if user_uncertainty is not None:
            require_uncertainty(user_uncertainty, self.get_shape())
        self.uncertainty = data_uncertainty if user_uncertainty is None else user_uncertainty
        if description := describe_uncertainty(self.uncertainty, unit):
            array = np.moveaxis(self.uncertainty.array, self.axis, -1)
            array = array.reshape(self.spectra.stored.flux.shape)
            stored = replace(self.spectra.stored, uncertainty=array)
            self.spectra = replace(self.spectra, stored=stored).with_encoding(
                kind=description[0], sigma_unit=description[1]
            )

    def with_variance(self, variance: np.ndarray) -> Container:
        """Return the same data with a ``variance``, which has the shape of the stored flux."""
        container, unit = copy.copy(self), parse_unit(self.spectra.unit)
        array = np.moveaxis(variance, -1, self.axis).reshape(self.get_shape())
        uncertainty = VarianceUncertainty(array, unit=None if unit is None else unit**2, copy=False)
        container.attach_uncertainty(uncertainty, None, u.one)
        return container

    def split_channels(self, values: np.ndarray) -> Any:
        """Return ([spectra,] stored channels) ``values`` as the object has its channels."""
        return values

    def render_array(self, spectra: Spectra, renderer: Renderer, product: Product) -> Any:
        """Return a product with the axes of the object's own arrays."""
        array = spectra.render(renderer, product)
        return array[0] if len(self.get_shape()) == 1 else np.moveaxis(array, -1, self.axis)

    def render_uncertainty(self, spectra: Spectra, renderer: Renderer) -> Any:
        """Return the uncertainty after the subtraction; one of unknown kind is copied."""
        if self.uncertainty is None:
            return None
        if spectra.stored.uncertainty is None:
            return wrap_uncertainty(self.uncertainty, self.uncertainty.array.copy())
        return wrap_uncertainty(
            self.uncertainty, self.render_array(spectra, renderer, "uncertainty")
        )

    @abstractmethod
    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return the cleaned data or the sky as a new object of the user's class."""
