"""Least squares with non-negative coefficients: bMIND's estimator, and the step that others build on."""

import numpy as np
from scipy.optimize import nnls


def fit_nnls(signature: np.ndarray, bulk: np.ndarray) -> np.ndarray:
    """Sample x type shares, from a gene x type signature and gene x sample values."""
    basis, triangle = np.linalg.qr(signature)
    return as_shares(np.array([nnls(triangle, target)[0] for target in bulk.T @ basis]))


def simplex_least_squares(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Minimise |matrix @ p - target| over p >= 0 with sum p = 1."""
    # On the simplex the residual is linear in p with no constant, so its best direction does not depend on
    # the sum. A row of ones only keeps p from 0, and rescaling meets the constraint exactly.
    residuals = matrix - target[:, None]
    residuals = residuals / (np.abs(residuals).max() or 1)
    stacked = np.vstack([residuals, np.ones(matrix.shape[1])])
    solution = nnls(stacked, np.append(np.zeros(len(target)), 1))[0]
    return solution / solution.sum()


def as_shares(amounts: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1. A row of zeros has no shares, and becomes NaN."""
    totals = amounts.sum(-1, keepdims=True)
    return amounts / np.where(totals > 0, totals, np.nan)
