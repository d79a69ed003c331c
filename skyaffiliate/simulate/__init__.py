"""Simulated exposures whose sky and sources are known."""

from .airglow import Airglow
from .cubes import filled_field, muse_like
from .deep import deep_field
from .fibres import lamost_like
from .nods import nod_pair
from .scene import Line, Scene
from .slits import long_slit

__all__ = [
    "Airglow",
    "Line",
    "Scene",
    "deep_field",
    "filled_field",
    "lamost_like",
    "long_slit",
    "muse_like",
    "nod_pair",
]
