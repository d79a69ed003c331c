"""The time of an exposure, from the cards that instruments write."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

from skyaffiliate.io.timing import parse_timing

START_MJD = 58_849.125  # 2020-01-01T03:00:00


@pytest.mark.parametrize(
    "cards",
    [
        {"DATE-OBS": "2020-01-01T03:00:00", "EXPTIME": 600},
        {"DATE-OBS": "2020-01-01", "DATE-BEG": "2020-01-01T03:00:00.0", "XPOSURE": 600},
        {"DATE-OBS": "2020-01-01", "TIME-OBS": "03:00:00", "EXPTIME": "600"},
        {"DATE-OBS": "2020-01-01", "MJD-OBS": 58_849.0, "UT": "03:00:00", "EXPTIME": 600},
        {"UTMJD": START_MJD, "EXPOSED": 600},
        {"OBSTIME": "2020-01-01T03:00:00", "EXPTIME": 600},
    ],
)
def test_middle_of_the_exposure(cards):
    timing = parse_timing(fits.Header(cards))
    assert timing.seconds == 600
    assert timing.middle == pytest.approx(START_MJD + 300 / 86_400, abs=1e-6)


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
def test_date_without_a_time_is_unknown():
    header = fits.Header({"DATE-OBS": "2020-01-01", "EXPTIME": 600, "CTYPE1": "WAVE"})
    assert np.isnan(parse_timing(header).middle)
    assert parse_timing(WCS(header).to_header()).may_be_date
