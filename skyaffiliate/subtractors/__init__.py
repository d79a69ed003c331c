"""The methods, and what is needed to write another."""

from typing import Any, Literal, overload

from ..containers import is_cube
from ..containers.types import (
    MaskLike,
    OffsetLike,
    PositionsLike,
    RangesLike,
    SkyIndexLike,
    ThroughputLike,
    UncertaintyLike,
)
from ..core.estimate import SkyEstimate, Table
from ..core.spectra import Spectra
from ..exceptions import warn
from ..fitting import Field
from ..sky import Overview
from .base import SkySubtractor
from .bspline import BSplineSkySubtractor
from .keywords import State, collect_inputs, expand_docstring
from .learned import Learned
from .masking import make_source_mask
from .median import MedianSkySubtractor
from .model import SkyModel
from .nmf import NMFSkySubtractor
from .parts import PartResults
from .pca import PCASkySubtractor
from .result import SkyResult
from .template import TemplateSkySubtractor
from .zap import ZAPSkySubtractor

__all__ = [
    "BSplineSkySubtractor",
    "Field",
    "Learned",
    "MedianSkySubtractor",
    "NMFSkySubtractor",
    "Overview",
    "PCASkySubtractor",
    "PartResults",
    "SkyEstimate",
    "SkyModel",
    "SkyResult",
    "SkySubtractor",
    "Spectra",
    "Table",
    "TemplateSkySubtractor",
    "ZAPSkySubtractor",
    "make_source_mask",
    "subtract_sky",
]


def get_default_subtractor(data: Any) -> SkySubtractor:
    """Return ZAP for a cube, and the template method for fibres."""
    return ZAPSkySubtractor() if is_cube(data) else TemplateSkySubtractor()


@overload
def subtract_sky[Data](
    data: Data, *, full_output: Literal[True], **inputs: Any
) -> SkyResult[Data]: ...
@overload
def subtract_sky[Data](
    data: Data, *, full_output: Literal[False] = False, **inputs: Any
) -> Data: ...
@expand_docstring  # type: ignore[misc]
def subtract_sky[Data](
    data: Data,
    *,
    uncertainty: UncertaintyLike | None = None,
    source_mask: MaskLike | None = None,
    is_sky: SkyIndexLike | None = None,
    throughput: ThroughputLike | None = None,
    positions: PositionsLike | None = None,
    protect: RangesLike | None = None,
    sky_state: State = None,
    lines_only: bool = False,
    offset_sky: OffsetLike | None = None,
    offset_scale: float | None = None,
    full_output: bool = False,
) -> Data | SkyResult[Data]:
    """Remove the sky, with the method that suits the data.

    That is `ZAPSkySubtractor` for a cube and `TemplateSkySubtractor` for fibres.

    Parameters
    ----------
    {data}
    {inputs}
    {offset_sky}
    {offset_scale}
    full_output : bool
        Return the whole `SkyResult`, as `SkySubtractor.run` does.

    Returns
    -------
    clean
        A new object of the class of ``data``; with ``full_output``, the `SkyResult` that holds it.

    {raises}

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((30, 30)).data
    >>> sa.subtract_sky(cube).shape
    (3681, 30, 30)
    """
    result = get_default_subtractor(data)._run_without_warnings(data, **collect_inputs(locals()))
    warn(result.notes)
    return result if full_output else result.clean
