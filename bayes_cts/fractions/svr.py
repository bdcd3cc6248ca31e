"""Linear nu-support-vector regression, the method of CIBERSORT (Newman et al. 2015)."""

import numpy as np

from bayes_cts.fractions.nnls import as_shares

NU_VALUES = (0.25, 0.5, 0.75)


def fit_svr(signature: np.ndarray, bulk: np.ndarray, nu_values: tuple[float, ...] = NU_VALUES) -> np.ndarray:
    """Sample x type shares, from a gene x type signature and gene x sample values."""
    standard = np.ascontiguousarray((signature - signature.mean()) / signature.std(ddof=1))
    return np.array([_fit_sample(standard, values, nu_values) for values in bulk.T])


def _fit_sample(signature: np.ndarray, values: np.ndarray, nu_values: tuple[float, ...]) -> np.ndarray:
    from sklearn.svm import NuSVR

    if np.ptp(values) == 0:
        return np.full(signature.shape[1], np.nan)
    target = (values - values.mean()) / values.std(ddof=1)
    slopes = [NuSVR(kernel="linear", nu=nu, C=1).fit(signature, target).coef_[0] for nu in nu_values]
    shares = as_shares(np.maximum(slopes, 0))
    misfit = np.square(shares @ signature.T - target).sum(1)
    return shares[np.nan_to_num(misfit, nan=np.inf).argmin()]
