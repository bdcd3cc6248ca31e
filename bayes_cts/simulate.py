"""The simulations of the CARseq and bMIND papers, with their truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_cts.data.study import Study
from bayes_cts.errors import InputError, examples, require_choice, require_count

__all__ = ["Simulation", "bmind", "carseq"]

# The CARseq paper's Dirichlet, which it fitted to human cortex.
CORTEX = {"Astro": 12.09, "Exc": 53.01, "Inh": 8.39, "Micro": 1.88, "Oligo": 5.54, "OPC": 3.75}
_BY_ABUNDANCE = ("Exc", "Oligo", "Astro", "Inh", "OPC", "Micro", "Endo")
_MEAN_RIN = 7.61


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A simulated study, and the truth behind it.

    Attributes:
        study: What a method may see. Its sample column `condition` is control or case.
        log2_fc: Gene x cell type change, case against control.
        baseline: Gene x cell type mean of the controls, on the study's scale. Counts are per unit of
            depth, at the mean RIN.
        fractions: The true sample x cell type fractions.
        batch: Each sample's hidden batch, 0 or 1, if one was simulated.
    """

    study: Study
    log2_fc: pd.DataFrame
    baseline: pd.DataFrame
    fractions: pd.DataFrame
    batch: pd.Series | None = None

    def __repr__(self) -> str:
        changed = self.log2_fc.to_numpy() != 0
        return f"Simulation with {changed.sum():,} changes in {changed.any(1).sum():,} genes\n{self.study!r}"

    def score(self, table: pd.DataFrame, level: float = 0.1) -> pd.Series:
        """Compare a long table (`gene`, `cell_type`, `p_value`, `q_value`) with the truth.

        A call is a gene and cell type with a q-value under `level`. A pair that the table lacks or leaves
        NaN is not called, and ranks last. Returns `true_changes`, `true_calls`, `false_calls`, `fdr`,
        `sensitivity`, `size` (the share of p-values under 0.05 in unchanged genes), `leak` (the same in the
        unchanged types of changed genes), `pr_auc` (average precision) and `answered`.
        """
        from sklearn.metrics import average_precision_score

        _require_share(level=level)
        p, q = self._align(table)
        changed = self.log2_fc.to_numpy().ravel() != 0
        in_changed_gene = np.repeat((self.log2_fc != 0).any(axis=1).to_numpy(), self.log2_fc.shape[1])
        called, answered = q < level, ~np.isnan(p)
        ranking = -np.where(answered, p, 2.0)
        scores = {
            "true_changes": changed.sum(),
            "true_calls": (called & changed).sum(),
            "false_calls": (called & ~changed).sum(),
            "fdr": (called & ~changed).sum() / max(called.sum(), 1),
            "sensitivity": _share(called[changed]),
            "size": _share(p[answered & ~in_changed_gene] < 0.05),
            "leak": _share(p[answered & in_changed_gene & ~changed] < 0.05),
            "pr_auc": average_precision_score(changed, ranking) if changed.any() else np.nan,
            "answered": answered.mean(),
        }
        return pd.Series(scores, dtype=float)

    def _align(self, table: pd.DataFrame) -> np.ndarray:
        if absent := [name for name in ("gene", "cell_type", "p_value", "q_value") if name not in table]:
            raise InputError(f"The table lacks the columns {examples(absent)}.")
        given = pd.MultiIndex.from_frame(table[["gene", "cell_type"]].astype(str))
        pairs = pd.MultiIndex.from_product([self.log2_fc.index, self.log2_fc.columns])
        if given.has_duplicates:
            raise InputError(
                f"The table repeats {examples(given[given.duplicated()], 2)}. Keep one contrast to score."
            )
        if (unknown := ~given.isin(pairs)).any():
            raise InputError(f"The table has {examples(given[unknown], 2)}, which this simulation lacks.")
        return table[["p_value", "q_value"]].set_axis(given).reindex(pairs).to_numpy(dtype=float).T


def carseq(
    samples: int = 200,
    genes: int = 10_000,
    fold_changes: float | Sequence[float] | Mapping[str, float] = (2, 1, 1),
    *,
    changed_share: float = 0.2,
    effect_spread: float = 0.0,
    case_share: float = 0.5,
    batch_sd: float = 0.0,
    batch_share: float = 0.5,
    batch_confounding: float = 0.3,
    composition: Mapping[str, float] | None = None,
    fraction_error: float = 0.0,
    seed: int | None = 0,
) -> Simulation:
    """Negative-binomial counts of six brain cell types, as in the CARseq paper, with a covariate `rin`.

    Args:
        samples: The number of cases and controls together.
        genes: The number of genes.
        fold_changes: Three numbers are the paper's pattern: Exc, Inh, and the four other types. Six are
            for Astro, Exc, Inh, Micro, Oligo and OPC. A mapping names the types that change. One number
            hits a random type in each changed gene. Changed genes take it in cases and in controls by turns.
        changed_share: The share of genes that change.
        effect_spread: Each gene's log fold changes are multiplied by exp(N(0, effect_spread^2)).
        case_share: The share of samples that are cases.
        batch_sd: The sd over genes of a hidden batch's effect on the natural-log scale.
        batch_share: The share of genes that the batch affects.
        batch_confounding: The batch's share of the cases minus its share of the controls.
        composition: Multiplies the abundance of the named types in cases, as in `{"Astro": 1.5}`.
        fraction_error: The sd of natural-log noise on the fractions that the study shows.
        seed: The same seed gives the same data.
    """
    _require_counts(samples=(samples, 2), genes=(genes, 1))
    _require_share(changed_share=changed_share, case_share=case_share)
    _require_share(batch_share=batch_share, batch_confounding=batch_confounding)
    _require_size(effect_spread=effect_spread, batch_sd=batch_sd, fraction_error=fraction_error)
    # A stream for each part, so that an option leaves the other parts as they were.
    for_samples, for_genes, for_changes, for_batch, for_mix, rng = np.random.default_rng(seed).spawn(6)
    case = np.arange(samples) >= samples - round(samples * case_share)
    rin = for_samples.normal(_MEAN_RIN, 0.89**0.5, samples)
    depth = for_samples.lognormal(6.70, 0.27**0.5, samples)
    shift = _fold_by_type(composition or {}, "composition") ** case[:, None]
    fractions = _normalise(for_mix.gamma(np.array([*CORTEX.values()]) * shift))
    shown = _normalise(fractions * for_mix.lognormal(0, fraction_error, fractions.shape))

    levels, rin_effect, theta = _gene_parameters(genes, for_genes)
    raised, in_cases = _changes(fold_changes, genes, changed_share, effect_spread, for_changes)
    log2_fc = np.where(in_cases, raised, -raised) + 0.0  # adding 0 clears negative zeros
    baseline = levels * np.exp2(np.where(in_cases, 0, raised))
    mean = np.where(case, (baseline * np.exp2(log2_fc)) @ fractions.T, baseline @ fractions.T)
    mean *= depth * np.exp(np.outer(rin_effect, rin - _MEAN_RIN))

    batch = None
    if batch_sd:
        batch = np.zeros(samples, dtype=int)
        for group, sign in ((case, 1), (~case, -1)):
            size = round(group.sum() * (1 + sign * batch_confounding) / 2)
            batch[for_batch.choice(np.flatnonzero(group), size, replace=False)] = 1
        loading = for_batch.normal(0, batch_sd, genes) * (for_batch.random(genes) < batch_share)
        mean *= np.exp(np.outer(loading, batch - 0.5))

    counts = rng.poisson(rng.gamma(theta[:, None], mean / theta[:, None]))
    study = _study(counts, shown, list(CORTEX), case, {"rin": rin, "depth": depth}, "counts")
    return _with_truth(study, log2_fc, baseline, fractions, batch)


def bmind(
    samples: int = 200,
    genes: int = 1000,
    cell_types: int = 3,
    effect_size: float = 4.2,
    *,
    changed_share: float = 1 / 15,
    fraction_error: float = 0.0,
    seed: int | None = 0,
) -> Simulation:
    """Gaussian log2 values, as in the bMIND paper, with a bulk covariate `c1` and a cell-type one, `c2`.

    The paper used fractions estimated from ROSMAP, which cannot be shared. These come from a Dirichlet that
    resembles brain tissue: the k-th type's mean is proportional to 1/k, and the parameters sum to 15.

    Args:
        samples: The number of samples. Each is a case with probability 0.5.
        genes: The number of genes.
        cell_types: The number of cell types.
        effect_size: The rise in cases, in units of the bulk's sd before any change is added.
        changed_share: The share of gene and cell type pairs that change.
        fraction_error: The sd of natural-log noise on the fractions that the study shows.
        seed: The same seed gives the same data.
    """
    _require_counts(samples=(samples, 2), genes=(genes, 1), cell_types=(cell_types, 2))
    _require_share(changed_share=changed_share)
    _require_size(effect_size=effect_size, fraction_error=fraction_error)
    rng = np.random.default_rng(seed)
    rank = np.arange(1, cell_types + 1)
    case = np.zeros(samples, dtype=bool)
    while case.all() or not case.any():
        case = rng.random(samples) < 0.5
    c1, c2 = rng.normal(size=(2, samples))
    fractions = rng.dirichlet(15 * _normalise(1 / rank), samples)
    shown = _normalise(fractions * rng.lognormal(0, fraction_error, fractions.shape))

    # Each sample's own expression, N(0, 0.01 I), mixes to this variance; the error adds 1.
    noise = rng.normal(size=(genes, samples)) * np.sqrt(0.01 * (fractions**2).sum(1) + 1)
    bulk = c1 + fractions @ (0.1 * rank) * c2 + noise
    pairs = genes * cell_types
    changed = rng.permutation(pairs).reshape(genes, cell_types) < round(pairs * changed_share)
    log2_fc = changed * effect_size * bulk.std()
    bulk += log2_fc @ fractions.T * case

    names = [_BY_ABUNDANCE[k] if k < len(_BY_ABUNDANCE) else f"Type{k + 1}" for k in range(cell_types)]
    study = _study(bulk, shown, names, case, {"c1": c1, "c2": c2}, "log2")
    return _with_truth(study, log2_fc, np.zeros_like(log2_fc), fractions)


def _gene_parameters(genes: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levels at the mean RIN, RIN effects and thetas, from the Gaussian in the CARseq paper's methods."""
    types = len(CORTEX)
    across = np.tile([-0.24, 0.19], (types, 1))
    covariance = np.block(
        [[2.58 + (3.39 - 2.58) * np.eye(types), across], [across.T, np.array([[0.05, 0.07], [0.07, 0.64]])]]
    )
    draws = rng.multivariate_normal([-0.60] * types + [-0.09, 2.40], covariance, genes, method="cholesky")
    rin_effect = draws[:, types]
    return np.exp(draws[:, :types] + _MEAN_RIN * rin_effect[:, None]), rin_effect, np.exp(draws[:, -1])


def _changes(
    fold_changes: float | Sequence[float] | Mapping[str, float],
    genes: int,
    share: float,
    spread: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's log2 factors, and whether it is the cases that take them."""
    order = rng.permutation(genes)[:, None]
    sizes = rng.lognormal(0, spread, (genes, 1)) * (order < round(genes * share))
    if isinstance(fold_changes, Mapping):
        return sizes * np.log2(_fold_by_type(fold_changes, "fold_changes")), order % 2 == 0
    folds = np.asarray(fold_changes, dtype=float)
    if folds.shape not in ((), (3,), (len(CORTEX),)):
        raise InputError(
            "fold_changes must be one number, three (Exc, Inh, the others), six "
            f"({', '.join(CORTEX)}) or a mapping by type, not {fold_changes!r}."
        )
    if folds.shape == (3,):
        folds = folds[[2, 0, 1, 2, 2, 2]]
    if folds.shape == ():
        sizes = sizes * np.eye(len(CORTEX))[rng.integers(len(CORTEX), size=genes)]
    named = dict(zip(CORTEX, np.broadcast_to(folds, len(CORTEX)).tolist()))
    return sizes * np.log2(_fold_by_type(named, "fold_changes")), order % 2 == 0


def _fold_by_type(folds: Mapping, name: str) -> np.ndarray:
    for kind, fold in folds.items():
        require_choice(f"A cell type in {name}", kind, CORTEX)
        if not 0 < fold < np.inf:
            raise InputError(f"{name} takes positive ratios, with 1 for no change, not {fold}.")
    return np.array([folds.get(kind, 1.0) for kind in CORTEX], dtype=float)


def _study(
    bulk: np.ndarray,
    fractions: np.ndarray,
    types: list[str],
    case: np.ndarray,
    covariates: dict[str, np.ndarray],
    scale: str,
) -> Study:
    if case.all() or not case.any():
        raise InputError(f"case_share leaves one group of the {len(case)} samples empty.")
    genes, obs = [f"g{g:05d}" for g in range(len(bulk))], [f"s{i:03d}" for i in range(len(case))]
    condition = pd.Categorical(np.where(case, "case", "control"), ["control", "case"])
    return Study(
        pd.DataFrame(bulk, genes, obs, copy=False),
        pd.DataFrame(fractions, obs, types),
        pd.DataFrame({"condition": condition, **covariates}, obs),
        scale=scale,
        depth="depth" if "depth" in covariates else None,
    )


def _with_truth(
    study: Study,
    log2_fc: np.ndarray,
    baseline: np.ndarray,
    fractions: np.ndarray,
    batch: np.ndarray | None = None,
) -> Simulation:
    return Simulation(
        study,
        pd.DataFrame(log2_fc, study.genes, study.cell_types),
        pd.DataFrame(baseline, study.genes, study.cell_types),
        pd.DataFrame(fractions, study.obs, study.cell_types),
        None if batch is None else pd.Series(batch, study.obs, name="batch"),
    )


def _normalise(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(-1, keepdims=True)


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else np.nan


def _require_counts(**counts: tuple[int, int]) -> None:
    for name, (value, least) in counts.items():
        require_count(name, value, least)


def _require_share(**shares: float) -> None:
    for name, value in shares.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must lie between 0 and 1, not {value!r}.")


def _require_size(**sizes: float) -> None:
    for name, value in sizes.items():
        if not 0 <= value < np.inf:
            raise InputError(f"{name} must be 0 or a positive number, not {value!r}.")
