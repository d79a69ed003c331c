"""Compute the airglow catalogue, ``skyaffiliate/sky/data/airglow.txt``, from constants.

For OH, wavelengths are good to a few hundredths of an Angstrom up to J = 15.5, and to about one
at 26.5. Strengths are those of an
average night, and only need to be right to some tens of per cent.
"""

from itertools import product
from pathlib import Path

import numpy as np

from skyaffiliate.numerics.grids import convert_air_to_vacuum

TARGET = Path(__file__).parent.parent / "skyaffiliate/sky/data/airglow.txt"
RANGE = 3500, 25000  # Angstrom
CM_PER_KELVIN = 0.695035
COLD = 190  # the rotational temperature in K
RELEASED = 26_700  # 1/cm, by the reaction that makes OH; few molecules have more

# OH X 2-Pi, one row for each vibrational level, in 1/cm: origin, spin-orbit A, B, 1e3 D, 1e7 H,
# spin-rotation gamma, and the lambda doubling p, q and 1e5 q_D. They are a least-squares fit
# to the HITRAN2020 term values up to J = 15.5, as listed in PALACE 1.0 (Noll et al. 2025).
OH_CONSTANTS = np.array([
    (38.200, -139.067, 18.53089, 1.9061, 1.32, -0.1149, 0.2318, -0.03856, 1.32),
    (3607.842, -139.341, 17.82001, 1.8676, 1.26, -0.1091, 0.2208, -0.03684, 1.30),
    (7011.882, -139.608, 17.11865, 1.8330, 1.20, -0.1033, 0.2096, -0.03508, 1.28),
    (10252.242, -139.863, 16.42413, 1.8029, 1.11, -0.0979, 0.1985, -0.03326, 1.25),
    (13330.018, -140.102, 15.73328, 1.7795, 1.02, -0.0919, 0.1869, -0.03144, 1.23),
    (16245.314, -140.307, 15.04180, 1.7622, 0.85, -0.0856, 0.1743, -0.02957, 1.22),
    (18997.009, -140.458, 14.34491, 1.7579, 0.70, -0.0787, 0.1605, -0.02755, 1.17),
    (21582.485, -140.524, 13.63555, 1.7667, 0.44, -0.0704, 0.1458, -0.02556, 1.21),
    (23997.218, -140.453, 12.90491, 1.7943, 0.05, -0.0605, 0.1282, -0.02331, 1.20),
    (26234.261, -140.167, 12.14126, 1.8516, -0.44, -0.0477, 0.1073, -0.02083, 1.17),
]) * [1, 1, 1, 1e-3, 1e-7, 1, 1, 1, 1e-5]  # fmt: skip

# Rayleighs in each band, by upper level, for lower levels from 0 up. Rounded PALACE sums.
OH_BANDS = {
    2: (49000,),
    3: (2900, 77000),
    4: (200, 6600, 92000),
    5: (16, 630, 10000, 91000),
    6: (1.9, 66, 1200, 14000, 86000),
    7: (0.5, 9.4, 170, 2100, 18000, 81000),
    8: (0.1, 1.6, 34, 410, 3700, 24000, 79000),
    9: (0, 0.9, 5.1, 61, 570, 3800, 22000, 49000),
}
# By the change of vibrational level: the Herman-Wallis slope, which favours the P branch.
HERMAN_WALLIS = {2: 0.03, 3: 0.022, 4: 0.023, 5: 0.031, 6: 0.043}

# O2: the band origin, upper and lower B, the upper Omega, an optical depth, and Rayleighs. The
# air absorbs the 1.27 micron band, most of all its strongest lines.
O2_BANDS = {
    "O2_0.865": (11564.52, 1.39125, 1.42186, 0, 0, 330),
    "O2_1.27": (7882.42, 1.41784, 1.43768, 2, 500, 15000),
    "O2_1.58": (6326.03, 1.41784, 1.42186, 2, 0, 3000),
}
O2_SPIN_SPIN, O2_SPIN_ROTATION, O2_D = 1.98475, -0.00843, 5e-6

# The auroral first negative system of N2+, from its lowest level: band origin, lower B, Rayleighs.
N2_ION_BANDS = (25566.0, 1.922, 1), (23391.3, 1.903, 0.3), (21249.0, 1.884, 0.06)
N2_ION_UPPER_B, AURORA_TEMPERATURE = 2.073, 300

# Air wavelength and Rayleighs. Hg and Na_city are street lights, as faint as at a dark site. The
# Raman lines of a sodium laser are faint too, since most exposures lack them, and He I is
# that of midnight.
ATOMIC = {
    "OI_5577": {5577.34: 160},
    "OI_6300": {6300.30: 110, 6363.78: 36},
    "Na_D": {5889.95: 23, 5895.92: 14},
    "NI": {5197.90: 4.5, 5200.26: 2.5},
    "KI": {7698.96: 0.4},
    "OI_7774": {7771.94: 7.5, 7774.17: 5.3, 7775.39: 3.2},
    "OI_8446": {8446.36: 6},
    "OI_9266": {9260.85: 1, 9262.68: 1.7, 9265.94: 2.3},
    "OI_11290": {11286.9: 4, 11295.1: 0.6, 11297.7: 1, 11302.4: 1.4},
    "HeI_10830": {10829.09: 0.5, 10830.30: 4},
    "Raman_O2": {6484.39: 0.01},
    "Raman_N2": {6827.17: 0.02},
    "H_geocorona": {4861.33: 0.3, 6562.80: 3},
    "Hg": {3650.15: 0.3, 4046.56: 0.4, 4358.33: 1, 5460.73: 1, 5769.60: 0.3, 5790.66: 0.3},
    "Na_city": {5682.63: 0.2, 5688.20: 0.4, 8183.26: 0.4, 8194.82: 0.8},
}
OMEGA = np.array([1.5, 0.5])


def compute_oh_levels(v, j, parity):
    """Return (energy, mixture of Omega = 3/2 and 1/2) for F1 and F2; parity e is -1, f is +1."""
    origin, a, b, d, h, gamma, p, q, q_d = OH_CONSTANTS[v]
    x = j + 0.5
    root = np.sqrt(x * x - 1)
    rotation = np.array([[x * x - 2, -root], [-root, x * x]])
    q += q_d * root**2
    matrix = (
        np.diag([origin + a / 2, origin - a / 2])
        + rotation @ (b * np.eye(2) - d * rotation + h * rotation @ rotation)
        + gamma / 2 * np.array([[0, root], [root, -2]])
        + parity * x / 2 * np.array([[0, -q * root], [-q * root, p + 2 * q]])
    )
    if j == 0.5:
        return [(matrix[1, 1], np.array([0.0, 1.0]))]
    energies, mixtures = np.linalg.eigh(matrix)
    return list(zip(energies, mixtures.T, strict=True))


def compute_line_amplitude(upper, lower):
    """Return the signed root of the Hoenl-London factor of a parallel band, for each Omega."""
    if upper == lower:
        return OMEGA * np.sqrt((2 * upper + 1) / (upper * (upper + 1)))
    j = max(upper, lower)
    return np.sqrt((j * j - OMEGA**2).clip(0) / j)


def compute_oh_band(upper, lower):
    """Return each line's wavenumber, upper energy above the lowest, and cold and hot strength."""
    rows, ground = [], compute_oh_levels(upper, 1.5, -1)[0][0]
    for j, parity, step in product(np.arange(0.5, 27), (-1, 1), (-1, 0, 1)):
        if j + step < 0:
            continue
        m = {-1: j, 0: 0, 1: -j - 1}[step]
        tilt = (1 - HERMAN_WALLIS.get(upper - lower, 0.06) * m) ** 2
        below = compute_oh_levels(lower, j + step, parity if step else -parity)
        for (top, a), (bottom, b) in product(compute_oh_levels(upper, j, parity), below):
            strength = (
                np.sum(a * b * compute_line_amplitude(j, j + step)) ** 2
                * tilt
                * (top - bottom) ** 3
            )
            rows.append((top - bottom, top - ground, strength))
    wavenumber, energy, strength = np.array(rows).T
    cold = strength * np.exp(-energy / (CM_PER_KELVIN * COLD))
    # The hot molecules are fewer and hotter in the lower levels, as in the populations of PALACE.
    hot = strength * np.exp(0.37 * upper - 7.3 - energy / (7400 - 720 * upper))
    hot *= np.exp(-(ground + energy - max(RELEASED, ground + 1200)).clip(0) / 400)
    return wavenumber, energy, *np.array([cold, hot]) / (cold + hot).sum()


def compute_o2_ground_levels(b, j):
    """Return the energies of the levels of O2 X 3-Sigma with this J; only odd N exist."""
    x = j * (j + 1)
    middle = b * x - O2_D * x * x
    if j % 2:
        return [middle]
    # Schlapp's formula for N = J - 1 and N = J + 1, with N = J as the zero of the spin terms.
    b -= 2 * O2_D * x
    root = np.hypot(b - O2_SPIN_SPIN - O2_SPIN_ROTATION / 2, (2 * b - O2_SPIN_ROTATION) * x**0.5)
    centre = middle + b - O2_SPIN_SPIN - O2_SPIN_ROTATION / 2
    return [centre - root, centre + root] if j else [2 * centre]


def list_o2_branches(j, omega):
    """Return the Hoenl-London factors from an upper J to the lower J - 1, J and J + 1."""
    if omega == 0:
        return j - 1, 2 * j + 1, j + 2
    return (
        (j + 1) * (j + 2) / j,
        (j + 2) * (j - 1) * (2 * j + 1) / (j * (j + 1)),
        j * (j - 1) / (j + 1),
    )


def compute_o2_band(origin, upper_b, lower_b, omega, depth):
    """Return wavenumbers, upper energies, and strengths as they reach the ground."""
    rows = []
    for j in range(omega, 40, 1 if omega else 2):
        energy = upper_b * j * (j + 1) - O2_D * (j * (j + 1)) ** 2
        for lower, factor in enumerate(list_o2_branches(j, omega), j - 1):
            levels = compute_o2_ground_levels(lower_b, lower) if factor > 0 and lower > 0 else []
            weight = factor * np.exp(-energy / (CM_PER_KELVIN * COLD))
            rows += [(origin + energy - e, energy, weight / len(levels)) for e in levels]
    wavenumber, energy, strength = np.array(rows).T
    strength /= (1 + depth * strength / strength.sum()) ** 1.5
    return wavenumber, energy, strength / strength.sum()


def compute_n2_ion_band(origin, lower_b):
    """Return wavenumbers, upper energies and strengths; even upper N have half the weight."""
    rows = []
    for n, step in product(range(24), (-1, 1)):
        if (lower := n + step) >= 0:
            energy = N2_ION_UPPER_B * n * (n + 1)
            population = (1 + n % 2) * np.exp(-energy / (CM_PER_KELVIN * AURORA_TEMPERATURE))
            wavenumber = origin + energy - lower_b * lower * (lower + 1)
            rows.append((wavenumber, energy, population * max(n, lower)))
    wavenumber, energy, strength = np.array(rows).T
    return wavenumber, energy, strength / strength.sum()


def build_catalogue():
    """Return rows of vacuum wavelength, Rayleighs, upper energy, hot share, level and band."""
    rows = []
    for upper, bands in OH_BANDS.items():
        for lower, total in enumerate(bands):
            for k, energy, cold, hot in zip(*compute_oh_band(upper, lower), strict=True):
                if total * (cold + hot) > np.clip(8e-4 * total, 0.02, 4):
                    share, band = hot / (cold + hot), f"OH_{upper}-{lower}"
                    rows.append((1e8 / k, total * (cold + hot), energy, share, upper, band))
    for name, (*constants, total) in O2_BANDS.items():
        for k, energy, strength in zip(*compute_o2_band(*constants), strict=True):
            if strength > 1e-3:
                rows.append((1e8 / k, total * strength, energy, 0, 0, name))
    for *constants, total in N2_ION_BANDS:
        for k, energy, strength in zip(*compute_n2_ion_band(*constants), strict=True):
            rows.append((1e8 / k, total * strength, energy, 0, 0, "N2+"))
    for name, lines in ATOMIC.items():
        rows += [
            (convert_air_to_vacuum(air), strength, 0, 0, 0, name) for air, strength in lines.items()
        ]
    return sorted(row for row in rows if RANGE[0] <= row[0] <= RANGE[1])


def format_catalogue():
    head = (
        "# Made by tools/make_airglow.py. Columns: vacuum wavelength (Angstrom), Rayleighs,\n"
        "# rotational energy of the upper level (1/cm), share from hot molecules, upper\n"
        "# vibrational level of OH (else 0), and band or species.\n"
    )
    return head + "".join(
        "{:.2f} {:.3g} {:.0f} {:.2f} {} {}\n".format(*r) for r in build_catalogue()
    )


if __name__ == "__main__":
    TARGET.write_text(format_catalogue())
