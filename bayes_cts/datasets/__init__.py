"""Example data: blood cells of healthy donors and of patients with severe COVID-19.

The bulk is summed from single cells, so each sample's true cell-type expression is known. The reference's
cells come from other donors. `covid/README.md` gives the source and the licence.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cts.data.reference import Reference
from bayes_cts.data.study import Study
from bayes_cts.data.tables import read_table

if TYPE_CHECKING:
    from anndata import AnnData

__all__ = ["covid_cells", "covid_files", "covid_reference", "covid_study", "covid_truth"]

_FOLDER = Path(__file__).parent / "covid"


def covid_files(*, repeated: bool = False) -> dict[str, Path]:
    """Paths of the "bulk" (counts), "fractions" (shares of RNA), "samples" and "cells" files.

    The tables have one sample a donor, or with `repeated` every sample of each donor.
    """
    suffix = "_repeated" if repeated else ""
    tables = {name: _FOLDER / f"{name}{suffix}.csv" for name in ("bulk", "fractions", "samples")}
    return tables | {"cells": _FOLDER / "cells.h5ad"}


def covid_study(*, repeated: bool = False) -> Study:
    """Counts of 1,000 genes, summed from single cells of five types.

    There is one sample a donor, or with `repeated` up to four. The sample columns are `donor`, `timepoint`,
    `condition` (healthy, severe), `batch` and `age_group`.
    """
    files = covid_files(repeated=repeated)
    samples = read_table(files["samples"])
    samples["condition"] = pd.Categorical(samples["condition"], ["healthy", "severe"])
    return Study(files["bulk"], files["fractions"], samples, scale="counts")


def covid_cells() -> "AnnData":
    """Raw counts of cells from donors who are not in the bulk, with `cell_type`, `donor` and `condition`."""
    import anndata

    cells: Any = anndata.read_h5ad(covid_files()["cells"])
    cells.X = cells.X.astype(np.float32)  # stored narrow, which would overflow in arithmetic
    return cells


def covid_reference() -> Reference:
    """The reference made from `covid_cells`, pooled over conditions."""
    return Reference.from_cells(covid_files()["cells"], cell_type="cell_type", donor="donor")


def covid_truth() -> xr.Dataset:
    """What the bulk was summed from: `counts` (gene, cell_type, obs) and `n_cells`, for every sample."""
    truth = xr.load_dataset(_FOLDER / "truth.nc", engine="h5netcdf").drop_encoding().astype(np.int64)
    return truth.assign_coords({dim: truth[dim].to_numpy().astype(object) for dim in truth.dims})
