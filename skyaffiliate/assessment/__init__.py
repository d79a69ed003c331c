"""Statistics of a subtraction's input and output. They use nothing of the fit that made it."""

from .assessment import Assessment
from .inputs import assess_subtraction
from .metrics import Measurement
from .subtraction import Subtraction
from .verdict import Verdict

__all__ = ["Assessment", "Measurement", "Subtraction", "Verdict", "assess_subtraction"]
