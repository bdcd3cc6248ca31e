"""CPU time a gene of power-scaling against ArviZ's loop, how far the two agree, and the other checks' times.

python benchmarks/power_scaling.py [--genes 2000] [--samples 200] [--types 6] [--checks]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import arviz as az
import numpy as np

import bayes_cts as cts

QUIET: dict[str, Any] = {"cores": 1, "progress": False}
WATCHED = ["alpha", "effect", "sigma2"]


def timed(function: Callable[[], Any], genes: int) -> tuple[Any, float]:
    start = time.process_time()
    return function(), 1000 * (time.process_time() - start) / genes


def arviz_sensitivities(gene: Any, each_prior: bool) -> np.ndarray:
    """In the order of `power_scaling`'s columns and rows."""
    scalings: list[dict[str, Any]] = [{"group": "prior"}, {"group": "likelihood"}]
    scalings += [{"group_var_names": name} for name in gene.log_prior.data_vars if each_prior]
    results = [az.psense(gene, var_names=WATCHED, **scaling) for scaling in scalings]
    return np.array([np.concatenate([np.ravel(result[name]) for name in WATCHED]) for result in results]).T


def compare_with_arviz(idata: Any, genes: list[str], looped: int) -> None:
    scaling, ours = timed(lambda: cts.power_scaling(idata, **QUIET), len(genes))
    print(f"power_scaling, log densities included: {ours:.1f} ms a gene, on {len(genes)} genes")
    trees = [
        cts.for_gene(idata, gene, groups=["posterior", "log_prior", "log_likelihood"])
        for gene in genes[:looped]
    ]
    for each_prior, label in [(False, "all priors and the likelihood"), (True, "and each prior too")]:
        values, theirs = timed(
            lambda e=each_prior: [arviz_sensitivities(tree, e) for tree in trees], len(trees)
        )
        print(f"az.psense, {label}: {theirs:.1f} ms a gene, on {len(trees)} genes: {theirs / ours:.1f}x")
    expected = np.concatenate(values)
    gaps = np.abs(scaling.table.filter(regex="^prior|^likelihood").to_numpy()[: len(expected)] / expected - 1)
    print(f"relative difference: median {np.median(gaps):.1%}, 99th percentile {np.quantile(gaps, 0.99):.1%}")


def time_checks(idata: Any, genes: list[str]) -> None:
    checks = {
        "power_scaling": lambda some: cts.power_scaling(idata, some, **QUIET),
        "prior_predictive_check": lambda some: cts.prior_predictive_check(
            cts.model_of(idata), some, progress=False
        ),
        "posterior_predictive_check": lambda some: cts.posterior_predictive_check(idata, some, **QUIET),
        "misfit_samples": lambda some: cts.misfit_samples(idata, some, **QUIET),
        "reference_conflict": lambda some: cts.reference_conflict(idata, genes=some, **QUIET),
        "compare_loo (two models)": lambda some: cts.compare_loo(
            {"a": idata, "b": idata}, genes=some, **QUIET
        ),
    }
    for name, check in checks.items():
        check(genes[:2])
        print(f"{name}: {timed(lambda run=check: run(genes), len(genes))[1]:.1f} ms a gene")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--types", type=int, default=6)
    parser.add_argument("--looped", type=int, default=50, help="genes that ArviZ's loop is timed on")
    parser.add_argument("--checks", action="store_true", help="time every check instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    truth = cts.simulate.bmind(options.samples, options.genes, options.types)
    model = cts.BMIND(truth.study, cts.Reference(truth.baseline), cell_effects="~ condition", factors=0)
    # The checks cost the same whichever method made the draws.
    idata, genes = model.fit(method="laplace", seed=0, **QUIET), list(truth.study.genes)
    cts.power_scaling(idata, genes[0], **QUIET)
    if options.checks:
        time_checks(idata, genes)
    else:
        compare_with_arviz(idata, genes, options.looped)


if __name__ == "__main__":
    main()
