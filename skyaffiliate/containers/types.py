"""The types of the objects that users pass. Their libraries load only if a type is inspected."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
lazy from astropy.coordinates import SkyCoord
lazy from astropy.nddata import NDData, NDUncertainty
lazy from astropy.table import Table
lazy from astropy.units import Quantity
lazy from astropy.wcs import WCS
lazy from numpy.typing import ArrayLike
lazy from photutils.aperture import Aperture, ApertureMask
lazy from photutils.segmentation import SegmentationImage
lazy from spectral_cube.spectral_cube import BaseSpectralCube
lazy from specutils import SpectralRegion, Spectrum, SpectrumCollection

from ..io import Exposure
from ..io.fitsfile import PathLike

if TYPE_CHECKING:  # optional packages
    from mpdaf.obj import Cube
    from regions import Region, RegionMask, Regions

type DataLike = (
    BaseSpectralCube
    | Spectrum
    | SpectrumCollection
    | NDData
    | Cube
    | Exposure
    | Sequence[Spectrum | Exposure | PathLike]
)
type OffsetLike = DataLike | Sequence[DataLike]
type UncertaintyLike = NDUncertainty | Sequence[NDUncertainty] | BaseSpectralCube | Literal["auto"]
type MaskLike = (
    ArrayLike
    | PathLike
    | SegmentationImage
    | Region
    | Regions
    | RegionMask
    | Table
    | tuple[np.ndarray, WCS]
    | tuple[SkyCoord, Quantity]
)
type SkyIndexLike = np.ndarray | Sequence[int] | Literal["auto"]
type ThroughputLike = ArrayLike | PathLike | Spectrum
type PositionsLike = ArrayLike | SkyCoord
type RangesLike = SpectralRegion | Quantity | Sequence[Sequence[Quantity]]
type ApertureLike = Aperture | ApertureMask | Region | RegionMask | ArrayLike
