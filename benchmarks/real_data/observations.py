"""The table of observations: how each one loads, and which of its spectra are blank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from astropy.io import fits
from scipy import ndimage

from .. import real, real_slits
from .dataset import Dataset, read_dataset

MPDAF_PREFIX = "mpdaf:"
MINIMUM_THROUGHPUT = 0.5  # fibres below it in the flat field are broken or vignetted
DEIMOS_ROWS = np.s_[3:-3]  # the slit's edges are vignetted
SDSS_FIBRES_PER_SPECTROGRAPH = 320


def load_deimos_slitlet(path):
    """Read the arrays in the table cells of a DEEP2 slitlet."""
    record = fits.getdata(path, 1)[0]
    inverse_variance = record["IVAR"][DEIMOS_ROWS].astype(float)
    inverse_variance[inverse_variance <= 0] = np.nan
    return Dataset(
        flux=np.where(np.isfinite(inverse_variance), record["FLUX"][DEIMOS_ROWS], np.nan),
        wavelength=(record["LAMBDA0"].astype(float) + record["DLAMBDA"])[DEIMOS_ROWS],
        variance=1 / inverse_variance,
    )


def make_sdss_loader(spectrograph):
    """Return a loader that stacks one spectrograph's sky fibres, with their sky restored."""

    def load_sky_fibres(pattern):
        tables = [
            fits.getdata(path, 1)
            for path in sorted(pattern.parent.glob(pattern.name))
            if 1 + (int(path.stem[-4:]) > SDSS_FIBRES_PER_SPECTROGRAPH) == spectrograph
        ]
        grids = [np.rint(1e4 * table["loglam"]) for table in tables]  # steps of 1e-4 dex
        common_grid = np.arange(max(grid[0] for grid in grids), min(grid[-1] for grid in grids) + 1)
        tables = [
            table[np.isin(grid, common_grid)] for table, grid in zip(tables, grids, strict=True)
        ]
        flux = np.array([table["flux"] + table["sky"] for table in tables], float)
        inverse_variance = np.array([table["ivar"] for table in tables], float)
        inverse_variance[inverse_variance <= 0] = np.nan
        return Dataset(
            flux=np.where(np.isfinite(inverse_variance), flux, np.nan),
            wavelength=10 ** (common_grid / 1e4),
            variance=1 / inverse_variance,
        )

    return load_sky_fibres


def select_faint_fibres(dataset, tolerance=0.1):
    """Select fibres whose flat-fielded level is within ``tolerance`` of the 10th percentile."""
    level = np.nanmedian(dataset.flux, axis=1) / dataset.throughput
    is_usable = np.isfinite(level) & (dataset.throughput > MINIMUM_THROUGHPUT)
    return is_usable & (level < (1 + tolerance) * np.percentile(level[is_usable], 10))


def select_fibres_outside_he_2_10(dataset):
    """Select faint fibres more than 22 arcsec from the galaxy's centre."""
    fibres = fits.getdata(dataset.path, "FIBRES_IFU")
    distance = np.hypot(fibres["XPOS"] + 1, fibres["YPOS"] - 10)
    return select_faint_fibres(dataset, tolerance=0.15) & (distance > 22)


def select_faint_spaxels(dataset):
    """Select the faintest 70 % of the smoothed white-light image."""
    image = ndimage.gaussian_filter(np.nanmean(dataset.flux, axis=-1), 1.5)
    return image < np.percentile(image, 70)


@dataclass(frozen=True)
class Observation:
    name: str
    path: str  # relative to SKYAFFILIATE_DATA, or to mpdaf's data after MPDAF_PREFIX
    blank: Any  # an index of the spatial axes, a function of the Dataset, or None
    loader: Callable = read_dataset
    source_sigma: float = 0  # of added sources, in rows or spaxels; 0 fills a single spectrum
    # Where sky lines show: in the flux, in the variance if the sky is subtracted, or nowhere.
    line_tracer: Literal["flux", "variance"] | None = "flux"
    sky_fibres: tuple[int, ...] | None = None  # named as sky; by default, the blank spectra
    throughput_path: str | None = None
    variant_channels: slice = np.s_[:]  # limits the cost of the variants of a large file


ALL_SPECTRA = np.s_[:]

OBSERVATIONS = (
    Observation(
        name="koala_red",
        path="fibres/koala/koala_10mar20091red.fits",
        blank=select_faint_fibres,
        throughput_path="fibres/koala/throughput_10mar_red.fits",
        variant_channels=np.s_[100:900],
    ),
    Observation(
        name="koala_blue",
        path="fibres/koala/koala_27feb10034red.fits",
        blank=select_fibres_outside_he_2_10,
        throughput_path="fibres/koala/throughput_27feb_blue.fits",
        variant_channels=np.s_[1190:1990],
    ),
    Observation(
        name="sparsepak",
        path="fibres/sparsepak_rows.fits",
        blank=ALL_SPECTRA,
        sky_fibres=(1, 15, 21, 36, 53, 69, 79),
    ),
    Observation(
        name="frodospec",
        path="fibres/frodospec/frodospec_rss_rect.fits",
        blank=np.r_[0:19, 32:41, 104:144],
        variant_channels=np.s_[2000:],
    ),
    Observation(
        name="giraffe",
        path="fibres/giraffe/ADP.2019-05-07T09_34_54.902.fits",
        blank=ALL_SPECTRA,
        variant_channels=np.s_[:2400],
    ),
    *(
        Observation(
            name=f"sdss_{plate}_{spectrograph}",
            path=f"fibres/sdss_sky/spec-{plate}-*.fits",
            blank=ALL_SPECTRA,
            loader=make_sdss_loader(spectrograph),
            variant_channels=np.s_[1500:3500],
        )
        for plate in (1947, 2297)
        for spectrograph in (1, 2)
    ),
    Observation(
        name="xshooter",
        path="slits/SCI_SLIT_MERGE2D_1h_NIR.fits",
        blank=np.r_[2:15, 38:50],
        source_sigma=0.8,
        variant_channels=np.s_[8600:11600],
    ),
    *(
        Observation(
            name=f"deimos_{slitlet[:4]}",
            path=f"slits/deimos/slit.{slitlet}R.fits.gz",
            blank=blank_rows,
            loader=load_deimos_slitlet,
            line_tracer="variance",
            variant_channels=np.s_[100:1600],
        )
        # The galaxy nearly fills the first two slitlets, so their end rows define the zero level.
        for slitlet, blank_rows in {
            "1209.080": np.r_[0:5, -5:0],
            "1254.094": np.r_[0:4, -4:0],
            "1306.077": np.r_[0:20],
        }.items()
    ),
    Observation(
        name="kosmos",
        path="slits/kosmos_wide_slit.fits",
        blank=np.r_[0:10, 32:58, 68:142, 164:175],
        source_sigma=1.5,
        variant_channels=np.s_[300:1500],
    ),
    *(
        Observation(
            name=f"nirspec_{nod}",
            path=f"slits/nirspec/jw01345062001_03101_0000{nod}_nrs2_phot.138.1345_933.fits",
            blank=blank_rows,
            line_tracer=None,
        )
        for nod, blank_rows in {
            1: np.r_[6:10, 16:20],
            2: np.r_[6:10, 11:15],
            3: np.r_[11:15, 16:20],
        }.items()
    ),
    Observation(
        name="sprat_galaxy",
        path="slits/sprat_v_e_20190522_8.fits",
        blank=real_slits.SLITS["sprat_v_e_20190522_8"],
        source_sigma=2,
    ),
    Observation(
        name="sprat_stars",
        path="fibres/sprat/v_e_20180704_32_1_0_2.fits",
        blank=np.setdiff1d(np.arange(214), real.SPRAT_OBJECTS),
        source_sigma=2,
    ),
    Observation(
        name="isis",
        path="slits/isis_red.fits",
        blank=real_slits.SLITS["isis_red"],
        source_sigma=2,
        variant_channels=np.s_[1000:2000],
    ),
    Observation(
        name="alfosc",
        path="slits/alfosc_MALS0304.fits",
        blank=real_slits.SLITS["alfosc_MALS0304"],
        source_sigma=2,
        variant_channels=np.s_[:700],
    ),
    *(
        Observation(
            name=f"goodman_{number}",
            path=f"slits/goodman_PKS0049{suffix}.fits",
            blank=real_slits.SLITS["goodman_PKS0049"],
            source_sigma=3.5,
            variant_channels=np.s_[1150:1750],
        )
        for number, suffix in {1: "", 2: "_b"}.items()
    ),
    *(
        Observation(
            name=f"koala_cube_{dither}",
            path=f"cubes/koala_pox4_grid_{dither}.fits",
            blank=(np.r_[0:5, 18:25], np.s_[25:40]),
            source_sigma=1,
        )
        for dither in (1, 2, 3)
    ),
    Observation(
        name="kcwi_q1009",
        path="cubes/kcwi_q1009_unsubtracted_electrons.fits",
        blank=np.s_[4:58, 12:21],
        source_sigma=1,
        line_tracer=None,
    ),
    Observation(
        name="kcwi_sdss0958",
        path="cubes/kcwi_sdss0958_icubes.fits",
        blank=np.s_[8:58, 1:7],
        source_sigma=1,
        line_tracer=None,
    ),
    Observation(
        name="kmos",
        path="cubes/kmos_gum43_K.fits.gz",
        blank=None,
        source_sigma=1,
        line_tracer="variance",
        variant_channels=np.s_[150:1400],
    ),
    Observation(
        name="abell_478",
        path=MPDAF_PREFIX + "sdetect/minicube.fits",
        blank=None,
        source_sigma=1.5,
        line_tracer="variance",
        variant_channels=np.s_[1700:2900],
    ),
    Observation(
        name="udf",
        path=MPDAF_PREFIX + "sdetect/subcub_mosaic.fits",
        blank=select_faint_spaxels,
        source_sigma=1.5,
        line_tracer=None,
    ),
)
OBSERVATIONS_BY_NAME = {observation.name: observation for observation in OBSERVATIONS}


def resolve_path(path):
    if path.startswith(MPDAF_PREFIX):
        return real.get_mpdaf_path(path.removeprefix(MPDAF_PREFIX))
    return real_slits.get_data_directory() / path


def load_observation(observation):
    """Return the whole file's `Dataset`, with its blank spectra and throughput."""
    dataset = observation.loader(resolve_path(observation.path))
    if observation.throughput_path is not None:
        throughput = fits.getdata(resolve_path(observation.throughput_path)).astype(float)
        dataset = replace(dataset, throughput=throughput)
    if observation.sky_fibres is not None:
        is_sky_fibre = np.isin(np.arange(len(dataset.flux)), observation.sky_fibres)
        dataset = replace(dataset, is_sky_fibre=is_sky_fibre)
    is_blank = np.zeros(dataset.flux.shape[:-1], bool)
    if callable(observation.blank):
        is_blank = observation.blank(dataset)
    elif observation.blank is not None:
        is_blank[observation.blank] = True
    return replace(dataset, is_blank=is_blank)
