"""How well each pattern of change, at each size, explains one gene.

A pattern is a direction over the cell types, such as "only B cells" or "all alike". Along each, the
effects are held at a few sizes and every other parameter is integrated out by Laplace's method at its
own mode. One normal summary of the gene, reused for all patterns, would be cheaper, but its errors
differ between patterns and are learned as if they were signal.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
from scipy.interpolate import CubicSpline

from bayes_cts.inference.compile import CompiledModel, GeneData

#: Typical sizes of a change, in log2. Each stands for a narrow spread of sizes, of either sign.
SIZES = np.geomspace(0.12, 6, 19)
_KNOTS = np.array([0.4, 1.0, 1.8, 3.0, 4.6, 7.0])
_GRID = np.geomspace(0.06, 7, 150)
# A size this far below the best one seen, in log likelihood, adds nothing.
_HOPELESS = 12.0


def change_patterns(mean_fractions: np.ndarray) -> np.ndarray:
    """Pattern x type: one type, all types, all but one, and pairs of the three commonest.

    "All but one" keeps a rare type from being carried along by "all" when the data cannot tell.
    """
    single = np.eye(len(mean_fractions))
    common = single[np.argsort(-mean_fractions, kind="stable")[:3]]
    pairs = [first + sign * second for first, second in combinations(common, 2) for sign in (1, -1)]
    patterns = np.vstack([single, np.ones(len(single)), 1 - single, *pairs])
    return np.unique(patterns[patterns.any(1)], axis=0)


@dataclass(frozen=True)
class Evidence:
    log_factors: np.ndarray  # pattern x size: the log Bayes factor against no change
    mean_changes: np.ndarray  # pattern x size: the posterior mean of the signed size
    errors: np.ndarray  # the standard error of each pattern's size, near no change
    log_factor_free: float  # for the model's own prior, in which each type changes independently


def weigh_patterns(
    compiled: CompiledModel,
    constraints: np.ndarray,
    patterns: np.ndarray,
    data: GeneData,
    prior_covariance: np.ndarray,
) -> Evidence | None:
    """`constraints` take a point to each type's change, whose prior is normal around 0. None if a search fails."""
    laplace = compiled.laplace(data, sheared=False)
    if not laplace.found:
        return None
    null, log_null = laplace.restrict(constraints).climb(np.zeros(len(constraints)))
    if not np.isfinite(log_null):
        return None
    # The ratio of prior to posterior density at no change (Savage and Dickey).
    log_dets = np.linalg.slogdet([constraints @ laplace.covariance @ constraints.T, prior_covariance])[1]
    free = laplace.log_density - log_null + (log_dets[0] - log_dets[1]) / 2

    prior_costs = (
        np.vecdot(patterns, np.linalg.solve(prior_covariance, patterns.T).T)[:, None] * _KNOTS**2 / 2
    )
    offsets = np.tile(prior_costs, (2, 1)) - log_null
    rays = null.trace(np.vstack([patterns, -patterns]), _KNOTS, offsets, _HOPELESS)
    ups, downs = rays.reshape(2, len(patterns), -1)
    knots = np.hstack([downs[:, ::-1], np.zeros((len(patterns), 1)), ups])
    curves = np.array([_interpolate(row) for row in knots])

    top = curves.max(1, keepdims=True).clip(0)
    below, above = np.exp(curves - top).reshape(len(patterns), 2, -1).transpose(1, 0, 2)
    totals = (above + below) @ _size_spreads() + 1e-300
    curvatures = -(ups[:, 0] + downs[:, 0]) / _KNOTS[0] ** 2
    errors = 1 / np.sqrt(np.fmax(curvatures, 1e-4))
    return Evidence(
        np.log(totals / 2) + top, (above - below) * _GRID @ _size_spreads() / totals, errors, free
    )


def _interpolate(knots: np.ndarray) -> np.ndarray:
    """The log likelihood on both halves of the grid; -inf beyond the last size that was tried."""
    known = np.isfinite(knots)
    return np.nan_to_num(_spline_weights(tuple(known)) @ knots[known], nan=-np.inf)


@cache
def _spline_weights(known: tuple[bool, ...]) -> np.ndarray:
    positions = np.r_[-_KNOTS[::-1], 0, _KNOTS][list(known)]
    if len(positions) < 2:
        return np.full((2 * len(_GRID), 1), np.nan)
    return CubicSpline(positions, np.eye(len(positions)), extrapolate=False)(np.r_[-_GRID, _GRID])


@cache
def _size_spreads() -> np.ndarray:
    """Grid point x size. Neighbouring sizes overlap, so that any smooth distribution can be made of them."""
    weights = np.exp(-0.5 * (np.log(_GRID[:, None] / SIZES) / np.log(SIZES[1] / SIZES[0]) / 0.6) ** 2)
    return weights / weights.sum(0)
