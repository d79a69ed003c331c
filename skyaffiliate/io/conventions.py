"""What instruments call things. Supporting another means adding a row here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from astropy.io import fits

from ..core.blocks import Kind

# The word in the name of an extension or a column that says what it holds.
DATA_NAMES = ("DATA", "FLUX", "SCI", "SCIIMG", "INTENSITY", "PRIMARY")
UNCERTAINTY_NAMES: dict[str, Kind] = {
    **dict.fromkeys(("STAT", "VARIANCE", "VAR"), "var"),
    **dict.fromkeys(("IVAR", "INVVAR", "IVARIANCE", "IVARRAW"), "ivar"),
    **dict.fromkeys(("UNCERT", "UNCERTAINTY", "ERR", "ERRS", "ERROR", "ERRORS", "NOISE"), "std"),
    **dict.fromkeys(("SIGMA", "SIG", "STD", "STDDEV"), "std"),
}
QUALITY_NAMES = (
    "DQ", "DQI", "MASK", "FLAGS", "QUAL", "QUALITY", "BADPIX", "BPM", "BPMMASK", "BITMASK",
    "PIXMASK",
)  # fmt: skip
WAVELENGTH_NAMES = (
    "WAVELENGTH", "WAVE", "WAVL", "LAMBDA", "WAVEIMG", "LOGLAM", "FREQUENCY", "ENERGY",
    "WAVENUMBER",
)  # fmt: skip
# Arrays that pipelines store beside the flux, and that sky subtraction has no use for.
BY_PRODUCT_NAMES = (
    "SKY", "RWSS", "NOSKYSUB", "NOSS", "SKYMODEL", "OBJMODEL", "MODEL", "IVARMODEL", "TILTS",
    "SCALEIMG", "RESOLUTION", "LSF", "LSFPRE", "LSFPOST", "DISP", "PREDISP", "WDISP", "XPOS",
    "YPOS", "WMAP", "WLMAP", "ERRWEIGHT", "TELLURIC", "SENSFUNC", "SUPERFLAT", "AND", "OR",
    "CHI2PIX", "CAL", "EXPMAP",
)  # fmt: skip

# Cards that name an extension, and those in an extension that say what it holds.
UNCERTAINTY_CARDS, QUALITY_CARDS = ("ERRDATA", "ERREXT"), ("QUALDATA", "MASKEXT")
CLASSES = {"DATA": "flux", "ERROR": "uncertainty", "QUALITY": "quality"}  # in HDUCLAS2
KIND_CARDS: dict[str, dict[str, Kind]] = {
    "HDUCLAS3": {"MSE": "var", "RMSE": "std", "INVMSE": "ivar", "INVRMSE": "istd"},
    "UTYPE": {"VARIANCEUNCERTAINTY": "var", "STDDEVUNCERTAINTY": "std", "INVERSEVARIANCE": "ivar"},
    "ERRTYPE": UNCERTAINTY_NAMES,
}

# The start of CTYPE: (standard type, medium, unit where CUNIT is absent).
AXIS_TYPES = {
    "AWAV": ("AWAV", "air", ""),
    "WAVELENGTH": ("WAVE", "", ""),
    "WAVE": ("WAVE", "vacuum", ""),
    "LAMBDA": ("WAVE", "", "Angstrom"),
    "FREQ": ("FREQ", "vacuum", ""),
    "WAVN": ("WAVN", "vacuum", ""),
    "ENER": ("ENER", "vacuum", ""),
}


@dataclass(frozen=True)
class Bits:
    """Matches a value with any of these bits, or with the bit of the spectrograph's arm."""

    bits: tuple[int, ...]
    by_arm: Mapping[str, int]


Rules = Mapping[str, tuple[str, ...] | Bits]  # by column; a fibre matches if any column does
Columns = dict[str, np.ndarray]


def _read_table(header: fits.Header, data: Any) -> Columns:
    return {name.upper(): data[name] for name in getattr(data, "names", ())}


def _read_bundle_cards(header: fits.Header, data: Any) -> Columns:
    fibres = [f"FIB{n:03d}" for n in range(1, 1000) if f"FIB{n:03d}_B" in header]
    return {
        "TYPE": np.array([header.get(f"BUN{header[f + '_B']:03d}_T", "") for f in fibres]),
        **{axis: np.array([header.get(f"{f}_{axis}", np.nan) for f in fibres]) for axis in "XY"},
        "ACTIVE": np.array([header.get(f + "_A", True) for f in fibres]),
        "VALID": np.array([header.get(f + "_V", True) for f in fibres]),
    }


def _read_plug_map(header: fits.Header, data: Any) -> Columns:
    """Return APOGEE's plug map. A fibre's row is the fibre count minus its FIBERID.

    Unplugged fibres have the FIBERID -1, and fill the remaining rows.
    """
    columns = _read_table(header, data)
    if (fibre_ids := columns.get("FIBERID")) is None or fibre_ids.max() > fibre_ids.size:
        return columns  # such as the one fibre of a visit
    is_plugged = fibre_ids > 0
    order = np.full(fibre_ids.size, -1)
    order[fibre_ids.size - fibre_ids[is_plugged]] = np.flatnonzero(is_plugged)
    order[order < 0] = np.flatnonzero(~is_plugged)
    return {name: column[order] for name, column in columns.items()}


def _read_fibre_card(header: fits.Header, data: Any) -> Columns:
    return {"FIBERTYP": np.array([header["FIBERTYP"]])}


def _combine_bits(*bits: int) -> int:
    return sum(1 << bit for bit in bits)


@dataclass(frozen=True)
class Convention:
    """A file format. Whatever a row leaves unsaid is found by the names and cards above.

    Attributes
    ----------
    marks
        (HDU, column or card, start of the card's value). A file with any one has this format.
    fibres, read_columns
        The HDU that lists the fibres, and what turns it into columns in the order of the rows.
    sky, unused, barred
        The sky fibres; those that do not see the sky; and those that the pipeline distrusts.
    not_sky
        Fibres that are cleaned, but that the pipeline does not take its sky from.
    is_sky_offset
        The sky fibres point far from the field, and so are an offset sky.
    offset_flux
        The word that names the flux of a simultaneous offset sky.
    sky_model
        The word that names the array into which the sky is written, if the flux keeps it.
    sections
        ``"slits"`` or ``"orders"``, if a frame holds several that each have their own sky.
    positions
        Pairs of columns that say where a fibre looks; the first that the file has is used.
    spectrograph
        The columns that tell apart the spectra of different spectrographs or exposures.
    names
        Names for the HDUs that have none, or a misleading one.
    rows
        Names for the rows of one image, where they are not spectra of different fibres.
    bad_bits
        The bits of a frame's quality flags that do more than inform.
    good_map
        An extension that is positive where there is data.
    is_subtracted
        The pipeline has removed the sky, but may leave lines that pass for it.
    wavelength_sum
        Two columns whose sum is the wavelength: one for each channel, and one for each sample.
    wavelength_unit
        The unit of the wavelengths, where the file gives no valid one.
    """

    name: str
    marks: tuple[tuple[str | int, str, str], ...] = ()
    fibres: str | int | None = None
    read_columns: Callable[[fits.Header, Any], Columns] = _read_table
    sky: Rules = field(default_factory=dict)
    unused: Rules = field(default_factory=dict)
    barred: Rules = field(default_factory=dict)
    not_sky: Rules = field(default_factory=dict)
    is_sky_offset: bool = False
    offset_flux: str = ""
    sky_model: str = ""
    sections: Literal["", "slits", "orders"] = ""
    positions: tuple[tuple[str, str], ...] = ()
    spectrograph: tuple[str, ...] = ()
    names: Mapping[int, str] = field(default_factory=dict)
    rows: tuple[str, ...] = ()
    bad_bits: int | None = None
    good_map: str = ""
    is_subtracted: bool = False
    wavelength_sum: tuple[str, str] | None = None
    wavelength_unit: str = "Angstrom"


_DESI_BITS = Bits((2, 8, 9, 11, 16, 17, 18, 19, 21), {"B": 22, "R": 23, "Z": 24})
CONVENTIONS = (
    Convention("DESI", (("FIBERMAP", "OBJTYPE", ""), ("FIBERMAP", "TARGETID", "")), "FIBERMAP",
               sky={"OBJTYPE": ("SKY",)}, spectrograph=("PETAL_LOC", "EXPID"),
               positions=(("FIBERASSIGN_X", "FIBERASSIGN_Y"), ("TARGET_RA", "TARGET_DEC")),
               not_sky={"FIBERSTATUS": Bits((14,), {})},  # its throughput varies
               barred={"FIBERSTATUS": _DESI_BITS, "COADD_FIBERSTATUS": _DESI_BITS}),
    # SDSS's bad samples have an inverse variance of zero, and most bits of its masks only inform.
    Convention("SDSS spCFrame or spPlate", ((5, "OBJTYPE", ""),), 5, sky={"OBJTYPE": ("SKY",)},
               positions=(("XFOCAL", "YFOCAL"), ("RA", "DEC")), spectrograph=("SPECTROGRAPHID",),
               names={0: "FLUX", 1: "IVAR", 2: "AND_MASK", 3: "LOGLAM", 4: "WDISP", 6: "SKY",
                      7: "XPOS", 8: "SUPERFLAT"}),
    Convention("2dfdr", (("FIBRES", "TYPE", ""),), "FIBRES", sky={"TYPE": ("S",)},
               unused={"TYPE": ("U", "N", "F")}, positions=(("X", "Y"),)),
    Convention("2dfdr IFU", (("FIBRES_IFU", "TYPE", ""),), "FIBRES_IFU", sky={"TYPE": ("S",)},
               unused={"TYPE": ("U", "N", "F")}),
    Convention("GIRAFFE", (("FIBER_SETUP", "TYPE", ""),), "FIBER_SETUP", sky={"TYPE": ("S",)},
               unused={"RP": ("-1",), "OBJECT": ("CALSIM",), "RETRACTOR": ("CALIBRATION",)},
               positions=(("RA", "DEC"),), wavelength_unit="nm"),
    Convention("LVM", (("SLITMAP", "TELESCOPE", ""),), "SLITMAP",
               sky={"TELESCOPE": ("SKYE", "SKYW")}, unused={"TELESCOPE": ("SPEC",)},
               barred={"FIBSTATUS": ("1", "2")}, spectrograph=("SPECTROGRAPHID",),
               not_sky={"FIBSTATUS": Bits(tuple(range(16)), {})}, is_sky_offset=True),
    *(Convention("MEGARA", ((hdu, "FIB001_B", ""),), hdu, _read_bundle_cards,
                 sky={"TYPE": ("SKY",)}, unused={"ACTIVE": ("FALSE",)},
                 barred={"VALID": ("FALSE",)}, good_map="WLMAP", positions=(("X", "Y"),))
      for hdu in ("FIBERS", 0)),
    Convention("WEAVE", (("FIBTABLE", "TARGUSE", ""),), "FIBTABLE", sky={"TARGUSE": ("S",)},
               positions=(("FIBRERA", "FIBREDEC"),),
               names={1: "DATA", 2: "IVAR", 3: "DATA_NOSS", 4: "IVAR_NOSS", 5: "SENSFUNC"}),
    Convention("APOGEE", ((4, "BUNIT", "WAVELENGTH (ANG"), (0, "INSTRUME", "APOGEE"),
                          (11, "OBJTYPE", "")), 11, _read_plug_map,
               sky={"OBJTYPE": ("SKY",)}, unused={"FIBERID": ("-1",)},
               bad_bits=_combine_bits(*range(8), 14, 15), is_subtracted=True,
               positions=(("RA", "DEC"),),
               names={1: "FLUX", 2: "ERROR", 3: "MASK", 4: "WAVELENGTH", 5: "SKY", 6: "SKY_ERROR",
                      7: "TELLURIC", 8: "TELLURIC_ERROR"}),
    Convention("LAMOST", ((0, "FIBERTYP", ""),), 0, _read_fibre_card,
               sky={"FIBERTYP": ("SKY",)}, rows=("FLUX", "IVAR"), is_subtracted=True),
    Convention("MaNGA", ((0, "INSTRUME", "MANGA"),),
               bad_bits=_combine_bits(0, 1, 2, 3, 13, 15, 16, 19, 23, 25, 30)),
    Convention("PypeIt", ((0, "PYP_SPEC", ""), ("DET01-WAVEIMG", "XTENSION", "")),
               sky_model="SKYMODEL", sections="slits"),
    Convention("HPF", ((0, "INSTRUME", "HPF"),), offset_flux="SKY", sections="orders"),
    Convention("DEEP2", ((1, "DLAMBDA", ""),), wavelength_sum=("LAMBDA0", "DLAMBDA"),
               is_subtracted=True),
    Convention("WiFeS", ((0, "PYWWVREF", ""), (0, "INSTRUME", "WIFES"))),
    Convention("X-shooter", ((0, "INSTRUME", "XSHOOTER"),), wavelength_unit="nm"),
)  # fmt: skip
PLAIN = Convention("", wavelength_unit="")
