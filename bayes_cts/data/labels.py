"""Names of genes, samples and cell types, and how two lists of them are matched."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.errors import InputError, examples


def as_labels(values: Any, what: str) -> pd.Index:
    """Turn names of any type into text without surrounding spaces. A blank name is an error."""
    if isinstance(values, pd.MultiIndex):
        raise InputError(f"The labels of {what} have several levels. Give one name to each row and column.")
    values = [values] if isinstance(values, str) else values
    names = [_text(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    if "" in names:
        raise InputError(
            f"Name number {names.index('') + 1} in {what} is blank or missing. Name it or remove it. "
            "(pandas reads the name NA as missing: pass the file's path instead.)"
        )
    return pd.Index(names, dtype="str")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def require_unique(labels: pd.Index, what: str) -> None:
    if not labels.is_unique:
        repeated = labels[labels.duplicated()].unique()
        raise InputError(f"These {what} appear more than once: {examples(repeated)}. Rename or remove them.")


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _as_r_writes(name: str) -> str:
    """What R's make.names does to a name, ignoring case."""
    name = name if re.match(r"[^\W\d_]|\.(?!\d)", name) else "X" + name
    return re.sub(r"[^\w.]", ".", name).casefold()


def _pair(wanted: pd.Index, given: pd.Index, keys: Iterable[Callable[[str], str]]) -> np.ndarray:
    """Position in `given` of each wanted name, or -1. A looser key pairs only names that it leaves unique."""
    found = given.get_indexer(wanted)
    for key in keys:
        if (found >= 0).all():
            break
        left, right = np.flatnonzero(found < 0), np.setdiff1d(np.arange(len(given)), found)
        left_keys, right_keys = (
            [key(n) for n in wanted[left].tolist()],
            [key(n) for n in given[right].tolist()],
        )
        on_left, on_right, place = Counter(left_keys), Counter(right_keys), dict(zip(right_keys, right))
        found[left] = [place[k] if on_left[k] == on_right[k] == 1 else -1 for k in left_keys]
    return found


def pair_names(wanted: pd.Index, given: pd.Index) -> np.ndarray:
    """Position in `given` of each wanted name, or -1, allowing for letter case and R's rewriting."""
    return _pair(wanted, given, [_folded, _as_r_writes])


def match_names(
    wanted: pd.Index, given: pd.Index, *, kind: str, source: str, target: str, notes: list[str] | None = None
) -> np.ndarray:
    """Find every wanted name among the given ones, and return its position there.

    `kind` ("samples"), `source` (where `wanted` is from) and `target` (where `given` is from) word the
    error. Inexact matches and unused names are added to `notes`.
    """
    if wanted.equals(given):
        return np.arange(len(given))
    require_unique(given, f"{kind} in {target}")
    found = pair_names(wanted, given)
    unused = given.delete(found[found >= 0])
    if (found < 0).any():
        raise InputError(
            f"{(found < 0).sum()} of the {len(wanted)} {kind} in {source} are not in {target}: "
            f"{examples(wanted[found < 0])}. "
            + (f"Only in {target}: " if len(unused) else f"In {target}: ")
            + f"{examples(unused if len(unused) else given)}. Make the names agree, or remove those {kind}."
        )
    if notes is not None:
        if loose := [f"{a} = {b}" for a, b in zip(wanted.tolist(), given[found].tolist()) if a != b]:
            notes.append(
                f"Matched {len(loose)} {kind} in {source} to {target} despite letter case or R's "
                f"rewriting of names: {examples(loose, 3)}."
            )
        if len(unused):
            notes.append(
                f"Left out {len(unused)} {kind} in {target}, absent from {source}: {examples(unused)}."
            )
    return found


def match_genes(
    genes: pd.Index,
    others: pd.Index,
    *,
    least: int = 1,
    names: tuple[str, str] = ("the bulk", "the reference"),
) -> pd.Index:
    """Return the genes on both sides, in the order of `genes`. Fewer than `least` is an error."""
    shared = genes[genes.isin(others)]
    if len(shared) < least:
        only, other_only = genes[~genes.isin(others)], others[~others.isin(genes)]
        raise InputError(
            f"Only {len(shared)} genes are in both {names[0]} ({len(genes)} genes) and {names[1]} "
            f"({len(others)} genes); at least {least} are needed. Only in {names[0]}: {examples(only, 3)}. "
            f"Only in {names[1]}: {examples(other_only, 3)}. {_gene_hint(only, other_only)}"
        )
    return shared


def _gene_hint(left: pd.Index, right: pd.Index) -> str:
    if len(left) and len(right):
        if len({bool(np.mean(side.str.match(r"ENS[A-Z]*G\d")) > 0.5) for side in (left, right)}) == 2:
            return "One side has Ensembl ids and the other has symbols: convert one of them."
        bare_left, bare_right = (side.str.replace(r"\.\d+$", "", regex=True) for side in (left, right))
        if bare_left.isin(bare_right).any():
            return "The ids differ in their version suffix (such as .12): remove it on both sides."
        if left.str.upper().isin(right.str.upper()).any():
            return "The names differ in letter case: check that both sides are from one species."
    return "Use the same kind of gene id on both sides, with genes in rows."


def merged_names(cell_types: pd.Index, mapping: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return the old type x new type table of zeros and ones that `{"new": ["old", ...]}` describes."""
    renamed: dict[str, str] = {}
    for new, members in mapping.items():
        for old in as_labels(members, "the types to merge"):
            if old not in cell_types:
                raise InputError(f"Cannot merge {old!r}: the cell types are {examples(cell_types, 30)}.")
            if old in renamed:
                raise InputError(f"The cell type {old!r} is listed twice. Merge it into one new type.")
            renamed[old] = str(new)
    if clash := [new for new in renamed.values() if new in cell_types and new not in renamed]:
        raise InputError(f"{clash[0]!r} is already a cell type. List it among the types to merge, or rename.")
    codes, names = pd.factorize(pd.Index([renamed.get(old, old) for old in cell_types]))
    return pd.DataFrame(np.eye(len(names))[codes], cell_types, names)
