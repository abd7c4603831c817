"""Draw a table as colours. Sizes are in inches."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.image import AxesImage

from ._figure import height_of, panel, width_of
from ._text import longest, name_ticks, number

LONGEST_COLOR_BAR = 2.5
COLOR_BAR_THICKNESS = 0.12
BRIGHTNESS = (0.3, 0.59, 0.11)
"""How bright red, green and blue look."""


def heatmap_panel(ax: Axes | None, table: pd.DataFrame, cell_size: tuple[float, float]) -> Axes:
    """Use the caller's axes, or make a figure that gives each of a table's cells this width and height."""
    n_rows, n_columns = table.shape
    cell_width, cell_height = cell_size
    width = max(cell_width * n_columns, 1.2) + longest(table.index) + 1.5
    height = max(cell_height * n_rows, 1.6) + longest(table.columns) + 0.8
    return panel(ax, (width, height))


def heatmap(
    ax: Axes, table: pd.DataFrame, title: str, cmap: str, limits: tuple[float, float], texts: np.ndarray | None = None
) -> Colorbar:
    """Draw a table with a colour bar. `texts` has the table's shape, and is written in its cells."""
    values = table.to_numpy(dtype=float)
    low, high = limits
    image = ax.imshow(values, cmap, vmin=low, vmax=high, aspect="auto", interpolation="none")
    # The row names and the colour bar will take their share of the width.
    share = max(1 - (longest(table.index) + 0.6) / width_of(ax), 0.2)
    name_ticks(ax, "x", table.columns, room=share / table.shape[1])
    name_ticks(ax, "y", table.index)
    ax.tick_params(length=0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    bar = _color_bar(ax, image, title)
    if texts is not None:
        is_dark = image.to_rgba(values)[..., :3] @ BRIGHTNESS < 0.5
        for row, column in np.argwhere(texts != ""):
            color = "white" if is_dark[row, column] else "black"
            ax.text(column, row, texts[row, column], ha="center", va="center", fontsize=7, color=color, in_layout=False)
    return bar


def numbers_in(table: pd.DataFrame, decimals: int) -> np.ndarray:
    """Format each of a table's numbers, with no sign on a zero."""
    return table.map(number, spec=f"z.{decimals}f").to_numpy()


def _color_bar(ax: Axes, image: AxesImage, title: str) -> Colorbar:
    """Keep one thickness and at most one length, whatever the size of the table."""
    length = min(height_of(ax), LONGEST_COLOR_BAR)
    bar = ax.figure.colorbar(
        image, ax=ax, shrink=length / height_of(ax), aspect=length / COLOR_BAR_THICKNESS, pad=0.15 / width_of(ax)
    )
    bar.set_label(title, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    return bar
