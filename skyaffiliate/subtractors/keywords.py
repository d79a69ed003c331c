"""The keywords that describe an exposure, as the public functions share them."""

import textwrap
from collections.abc import Callable
from typing import Any, Literal

State = Literal["present", "subtracted"] | None

NAMES = (
    "uncertainty", "source_mask", "is_sky", "throughput", "positions", "protect", "sky_state",
    "lines_only", "offset_sky", "offset_scale",
)  # fmt: skip
TEXTS = {
    "data": """\
data : cube, spectra or `~skyaffiliate.Exposure`
    A ``SpectralCube``, ``DaskSpectralCube``, ``Spectrum``, ``SpectrumCollection``, list of 1-D
    spectra or of one-fibre files, ``NDData``, mpdaf ``Cube``, or what `~skyaffiliate.read`
    returns. It is not changed.""",
    "inputs": """\
uncertainty : `~astropy.nddata.NDUncertainty` or "auto", optional
    By default the one that ``data`` carries. Without any, the noise is measured, and ``"auto"``
    returns it as a variance. For a cube, also a ``SpectralCube``, whose name or unit says what it
    holds.
source_mask : array, image, regions, catalogue or path, optional
    True or positive on sources: an array or a ``SegmentationImage`` of the field's shape or the
    cube's; a FITS image or ``(array, wcs)``, which is reprojected if need be; DS9 regions or a
    ``RegionMask``; ``(SkyCoord, radii)`` or a table.
is_sky : array of bool or int, or "auto", optional
    The sky fibres or rows. By default, those that the file names. With ``"auto"``, those in which
    no source is found.
throughput : array or path, optional
    The throughput of each fibre, or a fibre flat of the shape of the data, on any scale. By
    default it comes from the sky lines.
positions : (n, 2) array or `~astropy.coordinates.SkyCoord`, optional
    Where each fibre looks. By default, from the file's table of fibres.
protect : pairs of `~astropy.units.Quantity` or ``SpectralRegion``, optional
    Wavelength ranges with source lines. They take no part in fits, but their sky is subtracted.
sky_state : {"present", "subtracted"}, optional
    Whether the sky is still in the data. By default the data shows it.
lines_only : bool
    Remove the airglow lines, and leave every continuum. This needs no blank sky.""",
    "offset_sky": """\
offset_sky : cube, spectra, `~skyaffiliate.Exposure` or list, optional
    Blank exposures to learn the sky from. Their fibres all count as sky, unless a file
    marks some.""",
    "offset_scale": """\
offset_scale : float, optional
    The factor that brings the offset's continuum to the data's, once both are in one unit. By
    default it comes from the exposure times, or else from the sky itself.""",
    "raises": """\
Raises
------
SkySubtractionError
    If an input is invalid, or the sky cannot be told from the sources. The message says why.""",
}


def expand_docstring[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace each ``{name}`` that stands alone on a line of the docstring by its text."""
    lines = []
    for line in (function.__doc__ or "").splitlines():
        text, indent = TEXTS.get(line.strip()[1:-1]), line[: len(line) - len(line.lstrip())]
        lines.append(textwrap.indent(text, indent) if text and "{" in line else line)
    function.__doc__ = "\n".join(lines)
    return function


def collect_inputs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of a function's ``locals()`` that describe the exposure."""
    return {name: arguments[name] for name in NAMES if name in arguments}
