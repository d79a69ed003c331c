"""The assessment of any program's subtraction, from the objects that users hold."""

from dataclasses import replace

import numpy as np

from ..containers import open_container
from ..containers.types import DataLike, UncertaintyLike
from ..core import parallel
from ..core.spectra import Spectra
from ..core.units import compute_flux_factor
from ..core.validation import validate_spectra
from ..exceptions import SkySubtractionError
from ..sky import measure_sky_statistics
from ..sky.common_grid import resample_to_common_grid
from ..sky.curvature import correct_line_curvature
from ..sky.sample import sample_spectra
from .assessment import Assessment
from .subtraction import Subtraction

MAX_GRID_DIFFERENCE = 0.02  # channels; allows for wavelengths in single precision


def _require_same_samples(data: Spectra, clean: Spectra) -> None:
    shapes = [(*spectra.shape, spectra.n_channels) for spectra in (data, clean)]
    if shapes[0] != shapes[1]:
        raise SkySubtractionError(
            f"clean must have the spectra and channels of data, {shapes[0]}; got {shapes[1]}."
        )
    difference = np.abs(clean.wavelength - data.wavelength) / np.gradient(data.wavelength, axis=-1)
    if difference.max() > MAX_GRID_DIFFERENCE:
        raise SkySubtractionError(
            f"clean must have the wavelengths of data; they differ by up to {difference.max():.2g} "
            "channels. Assess the subtraction before any resampling or velocity correction."
        )


def assess_subtraction(
    data: DataLike,
    clean: DataLike,
    *,
    uncertainty: UncertaintyLike | None = None,
    n_threads: int | None = None,
) -> Assessment:
    """Assess a sky subtraction, by this package or by any other program.

    It looks for sky that is left, for negative flux that the input did not have, for source light
    in what was removed, and for bad spectra. It uses only the two inputs and the airglow catalogue.

    Parameters
    ----------
    data, clean : cube, spectra or `~skyaffiliate.Exposure`
        The spectra before and after the subtraction, with the same shape and wavelengths. Each may
        be any object that `~skyaffiliate.subtract_sky` takes.
    uncertainty : `~astropy.nddata.NDUncertainty`, optional
        That of ``data``. By default the one that it carries; without any, the noise is measured.
    n_threads : int, optional
        By default, all cores.

    Returns
    -------
    Assessment

    Raises
    ------
    SkySubtractionError
        If the two differ in shape or wavelengths, or their units cannot be converted.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((30, 30), wavelength=range(7500, 8200)).data
    >>> print(sa.assess_subtraction(cube, sa.subtract_sky(cube)).verdict)
    good
    """
    before = validate_spectra(
        replace(open_container(data, uncertainty).spectra, n_threads=n_threads)
    )
    after = validate_spectra(replace(open_container(clean).spectra, n_threads=n_threads))
    _require_same_samples(before, after)
    factor = compute_flux_factor(after.unit, before.unit, before.wavelength)
    factor = factor * after.encoding.scale / before.encoding.scale
    factors = np.broadcast_to(factor, (before.n_spectra, before.n_channels))

    def read_native_sky(index: np.ndarray) -> np.ndarray:
        return (before.flux(index) - after.flux(index) * factors[index]).astype(np.float32)

    with parallel.one_blas_thread:
        native = correct_line_curvature(before.with_input_files(*after.backing.files), None)
        spectra = resample_to_common_grid(native)
        candidates = np.arange(spectra.n_spectra)
        overview = measure_sky_statistics(sample_spectra(spectra, candidates), candidates)
    return Assessment(Subtraction(native, spectra, overview, read_native_sky))
