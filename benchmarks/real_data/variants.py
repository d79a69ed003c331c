"""Crops, flips and subsets of an observation. A method should pass on all of them."""

import numpy as np

from .dataset import Dataset

WHOLE = "whole"
SUBSET_FRACTIONS = (0.7, 0.8, 0.9, 0.95, 1)  # of the longest spatial axis, tried in this order
MINIMUM_BLANK_COUNT = 7  # three spectra for added sources and four for the sky


def slice_dataset(dataset, spatial_index, channels):
    """Return the spectra ``spatial_index`` (a slice for each spatial axis) in ``channels``."""
    index = (*spatial_index, channels)

    def slice_array(array, array_index):
        return None if array is None else np.ascontiguousarray(array[array_index])

    return Dataset(
        flux=slice_array(dataset.flux, index),
        wavelength=slice_array(dataset.wavelength, index[-dataset.wavelength.ndim :]),
        variance=slice_array(dataset.variance, index),
        is_blank=slice_array(dataset.is_blank, spatial_index),
        is_sky_fibre=slice_array(dataset.is_sky_fibre, spatial_index),
        throughput=slice_array(dataset.throughput, spatial_index),
    )


def select_channels(dataset, channels):
    return slice_dataset(dataset, (np.s_[:],) * dataset.is_blank.ndim, channels)


def crop_wavelengths(dataset):
    """Keep the channels from 40 to 90 % of the range."""
    channel_count = dataset.flux.shape[-1]
    return select_channels(dataset, np.s_[4 * channel_count // 10 : 9 * channel_count // 10])


def flip_axes(dataset):
    """Reverse the spatial axes and the spectral axis."""
    return slice_dataset(dataset, (np.s_[::-1],) * dataset.is_blank.ndim, np.s_[::-1])


def select_subset(dataset):
    """Keep the contiguous part of the longest spatial axis that has the most blank spectra."""
    is_blank = dataset.is_blank
    axis = int(np.argmax(is_blank.shape))
    blank_counts = np.moveaxis(is_blank, axis, 0).reshape(is_blank.shape[axis], -1).sum(axis=1)
    for fraction in SUBSET_FRACTIONS:
        length = int(fraction * len(blank_counts))
        window_counts = np.convolve(blank_counts, np.ones(length, int), "valid")
        if window_counts.max() >= min(MINIMUM_BLANK_COUNT, is_blank.sum()):
            break
    start = int(np.argmax(window_counts))
    spatial_index = [np.s_[:]] * is_blank.ndim
    spatial_index[axis] = np.s_[start : start + length]
    return slice_dataset(dataset, tuple(spatial_index), np.s_[:])


TRANSFORMS = {"crop": crop_wavelengths, "flip": flip_axes, "subset": select_subset}
VARIANTS = (WHOLE, *TRANSFORMS)


def make_variant(dataset, variant, channels):
    """Return the named ``variant``. All but the whole file are first limited to ``channels``."""
    if variant == WHOLE:
        return dataset
    return TRANSFORMS[variant](select_channels(dataset, channels))
