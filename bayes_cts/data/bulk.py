"""The bulk table."""

from typing import Any

import pandas as pd

from bayes_cts.data.labels import require_unique
from bayes_cts.data.tables import read_numbers


def read_bulk(source: Any, *, scale: str | None = None, notes: list[str] | None = None) -> pd.DataFrame:
    """Read a table, an AnnData or a path as a gene x sample table of float64."""
    if hasattr(source, "obs_names"):
        source = source.to_df().T
    bulk = read_numbers(source, "the bulk", notes=notes)
    require_unique(bulk.index, "genes")
    require_unique(bulk.columns, "samples in the bulk")
    return bulk


def bulk_annotations(source: Any) -> pd.DataFrame | None:
    """The sample table that an AnnData carries."""
    return getattr(source, "obs", None) if hasattr(source, "obs_names") else None
