"""Lazy cubes, on threads and on a cluster that the tests start on this machine."""

import os
from pathlib import Path

import astropy.units as u
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from spectral_cube import DaskSpectralCube, SpectralCube

import skyaffiliate as sa
from skyaffiliate.containers import lazy
from skyaffiliate.containers.cube_arrays import get_values

from ..helpers import compute_rms, get_cube_scene, get_flux, subtract_scene_sky

SCENE = get_cube_scene((20, 22), density=1.0)


def build_lazy_cube(array):
    return DaskSpectralCube(array, SCENE.data.wcs, meta={"BUNIT": "count"})


@pytest.fixture(params=["memory", "temporary file", "none"])
def cache_location(request, monkeypatch):
    if request.param != "memory":
        monkeypatch.setattr(lazy, "MAX_LOADED_SIZE", 0)
    if request.param == "none":
        monkeypatch.setattr(lazy, "MAX_DISK_FRACTION", 0)
    return request.param


@pytest.fixture
def client(request, monkeypatch):
    monkeypatch.setattr(lazy, "MAX_LOADED_SIZE", 0)
    options = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": "900MB",
    }
    with (
        LocalCluster(n_workers=getattr(request, "param", 2), **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("chunks", [(-1, -1, -1), (50, -1, -1), (-1, 7, 9), (333, 5, -1)])
def test_any_chunks_give_the_eager_result_lazily(chunks, cache_location):
    reads = []
    array = da.from_array(SCENE.flux, chunks).map_blocks(
        lambda x: reads.append(x.size) or x, dtype="f4"
    )
    clean = sa.subtract_sky(build_lazy_cube(array))
    assert isinstance(clean, DaskSpectralCube)
    assert (get_values(clean).chunks, clean.unit) == (array.chunks, u.count)
    assert (sum(reads) == SCENE.flux.size) == (cache_location != "none")
    reads.clear()
    assert (
        compute_rms((get_flux(clean) - subtract_scene_sky(SCENE)) / np.sqrt(SCENE.variance)) < 0.01
    )
    assert sum(reads) == SCENE.flux.size


@pytest.mark.usefixtures("cache_location")
def test_cube_from_a_file_with_a_mask_and_an_uncertainty():
    SCENE.write("in.fits")
    cubes = (SpectralCube.read("in.fits", hdu="DATA", use_dask=flag) for flag in (True, False))
    results = [
        sa.ZAPSkySubtractor().run(c.with_mask(c < 1000 * u.count), uncertainty=SCENE.uncertainty)
        for c in cubes
    ]
    np.testing.assert_allclose(get_flux(results[0].clean), get_flux(results[1].clean), atol=0.01)
    np.testing.assert_allclose(
        np.asarray(results[0].uncertainty.array), results[1].uncertainty.array, rtol=1e-4
    )


@pytest.mark.parametrize("client", [1], indirect=True)
def test_cube_larger_than_the_workers_memory(client):
    tile = get_cube_scene(density=1.0).sky[:, :12, :].repeat(20, axis=2).astype(float)
    np.save("tile.npy", tile)

    def rows(path, block_id=None):
        sky = np.load(path)
        return sky + np.random.default_rng(block_id[1]).standard_normal(sky.shape, "f4") * np.sqrt(
            sky + 16
        )

    chunks = ((800,), (12,) * 15, (800,))
    cube = build_lazy_cube(
        da.map_blocks(
            rows,
            str(Path("tile.npy").absolute()),
            chunks=chunks,
            meta=np.empty((0, 0, 0)),
        )
    )
    assert get_values(cube).nbytes > sum(
        worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()
    )
    clean = get_values(sa.subtract_sky(cube))
    sigma = np.sqrt(tile.mean(axis=(1, 2)) + 16)[:, None, None]
    assert float(da.sqrt(da.mean((clean / sigma) ** 2)).compute()) == pytest.approx(1, abs=0.02)


def test_worker_lost_in_mid_run(client):
    directory = Path().absolute()

    def read_or_die(block):
        (directory / f"read-{os.urandom(4).hex()}").touch()
        if len(list(directory.glob("read-*"))) > 5 and not (directory / "died").exists():
            (directory / "died").touch()
            os._exit(1)
        return block

    array = da.from_array(SCENE.flux, (100, -1, -1)).map_blocks(
        read_or_die, meta=np.empty((0, 0, 0), "f4")
    )
    clean = sa.subtract_sky(build_lazy_cube(array))
    assert (directory / "died").exists()
    assert (
        compute_rms(
            (get_values(clean).compute() - subtract_scene_sky(SCENE)) / np.sqrt(SCENE.variance)
        )
        < 0.01
    )
