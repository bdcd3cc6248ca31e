"""The look that all plots share: colours, labels, panels and legends."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

type Colors = Mapping[str, Any] | None

# Okabe and Ito's colours without their yellow, which is faint on white, and then Tol's muted ones.
_PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"),
    *("#332288", "#999933", "#882255", "#44AA99", "#661100", "#000000"),
)
GREY, DARK, ALARM = "#BBBBBB", "#444444", "#D55E00"
#: Panels with more points than this hold them as an image, so that a PDF of 20,000 genes stays small.
MOST_VECTOR_POINTS = 2000
SMALL, NORMAL = 8, 9


def type_colors(cell_types: Iterable[str], colors: Colors = None) -> dict[str, Any]:
    """Each type's colour, given out in alphabetical order. Entries of `colors` take precedence.

    Pass the result as `colors=` to keep a study's colours in the plot of a table that lacks some types.
    """
    return dict(zip(sorted(set(map(str, cell_types))), cycle(_PALETTE))) | dict(colors or {})


def plain(label: object, width: int = 28, lines: int = 2) -> str:
    """A user's label, wrapped, and with no `$` that matplotlib would read as maths.

    One that is too long loses its middle, since related names tend to differ at the end.
    """
    text, room = " ".join(str(label).split()), width * lines
    wrapped = textwrap.wrap(text, width)
    while len(wrapped) > lines:
        room -= 2
        wrapped = textwrap.wrap(f"{text[: room // 2]}…{text[-(room // 2) :]}", width)
    return "\n".join(wrapped).replace("$", r"\$")


def single_panel(ax: Axes | None, width: float, height: float) -> Axes:
    return _tidy(ax or plt.subplots(figsize=(width, height), layout="constrained")[1])


def panels(
    titles: Sequence[object], *, width: float = 2.3, height: float = 2.2, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A panel for each title, in rows of up to four that are as even as can be."""
    rows = ceil(len(titles) / 4)
    columns = ceil(len(titles) / rows)
    size = max(width * columns, 3.4) + 0.4, height * rows + 0.6
    figure, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **shared)
    axes = list(grid.flat)
    for position in range(len(titles), len(axes)):
        axes[position].remove()
        axes[position - columns].tick_params(labelbottom=True)
    for ax, title in zip(axes, titles):
        _tidy(ax).set_title(plain(title, 26), fontsize=NORMAL)
    return figure, axes[: len(titles)]


def label_panels(figure: Figure, x: str, y: str) -> None:
    figure.supxlabel(x, fontsize=NORMAL)
    figure.supylabel(y, fontsize=NORMAL)


def label_rows(ax: Axes, labels: Sequence[object], width: int = 28) -> None:
    """Name the rows 0, 1, ... from the top."""
    ax.set_yticks(np.arange(len(labels)), [plain(label, width) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def dot(color: Any = DARK, marker: str = "o", markersize: Any = 5, **options: Any) -> Line2D:
    """A legend's entry for a kind of point."""
    return Line2D([], [], color=color, marker=marker, linestyle="", markersize=markersize, **options)


def side_legend(owner: Axes | Figure, entries: Mapping[str, Any], title: str | None = None) -> None:
    """A legend to the right, where it covers no data."""
    place: dict[str, Any] = {"loc": "outside right center"}
    if isinstance(owner, Axes):
        place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
    owner.legend(
        list(entries.values()),
        [plain(label, 24) for label in entries],
        title=title and plain(title, 24),
        frameon=False,
        fontsize=SMALL,
        title_fontsize=SMALL,
        alignment="left",
        **place,
    )


def _tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=SMALL)
    ax.xaxis.label.set_fontsize(NORMAL)
    ax.yaxis.label.set_fontsize(NORMAL)
    return ax
