"""Output files that appear whole or not at all."""

import bz2
import glob
import gzip
import lzma
import os
import secrets
import shutil
import threading
import zipfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..exceptions import SkySubtractionError
lazy from .fitsfile import PathLike

CHUNK_SIZE = 2**22  # bytes
STREAMS: dict[str, Any] = {
    ".gz": partial(gzip.open, compresslevel=1),
    ".bz2": bz2.open,
    ".xz": partial(lzma.open, preset=1),
}


def check_output(path: PathLike, overwrite: bool, *inputs: PathLike) -> Path:
    """Return the path if writing there is possible and would destroy nothing unasked."""
    target = Path(path).expanduser().resolve()
    if target.suffix == ".Z":
        raise SkySubtractionError(f"Cannot compress {path} as .Z; end its name in .gz instead.")
    if os.path.exists(target):
        if any(Path(source).exists() and target.samefile(source) for source in inputs):
            raise SkySubtractionError(f"{path} is an input; write the output under another name.")
        if not target.is_file():
            raise SkySubtractionError(f"{path} is not a regular file; give the name of one.")
        if not overwrite:
            raise SkySubtractionError(
                f"{path} exists; replace it with overwrite=True (--overwrite)."
            )
    try:
        (probe_path := _build_temporary_path(target)).touch()
        probe_path.unlink()
    except OSError as error:
        raise SkySubtractionError(f"Cannot write {path}: {error.strerror}.") from None
    return target


def _build_temporary_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")


def _compress_file(plain_path: Path, compressed_path: Path, target: Path) -> None:
    """Compress ``plain_path`` as the name of ``target`` asks."""
    if (suffix := target.suffix.lower()) in STREAMS:
        with plain_path.open("rb") as source, STREAMS[suffix](compressed_path, "wb") as sink:
            shutil.copyfileobj(source, sink, 2**24)
    elif suffix == ".zip":
        with zipfile.ZipFile(
            compressed_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive:
            archive.write(plain_path, target.stem)
    else:
        return
    compressed_path.replace(plain_path)


@contextmanager
def write_atomically(path: PathLike, overwrite: bool, *inputs: PathLike) -> Generator[Path]:
    """Yield a hidden file to fill, and then give it its name, compressed if that asks for it."""
    target = check_output(path, overwrite, *inputs)
    for stale_path in target.parent.glob(f".{glob.escape(target.name)}.????????.part"):
        stale_path.unlink(missing_ok=True)  # left by a run that was killed outright
    plain_path, compressed_path = _build_temporary_path(target), _build_temporary_path(target)
    try:
        yield plain_path
        _compress_file(plain_path, compressed_path, target)
        check_output(path, overwrite, *inputs)
        os.replace(plain_path, target)
    except OSError as error:
        raise SkySubtractionError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        plain_path.unlink(missing_ok=True)
        compressed_path.unlink(missing_ok=True)


@contextmanager
def preallocate_file(path: Path, size: int) -> Generator[None]:
    """Have the system find memory for a new file, on a spare core, until the block ends.

    That takes as long as a copy. Reading a file of holes does it without any work for the disk.
    Nothing depends on it, so a system that refuses is no error.
    """
    is_done = threading.Event()

    def read_holes() -> None:
        with Path(os.devnull).open("wb") as sink:
            for offset in range(0, size, CHUNK_SIZE):
                if not is_done.is_set():
                    os.sendfile(sink.fileno(), stream.fileno(), offset, CHUNK_SIZE)

    with path.open("w+b", buffering=0) as stream, ThreadPoolExecutor(1) as pool:
        stream.truncate(size)
        pool.submit(read_holes)
        try:
            yield
        finally:
            is_done.set()
