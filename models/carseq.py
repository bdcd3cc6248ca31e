"""CARseq for one gene, as a textbook would write it, with no trick.

Copy it to experiment. `python models/carseq.py` samples one gene of the example data.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def count_logp(y: Any, mean: Any, theta: Any, outlier_rate: Any) -> Any:
    """Negative binomial, except for rare outliers with P(Y >= y) = mean / (mean + y)."""
    usual = pm.logp(pm.NegativeBinomial.dist(mu=mean, alpha=theta), y)
    wild = pt.log(mean / ((mean + y) * (mean + y + 1)))
    return pt.logaddexp(pt.log1p(-outlier_rate) + usual, pt.log(outlier_rate) + wild)


def carseq(
    y: np.ndarray,  # counts, one a sample
    fractions: np.ndarray,  # sample x cell type
    depth: np.ndarray,  # relative to its geometric mean
    cell_covariates: np.ndarray,  # sample x term, centred: two groups are -0.5 and 0.5
    *,
    baseline_mean: np.ndarray,
    baseline_covariance: np.ndarray,
    bulk_covariates: np.ndarray | None = None,
    effect_sd: float = 0.7,
    bulk_effect_sd: float = 1.0,
    log_dispersion_mean: float = -2.5,
    log_dispersion_sd: float = 1.5,
    outlier_rate: float = 0.002,
) -> pm.Model:
    with pm.Model() as model:
        gamma = pm.MvNormal("gamma", baseline_mean, baseline_covariance)
        effect = pm.Normal("effect", 0, effect_sd, shape=(cell_covariates.shape[1], fractions.shape[1]))
        mean = depth * (fractions * pt.exp(gamma + cell_covariates @ effect)).sum(axis=1)
        if bulk_covariates is not None:
            mean *= pt.exp(
                bulk_covariates @ pm.Normal("beta", 0, bulk_effect_sd, shape=bulk_covariates.shape[1])
            )
        theta = pt.exp(-pm.Normal("log_dispersion", log_dispersion_mean, log_dispersion_sd))
        pm.CustomDist("y", mean, theta, outlier_rate, logp=count_logp, observed=y)
    return model


if __name__ == "__main__":
    import arviz as az

    import bayes_cts as cts

    study = cts.datasets.covid_study()
    counts, depth = study.bulk.loc["CD74"].to_numpy(), study.depth / np.exp(np.log(study.depth).mean())
    types = len(study.cell_types)
    model = carseq(
        counts,
        study.fractions.to_numpy(),
        depth.to_numpy(),
        (study.samples[["condition"]] == "severe").to_numpy() - 0.5,
        baseline_mean=np.full(types, np.log(counts.mean())),
        baseline_covariance=np.eye(types) + 4,
    )
    print(az.summary(pm.sample(model=model, nuts_sampler="nutpie"), var_names=["effect"]))
