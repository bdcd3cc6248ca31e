"""CountMIND's sample-level expression: a normal approximation to each subject's u, given each draw."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayes_cts.inference.compile import GeneData
from bayes_cts.inference.native import dot, kernel, project
from bayes_cts.models.distributions.count_mixture import LEAST_DISPERSION, shares_and_means
from bayes_cts.models.distributions.fused import typed
from bayes_cts.models.distributions.simd import LOG_2, exp
from bayes_cts.models.distributions.visits import move_belief
from bayes_cts.models.factors import factor_part

type Array = np.ndarray

# Each draw gives a whole normal for u, so a few dozen leave little Monte Carlo error.
_SUMMARY_DRAWS = 40
_NODES, _WEIGHTS = np.sqrt(3) * np.array([-1, 0, 1])[:, None, None], np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class SampleExpression:
    samples: Mapping[str, Array]
    #: The log CPM that one expected count at the typical depth stands for, in each sample.
    log_cpm: Array
    #: Whether to leave out the bulk's own noise, rather than rescale the types to add up to the count.
    denoise: bool

    def summarise(self, data: GeneData, draws: Mapping[str, Array]) -> dict[str, Array]:
        rows = np.unique(np.linspace(0, len(draws["gamma"]) - 1, _SUMMARY_DRAWS).astype(int))
        total = squares = np.zeros(self.samples["fractions"].shape)
        for row in rows:
            mean, covariance, log_scale = self._log_levels(data, draws, row)
            variance = covariance.diagonal(0, 1, 2).T
            if not self.denoise:
                # The rescaling divides by the sum over types, which is taken as log-linear.
                parts = self.samples["fractions"] * np.exp(mean + variance / 2 + log_scale)
                rate = parts.sum(0)
                slopes = data["kept"] * parts / (rate + 0.5)
                covariation = np.matvec(covariance, slopes.T).T
                own = (slopes * covariation).sum(0)
                mean = mean + self._log_rescaling(data, rate) + own / 2
                variance = (variance - 2 * covariation + own).clip(0)
            values = self._in_unit(mean + np.sqrt(variance) * _NODES)
            total, squares = (
                total + np.tensordot(_WEIGHTS, values, 1),
                squares + np.tensordot(_WEIGHTS, values**2, 1),
            )
        mean = total / len(rows)
        return {"expression/mean": mean, "expression/sd": np.sqrt((squares / len(rows) - mean**2).clip(0))}

    def draw(self, data: GeneData, draws: Mapping[str, Array], rng: np.random.Generator) -> Array:
        subject, values = self.samples["subject"].astype(int), []
        for row in range(len(draws["gamma"])):
            levels, covariance, log_scale = self._log_levels(data, draws, row)
            levels += np.matvec(np.linalg.cholesky(covariance), rng.normal(size=levels.T.shape)[subject]).T
            if not self.denoise:
                levels += self._log_rescaling(
                    data, (self.samples["fractions"] * np.exp(levels + log_scale)).sum(0)
                )
            values.append(levels)
        return self._in_unit(np.array(values))

    def _in_unit(self, levels: Array) -> Array:
        return np.log1p(np.exp(levels + self.log_cpm)) / LOG_2

    @staticmethod
    def _log_rescaling(data: GeneData, rate: Array) -> Array:
        counts = rate.copy()
        counts[data["kept"]] = data["values"]
        return np.log((counts + 0.5) / (rate + 0.5))

    def _log_levels(self, data: GeneData, draws: Mapping[str, Array], row: int) -> tuple[Array, Array, Array]:
        """Their mean (type x sample), their covariance (sample first), and what takes them to counts."""
        samples, gamma = self.samples, draws["gamma"][row]
        effect = draws["effect"][row] if "effect" in draws else np.zeros((0, len(gamma)))
        beta = draws["beta"][row] if "beta" in draws else np.zeros(0)
        shared, subject = factor_part(samples, beta), samples["subject"].astype(int)
        observed = [
            data[name]
            for name in ("values", "fractions", "cell_design", "bulk_design", "log_depth", "subject")
        ]
        mean, spread = typed(
            _deviations,
            gamma,
            effect,
            beta,
            draws["Sigma"][row],
            draws["log_dispersion"][row],
            *observed,
            subject.max() + 1,
        )
        # The fit gives a factor the same loading in every type, but only their weighted mean is known.
        spread += shared.var() * _differences(data["fractions"].mean(1) * np.exp(gamma))
        levels = gamma[:, None] + effect.T @ samples["cell_design"] + shared + mean[subject].T
        return levels, spread[subject], samples["log_depth"] + beta @ samples["bulk_design"] - shared


def _differences(weights: Array) -> Array:
    """The covariance of independent unit deviations, once their weighted mean is taken away."""
    centring = np.eye(len(weights)) - weights / weights.sum()
    return centring @ centring.T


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
