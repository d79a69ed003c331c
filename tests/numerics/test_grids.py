"""Wavelength conversions against tabulated values."""

import numpy as np
import pytest

from skyaffiliate.numerics import grids


def test_air_vacuum_conversion_matches_h_alpha():
    assert grids.convert_vacuum_to_air(np.array(6564.614)) == pytest.approx(6562.801, abs=0.002)
    assert grids.convert_air_to_vacuum(np.array(6562.801)) == pytest.approx(6564.614, abs=0.002)
