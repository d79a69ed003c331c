"""What an exposure shows of the sky: its noise, its airglow, and whether it is still in."""

from .state import SkyState
from .statistics import Overview, measure_sky_statistics

__all__ = ["Overview", "SkyState", "measure_sky_statistics"]
