"""Sequencing depth, the offset of the count models."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.data.fractions import values_by_name
from bayes_cts.errors import InputError, examples, require_choice

DEPTH_METHODS = ("upper_quartile", "total", "median_ratio")


def resolve_depth(
    depth: Any, values: np.ndarray, scale: str, samples: pd.DataFrame, notes: list[str]
) -> np.ndarray:
    """Each sample's depth, from the `depth` argument of a Study."""
    obs = samples.index
    if depth is None:
        if scale != "counts":
            return np.ones(len(obs))
        found = sequencing_depth(values, "upper_quartile")
        if (found > 0).all():
            return found
        notes.append(
            f"The depth is the total count, since the upper quartile is 0 in {examples(obs[~(found > 0)])}."
        )
        return sequencing_depth(values, "total")
    if not isinstance(depth, str):
        found = values_by_name(depth, obs, "depth", "samples", notes)
    elif depth in samples.columns:
        found = pd.to_numeric(samples[depth], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    else:
        require_choice("depth", depth, [*DEPTH_METHODS, *samples.columns])
        found = sequencing_depth(values, depth)
    if (bad := ~(np.isfinite(found) & (found > 0))).any():
        raise InputError(
            f"The depth must be a positive number, but is not for samples {examples(obs[bad])}. "
            "Correct it, or use depth='total'."
        )
    return found


def sequencing_depth(counts: np.ndarray, method: str) -> np.ndarray:
    """Each sample's depth from a gene x sample array. It is 0 where the method has nothing to go on."""
    if method == "total":
        return np.nansum(counts, 0)
    if method == "upper_quartile":
        seen = counts[(counts > 0).any(1)]
        return (np.nanquantile if np.isnan(seen).any() else np.quantile)(seen, 0.75, axis=0)
    logs = np.log(counts[(counts > 0).all(1)])
    if not len(logs):
        return np.zeros(counts.shape[1])
    return np.exp(np.median(logs - logs.mean(1, keepdims=True), axis=0))
