"""The least work that a subtraction from file to file could do in NumPy, on two threads.

It loads the same libraries, projects each spectrum on some vectors, and writes the flux less
that projection, with a scaled variance. Usage: ``python -m benchmarks.floor IN.fits OUT``.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
from astropy.io import fits
from threadpoolctl import threadpool_limits

LIBRARIES = "scipy.fft", "scipy.linalg", "scipy.ndimage", "scipy.sparse", "photutils.segmentation"
VECTOR_COUNT, THREAD_COUNT = 128, 2
SPECTRA_PER_BLOCK, CHANNELS_PER_STRIP = 1280, 64


def main(input_path, output_path):
    for name in LIBRARIES:
        import_module(name)
    flux, variance = (fits.getdata(input_path, name) for name in ("DATA", "STAT"))
    flux, variance = flux.reshape(len(flux), -1), variance.reshape(len(flux), -1)
    vectors = np.random.default_rng(0).standard_normal((len(flux), VECTOR_COUNT), np.float32)
    descriptor = os.open(output_path, os.O_WRONLY | os.O_CREAT)

    def project_block(start):
        return vectors.T @ flux[:, start : start + SPECTRA_PER_BLOCK].astype(np.float32)

    def write_strip(start):
        channels = slice(start, start + CHANNELS_PER_STRIP)
        clean = flux[channels] - vectors[channels] @ coefficients
        offset = start * flux[0].nbytes
        os.pwrite(descriptor, clean.astype(">f4"), offset)
        os.pwrite(descriptor, (1.01 * variance[channels]).astype(">f4"), flux.nbytes + offset)

    with threadpool_limits(1), ThreadPoolExecutor(THREAD_COUNT) as pool:
        blocks = pool.map(project_block, range(0, flux.shape[1], SPECTRA_PER_BLOCK))
        coefficients = np.hstack(list(blocks))
        list(pool.map(write_strip, range(0, len(flux), CHANNELS_PER_STRIP)))
    os.close(descriptor)


if __name__ == "__main__":
    main(*sys.argv[1:])
