"""The airglow catalogue against known lines and its generator."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from skyaffiliate.numerics.grids import convert_vacuum_to_air
from skyaffiliate.sky.catalogue import build_line_groups, load_catalogue

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("band", "air"),
    [
        ("OI_5577", 5577.34),
        ("Na_D", 5889.95),
        ("Na_D", 5895.92),
        ("OI_6300", 6300.30),
        ("OI_6300", 6363.78),
        # The Q1(1) line of each band.
        ("OH_7-2", 6863.96),
        ("OH_8-3", 7276.41),
        ("OH_5-1", 7913.71),
        ("OH_6-2", 8344.60),
        ("OH_7-3", 8827.10),
    ],
)
def test_known_lines_are_strong_at_their_wavelengths(band, air):
    lines = load_catalogue()[load_catalogue()["band"] == band]
    near = np.abs(convert_vacuum_to_air(lines["wavelength"]) - air) < 0.15
    assert lines["strength"][near].sum() > 0.3 * lines["strength"].max()


def test_catalogue_is_sorted_and_covers_blue_to_k_band():
    lines = load_catalogue()
    assert np.all(np.diff(lines["wavelength"]) >= 0)
    assert 3500 <= lines["wavelength"][0] < 4000
    assert 22000 < lines["wavelength"][-1] <= 25000
    assert np.all(lines["strength"] > 0)
    assert np.all((lines["hot"] >= 0) & (lines["hot"] <= 1))
    assert np.array_equal(lines["level"] > 0, np.char.startswith(lines["band"], "OH"))


def test_catalogue_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        load_catalogue()["strength"][0] = 0


def test_catalogue_matches_its_generator():
    script = ROOT / "tools/make_airglow.py"
    if not script.exists():
        pytest.skip("tools/ is not part of this distribution")
    stored = (ROOT / "skyaffiliate/sky/data/airglow.txt").read_text("ascii")
    assert runpy.run_path(str(script))["format_catalogue"]().splitlines() == stored.splitlines()


def test_each_line_is_in_one_band_or_species():
    groups = build_line_groups(load_catalogue())
    assert np.all(groups["band"].sum(axis=0) + groups["species"].sum(axis=0) == 1)
    assert np.array_equal(groups["level"].sum(axis=0), groups["OH"][0])


def test_nitrogen_doublet_is_stronger_in_its_blue_line():
    blue, red = load_catalogue()[load_catalogue()["band"] == "NI"]["strength"]
    assert blue / red == pytest.approx(1.8, rel=0.1)


def test_auroral_bands_have_their_heads_at_the_known_wavelengths():
    air = convert_vacuum_to_air(load_catalogue()[load_catalogue()["band"] == "N2+"]["wavelength"])
    for head in 3914.4, 4278.1, 4709.2:
        assert air[air < head + 50].max() == pytest.approx(head, abs=0.5)
