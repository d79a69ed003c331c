"""From the objects that users hold to `~skyaffiliate.subtractors.Spectra`, and back."""

import os
from typing import Any

from ..exceptions import SkySubtractionError
from ..io import Exposure, read
from .base import Container, is_instance
from .cube import CubeContainer
from .cube_arrays import SPECTRAL_CUBE
from .exposure import ExposureContainer
from .exposure_list import ExposureListContainer, has_one_spectrum
from .nddata import NDDataContainer
from .spectrum import CollectionContainer, ListContainer, SpectrumContainer
lazy from .mpdaf import MpdafContainer

__all__ = ["Container", "is_cube", "is_fibre_file_list", "is_one_exposure", "open_container"]


def is_one_exposure(data: Any) -> bool:
    """Tell one exposure, which may be a list of 1-D spectra, from a list of exposures."""
    if not isinstance(data, list | tuple):
        return True
    return all(is_instance(item, "specutils", "Spectrum") and item.flux.ndim == 1 for item in data)


def _is_file_list(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) and len(data) > 0
    return is_list and all(isinstance(item, Exposure | str | os.PathLike) for item in data)


def is_fibre_file_list(data: Any) -> bool:
    """Return whether ``data`` is a list of paths, or of exposures with one spectrum each."""
    return _is_file_list(data) and all(
        not isinstance(item, Exposure) or has_one_spectrum(item) for item in data
    )


def open_container(data: Any, uncertainty: Any = None) -> Container:
    """Return the adapter for ``data``; ``uncertainty`` replaces the one that it carries."""
    if isinstance(uncertainty, str):
        if uncertainty.strip().lower() != "auto":
            raise SkySubtractionError(
                f"uncertainty must be 'auto' or an NDUncertainty; got {uncertainty!r}."
            )
        container = open_container(data)
        container.needs_variance = container.spectra.stored.uncertainty is None
        return container
    if isinstance(data, Exposure):
        return ExposureContainer(data, uncertainty)
    if is_instance(data, *SPECTRAL_CUBE):
        return CubeContainer(data, uncertainty)
    if is_instance(data, "specutils", "Spectrum"):
        return SpectrumContainer(data, uncertainty)
    if is_instance(data, "specutils", "SpectrumCollection"):
        return CollectionContainer(data, uncertainty)
    if is_instance(data, "astropy.nddata", "NDData"):
        return NDDataContainer(data, uncertainty)
    if is_instance(data, "mpdaf.obj", "Cube"):
        return MpdafContainer(data, uncertainty)
    if _is_file_list(data):
        exposures = [item if isinstance(item, Exposure) else read(item) for item in data]
        return ExposureListContainer(exposures, uncertainty)
    if isinstance(data, list | tuple) and data and is_one_exposure(data):
        return ListContainer(data, uncertainty)
    raise SkySubtractionError(
        f"Cannot take spectra from this {type(data).__name__}. Pass a SpectralCube, a Spectrum, a "
        "SpectrumCollection, a list of 1-D spectra or of one-fibre files, an NDData, an mpdaf "
        "Cube, or the result of skyaffiliate.read(path)."
    )


def is_cube(data: Any) -> bool:
    """Return whether the spectra of ``data`` form an image."""
    if isinstance(data, Exposure):
        return len(data._parts[0].layout.data.shape) == 3
    return not isinstance(data, list | tuple) and open_container(data).spectra.is_cube
