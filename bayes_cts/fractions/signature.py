"""A bulk and a reference, brought onto the same genes and a linear scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.data.bulk import read_bulk
from bayes_cts.data.labels import match_genes
from bayes_cts.data.reference import Reference
from bayes_cts.data.scale import check_scale, to_linear
from bayes_cts.errors import InputError, examples

# A table with more genes is a whole profile, and one with fewer a ready-made choice of markers.
WHOLE_PROFILE = 3000
_LOGS_STAY_BELOW = 25


@dataclass(frozen=True)
class Signature:
    """Gene x type levels on the genes that the bulk shares."""

    levels: pd.DataFrame
    is_profile: bool  # markers have yet to be chosen, and each column sums to a million
    variance: np.ndarray | None = None  # gene x type, between donors, in log2 units
    cell_sizes: np.ndarray | None = None  # reads a cell, of these genes


def read_linear_bulk(bulk: Any, scale: str, notes: list[str]) -> pd.DataFrame:
    values = read_bulk(bulk, scale=scale, notes=notes)
    check_scale(values, scale, notes=notes)
    return to_linear(values, scale)


def read_signature(source: Any, notes: list[str]) -> pd.DataFrame:
    """Read and check a gene x type table of linear values."""
    table = read_bulk(source, what="the signature", notes=notes)
    values = table.to_numpy()
    if values.shape[1] > len(values):
        raise InputError(
            "The signature looks transposed: it must have a row for each gene. Transpose it (.T)."
        )
    if (bad := ~np.isfinite(values).all(1)).any():
        raise InputError(
            f"The signature has missing values for {examples(table.index[bad])}. Remove those genes."
        )
    if values.min() < 0 or values.max() < _LOGS_STAY_BELOW:
        raise InputError(
            "The signature must hold linear values such as CPM or TPM, but these run from "
            f"{values.min():.3g} to {values.max():.3g}, like logs. If they are log2(x + 1), pass "
            "2**signature - 1."
        )
    return table


def shared_genes(bulk: pd.DataFrame, levels: pd.DataFrame, notes: list[str]) -> pd.Index:
    """The genes of the reference that have a value in every sample."""
    if levels.shape[1] < 2:
        raise InputError(
            f"Fractions need two or more cell types, but the reference has only {examples(levels)}."
        )
    if bulk.columns.isin(levels.index).sum() > bulk.index.isin(levels.index).sum():
        raise InputError("The bulk looks transposed: it must have a row for each gene. Transpose it (.T).")
    # A few shared names among thousands mean that the two sides use different kinds of id.
    least = max(2 * levels.shape[1], min(len(bulk), len(levels)) // 10)
    genes = match_genes(levels.index, bulk.index, least=least, names=("the reference", "the bulk"))
    gaps = bulk.loc[genes].isna()
    if (incomplete := gaps.any(axis=1).to_numpy()).any():
        if (~incomplete).sum() < least:
            raise InputError(
                f"Only {(~incomplete).sum()} of the reference's genes have a value in every sample. Most "
                f"gaps are in {examples(gaps.sum().nlargest(3).index)}. Fill them in, or remove those "
                "samples."
            )
        notes.append(
            f"The fractions do not use {incomplete.sum()} genes with missing values: "
            f"{examples(genes[incomplete])}."
        )
    return genes[~incomplete]


def signature_on(reference: Reference | pd.DataFrame, genes: pd.Index) -> Signature:
    if isinstance(reference, pd.DataFrame):
        whole, variance, sizes = reference, None, None
        is_profile = len(whole) > WHOLE_PROFILE
    else:
        whole, variance, sizes = (
            to_linear(reference.profile, "log2"),
            reference.covariance,
            reference.cell_sizes,
        )
        # Single cells give a profile however few their genes; a ready-made table may be just markers.
        is_profile = sizes is not None or len(whole) > WHOLE_PROFILE
    levels = whole.loc[genes]
    if (empty := levels.sum() == 0).any():
        raise InputError(
            f"The reference's {examples(levels.columns[empty])} are zero for every gene that the bulk has. "
            "Remove those cell types."
        )
    return Signature(
        per_million(levels) if is_profile else levels,
        is_profile,
        None if variance is None else np.einsum("gkk->gk", variance)[whole.index.get_indexer(genes)],
        None if sizes is None else (sizes * levels.sum() / whole.sum()).to_numpy(),
    )


def per_million(table: pd.DataFrame) -> pd.DataFrame:
    return table * (1e6 / table.sum())


def require_distinct(signature: pd.DataFrame, notes: list[str]) -> None:
    """Refuse cell types that the markers cannot tell apart, and note those that they barely can."""
    values, types = signature.to_numpy(), signature.columns
    if len(values) < 2 * len(types):
        raise InputError(
            f"Only {len(values)} marker genes are left for {len(types)} cell types; at least "
            f"{2 * len(types)} are needed. Give more markers, or exclude fewer genes."
        )
    norms = np.linalg.norm(values, axis=0)
    _, singular, directions = np.linalg.svd(values / np.where(norms > 0, norms, 1), full_matrices=False)
    remedy = "Merge them (Reference.merge_types), or remove one."
    if singular[-1] < 1e-6 * singular[0]:
        raise InputError(
            f"The markers cannot tell apart {examples(types[np.abs(directions[-1]) > 1e-3], 10)}: one's "
            f"profile follows from the others'. {remedy}"
        )
    logs = np.log2(values + 0.01 * values.mean())
    differing = (np.abs(logs[:, :, None] - logs[:, None, :]) > 1).sum(0)
    alike = np.argwhere(np.triu(differing < min(5, len(values) / len(types)), 1))
    if len(alike):
        pairs = examples(f"{types[a]} and {types[b]}" for a, b in alike)
        notes.append(
            f"Hardly any marker differs two-fold between {pairs}, so their split is unreliable. {remedy}"
        )
