"""The FITS format of saved models.

The primary header has the format's name and version. The extension FACTS holds UTF-8 JSON:
the plain values, and the name, shape and type of each array. The arrays follow as images.
"""

import json
from typing import Any

import numpy as np
from astropy.io import fits

from ..exceptions import SkySubtractionError
from ..version import __version__
from .checksums import find_failed_checksum
from .fitsfile import FitsFile, PathLike
from .output import write_atomically

FORMAT, VERSION = "skyaffiliate model", 4
Groups = dict[str, dict[str, np.ndarray]]


def write_archive(
    path: PathLike, metadata: dict[str, Any], groups: Groups, overwrite: bool, *inputs: PathLike
) -> None:
    """Save plain values and named groups of arrays."""
    array_index = {
        group: {name: [array.shape, array.dtype.name] for name, array in arrays.items()}
        for group, arrays in groups.items()
    }
    text = json.dumps({"facts": metadata, "arrays": array_index}).encode()
    header = fits.Header(
        {"FORMAT": FORMAT, "FORMATV": VERSION, "CREATOR": f"skyaffiliate {__version__}"}
    )
    hdus = fits.HDUList(
        [fits.PrimaryHDU(header=header), fits.ImageHDU(np.frombuffer(text, "u1"), name="FACTS")]
    )
    for group, arrays in groups.items():
        for name, array in arrays.items():
            data = np.atleast_1d(array.astype("u1" if array.dtype == bool else array.dtype))
            hdus.append(fits.ImageHDU(data if data.size else None, name=f"{group}.{name}"))
    with write_atomically(path, overwrite, *inputs) as temporary_path:
        hdus.writeto(temporary_path, checksum=True)


def read_archive(path: PathLike) -> tuple[dict[str, Any], Groups]:
    """Load what `write_archive` saved."""
    file = FitsFile(path)
    header = file.headers[0]
    if header.get("FORMAT") != FORMAT:
        raise SkySubtractionError(f"{path} is not a saved sky model.")
    if header.get("FORMATV") not in range(1, VERSION + 1):
        raise SkySubtractionError(
            f"{path} has format version {header.get('FORMATV')}, and this release reads up to "
            f"{VERSION}. Upgrade skyaffiliate."
        )
    damaged = SkySubtractionError(
        f"{path} is damaged: it is incomplete, or its checksums do not match."
    )
    indices = range(len(file.headers))
    if len(indices) < 2 or any(
        "CHECKSUM" not in file.headers[i] or find_failed_checksum(file, i) for i in indices
    ):
        raise damaged
    content = json.loads(file.get_data(1).tobytes())
    if len(file.headers) != 2 + sum(map(len, content["arrays"].values())):
        raise damaged
    groups: Groups = {}
    stored = (file.get_data(i) for i in range(2, len(file.headers)))
    for group, arrays in content["arrays"].items():
        groups[group] = {}
        for name, (shape, dtype) in arrays.items():
            data = next(stored)
            groups[group][name] = np.array([] if data is None else data, dtype).reshape(shape)
    return content["facts"], groups
