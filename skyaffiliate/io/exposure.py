"""An observation together with the file that it came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import astropy.units as u
import numpy as np
lazy from astropy.nddata import NDUncertainty
lazy from spectral_cube import SpectralCube
lazy from specutils import Spectrum, SpectrumCollection

from ..exceptions import SkySubtractionError, warn, wrap_errors
from .array_locations import Key
from .checksums import check_checksums
from .fitsfile import FitsFile, PathLike
from .headers import Card, get_text
from .layout import ReadOptions, find_layouts
from .output import write_atomically
from .part import Part, Replacement
from .writer import rewrite_file

type FileData = SpectralCube | Spectrum | SpectrumCollection


class OffsetPair(NamedTuple):
    """A ``target``, the offset ``sky`` from the same file, and its ``scale`` if that is known."""

    target: Exposure
    sky: Exposure
    scale: float | None


class Exposure:
    """The spectra in a FITS file, which can be written back with all else unchanged.

    Made by `read`. Subtracting the sky gives a new one, whose values are computed as they
    are written or first used. A file with several IFUs, arms or detectors has `parts`.

    Parameters
    ----------
    parts : sequence
        The sets of spectra that `read` has found in the file.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> frame.write("frame.fits")
    >>> exposure = sa.read("frame.fits")
    >>> exposure.data.shape, int(exposure.is_sky.sum())
    ((30, 300), 10)
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self._file = tuple(parts), parts[0].layout.data.file

    def __repr__(self) -> str:
        first = self._parts[0]
        what = ", ".join(self.parts) if len(self._parts) > 1 else f"shape {first.layout.data.shape}"
        product = f", {first.replacement.product}" if first.replacement else ""
        return f"<Exposure {self.path.name}, {what}{product}>"

    @property
    def path(self) -> Path:
        """The file that was read."""
        return self._file.path

    @property
    def parts(self) -> dict[str, Exposure]:
        """Each IFU, arm, slit or order on its own, by the name that ``hdu=`` takes."""
        locations = [part.layout.data for part in self._parts]
        names = [
            location.name
            if location.group and location.column
            else self._file.get_name(location.hdu) or str(location.hdu)
            for location in locations
        ]
        counts = Counter(names)
        parts = {}
        for name, part in zip(names, self._parts, strict=True):
            label = part.layout.label or (str(part.layout.data.version) if counts[name] > 1 else "")
            parts[f"{name},{label}" if label else name] = Exposure([part])
        return parts

    @property
    def _part(self) -> Part:
        if len(self._parts) > 1:
            raise SkySubtractionError(
                f"{self.path.name} holds several sets of spectra: {'; '.join(self.parts)}. This "
                "needs one: choose it with hdu= (--hdu), or take it from the exposure's parts."
            )
        return self._parts[0]

    def _split_offset(self) -> OffsetPair | None:
        """Return the target, the offset sky and its scale, if the file holds both."""
        part = self._part
        if (offset := part.layout.offset) is None:
            return None
        target, sky = (Exposure([part.with_layout(x)]) for x in (offset.target, offset.sky))
        return OffsetPair(target, sky, offset.scale)

    def _collect_from_parts(self, name: str) -> Any:
        values = [getattr(part, name) for part in self._parts]
        return values if len(values) > 1 else values[0]

    @property
    def is_sky(self) -> np.ndarray | None:
        """Which spectra the file marks as sky fibres, in every part; None if it does not say."""
        values = [part.layout.is_sky for part in self._parts if part.layout.is_sky is not None]
        return np.all(values, axis=0) if len(values) == len(self._parts) else None

    @property
    def data(self) -> FileData | list[FileData]:
        """The spectra; a list if the file has several parts.

        A ``SpectralCube`` for a cube, or a 3-D ``Spectrum`` if it lacks celestial axes or
        regular wavelengths. A ``Spectrum`` for one spectrum or a frame, or a
        ``SpectrumCollection`` if each row has its own grid. Changes to its values in place are
        cleaned and written; its mask is read-only.
        """
        return self._collect_from_parts("data")

    @property
    def uncertainty(self) -> NDUncertainty | list[NDUncertainty] | None:
        """The uncertainty, of the Astropy class that matches the file's convention, or None."""
        return self._collect_from_parts("uncertainty")

    def to_spectrum(self) -> FileData | list[FileData]:
        """Return the spectra as a specutils ``Spectrum``; a list if the file has several parts.

        It has the uncertainty and the mask, and for a cube the WCS. It shares its values with
        `data`. Rows that each have their own wavelengths give a ``SpectrumCollection``.

        Returns
        -------
        ``Spectrum``
        """
        spectra = [part.to_spectrum() for part in self._parts]
        return spectra if len(spectra) > 1 else spectra[0]

    def _get_description(self) -> dict[str, str]:
        cards = {"Object": "OBJECT", "Instrument": "INSTRUME", "Observed": "DATE-OBS"}
        return {
            name: value
            for name, key in cards.items()
            if (value := get_text(self._file.headers[0], key))
        }

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the file that was read, with this exposure's data and uncertainty.

        Every other extension and card is kept, and the checksums are renewed. The file
        appears only once it is complete.

        Parameters
        ----------
        path : path-like
            Never a file that went into this exposure. A name that ends in ``.gz``, ``.bz2``,
            ``.xz`` or ``.zip`` is compressed.
        overwrite : bool
            Whether to replace an existing file.
        """
        inputs = (file for part in self._parts for file in part.files)
        # A result has already reported a failed checksum. A plain copy must not hide one.
        is_copy = not any(part.replacement for part in self._parts)
        notes = check_checksums(self._file) if is_copy else ()
        with write_atomically(path, overwrite, *inputs) as temporary_path:
            self._write_file(temporary_path, *(("HISTORY", ascii(x)[1:-1], "") for x in notes))
        warn(notes)

    def _write_file(self, temporary_path: Path, *cards: Card) -> None:
        updates = [part.build_update() for part in self._parts]
        updates = [replace(update, cards=[*update.cards, *cards]) for update in updates]
        for part in self._parts:
            part.check_files()
        rewrite_file(temporary_path, self._file, updates)
        for part in self._parts:
            part.check_files()


def read_stream(stream: IO[bytes], name: str, input_files: tuple[Path, ...]) -> Exposure:
    """Open a temporary file that was made from ``input_files``, which no output may replace."""
    layouts = find_layouts(FitsFile.from_stream(stream, name), ReadOptions())
    return Exposure([Part(layout, Replacement("clean", (), input_files)) for layout in layouts])


def read(
    path: PathLike,
    *,
    hdu: Key = None,
    uncertainty_hdu: Key = None,
    uncertainty_file: PathLike | None = None,
    uncertainty_type: str | None = None,
    mask_hdu: Key = None,
    wavelength_hdu: Key = None,
    wavelength_unit: str | u.UnitBase | None = None,
    memmap: bool = False,
) -> Exposure:
    """Open a FITS cube, frame or spectrum by its structure, compressed or not.

    The keywords override what is found, and settle what is ambiguous.

    Parameters
    ----------
    path : path-like
    hdu, uncertainty_hdu, mask_hdu, wavelength_hdu : int, str or (str, int), optional
        The extensions or columns with the flux, its uncertainty, its quality flags (non-zero
        is bad) and its wavelengths: a number, a name, or a name and an EXTVER such as
        ``"SCI,2"``. ``"none"`` ignores what the file has of the last three.
    uncertainty_file : path-like, optional
        Another file that holds the uncertainty.
    uncertainty_type : {"variance", "sigma", "ivar"}, optional
    wavelength_unit : str or `~astropy.units.Unit`, optional
    memmap : bool
        Map even a small file, so that many can be open at once. One over 64 MB always is.

    Returns
    -------
    Exposure

    Raises
    ------
    SkySubtractionError
        If the file is damaged, holds no calibrated spectra, or is ambiguous.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> frame.write("frame.fits")
    >>> sa.read("frame.fits", uncertainty_hdu="none")
    <Exposure frame.fits, shape (30, 300)>
    """
    file = FitsFile(path, memmap)
    separate_file = None if uncertainty_file is None else FitsFile(uncertainty_file)
    options = ReadOptions(
        hdu=hdu,
        uncertainty_hdu=uncertainty_hdu,
        uncertainty_file=separate_file,
        uncertainty_type=uncertainty_type,
        mask_hdu=mask_hdu,
        wavelength_hdu=wavelength_hdu,
        wavelength_unit=wavelength_unit,
    )
    with wrap_errors(f"Cannot make sense of {path}"):
        return Exposure([Part(layout) for layout in find_layouts(file, options)])
