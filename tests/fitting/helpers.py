"""Scenes prepared for a fit."""

from functools import cache

from skyaffiliate.containers import open_container
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.fitting import fit_priors, prepare_exposure
from skyaffiliate.sources import Inputs

from ..helpers import get_fibre_scene


def prepare_scene(scene):
    spectra = validate_spectra(open_container(scene.data, scene.uncertainty).spectra)
    return prepare_exposure(spectra, Inputs(is_sky=scene.is_sky))


@cache
def train_on_fibres():
    """Return a fibre frame with 40 sky fibres of 100, its field and its `TrainingResult`."""
    scene = get_fibre_scene(100, 40, seed=0)
    field = prepare_scene(scene)
    return scene, field, fit_priors(field)
