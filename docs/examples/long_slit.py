"""
A long slit to a 1-D spectrum
=============================

This simulated slit has a star with an emission line on an OH line. Like many reduced frames, it has
no variance. We subtract the sky, extract the star with specreduce, and compare the line with the
truth.
"""

# %%
# The frame
# ---------
# For a file of your own, use ``sa.read("slit.fits").data``.
import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm
from specreduce.extract import HorneExtract
from specreduce.tracing import FitTrace
from specutils import Spectrum

import skyaffiliate as sa

scene = sa.simulate.long_slit(80, wavelength=np.arange(7200, 8200), peak=80, seed=1)
frame = Spectrum(scene.flux * u.count, spectral_axis=scene.wavelength * u.AA)
style = {"origin": "lower", "aspect": "auto", "extent": (7200, 8200, -0.5, 79.5)}

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(frame.flux.value, norm=LogNorm(), **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# Subtract the sky
# ----------------
# ``is_sky="auto"`` finds the blank rows. ``uncertainty="auto"`` measures the variance that an
# optimal extraction needs, including the star's photon noise.
clean = sa.subtract_sky(frame, is_sky="auto", uncertainty="auto")

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(clean.flux.value, vmin=-40, vmax=120, **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# Trace and extract
# -----------------
# The result is a specutils ``Spectrum``, which specreduce takes as it is.
trace = FitTrace(clean, bins=10)
spectrum = HorneExtract(clean, trace, spatial_profile="interpolated_profile")()
flux, error = spectrum.flux.value, np.sqrt(spectrum.uncertainty.array)

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
ax.plot(scene.wavelength, flux, lw=0.7, label="Extracted")
ax.plot(scene.wavelength, scene.source.sum(axis=0), lw=0.7, color="k", label="Truth")
ax.plot(scene.wavelength, error, lw=0.7, color="0.6", label="Error")
ax.set(xlabel="Wavelength (Å)", ylabel="Counts")
_ = ax.legend()

# %%
# The line flux
# -------------
channels = scene.lines[0].region[1]
line_flux = np.sum(
    flux[channels] - np.median(flux[max(channels.start - 40, 0) : channels.stop + 40])
)
line_error = np.linalg.norm(error[channels])
print(f"Line: {line_flux:.0f} +/- {line_error:.0f} counts; the truth is {scene.lines[0].flux:.0f}")
