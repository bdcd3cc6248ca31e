"""What the page is made of: tables of plain text, and figures as data. The template does the escaping."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# A figure has this many dots for each CSS pixel, which keeps it sharp on a dense screen and in print.
_DPI, _PIXELS_AN_INCH = 160, 100


@dataclass(frozen=True)
class Table:
    headers: list[str]
    numeric: list[bool]
    rows: list[list[str]]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Table":
        """A named index becomes the first column."""
        frame = frame.reset_index(drop=frame.index.name is None)
        return cls(
            [str(name) for name in frame.columns],
            [dtype.kind in "iuf" for dtype in frame.dtypes],
            [[as_text(value) for value in row] for row in frame.itertuples(index=False)],
        )


@dataclass(frozen=True)
class Picture:
    png: str
    width: int
    description: str

    @classmethod
    def of(cls, drawn: Axes | Figure, description: str) -> "Picture":
        """Closes the figure."""
        figure: Any = drawn.figure
        png = io.BytesIO()
        try:
            figure.savefig(png, format="png", dpi=_DPI, facecolor="white")
        finally:
            plt.close(figure)
        width = round(_PIXELS_AN_INCH * figure.get_figwidth())
        return cls(base64.b64encode(png.getvalue()).decode(), width, description)


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.isna(value):
        return ""
    if isinstance(value, int | float | np.number):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3g}"
    return str(value)
