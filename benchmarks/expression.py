"""Sample-level expression on the example's donors, whose true values in each cell type are known.

python -m benchmarks.expression

Scores are medians over genes and types, across samples, in log2(CPM + 1). Types with under 10 reads
a sample, and samples with under 10 cells of a type, are left out.
"""

import numpy as np
import pandas as pd

import bayes_cts as cts

CONTROL = "reference x bulk / expected bulk"


def distorted_reference() -> cts.Reference:
    """As if from another platform: reads are lost at a rate that depends on the gene and the type."""
    cells, rng = cts.datasets.covid_cells(), np.random.default_rng(0)
    kinds, reads = pd.factorize(cells.obs["cell_type"])[0], cells.X.tocoo()
    kept = np.exp(rng.normal(-1, 0.5, cells.n_vars) + rng.normal(0, 0.4, (kinds.max() + 1, cells.n_vars)))
    reads.data = rng.binomial(reads.data.astype(int), kept.clip(max=1)[kinds[reads.row], reads.col])
    cells.X = reads.tocsr()
    return cts.Reference.from_cells(cells, cell_type="cell_type", donor="donor")


def main() -> pd.DataFrame:
    study = cts.datasets.covid_study()
    known = cts.datasets.covid_truth().sel(obs=list(study.obs), cell_type=list(study.cell_types))
    counts, genes = known["counts"], list(study.genes[::3])
    scored = (counts.mean("obs") >= 10) & (known["n_cells"] >= 10)
    truth = np.log2(1 + 1e6 * counts / counts.sum("gene").clip(1)).where(scored).sel(gene=genes)

    def score(mean: np.ndarray, sd: np.ndarray | None = None) -> dict[str, float]:
        errors = truth - mean
        ours, true = (x - x.mean("obs") for x in (truth - errors, truth))
        r = (ours * true).mean("obs") / (ours.std("obs") * true.std("obs"))
        covered = np.nan if sd is None else (abs(errors) < 1.645 * sd).sum() / truth.count()
        return {
            "r": float(r.median()),
            "RMSE": float(np.sqrt((errors**2).mean("obs")).median()),
            "90% cover": float(covered),
        }

    rows = {}
    for name, reference in {
        "matched": cts.datasets.covid_reference(),
        "distorted": distorted_reference(),
        "none": None,
    }.items():
        models = {"CountMIND": cts.CountMIND(study, reference), "BMIND": cts.BMIND(study, reference)}
        if reference is not None:
            models["BMIND, paper's prior"] = cts.BMIND(study, reference, priors="paper")
            profile = 2 ** reference.profile.loc[genes, study.cell_types].to_numpy()
            ratio = study.linear_values().loc[genes].to_numpy() / (profile @ study.fractions.to_numpy().T)
            rows[name, CONTROL] = score(np.log2(1 + profile[:, :, None] * ratio[:, None]))
        for label, model in models.items():
            fitted = cts.expression(model.fit(genes, seed=0, progress=False))
            rows[name, label] = score(fitted["mean"].to_numpy(), fitted["sd"].to_numpy())
    return pd.DataFrame(rows).T.rename_axis(["reference", "method"])


if __name__ == "__main__":
    print(main().round(3).to_string())
