"""The arrays of a file, and what their names say of them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from astropy.io import fits

from ..exceptions import SkySubtractionError
from . import conventions
from .axes import find_declared_axis
from .conventions import Convention
from .fitsfile import FitsFile
from .headers import get_text

Key = int | str | tuple[str, int] | None
_ARM = re.compile(r"[A-Z]|\d+|BLUE|RED")
ROLES = {
    **dict.fromkeys(conventions.DATA_NAMES, "flux"),
    **dict.fromkeys(conventions.UNCERTAINTY_NAMES, "uncertainty"),
    **dict.fromkeys(conventions.QUALITY_NAMES, "quality"),
    **dict.fromkeys(conventions.WAVELENGTH_NAMES, "wavelength"),
}


@dataclass(frozen=True, eq=False)
class ArrayLocation:
    """Where an array is: an image, one plane of it, or a column of a table.

    Attributes
    ----------
    name : str
        The name by which it is understood, in capitals.
    version : int
        EXTVER, or else the count of the arrays of this name.
    shape : tuple of int
        The shape in which it is handed out. It differs from the stored one in axes of length 1.
    base_column : str
        A column with one row of values that is added to every row of ``column``.
    """

    file: FitsFile
    hdu: int
    name: str
    shape: tuple[int, ...]
    column: str = ""
    plane: int | None = None
    version: int = 1
    base_column: str = ""

    def __str__(self) -> str:
        suffix = f", {self.column or self.name}" if self.column or self.plane is not None else ""
        return f"{self.hdu} ({self.file.get_name(self.hdu) or 'unnamed'}{suffix})"

    @property
    def address(self) -> tuple[int, int, str, int | None]:
        """What tells this array from all others."""
        return id(self.file), self.hdu, self.column, self.plane

    @property
    def header(self) -> fits.Header:
        """The header of its HDU."""
        return self.file.headers[self.hdu]

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its HDU."""
        return not self.column and self.plane is None

    @property
    def array(self) -> np.ndarray:
        """The array."""
        data = self.file.get_data(self.hdu)
        if self.base_column:
            data = data[self.column] + data[self.base_column].astype(float)
        elif self.column:
            data = data[self.column]
        elif self.plane is not None:
            data = data[self.plane]
        return np.asarray(data).reshape(self.shape)

    @property
    def unit(self) -> str:
        """Its unit, as the file spells it."""
        if self.column:
            return str(self.file.get_data(self.hdu).columns[self.column].unit or "")
        return get_text(self.header, "BUNIT")

    @property
    def extent(self) -> tuple[int, ...]:
        """Its shape without the axes of length 1."""
        return tuple(n for n in self.shape if n != 1)

    @property
    def words(self) -> list[str]:
        """The words of its name: ``B`` and ``FLUX`` for ``B_FLUX``."""
        return re.findall(r"[^-._\s]+", re.sub(r"INV(ERSE)?[-_ ]?VAR(IANCE)?", "IVAR", self.name))

    @property
    def word(self) -> str:
        """The word that says what it holds, if there is one: ``ERR`` for ``ERR_FLUX``."""
        labels = [word for word in self.words if word in ROLES]
        return max(labels[::-1], key=lambda word: ROLES[word] != "flux", default="")

    @property
    def role(self) -> str:
        """Flux, uncertainty, quality, wavelength, or empty. A known name beats HDUCLAS2."""
        declared = "" if self.column else get_text(self.header, "HDUCLAS2").upper()
        return ROLES.get(self.word) or conventions.CLASSES.get(declared, "")

    @property
    def group(self) -> frozenset[str]:
        """The other words, which the arrays of one IFU or arm share."""
        return frozenset(word for word in self.words if word not in ROLES)

    @property
    def is_by_product(self) -> bool:
        """Whether its name is that of a pipeline's by-product, such as its sky."""
        return not self.group.isdisjoint(conventions.BY_PRODUCT_NAMES)


def find_hdu_index(file: FitsFile, key: str | int | None) -> int | None:
    """Return the number of the first HDU of this name or number, if there is one."""
    numbers = range(len(file.headers))
    return next((index for index in numbers if key in (index, file.get_name(index))), None)


def detect_convention(file: FitsFile) -> Convention:
    """Return the format of a file."""
    for convention in conventions.CONVENTIONS:
        for hdu, key, start in convention.marks:
            if (index := find_hdu_index(file, hdu)) is None:
                continue
            header, columns = file.headers[index], getattr(file.get_data(index), "names", ())
            if key in map(str.upper, columns) or (
                key in header and get_text(header, key).upper().startswith(start)
            ):
                return convention
    return conventions.PLAIN


def _list_image_arrays(
    file: FitsFile, index: int, convention: Convention
) -> Iterator[ArrayLocation]:
    shape, header = file.get_data(index).shape, file.headers[index]
    names = convention.rows if index == 0 and len(shape) == 2 else ()
    # IRAF stacks an extracted spectrum with its sky and its sigma. A cube may inherit the card.
    if "BANDID1" in header and len(shape) == 3 and find_declared_axis(header, 3) != 3:
        labels = (get_text(header, f"BANDID{n + 1}").lower() for n in range(1, shape[0]))
        names = ("FLUX", *("SIGMA" if band.startswith("sigma") else "SKY" for band in labels))
    if not names:
        yield ArrayLocation(file, index, convention.names.get(index, file.get_name(index)), shape)
    for plane, name in enumerate(names[: shape[0]]):
        yield ArrayLocation(file, index, name, (1, *shape[1:])[-2:], plane=plane)


def _list_table_arrays(file: FitsFile, index: int, convention: Convention) -> list[ArrayLocation]:
    data = file.get_data(index)
    numeric = [name for name in data.names if data[name].dtype.kind in "biuf"]
    columns = [ArrayLocation(file, index, name.upper(), data[name].shape, name) for name in numeric]
    if file.get_name(index) in conventions.WAVELENGTH_NAMES and len(columns) == 1:
        return [replace(columns[0], name=file.get_name(index))]
    if convention.wavelength_sum and set(convention.wavelength_sum) <= set(data.names):
        base, offset = convention.wavelength_sum
        columns = [location for location in columns if location.column != offset]
        shape = data[offset].shape
        columns.append(ArrayLocation(file, index, "WAVELENGTH", shape, offset, base_column=base))
    return columns if any(location.role == "wavelength" for location in columns) else []


def list_array_locations(
    file: FitsFile, convention: Convention = conventions.PLAIN
) -> list[ArrayLocation]:
    """Return every image, and the columns of every table that has wavelengths."""
    matches: list[ArrayLocation] = []
    for index in sorted([*file.list_images(), *file.tables]):
        matches += (
            _list_table_arrays(file, index, convention)
            if index in file.tables
            else _list_image_arrays(file, index, convention)
        )
    name_counts: Counter[str] = Counter()
    for n, location in enumerate(matches):
        name_counts[location.name] += 1
        declared = get_text(location.header, "EXTVER")
        matches[n] = replace(
            location, version=int(declared) if declared.isdecimal() else name_counts[location.name]
        )
    return matches


def parse_key(key: Key) -> tuple[str, str]:
    """Return the name or number in ``key``, and its EXTVER or an empty string."""
    key_text = ",".join(map(str, key)) if isinstance(key, tuple) else str(key)
    name, _, version = key_text.strip("[] ").upper().partition(",")
    return name.strip(), version.strip()


def find_named_arrays(
    locations: list[ArrayLocation], key: Any, file: FitsFile
) -> list[ArrayLocation]:
    """Return the arrays that a number, a name, or ``NAME,EXTVER`` stands for."""
    name, version = parse_key(key)
    matches = (
        [
            candidate
            for candidate in locations
            if name in (file.get_name(candidate.hdu), candidate.column.upper()) and name
        ]
        or [candidate for candidate in locations if name == str(candidate.hdu)]
        or [
            candidate
            for candidate in locations
            if name == candidate.word and name and not candidate.is_by_product
        ]
    )
    if matches := [candidate for candidate in matches if version in ("", str(candidate.version))]:
        return matches
    raise SkySubtractionError(
        f"{file.path.name} has no HDU {key!r} with spectra in it; it has {file.format_hdu_list()}."
    )


def belongs_to_other_flux(
    location: ArrayLocation, data: ArrayLocation, locations: list[ArrayLocation]
) -> bool:
    """Return whether ``location`` has the prefix and version, or the table, of another flux."""
    if (
        location.column
        and location.hdu != data.hdu
        and data.file.get_name(location.hdu) != location.name
    ):
        return True
    identity = location.group, location.version
    return identity != (data.group, data.version) and any(
        (candidate.group, candidate.version) == identity
        and candidate.role == "flux"
        and candidate.address != data.address
        for candidate in locations
    )


def select_matching_arrays(
    data: ArrayLocation, candidates: list[ArrayLocation], locations: list[ArrayLocation]
) -> list[ArrayLocation]:
    """Return those of the candidates that go with ``data``, and not with another flux."""
    candidates = [candidate for candidate in candidates if candidate.address != data.address]
    unclaimed = [
        candidate
        for candidate in candidates
        if not belongs_to_other_flux(candidate, data, locations)
    ]
    matching = (
        [candidate for candidate in unclaimed if candidate.group == data.group]
        # An unsubtracted copy of the flux, or each of several arms, may share one array.
        or [
            candidate
            for candidate in candidates
            if candidate.group < data.group and not candidate.column
        ]
        or [
            candidate
            for candidate in unclaimed
            if candidate.group < data.group or all(map(_ARM.fullmatch, candidate.group))
        ]
    )
    return [candidate for candidate in matching if candidate.version == data.version] or matching


def format_locations(locations: list[ArrayLocation]) -> str:
    """Name arrays for a message."""
    return ", ".join(map(str, locations))
