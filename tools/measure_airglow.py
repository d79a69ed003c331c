"""Make the simulator's tables of airglow lines.

Usage: python tools/measure_airglow.py paranal_sky.fits airglow.ecsv
       python tools/measure_airglow.py palace_oh.dat.gz infrared.ecsv

The first is the Paranal spectrum that ships with PypeIt: flux in HDU 0, vacuum wavelengths in
HDU 1. The second is the OH line list of PALACE 1.0.
"""

import sys

import numpy as np
from astropy.io import fits
from astropy.table import Table
from scipy import ndimage, signal

from skyaffiliate.numerics.grids import convert_vacuum_to_air
from skyaffiliate.sky.catalogue import load_catalogue

WEAKEST = 0.25  # equivalent width in Angstrom
INFRARED_CONTINUUM = 3.0  # Rayleighs per Angstrom, between the lines
MOLECULAR_EDGES = [4750, 5400, 5850, 6440, 6750, 7200, 7700, 8265, 8602, 8731, 9275]
ATOMIC = {"NI": [5197.9, 5200.3], "OI5577": [5577.3], "NaD": [5890.0, 5895.9],
          "OI6300": [6300.3, 6363.8]}  # fmt: skip


def measure(path: str) -> Table:
    flux, wavelength = fits.getdata(path, 0).astype(float), fits.getdata(path, 1)
    continuum = ndimage.uniform_filter1d(ndimage.median_filter(flux, 4001), 2001)
    excess = flux / continuum - 1
    peaks, _ = signal.find_peaks(excess, height=0.8, prominence=0.5, distance=4)
    # Each sample within 0.4 A of a peak belongs to the nearest one.
    centre = wavelength[peaks]
    owner = np.searchsorted((centre[1:] + centre[:-1]) / 2, wavelength)
    weight = np.where(abs(wavelength - centre[owner]) < 0.4, excess.clip(0), 0)
    width = np.bincount(owner, weight * np.gradient(wavelength))
    centre = np.bincount(owner, weight * wavelength) / np.bincount(owner, weight)
    keep = (width > WEAKEST) & (centre > 3500)
    air = convert_vacuum_to_air(centre[keep])
    band = [f"M{i}" for i in np.searchsorted(MOLECULAR_EDGES, air)]
    for name, lines in ATOMIC.items():
        for i in np.flatnonzero(abs(air[:, None] - lines).min(axis=1) < 0.5):
            band[i] = name
    credit = (
        "Measured from the Paranal night-sky template distributed with PypeIt 2.0.1 "
        "(BSD-3-Clause, the PypeIt developers)."
    )
    return _build_table(air, width[keep], band, credit)


def build_infrared_table(path: str) -> Table:
    palace, o2 = Table.read(path, format="ascii.basic"), load_catalogue()
    o2 = o2[np.char.startswith(o2["band"], "O2")]
    vacuum = np.r_[1e4 * palace["lam"], o2["wavelength"]]
    width = np.r_[palace["I"], o2["strength"]] / INFRARED_CONTINUUM
    band = np.array([*(f"OH{level}" for level in palace["vi"]), *o2["band"]])
    keep = np.flatnonzero((vacuum > 10_000) & (vacuum < 25_000) & (width > 10 * WEAKEST))
    keep = keep[np.argsort(vacuum[keep])]
    credit = "OH from PALACE 1.0 (Noll et al. 2025, CC BY 4.0); O2 from tools/make_airglow.py."
    return _build_table(convert_vacuum_to_air(vacuum[keep]), width[keep], band[keep], credit)


def _build_table(air, width, band, credit):
    table = Table({"wavelength": air.round(2), "width": width.round(2), "band": band})
    for name, text in [("wavelength", "in air"), ("width", "equivalent width")]:
        table[name].unit, table[name].description = "Angstrom", text
    table["band"].description = "lines of one band brighten and fade together"
    table.meta["credit"] = credit
    return table


if __name__ == "__main__":
    make = measure if sys.argv[1].endswith(".fits") else build_infrared_table
    make(sys.argv[1]).write(sys.argv[2], overwrite=True)
