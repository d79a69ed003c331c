"""Feeds damaged input to one reader: ``python -m tests.fuzz READER SEED COUNT``.

It prints each outcome. Anything but a result or a one-line SkySubtractionError is a traceback.
"""

import argparse
import json
import re
import signal
import sys
import warnings
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.table import Table

import skyaffiliate as sa
from skyaffiliate.cli import parser
from skyaffiliate.core.units import choose_wavelength_unit
from skyaffiliate.io import archive

STRUCTURE = rb"SIMPLE|XTENSION|Z?(BITPIX|NAXIS)|[PG]COUNT|TFIELDS"
MEMORY, SECONDS = 2 * 10**9, 30  # for the process, and for one case
VALUES = [
    "", "0", "-1", "1", "2", "7", "999999999", "-99999999999999999999", "1E400", "1.5", "1E-300",
    "NAN", "T", "(1,2)", "'", "''", "'1'", "'WAVE-TAB'", "'AWAV-GRA'", "'WAVE-LOG'", "'MULTISPE'",
    "'FREQ'", "'Hz'", "'deg'", "'STAT'", "'DATA'", "'99J'", "'(9,9)'", "a b", "'\xfc\t'",
]  # fmt: skip
KEYS = [
    "BSCALE", "BZERO", "BLANK", "DISPAXIS", "DC-FLAG", "COEFF0", "COEFF1", "EXTVER", "ERRDATA",
    "QUALMASK", "HDUCLAS2", "HDUCLAS3", "BANDID1", "PC3_3", "PV3_1", "LTV1", "LTM1_1", "FIBERTYP",
    "FIB001_B", "CHECKSUM", "DATASUM", "CONTINUE", "HIERARCH", "END", "TSCAL2", "TDIM2", "ZIMAGE",
]  # fmt: skip
WORDS = [
    "",
    "-",
    ",",
    ":",
    ";",
    "(",
    ")",
    '"',
    "#",
    "\n",
    " ",
    "0",
    "1e999",
    "nan",
    "9" * 30,
    "nm",
    "é",
    "\0",
]
SCENE = sa.simulate.muse_like((8, 9), wavelength=7700 + 1.25 * np.arange(60), density=0)
METHOD = sa.MedianSkySubtractor(auto_mask=False, n_threads=1)


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def serialize_hdus(*hdus):
    fits.HDUList(list(hdus)).writeto("seed.fits", overwrite=True)
    return Path("seed.fits").read_bytes()


def damage_bytes(rng, content):
    """Write ``content`` with some cards changed, some bytes changed, or its end cut off."""
    content = bytearray(content)
    cards = [at for at in range(0, len(content), 80) if content[at + 8 : at + 10] == b"= "]
    # Damage to the cards of the structure is found at once, so most goes to the others.
    described = [at for at in cards if not re.match(STRUCTURE, content[at : at + 8])] or cards
    for _ in range(rng.integers(1, 4)):
        at, how = choose_item(rng, cards if rng.random() < 0.25 else described), rng.random()
        if how < 0.8:
            key = choose_item(rng, KEYS).ljust(8).encode() if how < 0.25 else content[at : at + 8]
            content[at : at + 80] = (
                key + b"= " + choose_item(rng, VALUES).encode("latin-1")
            ).ljust(80)
        elif how < 0.95:
            content[at + rng.integers(80)] = rng.integers(256)
        else:
            content[at : at + 512] = bytes(512)
    Path("case.fits").write_bytes(
        content[: rng.integers(len(content)) if rng.random() < 0.05 else None]
    )
    return "case.fits"


def mistype_text(rng, text):
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(text) + 1)
        text = text[:at] + choose_item(rng, WORDS) + text[at + rng.integers(4) :]
    return text


def header(rng):
    flux, grid, rows = SCENE.flux, SCENE.wavelength, SCENE.flux[:, 0].T
    cards = SCENE._build_header()
    tabulated = cards.copy()
    tabulated.update(CTYPE3="WAVE-TAB", PS3_0="T", PS3_1="W", CRVAL3=1.0, CD3_3=1.0)
    lookup = fits.Column("W", "60D", "Angstrom", dim="(1,60)", array=grid.reshape(1, -1, 1))
    solution = 'wtype=multispec spec1 = "1 1 2 1. 1. 60 0. 1. 5. 1. 0. 1 2 1. 60. 7737. 37."'
    iraf = fits.Header({"CTYPE1": "MULTISPE", "WAT2_001": solution[:68], "WAT2_002": solution[68:]})
    hdus = choose_item(
        rng,
        [
            lambda: [
                fits.PrimaryHDU(flux, cards),
                fits.ImageHDU(SCENE.variance, name="STAT"),
                fits.ImageHDU(0 * flux.astype("i2"), name="DQ"),
            ],
            lambda: [fits.PrimaryHDU(), fits.CompImageHDU(flux, cards, "DATA")],
            lambda: [
                fits.PrimaryHDU(flux, tabulated),
                fits.BinTableHDU.from_columns([lookup], name="T"),
            ],
            lambda: [
                fits.PrimaryHDU(rows),
                fits.ImageHDU(grid, name="WAVELENGTH"),
                fits.BinTableHDU(
                    Table({"OBJTYPE": ["SKY"] * 9, "FIBERSTATUS": [0] * 9}), name="FIBERMAP"
                ),
            ],
            lambda: [
                fits.PrimaryHDU(),
                fits.BinTableHDU(Table({"wave": grid * u.AA, "flux": rows[0], "ivar": rows[1]})),
            ],
            lambda: [fits.PrimaryHDU(rows[:1], iraf)],
        ],
    )()
    exposure = sa.read(damage_bytes(rng, serialize_hdus(*hdus)))
    _ = exposure.data, exposure.uncertainty, repr(exposure)
    exposure.write("out.fits", overwrite=True)
    METHOD(sa.read("case.fits"), offset_sky=SCENE.data).write("out.fits", overwrite=True)


def mask(rng):
    if rng.random() < 0.5:
        source = damage_bytes(
            rng, serialize_hdus(fits.PrimaryHDU(np.eye(8, 9), SCENE.data.wcs.celestial.to_header()))
        )
    else:
        text = 'image\ncircle(3,3,2)\n-box(3,3,1,1,0)\nfk5; ellipse(53.16,-27.78,0.3",0.2",9)\n'
        Path(source := "case.reg").write_text(mistype_text(rng, text))
    METHOD(SCENE.data, source_mask=source)


def ranges(rng):
    try:
        limits = (
            parser.parse_wavelength_ranges(mistype_text(rng, "7710:7720, 773.5-774nm"))
            if rng.random() < 0.5
            else []
        )
        fibres = [0, 1, 2] if limits else parser.parse_index_ranges(mistype_text(rng, "0,2-5,7"))
    except argparse.ArgumentTypeError as error:
        raise sa.SkySubtractionError(str(error)) from None
    protect = [[low, high] * choose_wavelength_unit(unit) for low, high, unit in limits]
    METHOD(
        sa.simulate.lamost_like(9, 9, wavelength=SCENE.wavelength).data,
        is_sky=fibres,
        protect=protect,
    )


def model(rng):
    path = choose_item(rng, sorted(Path(__file__).with_name("data").glob("model-*")))
    facts, groups = archive.read_archive(path)
    if rng.random() < 0.5:  # with valid checksums
        owner = choose_item(
            rng, [facts, facts["origin"], facts["settings"], groups, *filter(None, groups.values())]
        )
        key = choose_item(rng, sorted(owner))
        if isinstance(owner[key], np.ndarray):
            owner[key] = choose_item(
                rng, [owner[key].ravel()[:1], owner[key][None], 0 * owner[key]]
            )
        else:
            owner[key] = (
                {}
                if owner is groups
                else json.loads(choose_item(rng, ["null", "-1", '"x"', "[]", "{}", "[[1]]"]))
            )
        archive.write_archive("case.fits", facts, groups, True)
    else:
        archive.write_archive("seed.fits", facts, groups, True)
        damage_bytes(rng, Path("seed.fits").read_bytes())
    measured = sa.SkyModel.read("case.fits")
    _ = repr(measured), measured.level, measured.components


def main(reader, seed, count):
    import resource  # which Windows lacks

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    warnings.simplefilter("ignore")
    for case in range(int(seed), int(seed) + int(count)):
        signal.alarm(SECONDS)
        print(case, end=" ", flush=True)
        try:
            globals()[reader](np.random.default_rng(case))
            print("result")
        except sa.SkySubtractionError as error:
            if "\n" in str(error):
                raise
            print("refused:", error)


if __name__ == "__main__":
    main(*sys.argv[1:])
