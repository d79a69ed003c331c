"""Opening a FITS file without trusting its headers."""

import io
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Container
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits

from ..exceptions import SkySubtractionError, filter_library_warnings, wrap_errors
from . import headers

RECORD = 2880
MAX_SAMPLE_COUNT = 2**38  # in one array: about 700 MUSE fields
MAX_FIELD_COUNT = 999  # axes or columns, by the FITS standard
MAX_RECORD_COUNT = 10_000  # in one header
MAX_LOADED_SIZE = 2**26  # bytes; a larger file is mapped
TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}  # by BITPIX
_END = re.compile(rb"(?:.{80})*?END {5}", re.S)

PathLike = str | os.PathLike[str]


def _read_content(stream: IO[bytes], max_loaded_size: int) -> np.ndarray:
    is_large = stream.seek(0, os.SEEK_END) > max_loaded_size
    stream.seek(0)
    if not is_large:
        return np.frombuffer(stream.read(), np.uint8)
    # Without a descriptor of its own, any number of files can be mapped at once.
    mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    return np.frombuffer(mapping, np.uint8)


def _get_shape(header: fits.Header, prefix: str = "") -> list[int]:
    return [header[f"{prefix}NAXIS{n}"] for n in range(header[f"{prefix}NAXIS"], 0, -1)]


def _compute_data_size(header: fits.Header, name: str) -> int:
    """Return the bytes of data that follow a header, after checking the cards that give them."""

    def require_integer(key: str, valid: Container[int], default: int | None = None) -> int:
        if type(value := header.get(key, default)) is not int or value not in valid:
            raise SkySubtractionError(f"{name} has an invalid {key}, {value!r}.")
        return value

    for prefix in ("", "Z") if header.get("ZIMAGE") else ("",):
        require_integer(prefix + "BITPIX", TYPES)
        for n in range(require_integer(prefix + "NAXIS", range(MAX_FIELD_COUNT + 1))):
            require_integer(f"{prefix}NAXIS{n + 1}", range(2**63))
        if prod(_get_shape(header, prefix)) > MAX_SAMPLE_COUNT:
            raise SkySubtractionError(
                f"{name} claims more samples than the accepted maximum, {MAX_SAMPLE_COUNT:.3g}."
            )
    require_integer("TFIELDS", range(MAX_FIELD_COUNT + 1), 0)
    samples = prod(_get_shape(header)) * bool(header["NAXIS"]) + require_integer(
        "PCOUNT", range(2**63), 0
    )
    return samples * require_integer("GCOUNT", range(1, 2**63), 1) * abs(header["BITPIX"]) // 8


class FitsFile:
    """A whole, checked FITS file. A compressed one is first unpacked on disk.

    Attributes
    ----------
    path : Path
    tables : dict
        Astropy's HDU of each table that has rows, by its number.
    headers : list of astropy.io.fits.Header
        Made valid; for a tile-compressed image, that of the image.
    stored_headers : list of astropy.io.fits.Header
        The same, but there that of the table which holds the tiles.
    bytes : ndarray of uint8
    """

    def __init__(self, path: PathLike, memmap: bool = False) -> None:
        self._mapped: os.stat_result | None = None
        max_loaded_size = 0 if memmap else MAX_LOADED_SIZE
        with wrap_errors(f"Cannot read {path}"):
            self.path = Path(path).expanduser().absolute()
            with self.path.open("rb") as stream:
                if stream.peek(6).startswith(b"SIMPLE"):
                    status = os.fstat(stream.fileno())
                    self._mapped = status if status.st_size > max_loaded_size else None
                    self._load(_read_content(stream, max_loaded_size))
                    return
        with (
            wrap_errors(f"Cannot read {path}, which is not a whole FITS file"),
            filter_library_warnings(),
            fits.open(self.path) as compressed,
            tempfile.TemporaryFile() as decompressed,
        ):
            source = compressed[0].fileinfo()["file"]
            source.seek(0)
            shutil.copyfileobj(source, decompressed, 2**24)
            self._load(_read_content(decompressed, max_loaded_size))

    @classmethod
    def from_stream(cls, stream: IO[bytes], name: str) -> FitsFile:
        """Return the content of a temporary file, with a path that does not exist."""
        file = cls.__new__(cls)
        file.path, file._mapped = Path(os.devnull) / name, None
        file._load(_read_content(stream, MAX_LOADED_SIZE))
        return file

    def __getstate__(self) -> tuple[Path, bytes]:
        self.check()
        return self.path, self.bytes.tobytes()

    def __setstate__(self, state: tuple[Path, bytes]) -> None:
        self.path, self._mapped = state[0], None
        self._load(np.frombuffer(state[1], np.uint8))

    def _load(self, content: np.ndarray) -> None:
        self.bytes, start = content, 0
        self._spans: list[tuple[int, int, int]] = []
        self.headers: list[fits.Header] = []
        self.stored_headers: list[fits.Header] = []
        self.tables: dict[int, Any] = {}
        self._arrays: list[Any] = []
        while not start or content[start : start + 8].tobytes() == b"XTENSION":
            start = self._read_hdu(start)
        # Whatever else follows the last HDU is padding, unless it has the start of another.
        trailing_records = (
            content[offset : offset + RECORD].tobytes()
            for offset in range(start, content.size, RECORD)
        )
        if any(record.startswith(b"XTENSION") or _END.match(record) for record in trailing_records):
            raise SkySubtractionError(
                f"{self.path.name} is damaged after HDU {len(self.headers) - 1}."
            )

    def _read_hdu(self, start: int) -> int:
        """Read the HDU at ``start`` once its claims are checked, and return where it ends."""
        i, content = len(self.headers), self.bytes
        name, ends = f"HDU {i} of {self.path.name}", range(start + RECORD, content.size + 1, RECORD)
        data_start = next(
            (
                offset
                for offset in ends[:MAX_RECORD_COUNT]
                if _END.match(content[offset - RECORD : offset].tobytes())
            ),
            0,
        )
        if not data_start:
            raise SkySubtractionError(
                f"The header of {name} has no end: the file is truncated or damaged."
            )
        header = headers.parse_header(content[start:data_start].tobytes())
        if (size := _compute_data_size(header, name)) > content.size - data_start:
            raise SkySubtractionError(
                f"{self.path.name} is truncated: HDU {i} claims {size} bytes, but only "
                f"{content.size - data_start} follow its header."
            )
        self.stored_headers.append(header)
        self._spans.append((start, data_start, data_start + size + -size % RECORD))
        data, kind = (
            content[data_start : data_start + size],
            header.get("XTENSION", "IMAGE") if i else "IMAGE",
        )
        is_plain = (header.get("BSCALE", 1), header.get("BZERO", 0), header.get("BLANK")) == (
            1,
            0,
            None,
        )
        array: Any = None
        if size and kind == "IMAGE" and is_plain:
            array = np.ndarray(_get_shape(header), TYPES[header["BITPIX"]], data)
        elif size and kind in ("IMAGE", "BINTABLE", "TABLE"):
            with wrap_errors(f"Cannot read {name}"), filter_library_warnings():
                text = (fits.PrimaryHDU().header.tostring() * bool(i) + header.tostring()).encode()
                hdu = fits.open(io.BytesIO(text + data.tobytes() + bytes(-size % RECORD)))[bool(i)]
                array = hdu.data
                if not hdu.is_image:
                    self.tables[i] = hdu
                elif kind != "IMAGE":
                    header = headers.convert_to_extension(hdu.header)
        self.headers.append(header)
        self._arrays.append(array)
        return self._spans[-1][2]

    def check(self) -> None:
        """Raise an error if the mapped file has been written to. Replacing it is harmless."""
        read_status = self._mapped
        if (
            read_status is None
            or not self.path.exists()
            or not os.path.samestat(read_status, current_status := self.path.stat())
        ):
            return
        if (current_status.st_size, current_status.st_mtime_ns) != (
            read_status.st_size,
            read_status.st_mtime_ns,
        ):
            raise SkySubtractionError(f"{self.path} has changed since it was read. Read it again.")

    def get_data(self, index: int) -> Any:
        """Return the data of an HDU, or None."""
        return self._arrays[index]

    def list_images(self) -> list[int]:
        """Return the numbers of the HDUs that hold an image."""
        return [
            i
            for i, array in enumerate(self._arrays)
            if np.size(array) and array is not None and i not in self.tables
        ]

    def get_stored_bytes(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of an HDU's header and of its data, with their padding."""
        start, data_start, stop = self._spans[index]
        return self.bytes[start:data_start], self.bytes[data_start:stop]

    def get_name(self, index: int) -> str:
        """Return an HDU's name in capitals, or an empty text."""
        return headers.get_text(self.headers[index], "EXTNAME").upper() or (
            "" if index else "PRIMARY"
        )

    def format_hdu_list(self) -> str:
        """Return the index and name of each HDU, for a message."""
        return ", ".join(f"{i} ({self.get_name(i) or 'unnamed'})" for i in range(len(self.headers)))
