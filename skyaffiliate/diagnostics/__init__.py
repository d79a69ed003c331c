"""Looking at a result, and judging it with or without the truth."""

from .checks import plot_flux_kept, plot_mean_residual, plot_removed, plot_residuals, plot_sky
from .comparison import compare
from .explorer import explore
from .metrics import score, sky_line_channels
from .plots import (
    plot_coefficients,
    plot_components,
    plot_frame,
    plot_mask,
    plot_overview,
    plot_spectrum,
    plot_variance_curve,
)
from .report import write_report

__all__ = [
    "compare",
    "explore",
    "plot_coefficients",
    "plot_components",
    "plot_flux_kept",
    "plot_frame",
    "plot_mask",
    "plot_mean_residual",
    "plot_overview",
    "plot_removed",
    "plot_residuals",
    "plot_sky",
    "plot_spectrum",
    "plot_variance_curve",
    "score",
    "sky_line_channels",
    "write_report",
]
