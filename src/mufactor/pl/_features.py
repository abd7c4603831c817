"""The fitted features that a plot draws: their labels, colours and standardised loadings."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from .._scverse.stored import Stored
from ._style import colors
from ._text import side_legend, swatch


class DrawnFeatures:
    """The features of one modality, or of all."""

    places: np.ndarray
    """Their positions among the fitted features, (features,)."""
    loadings: np.ndarray
    """Standardised, (factors, features)."""
    modality: np.ndarray
    """Each feature's place in `modalities`, (features,)."""
    palette: np.ndarray
    """(modalities, RGBA)"""
    colors: np.ndarray
    """(features, RGBA)"""

    def __init__(self, stored: Stored, modality: str | None, gene_symbols: str | None) -> None:
        features = stored.features(gene_symbols)
        self.places, self.labels = features.choose(modality)
        self.loadings = stored.fit.standardised_loadings[self.places].T
        self.modalities = features.modalities
        self.modality = features.modality[self.places]
        self.palette = to_rgba_array(colors(len(self.modalities)))
        self.colors = self.palette[self.modality]

    def top(self, factor: int, n_top: int) -> np.ndarray:
        """Find the largest loadings of either sign. A program's fixed zeros don't count."""
        sizes = np.abs(self.loadings[factor])
        largest_first = np.argsort(-sizes, kind="stable")
        return largest_first[: min(n_top, np.count_nonzero(sizes))]

    def legend(self, ax: Axes, shown: np.ndarray, on_figure: bool) -> None:
        """Name the modalities of the features shown, if the model has several."""
        if len(self.modalities) == 1 or not len(shown):
            return
        handles = [swatch(self.modalities[index], self.palette[index]) for index in np.unique(self.modality[shown])]
        if on_figure:
            ax.figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
        else:
            side_legend(ax, handles)
