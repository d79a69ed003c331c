"""Files with several IFUs, arms or detectors, each of which has its own sky."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import astropy.units as u
import numpy as np

from ..assessment.verdict import Verdict, select_worst
from ..core.units import convert_to_angstrom
from ..exceptions import MINOR, SkySubtractionError, merge_notes
from ..io import Exposure
from ..io.exposure import OffsetPair
from ..sources.masks import MaskOutsideFieldError
from ..sources.throughput_files import find_throughput_array
from ..sources.user import parse_ranges
from .result import SkyResult


class PartResults(Mapping[str, SkyResult]):
    """The `SkyResult` of each of an exposure's ``parts``, by name.

    Attributes
    ----------
    notes : tuple of str
        The warnings of all parts.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> results = sa.TemplateSkySubtractor().run(sa.read("arms.fits"))  # doctest: +SKIP
    >>> verdicts = {name: result.verdict for name, result in results.items()}  # doctest: +SKIP
    """

    def __init__(self, exposure: Exposure, results: dict[str, SkyResult]) -> None:
        self._exposure, self._results = exposure, results
        empty = [f"{MINOR}It holds no data, and is unchanged."]
        self.notes = merge_notes(
            {
                name: results[name].notes if name in results else empty for name in exposure.parts
            }.items()
        )

    def __getitem__(self, name: str) -> SkyResult:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}: {result!r}" for name, result in self.items())

    @property
    def verdict(self) -> Verdict:
        """The worst of the parts' verdicts."""
        return select_worst(
            Verdict(result.verdict, f"In {name}: {result.verdict.reason}")
            for name, result in self.items()
        )

    def _join_parts(self, product: str) -> Exposure:
        return Exposure([
            (getattr(self[name], product) if name in self else part)._part
            for name, part in self._exposure.parts.items()
        ])  # fmt: skip

    @cached_property
    def clean(self) -> Exposure:
        """The whole exposure without the sky."""
        return self._join_parts("clean")

    @cached_property
    def sky(self) -> Exposure:
        """What was subtracted, in the same form."""
        return self._join_parts("sky")


def has_parts(data: Any) -> bool:
    """Return whether ``data`` is an exposure of several parts."""
    return isinstance(data, Exposure) and len(data.parts) > 1


def split_own_offset(data: Any, keywords: dict[str, Any]) -> OffsetPair | None:
    """Return the target and the offset sky of a file with both, unless ``is_sky`` is given."""
    if not isinstance(data, Exposure) or keywords.get("is_sky") is not None:
        return None
    return data._split_offset()


def _require_flat_for_each_part(throughput: Any, parts: dict[str, Exposure]) -> None:
    """Raise an error if several parts of a frame would share one fibre flat."""
    spectra = [part._part.build_spectra() for part in parts.values()]
    if throughput is None or spectra[0].is_cube:
        return
    if isinstance(throughput, str | os.PathLike):
        arrays = [find_throughput_array(throughput, part) for part in spectra]
        flat_hdus = [array.hdu for array in arrays if len(array.shape) == 2]
        is_shared = len(set(flat_hdus)) < len(flat_hdus)
    else:
        is_shared = getattr(getattr(throughput, "flux", throughput), "ndim", 1) == 2
    if is_shared:
        raise SkySubtractionError(
            f"throughput has one fibre flat for the parts {'; '.join(parts)}. Give a file with a "
            "flat for each, with the prefix and EXTVER of its flux, or choose a part with hdu= "
            "(--hdu)."
        )


def _select_offset_part(name: str, offset: Any) -> Any:
    if isinstance(offset, list | tuple):
        return type(offset)(_select_offset_part(name, item) for item in offset)
    if not has_parts(offset):
        return offset
    if name not in offset.parts:
        raise SkySubtractionError(f"The offset sky {offset.path.name} has no such part.")
    return offset.parts[name]


def run_parts(
    run: Callable[..., SkyResult], exposure: Exposure, offset_sky: Any, inputs: dict[str, Any]
) -> PartResults:
    """Clean each part, with the same part of the offset sky and the protected ranges within it."""
    ranges, parts, results = parse_ranges(inputs.get("protect")), exposure.parts, {}
    grids = {
        name: convert_to_angstrom(part._part.layout.spectral.values) for name, part in parts.items()
    }
    is_inside = {
        name: (ranges[:, 1] >= w.min()) & (ranges[:, 0] <= w.max()) for name, w in grids.items()
    }
    is_outside_all = ~np.any(list(is_inside.values()), axis=0)
    _require_flat_for_each_part(inputs.get("throughput"), parts)
    mask_errors = []
    for name, part in parts.items():
        if not any(np.any(np.abs(plane) > 0) for plane in part._part.build_spectra().stored.flux):
            continue
        part_inputs = inputs | {"protect": ranges[is_inside[name] | is_outside_all] * u.AA}
        try:
            offset = _select_offset_part(name, offset_sky)
            try:
                results[name] = run(part, offset, part_inputs)
            except MaskOutsideFieldError as error:
                mask_errors.append(error)
                results[name] = run(part, offset, part_inputs | {"source_mask": None})
        except SkySubtractionError as error:
            raise SkySubtractionError(f"In {name}: {error}") from None
    if not results:
        raise SkySubtractionError("The data holds no valid sample: all is NaN or zero.")
    if len(mask_errors) == len(results):
        raise SkySubtractionError(f"In every part: {mask_errors[0]}")
    return PartResults(exposure, results)
