"""Each gene's covariance between cell types, estimated over donors and shrunk toward what all genes share."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import gammaln

from bayes_cts.errors import examples

ENOUGH_CELLS = 10
DEFAULT_SD = 0.5  # between donors, in log2, when the reference cannot show it
DEFAULT_CORRELATION = 0.3
_LEAST_VARIANCE = 0.01


def donor_covariance(
    counts: np.ndarray, cells: np.ndarray, profile: np.ndarray, cell_types: pd.Index, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shrunken covariance of log2(CPM + 1), and the part of its diagonal due to counting reads.

    `counts` is gene x type x donor, `cells` is type x donor, and `profile` is gene x type.
    """
    n_types = len(cell_types)
    reads = counts.sum(0)
    weights = _weights(cells, notes)
    total = weights.sum(1, keepdims=True)
    share = weights / np.where(total > 0, total, 1)
    df = np.maximum((weights > 0).sum(1) - 1, 0)
    known = df > 0

    spread = counts * (1e6 / np.maximum(reads, 1))
    np.log2(spread + 1, out=spread)
    spread -= np.einsum("gkd,kd->gk", spread, share)[..., None]
    # Unbiased weighted covariance. As a Gram matrix it stays positive semi-definite when donors lack a type.
    spread *= np.sqrt(share / np.where(known, 1 - (share**2).sum(1), np.inf)[:, None])
    observed = spread @ spread.transpose(0, 2, 1)
    variance = np.einsum("gkk->gk", observed)

    noise = np.zeros_like(profile)
    for k in np.flatnonzero(cells.any(1)):
        used = weights[k] if weights[k].any() else cells[k]
        noise[:, k] = _counting_noise(profile[:, k], reads[k, used > 0], used[used > 0])

    trend = DEFAULT_SD**2 + noise
    correlation = np.full((n_types, n_types), DEFAULT_CORRELATION)
    prior_df = 1.0
    if known.any():
        for k in np.flatnonzero(known):
            trend[:, k] = _trend(profile[:, k], variance[:, k])(profile[:, k])
        beyond_noise = _trend(profile[:, known].ravel(), (variance - noise)[:, known].ravel())
        trend[:, ~known] = beyond_noise(profile[:, ~known]) + noise[:, ~known]
        correlation = _common_correlation(observed, trend, known)
        prior_df = _prior_df(variance[:, known] / trend[:, known], df[known])
    if not known.all():
        instead = "that of the other types at the same expression level"
        if not known.any():
            instead = (
                f"a default: sd {DEFAULT_SD} in log2 plus counting noise, correlation {DEFAULT_CORRELATION}"
            )
        notes.append(
            f"Fewer than two donors have enough cells of {examples(cell_types[~known], 12)}, so their "
            f"variation between donors is {instead}."
        )
    np.fill_diagonal(correlation, 1)

    own, borrowed = np.sqrt(df / (df + prior_df)), np.sqrt(trend * prior_df / (df + prior_df))
    covariance = observed * np.outer(own, own) + correlation * borrowed[:, :, None] * borrowed[:, None, :]
    covariance = (covariance + covariance.transpose(0, 2, 1)) / 2
    return covariance, np.minimum(noise, 0.9 * np.einsum("gkk->gk", covariance))


def _weights(cells: np.ndarray, notes: list[str]) -> np.ndarray:
    """A donor counts less with fewer cells than is usual for the type, and not at all with very few."""
    least = min(ENOUGH_CELLS, np.median(cells[cells > 0]) / 2)
    kept = np.where(cells >= least, cells, 0)
    if few := int(((cells > 0) & (kept == 0)).sum()):
        notes.append(
            f"Donor and cell type pairs with fewer than {np.ceil(least):.0f} cells ({few} of "
            f"{(cells > 0).sum()}) count toward the profile, but not the covariance."
        )
    usual = np.array([np.median(row[row > 0]) if row.any() else 1 for row in kept])
    return np.minimum(kept / usual[:, None], 1)


def _counting_noise(level: np.ndarray, reads: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Variance of log2(CPM + 1) under Poisson sampling alone, averaged over donors with these read totals."""
    grid = np.r_[0, np.geomspace(1e-3, 1, 16)[:-1], np.linspace(1, 20, 77)]
    cpm = (np.exp2(grid) - 1)[:, None]
    expected, one_read = cpm * reads / 1e6, 1e6 / reads
    # Sum over the possible counts where few are expected, and use the delta method elsewhere.
    count, rate = np.arange(80), np.clip(expected, 1e-300, 30)[..., None]
    chance = np.exp(count * np.log(rate) - rate - gammaln(count + 1))
    value = np.log2(1 + one_read[:, None] * count)
    exact = (chance * value**2).sum(-1) - (chance * value).sum(-1) ** 2
    variance = np.where(expected < 30, exact, cpm * one_read / ((cpm + 1) * np.log(2)) ** 2)
    return np.interp(level, grid, np.average(np.maximum(variance, 0), axis=1, weights=weights))


def _trend(level: np.ndarray, variance: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Mean variance as a function of expression level, through bins of at least 50 genes."""
    order = np.argsort(level, kind="stable")
    order = order[level[order] > 0]
    bins = np.array_split(order, np.clip(len(order) // 50, 1, 30)) if len(order) else [np.arange(len(level))]
    centres = [level[genes].mean() for genes in bins]
    means = [max(variance[genes].mean(), _LEAST_VARIANCE) for genes in bins]
    return lambda at: np.interp(at, centres, means)


def _common_correlation(observed: np.ndarray, trend: np.ndarray, known: np.ndarray) -> np.ndarray:
    pooled = (observed / np.sqrt(trend[:, :, None] * trend[:, None, :])).mean(0)
    sd = np.sqrt(np.diag(pooled))
    sd = np.where(known & (sd > 0), sd, np.inf)
    return 0.95 * pooled / np.outer(sd, sd)  # short of 1, so that the target is positive definite


def _prior_df(ratio: np.ndarray, df: np.ndarray) -> float:
    """How many donors the target is worth: more when genes stray from the trend by chance alone.

    An inverse-gamma with d degrees of freedom has a squared coefficient of variation of 2 / (d - 4).
    """
    seen = ratio > 0
    if not seen.any():
        return 50.0
    excess = (ratio**2 / (1 + 2 / df))[seen].mean() / ratio[seen].mean() ** 2 - 1
    return 4 + 2 / max(excess, 2 / 46)
