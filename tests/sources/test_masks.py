"""The values of mask images, and the text of catalogues."""

from pathlib import Path

import numpy as np
import pytest

import skyaffiliate as sa
from skyaffiliate.containers import open_container
from skyaffiliate.sources.masks import parse_source_mask

from ..files import CUBE
from ..helpers import build_gaussian_image

SPECTRA = open_container(CUBE.data).spectra
SOURCE = build_gaussian_image((16, 18), (8, 5), 2) > 0.1


@pytest.mark.parametrize(
    "image",
    [
        0.9999 * SOURCE + 1e-7,
        0.4 * SOURCE,
        -1 * SOURCE,
        np.where(SOURCE, np.nan, 0),
        np.where(SOURCE, 1, np.nan),
        np.where(SOURCE, 7, -1),
        np.broadcast_to(SOURCE, (100, 16, 18)),
    ],
)
def test_mask_is_read_as_it_was_meant(image):
    np.testing.assert_array_equal(parse_source_mask(image, SPECTRA)[0], SOURCE)


def test_ambiguous_values_are_refused():
    with pytest.raises(sa.SkySubtractionError, match=r"values from -0\.5 to 0\.5"):
        parse_source_mask(SOURCE - 0.5, SPECTRA)


@pytest.mark.parametrize(
    "template",
    [
        "# sources, by eye\nra,dec,radius_arcsec\n# a star\n{ra},{dec},0.5\n",
        "# sources\n# ra,dec,radius_arcsec\n{ra},{dec},0.5\n",
        "ra;dec;radius_arcsec\n{comma_ra};{comma_dec};0,5\n",
        'ra,dec,radius_arcsec\n"{comma_ra}","{comma_dec}","0,5"\n',
    ],
)
def test_catalogue_with_comments_or_decimal_commas(template):
    ra, dec = (f"{value:.6f}" for value in CUBE.data.wcs.wcs.crval[:2])
    Path("plain.csv").write_text(f"ra,dec,radius_arcsec\n{ra},{dec},0.5\n")
    commas = {"comma_ra": ra.replace(".", ","), "comma_dec": dec.replace(".", ",")}
    Path("typed.csv").write_text(template.format(ra=ra, dec=dec, **commas))
    expected, actual = (parse_source_mask(name, SPECTRA)[0] for name in ("plain.csv", "typed.csv"))
    np.testing.assert_array_equal(actual, expected)
