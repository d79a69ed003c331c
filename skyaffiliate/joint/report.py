"""What a joint run has found out about its exposures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
lazy from astropy.table import QTable

from ..assessment.verdict import Verdict, classify_notes, select_worst
from .comparison import ExposureComparison


@dataclass(frozen=True, eq=False, kw_only=True)
class JointReport:
    """The exposures' ``names``, ``verdicts`` and ``comparison``, and the stack's own findings."""

    names: Sequence[str]
    verdicts: Sequence[Verdict]
    comparison: ExposureComparison
    source_mask: np.ndarray
    stack_notes: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        """The worst of what the stack's warnings and its exposures' verdicts say."""
        is_used = self.comparison.is_used
        verdicts = [
            Verdict(verdict, f"In {name}: {verdict.reason}")
            for name, verdict, used in zip(self.names, self.verdicts, is_used, strict=True)
            if used
        ]
        good = Verdict("good", f"All {is_used.sum()} exposures are good, and agree.")
        return select_worst([good, *classify_notes(self.stack_notes), *verdicts])

    def build_table(self) -> Any:
        """Return the table that `JointResult.exposures` describes."""
        comparison = self.comparison
        table = QTable(
            {
                "name": list(self.names),
                "flux_scale": comparison.flux_scale,
                "flux_scale_error": comparison.flux_scale_error,
                "weight": comparison.weight,
                "offset": comparison.offset * u.arcsec,
                "verdict": [str(verdict) for verdict in self.verdicts],
                "left_out": list(comparison.exclusion_reasons),
            }
        )
        for name in "flux_scale", "flux_scale_error", "weight", "offset":
            table[name].info.format = ".3g"
        return table
