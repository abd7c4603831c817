"""The fitted features that a plot draws: their labels, colours and standardised loadings."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from .._scverse.stored import Stored
from ._figure import colors, side_legend, swatches


class DrawnFeatures:
    """Those of one modality, or of all. `places` are their positions among the fitted features."""

    def __init__(self, stored: Stored, modality: str | None, gene_symbols: str | None) -> None:
        features = stored.features(gene_symbols)
        self.places, self.labels = features.choose(modality)
        self.loadings = stored.fit.standardised_loadings[self.places].T
        self.modalities = np.array(features.modalities)
        self.palette = to_rgba_array(colors(len(self.modalities)))
        self.owners = features.modality[self.places]
        self.colors = self.palette[self.owners]

    def top(self, factor: int, n: int) -> np.ndarray:
        """Find the largest loadings of either sign. A program's fixed zeros don't count."""
        size = np.abs(self.loadings[factor])
        return np.argsort(-size, kind="stable")[: min(n, np.count_nonzero(size))]

    def legend(self, axes: list[Axes], shown: Any, on_figure: bool) -> None:
        """Name the modalities of the features shown, if the model has several."""
        owners = np.unique(self.owners[shown])
        if len(self.modalities) == 1 or not len(owners):
            return
        handles = swatches(self.modalities[owners], self.palette[owners])
        if on_figure:
            axes[0].figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
        else:
            side_legend(axes[0], handles)
