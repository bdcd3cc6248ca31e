"""Small seeded studies that several test files use."""

import numpy as np
import pandas as pd

import bayes_cts as cts

TYPES = ["L2/3", "4", "T cell"]


def study_of(values, fractions, scale, **columns):
    """Wrap arrays; `columns` go to the sample table."""
    obs = [f"s{i}" for i in range(len(fractions))]
    depth = {"depth": "depth"} if "depth" in columns else {}
    return cts.Study(
        pd.DataFrame(values, [f"g{g}" for g in range(len(values))], obs),
        pd.DataFrame(fractions, obs, TYPES[: fractions.shape[1]]),
        pd.DataFrame(columns, obs) if columns else None,
        scale=scale,
        **depth,
    )


def groups(samples):
    return np.where(np.arange(samples) < samples // 2, "control", "case")


def log_study(genes=6, samples=40, seed=0):
    rng = np.random.default_rng(seed)
    fractions = rng.dirichlet([3, 2, 2], samples)
    values = rng.normal(6, 0.7, (genes, 3)) @ fractions.T + rng.normal(0, 0.3, (genes, samples))
    return study_of(values, fractions, "log2", condition=groups(samples))


def count_study(log_changes, samples=80, seed=0, size=30, **columns):
    """`log_changes` is gene x type, case over control."""
    rng = np.random.default_rng(seed)
    fractions, side = rng.dirichlet([3, 2, 2], samples), (groups(samples) == "case") - 0.5
    levels = rng.normal(5, 0.4, (len(log_changes), 1, 3)) + side[:, None] * np.asarray(log_changes)[:, None]
    mean = (np.exp(levels) * fractions).sum(-1)
    counts = rng.negative_binomial(size, size / (size + mean))
    return study_of(counts, fractions, "counts", condition=groups(samples), depth=1.0, **columns)
