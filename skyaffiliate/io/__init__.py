"""FITS files: found by their structure, and written back as they came."""

lazy from .exposure import Exposure, read

__all__ = ["Exposure", "read"]
