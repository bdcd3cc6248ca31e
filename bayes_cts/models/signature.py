"""What a user's own model computes, in a few numbers, so that a redefined class is noticed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from bayes_cts.models.base import Model


def signature_of(model: "Model") -> dict[str, Any] | None:
    """The variables, and the log density of a few genes at fixed points. None for the package's models.

    Unlike a checksum of the source, it ignores comments and sees changes in whatever the class calls.
    """
    if type(model).__module__.startswith("bayes_cts."):
        return None
    compiled, genes = model.compile(), model.genes[model.skipped == ""]
    compiled.prepare()
    points = np.sin(np.arange(1, 2 * compiled.size + 1)).reshape(2, -1) / 3
    densities = [
        compiled.laplace(model.gene_data(gene), sheared=False).call.rows(points, compiled.size + 1)[:, -1]
        for gene in genes[[0, len(genes) // 2, -1]]
    ]
    return {
        "variables": [[name, *compiled.dims(name)] for name in compiled.reported_shapes],
        "values": [f"{value:.10g}" for value in [model.log2_per_unit, *np.ravel(densities)]],
    }


def same_signature(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> bool:
    if one is None or other is None:
        return one is other
    values = [np.array(signature["values"], dtype=float) for signature in (one, other)]
    return one["variables"] == other["variables"] and np.allclose(values[0], values[1], 1e-8, equal_nan=True)
