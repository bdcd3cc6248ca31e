"""The linear predictors that all likelihoods share, and their gradients. Samples are the last axis."""

import numpy as np

from bayes_cts.inference.native import in_place, inner


@in_place
def add_combination(weights: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out += weights @ rows`. Three rows a pass make far fewer trips to memory than one."""
    whole = weights.size // 3
    for block in range(whole):
        j = 3 * block
        a, b, c = weights[j], weights[j + 1], weights[j + 2]
        for i in range(out.size):
            out[i] += a * rows[j, i] + b * rows[j + 1, i] + c * rows[j + 2, i]
    for j in range(3 * whole, weights.size):
        a = weights[j]
        for i in range(out.size):
            out[i] += a * rows[j, i]


@in_place
def fill_inner_products(rows: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """`out = rows @ vector`, likewise."""
    whole = len(rows) // 3
    for block in range(whole):
        j, a, b, c = 3 * block, 0.0, 0.0, 0.0
        for i in range(vector.size):
            a += rows[j, i] * vector[i]
            b += rows[j + 1, i] * vector[i]
            c += rows[j + 2, i] * vector[i]
        out[j], out[j + 1], out[j + 2] = a, b, c
    for j in range(3 * whole, len(rows)):
        a = 0.0
        for i in range(vector.size):
            a += rows[j, i] * vector[i]
        out[j] = a


@inner
def inner_products(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    out = np.empty(len(rows))
    fill_inner_products(rows, vector, out)
    return out


@inner
def cell_levels(baseline: np.ndarray, effect: np.ndarray, cell_design: np.ndarray) -> np.ndarray:
    """Each type's expected level in each sample."""
    levels = np.empty((baseline.size, cell_design.shape[1]))
    for k in range(baseline.size):
        level = baseline[k]
        for i in range(levels.shape[1]):
            levels[k, i] = level
        for t in range(len(effect)):
            slope = effect[t, k]
            for i in range(levels.shape[1]):
                levels[k, i] += slope * cell_design[t, i]
    return levels


@inner
def level_gradients(
    weights: np.ndarray, scale: np.ndarray, cell_design: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gradients for `baseline` and `effect`, where that of the levels is `weights * scale`."""
    d_effect = np.empty((len(cell_design), len(weights)))
    for t in range(len(cell_design)):
        scaled = np.empty(scale.size)
        for i in range(scale.size):
            scaled[i] = scale[i] * cell_design[t, i]
        fill_inner_products(weights, scaled, d_effect[t])
    return inner_products(weights, scale), d_effect


@inner
def outer_sum(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`rows @ diag(weights) @ rows.T`."""
    out = np.empty((len(rows), len(rows)))
    for k in range(len(rows)):
        for j in range(k + 1):
            total = 0.0
            for i in range(weights.size):
                total += weights[i] * rows[k, i] * rows[j, i]
            out[k, j] = out[j, k] = total
    return out
