"""
A fibre frame, and archived spectra
===================================

We first subtract the sky from a simulated frame that has sky fibres. We then clean spectra from
which a pipeline has already subtracted it, as an archive delivers them.
"""

# %%
# The frame
# ---------
# It has 80 fibres, of which 12 see only sky. Half of the objects have an emission line on an OH
# line.
import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
from astropy.nddata import VarianceUncertainty
from specutils import Spectrum

import skyaffiliate as sa

scene = sa.simulate.lamost_like(80, 12, wavelength=np.linspace(7200, 8400, 1500), seed=2)
line = scene.lines[0]
fibre, channels = line.region

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
ax.plot(scene.wavelength, scene.flux[fibre], lw=0.6)
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Counts", title=f"Fibre {fibre}, with its sky")

# %%
# Subtract the sky
# ----------------
# Each fibre gets its own throughput, wavelength shift and line width. The upper image shows what
# one sky spectrum for all fibres would leave. The red spots in the lower one are the objects'
# lines.
result = sa.subtract_sky(scene.data, is_sky=scene.is_sky, full_output=True)
print(result.verdict, result.verdict.reason)

_, axes = plt.subplots(2, figsize=(9, 5), sharex=True, layout="constrained")
sa.diagnostics.plot_frame(result, "before", ax=axes[0]).label_outer()
_ = sa.diagnostics.plot_frame(result, "after", ax=axes[1])

# %%
# Archived spectra
# ----------------
# An archive has only the objects, less an imperfect sky. Their variance still shows the sky lines,
# so no sky fibre is needed. Give the spectra of one plate together, or a list of their files. Only
# narrow residuals on the sky lines are removed.
is_object = ~scene.is_sky
archived = Spectrum(
    (scene.flux - np.median(scene.flux[scene.is_sky], axis=0))[is_object] * u.count,
    spectral_axis=scene.wavelength * u.AA,
    uncertainty=VarianceUncertainty(scene.variance[is_object]),
)
cleaned = sa.subtract_sky(archived, sky_state="subtracted")
row = int(is_object[:fibre].sum())

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
ax.plot(scene.wavelength, archived.flux[row], lw=0.6, color="tab:orange", label="Archive")
ax.plot(scene.wavelength, cleaned.flux[row], lw=0.6, color="tab:blue", label="Cleaned")
ax.set(xlabel="Wavelength (Å)", ylabel="Counts")
_ = ax.legend()

# %%
# The line flux
# -------------
for name, spectrum in ("Frame", result.clean[fibre]), ("Archive", cleaned[row]):
    flux = spectrum.flux.value
    continuum = np.median(flux[max(channels.start - 40, 0) : channels.stop + 40])
    error = np.sqrt(spectrum.uncertainty.array[channels].sum())
    print(f"{name}: {np.sum(flux[channels] - continuum):.0f} +/- {error:.0f} counts")
print(f"Truth: {line.flux:.0f} counts")
