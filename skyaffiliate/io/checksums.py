"""FITS checksums (standard 4.0, appendix J), of data that is never whole in memory."""

from weakref import WeakKeyDictionary

import numpy as np
from astropy.io import fits

from ..core import parallel
from ..exceptions import MINOR, filter_library_warnings
from .fitsfile import FitsFile
from .headers import get_text

ALL_ONES = 0xFFFFFFFF
CHUNK = 2**24  # bytes
_NOTES_BY_FILE: WeakKeyDictionary[FitsFile, tuple[str, ...]] = WeakKeyDictionary()


def sum_words(data: np.ndarray) -> int:
    """Return the sum of bytes taken as big-endian 32-bit words."""
    aligned_size = data.size // 4 * 4
    last_word = int.from_bytes(data[aligned_size:].tobytes().ljust(4, b"\0"))
    return int(data[:aligned_size].view(">u4").sum(dtype=np.uint64)) + last_word


def _fold_carries(total: int) -> int:
    """Reduce a sum of 32-bit words to their ones'-complement sum."""
    return (total - 1) % ALL_ONES + 1 if total else 0


def _encode_checksum(value: int) -> str:
    """Spell a 32-bit value as the 16 characters of CHECKSUM."""
    columns = []
    for byte in value.to_bytes(4, "big"):
        codes = [48 + byte // 4 + byte % 4, *[48 + byte // 4] * 3]
        for i in (0, 2):
            while not bytes(codes[i : i + 2]).isalnum():
                codes[i], codes[i + 1] = codes[i] + 1, codes[i + 1] - 1
        columns.append(codes)
    encoded = "".join(chr(code) for row in zip(*columns, strict=True) for code in row)
    return encoded[-1] + encoded[:-1]


def add_checksums(header: fits.Header, data_sum: int) -> np.ndarray:
    """Return a header's bytes, with checksums that hold for data of the given sum."""

    def get_header_bytes() -> np.ndarray:
        return np.frombuffer(header.tostring().encode("ascii", "replace"), np.uint8)

    with filter_library_warnings():
        header["CHECKSUM"] = ("0" * 16, "HDU checksum")
        header["DATASUM"] = (str(_fold_carries(data_sum)), "data unit checksum")
        header["CHECKSUM"] = _encode_checksum(
            _fold_carries(sum_words(get_header_bytes()) + data_sum) ^ ALL_ONES
        )
        return get_header_bytes()


def find_failed_checksum(file: FitsFile, index: int, n_threads: int | None = None) -> str:
    """Return ``"data"`` or ``"header"`` if that part of an HDU fails its checksum, else ``""``."""
    (header_bytes, data), header = file.get_stored_bytes(index), file.stored_headers[index]
    data_checksum, total_checksum = get_text(header, "DATASUM"), get_text(header, "CHECKSUM")
    if not (data_checksum.isdecimal() or total_checksum):
        return ""
    chunks = [data[start : start + CHUNK] for start in range(0, data.size, CHUNK)]
    total = sum(parallel.map_in_threads(sum_words, chunks, n_threads))
    if data_checksum.isdecimal() and int(data_checksum) != _fold_carries(total):
        return "data"
    if total_checksum and _fold_carries(total + sum_words(header_bytes)) != ALL_ONES:
        return "header" if data_checksum.isdecimal() or not data.size else "header or data"
    return ""


def check_checksums(file: FitsFile) -> tuple[str, ...]:
    """Return one note if any checksum of ``file`` fails. A file is verified only once."""
    if file not in _NOTES_BY_FILE:
        file.check()
        failures = [
            f"{index} ({part})"
            for index in range(len(file.headers))
            if (part := find_failed_checksum(file, index))
        ]
        note = (
            f"{MINOR}{file.path.name} fails its checksum in HDU {', '.join(failures)}. Usually an "
            "earlier program has edited the file without renewing it."
        )
        _NOTES_BY_FILE[file] = (note,) if failures else ()
    return _NOTES_BY_FILE[file]
