"""Comparing a bulk with a signature whose units may differ."""

import numpy as np


def pseudocount(signature: np.ndarray) -> float:
    """A level that is low for these genes, whatever their unit."""
    means = signature.mean(1)
    return 0.03 * float(np.median(means[means > 0]))


def typical_ratio(bulk: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each sample's median of bulk / expected, over the genes seen on both sides. Both are gene x sample."""
    seen = (bulk > 0) & (expected > 0)
    ratios = bulk / np.where(seen, expected, np.nan)
    ratios[:, ~seen.any(0)] = 1
    return np.nanmedian(ratios, axis=0)
