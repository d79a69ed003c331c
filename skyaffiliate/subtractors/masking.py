"""The source mask of a cube, on its own."""

import numpy as np

from ..containers import open_container
from ..containers.types import DataLike, UncertaintyLike
from ..core import parallel
from ..core.validation import validate_spectra
from ..exceptions import SkySubtractionError
from ..fitting import prepare_exposure
from ..sources import Inputs


def make_source_mask(cube: DataLike, *, uncertainty: UncertaintyLike | None = None) -> np.ndarray:
    """Find the spaxels of a cube that hold sources.

    photutils detects them in the white-light image, and in an image of the most
    significant emission line of each spaxel after a first cleaning. Each source is then
    grown, by its size and brightness, to cover its wings.

    Parameters
    ----------
    cube : ``SpectralCube``, 3-D ``Spectrum`` or `Exposure`
        With or without the sky.
    uncertainty : `~astropy.nddata.NDUncertainty`, optional

    Returns
    -------
    ndarray of bool, (ny, nx)
        True on sources, and everywhere if they leave no blank sky.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> sa.make_source_mask(cube).shape
    (16, 16)
    """
    spectra = open_container(cube, uncertainty).spectra
    if not spectra.is_cube:
        raise SkySubtractionError(
            f"A source mask needs a cube; got {spectra.n_spectra} spectra in a frame. For fibres, "
            "name the sky fibres with is_sky=."
        )
    with parallel.one_blas_thread:
        return prepare_exposure(validate_spectra(spectra), Inputs()).sources.mask
