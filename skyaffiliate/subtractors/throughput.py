"""One throughput for each spectrum, for the methods that fit nothing else."""

import numpy as np

from ..exceptions import SkySubtractionError
from ..fitting import Field
from ..numerics import robust
from ..numerics.arrays import subsample
from ..numerics.grids import fill_gaps
from ..sources.line_throughput import measure_line_throughput

MAX_SKY_COUNT = 600


def sample_sky_spectra(field: Field) -> np.ndarray:
    """Return the indices of a bounded sample of the blank spectra."""
    index = subsample(field.sources.sky_index, MAX_SKY_COUNT, 4)
    if field.sources.filled and not field.inputs.lines_only:
        raise SkySubtractionError(
            "The field has no blank sky, which this method needs. Use ZAPSkySubtractor, or give "
            "offset_sky or is_sky."
        )
    return index


class Throughputs:
    """Gives the throughput of spectra: the user's, or that of their sky lines against ``level``."""

    def __init__(self, field: Field, level: np.ndarray) -> None:
        self.given, self.overview, self.protected = (
            field.inputs.throughput,
            field.overview,
            field.protected(),
        )
        self.continuum = field.overview.continuum()
        self.lines = level - self.continuum(level)

    def __call__(self, index: np.ndarray, flux: np.ndarray) -> np.ndarray:
        """Return one for each of the spectra ``index``, whose flux is given."""
        if self.given is not None:
            return self.given[index]
        if not self.overview.has_sky_lines:
            return np.ones(len(flux), np.float32)
        high_pass = flux - self.continuum(flux)
        high_pass[:, self.protected] = np.nan
        throughput, error = measure_line_throughput(high_pass, self.lines, self.overview)
        # Before its lines are seen, a fibre is expected to be within some 10 % of the others.
        return (1 + (throughput - 1) / (1 + (error / 0.1) ** 2)).clip(0.02).astype(np.float32)


def estimate_mean_spectrum(
    field: Field, index: np.ndarray, flux: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the sky spectra ``flux`` at unit throughput, and their throughputs."""
    throughput = Throughputs(field, fill_gaps(robust.compute_median(flux)))(index, flux)
    return fill_gaps(robust.compute_clipped_mean(flux / throughput[:, None], 5)), throughput
