"""Small files, and shortcuts for building and checking them."""

import gzip
import warnings
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.table import Table

import skyaffiliate as sa

from .helpers import RED, build_spectrum, compute_rms, get_cube_scene, get_fibre_scene

LOG_GRID = 10 ** (3.87 + 1e-4 * np.arange(400))
CUBE, FIBRES = (
    get_cube_scene((16, 18), wavelength=tuple(RED[400:700])),
    get_fibre_scene(30, 10, wavelength=tuple(RED[400:700])),
)
LOG_CUBE, LOG_FIBRES = (
    get_cube_scene((16, 18), wavelength=tuple(LOG_GRID)),
    get_fibre_scene(30, 10, wavelength=tuple(LOG_GRID)),
)
RENEWED_CARDS = {
    "",
    "CHECKSUM",
    "DATAMAX",
    "DATAMIN",
    "DATASUM",
    "HISTORY",
    "SKYAVER",
    "SKYAMETH",
    "SKYANCMP",
    "SKYAMASK",
    "SKYAOWN",
    "SKYAVERD",
    "SKYASTAT",
    "SKYAOPTS",
}


def make_image_hdu(data, name=None, cards=None, **extra):
    header = fits.Header(
        {key: value for key, value in {**(cards or {}), **extra}.items() if value is not None}
    )
    return (
        fits.ImageHDU(data, header, name=name)
        if name is not None
        else fits.PrimaryHDU(data, header)
    )


def make_fibre_table(name, column, sky, other):
    return fits.BinTableHDU(Table({column: np.where(FIBRES.is_sky, sky, other)}), name=name)


def assert_valid_fits(path):
    """Check the structure of a file against the FITS standard, and its checksums."""
    content = Path(path).read_bytes()
    content = gzip.decompress(content) if str(path).endswith(".gz") else content
    assert len(content) % 2880 == 0
    with fits.open(path, disable_image_compression=True) as hdus:
        hdus.verify("exception")
        for index, hdu in enumerate(hdus):
            span = hdu.fileinfo()
            header = fits.Header.fromstring(
                content[span["hdrLoc"] : span["datLoc"]].decode("ascii")
            )
            axes = [f"NAXIS{number + 1}" for number in range(header["NAXIS"])]
            mandatory = ["XTENSION" if index else "SIMPLE", "BITPIX", "NAXIS", *axes]
            mandatory += ["PCOUNT", "GCOUNT"] if index else []
            assert list(header)[: len(mandatory)] == mandatory
            assert not (index and {"SIMPLE", "EXTEND"} & set(header))
            assert header["BITPIX"] > 0 or "BLANK" not in header
            assert (hdu.verify_checksum(), hdu.verify_datasum()) == (1, 1)
        assert span["datLoc"] + span["datSpan"] == len(content)


def assert_same_file_except(changed, old, new):
    assert_valid_fits(new)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with fits.open(old) as before, fits.open(new, disable_image_compression=False) as after:
            assert [hdu.name for hdu in before] == [hdu.name for hdu in after]
            for i, (a, b) in enumerate(zip(before, after, strict=True)):
                assert isinstance(b, fits.CompImageHDU) or (
                    b.verify_checksum(),
                    b.verify_datasum(),
                ) == (1, 1)
                assert [
                    (c.keyword, c.value) for c in a.header.cards if c.keyword not in RENEWED_CARDS
                ] == [
                    (c.keyword, c.value) for c in b.header.cards if c.keyword not in RENEWED_CARDS
                ]
                if a.data is not None:
                    assert (a.data.shape, a.data.dtype.itemsize) == (
                        b.data.shape,
                        b.data.dtype.itemsize,
                    )
                    assert i in changed or a.data.tobytes() == b.data.tobytes()


GRID = {"CTYPE1": "WAVE", "CUNIT1": "Angstrom", "CRVAL1": 7700.0, "CRPIX1": 1, "CDELT1": 1.25}


def write_file(*hdus, name="in.fits", **options):
    fits.HDUList(list(hdus)).writeto(name, overwrite=True, **options)
    return name


def write_cube_file(*extra, name="in.fits", **cards):
    """Write the cube and its variance as MUSE does, with these cards changed."""
    header = dict(CUBE._build_header()) | cards
    hdus = (
        make_image_hdu(None),
        make_image_hdu(CUBE.flux, "DATA", header),
        make_image_hdu(CUBE.variance, "STAT", header),
    )
    return write_file(*hdus, *extra, name=name)


def compare_with_plain_frame(clean):
    """Return the rms difference, in sigma, from the frame cleaned in memory without a variance."""
    expected = sa.subtract_sky(build_spectrum(FIBRES.flux, FIBRES.wavelength), is_sky=FIBRES.is_sky)
    return compute_rms((clean - expected.flux.value) / np.sqrt(FIBRES.variance))


def get_wavelengths(exposure):
    return exposure.data.spectral_axis.to_value(u.AA, u.spectral())


def clean_file(path="in.fits", *, inputs=None, **choices):
    sa.subtract_sky(sa.read(path, **choices), **inputs or {}).write("out.fits", overwrite=True)
    assert_valid_fits("out.fits")
    return fits.HDUList.fromstring(Path("out.fits").read_bytes())
