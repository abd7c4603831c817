"""What every plot shares: axes, colours, safe labels, and scanpy's `show` and `return_fig`."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#8C8C8C"
DIVERGING, SEQUENTIAL = "RdBu_r", "viridis"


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
    """Return the figure if asked to, else show it, else return the axes. The caller's own `ax` isn't shown by default."""
    first = axes[0] if isinstance(axes, list) else axes
    if return_fig:
        figure: Figure | None = first.get_figure(root=True)
        return figure
    if (ax is None) if show is None else show:
        plt.show()
        return None
    return axes
