"""Formulas: from `"~ condition + age"` and a sample table to centred columns and named contrasts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, model_matrix
from formulaic.errors import FormulaicError
from scipy.linalg import block_diag

from bayes_cts.data.labels import words_among_numbers
from bayes_cts.errors import InputError, examples, require_choice

type Levels = Sequence[Any] | Mapping[Any, float]

_MOST_NUMBERED_GROUPS = 8
CONTROL_NAMES = (
    *("control", "controls", "ctrl", "ctl", "healthy", "normal", "unaffected"),
    *("untreated", "vehicle", "placebo", "wt", "wildtype", "wild type", "baseline"),
)


@dataclass(frozen=True)
class Factor:
    """One variable of a formula: a set of groups (`levels`), or numbers."""

    name: str
    values: np.ndarray  # sample x column, coded
    columns: list[str]
    levels: list[str] | None = None
    centre: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0

    def code(self, value: object) -> np.ndarray:
        if self.levels is None:
            return (np.full(len(self.columns), value, dtype=float) - self.centre) / self.scale
        require_choice(f"A level of {self.name}", str(value), self.levels)
        return (np.array(self.levels[1:]) == str(value)) - 1 / len(self.levels)

    @property
    def prior_covariance(self) -> np.ndarray:
        """Gives unit variance to the difference of any two levels, or to a change of two sd."""
        identity = np.eye(len(self.columns))
        return identity / 4 if self.levels is None else (identity + 1) / 2

    def contrasts(self, levels: Levels | None) -> dict[str, np.ndarray]:
        steps = np.eye(len(self.columns))
        if self.levels is None:
            if levels is not None:
                raise InputError(f"{self.name} is numeric, so it has no levels to compare.")
            return {f"per unit of {name}": steps[j] / self.scale for j, name in enumerate(self.columns)}
        if levels is None:
            return {f"{level} vs {self.levels[0]}": step for level, step in zip(self.levels[1:], steps)}
        if isinstance(levels, Mapping):
            weights = {str(level): float(weight) for level, weight in levels.items()}
            label = " ".join(f"{weight:+g} x {level}" for level, weight in weights.items())
        elif isinstance(levels, str) or len(levels) != 2:
            raise InputError(f"Give a contrast as two levels, such as {(self.levels[1], self.levels[0])}.")
        else:
            weights, label = {str(levels[0]): 1.0, str(levels[1]): -1.0}, f"{levels[0]} vs {levels[1]}"
        if abs(sum(weights.values())) > 1e-9 or not any(weights.values()):
            raise InputError(f"The contrast {label!r} needs different levels, with weights that sum to 0.")
        return {label: np.sum([weight * self.code(level) for level, weight in weights.items()], axis=0)}


class Design:
    """The columns of a formula, without its intercept.

    Numbers are centred and divided by their sd. A group has a column for each level but the
    baseline, centred so that the intercept is the mean of the levels. A coefficient is therefore
    the difference from the baseline, averaged over the levels of whatever it interacts with.

    The baseline is the one in `baseline`, else a Categorical's first level, else a level named
    like a control (`CONTROL_NAMES`), else the first in sorted order.

    Code that may be reading a saved result is `lenient`, so that every such result opens.
    """

    def __init__(
        self,
        formula: str | None,
        samples: pd.DataFrame,
        *,
        name: str = "the formula",
        baseline: Mapping[str, Any] | None = None,
        lenient: bool = False,
    ) -> None:
        self.formula, self.name = formula, name
        self.terms = {":".join(factors): factors for factors in _parse(formula, samples, name)}
        names = dict.fromkeys(factor for factors in self.terms.values() for factor in factors)
        self.factors = {factor: _evaluate(factor, samples, name, baseline or {}) for factor in names}
        self._text_columns = [name for name in names if name in samples and samples[name].dtype == "str"]
        if not lenient:
            self.require_intact_numbers()

        self.columns: list[str] = []
        self._column_terms: list[str] = []
        blocks, covariances = [np.empty((len(samples), 0))], [np.empty((0, 0))]
        for term, names in self.terms.items():
            factors = [self.factors[factor] for factor in names]
            labels = [":".join(parts) for parts in product(*(factor.columns for factor in factors))]
            self.columns += labels
            self._column_terms += [term] * len(labels)
            blocks.append(reduce(row_products, (factor.values for factor in factors)))
            covariances.append(_kronecker(factor.prior_covariance for factor in factors))
        self.matrix = np.hstack(blocks)
        self.prior_covariance = block_diag(*covariances)

    def require_intact_numbers(self) -> None:
        """Refuse a measurement that one stray word has turned into a group for each value."""
        for name in self._text_columns:
            levels = self.factors[name].levels or []
            if len(levels) > _MOST_NUMBERED_GROUPS and (words := words_among_numbers(levels)):
                quoted = name if name.isidentifier() else f"`{name}`"
                raise InputError(
                    f"{name!r}, used in {self.name}, is mostly numbers but also holds {examples(words)}. "
                    f"Correct those values. If its values are groups, write C({quoted})."
                )

    def find_term(self, term: str) -> str:
        """The term as the formula spells it: `dose` also finds `C(dose)`."""
        if term in self.terms:
            return term
        wanted = sorted(_column_name(part.strip()) for part in term.split(":"))
        for name, factors in self.terms.items():
            if wanted == sorted(map(_column_name, factors)):
                return name
        raise InputError(f"{term!r} is not a term of {self.name}, which has: {examples(self.terms, 20)}.")

    def columns_of(self, term: str) -> np.ndarray:
        return np.flatnonzero(np.array(self._column_terms) == self.find_term(term))

    def contrasts(
        self, term: str, levels: Levels | None = None, at: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """Weights over the columns for each named comparison that `term` makes.

        `levels` is a pair such as `("case", "control")`, or a weight for each level; for an
        interaction it applies to the first variable. `at` fixes variables that the term interacts with.
        """
        names = self.terms[self.find_term(term)]
        fixed = {self.find_term(factor): value for factor, value in (at or {}).items()}
        if overlap := set(fixed) & set(names):
            raise InputError(f"at= cannot fix {examples(overlap)}, which is being compared.")
        codes = {factor: self.factors[factor].code(value) for factor, value in fixed.items()}
        suffix = "".join(f" at {factor} = {value}" for factor, value in fixed.items())
        steps = [self.factors[name].contrasts(levels if name == names[0] else None) for name in names]

        found = {}
        for choice in product(*(step.items() for step in steps)):
            labels, vectors = zip(*choice)
            parts = codes | dict(zip(names, vectors))
            weights = np.zeros(len(self.columns))
            for other, factors in self.terms.items():
                if set(names) <= set(factors) <= set(parts):
                    weights[self.columns_of(other)] = _kronecker(parts[factor] for factor in factors)
            label = labels[0] if len(labels) == 1 else " x ".join(f"({label})" for label in labels)
            found[label + suffix] = weights
        return found


def row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Every column of `left` times every column of `right`; the right one's index runs fastest."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])


def mixture_design(fractions: np.ndarray, cell: Design, bulk: Design) -> np.ndarray:
    """The linear model's columns: fractions, then cell term x fraction, then bulk terms."""
    return np.hstack([fractions, row_products(cell.matrix, fractions), bulk.matrix])


def require_identified(fractions: pd.DataFrame, cell: Design, bulk: Design) -> None:
    """Refuse a design whose means these samples cannot tell apart."""
    types = list(fractions.columns)
    labels = [f"the fraction of {kind}" for kind in types]
    labels += [f"{column} in {kind}" for column in cell.columns for kind in types] + bulk.columns
    if len(labels) >= len(fractions):
        cell.require_intact_numbers()
        bulk.require_intact_numbers()
        raise InputError(
            f"The design is not identified: it has {len(labels)} mean parameters ({len(types)} cell types x "
            f"{1 + len(cell.columns)}, and {len(bulk.columns)} for bulk_effects) and a variance, but only "
            f"{len(fractions)} samples. Merge cell types (Study.merge_types) or use fewer terms."
        )
    covariates = np.hstack([np.ones((len(fractions), 1)), cell.matrix, bulk.matrix])
    if tied := _dependent_columns(covariates, ["the overall mean", *cell.columns, *bulk.columns]):
        raise InputError(
            f"The design is not identified: {examples(tied, 8)} are confounded, as one follows exactly from "
            "the others. Remove one of them from cell_effects or bulk_effects."
        )
    if tied := _dependent_columns(mixture_design(fractions.to_numpy(), cell, bulk), labels):
        raise InputError(
            f"The design is not identified: these samples cannot tell apart {examples(tied, 8)}. Each group "
            "needs at least as many samples as cell types, and each fraction must vary on its own within it. "
            "Merge cell types (Study.merge_types) or groups, or move the term to bulk_effects."
        )


def _kronecker(arrays: Iterable[np.ndarray]) -> np.ndarray:
    result = np.ones(1)
    for array in arrays:
        result = np.kron(result, array)
    return result


def _dependent_columns(matrix: np.ndarray, labels: list[str]) -> list[str]:
    norms = np.linalg.norm(matrix, axis=0)
    _, singular, directions = np.linalg.svd(matrix / np.where(norms > 0, norms, 1), full_matrices=False)
    if singular[-1] > 1e-7 * singular[0]:
        return []
    return [label for label, weight in zip(labels, directions[-1]) if abs(weight) > 1e-3]


def _column_name(factor: str) -> str:
    return factor[2:-1].strip("`") if factor.startswith("C(") else factor


def _parse(formula: str | None, samples: pd.DataFrame, name: str) -> list[tuple[str, ...]]:
    if formula is None:
        return []
    try:
        parsed = Formula.from_spec(formula.strip().removeprefix("~"))
        terms = [tuple(factor.expr for factor in term.factors) for term in parsed]
    except (FormulaicError, AttributeError, SyntaxError) as error:
        raise InputError(f'{name} must be a formula such as "~ condition + age", not {formula!r}.') from error
    terms = [term for term in terms if term != ("1",)]
    for term in terms:
        for margin in combinations(term, len(term) - 1):
            if margin and set(margin) not in map(set, terms):
                raise InputError(
                    f"{name} has {':'.join(term)} without {':'.join(margin)}. Write {' * '.join(term)}; "
                    "differential(..., at=...) then gives the effect within a level."
                )
    needed = {
        str(variable)
        for factor in {factor for term in terms for factor in term}
        for variable in (
            [factor] if factor in samples else Formula.from_spec(_quoted(factor)).required_variables
        )
    } - {"np"}
    if absent := sorted(needed - set(samples.columns)):
        raise InputError(
            f"{name} uses {examples(absent)}, which the sample table lacks. Its columns are: "
            f"{examples(samples.columns, 20)}. Put a name that has spaces in `backticks`."
        )
    for column in sorted(needed):
        if (missing := samples[column].isna()).any():
            raise InputError(
                f"{column!r}, used in {name}, is missing for {examples(samples.index[missing])}. "
                "Fill it in, or leave those samples out with Study.select(obs=...)."
            )
    return terms


def _quoted(factor: str) -> str:
    """Formulaic strips the quotes from a factor, and needs them back to read it again."""
    return f"{{{factor}}}" if "(" in factor or "*" in factor else f"`{factor}`"


def _evaluate(factor: str, samples: pd.DataFrame, name: str, baseline: Mapping[str, Any]) -> Factor:
    column = factor if factor in samples else _column_name(factor)
    if column in samples:
        series = samples[column]
        if column != factor or not pd.api.types.is_numeric_dtype(series) or series.dtype == bool:
            return _groups(factor, series, baseline.get(column))
        table = samples[[column]]
    else:
        try:
            table = model_matrix(f"0 + {_quoted(factor)}", samples, na_action="ignore", context={})
        except FormulaicError as error:
            raise InputError(f"{factor} in {name} could not be evaluated: {error}") from error
    values = table.to_numpy(dtype=float)
    if (invalid := ~np.isfinite(values).all(1)).any():
        raise InputError(f"{factor} in {name} is not a finite number for {examples(samples.index[invalid])}.")
    if (np.ptp(values, axis=0) == 0).any():
        raise InputError(f"{factor} is the same in every sample. Remove it from {name}.")
    centre, scale = values.mean(0), values.std(0)
    return Factor(factor, (values - centre) / scale, list(table.columns), None, centre, scale)


def _groups(factor: str, series: pd.Series, baseline: object) -> Factor:
    groups = pd.Categorical(series)
    levels = [str(level) for level in groups.categories]
    if empty := [level for code, level in enumerate(levels) if code not in groups.codes]:
        raise InputError(
            f"No sample has {factor} = {examples(empty)}. Add samples of that group, or drop the level with "
            f"samples[{series.name!r}].cat.remove_unused_categories()."
        )
    if len(levels) < 2:
        raise InputError(f"Every sample has {factor} = {levels[0]!r}, so there is no other group to compare.")
    if baseline is None and not isinstance(series.dtype, pd.CategoricalDtype):
        baseline = next((level for level in levels if level.lower() in CONTROL_NAMES), None)
    first = levels[0] if baseline is None else str(baseline)
    require_choice(f"The baseline of {factor}", first, levels)
    others = [level for level in levels if level != first]
    values = (np.array(levels)[groups.codes, None] == np.array(others)) - 1 / len(levels)
    return Factor(factor, values, [f"{factor}[{level}]" for level in others], [first, *others])
