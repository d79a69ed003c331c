"""The one estimator: each sky line's flux is predicted from other wavelengths and spectra."""

from .estimator import estimate_sky
from .field import Field, prepare_exposure
from .mean_sky import extract_sky
from .priors import fit_priors

__all__ = ["Field", "estimate_sky", "extract_sky", "fit_priors", "prepare_exposure"]
