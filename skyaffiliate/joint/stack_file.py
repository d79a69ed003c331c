"""The FITS file of a stack."""

import io
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from astropy.io import fits

from ..core.units import parse_unit
from ..exceptions import filter_library_warnings
from ..io.checksums import add_checksums, sum_words
from ..io.fitsfile import RECORD
from ..io.headers import Card
from ..io.output_hdus import encode_array
from ..version import __version__
from .grid import StackGrid
from .report import JointReport
from .stack import generate_stack_slabs
from .stack_input import StackInput


def _escape_text(text: str) -> str:
    return ascii(str(text))[1:-1]


def _build_spectral_cards(grid: StackGrid) -> dict[str, Any]:
    first, last = grid.wavelength[[0, -1]]
    span = first * np.log(last / first) if grid.is_logarithmic else last - first
    kind = "AWAV" if grid.medium == "air" else "WAVE"
    return {
        "WCSAXES": 3,
        "CTYPE3": f"{kind}-LOG" if grid.is_logarithmic else kind,
        "CUNIT3": "Angstrom",
        "CRPIX3": 1.0,
        "CRVAL3": first,
        "CDELT3": span / (grid.wavelength.size - 1),
    }


def _build_covariance_cards(inputs: Sequence[StackInput], weights: np.ndarray) -> list[Card]:
    """Return the factors on STAT for large sums, given each exposure's weight."""
    factors = np.array([exposure.correlation_factors for exposure in inputs])
    voxel_variances = weights / factors.prod(axis=1)
    spatial, spectral = voxel_variances @ factors / voxel_variances.sum()
    return [
        ("SKYACOVA", round(float(spatial), 3), "factor on STAT summed over a large aperture"),
        ("SKYACOVW", round(float(spectral), 3), "factor on STAT summed over many channels"),
    ]


def _build_primary_header(grid: StackGrid, report: JointReport, cards: list[Card]) -> fits.Header:
    header, verdict = fits.PrimaryHDU().header, report.verdict
    header["SKYAVER"] = __version__, "version of skyaffiliate"
    header["NCOMBINE"] = int(report.comparison.is_used.sum()), "exposures in the stack"
    header["SKYAVERD"] = str(verdict), "good, check or bad; see HISTORY"
    if np.isfinite(grid.seconds):
        header["EXPTIME"] = grid.seconds, "of the first exposure, to which all are scaled"
    header.extend(cards)
    for line in f"Verdict: {verdict}. {verdict.reason}", *report.stack_notes:
        header["HISTORY"] = _escape_text(line)
    return header


def _build_cube_headers(grid: StackGrid, covariance_cards: list[Card]) -> list[fits.Header]:
    unit, headers = parse_unit(grid.unit), []
    placeholder = np.broadcast_to(np.float32(0), (grid.wavelength.size, *grid.shape))
    for name, unit_text in ("DATA", grid.unit), ("STAT", "" if unit is None else str(unit**2)):
        header = fits.ImageHDU(placeholder, name=name).header
        header.update(grid.wcs.to_header(relax=True))
        header.update(_build_spectral_cards(grid))
        if unit_text:
            header["BUNIT"] = _escape_text(unit_text)
        header.extend(covariance_cards)
        headers.append(header)
    return headers


def _encode_ancillary_hdus(grid: StackGrid, report: JointReport, exposure_map: np.ndarray) -> bytes:
    """Return the extensions EXPMAP, SOURCE_MASK and EXPOSURES."""
    table, header = report.build_table(), grid.wcs.to_header(relax=True)
    for name in table.colnames:
        if table[name].dtype.kind == "U":
            table[name] = [_escape_text(text) for text in table[name]]
    primary, stream = fits.PrimaryHDU(), io.BytesIO()
    with filter_library_warnings():
        table_hdu = fits.table_to_hdu(table)
        table_hdu.name = "EXPOSURES"
        hdus = [
            primary,
            fits.ImageHDU(exposure_map.astype(np.float32), header, "EXPMAP"),
            fits.ImageHDU(report.source_mask.astype(np.uint8), header, "SOURCE_MASK"),
            table_hdu,
        ]
        fits.HDUList(hdus).writeto(stream, checksum=True)
    return stream.getvalue()[len(primary.header.tostring()) :]


def write_stack(
    stream: IO[bytes],
    inputs: Sequence[StackInput],
    grid: StackGrid,
    report: JointReport,
    cards: Sequence[Card] = (),
) -> None:
    """Write the stack of ``inputs``, which are the exposures that ``report`` says are used."""
    comparison = report.comparison
    covariance_cards = _build_covariance_cards(inputs, comparison.weight[comparison.is_used])
    primary = _build_primary_header(grid, report, [*covariance_cards, *cards])
    stream.write(add_checksums(primary, 0).tobytes())
    headers = _build_cube_headers(grid, covariance_cards)
    cube_size = np.float32().nbytes * grid.wavelength.size * grid.shape[0] * grid.shape[1]
    header_offsets, data_offsets = [], []
    for header in headers:
        header_offsets.append(stream.tell())
        data_offsets.append(stream.tell() + add_checksums(header, 0).size)
        stream.seek(data_offsets[-1] + cube_size + -cube_size % RECORD)
    ancillary_offset = stream.tell()

    data_sums, coverage = [0, 0], np.zeros(grid.shape)
    for slab in generate_stack_slabs(inputs, grid):
        coverage += slab.coverage
        for index, values in enumerate((slab.flux, slab.variance)):
            content = encode_array(values)
            data_sums[index] += sum_words(content)
            stream.seek(data_offsets[index])
            data_offsets[index] += stream.write(memoryview(content))
    for header, offset, data_sum in zip(headers, header_offsets, data_sums, strict=True):
        stream.seek(offset)
        stream.write(add_checksums(header, data_sum).tobytes())
    stream.seek(ancillary_offset)
    stream.write(_encode_ancillary_hdus(grid, report, coverage / grid.wavelength.size))
    stream.flush()
