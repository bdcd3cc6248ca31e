"""How well the reference explains the bulk, and whether it lacks a cell type."""

import numpy as np
import pandas as pd

from bayes_cts.errors import examples
from bayes_cts.fractions.levels import pseudocount, typical_ratio

_LEAST_CORRELATION, _MOST_RMSE = 0.7, 1.5
_MOST_CANDIDATES, _MOST_GROUPS = 100, 3


def fit_quality(bulk: np.ndarray, expected: np.ndarray) -> pd.DataFrame:
    """Each sample's agreement with its fitted mixture, on the log2 scale. Both are marker x sample."""
    offset = pseudocount(expected)
    observed, fitted = np.log2(bulk / typical_ratio(bulk, expected) + offset), np.log2(expected + offset)
    rmse = np.sqrt(np.square(observed - fitted).mean(0))
    observed, fitted = observed - observed.mean(0), fitted - fitted.mean(0)
    norms = np.linalg.norm(observed, axis=0) * np.linalg.norm(fitted, axis=0)
    correlation = (observed * fitted).sum(0) / np.where(norms > 0, norms, np.inf)
    poor = (correlation < _LEAST_CORRELATION) | (rmse > _MOST_RMSE)
    return pd.DataFrame({"correlation": correlation, "rmse": rmse, "poor_fit": poor})


def poor_fit_notes(quality: pd.DataFrame) -> list[str]:
    poor = quality[quality["poor_fit"]]
    if not len(poor):
        return []
    figures = (
        f"their marker genes are typically {2 ** poor['rmse'].median():.1f}-fold from the fitted mixture "
        f"(correlation {poor['correlation'].median():.2f})"
    )
    if 2 * len(poor) > len(quality):
        return [
            f"The reference fits poorly in {len(poor)} of the {len(quality)} samples: {figures}. Treat the "
            "fractions as rough, and prefer a reference from the same tissue and platform."
        ]
    return [f"The samples {examples(poor.index)} have a poor fit: {figures}. Check their depth and tissue."]


def unexplained_groups(bulk: np.ndarray, expected: np.ndarray, highest: np.ndarray) -> list[np.ndarray]:
    """Groups of genes that exceed every cell type's level, and rise and fall together over the samples.

    Another platform also lifts some genes above every type, but each by a constant factor. The genes of a
    missing type follow its fraction. `bulk` and `expected` are gene x sample; `highest` is each gene's
    level in its highest type.
    """
    n_samples = bulk.shape[1]
    if n_samples < 5:
        return []
    offset = 10 * pseudocount(expected)
    observed = np.log2(bulk / typical_ratio(bulk, expected) + offset)
    excess = np.quantile(observed, 0.75, axis=1) - np.log2(highest + offset)
    genes = np.argsort(-excess)[:_MOST_CANDIDATES]
    residual = observed[genes] - np.log2(expected[genes] + offset)
    usable = (excess[genes] > 1) & (residual.std(1) > 0.4)
    genes, residual = genes[usable], residual[usable]
    tight = max(0.9, np.tanh(4 / np.sqrt(n_samples - 3)))  # few samples correlate by chance

    groups = []
    while len(genes) >= 4 and len(groups) < _MOST_GROUPS:
        correlation = np.corrcoef(residual)
        closeness = np.sort(correlation, axis=1)[:, -4:-1].mean(1)
        if closeness.max() < tight:
            break
        with_centre = correlation[closeness.argmax()]
        groups.append(genes[with_centre > 0.8])
        genes, residual = genes[with_centre < 0.6], residual[with_centre < 0.6]
    return groups


def missing_type_notes(genes: pd.Index, groups: list[np.ndarray]) -> list[str]:
    if not groups:
        return []
    return [
        "The bulk probably holds a cell type or state that the reference lacks. These genes exceed every "
        f"type's level and move together: {'; also '.join(examples(genes[group], 6) for group in groups)}. "
        "Its RNA is counted toward the other types. Add the cells that express these genes to the reference."
    ]
