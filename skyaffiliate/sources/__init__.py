"""Telling sources from sky: where they are, and which spectra are blank."""

from .detection import Detection, detect_sources
from .selection import Sources, select_sky_spectra
from .user import Inputs

__all__ = ["Detection", "Inputs", "Sources", "detect_sources", "select_sky_spectra"]
