"""bMIND's likelihood, with each sample's or subject's own deviation u integrated out."""

from typing import Any

import numpy as np

from bayes_cts.inference.native import inner, kernel
from bayes_cts.models.distributions.covariance import invert, multiply
from bayes_cts.models.distributions.fused import DensityOp, FusedDistribution, FusedRV
from bayes_cts.models.distributions.linear import (
    add_combination,
    add_quadratic_forms,
    cell_levels,
    inner_products,
    level_gradients,
    outer_sum,
)
from bayes_cts.models.distributions.simd import LOG_2PI, log

type Array = np.ndarray


@inner
def residuals(x: Array, levels: Array, beta: Array, fractions: Array, bulk_design: Array) -> Array:
    mean = np.zeros(x.size)
    add_combination(beta, bulk_design, mean)
    for k in range(len(levels)):
        for i in range(x.size):
            mean[i] += fractions[k, i] * levels[k, i]
    for i in range(x.size):
        mean[i] = x[i] - mean[i]
    return mean


@inner
def variances(covariance: Array, noise: float, fractions: Array) -> Array:
    out = np.full(fractions.shape[1], noise)
    add_quadratic_forms(covariance, fractions, out)
    return out


@kernel
def normal_mixture(
    x: Array, alpha: Array, effect: Array, beta: Array, covariance: Array, noise: float,
    fractions: Array, cell_design: Array, bulk_design: Array,
) -> tuple[Array, Array, Array, Array, Array, float]:  # fmt: skip
    residual = residuals(x, cell_levels(alpha, effect, cell_design), beta, fractions, bulk_design)
    variance = variances(covariance, noise, fractions)
    logp, d_mean, d_variance, d_noise = np.empty(x.size), np.empty(x.size), np.empty(x.size), 0.0
    for i in range(x.size):
        precision = 1 / variance[i]
        d_mean[i] = residual[i] * precision
        d_variance[i] = (d_mean[i] * d_mean[i] - precision) / 2
        logp[i] = -(log(variance[i]) + LOG_2PI + residual[i] * d_mean[i]) / 2
        d_noise += d_variance[i]
    d_alpha, d_effect = level_gradients(fractions, d_mean, cell_design)
    return (
        logp,
        d_alpha,
        d_effect,
        inner_products(bulk_design, d_mean),
        outer_sum(fractions, d_variance),
        d_noise,
    )


@inner
def count_subjects(subject: Array) -> int:
    last = 0.0
    for i in range(subject.size):
        last = max(last, subject[i])
    return int(last) + 1


@inner
def subject_posterior(
    residual: Array, precision: Array, noise: float, fractions: Array, subject: Array, count: int
) -> tuple[Array, Array, Array]:
    """The mean and covariance of each subject's u, and the latter's log determinant; subjects last."""
    types = len(fractions)
    matrix, pull = np.empty((types, types, count)), np.zeros((types, count))
    for k in range(types):
        for j in range(k + 1):
            for s in range(count):
                matrix[k, j, s] = precision[k, j]
    for i in range(subject.size):
        s = np.uint64(subject[i])
        for k in range(types):
            weight = fractions[k, i] / noise
            pull[k, s] += weight * residual[i]
            for j in range(k + 1):
                matrix[k, j, s] += weight * fractions[j, i]

    # Sweep out one pivot after another, for all subjects at once. That leaves minus the inverse.
    log_det, column, pivot = np.zeros(count), np.empty((types, count)), np.empty(count)
    for p in range(types):
        for k in range(types):
            for s in range(count):
                column[k, s] = matrix[max(k, p), min(k, p), s]
        for s in range(count):
            log_det[s] -= log(column[p, s])
            pivot[s] = 1 / column[p, s]
            column[p, s] = -1.0
        for k in range(types):
            for j in range(k + 1):
                if k == p or j == p:
                    for s in range(count):
                        matrix[k, j, s] = -column[k, s] * column[j, s] * pivot[s]
                else:
                    for s in range(count):
                        matrix[k, j, s] -= column[k, s] * column[j, s] * pivot[s]
    mean, covariance = np.zeros((types, count)), np.empty((types, types, count))
    for k in range(types):
        for j in range(types):
            for s in range(count):
                covariance[k, j, s] = -matrix[max(k, j), min(k, j), s]
                mean[k, s] += covariance[k, j, s] * pull[j, s]
    return mean, covariance, log_det


@kernel
def repeated_normal_mixture(
    x: Array, alpha: Array, effect: Array, beta: Array, covariance: Array, noise: float,
    fractions: Array, cell_design: Array, bulk_design: Array, subject: Array,
) -> tuple[Array, Array, Array, Array, Array, float]:  # fmt: skip
    """A subject's log density is shared equally among its samples."""
    residual = residuals(x, cell_levels(alpha, effect, cell_design), beta, fractions, bulk_design)
    precision, log_det = invert(covariance)
    types, count = alpha.size, count_subjects(subject)
    mean, spread, log_dets = subject_posterior(residual, precision, noise, fractions, subject, count)

    d_mean, sizes, squares, leftover = np.empty(x.size), np.zeros(count), np.zeros(count), 0.0
    for i in range(x.size):
        s, rest = np.uint64(subject[i]), residual[i]
        for k in range(types):
            rest -= fractions[k, i] * mean[k, s]
        d_mean[i] = rest / noise
        sizes[s] += 1
        squares[s] += residual[i] * d_mean[i]
        leftover += d_mean[i] * d_mean[i] - 1 / noise
    logp, per_sample = np.empty(x.size), np.log(noise) + LOG_2PI
    for i in range(x.size):
        s = np.uint64(subject[i])
        logp[i] = -(per_sample + (squares[s] + log_det - log_dets[s]) / sizes[s]) / 2

    # Fisher's identity: the gradient is the expected gradient of the model with u kept.
    excess, explained = np.empty((types, types)), 0.0
    for k in range(types):
        for j in range(k + 1):
            unexplained, moment = 0.0, 0.0
            for s in range(count):
                unexplained += spread[k, j, s] - covariance[k, j]
                moment += mean[k, s] * mean[j, s]
            excess[k, j] = excess[j, k] = (unexplained + moment) / 2
            explained -= (1 if j == k else 2) * precision[k, j] * unexplained
    d_alpha, d_effect = level_gradients(fractions, d_mean, cell_design)
    d_covariance = multiply(multiply(precision, excess), precision)
    d_noise = (leftover + explained / noise) / 2
    return logp, d_alpha, d_effect, inner_products(bulk_design, d_mean), d_covariance, d_noise


def subject_deviations(
    rng: np.random.Generator, covariance: Array, samples: int, subject: Array | None
) -> Array:
    """A draw of u, as type x sample."""
    units = np.arange(samples) if subject is None else subject.astype(int)
    return rng.multivariate_normal(np.zeros(len(covariance)), covariance, units.max() + 1)[units].T


_WRT = {"alpha": 1, "effect": 2, "beta": 1, "covariance": 2, "noise": 0}


class _NormalMixtureRV(FusedRV):
    name, signature = "cts_normal_mixture", "(k),(t,k),(c),(k,k),(),(k,n),(t,n),(c,n)->(n)"
    _print_name = ("NormalMixture", r"\operatorname{NormalMixture}")
    density = DensityOp(normal_mixture, ndim=1, wrt=_WRT)

    @staticmethod
    def draw(
        rng: np.random.Generator, alpha: Array, effect: Array, beta: Array, covariance: Array, noise: float,
        fractions: Array, cell_design: Array, bulk_design: Array, subject: Array | None = None,
    ) -> Array:  # fmt: skip
        levels = (
            alpha[:, None]
            + effect.reshape(-1, alpha.size).T @ cell_design
            + subject_deviations(rng, covariance, fractions.shape[1], subject)
        )
        return rng.normal((fractions * levels).sum(0) + beta @ bulk_design, np.sqrt(noise))

    @staticmethod
    def start(alpha: Any, *parameters: Any) -> Any:
        return alpha @ parameters[4]


class _RepeatedNormalMixtureRV(_NormalMixtureRV):
    name, signature = "cts_repeated_normal_mixture", _NormalMixtureRV.signature.replace("->", ",(n)->")
    density = DensityOp(repeated_normal_mixture, ndim=1, wrt=_WRT)


class NormalMixture(FusedDistribution):
    """Takes the arguments of `normal_mixture` that follow x."""

    rv_op = _NormalMixtureRV()


class RepeatedNormalMixture(FusedDistribution):
    """Takes the arguments of `repeated_normal_mixture` that follow x."""

    rv_op = _RepeatedNormalMixtureRV()
