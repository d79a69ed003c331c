"""A large Dask cube: how often it is read, and what a second worker gains."""

import time
import uuid

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from spectral_cube import DaskSpectralCube

import skyaffiliate as sa
from skyaffiliate.containers.cube_arrays import get_values

from .common import WORK, check_target, exit_with_status, print_scores

SHAPE, SEED, ROWS_PER_CHUNK = (240, 240), 206, 8
FLUX_PATH, LOG_PATH = WORK / "lazy_flux.npy", WORK / "lazy_reads.txt"


def read_rows(block_info=None):
    """Return one chunk of the cube, and log its size."""
    rows = slice(*block_info[None]["array-location"][1])
    chunk = np.array(np.load(FLUX_PATH, mmap_mode="r")[:, rows])
    with LOG_PATH.open("a") as log:
        print(chunk.size, file=log)
    return chunk


def measure_run(shape, wcs):
    """Return the seconds to fit the cube and to compute its output, and the number of reads."""
    LOG_PATH.write_text("")
    chunks = da.core.normalize_chunks((-1, ROWS_PER_CHUNK, -1), shape)
    name = f"flux-{uuid.uuid4().hex}"  # so that no worker still holds chunks of an earlier run
    flux = da.map_blocks(read_rows, chunks=chunks, meta=np.empty((0, 0, 0), np.float32), name=name)
    start = time.perf_counter()
    clean = sa.subtract_sky(DaskSpectralCube(flux, wcs))
    get_values(clean).sum().compute()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "reads": np.loadtxt(LOG_PATH).sum() / flux.size}


if __name__ == "__main__":
    scene = sa.simulate.muse_like(SHAPE, seed=SEED)
    np.save(FLUX_PATH, scene.flux)
    cube = scene.flux.shape, scene.data.wcs
    del scene
    runs = {"threads": measure_run(*cube)}
    for worker_count in 1, 2:
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster):
            measure_run(*cube)  # in which the workers import the package
            runs[f"{worker_count} workers"] = measure_run(*cube)
    for name, run in runs.items():
        print_scores(name, run)
        check_target(f"{name}: reads", run["reads"], max_value=3)
    ratio = runs["2 workers"]["seconds"] / runs["1 workers"]["seconds"]
    check_target("time of two workers over one's", ratio, max_value=0.65)
    FLUX_PATH.unlink()
    exit_with_status()
