"""Labelled tables in and out."""

import os
from pathlib import Path

import pandas as pd

from bayes_cts.data.labels import as_labels

type TableSource = pd.DataFrame | str | os.PathLike[str]


def read_table(
    source: TableSource, what: str = "the table", *, notes: list[str] | None = None
) -> pd.DataFrame:
    """Read a table whose first column labels its rows."""
    if not isinstance(source, pd.DataFrame):
        path = Path(source)
        source = pd.read_csv(path, index_col=0, sep="\t" if ".tsv" in path.suffixes else ",")
    return source.set_axis(as_labels(source.index, what)).set_axis(as_labels(source.columns, what), axis=1)


def read_numbers(source: TableSource, what: str, *, notes: list[str] | None = None) -> pd.DataFrame:
    """Read a labelled table of numbers, as float64."""
    return read_table(source, what).astype(float)


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table."""
    frame.to_csv(path)
