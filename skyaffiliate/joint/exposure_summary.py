"""What a joint run needs of one cleaned exposure: small enough to keep for each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage, sparse

from ..core.blocks import Block
from ..core.estimate import SkyEstimate
from ..core.units import is_proportional_to_time
from ..exceptions import wrap_errors
from ..fitting import Field
from ..fitting.flat_field import measure_residual_colours
from ..io.output import write_atomically
from ..numerics import robust
from ..numerics.arrays import zero_missing
from ..sources.survey import sum_cells
from .grid import StackGrid
from .photometry import BandImages

PLANE_WIDTH = 6  # channels of the grid in one narrow-band plane
BAND_COUNT = 8  # broad bands for photometry
CLIPPING_SIGMA = 5  # a cosmic ray is cut to a height at which one voxel detects nothing
MAX_PLANE_SIGMA = 100  # keeps half precision accurate
MIN_BAND_COVERAGE = 0.9  # of a band's channels, and of a pixel's area
HOT_SPAXEL_RATIO = 20  # over its brightest neighbour, which no seeing gives a source
MIN_SKY_FRACTION, MIN_SIGMA = 0.03, 0.2  # a source's least brightness in a voxel, for photometry
WING_SPAXELS = 4  # around what is so bright
SIGNATURE_SIZE = 4096


def assign_planes(grid: StackGrid, wavelength: np.ndarray) -> np.ndarray:
    """Return the plane of each wavelength; the nearest one, beyond the grid."""
    channels = np.interp(wavelength, grid.wavelength, np.arange(grid.wavelength.size))
    return np.rint(channels).astype(int) // PLANE_WIDTH


@dataclass(frozen=True, eq=False, kw_only=True)
class ExposureSummary:
    """Fluxes are in the unit of the grid, according to the header.

    Attributes
    ----------
    pixels : ndarray of int, (spaxels,)
        See `StackGrid.find_nearest_pixels`.
    colours : ndarray, (colours, ny, nx)
        The continuum, with the flat field's stripes still in; NaN without data.
    blank : ndarray of bool, (ny, nx)
        The spaxels in which this exposure alone shows no source.
    level : float
        The sky's continuum; zero if it had been subtracted.
    planes : ndarray, (planes, ny / 2, nx / 2)
        Narrow-band images without continuum, in units of ``sigma``; NaN without data.
    sigma : ndarray, (planes,)
    bands : BandImages
    noise : float
        The typical noise that a voxel of the grid adds to a large aperture.
    unapplied_time_ratio : float
        Its exposure time over the grid's, if its unit does not say whether that matters; else 1.
    """

    pixels: np.ndarray
    colours: np.ndarray
    blank: np.ndarray
    level: float
    planes: np.ndarray
    sigma: np.ndarray
    bands: BandImages
    noise: float
    unapplied_time_ratio: float

    @property
    def signature(self) -> np.ndarray:
        """The signs of some samples, which are mostly those of the exposure's noise."""
        index = np.linspace(0, self.planes.size - 1, SIGNATURE_SIZE).astype(int)
        return np.sign(np.nan_to_num(self.planes.flat[index]))

    @property
    def source_significance(self) -> float:
        """The norm of the sources' signal-to-noise ratios."""
        ratios = (self.bands.flux / np.sqrt(self.bands.variance))[:, self.bands.is_source]
        return float(np.linalg.norm(np.nan_to_num(ratios)))

    def apply_flux_scale(self, flux_scale: float) -> ExposureSummary:
        """Return the summary with the images for source detection divided by ``flux_scale``."""
        return replace(
            self,
            colours=self.colours / flux_scale,
            level=self.level / flux_scale,
            sigma=self.sigma / flux_scale,
        )

    def write(self, path: Path) -> None:
        """Save it until the run is complete."""
        arrays = vars(self) | vars(self.bands)
        arrays["box"] = [(side.start, side.stop) for side in arrays.pop("bands").box]
        with write_atomically(path, True) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(stream, **arrays)

    @classmethod
    def read(cls, path: Path) -> ExposureSummary:
        """Load what `write` saved."""
        with wrap_errors(f"Cannot read {path}; delete it"), np.load(path) as file:
            arrays = {name: array[()] for name, array in file.items()}
            rows, columns = arrays.pop("box")
            images = {name: arrays.pop(name) for name in ("flux", "variance", "is_source")}
            return cls(bands=BandImages(box=(slice(*rows), slice(*columns)), **images), **arrays)


def _build_band_matrix(field: Field, grid: StackGrid) -> np.ndarray:
    """Return the (bands, channels) weights of means over equal parts of the grid's channels."""
    count = grid.wavelength.size
    is_member = np.arange(count) * BAND_COUNT // count == np.arange(BAND_COUNT)[:, None]
    means = is_member / is_member.sum(axis=1, keepdims=True).clip(1)
    return means @ grid.compute_spectral_overlaps(field.spectra) * field.overview.valid_channels


def _resample_bands(
    field: Field, grid: StackGrid, flux: np.ndarray, variance: np.ndarray, min_brightness: float
) -> BandImages:
    """Return the (bands, ny, nx) ``flux`` on the grid, without hot spaxels.

    Only sources above ``min_brightness`` are marked, since fainter light may be partly subtracted.
    """
    assert field.detection is not None
    is_neighbour = np.array([[[0, 1, 0], [1, 0, 1], [0, 1, 0]]], bool)
    neighbours = ndimage.maximum_filter(np.nan_to_num(flux), footprint=is_neighbour, mode="mirror")
    is_hot = flux > HOT_SPAXEL_RATIO * np.maximum(neighbours, np.sqrt(variance)[:, None, None])
    flux = np.where(is_hot | field.detection.is_dark, np.nan, flux)
    smooth = ndimage.gaussian_filter(np.nan_to_num(flux), 1, axes=(1, 2))
    is_bright = ndimage.binary_dilation(
        smooth.max(axis=0) > min_brightness, iterations=WING_SPAXELS
    )
    is_source = is_bright & field.detection.mask & ~field.detection.is_dark
    flux = flux.reshape(len(flux), -1).T
    spatial = grid.compute_spatial_overlaps(field.spectra, snap=False)
    coverage = spatial.areas @ np.isfinite(flux).astype(np.float32)
    resampled = spatial.areas @ np.nan_to_num(flux)
    resampled /= np.where(coverage > MIN_BAND_COVERAGE, coverage, np.nan)
    return BandImages(
        box=spatial.box,
        flux=resampled.T.reshape(-1, *spatial.shape),
        variance=np.where(variance > 0, variance, np.nan)[:, None, None]
        * grid.compute_area_ratio(field.spectra),
        is_source=(spatial.areas @ is_source.ravel()).reshape(spatial.shape) > 0.5,
    )


def summarize_exposure(field: Field, estimate: SkyEstimate, grid: StackGrid) -> ExposureSummary:
    """Read the exposure once more, without its sky."""
    spectra, overview, detection = field.spectra, field.overview, field.detection
    assert detection is not None
    wavelength, factor = grid.convert_wavelengths(spectra), grid.compute_flux_factor(spectra)
    is_inside = (wavelength >= grid.wavelength[0]) & (wavelength <= grid.wavelength[-1])
    channels = np.flatnonzero(overview.valid_channels & is_inside)
    variance = np.where(overview.valid_channels, overview.noise * factor, 0) ** 2
    plane_count = -(-grid.wavelength.size // PLANE_WIDTH)
    plane_sums = sparse.csr_array(
        (np.ones(channels.size), (assign_planes(grid, wavelength[channels]), channels)),
        (plane_count, wavelength.size),
    )
    sigma = np.sqrt(plane_sums @ variance) / 2  # of the mean of 2 x 2 spaxels
    plane_weights = plane_sums * factor / np.where(sigma > 0, sigma, np.inf)[:, None]
    plane_weights = plane_weights.astype(np.float32).tocsr()
    band_means = _build_band_matrix(field, grid)
    unit = float(robust.compute_median(factor))
    band_weights = (band_means * factor / unit).astype(np.float32)
    continuum, nx = overview.continuum(), spectra.shape[1]

    def reduce_block(block: Block) -> tuple[np.ndarray, np.ndarray]:
        flux = block.read()
        flux -= estimate.sky(block.index)
        if (block_variance := block.read_variance()) is not None:
            np.copyto(flux, np.nan, where=np.isposinf(block_variance))
        missing = zero_missing(flux)
        coverage = band_means.sum(axis=1) - (0 if missing is None else missing @ band_means.T)
        bands = flux @ band_weights.T / np.where(coverage > MIN_BAND_COVERAGE, coverage, np.nan)
        cells = sum_cells(np.minimum(flux, CLIPPING_SIGMA * overview.scatter, out=flux), nx)
        count = 4 if missing is None else 4 - sum_cells(missing.view(np.uint8), nx)
        cells = np.where(count > 0, cells / np.maximum(count, 1, dtype="f4"), np.nan)
        planes = plane_weights @ (cells - continuum(cells)).T
        return planes.clip(-MAX_PLANE_SIGMA, MAX_PLANE_SIGMA).astype(np.float16), bands

    planes, bands = zip(*spectra.map(reduce_block, "Preparing the stack"), strict=True)
    colours = estimate.colours
    if colours is None:
        colours = measure_residual_colours(field, estimate.sky)
    volume = grid.compute_area_ratio(spectra) * grid.compute_width_ratio(spectra)
    level = overview.average_continuum(overview.median_spectrum) * (overview.state == "present")
    time_ratio = np.nan_to_num(spectra.timing.seconds / grid.seconds, nan=1)
    return ExposureSummary(
        pixels=grid.find_nearest_pixels(spectra),
        colours=np.where(detection.is_dark, np.nan, colours * np.float64(unit)),
        blank=np.isfinite(colours[0]) & ~detection.mask & ~detection.is_dark,
        level=float(level * unit),
        planes=np.hstack(planes).reshape(plane_count, -1, (nx + 1) // 2),
        sigma=sigma,
        bands=_resample_bands(
            field,
            grid,
            unit * np.vstack(bands).T.reshape(-1, *spectra.shape),
            band_means**2 @ variance,
            max(
                MIN_SKY_FRACTION * level * unit, MIN_SIGMA * np.sqrt(np.median(variance[channels]))
            ),
        ),
        noise=float(np.sqrt(np.median((variance * volume)[channels]))),
        unapplied_time_ratio=float(time_ratio)
        if is_proportional_to_time(spectra.unit) is None
        else 1.0,
    )
