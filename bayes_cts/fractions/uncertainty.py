"""The error of estimated fractions, from how far two halves of the markers disagree."""

import numpy as np

# Genes of one pathway or cell state err together, which splitting them at random cannot see. This is
# about the ratio of the real error to the halves' on held-out donors (benchmarks/cell_fractions.py).
CORRELATED_GENES = 1.8
# Added to fractions before taking logs, so that a fraction of 0 has a finite error.
LOG_OFFSET = 0.01
_FEWEST_FOR_BIAS = 5


def split_markers(n_markers: int, n_splits: int, seed: int | None) -> list[np.ndarray]:
    """Masks for both halves of each split. Neighbours, which mark one type about equally well, are parted."""
    rng = np.random.default_rng(seed)
    masks = []
    for _ in range(n_splits):
        flips = np.repeat(rng.integers(2, size=n_markers), 2)[:n_markers]
        first = (np.arange(n_markers) + flips) % 2 == 0
        masks += [first, ~first]
    return masks


def log_error(fractions: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Sample x type sd of the error in log(fraction + LOG_OFFSET).

    `halves` holds the estimate from each mask of `split_markers`.
    """
    halves = np.where(np.isnan(halves), 1 / fractions.shape[1], halves)  # a half that saw nothing
    own = _variance(np.log(halves + LOG_OFFSET))
    # Real errors differ less between samples than the halves suggest.
    spread = CORRELATED_GENES * np.sqrt((own + own.mean(0)) / 2)
    # Halves that both stop at 0 agree, however wrong they are.
    usual = np.sqrt(np.median(_variance(halves), axis=0))
    return np.maximum(spread, np.log1p(usual / (fractions + LOG_OFFSET)))


def _variance(halves: np.ndarray) -> np.ndarray:
    """The variance of the mean of two independent halves, less the part that all samples share."""
    gaps = (halves[::2] - halves[1::2]) / 2
    n_samples = gaps.shape[1]
    if n_samples >= _FEWEST_FOR_BIAS:
        gaps = (gaps - gaps.mean(1, keepdims=True)) * np.sqrt(n_samples / (n_samples - 1))
    return np.square(gaps).mean(0)
