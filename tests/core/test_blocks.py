"""Blocks, tiles and tables give what whole arrays give, however the work is cut."""

from itertools import permutations

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st

import skyaffiliate as sa
from skyaffiliate.containers import open_container
from skyaffiliate.core import estimate, parallel
from skyaffiliate.core.blocks import Block, Encoding, Stored
from skyaffiliate.core.estimate import Table
from skyaffiliate.core.spectra import Spectra

from ..helpers import get_cube_scene

RNG = np.random.default_rng


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("block_size", [1, 100, 10**6])
def test_chosen_spectra_are_read_from_any_memory_order(order, block_size):
    rng = RNG(0)
    whole = rng.uniform(1, 2, (2, 50, 9, 12)).astype(">f4")
    flux, variance = (
        np.ascontiguousarray(a.transpose(order)).transpose(np.argsort(order))[1:, 2:] for a in whole
    )
    spectra = Spectra(Stored(flux, None, variance), np.arange(12.0), block_size=block_size)
    for share in 0, 0.05, 0.7, 1:
        index = np.flatnonzero(rng.random(spectra.n_spectra) < share)
        np.testing.assert_array_equal(spectra.flux(index), flux.reshape(-1, 12)[index])
        np.testing.assert_array_equal(spectra.variance(index), variance.reshape(-1, 12)[index])


def test_chosen_spectra_keep_a_cubes_lazy_mask():
    scene = get_cube_scene()
    cube = scene.data.with_mask(scene.data < np.median(scene.flux) * scene.data.unit)
    index = np.flatnonzero(RNG(0).random(36 * 40) < 0.3)
    expected = cube.filled_data[:].value.reshape(cube.shape[0], -1).T[index]
    assert 0.3 < np.isnan(expected).mean() < 0.7
    np.testing.assert_array_equal(open_container(cube, None).spectra.flux(index), expected)


@pytest.mark.parametrize("descending", [False, True])
def test_some_channels_of_a_block_are_those_of_the_whole(descending):
    rng = RNG(1)
    flux, flat = rng.poisson(2, (6, 20)).astype("f4"), rng.uniform(0.5, 2, (6, 20)).astype("f4")
    flux[0, 3], flux[:, 5] = np.inf, 0
    encoding = Encoding(4.0, descending, np.arange(20) == 5, np.zeros(6, bool), flat=flat)
    block = Block(np.arange(6), Stored(flux, rng.random(flux.shape) < 0.1), encoding)
    for channels in slice(0, 7), slice(4, 20), np.array([0, 3, 5, 14, 16]):
        np.testing.assert_array_equal(block.read(channels), block.read()[:, channels])


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([40, 10**6]), st.booleans())
def test_a_table_is_the_sum_of_its_parts(seed, piece, is_list):
    rng, n, m = RNG(seed), 30, 600
    dense = Table(rng.normal(size=(n, 3)), rng.normal(size=(3, m)))
    local = Table(rng.normal(size=(n, 4)), np.arange(m) // 50 == np.arange(4)[:, None] * 1.0)
    chosen = Table(rng.normal(size=(n, 1)), rng.normal(size=(5, m)), rng.integers(5, size=n))
    whole = Table(rng.normal(size=(n, m)))
    expected = dense.rows @ dense.basis + local.rows @ local.basis + whole.rows
    expected += chosen.rows * chosen.basis[chosen.choice]
    a, b, c, d = rng.permutation(np.array([dense, local, chosen, whole]))
    spectra = np.flatnonzero(rng.random(n) < 0.5) if is_list else slice(4, 21)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimate, "PRODUCT_SIZE", piece)
        measured = a.add_table(b.add_table(c)).add_table(d)(spectra, slice(70, 590))
    np.testing.assert_allclose(measured, expected[spectra, 70:590], atol=1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_file_written_in_many_strips_holds_the_result_and_its_checksums(dtype):
    get_cube_scene().write("plain.fits")
    with fits.open("plain.fits") as hdus:
        for hdu in hdus[1:]:
            hdu.data = hdu.data.astype(dtype)
        hdus.writeto("in.fits")
    result = sa.ZAPSkySubtractor(block_size=15_000).run(sa.read("in.fits"))
    assert len({rows[0].start for rows, _ in result._field.native._plan_tiles(True)}) > 1
    result.clean.write("out.fits")
    with fits.open("out.fits") as hdus:
        assert all(hdu.verify_checksum() == hdu.verify_datasum() == 1 for hdu in hdus)
        clean = result.clean.data.unmasked_data[:].value
        np.testing.assert_allclose(hdus["DATA"].data, clean, atol=1e-3)
        np.testing.assert_allclose(hdus["STAT"].data, result.clean.uncertainty.array, rtol=1e-5)


def test_columns_are_shared_between_threads():
    x = RNG(2).normal(size=(1000, 1201)).astype("f4")
    np.testing.assert_array_equal(
        parallel.map_columns(lambda a: a.max(axis=0), x, 2), x.max(axis=0)
    )
