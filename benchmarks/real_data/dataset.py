"""The arrays of one observation, and their conversion from and to the package's containers."""

from dataclasses import dataclass
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.nddata import VarianceUncertainty
from specutils import Spectrum, SpectrumCollection

import skyaffiliate as sa


@dataclass(frozen=True)
class Dataset:
    """A frame or a cube, with wavelength on the last axis."""

    flux: np.ndarray  # NaN in invalid samples
    wavelength: np.ndarray  # in Angstrom; 1-D, or of the shape of flux
    variance: np.ndarray | None = None
    path: Path | None = None  # the file, if sa.read returns exactly these arrays from it
    # The other arrays have the spatial shape.
    is_blank: np.ndarray | None = None  # known to hold only sky
    is_sky_fibre: np.ndarray | None = None  # dedicated sky fibres, if the instrument has them
    throughput: np.ndarray | None = None  # from a flat field; only the baseline uses it

    @property
    def is_cube(self):
        return self.flux.ndim == 3


def flatten_spectra(array):
    """Return ``array`` with shape (spectrum_count, channel_count)."""
    return array.reshape(-1, array.shape[-1])


def get_flux_view(container):
    """Return a view of the flux of an exposure or container, with wavelength on the last axis."""
    if isinstance(container, sa.Exposure):
        container = container.data
    is_spectral_cube = hasattr(container, "unmasked_data")
    flux = (container.unmasked_data[:] if is_spectral_cube else container.flux).value
    return np.moveaxis(flux, 0, -1) if flux.ndim == 3 else flux


def read_dataset(path):
    """Return the arrays that `skyaffiliate.read` finds in the file ``path``."""
    exposure = sa.read(path)
    flux = np.array(get_flux_view(exposure), float, order="C")
    is_valid = np.isfinite(flux) & (flux != 0)  # these pipelines pad with zeros
    if flux.ndim == 2 and exposure.data.mask is not None:
        is_valid &= ~exposure.data.mask
    variance = None
    if exposure.uncertainty is not None:
        variance = exposure.uncertainty.represent_as(VarianceUncertainty).array.astype(float)
        if variance.ndim == 3:
            variance = np.ascontiguousarray(np.moveaxis(variance, 0, -1))
        is_valid &= np.isfinite(variance) & (variance > 0)
    return Dataset(
        flux=np.where(is_valid, flux, np.nan),
        wavelength=np.array(exposure.data.spectral_axis.to_value(u.AA)),
        variance=variance,
        path=path,
    )


def build_input(dataset, added_flux):
    """Return what a user passes to `skyaffiliate.subtract_sky`, with ``added_flux`` added."""
    if dataset.path is not None:
        exposure = sa.read(dataset.path)
        # An exposure documents that changes in place reach the subtractor.
        get_flux_view(exposure)[...] += np.where(np.isfinite(dataset.flux), added_flux, 0)
        return exposure

    def convert_array(array):
        array = np.moveaxis(array, -1, 0) if dataset.is_cube else array
        return np.ascontiguousarray(array, np.float32)

    arguments = {
        "flux": convert_array(dataset.flux + added_flux) * u.count,
        "spectral_axis": dataset.wavelength * u.AA,
    }
    if dataset.variance is not None:
        arguments["uncertainty"] = VarianceUncertainty(convert_array(dataset.variance))
    if dataset.wavelength.ndim > 1:
        return SpectrumCollection(**arguments)
    return Spectrum(**arguments, spectral_axis_index=0 if dataset.is_cube else 1)
