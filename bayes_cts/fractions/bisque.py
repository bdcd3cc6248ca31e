"""Bisque (Jew et al. 2020): move each gene of the bulk onto the single cells' scale, then least squares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.data.labels import as_labels, match_names
from bayes_cts.errors import InputError, examples
from bayes_cts.fractions.nnls import as_shares, simplex_least_squares


def fit_bisque(signature: np.ndarray, transformed: np.ndarray) -> np.ndarray:
    """Sample x type shares of cells, from the two results of `bisque_inputs`."""
    basis, triangle = np.linalg.qr(signature)
    return np.array([simplex_least_squares(triangle, target) for target in transformed.T @ basis])


def paired_donors(paired: Any, obs: pd.Index, reference: Any) -> pd.Series:
    """The reference's donor for each sample that has one: as declared, or else the donor of the same name."""
    cells = getattr(reference, "donor_cells", None)
    if paired is None:
        return obs[obs.isin([] if cells is None else cells.index)].to_series()
    if cells is None:
        raise InputError("paired= needs a reference made by Reference.from_cells, which knows its donors.")
    if not isinstance(paired, pd.Series | Mapping):
        raise InputError("paired= must map samples to donors, as in {'sample1': 'donor7'}.")
    given = pd.Series(paired).dropna()
    donors = pd.Series(as_labels(given, "paired"), as_labels(given.index, "paired"))
    known = donors[donors.isin(cells.index)]
    if not len(known):
        raise InputError(
            f"No donor in paired ({examples(donors.unique(), 3)}) is in the reference "
            f"({examples(cells.index, 3)}). Make the names agree."
        )
    return known.set_axis(
        obs[match_names(known.index, obs, kind="samples", source="paired", target="the bulk")]
    )


def bisque_inputs(
    reference: Any, bulk: pd.DataFrame, donors: pd.Series | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The signature and the transformed bulk, on the bulk's genes. A gene that cannot be used is NaN."""
    cells = getattr(reference, "donor_cells", None)
    if cells is None or len(cells) < 2 or bulk.shape[1] < 2:
        raise InputError(
            "Bisque needs two or more bulk samples, and a Reference.from_cells with two or more donors. "
            "Use method='icedt', which works with one sample, one donor or a signature alone."
        )
    signature, values = reference.mean_cpm.loc[bulk.index].to_numpy(), bulk.to_numpy()
    pseudobulk = signature @ as_shares(cells.to_numpy()).T
    if donors is None:
        transformed = match_moments(values, pseudobulk)
    else:
        donors = donors[donors.index.isin(bulk.columns) & donors.isin(cells.index)]
        if donors.nunique() < 3:
            raise InputError(
                f"Bisque needs 3 or more paired donors to fit its lines, but has {donors.nunique()}. "
                "Leave out paired=."
            )
        paired_pseudobulk = pseudobulk[:, cells.index.get_indexer(donors)]
        transformed = regress_on_pairs(values, bulk[donors.index].to_numpy(), paired_pseudobulk)
    if (flat := np.isnan(transformed).any(1)).any():
        if (~flat).sum() < 2 * signature.shape[1]:
            raise InputError(
                "Bisque needs markers that vary between samples, and few do. Use method='icedt'."
            )
        notes.append(f"Bisque left out {flat.sum()} markers that do not vary: {examples(bulk.index[flat])}.")
    return signature, transformed


def match_moments(bulk: np.ndarray, pseudobulk: np.ndarray) -> np.ndarray:
    """Give each gene of the bulk the mean and the shrunken spread that it has over the reference's donors.

    Both are gene x sample. A gene that does not vary in the bulk comes back as NaN.
    """
    centre = pseudobulk.mean(1, keepdims=True)
    spread = np.sqrt(np.square(pseudobulk - centre).sum(1, keepdims=True) / (pseudobulk.shape[1] + 1))
    own_spread = np.where(_varies(bulk), bulk.std(1, ddof=1, keepdims=True), np.nan)
    return centre + spread * (bulk - bulk.mean(1, keepdims=True)) / own_spread


def regress_on_pairs(bulk: np.ndarray, paired_bulk: np.ndarray, paired_pseudobulk: np.ndarray) -> np.ndarray:
    """Apply to the bulk each gene's line from bulk to pseudobulk, fitted on donors who have both.

    A gene that does not vary on both sides has no line, and comes back as NaN.
    """
    x_mean, y_mean = paired_bulk.mean(1, keepdims=True), paired_pseudobulk.mean(1, keepdims=True)
    x, y = paired_bulk - x_mean, paired_pseudobulk - y_mean
    usable = _varies(paired_bulk) & _varies(paired_pseudobulk)
    slope = (x * y).sum(1, keepdims=True) / np.where(usable, (x * x).sum(1, keepdims=True), np.nan)
    return y_mean + slope * (bulk - x_mean)


def _varies(values: np.ndarray) -> np.ndarray:
    return np.ptp(values, axis=1, keepdims=True) > 1e-9 * values.max(1, keepdims=True)
