"""Exact running medians of many spectra."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage


def compute_running_median(x: np.ndarray, width: int) -> np.ndarray:
    """Return the running median of each row, mirrored at the ends."""
    # SciPy's fast algorithm is for one dimension, so the rows are concatenated.
    width = min(width, 2 * x.shape[1])
    padded = np.pad(np.ascontiguousarray(x), ((0, 0), (width // 2, width // 2)), "symmetric")
    out = ndimage.median_filter(padded.ravel(), width).reshape(padded.shape)
    return out[:, width // 2 : width // 2 + x.shape[1]]


def compute_weighted_running_median(x: np.ndarray, weights: np.ndarray, width: int) -> np.ndarray:
    """Return the running weighted median of each row, with one weight for each channel.

    That is the smallest value in the window at which the cumulative weight reaches
    half of the total. Windows are cut short at the ends.
    """
    # Outputs are taken in runs, which share one sort of all the samples under their windows.
    # The sorted samples are cut into groups. Running totals find the group that holds the
    # median, and only that group is searched.
    channel_count = x.shape[1]
    run_length = max(width, 8)
    group_size = int(np.ceil(np.sqrt(run_length + width - 1)))
    run_count = -(-channel_count // run_length)
    span = group_size * group_size
    pad = (width // 2, (run_count - 1) * run_length + span - channel_count - width // 2)
    run_weights = sliding_window_view(np.pad(weights.astype(float), pad), span)[::run_length]
    # Integer weights keep the running totals exact.
    integer_weights = np.ceil(
        run_weights * (2**29 / np.maximum(run_weights.sum(axis=1, keepdims=True), 1e-300))
    ).astype(np.int32)
    out = np.empty((len(x), run_count, run_length), x.dtype)
    batch_size = max(2**18 // (run_count * group_size), 1)
    for first in range(0, len(x), batch_size):
        rows = np.pad(
            np.ascontiguousarray(x[first : first + batch_size], np.float32), ((0, 0), pad)
        )
        values = sliding_window_view(rows, span, axis=1)[:, ::run_length].reshape(-1, span)
        medians = _compute_run_medians(values, integer_weights, group_size, run_length, width)
        out[first : first + batch_size] = medians.T.reshape(-1, run_count, run_length)
    return out.reshape(len(x), -1)[:, :channel_count]


def _compute_run_medians(
    values: np.ndarray, weights: np.ndarray, group_size: int, run_length: int, width: int
) -> np.ndarray:
    """Return (outputs, runs) medians; the rows of ``weights`` repeat down those of ``values``."""
    run_count, span = values.shape
    # Sorting each value with its position in the low bits is much faster than argsort.
    bits = values.view(np.int32)
    order = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(span)
    order.sort(axis=1)
    order &= 0xFFFFFFFF
    runs = np.arange(run_count)
    positions = order.astype(np.int16).reshape(run_count * group_size, group_size)
    order += (runs * span)[:, None]
    sample_weights = np.tile(weights, (run_count // len(weights), 1))
    sorted_weights = sample_weights.take(order).reshape(run_count * group_size, group_size)
    group = np.empty(run_count * span, np.uint8)
    group[order] = np.arange(span, dtype=np.uint16) // group_size
    group = np.ascontiguousarray(group.reshape(run_count, span).T)
    sample_weights = np.ascontiguousarray(sample_weights.T)

    # Slide the window, and update the weight of each group as samples enter and leave it.
    group_weights = np.zeros((group_size, run_count), np.int32)
    cumulative = np.zeros((group_size + 1, run_count), np.int32)
    flat_group_weights = group_weights.ravel()
    median_ranks = np.empty((run_length, run_count), np.intp)
    for last in range(run_length + width - 1):
        np.add.at(flat_group_weights, group[last] * np.intp(run_count) + runs, sample_weights[last])
        if (first := last - width + 1) < 0:
            continue
        # Find the group in which the cumulative weight reaches half of the total.
        for j in range(group_size):
            np.add(cumulative[j], group_weights[j], out=cumulative[j + 1])
        half = (cumulative[-1] + 1) >> 1
        median_group = (
            (cumulative[1:] < half).view(np.uint8).sum(axis=0, dtype=np.uint8).astype(np.intp)
        )
        remaining_weight = half - cumulative.take(median_group * run_count + runs)
        # Search that group, counting only its samples within the window.
        median_group += runs * group_size
        totals = sorted_weights.take(median_group, axis=0)
        totals *= (positions.take(median_group, axis=0) - np.int16(first)).view(np.uint16) < width
        totals = np.ascontiguousarray(totals.T)
        for j in range(1, group_size):
            totals[j] += totals[j - 1]
        median_ranks[first] = median_group * group_size + (totals < remaining_weight).view(
            np.uint8
        ).sum(axis=0, dtype=np.uint8)
        np.subtract.at(
            flat_group_weights, group[first] * np.intp(run_count) + runs, sample_weights[first]
        )
    return values.take(order.take(median_ranks))
