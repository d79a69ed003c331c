"""What the sky lines of an exposure tell its user."""

from typing import Any

import astropy.units as u
import numpy as np
lazy from astropy.table import QTable

from ..fitting import Field
from ..sky.line_calibration import LineCalibration, measure_line_calibration

CALIBRATION_COLUMNS = "wavelength", "offset", "offset_error", "fwhm", "fwhm_error"


def flag_sky_lines(field: Field) -> np.ndarray:
    """Return the stored channels in which a sky line is higher than the noise."""
    overview, native = field.overview, field.native
    is_on_line = overview.on_line & (overview.lines > overview.noise)
    mask = np.interp(native.wavelength, field.spectra.wavelength, is_on_line) >= 0.5
    if native.stated is not None:  # the lines are curved, but the user's rows share one grid
        mask = mask.any(axis=0)
    return mask[..., ::-1] if native.encoding.descending else mask


def calibrate_lines(field: Field) -> LineCalibration:
    """Return the offset and the width of the lines in the median spectrum, if it holds its sky."""
    overview = field.overview
    return measure_line_calibration(
        np.where(overview.valid_channels, overview.median_spectrum, np.nan),
        overview.noise / np.sqrt(field.sample.index.size),
        wavelength=field.spectra.wavelength,
        registration=overview.registration if overview.has_sky_lines else None,
        medium=field.native.medium,
    )


def build_calibration_table(calibration: LineCalibration) -> Any:
    """Return the table `~skyaffiliate.SkyResult.line_calibration`."""
    columns = {name: getattr(calibration, name) * u.AA for name in CALIBRATION_COLUMNS}
    table = QTable(columns, meta={"medium": calibration.medium})
    for name in CALIBRATION_COLUMNS:
        table[name].info.format = ".1f" if name == "wavelength" else ".3f"
    return table
