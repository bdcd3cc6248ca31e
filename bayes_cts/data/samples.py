"""The table of sample annotations, and its form on disk."""

import json
from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.data.labels import match_names, pair_names, require_unique
from bayes_cts.data.tables import TableSource, read_table
from bayes_cts.errors import InputError


def align_samples(source: TableSource, obs: pd.Index, notes: list[str]) -> pd.DataFrame:
    """Read a table with a row for each sample, and put it in the order of `obs`."""
    table = read_table(source, "the sample table", notes=notes)
    require_unique(table.columns, "columns of the sample table")
    if not obs.equals(table.index):
        table = _indexed_by_sample(table, obs)
    rows = match_names(
        obs, table.index, kind="samples", source="the bulk", target="the sample table", notes=notes
    )
    table = table.iloc[rows].set_axis(obs)
    return pd.DataFrame({name: _tidy(column, notes) for name, column in table.items()}, index=obs).set_axis(
        table.columns, axis=1
    )


def _indexed_by_sample(table: pd.DataFrame, obs: pd.Index) -> pd.DataFrame:
    if not obs.isin(table.index).any() and (pair_names(obs, table.columns) >= 0).all():
        raise InputError(
            "The sample table looks transposed: it must have a row for each sample. Transpose it (.T)."
        )
    return table


def _tidy(column: pd.Series, notes: list[str]) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    return column.infer_objects()


def samples_to_json(samples: pd.DataFrame) -> str:
    """Text that holds any column name and dtype, which netCDF and zarr variables do not."""
    return json.dumps([{"name": name, **_encode(column)} for name, column in samples.items()])


def _encode(column: pd.Series) -> dict[str, Any]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = _encode(column.cat.categories.to_series())
        return {"levels": levels, "ordered": bool(column.cat.ordered), "codes": column.cat.codes.tolist()}

    def plain(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, str | int | float) else str(value)

    values = [None if absent else plain(value) for value, absent in zip(column.tolist(), column.isna())]
    dtype = "str" if isinstance(column.dtype, pd.IntervalDtype) else str(column.dtype)
    return {"dtype": dtype, "values": values}


def samples_from_json(text: str, obs: pd.Index) -> pd.DataFrame:
    columns = {column["name"]: _decode(column).set_axis(obs) for column in json.loads(text)}
    return pd.DataFrame(columns, index=obs, columns=pd.Index(list(columns), dtype="str"))


def _decode(column: dict[str, Any]) -> pd.Series:
    if "levels" in column:
        levels = pd.Index(_decode(column["levels"]))
        return pd.Series(pd.Categorical.from_codes(column["codes"], levels, ordered=column["ordered"]))
    return pd.Series([np.nan if v is None else v for v in column["values"]], dtype=object).astype(
        column["dtype"]
    )
