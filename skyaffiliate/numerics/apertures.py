"""The variance of a weighted sum of pixels, from the covariance of other pixels."""

import numpy as np
from scipy import fft

MIN_PAIR_FRACTION = 0.05  # of the valid pixels; bounds the weight of a lag that few pairs measure
BATCH_SIZE = 2_000_000  # samples that are transformed at a time


def estimate_sum_variance(
    images: np.ndarray, is_valid: np.ndarray, weights: np.ndarray, max_lag: float = np.inf
) -> np.ndarray:
    """Return the variance that ``sum(weights * image)`` has in each of ``images``.

    It is ``sum_d A(d) C(d)``, where ``A`` is the autocorrelation of the weights, and ``C`` the mean
    product of valid pixels at the lag ``d``. That equals the mean square of such sums at all blank
    positions, but also serves an aperture that fits nowhere between the sources.

    Parameters
    ----------
    images : ndarray, (images, *shape)
        Noise about zero; zero outside ``is_valid``.
    is_valid, weights : ndarray, shape
    max_lag : float
        Pixels that are farther apart count as independent.
    """
    shape = [fft.next_fast_len(2 * size - 1, real=True) for size in weights.shape]

    def autocorrelate(values: np.ndarray) -> np.ndarray:
        return fft.irfftn(np.abs(fft.rfftn(values, shape)) ** 2, shape)

    pair_counts = autocorrelate(is_valid.astype(float)).clip(MIN_PAIR_FRACTION * is_valid.sum())
    lags = np.meshgrid(*(fft.fftfreq(size, 1 / size) for size in shape), indexing="ij")
    kernel = autocorrelate(weights) / pair_counts * (np.linalg.norm(lags, axis=0) <= max_lag)
    # By Parseval's theorem the sum over lags is one over frequencies, of which rfftn has half.
    spectrum = fft.rfftn(kernel).real / kernel.size
    spectrum[..., 1 : (shape[-1] + 1) // 2] *= 2
    axes = tuple(range(1, images.ndim))
    batches = np.array_split(images, min(len(images) * kernel.size // BATCH_SIZE + 1, len(images)))
    powers = (np.abs(fft.rfftn(batch, shape, axes)) ** 2 for batch in batches)
    return np.concatenate([np.sum(power * spectrum, axis=axes) for power in powers])
