"""Choosing a part's fibre flat or throughputs from a file that may hold those of several."""

from ..core.spectra import Spectra
from ..exceptions import SkySubtractionError
from ..io.array_locations import ArrayLocation, format_locations, list_array_locations
from ..io.fitsfile import FitsFile, PathLike


def find_throughput_array(path: PathLike, spectra: Spectra) -> ArrayLocation:
    """Return the image for ``spectra``: the only one, or that with the part's prefix and EXTVER."""
    images = [image for image in list_array_locations(FitsFile(path)) if image.is_whole]
    if not images:
        raise SkySubtractionError(f"{path} holds no image to use as the throughput.")
    images = [image for image in images if image.role in ("", "flux")] or images
    flat_shape = (*spectra.shape, spectra.n_channels)
    shapes = spectra.shape, flat_shape, flat_shape[::-1]
    candidates = [image for image in images if image.shape in shapes] or images[:1]
    if len(candidates) == 1:
        return candidates[0]
    group, version = spectra.backing.part or (frozenset(), 1)
    matches = [image for image in candidates if group <= image.group and image.version == version]
    matches = [image for image in matches if image.role == "flux"] or matches
    if len(matches) != 1:
        raise SkySubtractionError(
            f"The throughput file {path} holds several images: {format_locations(candidates)}. "
            "Give each the prefix and EXTVER of its flux, or save the right one alone."
        )
    return matches[0]
