"""Source masks as users have them: images, cubes, regions and catalogues."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from scipy import ndimage, sparse
lazy from astropy.coordinates import SkyCoord
lazy from astropy.table import Table
lazy from reproject import reproject_interp

from ..core.spectra import Spectra
from ..exceptions import SkySubtractionError, filter_library_warnings, wrap_errors
from ..io import axes, conventions
from ..io.fitsfile import FitsFile
from ..numerics.voxels import Voxels
from .segments import KEPT_BLANK_FRACTION

TABLES = ".ecsv", ".csv", ".vot", ".xml"
COLUMNS = {
    "right ascension": ("ra", "raj2000", "ra_icrs", "ra_deg", "alpha_j2000"),
    "declination": ("dec", "dej2000", "decj2000", "de_icrs", "dec_deg", "delta_j2000"),
    "radius": ("radius", "radius_arcsec"),
}
MASK_TOLERANCE = 0.01  # by which resampling may move a mask's values from 0 and 1


class MaskOutsideFieldError(SkySubtractionError):
    """A mask that is given on the sky does not touch the field."""


def _get_wcs(spectra: Spectra) -> Any:
    return spectra.celestial() if spectra.celestial and spectra.is_cube else None


def _require_wcs(spectra: Spectra, what: str) -> Any:
    if (wcs := _get_wcs(spectra)) is None:
        raise SkySubtractionError(f"The {what} are on the sky, but the data has no celestial WCS.")
    return wcs


def _rasterize_regions(source: Any, spectra: Spectra) -> np.ndarray:
    try:
        import regions
    except ImportError:
        raise SkySubtractionError(
            "Region files need the 'regions' package: pip install regions."
        ) from None
    if isinstance(source, Path):
        # A line that the parser would skip with a warning may be the one that marks a source.
        with wrap_errors(f"Cannot read {source} as DS9 regions"), filter_library_warnings("error"):
            text = source.read_text("utf-8-sig", "replace")
            if re.search(r"^\s*physical\b", text, re.I | re.M):
                raise ValueError("it is in physical coordinates. Save it in image or FK5 ones.")
            source = regions.Regions.parse(text, format="ds9")
    shapes = [source] if isinstance(source, regions.Region) else list(source)
    if not shapes or not spectra.is_cube:
        raise SkySubtractionError(
            "A region mask needs a cube, and at least one DS9 region with a frame."
        )
    spaxels = regions.PixCoord(*np.indices(spectra.shape)[::-1])
    inside, outside = np.zeros((2, *spectra.shape), bool)
    for shape in shapes:
        with wrap_errors("Cannot lay a region on the field"), np.errstate(all="ignore"):
            pixel_region = (
                shape.to_pixel(_require_wcs(spectra, "regions"))
                if isinstance(shape, regions.SkyRegion)
                else shape
            )
            if isinstance(pixel_region, regions.PointPixelRegion):
                pixel_region = regions.RectanglePixelRegion(pixel_region.center, 1.001, 1.001)
            target = inside if shape.meta.get("include", True) else outside
            target |= pixel_region.contains(spaxels)
    if not inside.any():
        raise MaskOutsideFieldError(
            "None of the regions covers a spaxel, exclusions aside; is the file for this field?"
        )
    return inside & ~outside


def _rasterize_circles(centres: Any, radii: Any, spectra: Spectra) -> np.ndarray:
    if not (isinstance(radii, u.Quantity) and radii.unit.is_equivalent(u.deg)):
        raise SkySubtractionError(
            "A catalogue needs radii with an angular unit: give (coordinates, 2 * u.arcsec), or a "
            "table whose column 'radius' has a unit or is named 'radius_arcsec'."
        )
    wcs, mask = _require_wcs(spectra, "catalogue's sources"), np.zeros(spectra.shape, bool)
    with wrap_errors("Cannot lay the catalogue on the field"), filter_library_warnings():
        circles = np.broadcast_arrays(*wcs.world_to_pixel(centres), radii.to_value(u.deg))
    columns, rows, sizes = (np.ravel(item) for item in circles)
    if not np.all((sizes > 0) & np.isfinite(sizes)):
        raise SkySubtractionError("Every source of the catalogue needs a positive radius.")
    if not np.isfinite(centres.spherical.lon + centres.spherical.lat).all():
        raise SkySubtractionError("Every source of the catalogue needs a position.")
    y, x = np.indices(mask.shape)
    scales = [item.to_value(u.deg) for item in wcs.proj_plane_pixel_scales()]
    for column, row, size in zip(columns, rows, sizes.clip(np.hypot(*scales) / 2), strict=True):
        if np.isfinite(column + row):
            half_width = size / min(scales) + 1
            box = tuple(
                slice(max(int(c - half_width), 0), max(int(c + half_width), 0))
                for c in (row, column)
            )
            mask[box] |= np.hypot((x[box] - column) * scales[0], (y[box] - row) * scales[1]) <= size
    if not mask.any():
        raise MaskOutsideFieldError(
            "No source of the catalogue lies in the field; is it for this one?"
        )
    return mask


def _rasterize_table(table: Any, spectra: Spectra) -> np.ndarray:
    names = {name.strip().lower(): name for name in table.colnames}
    column_names = {
        quantity: next((n for n in item if n in names), None) for quantity, item in COLUMNS.items()
    }
    centres = next((item for item in table.itercols() if isinstance(item, SkyCoord)), None)
    for quantity, name in column_names.items():
        if name is None and (centres is None or quantity == "radius"):
            raise SkySubtractionError(
                f"The catalogue has no column for the {quantity}. Name it "
                f"{COLUMNS[quantity][0]!r}, in the first row, which now has "
                f"{', '.join(table.colnames[:8])}."
            )

    def read_column(quantity: str, unit: Any) -> u.Quantity:
        column = table[names[column_names[quantity]]]
        values = column.value
        if values.dtype.kind == "U":  # with decimal commas
            values = np.strings.replace(np.ma.filled(values, "nan"), ",", ".")
        return u.Quantity(np.ma.filled(values.astype(float), np.nan), column.unit or unit)

    with wrap_errors("The catalogue's positions and radii must be numbers, positions in degrees"):
        if centres is None:
            centres = SkyCoord(
                read_column("right ascension", u.deg), read_column("declination", u.deg)
            )
        radii = read_column(
            "radius", u.arcsec if column_names["radius"] == "radius_arcsec" else u.one
        )
    return _rasterize_circles(centres, radii, spectra)


def _read_mask_file(path: Path, spectra: Spectra) -> tuple[Any, Any]:
    """Return the image or the table of a FITS file, and an image's celestial WCS."""
    file = FitsFile(path)
    if not (images := file.list_images()):
        return _read_table(path, "fits"), None
    helpers = {*conventions.UNCERTAINTY_NAMES, *conventions.QUALITY_NAMES} - {"MASK"}
    fitting = [i for i in images if np.squeeze(file.get_data(i)).shape == spectra.shape] or images
    if len(fitting := [i for i in fitting if file.get_name(i) not in helpers] or fitting) > 1:
        raise SkySubtractionError(
            f"{path} holds several images, in HDUs {', '.join(map(str, fitting))}. Save the mask "
            "alone, or pass its HDU in Python."
        )
    return file.get_data(fitting[0]), axes.parse_celestial_wcs(file.headers[fitting[0]])


def _remove_comments(rows: list[str]) -> list[str]:
    """Return the ``rows`` of a CSV file without comments. The last one may name the columns."""
    is_comment = [row.lstrip(' \t"').startswith("#") for row in rows]
    content = [row for row, skip in zip(rows, is_comment, strict=True) if not skip]
    first = is_comment.index(False) if content else 0
    names = set(re.split(r"\W+", content[0].lower())) if content else set()
    if first and names.isdisjoint(COLUMNS["right ascension"]):
        return [rows[first - 1].replace("#", "", 1), *content]
    return content


def _read_table(path: Path, kind: str | None = None) -> Any:
    with wrap_errors(f"{path} holds no image or table to use as a mask"), filter_library_warnings():
        if (suffix := path.suffix.lower()) not in TABLES[:2]:
            return Table.read(path, format=kind)
        rows = [row for row in path.read_text("utf-8-sig").splitlines() if row.strip(",;\t ")]
        if suffix == ".ecsv":
            return Table.read(rows, format="ascii.ecsv")
        rows = _remove_comments(rows)
        delimiter = max(",;\t", key="".join(rows[:1]).count)
        return Table.read(rows, format="ascii.csv", delimiter=delimiter)


def _has_other_grid(mask_wcs: Any, wcs: Any, shape: tuple[int, ...]) -> bool:
    y, x = np.meshgrid(*([0, n - 1] for n in shape))
    with wrap_errors("Cannot compare the mask's WCS with the data's"):
        offset = np.array(wcs.world_to_pixel(mask_wcs.pixel_to_world(x, y))) - [x, y]
    return not np.hypot(*offset).max() < 0.5


def _reproject_mask(
    mask: np.ndarray, mask_wcs: Any, wcs: Any, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the spaxels that touch an image's mask."""
    with wrap_errors("Cannot reproject the mask onto the field"), filter_library_warnings():
        # A source of a finer image must not fall between the spaxels' centres.
        ratio = float(np.sqrt(wcs.proj_plane_pixel_area() / mask_wcs.proj_plane_pixel_area()))
        mask = ndimage.maximum_filter(mask, 2 * int(ratio / 2) + 1).astype(np.float32)
        reprojected, inside = reproject_interp(
            (mask, mask_wcs), wcs, shape, order="nearest-neighbor"
        )
    if not inside.any():
        raise MaskOutsideFieldError(
            "By its WCS, the mask does not overlap the field; is it for this one?"
        )
    return reprojected > 0


def _split_cube_mask(mask: np.ndarray, spectra: Spectra) -> tuple[np.ndarray, Voxels]:
    """Part a (channels, ny, nx) mask into whole spaxels, and the samples of the others."""
    whole: Any = mask.any(axis=0)
    # Lines that cover most of the field leave it blank at other wavelengths.
    if whole.mean() > 1 - KEPT_BLANK_FRACTION:
        whole = mask.mean(axis=0) > 0.5
    order = slice(None, None, -1 if spectra.encoding.descending else 1)
    samples = sparse.csr_array((mask[order] & ~whole).reshape(len(mask), -1).T)
    return whole, Voxels(samples, np.arange(whole.size), np.arange(len(mask)))


def _flag_sources(values: np.ndarray) -> np.ndarray:
    """Return where the ``values`` of a mask mark sources.

    Labels mark them from 1 up. A mask without labels may hold the covered fraction of each pixel,
    or else negative values or NaN among zeros.
    """
    if values.dtype.kind in "bu":
        return values > 0
    is_labelled = values >= 1 - MASK_TOLERANCE
    if np.any(values > 1 + MASK_TOLERANCE):
        return is_labelled
    is_positive, is_negative = values > MASK_TOLERANCE, values < -MASK_TOLERANCE
    if not is_positive.any():
        return is_negative if is_negative.any() else np.isnan(values)
    if is_negative.any() and not is_labelled.any():
        raise SkySubtractionError(
            f"The source mask has values from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}, "
            "so it is not clear which mark sources. Give 1 on sources, and 0 elsewhere."
        )
    return is_positive


def _parse_image(mask: Any, mask_wcs: Any, spectra: Spectra) -> tuple[np.ndarray, Voxels | None]:
    if hasattr(mask, "filled_data"):  # a SpectralCube
        mask, mask_wcs = mask.filled_data[:].value, mask.wcs.celestial
    elif getattr(getattr(mask, "wcs", None), "has_celestial", False):
        mask_wcs = mask.wcs.celestial
    elif hasattr(mask, "header"):
        mask_wcs = axes.parse_celestial_wcs(mask.header)
    with wrap_errors("The source mask is not an array"):
        values = mask if isinstance(mask, np.ndarray) else getattr(mask, "data", mask)
        values = np.asarray(np.ma.filled(values, 0))
    if values.dtype.kind not in "biuf":
        raise SkySubtractionError("The source mask is not an array of numbers.")
    shape = spectra.shape
    values = _flag_sources(values if values.shape == shape else np.squeeze(values))
    wcs = None if mask_wcs is None or values.ndim not in (2, 3) else _get_wcs(spectra)
    if wcs is not None and (values.shape[-2:] != shape or _has_other_grid(mask_wcs, wcs, shape)):
        image = np.asarray(values.any(axis=0)) if values.ndim == 3 else values
        return _reproject_mask(image, mask_wcs, wcs, shape), None
    if values.shape == shape:
        return values, None
    if spectra.is_cube and values.shape == (spectra.n_channels, *shape):
        return _split_cube_mask(values, spectra)
    if spectra.is_cube and values.shape == (*shape, spectra.n_channels):
        return _split_cube_mask(np.moveaxis(values, -1, 0), spectra)
    if spectra.is_cube and values.ndim == 3 and values.shape[1:] == shape:
        return np.asarray(values.any(axis=0)), None  # its channels are not the cube's
    hint = " It looks transposed." if values.shape == shape[::-1] else ""
    raise SkySubtractionError(
        f"The source mask has shape {values.shape}, but the field has shape {shape}."
        + (hint or " To be reprojected, both need a celestial WCS." * spectra.is_cube)
    )


def parse_source_mask(mask: Any, spectra: Spectra) -> tuple[np.ndarray, Voxels | None]:
    """Return the spectra that the user has masked, and further single samples."""
    mask_wcs = None
    if isinstance(mask, str | os.PathLike):
        path = Path(mask).expanduser()
        if path.suffix.lower() in (".reg", ".ds9"):
            return _rasterize_regions(path, spectra), None
        is_table = path.suffix.lower() in TABLES
        mask, mask_wcs = (_read_table(path), None) if is_table else _read_mask_file(path, spectra)
    pair: tuple[Any, Any] = mask if isinstance(mask, tuple) and len(mask) == 2 else (mask, None)
    if hasattr(pair[0], "spherical"):
        return _rasterize_circles(*pair, spectra), None
    if getattr(pair[1], "has_celestial", False):
        mask, mask_wcs = pair[0], pair[1].celestial
    if hasattr(mask, "colnames"):
        return _rasterize_table(mask, spectra), None
    if hasattr(mask, "to_image") and spectra.is_cube:  # a RegionMask, or photutils' ApertureMask
        if (mask := mask.to_image(spectra.shape)) is None:
            raise SkySubtractionError("The mask covers no spaxel; is it for this field?")
        return mask > 0, None
    if "regions" in sys.modules and type(mask).__module__.startswith("regions."):
        return _rasterize_regions(mask, spectra), None
    return _parse_image(mask, mask_wcs, spectra)
