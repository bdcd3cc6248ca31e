"""CountMIND's sample-level expression: a normal approximation to each subject's u, given each draw."""

from collections.abc import Mapping

import numpy as np

from bayes_cts.inference.compile import GeneData
from bayes_cts.inference.native import dot, kernel, project
from bayes_cts.models.distributions.count_mixture import LEAST_DISPERSION, shares_and_means
from bayes_cts.models.distributions.fused import typed
from bayes_cts.models.distributions.simd import LOG_2, exp
from bayes_cts.models.distributions.visits import move_belief

type Array = np.ndarray

# Each draw gives a whole normal for u, so a few dozen leave little Monte Carlo error.
_SUMMARY_DRAWS = 40
_NODES, _WEIGHTS = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6


def summarise(samples: Mapping[str, Array], data: GeneData, draws: Mapping[str, Array]) -> dict[str, Array]:
    rows = np.unique(np.linspace(0, len(draws["gamma"]) - 1, _SUMMARY_DRAWS).astype(int))
    subject = samples["subject"].astype(int)
    total = squares = np.zeros(samples["fractions"].shape)
    for row in rows:
        mean, covariance = _log_cpm(samples, data, {name: values[row] for name, values in draws.items()})
        sd = np.sqrt(covariance.diagonal(0, 1, 2).T[:, subject])
        values = _log2_plus_one(mean[..., None] + sd[..., None] * _NODES)
        total, squares = total + values @ _WEIGHTS, squares + values**2 @ _WEIGHTS
    mean = total / len(rows)
    return {"expression/mean": mean, "expression/sd": np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))}


def draw(
    samples: Mapping[str, Array], data: GeneData, draws: Mapping[str, Array], rng: np.random.Generator
) -> Array:
    subject, values = samples["subject"].astype(int), []
    for row in range(len(draws["gamma"])):
        mean, covariance = _log_cpm(samples, data, {name: values[row] for name, values in draws.items()})
        steps = np.matvec(np.linalg.cholesky(covariance), rng.normal(size=covariance.shape[:2]))
        values.append(mean + steps.T[:, subject])
    return _log2_plus_one(np.array(values))


def _log2_plus_one(log_cpm: Array) -> Array:
    return np.log1p(np.exp(log_cpm)) / LOG_2


def _log_cpm(samples: Mapping[str, Array], data: GeneData, draw: Mapping[str, Array]) -> tuple[Array, Array]:
    """The mean, as type x sample, and each subject's covariance."""
    gamma, covariance = draw["gamma"], draw["Sigma"]
    effect, beta = draw.get("effect", np.zeros((0, len(gamma)))), draw.get("beta", np.zeros(0))
    observed = [
        data[name] for name in ("values", "fractions", "cell_design", "bulk_design", "log_depth", "subject")
    ]
    count = samples["subject"].max() + 1
    mean, spread = typed(
        _deviations, gamma, effect, beta, covariance, draw["log_dispersion"], *observed, count
    )
    levels = gamma[:, None] + effect.T @ samples["cell_design"] + samples["log_cpm"]
    return levels + mean.T[:, samples["subject"].astype(int)], spread


@kernel
def _deviations(
    gamma: Array, effect: Array, beta: Array, covariance: Array, log_dispersion: float,
    y: Array, fractions: Array, cell_design: Array, bulk_design: Array,
    log_depth: Array, subject: Array, count: float,
) -> tuple[Array, Array]:  # fmt: skip
    """An iterated Kalman filter on the log of each sample's expected count.

    It linearises at the types' expected levels rather than their modes, so that the expected levels
    add up to the count.
    """
    shares, expected = shares_and_means(gamma, effect, beta, fractions, cell_design, bulk_design, log_depth)
    types, subjects, dispersion = len(shares), int(count), np.exp(log_dispersion) + LEAST_DISPERSION
    mean, spread = np.empty((subjects, types)), np.empty((subjects, types, types))
    slopes, targets, noises, gain = (
        np.empty((y.size, types)),
        np.empty(y.size),
        np.empty(y.size),
        np.empty(types),
    )
    for sweep in range(7):
        for s in range(subjects):
            for k in range(types):
                mean[s, k] = -covariance[k, k] / 2
                for j in range(types):
                    spread[s, k, j] = covariance[k, j]
        for i in range(y.size if sweep else 0):
            s = int(subject[i])
            project(spread[s], slopes[i], gain)
            variance = dot(slopes[i], gain) + noises[i]
            move_belief(
                mean[s], spread[s], gain, (targets[i] - dot(slopes[i], mean[s])) / variance, 1 / variance
            )
        for i in range(y.size):
            s, total = int(subject[i]), 0.0
            for k in range(types):
                gain[k] = shares[k, i] * exp(mean[s, k] + spread[s, k, k] / 2)
                total += gain[k]
            for k in range(types):
                # Half steps keep the iteration from cycling between types.
                slopes[i, k] = gain[k] / total if sweep < 2 else (slopes[i, k] + gain[k] / total) / 2
            rate = expected[i] * total
            # A step on the log scale cannot overshoot, and this noise makes it equal to the exact score.
            step = np.log((y[i] + 0.5) / (rate + 0.5))
            secant = step / (y[i] - rate) if abs(step) > 1e-6 else 1 / (rate + 0.5)
            targets[i], noises[i] = dot(slopes[i], mean[s]) + step, secant * (1 + rate * dispersion)
    return mean, spread
