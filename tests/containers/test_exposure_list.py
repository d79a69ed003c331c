"""Files with one fibre each, as the fibres of one frame."""

import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import FIBRES, GRID, assert_valid_fits, make_image_hdu, write_cube_file, write_file
from ..helpers import measure_sky_error


@pytest.fixture
def paths():
    return [
        write_file(
            make_image_hdu(flux, None, GRID),
            make_image_hdu(variance, "VAR"),
            name=f"f{row:02}.fits",
        )
        for row, (flux, variance) in enumerate(zip(FIBRES.flux, FIBRES.variance, strict=True))
    ]


@pytest.mark.parametrize("open_file", [str, sa.read])
def test_list_of_files_or_exposures(paths, open_file):
    data = [open_file(path) for path in paths]
    clean = sa.subtract_sky(data, is_sky=FIBRES.is_sky)
    flux = np.array([exposure.data.flux.value for exposure in clean])
    assert measure_sky_error(FIBRES, flux) < 0.45
    applied = sa.TemplateSkySubtractor().fit(data, is_sky=FIBRES.is_sky).apply(data).clean
    np.testing.assert_allclose([item.data.flux.value for item in applied], flux, atol=1e-2)
    with pytest.raises(sa.SkySubtractionError, match="is an input"):
        clean[0].write(paths[1], overwrite=True)


def test_command_expands_a_pattern_and_writes_each_fibre(paths):
    rows = ",".join(map(str, np.flatnonzero(FIBRES.is_sky)))
    assert main(f"subtract f*.fits --as-fibres --sky-fibres {rows} --output-dir out".split()) == 0
    assert (
        measure_sky_error(FIBRES, np.array([fits.getdata(f"out/{path}") for path in paths])) < 0.45
    )
    assert np.all(fits.getdata(f"out/{paths[3]}", "VAR") >= 0.5 * FIBRES.variance[3])
    assert_valid_fits(f"out/{paths[3]}")


def test_list_of_cubes_is_refused():
    with pytest.raises(sa.SkySubtractionError, match="one at a time"):
        sa.subtract_sky([sa.read(write_cube_file())] * 2)
