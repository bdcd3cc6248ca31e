"""How a model prints, as text and in Jupyter."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bayes_cts.data.design import Design
from bayes_cts.data.display import summary_html, summary_text


def describe_design(design: Design) -> str:
    baselines = [f"{name} = {factor.levels[0]}" for name, factor in design.factors.items() if factor.levels]
    return (design.formula or "none") + (f" (baseline: {', '.join(baselines)})" if baselines else "")


def as_text(title: str, rows: Mapping[str, str], priors: pd.DataFrame) -> str:
    values = priors["value"].map(_format)
    widths = max(map(len, priors.index), default=0), min(max(map(len, values), default=0), 16)
    lines = [
        f"  {name:<{widths[0]}}  {value:<{widths[1]}}  {source:<7}  {meaning}"
        for name, value, source, meaning in zip(priors.index, values, priors["source"], priors["meaning"])
    ]
    return "\n".join([summary_text(title, dict(rows), ()), "", *lines]).rstrip()


def as_html(title: str, rows: Mapping[str, str], priors: pd.DataFrame) -> str:
    table = priors.assign(value=priors["value"].map(_format)).to_html(border=0) if len(priors) else ""
    return summary_html(title, dict(rows), ()) + table


def _format(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
