"""Make a plot's panels, and end it as scanpy's `show` and `return_fig` do. Sizes are in inches."""

from __future__ import annotations

import math
from typing import Any, TypeAlias, TypeVar

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OnePanel: TypeAlias = Axes | Figure | None
"""What a plot with one panel returns."""
OneOrMorePanels: TypeAlias = Axes | list[Axes] | Figure | None
"""What a plot that can have several panels returns."""

Drawn = TypeVar("Drawn", bound=Axes | list[Axes])


def panel(ax: Axes | None, size: tuple[float, float] = (4.5, 3.5)) -> Axes:
    """Use the caller's axes, or make a figure with one panel."""
    return panels(1, size=size)[0] if ax is None else ax


def panels(n_panels: int, n_columns: int = 3, size: tuple[float, float] = (3.5, 3), **options: Any) -> list[Axes]:
    """Make a figure with some panels, each of this width and height."""
    n_columns = min(n_panels, n_columns)
    n_rows = math.ceil(n_panels / n_columns)
    width, height = size
    figsize = (width * n_columns, height * n_rows)
    _, grid = plt.subplots(n_rows, n_columns, figsize=figsize, layout="constrained", squeeze=False, **options)
    axes = list(grid.ravel())
    for spare in axes[n_panels:]:
        spare.remove()
    for ax in axes[:n_panels]:
        make_plain(ax)
    return axes[:n_panels]


def factor_panels(n_factors: int, ax: Axes | None, n_columns: int, size: tuple[float, float]) -> list[Axes]:
    """Make a panel for each factor, or use the caller's axes for one."""
    if ax is None:
        return panels(n_factors, n_columns, size)
    if n_factors > 1:
        raise ValueError(
            f"`ax` holds one panel, but these factors need {n_factors}. Name fewer factors, or leave `ax` out."
        )
    return [ax]


def columns_for(n_panels: int) -> int:
    """Put four small panels in a row, but nine in a square."""
    return 3 if n_panels == 9 else 4


def make_plain(ax: Axes) -> None:
    """Take away the grid, and the frame's top and right."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)


def width_of(ax: Axes) -> float:
    """Measure a panel before the layout is final."""
    return ax.bbox.width / ax.figure.dpi


def height_of(ax: Axes) -> float:
    """Measure a panel before the layout is final."""
    return ax.bbox.height / ax.figure.dpi


def one_or_all(axes: list[Axes]) -> Axes | list[Axes]:
    """Unwrap a single panel."""
    return axes[0] if len(axes) == 1 else axes


def finish(drawn: Drawn, *, show: bool | None, return_fig: bool, ax: Axes | None = None) -> Drawn | Figure | None:
    """Return the figure if asked to, else show it, else return the axes. A given `ax` isn't shown by default."""
    if return_fig:
        return _figure_of(drawn)
    if show is None:
        show = ax is None
    if show:
        plt.show()
        return None
    return drawn


def _figure_of(drawn: Axes | list[Axes]) -> Figure | None:
    first = drawn[0] if isinstance(drawn, list) else drawn
    return first.get_figure(root=True)
