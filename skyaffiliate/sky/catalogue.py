"""The catalogue of airglow lines from 3500 Angstrom to 2.5 microns.

``tools/make_airglow.py`` generates the data file.
"""

from functools import cache
from importlib.resources import files

import numpy as np

COLUMNS = [
    ("wavelength", "f8"),  # in vacuum, in Angstrom
    ("strength", "f4"),  # in Rayleighs, on an average night
    ("energy", "f4"),  # rotational energy of the upper level, in 1/cm
    ("hot", "f4"),  # the fraction of the strength that the hot population of OH emits
    ("level", "i1"),  # the upper vibrational level of OH; 0 for other species
    ("band", "U12"),  # the band of a molecule, or the multiplet of an atom
]

THERMAL_ENERGY = 132  # kT in 1/cm, at the 190 K of the OH layer

# Display name, by band, of each emitter that varies independently of all other lines and
# has too few lines for one to predict another.
ISOLATED_LINES = {
    "NI": "[N I] 5199",
    "OI_5577": "[O I] 5577",
    "Na_D": "Na D",
    "OI_6300": "[O I] 6300 and 6364",
    "OI_7774": "O I 7774",
    "OI_8446": "O I 8446",
    "OI_9266": "O I 9266",
    "OI_11290": "O I 11290",
    "HeI_10830": "He I 10830",
    "Raman_O2": "the laser's Raman line 6484",
    "Raman_N2": "the laser's Raman line 6827",
    "N2+": "auroral N2+",
}


@cache
def load_catalogue() -> np.ndarray:
    """Return the lines as a read-only structured array with `COLUMNS`, sorted by wavelength."""
    text = files(__package__).joinpath("data/airglow.txt").read_text("ascii")
    lines = np.loadtxt(text.splitlines(), COLUMNS)
    lines.flags.writeable = False
    return lines


def encode_one_hot(values: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return a boolean indicator row for each distinct entry of ``values[is_selected]``.

    The columns of the entries that are not selected are False.
    """
    categories = np.unique(values[is_selected])
    return (values == categories[:, None]) & is_selected


def compute_temperature_derivative(lines: np.ndarray) -> np.ndarray:
    """Return ``d ln(strength) / d ln(T)`` for each of the catalogue rows ``lines``.

    The Boltzmann population ``exp(-E / kT) / T`` gives ``E / kT - 1``. The hot population is not
    thermalised, so only the fraction ``1 - hot`` of a line responds.
    """
    return (lines["energy"] / THERMAL_ENERGY - 1) * (1 - lines["hot"])


def build_line_groups(lines: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for each mode of airglow variation, the (groups, lines) relative changes."""
    is_oh = lines["level"] > 0
    groups = {
        "OH": is_oh[None],
        "temperature": (compute_temperature_derivative(lines) * is_oh)[None],
        "hot": lines["hot"][None],
        "level": encode_one_hot(lines["level"], is_oh),
        "band": encode_one_hot(lines["band"], is_oh),
        "species": encode_one_hot(lines["band"], ~is_oh),
    }
    return {name: np.asarray(changes, np.float32) for name, changes in groups.items()}
