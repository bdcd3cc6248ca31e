from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from bayes_cts.fractions.bisque import fit_bisque, match_moments, regress_on_pairs
from bayes_cts.fractions.estimate import estimate_fractions
from bayes_cts.fractions.icedt import fit_icedt
from bayes_cts.fractions.nnls import fit_nnls, simplex_least_squares
from bayes_cts.fractions.svr import fit_svr

PARITY = Path(__file__).parents[1] / "parity" / "icedt"
seeds = given(st.integers(0, 10**6))
quick = settings(derandomize=True, deadline=None, max_examples=15)


def mixture(rng, n_genes=80, n_types=4, n_samples=6):
    signature = rng.lognormal(4, 1.5, (n_genes, n_types))
    shares = rng.dirichlet(np.full(n_types, 4), n_samples)
    return signature, shares, signature @ shares.T


def test_icedt_agrees_with_r():
    found = estimate_fractions(
        PARITY / "bulk_cpm.csv", PARITY / "signature.csv", scale="linear", same_units=True
    )
    expected = pd.read_csv(PARITY / "r_fractions.csv", index_col=0)
    # R stops when a step is below 1e-4, some steps short of the optimum.
    assert (found.fractions - expected).abs().max(axis=None, skipna=False) < 1e-3


@pytest.mark.parametrize(("solver", "tolerance"), [(fit_nnls, 1e-9), (fit_icedt, 5e-3), (fit_svr, 5e-3)])
@quick
@seeds
def test_an_exact_mixture_is_recovered_at_any_depth(solver, tolerance, seed):
    rng = np.random.default_rng(seed)
    signature, shares, bulk = mixture(rng, n_samples=2)
    assert np.abs(solver(signature, bulk * rng.lognormal(0, 3, 2)) - shares).max() < tolerance


@quick
@seeds
def test_simplex_least_squares_matches_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(7, 4)), rng.normal(size=7)
    expected = optimize.minimize(
        lambda p: np.square(matrix @ p - target).sum(),
        np.full(4, 0.25),
        method="SLSQP",
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-13,
    )
    assert simplex_least_squares(matrix, target) == pytest.approx(expected.x, abs=1e-5)


@pytest.mark.parametrize("solver", [fit_icedt, fit_svr])
def test_robust_methods_resist_aberrant_genes(solver):
    rng = np.random.default_rng(0)
    signature, shares, bulk = mixture(rng, n_genes=150, n_samples=12)
    bulk *= rng.lognormal(0, np.where(rng.random(bulk.shape) < 0.15, 1.5, 0.1))
    robust, plain = (np.abs(fit(signature, bulk) - shares).mean() for fit in (solver, fit_nnls))
    assert robust < plain / 2


def test_icedt_fits_each_sample_on_its_own():
    rng = np.random.default_rng(0)
    signature, _, bulk = mixture(rng)
    bulk *= rng.lognormal(0, 0.4, bulk.shape)
    assert fit_icedt(signature, bulk[:, :1]) == pytest.approx(fit_icedt(signature, bulk)[:1], abs=1e-6)


@quick
@seeds
def test_bisque_without_pairs_returns_the_references_mean_composition(seed):
    rng = np.random.default_rng(seed)
    signature, _, bulk = mixture(rng, n_samples=12)
    donors = rng.dirichlet([200, 150, 100, 50], 8)
    found = fit_bisque(
        signature, match_moments(bulk * rng.lognormal(0, 0.3, bulk.shape), signature @ donors.T)
    )
    assert found.min() > 0  # the invariant holds while no bound is active
    assert found.mean(0) == pytest.approx(donors.mean(0), abs=1e-9)


def test_bisque_shrinks_the_references_spread():
    bulk, pseudobulk = np.array([[1.0, 2, 3]]), np.array([[10.0, 20, 30, 40]])
    assert match_moments(bulk, pseudobulk)[0] == pytest.approx([15, 25, 35])  # sqrt(500 / 5) = 10


def test_bisque_with_pairs_applies_each_genes_regression():
    bulk, pseudobulk = np.random.default_rng(0).lognormal(size=(2, 3, 9))
    found = regress_on_pairs(bulk, bulk[:, :5], pseudobulk[:, :5])
    for x, y, row in zip(bulk, pseudobulk, found):
        line = stats.linregress(x[:5], y[:5])
        assert row == pytest.approx(line.intercept + line.slope * x)
