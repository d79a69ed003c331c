"""Apertures as users have them: photutils' apertures, regions, and arrays."""

from typing import Any

import numpy as np

from ..core.spectra import Spectra
from ..exceptions import SkySubtractionError, wrap_errors

SUBPIXEL_COUNT = 10  # along each axis, for the fraction of a spaxel that a region covers


def _convert_to_mask(aperture: Any, spectra: Spectra) -> Any:
    """Return the ``ApertureMask`` or ``RegionMask`` of a shape in pixels or on the sky."""
    if hasattr(aperture, "to_pixel"):
        if (wcs := spectra.celestial and spectra.celestial()) is None:
            raise SkySubtractionError("aperture is on the sky, but the data has no celestial WCS.")
        aperture = aperture.to_pixel(wcs)
    if not hasattr(aperture, "positions"):
        is_compound = hasattr(aperture, "operator") or hasattr(aperture, "_component_class")
        return aperture.to_mask("center" if is_compound else "subpixels", SUBPIXEL_COUNT)
    if not aperture.isscalar and len(aperture) > 1:
        raise SkySubtractionError(f"aperture must have one position; got {len(aperture)}.")
    return (aperture if aperture.isscalar else aperture[0]).to_mask()


def parse_aperture(aperture: Any, spectra: Spectra) -> np.ndarray:
    """Return the weight of each spectrum, in the shape of the field."""
    with wrap_errors("Cannot lay aperture on the field"):
        if (
            hasattr(aperture, "to_pixel")
            or hasattr(aperture, "to_mask")
            or hasattr(aperture, "bbox")
        ):
            if not spectra.is_cube:
                raise SkySubtractionError(
                    f"For a frame, aperture must be an array of shape {spectra.shape}; got a "
                    f"{type(aperture).__name__}."
                )
            mask = (
                aperture if hasattr(aperture, "to_image") else _convert_to_mask(aperture, spectra)
            )
            image = mask.to_image(spectra.shape)
            aperture = np.zeros(spectra.shape) if image is None else image
        weights = np.asarray(np.ma.filled(aperture, 0), float)
    if weights.shape != spectra.shape:
        raise SkySubtractionError(
            f"aperture must have a boolean or a weight for each spectrum, in the shape "
            f"{spectra.shape}; got shape {weights.shape}."
        )
    if not np.isfinite(weights).all():
        raise SkySubtractionError("aperture must have finite weights; got NaN or infinity.")
    if not weights.any():
        raise SkySubtractionError("aperture covers no spectrum; is it for this field?")
    return weights
