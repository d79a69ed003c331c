"""ZAP: principal components of the sky's residuals."""

from .subtractor import ZAPSkySubtractor

__all__ = ["ZAPSkySubtractor"]
