"""The prepared exposure."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from skyaffiliate.fitting.field import extend_source_mask

from ..helpers import get_cube_scene
from .helpers import prepare_scene


def test_field_is_frozen():
    field = prepare_scene(get_cube_scene((20, 22), seed=0))
    for part, name in (
        (field, "sources"),
        (field.inputs, "source_mask"),
        (field.overview, "state"),
        (field.detection, "mask"),
        (field.sources, "mask"),
    ):
        with pytest.raises(FrozenInstanceError):
            setattr(part, name, None)


def test_extending_the_mask_makes_a_new_field():
    field = prepare_scene(get_cube_scene((20, 22), seed=0))
    before, mask = field.sources.mask.copy(), np.indices((20, 22))[0] < 5
    assert np.array_equal(extend_source_mask(field, mask, True).sources.mask, before | mask)
    assert np.array_equal(field.sources.mask, before)
    assert field.inputs.source_mask is None
