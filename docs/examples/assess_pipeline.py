"""
Assessing another pipeline's output
===================================

`skyaffiliate.assess_subtraction` needs only the data before and after a sky subtraction, so it can
judge any program. We try it on two outputs of a simple pipeline, which fits a polynomial along a
simulated slit. One is right, and one has lost source flux.
"""

# %%
# The frame, and the pipeline
# ---------------------------
import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm
from specutils import Spectrum

import skyaffiliate as sa

scene = sa.simulate.long_slit(120, wavelength=np.arange(7200, 8000), peak=400, size=6, seed=4)
style = {"origin": "lower", "aspect": "auto", "extent": (7200, 8000, -0.5, 119.5)}


def subtract_polynomial(is_sky):
    design = np.polynomial.legendre.legvander(np.linspace(-1, 1, is_sky.size), 4)
    sky = design @ np.linalg.lstsq(design[is_sky], scene.flux[is_sky])[0]
    return Spectrum((scene.flux - sky) * u.count, spectral_axis=scene.wavelength * u.AA)


_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(scene.flux, norm=LogNorm(), **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# With the object masked
# ----------------------
masked = subtract_polynomial(scene.is_sky)
print(sa.assess_subtraction(scene.data, masked))

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(masked.flux.value, vmin=-80, vmax=120, **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# Without a mask
# --------------
# The sky lines are gone here too. But the polynomial has followed the object, and left negative
# flux beside it. ``assessment.report("assessment.html")`` would show images of what was removed.
unmasked = subtract_polynomial(np.ones(120, bool))
assessment = sa.assess_subtraction(scene.data, unmasked)
print(assessment)

_, ax = plt.subplots(figsize=(9, 3), layout="constrained")
plt.colorbar(ax.imshow(unmasked.flux.value, vmin=-80, vmax=120, **style), label="Counts")
_ = ax.set(xlabel="Wavelength (Å)", ylabel="Row")

# %%
# The flux that was lost
# ----------------------
# Each figure has its error. The true loss is that of the object's brightest row.
loss = assessment.metrics["source_continuum_removed"]
row = scene.source.sum(axis=1).argmax()
true_loss = 1 - unmasked.flux[row].value.sum() / scene.source[row].sum()
print(f"Continuum removed: {loss.value:.0%} +/- {loss.error:.0%}; the truth is {true_loss:.0%}")
