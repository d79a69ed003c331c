"""Small prepared exposures that the tests of the fitting steps share."""

from functools import cache

from skyaffiliate.containers import open_container
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.fitting import prepare_exposure
from skyaffiliate.sources import Inputs

from ..helpers import get_cube_scene

BLANK_CUBE = get_cube_scene((16, 16))
BLANK_SKY = BLANK_CUBE.sky.mean(axis=(1, 2))


def prepare_scene(scene):
    spectra = validate_spectra(open_container(scene.data, scene.uncertainty).spectra)
    return prepare_exposure(spectra, Inputs(is_sky=scene.is_sky))


@cache
def prepare_blank_cube():
    return prepare_scene(BLANK_CUBE)
