"""Every method on every container."""

import copy
import warnings

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import (
    InverseVariance,
    StdDevUncertainty,
    UnknownUncertainty,
    VarianceUncertainty,
)
from spectral_cube import DaskSpectralCube, SpectralCube
from specutils import Spectrum, Spectrum1D, SpectrumCollection, SpectrumList

import skyaffiliate as sa

from ..helpers import (
    ALL,
    RED,
    build_spectrum,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    parametrize_methods,
    run_scene,
    subtract_scene_sky,
)

SHORT = tuple(RED[400:700])
CUBE, FIBRES = get_cube_scene((16, 18), wavelength=SHORT), get_fibre_scene(30, 10, wavelength=SHORT)
AXIS = np.array(SHORT) * u.AA
EXTRAS = {"redshift": 0.1, "rest_value": 6563 * u.AA, "velocity_convention": "optical"}


def make_spectrum_list(flux=FIBRES.flux, axis=AXIS, step=1):
    return [
        Spectrum(
            f[::step] * u.count,
            spectral_axis=axis[::step],
            uncertainty=StdDevUncertainty(np.sqrt(v[::step])),
            meta={"fibre": i},
            **EXTRAS,
        )
        for i, (f, v) in enumerate(zip(flux, FIBRES.variance, strict=True))
    ]


def make_spectrum1d():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Spectrum1D(FIBRES.flux * u.count, spectral_axis=AXIS, uncertainty=FIBRES.uncertainty)


def make_exposure(scene):
    scene.write("in.fits")
    return sa.read("in.fits")


def make_cube_spectrum(order):
    flux, variance = CUBE.flux.transpose(order), CUBE.variance.transpose(order)
    return build_spectrum(flux, np.array(SHORT), variance, spectral_axis_index=order.index(0))


# The scene, how to build the container, and how to bring its values back to the scene's order.
CONTAINERS = {
    "SpectralCube": (CUBE, lambda: CUBE.data, None),
    "DaskSpectralCube": (
        CUBE,
        lambda: DaskSpectralCube(CUBE.flux * u.count, CUBE.data.wcs).rechunk((70, 5, 7)),
        None,
    ),
    "cube Exposure": (CUBE, lambda: make_exposure(CUBE), None),
    "3-D, spectra first": (CUBE, lambda: make_cube_spectrum((0, 1, 2)), None),
    "3-D, spectra between": (
        CUBE,
        lambda: make_cube_spectrum((1, 0, 2)),
        lambda a: a.transpose(1, 0, 2),
    ),
    "3-D, spectra last": (
        CUBE,
        lambda: make_cube_spectrum((1, 2, 0)),
        lambda a: a.transpose(2, 0, 1),
    ),
    "2-D, transposed": (
        FIBRES,
        lambda: build_spectrum(FIBRES.flux.T, np.array(SHORT), FIBRES.variance.T),
        np.transpose,
    ),
    "frequency": (
        FIBRES,
        lambda: Spectrum(
            FIBRES.flux * u.count,
            spectral_axis=AXIS.to(u.THz, u.spectral()),
            uncertainty=InverseVariance(1 / FIBRES.variance),
        ),
        None,
    ),
    "Spectrum1D": (FIBRES, make_spectrum1d, None),
    "SpectrumCollection": (
        FIBRES,
        lambda: SpectrumCollection.from_spectra(make_spectrum_list()),
        None,
    ),
    "SpectrumList": (FIBRES, lambda: SpectrumList(make_spectrum_list()), None),
    "descending list": (FIBRES, lambda: make_spectrum_list(step=-1), lambda a: a[:, ::-1]),
    "fibre Exposure": (FIBRES, lambda: make_exposure(FIBRES), None),
}


@parametrize_methods()
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_answer(method, name):
    scene, build, arrange = CONTAINERS[name]
    data, inputs = build(), {"uncertainty": CUBE.uncertainty} if "SpectralCube" in name else {}
    before = get_flux(data).copy()
    result = method.run(data, is_sky=scene.is_sky, **inputs)
    assert type(result.clean) is type(result.sky) is type(data)
    assert result.clean is not data
    np.testing.assert_array_equal(get_flux(data), before)
    np.testing.assert_allclose(get_flux(result.clean) + get_flux(result.sky), before, atol=2e-3)
    expected = subtract_scene_sky(scene, method, uncertainty=scene.uncertainty)
    assert (
        compute_rms(
            ((arrange or np.asarray)(get_flux(result.clean)) - expected) / np.sqrt(scene.variance)
        )
        < 0.01
    )


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
def test_cube_keeps_everything_but_its_values(dtype):
    header = CUBE.data.header
    header.update(OBJECT="field <1>", BUNIT="10**(-20)*erg/s/cm**2/Angstrom")
    good = np.random.default_rng(0).random(CUBE.flux.shape) > 0.01
    cube = (
        SpectralCube.read(fits.PrimaryHDU(CUBE.flux.astype(dtype), header))
        .with_mask(good)
        .with_fill_value(-1)
    )
    cube.meta["NOTE"] = "kept"
    clean = sa.subtract_sky(cube)
    assert (clean.unit, clean.meta, clean.fill_value) == (cube.unit, cube.meta, -1)
    assert clean.meta is not cube.meta
    assert [clean.header[key] for key in cube.header] == list(cube.header.values())
    assert (clean.header["SKYAMETH"], "SKYAMETH" in cube.header) == ("ZAPSkySubtractor", False)
    assert clean.wcs.wcs.compare(cube.wcs.wcs)
    assert clean.wcs.wcs.ctype[2] == "AWAV"
    assert clean.spectral_axis.unit == u.AA
    assert clean.unmasked_data[:].dtype == cube.unmasked_data[:].dtype.newbyteorder("=")
    np.testing.assert_array_equal(clean.mask.include(), good)
    assert (
        compute_rms(((get_flux(clean) - subtract_scene_sky(CUBE)) / np.sqrt(CUBE.variance))[~good])
        < 0.2
    )


@pytest.mark.parametrize("unit", [u.nm, u.km / u.s])
def test_cube_with_another_spectral_unit(unit):
    cube = CUBE.data.with_spectral_unit(unit, velocity_convention="optical", rest_value=7800 * u.AA)
    clean = sa.subtract_sky(cube)
    assert np.array_equal(clean.spectral_axis, cube.spectral_axis)
    np.testing.assert_allclose(get_flux(clean), subtract_scene_sky(CUBE), atol=0.01)


def test_cube_in_electrons_or_sliced_or_with_a_lazy_mask():
    header = CUBE.data.header
    header["BUNIT"] = "electrons"
    cube = SpectralCube.read(fits.PrimaryHDU(CUBE.flux, header))
    assert sa.subtract_sky(cube).meta["BUNIT"] == "electrons"
    part = CUBE.data.with_mask(CUBE.data < 900 * u.count)[20:, 2:, 3:-1]
    clean = sa.subtract_sky(part)
    np.testing.assert_array_equal(clean.mask.include(), part.mask.include())
    assert abs(np.nanmean(clean.filled_data[:].value)) < 0.5


@pytest.mark.parametrize("kind", [VarianceUncertainty, StdDevUncertainty, InverseVariance])
def test_spectrum_keeps_everything_but_its_values(kind):
    mask = np.zeros(FIBRES.flux.shape, "i2")
    mask[3, 50:60] = 8
    small = VarianceUncertainty(FIBRES.variance / 1e6, unit=u.Unit("1000 count") ** 2).represent_as(
        kind
    )
    data = Spectrum(
        FIBRES.flux * u.count,
        spectral_axis=AXIS,
        uncertainty=small,
        mask=mask,
        meta={"a": [1]},
        **EXTRAS,
    )
    result = ALL["template"].run(data, is_sky=FIBRES.is_sky)
    clean = result.clean
    assert (clean.unit, clean.meta, clean.rest_value, clean.velocity_convention) == (
        u.count,
        {"a": [1]},
        6563 * u.AA,
        "optical",
    )
    assert clean.meta["a"] is not data.meta["a"]
    assert float(clean.redshift) == pytest.approx(0.1)
    assert clean.wcs.pixel_to_world(3, 2) == data.wcs.pixel_to_world(3, 2)
    assert clean.mask.dtype == mask.dtype
    np.testing.assert_array_equal(clean.mask, mask)
    assert (type(clean.uncertainty), clean.uncertainty.unit) == (kind, data.uncertainty.unit)
    np.testing.assert_array_equal(clean.uncertainty.array, result.uncertainty.array)
    ratio = clean.uncertainty.represent_as(VarianceUncertainty).quantity / (
        FIBRES.variance * u.count**2
    )
    expected = run_scene(FIBRES).uncertainty.array / FIBRES.variance
    assert compute_rms(ratio.to_value(u.one)[4:] - expected[4:]) < 0.01
    assert compute_rms(expected - 1) > 0.02


def test_list_with_mixed_units_and_uncertainties():
    items = make_spectrum_list()
    items[1] = Spectrum(items[1].flux.to(u.Unit("1000 count")), spectral_axis=AXIS.to(u.nm))
    items[2].uncertainty = InverseVariance(1 / FIBRES.variance[2])
    clean = sa.subtract_sky(items, is_sky=FIBRES.is_sky)
    assert [type(s.uncertainty) for s in clean] == [type(s.uncertainty) for s in items]
    assert (clean[1].unit, clean[1].spectral_axis.unit, clean[5].meta) == (
        items[1].unit,
        u.nm,
        {"fibre": 5},
    )
    assert float(clean[5].redshift) == pytest.approx(0.1)
    assert (
        compute_rms(
            (clean[1].flux.to_value(u.count) - subtract_scene_sky(FIBRES)[1])
            / np.sqrt(FIBRES.variance[1])
        )
        < 0.05
    )


def test_no_uncertainty_is_invented():
    assert run_scene(CUBE).uncertainty is None
    bare = build_spectrum(FIBRES.flux, np.array(SHORT))
    assert sa.subtract_sky(bare, is_sky=FIBRES.is_sky).uncertainty is None
    unknown = copy.copy(bare)
    unknown.uncertainty = UnknownUncertainty(np.ones(bare.shape))
    assert np.all(sa.subtract_sky(unknown, is_sky=FIBRES.is_sky).uncertainty.array == 1)


def test_zero_inverse_variance_means_no_data():
    flux, ivar = FIBRES.flux.copy(), 1 / FIBRES.variance
    flux[FIBRES.is_sky, 100] = [1e6] * 6 + list(flux[FIBRES.is_sky, 100][6:])
    ivar[flux == 1e6] = 0
    clean = sa.subtract_sky(
        Spectrum(flux * u.count, spectral_axis=AXIS, uncertainty=InverseVariance(ivar)),
        is_sky=FIBRES.is_sky,
    )
    assert np.all(clean.uncertainty.array[flux == 1e6] == 0)
    assert (
        compute_rms(
            ((get_flux(clean) - FIBRES.source) / np.sqrt(FIBRES.variance))[~FIBRES.is_sky, 100]
        )
        < 1.6
    )


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        (np.ones((20, 5, 5)), {}, "ndarray.*SpectralCube"),
        ("cube.fits", {}, "skyaffiliate.read"),
        ([], {}, "list"),
        (CUBE.data, {"uncertainty": CUBE.variance}, "VarianceUncertainty"),
        (CUBE.data, {"uncertainty": VarianceUncertainty(np.ones((3, 3, 3)))}, r"\(3, 3, 3\)"),
        (CUBE.data, {"uncertainty": StdDevUncertainty(CUBE.variance, unit=u.s)}, "does not suit"),
        (CUBE.data, {"protect": (7700, 7720)}, "with units"),
        (CUBE.data, {"protect": [715, 720] * u.AA}, "outside the data"),
        (CUBE.data, {"protect": [715, 720] * u.km / u.s}, "protect needs"),
        (CUBE.data, {"uncertainty": StdDevUncertainty(5.0)}, r"shape \(\)"),
        (CUBE.data[:4], {}, "at least 8"),
        (Spectrum(FIBRES.flux * u.count, spectral_axis=np.arange(300) * u.pix), {}, "pix"),
    ],
)
def test_invalid_input_gives_a_clear_error(data, inputs, message):
    with pytest.raises(sa.SkySubtractionError, match=message):
        sa.subtract_sky(data, **inputs)


@pytest.mark.parametrize("power", [2, 1, -2])
def test_spectral_cube_as_the_uncertainty(power):
    cube = SpectralCube(CUBE.flux * u.count, CUBE.data.wcs)
    uncertainty = SpectralCube((np.sqrt(CUBE.variance) * u.count) ** power, CUBE.data.wcs)
    method = sa.MedianSkySubtractor()
    actual = method.run(cube, uncertainty=uncertainty).uncertainty.represent_as(VarianceUncertainty)
    expected = method.run(cube, uncertainty=VarianceUncertainty(CUBE.variance)).uncertainty
    np.testing.assert_allclose(actual.array, expected.array, 1e-4)
