"""The options of ZAP, and its steps in order."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import astropy.units as u
import numpy as np
lazy from astropy.stats import sigma_clip

from ...core import parallel
from ...core.estimate import SkyEstimate
from ...core.units import convert_to_angstrom
from ...exceptions import SkySubtractionError, filter_library_warnings
from ...fitting import Field
from ...fitting.field import extend_source_mask
from ...numerics import eigen, robust
from ...numerics.grids import fill_gaps
from ...sources import segments
from ...sources.residual import find_remaining_lines
from ..base import SkySubtractor
from ..components import fit_components
from ..learned import Learned, broadcast_to_segments
from . import crossfitted, published
from .filters import CONTINUA, Filter, split_segments

# Table 1 of Soto et al. (2016), in Angstrom.
SOTO_SEGMENTS = (5400.0, 5850.0, 6440.0, 6750.0, 7200.0, 7700.0, 8265.0, 8602.0, 8731.0, 9275.0)
COUNT_RULES = {
    "noise_edge": eigen.count_above_noise,
    "soto2016": eigen.count_soto2016,
    "zap2": eigen.count_zap2,
}
MIN_STORED_COMPONENTS = (
    60  # components of each segment that a model holds, so that the count can be changed
)


def _compute_clipped_mean(flux: np.ndarray) -> np.ndarray:
    with filter_library_warnings():
        clipped = sigma_clip(flux, 3, maxiters=None, cenfunc="mean", axis=0, masked=False)
    return robust.compute_mean(clipped).astype(flux.dtype)


@dataclass(frozen=True, kw_only=True)
class ZAPSkySubtractor(SkySubtractor):
    """Remove the sky and the principal components of its residuals (Soto et al. 2016).

    The default is a different estimator from the paper's: it knows the airglow, predicts each
    sky line's flux without looking at that line, and pools neighbouring spaxels.
    `soto2016` and `zap2` are the published versions.

    Parameters
    ----------
    zero_level : {"mean", "median", "sigclip", "none"}
        The spectrum that is first taken from all: the mean without 5-sigma outliers, the
        median, or the mean with iterated 3-sigma clipping.
    continuum : {"blocks", "weighted", "median", "polynomial", "none"}
        The source continuum: means of blocks of channels between the sky lines, a running
        median weighted by 1 / zero level, a plain one, or a polynomial of degree 5.
    continuum_width, projection_width : int or sequence of int, optional
        The filter's width in channels, for finding the eigenspectra and for fitting them
        to each spectrum; one for all segments, or one for each. By default the first
        follows the line width, and the second is the first.
    boxcar : int
        Channels over which spectra are averaged before a running median.
    segments : sequence of float or `~astropy.units.Quantity`
        Wavelengths, in Angstrom by default, at which the spectrum is cut into parts with
        their own eigenspectra. Those outside the data are ignored.
    weighting : {"noise", "variance"}
        Divide each channel by its noise, and cross-fit; or divide each
        spectrum by its variance, and project plainly, as published.
    n_components : int or sequence of int, optional
        For all segments, or for each. By default ``count_rule`` decides.
    count_rule : {"noise_edge", "soto2016", "zap2"}
        With noise weighting, it counts the eigenspectra that join the known terms.
    pool : bool
        With noise weighting, use what neighbouring spaxels have in common.
    mask_sigma : float, optional
        Make the automatic mask a plain cut in the white-light image, at this significance.
    iterations : int
        After each round but the last, sources that the cleaning reveals join the mask.
    fill_nans : bool
        With variance weighting, fill isolated NaNs from their neighbours for the fit.
    sample_size : int, optional
        With variance weighting, the most sky spectra to learn from; by default all, in
        memory. Noise weighting always bounds its sample.

    References
    ----------
    Soto et al. 2016, MNRAS 458, 3210

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> sa.ZAPSkySubtractor()(cube).shape
    (300, 16, 16)
    """

    zero_level: str = "mean"
    continuum: str = "blocks"
    continuum_width: int | tuple[int, ...] | None = None
    projection_width: int | tuple[int, ...] | None = None
    boxcar: int = 1
    segments: tuple[float, ...] = ()
    weighting: str = "noise"
    n_components: int | tuple[int, ...] | None = None
    count_rule: str = "noise_edge"
    pool: bool = True
    mask_sigma: float | None = None
    iterations: int = 1
    fill_nans: bool = True
    sample_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.segments, u.Quantity):
            object.__setattr__(self, "segments", convert_to_angstrom(self.segments))
        self._require_choice("zero_level", "mean", "median", "sigclip", "none")
        self._require_choice("continuum", *CONTINUA)
        self._require_choice("weighting", "noise", "variance")
        self._require_choice("count_rule", *COUNT_RULES)
        self._require_numbers(0, "n_components")
        self._require_numbers(1, "boxcar", "iterations", "sample_size")
        self._require_numbers(3, "continuum_width", "projection_width")
        self._require_numbers(0, "segments", "mask_sigma", kind=Real)

    @classmethod
    def soto2016(cls, **options: Any) -> ZAPSkySubtractor:
        """Return ZAP as its paper describes it; ``options`` override the paper's.

        Parameters
        ----------
        **options
            Any parameters of `ZAPSkySubtractor`, in place of the preset's.

        Returns
        -------
        ZAPSkySubtractor
        """
        paper: dict[str, Any] = {
            "mask_sigma": 2.0, "zero_level": "median", "continuum": "weighted",
            "continuum_width": 100, "projection_width": 50, "segments": SOTO_SEGMENTS,
            "weighting": "variance", "count_rule": "soto2016", "pool": False,
            "sample_size": 10_000,  # the paper asks for ten spectra a channel of a segment
        }  # fmt: skip
        return cls(**paper | options)

    @classmethod
    def zap2(cls, **options: Any) -> ZAPSkySubtractor:
        """Return the method of zap 2.2, which masks nothing; ``options`` override it.

        Parameters
        ----------
        **options
            Any parameters of `ZAPSkySubtractor`, in place of the preset's.

        Returns
        -------
        ZAPSkySubtractor
        """
        program: dict[str, Any] = {
            "auto_mask": False, "zero_level": "median", "continuum": "median",
            "continuum_width": 300, "projection_width": 300, "boxcar": 3,
            "weighting": "variance", "count_rule": "zap2", "pool": False,
        }  # fmt: skip
        return cls(**program | options)

    def _build_filter(
        self, field: Field, level: np.ndarray, width: Any, ignore: np.ndarray | None = None
    ) -> Filter:
        parts = split_segments(self.segments, field.spectra.wavelength)
        widths = (
            None
            if width is None
            else broadcast_to_segments(width, len(parts), "The continuum width")
        )
        return Filter(self.continuum, parts, widths, self.boxcar, level, field.overview, ignore)

    def _compute_zero_level(self, sample: np.ndarray) -> np.ndarray:
        if self.zero_level == "none":
            return np.zeros(sample.shape[1], np.float32)
        average = {"median": robust.compute_median, "sigclip": _compute_clipped_mean}.get(
            self.zero_level, partial(robust.compute_clipped_mean, sigma=5)
        )
        parts = [sample[:, i : i + 64] for i in range(0, sample.shape[1], 64)]
        return fill_gaps(
            np.concatenate(list(parallel.map_in_threads(average, parts, self.n_threads)))
        )

    def _mask_sources(self, field: Field) -> Field:
        """Apply ``mask_sigma``, and add the sources that each further iteration reveals."""
        if self.weighting == "variance":
            # Without noise weights, one plane of garbage would fill the eigenspectra.
            overview = replace(
                field.overview,
                valid_channels=field.overview.valid_channels & ~field.overview.outlier_channels,
            )
            field = replace(field, overview=overview)
        if self.mask_sigma is not None and field.detection and not field.sources.declared:
            if field.sources.refusal:
                raise SkySubtractionError(field.sources.refusal)
            mask = segments.mask_bright_spaxels(field.detection.white, self.mask_sigma)
            field = extend_source_mask(field, mask, auto_mask=False)
        for _ in range(self.iterations - 1):
            sky = self.estimate(self._learn(field), field).sky
            line_mask = find_remaining_lines(field.spectra, field.overview, sky)
            field = extend_source_mask(field, line_mask, field.inputs.auto_mask)
        return field

    def learn(self, field: Field) -> Learned:
        """Find the zero level and the eigenspectra."""
        max_count = (
            MIN_STORED_COMPONENTS
            if self.n_components is None
            else max(MIN_STORED_COMPONENTS, int(np.max(self.n_components)))
        )
        parts = split_segments(self.segments, field.spectra.wavelength)
        requested, rule = (
            broadcast_to_segments(self.n_components, len(parts), "n_components"),
            COUNT_RULES[self.count_rule],
        )
        if self.weighting == "noise":

            def compute_zero_level(sample: np.ndarray) -> np.ndarray:
                if self.zero_level != "none":
                    return self._compute_zero_level(sample)
                mean = fill_gaps(robust.compute_clipped_mean(sample, 5))
                return mean - field.overview.continuum()(mean)

            continuum = self._build_filter(
                field, field.overview.median_spectrum, self.continuum_width
            )
            level_function = None if self.zero_level == "mean" else compute_zero_level
            return crossfitted.fit_eigenspectra(field, level_function, continuum, rule, max_count)

        def count_components(segment: int, variances: np.ndarray) -> int:
            return rule(variances) if requested[segment] is None else int(requested[segment])

        read = published.Reader.from_field(field, self.fill_nans)
        index, sample = published.read_sky_sample(field, read, self.sample_size)
        level = self._compute_zero_level(sample)
        sample -= level
        continuum = self._build_filter(field, level, self.continuum_width)
        return published.fit_eigenspectra(
            field, read, index, sample, level, continuum, count_components, max_count
        )

    def estimate(self, learned: Learned, field: Field) -> SkyEstimate:
        """Fit the eigenspectra to every spectrum."""
        selected = learned.select_components(self.n_components)
        width = self.projection_width or self.continuum_width
        continuum = self._build_filter(field, learned.level, width, field.protected())
        if self.weighting == "noise":
            return fit_components(
                learned,
                field,
                selected,
                continuum=continuum.get_unless_default(),
                pool=self.pool,
                refine=self.zero_level == "mean",
            )
        return published.project_spectra(field, learned, selected, continuum, self.fill_nans)
