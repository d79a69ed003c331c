"""Real observations: mpdaf's cubes, and those in the directory that SKYAFFILIATE_DATA names."""

import os
import warnings

import numpy as np
import pytest
from astropy.io import fits
from mpdaf.obj import Cube
from scipy import ndimage
from spectral_cube import SpectralCube

import skyaffiliate as sa
from benchmarks import real
from benchmarks.battery import files
from skyaffiliate.cli import main

from ..files import assert_same_file_except
from ..helpers import ALL, allow_warnings, compute_rms, find_real_data, get_flux

MPDAF = ["sdetect/minicube.fits", "sdetect/subcub_mosaic.fits", "obj/CUBE.fits"]
OH_BANDS = 2700  # the channel of MPDAF[0] from which the sky lines are densest
SUBTRACTED = [*MPDAF[:2], "gmos*", "kcwi_sdss*", "sami*"]
# These libraries cannot open the inputs either.
UNREADABLE_BY_SPECTRAL_CUBE = "gmos*", MPDAF[2]
UNREADABLE_BY_MPDAF = "gmos*", "sami*", "manga*"


def get_cube_path(name):
    return real.get_mpdaf_path(name) if name in MPDAF else find_real_data("cubes/" + name)[0]


def get_data_directory():
    find_real_data("fibres")
    return os.environ["SKYAFFILIATE_DATA"]


@allow_warnings("fails its checksum", "has no blank sky")
def test_abell_478_keeps_its_galaxy_and_loses_its_oh(capsys):
    path = real.get_mpdaf_path(MPDAF[0])
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    cubes = fits.getdata(path, "DATA"), fits.getdata("out.fits", "DATA"), fits.getdata(path, "STAT")
    residual = real.measure_abell_478(*cubes, sa.read(path).data.spectral_axis.value)
    assert residual["line"] == pytest.approx(1, abs=0.02)
    assert residual["continuum"] == pytest.approx(1, abs=0.02)
    assert residual["oh"] < 0.35
    assert "no blank sky" in "".join(fits.getheader("out.fits")["HISTORY"])


@allow_warnings("fails its checksum", "has no blank sky")
def test_kmos_loses_its_oh_and_keeps_its_star():
    path = get_cube_path("kmos*")
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    measured = files.measure_kmos(path, fits.getdata("out.fits", 1))
    assert measured["oh"] < 0.6
    assert measured["star"] < 0.02
    assert fits.getval("out.fits", "SKYASTAT") == "subtracted"


@allow_warnings("fails its checksum", "has no blank sky")
def test_gas_of_the_kmos_cube_is_not_in_its_sky():
    path = get_cube_path("kmos*")
    sky = sa.ZAPSkySubtractor().run(sa.read(path)).sky.data
    significance = np.abs(sky.unmasked_data[:].value) / fits.getdata(path, 2)
    wavelength = sky.spectral_axis.to_value("micron")
    for centre in 2.1218, 2.4134:  # lines of molecular hydrogen
        is_near = np.abs(wavelength - centre) < 0.0006
        assert np.nanquantile(significance[is_near], 0.9) < 1


@allow_warnings("fails its checksum")
def test_kcwi_keeps_its_quasar_and_has_blank_sky():
    path = get_cube_path("kcwi_sdss*")
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    before, after = fits.getdata(path), fits.getdata("out.fits")
    white = np.median(before, axis=0)
    quasar, blank = white > 0.05 * white.max(), white < np.quantile(white, 0.3)
    assert after[:, quasar].sum() / before[:, quasar].sum() == pytest.approx(1, abs=0.01)
    assert compute_rms(after[:, blank].mean(axis=1)) < compute_rms(before[:, blank].mean(axis=1))
    assert fits.getval("out.fits", "SKYAMASK") < 0.75


def read_frodospec_fibres(added=0):
    """Return the command's result for the frame plus ``added``, and the median sky."""
    flux, header = fits.getdata(find_real_data("fibres/frodospec/*rss*")[0], header=True)
    fits.writeto("in.fits", flux + np.float32(added), header, overwrite=True)
    sky = ["--sky-fibres", "0-18,32-40,104-143"]
    assert main(["subtract", "in.fits", "-o", "out.fits", "--overwrite", *sky]) == 0
    return fits.getdata("out.fits", memmap=False), np.median(flux[np.r_[0:19, 32:41, 104:144]], 0)


def test_frodospec_fibres_keep_a_copy_of_their_star():
    clean, sky = read_frodospec_fibres()
    star = np.zeros_like(clean)
    star[80:85] = 0.2 * ndimage.median_filter(clean[70:73].mean(axis=0), 15)
    kept = (read_frodospec_fibres(star)[0] - clean)[80:85].sum() / star.sum()
    assert kept == pytest.approx(1, abs=0.01)
    assert abs(np.median(clean[104:])) < 0.05 * np.median(sky)


def test_blank_frodospec_fibres_have_no_continuum():
    (clean, sky), blank = read_frodospec_fibres(), np.r_[19:23, 29:32, 41:43, 54:66, 78:90]
    red = sa.read("out.fits").data.spectral_axis.value > 7600
    assert abs(np.median(clean[blank][:, red], axis=1).mean()) < 0.05 * np.median(sky[red])


def test_frodospec_cube_is_cleaned_without_a_warning():
    path = find_real_data("fibres/frodospec/*cube*")[0]
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    before, after = fits.getdata(path), fits.getdata("out.fits")
    # The star's fibres have the highest throughput, but no more sky than those around them hold.
    ring = before[:, [2, 8], :6].mean()
    assert before[:, :, 7:].mean() * 0.9 < (before - after)[:, 3:8, :5].mean() < ring
    assert abs(np.median(after[:, :, 7:])) < 0.05 * np.median(before[:, :, 7:])
    assert fits.getval("out.fits", "SKYASTAT") == "present"
    assert not ALL["zap"].run(sa.read(path)).notes


@allow_warnings("fails its checksum", "has no blank sky")
def test_abell_478_without_its_variance_or_with_the_median():
    exposure = sa.read(real.get_mpdaf_path(MPDAF[0]))
    for clean in sa.subtract_sky(exposure.data), ALL["median"](exposure):
        residual = real.measure_abell_478(
            get_flux(exposure),
            get_flux(clean),
            exposure.uncertainty.array,
            exposure.data.spectral_axis.value,
        )
        assert residual["line"] == pytest.approx(1, abs=0.02)
        assert residual["continuum"] == pytest.approx(1, abs=0.02)
        assert residual["oh"] < 0.5


def test_a_variance_or_a_list_of_files_is_not_taken_for_data():
    path = real.get_mpdaf_path(MPDAF[1])
    with pytest.raises(sa.SkySubtractionError, match="holds an uncertainty"):
        sa.read(path, hdu="STAT")
    with pytest.raises(sa.SkySubtractionError, match="one at a time"):
        sa.subtract_sky([sa.read(path)] * 2)


def test_published_zap_warns_that_it_takes_the_galaxy():
    with pytest.warns(sa.SkySubtractionWarning, match="source light is being taken"):
        ALL["zap2"].fit(sa.read(real.get_mpdaf_path(MPDAF[0])).data[1500:2200])


def test_blank_field_hardly_changes():
    path = real.get_mpdaf_path(MPDAF[1])
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    assert (
        compute_rms(
            (fits.getdata("out.fits") - fits.getdata(path)) / np.sqrt(fits.getdata(path, "STAT"))
        )
        < 0.1
    )


@pytest.mark.parametrize("name", [*SUBTRACTED, MPDAF[2], "kcwi_q1009*", "manga*", "sinfoni*"])
@allow_warnings("fails its checksum", "has no blank sky", "share a smooth level")
def test_real_cube_is_written_back_and_opens_where_it_did(name):
    path = get_cube_path(name)
    exposure = sa.read(path)
    sa.subtract_sky(exposure).write("out.fits")
    layout = exposure._part.layout
    assert_same_file_except(
        {position.hdu for position in (layout.data, layout.uncertainty) if position},
        path,
        "out.fits",
    )
    with warnings.catch_warnings(action="ignore"):
        if name not in UNREADABLE_BY_SPECTRAL_CUBE:
            shapes = {SpectralCube.read(x, hdu=layout.data.hdu).shape for x in (path, "out.fits")}
            assert len(shapes) == 1
        if name not in UNREADABLE_BY_MPDAF:
            assert Cube("out.fits").shape == Cube(str(path)).shape


def test_header_without_data():
    with pytest.raises(sa.SkySubtractionError, match="holds no cube"):
        sa.read(find_real_data("cubes/muse_exposure_header_only.fits")[0])


@pytest.mark.parametrize("name", SUBTRACTED)
@allow_warnings("fails its checksum", "has no blank sky")
def test_bright_sources_of_subtracted_cubes_keep_their_flux(name):
    exposure = sa.read(get_cube_path(name))
    before, after = (
        np.nansum(get_flux(x), axis=0, dtype=float) for x in (exposure, sa.subtract_sky(exposure))
    )
    bright = before >= np.quantile(before, 0.97)
    assert after[bright].sum() / before[bright].sum() == pytest.approx(1, abs=0.02)


@allow_warnings("fails its checksum")
def test_unsubtracted_kcwi_cube_loses_its_sky():
    result = ALL["zap"].run(sa.read(get_cube_path("kcwi_q1009*")))
    blank = get_flux(result.clean)[:, ~result.source_mask]
    assert np.abs(np.median(blank, axis=1)).max() < 1.5


@pytest.mark.parametrize("kind", real.SOURCES)
@pytest.mark.parametrize(("name", "first_channel"), [(MPDAF[0], OH_BANDS), (MPDAF[1], 0)])
def test_sources_added_to_real_cubes_survive(name, first_channel, kind):
    assert np.median(
        real.measure_injected_fractions(
            real.get_mpdaf_path(name), kind, 5, first_channel=first_channel
        )
    ) == pytest.approx(1, abs=0.03)


def test_broad_lines_survive_in_a_band_too_dense_for_the_continuum():
    # The last 50 channels of a MUSE cube are all on sky lines.
    kept = real.measure_injected_fractions(
        real.get_mpdaf_path(MPDAF[0]), "broad line", 8, 1, channel=3652
    )
    assert kept == pytest.approx(1, abs=0.1)
    assert kept[:6] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "name",
    [
        "GIRAFFE",
        "SPRAT",
        "BOSS",
    ],
)
def test_default_leaves_less_than_the_median_in_real_fibres(name):
    template, median = (
        real.measure_held_out_residual(get_data_directory(), name, ALL[method])
        for method in ("template", "median")
    )
    assert template < median


def test_real_stars_keep_their_shared_absorption_lines():
    kept = real.measure_kept_absorption(get_data_directory(), ALL["template"])
    assert [kept["H-alpha"], kept["Ca triplet"]] == pytest.approx([1, 1], abs=0.03)
    # The stars' Na D lies on the sky's, and holds what their own pipeline left of that.
    assert kept["Na D"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("pattern", "shape", "n_sky", "first"),
    [
        ("aaomega", (28, 4941), 0, 3732.8),
        ("giraffe", (15, 6601), 15, 5814.0),
        ("lamost_B6212", (1, 3904), 0, 3700.0),
        ("sprat", (214, 433), None, 4020.0),
    ],
)
@allow_warnings("fails its checksum")
def test_real_fibre_files_are_read_and_written(pattern, shape, n_sky, first):
    path = find_real_data(f"fibres/{pattern}/*.fits")[0]
    exposure = sa.read(path)
    assert exposure.data.shape == shape
    assert exposure.data.spectral_axis[0].to_value("Angstrom") == pytest.approx(first, abs=0.2)
    assert (None if exposure.is_sky is None else exposure.is_sky.sum()) == n_sky
    if shape[0] > 1:
        sa.subtract_sky(exposure, is_sky=[0, 2, 4, 6]).write("out.fits")
        assert_same_file_except({0, 1}, path, "out.fits")


@pytest.mark.parametrize("with_variance", [False, True])
@pytest.mark.parametrize(
    "crop",
    [np.s_[:, 6:26, 12:32], np.s_[1860:1950], np.s_[1800:2040, 8:24, 14:30], np.s_[1865:1945, 20:]],
    ids=["centre", "narrow band", "small and short", "outskirts"],
)
@allow_warnings("has no blank sky")
def test_crops_of_abell_478_keep_their_lines(crop, with_variance):
    exposure = sa.read(real.get_mpdaf_path(MPDAF[0]))
    cube = exposure.data[crop]
    uncertainty = exposure.uncertainty[crop] if with_variance else None
    line = np.abs(cube.spectral_axis.value - 7130) < 35
    before, after = (
        np.nanmean(get_flux(c), axis=(1, 2))
        for c in (cube, sa.subtract_sky(cube, uncertainty=uncertainty))
    )
    assert (
        abs((after - before)[line].sum()) < 0.01 * (before[line] - np.median(before[~line])).sum()
    )
