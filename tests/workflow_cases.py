"""Data drawn from BMIND's own prior, and fits that the tests of the model checks share."""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import bayes_cts as cts

QUIET = {"cores": 1, "progress": False}
TYPES = ["A", "B", "C", "Rare"]
TRUE_PRIORS = {"preset": "paper", "noise_scale": 0.02, "noise_shape": 3.0}


def draw_study(genes=40, samples=80, *, changed=0.5, seed=0):
    """The bulk, fractions, samples and reference profile. The first genes rise by 2.5 in type A of cases."""
    rng = np.random.default_rng(seed)
    names, obs = [f"g{g:02d}" for g in range(genes)], [f"s{i:02d}" for i in range(samples)]
    fractions = rng.dirichlet([3, 2, 2, 2], samples) * [1, 1, 1, 0.002]
    fractions /= fractions.sum(1, keepdims=True)
    case = np.arange(samples) >= samples // 2
    profile = rng.uniform(5, 10, (genes, 4))
    levels = rng.normal(profile, 0.5**0.5)[:, None] + rng.normal(0, 0.3, (genes, samples, 4))
    levels[: int(changed * genes), :, 0] += 2.5 * (case - 0.5)
    bulk = (levels * fractions).sum(2) + rng.normal(0, 0.1, (genes, samples))
    columns = {
        "condition": np.where(case, "case", "control"),
        "donor": np.arange(samples) // 2,
        "noise": rng.normal(size=samples),
    }
    return (
        pd.DataFrame(bulk, names, obs),
        pd.DataFrame(fractions, obs, TYPES),
        pd.DataFrame(columns, obs),
        pd.DataFrame(profile, names, TYPES),
    )


def model_for(bulk, fractions, samples, profile, kind=None, **options):
    reference = cts.Reference(profile, np.tile(0.09 * np.eye(4), (len(profile), 1, 1)))
    options = {"cell_effects": "~ condition", "priors": TRUE_PRIORS, "factors": 0} | options
    return (kind or cts.BMIND)(cts.Study(bulk, fractions, samples, scale="log2"), reference, **options)


def fit(model, genes=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cts.FitWarning)
        return model.fit(genes, **({"seed": 0} | QUIET | options))


@cache
def good_model():
    return model_for(*draw_study())


@cache
def good_fit():
    return fit(good_model())


@cache
def awkward_fit():
    """Repeated measures, missing values and a constant gene, by Laplace."""
    bulk, *rest = draw_study(genes=8)
    bulk.iloc[0, :5], bulk.iloc[1] = np.nan, 3.0
    return fit(model_for(bulk, *rest, subject="donor"), method="laplace")


@cache
def count_fit():
    """CARseq on its own simulation."""
    study = cts.simulate.carseq(80, 19, seed=1).study
    return fit(cts.CARseq(study, cell_effects="~ condition", factors=0))
