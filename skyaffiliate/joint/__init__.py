"""Cleaning the exposures of one field together."""

from .result import JointResult
from .run import subtract_jointly

__all__ = ["JointResult", "subtract_jointly"]
