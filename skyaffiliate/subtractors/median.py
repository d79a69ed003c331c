"""One robust spectrum for all."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..core.estimate import SkyEstimate, Table
from ..fitting import Field, extract_sky
from ..numerics import robust
from ..numerics.grids import fill_gaps
from .base import SkySubtractor
from .learned import Learned


@dataclass(frozen=True, kw_only=True)
class MedianSkySubtractor(SkySubtractor):
    """Subtract the median of the sky spectra from every spectrum.

    It is the baseline for the other methods, and the shortest example of a subclass.

    Parameters
    ----------
    auto_mask, false_alarm_rate, n_threads, block_size
        As in `SkySubtractor`.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> sa.MedianSkySubtractor()(frame.data, is_sky=frame.is_sky).shape
    (30, 300)
    """

    def learn(self, field: Field) -> Learned:
        """Take the median of the sky spectra."""
        index, flux = field.sky_sample(4000)
        if field.inputs.throughput is not None:
            flux /= field.inputs.throughput[index, None]
        level = robust.compute_median(flux)
        # Photon noise is skewed, so at low counts the median lies below the true sky.
        skew = np.nan_to_num(robust.compute_clipped_mean(flux, 5) - level)
        level = fill_gaps(
            level + ndimage.uniform_filter1d(skew * field.overview.valid_channels, 101)
        )
        return Learned(
            field.spectra.wavelength,
            extract_sky(field, level, field.overview.noise / np.sqrt(len(flux))),
            values={"n_sky": np.array(len(flux))},
        )

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Give every spectrum that median."""
        throughput = (
            np.ones(field.spectra.n_spectra, np.float32)
            if field.inputs.throughput is None
            else field.inputs.throughput
        )
        sky = Table(throughput[:, None], learned.level[None])
        return SkyEstimate(sky, field.variance_ratio(sky, 1.57 / learned.values["n_sky"]))
