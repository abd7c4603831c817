"""What every plot shares: axes, colours, safe labels, and scanpy's `show` and `return_fig`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._util.messages import unknown

Factors: TypeAlias = str | int | Iterable[str | int] | None
Plot = TypeVar("Plot", bound=Callable[..., Any])

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#8C8C8C"
DIVERGING, SEQUENTIAL = "RdBu_r", "viridis"
INK = "#333333"
MARKERS = "osD^vP*X"
LEGEND_ROWS = 17

_SHARED_DOCS = {
    "{data}": "data\n    An object with a fit.",
    "{gene_symbols}": "gene_symbols\n    A `var` column of names to use for the features.",
    "{residuals}": """modality
    One modality. By default all, each in its own colour.
features
    Fitted features to draw, each on its own. By default a modality's features are pooled.
max_cells
    How many cells to draw at random. By default as many as keep the plot quick. The plot says how many it used.
rng
    Seed of that choice, and of the randomised residuals of counts and censored values.""",
    "{key}": "key\n    The fit to use.",
    "{key_added}": "key_added\n    That of the tool whose result is drawn.",
    "{ax}": "ax\n    Axes to draw on.",
    "{show}": """show
    Whether to show the figure. By default it is shown unless `ax` is given.
return_fig
    Whether to return the figure.

Returns
-------
The figure with `return_fig`, else `None` if it was shown, else the axes: a list where there are several.""",
}


def documented(plot: Plot) -> Plot:
    """Fill in the parts of a docstring that many plots share."""
    lines = inspect.cleandoc(plot.__doc__ or "").splitlines()
    plot.__doc__ = "\n".join(_SHARED_DOCS.get(line, line) for line in lines)
    return plot


def label(name: Any, width: int = 28) -> str:
    """Make a user's name into a label that matplotlib draws as it is, shortened in the middle if it is long."""
    text = " ".join(str(name).split())
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-(width - width // 2 - 1) :]}"
    # A legend would skip a label that starts with an underscore.
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def colors(n: int) -> list[Any]:
    """Pick a colour for each of n groups."""
    return list(PALETTE[:n]) if n <= len(PALETTE) else list(plt.get_cmap("viridis")(np.linspace(0, 0.95, n)))


def panel(ax: Axes | None, size: tuple[float, float] = (4.5, 3.5)) -> Axes:
    """Use the caller's axes, or make a figure with one panel."""
    return panels(1, size=size)[0] if ax is None else ax


def panels(n: int, n_columns: int = 3, size: tuple[float, float] = (3.5, 3), **options: Any) -> list[Axes]:
    """Make a figure with n panels, each of this size in inches."""
    n_columns = min(n, n_columns)
    n_rows = -(-n // n_columns)
    figsize = size[0] * n_columns, size[1] * n_rows
    axes = plt.subplots(n_rows, n_columns, figsize=figsize, layout="constrained", squeeze=False, **options)[1].ravel()
    for ax in axes[n:]:
        ax.remove()
    for ax in axes[:n]:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(False)
    return list(axes[:n])


def finish(axes: Axes | list[Axes], *, show: bool | None, return_fig: bool, ax: Axes | None = None) -> Any:
    """Return the figure if asked to, else show it, else return the axes. A given `ax` isn't shown by default."""
    first = axes[0] if isinstance(axes, list) else axes
    if return_fig:
        figure: Figure | None = first.get_figure(root=True)
        return figure
    if (ax is None) if show is None else show:
        plt.show()
        return None
    return axes


def panels_for(n: int, ax: Axes | None, n_columns: int, size: tuple[float, float], **options: Any) -> list[Axes]:
    """Make a panel for each of n factors, or use the caller's axes for one."""
    if ax is not None and n > 1:
        raise ValueError(f"`ax` holds one panel, but these factors need {n}. Name fewer factors, or leave `ax` out.")
    return panels(n, n_columns, size, **options) if ax is None else [ax]


def one_or_all(axes: list[Axes]) -> Axes | list[Axes]:
    """Unwrap a single panel."""
    return axes[0] if len(axes) == 1 else axes


def pick_factors(names: Sequence[str], factors: Factors, default: int | None = None) -> list[int]:
    """Find factors by name, where `3` stands for `"Factor3"`. `None` is the first `default`, or all."""
    if factors is None:
        return list(range(len(names)))[:default]
    asked = [factors] if isinstance(factors, str) or not isinstance(factors, Iterable) else list(factors)
    wanted = [name if isinstance(name, str) else f"Factor{name}" for name in asked]
    for name in (name for name in wanted if name not in names):
        raise KeyError(unknown("factor", name, names))
    if not wanted:
        raise ValueError("`factors` is empty. Name at least one factor.")
    return [names.index(name) for name in dict.fromkeys(wanted)]


def check_positive(**counts: Any) -> None:
    """Refuse a count that isn't a whole number above zero."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"`{name}` must be a whole number of at least 1, not {count!r}.")


def name_ticks(
    ax: Axes, axis: str, names: Iterable[Any], at: Any = None, most: int | None = None, room: float | None = None
) -> None:
    """Name categories, thinned to `most`, and turned where they would collide.

    `room` is the share of the axis between the closest two, if they aren't evenly spaced.
    """
    texts = [label(name) for name in names]
    step = 1 if most is None else max(-(-len(texts) // most), 1)
    at, texts = (np.arange(len(texts)) if at is None else np.asarray(at))[::step], texts[::step]
    style: dict[str, Any] = {"fontsize": 9 if len(texts) <= 12 else 8}
    room = inches(ax)[0] * (room or 1 / max(len(texts), 1))
    if axis == "x" and 0.1 * max(map(len, texts), default=0) > room:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if room > 0.3 else {"rotation": 90}
    getattr(ax, f"set_{axis}ticks")(at, texts, **style)


def longest(names: Iterable[Any]) -> float:
    """Estimate the inches that the longest of some labels takes."""
    return 0.075 * max(len(label(name)) for name in names)


def inches(ax: Axes) -> tuple[float, float]:
    """Measure a panel before the layout is final."""
    return ax.bbox.width / ax.figure.dpi, ax.bbox.height / ax.figure.dpi


def note(ax: Axes, text: str) -> None:
    """Say above a panel what it was drawn from."""
    ax.set_title(text, loc="right", fontsize=8, color="#595959", pad=3)


def swatches(names: Iterable[Any], shades: Iterable[Any]) -> list[Line2D]:
    """Make a legend's entries."""
    return [Line2D([], [], color=c, marker="o", ls="", label=label(n)) for n, c in zip(names, shades, strict=True)]


def side_legend(ax: Axes, handles: list[Any], title: str | None = None, on_figure: bool = False) -> None:
    """Put a legend to the right of a panel or of its figure, where it covers nothing."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    style: dict[str, Any] = {"frameon": False, "fontsize": 8, "title_fontsize": 9, "handletextpad": 0.4}
    owner, place = (ax.figure, {"loc": "outside right upper"}) if on_figure else (ax, place)
    owner.legend(handles=handles, title=title, ncols=max(-(-len(handles) // LEGEND_ROWS), 1), **style, **place)


def heatmap_panel(ax: Axes | None, table: pd.DataFrame, cell: tuple[float, float]) -> Axes:
    """Use the caller's axes, or make a figure that gives each of a table's cells this size in inches."""
    width = max(cell[0] * table.shape[1], 1.2) + longest(table.index) + 1.5
    return panel(ax, (width, max(cell[1] * len(table), 1.6) + longest(table.columns) + 0.8))


def heatmap(
    ax: Axes, table: pd.DataFrame, title: str, cmap: str, limits: tuple[float, float], texts: Any = None
) -> None:
    """Draw a table with a colour bar, and with `texts` in its cells."""
    image = ax.imshow(
        table.to_numpy(dtype=float), cmap, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none"
    )
    # The row names and the colour bar will take their share of the width.
    share = max(1 - (longest(table.index) + 0.6) / inches(ax)[0], 0.2)
    name_ticks(ax, "x", table.columns, room=share / table.shape[1])
    name_ticks(ax, "y", table.index)
    ax.tick_params(length=0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    width, height = inches(ax)
    # The bar keeps one thickness and at most one length, whatever the size of the table.
    length = min(height, 2.5)
    bar = ax.figure.colorbar(image, ax=ax, shrink=length / height, aspect=length / 0.12, pad=0.15 / width)
    bar.set_label(title, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    is_dark = image.to_rgba(table.to_numpy(dtype=float))[..., :3] @ [0.3, 0.59, 0.11] < 0.5
    for row, column in np.argwhere(texts != "") if texts is not None else ():
        color = "white" if is_dark[row, column] else "black"
        ax.text(column, row, texts[row, column], ha="center", va="center", fontsize=7, color=color, in_layout=False)
