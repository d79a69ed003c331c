"""The HDUs of an output file: copies of the input's, with some arrays replaced."""

import io
from dataclasses import dataclass, replace

import numpy as np
from astropy.io import fits

from ..core.estimate import get_float_type
from ..exceptions import filter_library_warnings
from . import conventions, headers
from .array_locations import ArrayLocation, find_hdu_index
from .file_layout import FileLayout
from .fitsfile import FitsFile

UNCERTAINTY_HDU_NAMES = {"var": "VAR", "std": "ERR", "ivar": "IVAR", "istd": "INVERR"}
SCALING_CARDS = "BSCALE", "BZERO", "BLANK"


@dataclass(eq=False)
class OutputHDU:
    """An HDU of the output.

    Attributes
    ----------
    header : Header
    data : ndarray of uint8 or None
        None if it is rendered later.
    size, offset : int
        Of its data in the file, in bytes.
    data_sum : int
        The sum of the words that have been written.
    """

    header: fits.Header
    data: np.ndarray | None
    size: int
    offset: int = 0
    data_sum: int = 0

    @property
    def has_range_cards(self) -> bool:
        """Whether its header states the range of its values."""
        return any(key in self.header for key in headers.RANGE_CARDS)

    def update_range_cards(self, values: np.ndarray) -> None:
        """Set DATAMIN and DATAMAX to the finite range of ``values``, if the header has them."""
        if self.has_range_cards and (finite := values[np.isfinite(values)]).size:
            for key, value in zip(headers.RANGE_CARDS, (finite.min(), finite.max()), strict=True):
                if key in self.header:
                    self.header[key] = float(value)


@dataclass(frozen=True, eq=False)
class Patch:
    """The ``values`` of a ``layout``, spectral axis last, for the array at ``location``."""

    location: ArrayLocation
    layout: FileLayout
    values: np.ndarray

    def apply_to(self, array: np.ndarray) -> None:
        """Write the values into ``array``. Samples of another slit in the section are skipped."""
        layout = self.layout
        target = array.reshape(self.location.shape, copy=False)[layout.section]
        is_written = ~layout.absent if layout.section and layout.absent is not None else True
        np.copyto(target, np.moveaxis(self.values, -1, layout.axis), where=is_written)


def encode_array(array: np.ndarray) -> np.ndarray:
    """Return the bytes of ``array`` as FITS stores them."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder(">")).ravel().view(np.uint8)


def build_float_hdu(header: fits.Header, template: np.ndarray) -> OutputHDU:
    """Return an image of plain floats with the size and precision of ``template``, without data."""
    header, item_size = header.copy(), get_float_type(template.dtype).itemsize
    if header["BITPIX"] > 0 or (header.get("BSCALE", 1), header.get("BZERO", 0)) != (1, 0):
        for key in SCALING_CARDS:
            header.remove(key, ignore_missing=True, remove_all=True)
    header["BITPIX"] = -8 * item_size
    return OutputHDU(header, None, template.size * item_size)


def build_patched_image(file: FitsFile, index: int, patches: list[Patch]) -> OutputHDU:
    """Return the image in HDU ``index`` with the ``patches``."""
    original = file.get_data(index)
    image = original.astype(get_float_type(original.dtype))
    for patch in patches:
        patch.apply_to(image if patch.location.plane is None else image[patch.location.plane])
    hdu = replace(build_float_hdu(file.headers[index], original), data=encode_array(image))
    hdu.update_range_cards(image)
    return hdu


def build_patched_table(file: FitsFile, index: int, patches: list[Patch]) -> OutputHDU:
    """Return the table in HDU ``index`` with the ``patches``."""
    original = file.get_data(index)
    columns = []
    for column in original.columns:
        array, column_format = np.array(original[column.name]), column.format
        attribute_names = ["unit", "dim", "disp", "null", "bscale", "bzero"]
        if column_patches := [patch for patch in patches if patch.location.column == column.name]:
            stored_kind = original.dtype[column.name].base.kind
            if stored_kind != "f":  # integers, or the text of an ASCII table
                column_format = "D25.17" if stored_kind == "S" else f"{array[0].size}D"
                array = array.astype(float)
            for patch in column_patches:
                patch.apply_to(array)
            attribute_names = ["unit", "dim"]
        attributes = {name: getattr(column, name) for name in attribute_names}
        columns.append(fits.Column(column.name, column_format, array=array, **attributes))
    stream = io.BytesIO()
    with filter_library_warnings():
        table = type(file.tables[index]).from_columns(columns, file.headers[index].copy())
        table.writeto(stream, output_verify="ignore")
        stream.seek(0)
        span = fits.open(stream)[1].fileinfo()
    content = np.frombuffer(stream.getvalue(), np.uint8)
    header = headers.parse_header(content[span["hdrLoc"] : span["datLoc"]].tobytes())
    return OutputHDU(header, content[span["datLoc"] :], span["datSpan"])


def build_uncertainty_hdu(layout: FileLayout, uncertainty: ArrayLocation) -> OutputHDU:
    """Return a new HDU, without data, for an ``uncertainty`` that came from another file."""
    file, data = layout.data.file, layout.data
    name = "_".join([*sorted(data.group), UNCERTAINTY_HDU_NAMES[layout.kind]])
    if find_hdu_index(file, name) is not None:
        name += "_CLEAN"
    shape = file.get_data(data.hdu).shape if data.is_whole else data.shape
    image = fits.ImageHDU(np.broadcast_to(np.float32(0), shape), name=name, ver=data.version)
    class_names = {kind: word for word, kind in conventions.KIND_CARDS["HDUCLAS3"].items()}
    image.header.update(HDUCLAS2="ERROR", HDUCLAS3=class_names[layout.kind])
    return build_float_hdu(image.header, uncertainty.array)
