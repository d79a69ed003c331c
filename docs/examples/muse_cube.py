"""
A MUSE cube to a line map and a line flux
=========================================

The central galaxy of Abell 478 fills this cutout of a real MUSE cube, which comes with mpdaf. The
MUSE pipeline has subtracted the sky, and has left residuals on the OH lines. We remove those, map
the ionized gas, and measure its flux in an aperture.
"""

# %%
# Read the cube
# -------------
# `skyaffiliate.read` finds the flux, the variance and the wavelengths in the file.
from importlib.resources import files

import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
from photutils.aperture import CircularAperture

import skyaffiliate as sa

exposure = sa.read(files("mpdaf") / "data/sdetect/minicube.fits")
wavelength = exposure.data.spectral_axis.to_value(u.AA)
before = exposure.data.filled_data[:].value

_, ax = plt.subplots(layout="constrained")
plt.colorbar(ax.imshow(np.nanmean(before, axis=0), origin="lower"), label="Mean flux")
_ = ax.set(xlabel="x (spaxel)", ylabel="y (spaxel)", title="White light")

# %%
# Remove the sky's residuals
# --------------------------
# No spaxel is blank, so only narrow residuals on the sky lines are removed. The galaxy's continuum
# and its emission lines stay.
result = sa.subtract_sky(exposure, full_output=True)
after = result.clean.data.filled_data[:].value
print(result.verdict, result.verdict.reason)

_, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
ax.plot(wavelength, np.nanmean(before, axis=(1, 2)), lw=0.6, color="tab:orange", label="Before")
ax.plot(wavelength, np.nanmean(after, axis=(1, 2)), lw=0.6, color="tab:blue", label="After")
ax.set(xlim=(7000, 9300), ylim=(10, 50), xlabel="Wavelength (Å)", ylabel="Mean flux")
_ = ax.legend()

# %%
# Map the gas
# -----------
# H-alpha and [N II] lie near 7130 Å. We sum them above the continuum on either side.
is_line = (wavelength > 7085) & (wavelength < 7175)
is_continuum = (np.abs(wavelength - 7130) < 110) & (np.abs(wavelength - 7130) > 60)
weights = np.gradient(wavelength) * (is_line - is_continuum * is_line.sum() / is_continuum.sum())
line_map = np.tensordot(weights, np.nan_to_num(after), 1)

y, x = np.unravel_index(line_map.argmax(), line_map.shape)
aperture = CircularAperture((x, y), r=5)

_, ax = plt.subplots(layout="constrained")
plt.colorbar(ax.imshow(line_map, origin="lower", cmap="magma"), label="H-alpha + [N II]")
aperture.plot(ax=ax, color="cyan")
_ = ax.set(xlabel="x (spaxel)", ylabel="y (spaxel)")

# %%
# Extract a spectrum
# ------------------
# Resampling has correlated the noise of adjacent spaxels, so the sum of their variances is too
# small. `~skyaffiliate.SkyResult.extract_spectrum` measures the covariance, and includes it.
spectrum = result.extract_spectrum(aperture)
flux, error = spectrum.flux.value, spectrum.uncertainty.array

_, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
ax.plot(wavelength, flux, lw=0.8, label="Flux")
ax.plot(wavelength, 10 * error, lw=0.8, color="0.5", label="10 times its error")
ax.set(xlim=(6800, 7400), xlabel="Wavelength (Å)", ylabel="Flux in the aperture")
_ = ax.legend()

# %%
# The line flux
# -------------
# The error is statistical. It does not include the choice of the continuum.
line_unit = spectrum.unit * u.AA
line_flux = (weights @ flux * line_unit).to(u.erg / u.s / u.cm**2)
line_error = (np.linalg.norm(weights * error) * line_unit).to(line_flux.unit)
print(f"H-alpha + [N II] within 1 arcsec: {line_flux.value:.3e} +/- {line_error:.1e}")
