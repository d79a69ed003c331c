"""What a model remembers of an exposure, so that it gives the same result for it again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..fitting import Field
from ..io.archive import Groups
from ..numerics.voxels import Voxels
from ..sky import SkyState
from ..sources import Inputs
from .origin import Origin

# The arrays of `Inputs`, by their names in a model's file.
STORED_ARRAYS = {
    "user_mask": "source_mask",
    "is_sky": "is_sky",
    "throughput": "throughput",
    "variance": "variance",
    "positions": "positions",
    "stack_mask": "stack_mask",
    "superflat": "superflat",
}
# The attributes of `Inputs` that each keyword sets.
ATTRIBUTES_BY_KEYWORD = {
    "source_mask": ("source_mask",),
    "is_sky": ("is_sky", "is_sky_found"),
    "throughput": ("throughput",),
    "positions": ("positions",),
    "sky_state": ("sky_state",),
    "offset_scale": ("offset_scale",),
}
MEASURED_ATTRIBUTES = "variance", "lines", "stack_mask", "superflat"


@dataclass(frozen=True, eq=False)
class ExposureRecord:
    """An exposure's ``origin``, the ``inputs`` that came with it, and its fibre ``flat``."""

    origin: Origin
    inputs: Inputs
    flat: np.ndarray | None = None

    @classmethod
    def from_field(cls, field: Field) -> ExposureRecord:
        """Return the record of ``field``."""
        inputs = replace(field.inputs, variance=field.overview.input_variance)
        return cls(Origin.from_field(field), inputs, field.native.encoding.flat)

    def restore_inputs(self, inputs: Inputs, keywords: dict[str, Any]) -> Inputs:
        """Return ``inputs`` of the same exposure, with the recorded ones that ``keywords`` lack."""
        names = [name for name in MEASURED_ATTRIBUTES if getattr(inputs, name) is None]
        for keyword, attributes in ATTRIBUTES_BY_KEYWORD.items():
            if keywords.get(keyword) is None and getattr(self.inputs, keyword) is not None:
                names.extend(attributes)
        return replace(inputs, **{name: getattr(self.inputs, name) for name in names})

    def restore_options(self, inputs: Inputs, keywords: dict[str, Any]) -> Inputs:
        """Return ``inputs`` with ``protect`` and ``lines_only``, which hold for any exposure."""
        protect = self.inputs.protect if keywords.get("protect") is None else inputs.protect
        return replace(
            inputs, protect=protect, lines_only=inputs.lines_only or self.inputs.lines_only
        )

    def serialize(self, prefix: str = "") -> tuple[dict[str, Any], Groups]:
        """Return the plain values, and groups of arrays whose names start with ``prefix``."""
        inputs = self.inputs
        origin = {name: value for name, value in vars(self.origin).items() if value is not None}
        samples: dict[str, Any] = {
            name: origin.pop(name) for name in ("channels", "samples") if name in origin
        }
        arrays = {key: getattr(inputs, name) for key, name in STORED_ARRAYS.items()}
        arrays |= {"flat": self.flat, "protect": inputs.protect}
        metadata = {
            "origin": origin,
            "sky_state": inputs.sky_state,
            "lines_only": inputs.lines_only,
            "offset_scale": inputs.offset_scale,
            "is_sky_found": inputs.is_sky_found,
        }
        return metadata, {
            f"{prefix}input": {key: array for key, array in arrays.items() if array is not None},
            f"{prefix}origin": samples,
            f"{prefix}lines": {} if inputs.lines is None else inputs.lines.to_arrays(),
        }

    @classmethod
    def deserialize(
        cls, metadata: dict[str, Any], groups: Groups, prefix: str = ""
    ) -> ExposureRecord:
        """Return what `serialize` gave. What an earlier format lacks gets its default."""
        arrays, lines = groups[f"{prefix}input"], groups.get(f"{prefix}lines")
        state = metadata.get("sky_state")
        inputs = Inputs(
            **{name: arrays.get(key) for key, name in STORED_ARRAYS.items()},  # type: ignore[arg-type]
            protect=arrays.get("protect", np.empty((0, 2))),
            sky_state=state and SkyState(state, "as given by sky_state"),
            lines=Voxels.from_arrays(lines) if lines else None,
            lines_only=bool(metadata.get("lines_only")),
            offset_scale=metadata.get("offset_scale"),
            is_sky_found=bool(metadata.get("is_sky_found")),
        )
        origin = Origin(**metadata["origin"] | groups.get(f"{prefix}origin", {}))
        return cls(origin, inputs, arrays.get("flat"))
