"""ICeD-T (Wilson et al. 2020): log-normal errors, with a wider class for genes that defy the signature.

All samples take their EM steps together. The step for the fractions is one of Fisher scoring.
"""

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, logit

from bayes_cts.fractions.levels import pseudocount, typical_ratio
from bayes_cts.fractions.nnls import as_shares, fit_nnls, simplex_least_squares

FLOOR = 1e-4
_TOLERANCE = 2e-5
_MOST_ROUNDS = 1000
_LEAST_VARIANCE = 1e-8  # data without noise would divide by zero


def fit_icedt(signature: np.ndarray, bulk: np.ndarray, *, same_units: bool = False) -> np.ndarray:
    """Sample x type shares, from a gene x type signature and gene x sample values.

    With `same_units` the model is R's: the weights sum to 1 on the values as given. Otherwise each sample
    has a free scale, and a pseudocount keeps genes with few reads from dominating the logs.
    """
    weight = 1 / np.sqrt(signature.mean(1, keepdims=True) + pseudocount(signature))
    shares = as_shares(np.nan_to_num(fit_nnls(weight * signature, weight * bulk)) + 0.1 / signature.shape[1])
    offset = 1e-5
    if not same_units:
        bulk = bulk / typical_ratio(bulk, signature @ shares.T)
        offset = pseudocount(signature)
    signature, observed = signature + offset, np.log(bulk.T + offset)
    distance = np.abs(observed - np.log(shares @ signature.T))
    consistent = (distance <= np.quantile(distance, 0.75, axis=1, keepdims=True)).astype(float)
    products = (signature[:, :, None] * signature[:, None, :]).reshape(len(signature), -1)

    active = np.arange(len(shares))
    for _ in range(_MOST_ROUNDS):
        old = shares[active]
        shares[active], consistent[active] = _em_round(
            signature, products, observed[active], old, consistent[active], same_units
        )
        active = active[np.abs(shares[active] - old).max(1) > _TOLERANCE]
        if not len(active):
            break
    return as_shares(shares)


def _em_round(
    signature: np.ndarray,
    products: np.ndarray,
    observed: np.ndarray,
    shares: np.ndarray,
    consistent: np.ndarray,
    same_units: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """New shares, and each gene's new probability of being consistent. Arrays are sample x gene."""
    mean = shares @ signature.T
    residual = observed - np.log(mean)
    narrow, wide = _variance(residual, consistent), _variance(residual, 1 - consistent)
    prior = logit(np.clip(consistent.mean(1, keepdims=True), 1e-9, 1 - 1e-9))
    consistent = expit(prior + _log_density(residual, narrow) - _log_density(residual, wide))

    # Both classes have the same mean on the linear scale, which shifts the log by half their variance.
    precision = consistent / narrow + (1 - consistent) / wide
    goal = observed + 0.5 / precision
    misfit = goal - np.log(mean)
    information = ((precision / mean**2) @ products).reshape(len(shares), *2 * shares.shape[1:])
    score = (precision * misfit / mean) @ signature
    step = _scoring_target(information, score, shares, same_units) - shares

    loss, rows = (precision * misfit**2).sum(1), np.arange(len(shares))
    for _ in range(20):
        trial = goal[rows] - np.log((shares[rows] + step[rows]) @ signature.T)
        rows = rows[(precision[rows] * trial**2).sum(1) > loss[rows] * (1 + 1e-12)]
        if not len(rows):
            break
        step[rows] /= 2
    return shares + step, consistent


def _scoring_target(
    information: np.ndarray, score: np.ndarray, shares: np.ndarray, same_units: bool
) -> np.ndarray:
    """The best shares under a quadratic approximation, with none below the floor."""
    n_types = shares.shape[1]
    ridge = 1e-10 * information * np.eye(n_types)
    lower = np.linalg.cholesky(information + ridge)
    upper = lower.transpose(0, 2, 1)
    targets = (upper @ (shares - FLOOR)[..., None] + np.linalg.solve(lower, score[..., None]))[..., 0]
    if same_units:
        spare = 1 - n_types * FLOOR
        return FLOOR + spare * np.array([simplex_least_squares(a * spare, b) for a, b in zip(upper, targets)])
    # Most samples end with the same types at the floor as before, which one batch of equations confirms.
    free, pull = shares > 1.001 * FLOOR, np.matvec(lower, targets)
    system = np.where(free[:, None] & free[..., None], information + ridge, np.eye(n_types))
    best = np.linalg.solve(system, (pull * free)[..., None])[..., 0]
    wrong = np.where(free, best < 0, pull > np.matvec(information, best)).any(1)
    for sample in np.flatnonzero(wrong):
        best[sample] = nnls(upper[sample], targets[sample])[0]
    return FLOOR + best


def _variance(residual: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The s that maximises the weighted likelihood of residual ~ Normal(-s / 2, s)."""
    squares = (weights * residual**2).sum(1, keepdims=True) / (weights.sum(1, keepdims=True) + 1e-12)
    return np.maximum(2 * (np.sqrt(1 + squares) - 1), _LEAST_VARIANCE)


def _log_density(residual: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -0.5 * (np.log(variance) + (residual + variance / 2) ** 2 / variance)
