"""The colours that all plots share."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE = "#0072B2"
ORANGE = "#D55E00"
SKY_BLUE = "#56B4E9"
BLACK = "#000000"
PALETTE = (BLUE, ORANGE, "#009E73", "#CC79A7", "#E69F00", SKY_BLUE, BLACK, "#F0E442")

GREY = "#8C8C8C"
INK = "#333333"
DIVERGING = "RdBu_r"
SEQUENTIAL = "viridis"
MARKERS = "osD^vP*X"


def colors(n_groups: int) -> list[Any]:
    """Pick a colour for each group."""
    if n_groups <= len(PALETTE):
        return list(PALETTE[:n_groups])
    return list(plt.get_cmap(SEQUENTIAL)(np.linspace(0, 0.95, n_groups)))
