"""
A near-infrared nod
===================

Between two exposures A and B, the telescope moves the object along the slit. Their difference
removes most of the sky, but the OH lines change by several per cent in minutes. We remove what that
leaves, and combine the two beams of a simulated H-band pair.
"""

# %%
# A minus B
# ---------
# The variances of the two exposures add.
import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
from astropy.nddata import VarianceUncertainty
from specutils import Spectrum

import skyaffiliate as sa

a, b = sa.simulate.nod_pair(100, wavelength=np.arange(15_000, 16_600, 2), peak=600, seed=1)
difference = Spectrum(
    (a.flux - b.flux) * u.count,
    spectral_axis=a.wavelength * u.AA,
    uncertainty=VarianceUncertainty(a.variance + b.variance),
)
style = {"origin": "lower", "aspect": "auto", "cmap": "RdBu_r", "vmin": -700, "vmax": 700}
style["extent"] = 15_000, 16_600, -0.5, 99.5

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(difference.flux.value, **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# Remove what is left of the sky
# ------------------------------
# The difference is ordinary input. Both beams are recognized as sources.
result = sa.subtract_sky(difference, is_sky="auto", full_output=True)
print(result.sky_state.reason)

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(result.clean.flux.value, **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# Combine the beams
# -----------------
# An aperture may have weights of either sign. These average the positive beam and the negative one.
profile = np.median(result.clean.flux.value, axis=1)
rows = np.arange(profile.size)
weights = 0.5 * (np.abs(rows - profile.argmax()) <= 4) - 0.5 * (
    np.abs(rows - profile.argmin()) <= 4
)
spectrum = result.extract_spectrum(weights)
flux, error = spectrum.flux.value, spectrum.uncertainty.array

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
ax.plot(a.wavelength, flux, lw=0.7, label="Both beams")
ax.plot(a.wavelength, error, lw=0.7, color="0.6", label="Error")
ax.set(xlabel="Wavelength (Å)", ylabel="Counts")
_ = ax.legend()

# %%
# Telluric correction, and the line flux
# --------------------------------------
# Telluric correction belongs here, after the extraction: divide the flux and its error by the
# transmission. Before the sky subtraction, it would distort the ratios of the OH lines, from which
# each one is predicted. This simulation has no absorption, so we go on to the line.
channels = a.lines[0].region[1]
surroundings = slice(max(channels.start - 40, 0), channels.stop + 40)


def measure_line(values):
    """Return the flux in the line's channels above the median around them."""
    return np.sum(values[channels] - np.median(values[surroundings]))


line_error = np.linalg.norm(error[channels])
print(f"Line: {measure_line(flux):.0f} +/- {line_error:.0f} counts")
print(f"The source without sky or noise: {measure_line(weights @ (a.source - b.source)):.0f}")
