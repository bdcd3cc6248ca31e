"""CPU time to read and summarise whole-genome input: python -m benchmarks.inputs"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from bayes_cts.data.bulk import read_bulk
from bayes_cts.data.reference import Reference
from bayes_cts.data.study import Study

GENES, SAMPLES, TYPES = 20_000, 600, 12
CELLS, DONORS, GENES_A_CELL = 1_000_000, 50, 100


def seconds(job: Callable[[], Any]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def compare(name: str, job: Callable[[], Any], baseline_name: str, baseline: Callable[[], Any]) -> None:
    ours, theirs = seconds(job), seconds(baseline)
    print(f"{name}: {ours:.2f} s, {ours / theirs:.1f} times {baseline_name}")


def main() -> None:
    rng = np.random.default_rng(0)
    genes = [f"g{i}" for i in range(GENES)]
    counts = rng.poisson(rng.lognormal(4, 2, (GENES, 1)), (GENES, SAMPLES))
    bulk = pd.DataFrame(counts, genes).add_prefix("s")
    fractions = pd.DataFrame(rng.dirichlet(np.ones(TYPES), SAMPLES), bulk.columns)
    with tempfile.TemporaryDirectory() as folder:
        bulk.to_csv(path := Path(folder) / "bulk.csv")
        compare("read_bulk", lambda: read_bulk(path), "pandas.read_csv", lambda: pd.read_csv(path))
    compare(
        "Study",
        lambda: Study(bulk, fractions, scale="counts"),
        "the upper quartiles alone",
        lambda: np.quantile(counts, 0.75, axis=0),
    )

    stride = GENES // GENES_A_CELL
    columns = rng.integers(stride, size=(CELLS, GENES_A_CELL), dtype=np.int32)
    columns += np.arange(0, GENES, stride, dtype=np.int32)
    starts = np.arange(0, columns.size + 1, GENES_A_CELL, dtype=np.int32)
    matrix = sparse.csr_matrix((np.ones(columns.size, np.float32), columns.ravel(), starts), (CELLS, GENES))
    obs = pd.DataFrame({"type": rng.integers(TYPES, size=CELLS), "donor": rng.integers(DONORS, size=CELLS)})
    cells = anndata.AnnData(matrix, obs.rename(index=str), pd.DataFrame(index=genes))
    compare(
        "Reference.from_cells",
        lambda: Reference.from_cells(cells, cell_type="type", donor="donor"),
        "summing each gene",
        lambda: matrix.sum(0),
    )


if __name__ == "__main__":
    main()
