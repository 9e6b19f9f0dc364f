"""Rounds a convolution's weights so that their errors cancel. The idea is from SQuant (Guo et al., 2022).

Neighbouring inputs are alike, and after an activation mostly of one sign. So a filter's output moves with the sum of
its rounding errors, which rounding each weight to the nearest level leaves to chance.
"""

import numpy as np


def balanced(weights: np.ndarray, levels: int) -> np.ndarray:
    """Each filter in whole steps, of which its largest weight has `levels`. No weight moves by a whole step."""
    kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    step = np.abs(kernels).max((1, 2), keepdims=True) / levels
    exact = np.divide(kernels, step, out=np.zeros_like(kernels), where=step > 0)
    by_kernel = _keeping_sums(exact, exact.round())
    by_filter = _keeping_sums(exact.reshape(len(exact), -1), by_kernel.reshape(len(exact), -1))
    return (by_filter.reshape(exact.shape) * step).reshape(weights.shape).astype(weights.dtype)


def _keeping_sums(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Rounds the other way those that are furthest off, until each row's sum is within half a step of the true one."""
    errors = rounded - exact
    excess = errors.sum(-1, keepdims=True).round()
    places = np.argsort(np.argsort(-np.sign(excess) * errors))
    return rounded - np.sign(excess) * (places < np.abs(excess))
