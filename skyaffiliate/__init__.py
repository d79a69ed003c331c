"""Sky subtraction for integral-field cubes and fibre spectra."""

from .version import __version__ as __version__
lazy from . import diagnostics as diagnostics
lazy from . import simulate as simulate
lazy from .assessment import Assessment, assess_subtraction
lazy from .diagnostics import compare
lazy from .exceptions import SkySubtractionError, SkySubtractionWarning
lazy from .io import Exposure, read
lazy from .joint import subtract_jointly
lazy from .subtractors import (
    BSplineSkySubtractor,
    MedianSkySubtractor,
    NMFSkySubtractor,
    PCASkySubtractor,
    SkyModel,
    SkyResult,
    SkySubtractor,
    TemplateSkySubtractor,
    ZAPSkySubtractor,
    make_source_mask,
    subtract_sky,
)

__all__ = [
    "Assessment",
    "BSplineSkySubtractor",
    "Exposure",
    "MedianSkySubtractor",
    "NMFSkySubtractor",
    "PCASkySubtractor",
    "SkyModel",
    "SkyResult",
    "SkySubtractionError",
    "SkySubtractionWarning",
    "SkySubtractor",
    "TemplateSkySubtractor",
    "ZAPSkySubtractor",
    "assess_subtraction",
    "compare",
    "make_source_mask",
    "read",
    "subtract_jointly",
    "subtract_sky",
]
