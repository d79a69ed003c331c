"""
A deep field to a line search
=============================

Four simulated exposures hold an emission line that is marginal in each one of them. We clean
them together, search their stack with a matched filter, and measure the line.
"""

# %%
# The exposures
# -------------
# They are dithered and rotated. The line lies on the wing of an OH line.
import matplotlib.pyplot as plt
import numpy as np
from photutils.aperture import CircularAperture
from scipy import ndimage

import skyaffiliate as sa

wavelength = 7650 + 1.25 * np.arange(300)
PEAK, LINE_SIGMA, SEEING_SIGMA = 16, 1.8, 1.5  # counts, Angstrom and spaxels


def compute_line_emitter(wavelength, north, west):
    exponent = ((wavelength - 7857) / LINE_SIGMA) ** 2 + (
        (north - 6) ** 2 + (west + 5) ** 2
    ) / SEEING_SIGMA**2
    return PEAK * np.exp(-0.5 * exponent)


scenes = sa.simulate.deep_field(4, (40, 40), wavelength=wavelength, light=compute_line_emitter)

_, axes = plt.subplots(1, 4, figsize=(9, 2.6), layout="constrained")
for ax, scene in zip(axes, scenes, strict=True):
    ax.imshow(scene.flux.mean(axis=0), origin="lower")
    ax.set_axis_off()

# %%
# Clean and stack them
# --------------------
# Sources are found in the stack, and each exposure is cleaned again with that mask.
joint = sa.subtract_jointly(
    [scene.data for scene in scenes], uncertainty=[scene.uncertainty for scene in scenes]
)
stack, variance = joint.stack.filled_data[:].value, joint.uncertainty.array
joint.exposures["name", "flux_scale", "weight", "verdict"].pprint()

_, ax = plt.subplots(layout="constrained")
plt.colorbar(ax.imshow(stack.mean(axis=0), origin="lower", vmin=-1, vmax=3), label="Counts")
_ = ax.set(xlabel="x (pixel)", ylabel="y (pixel)", title="White light of the stack")

# %%
# Search for lines
# ----------------
# We remove the continuum, and smooth with the profile of an unresolved line. The scatter of the
# result sets the scale of its significance.
flux = np.nan_to_num(stack)
normalized = np.nan_to_num((flux - np.median(flux, axis=0)) / np.sqrt(variance))
filtered = ndimage.gaussian_filter(normalized, (1.4, 1.5, 1.5), mode="constant")
significance = filtered / filtered[np.isfinite(stack)].std()
channel, y, x = np.unravel_index(significance.argmax(), significance.shape)
aperture = CircularAperture((x, y), r=4)

_, ax = plt.subplots(layout="constrained")
plt.colorbar(ax.imshow(significance[channel], origin="lower"), label="Significance (sigma)")
aperture.plot(ax=ax, color="white")
_ = ax.set(xlabel="x (pixel)", ylabel="y (pixel)", title=f"{wavelength[channel]:.1f} Å")

# %%
# Extract its spectrum
# --------------------
# The error includes what the sky subtraction has correlated between spaxels.
spectrum = joint.extract_spectrum(aperture)
flux, error = spectrum.flux.value, spectrum.uncertainty.array

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
ax.step(wavelength, flux, where="mid", lw=0.8)
ax.fill_between(wavelength, -error, error, step="mid", color="0.85")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Counts")

# %%
# The line flux
# -------------
channels = slice(channel - 4, channel + 5)
true_flux = PEAK * (2 * np.pi) ** 1.5 * SEEING_SIGMA**2 * LINE_SIGMA / 1.25
print(f"Line: {flux[channels].sum():.0f} +/- {np.linalg.norm(error[channels]):.0f} counts")
print(f"Truth: {true_flux:.0f} counts")
