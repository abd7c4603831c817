"""The residuals of a seeded subset of cells, and the marks that the residual plots share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._checks import residual_profiles as profiles
from .._scverse.fitted_data import FittedData
from .._scverse.stored import Stored
from .._util.subsample import budget, pick, top_up
from ._arguments import check_positive
from ._figure import panel
from ._style import GREY, INK, colors
from ._text import LEGEND_ROWS, label, longest, note, side_legend

# How many entries keep a plot quick. Residuals cost less after an exact fit.
EXACT_ENTRIES = 2_100_000
OTHER_ENTRIES = 420_000
FEWEST_CELLS = 100
MOST_CELLS = 5000
CELLS_PER_GROUP = 5
MOST_DOTS = 4000
FEWEST_IN_BIN = 80
NORMAL_LIMIT = 1.96


class ResidualSeries(NamedTuple):
    """What gets one colour: a modality, or one feature."""

    name: str
    color: Any
    features: pd.Index
    residuals: np.ndarray
    """(cells, features), and NaN where not observed."""
    fitted: np.ndarray
    """(cells, features), and NaN where not observed."""


class _ChosenFeatures(NamedTuple):
    """The features to draw of one modality."""

    modality: int
    places: np.ndarray
    """Among the fitted features."""
    labels: pd.Index


class DrawnResiduals:
    """Reads only the chosen cells, and infers them with their fitted donor effects.

    With `groups`, a code for each cell, cells are drawn equally from each group, and never from group -1.
    """

    def __init__(
        self,
        stored: Stored,
        *,
        modality: str | None = None,
        features: str | Iterable[str] | None = None,
        gene_symbols: str | None = None,
        max_cells: int | None = None,
        rng: int | np.random.Generator | None = 0,
        groups: np.ndarray | None = None,
    ) -> None:
        chosen = _choose_features(stored, modality, features, gene_symbols)
        modalities = [part.modality for part in chosen]
        observed = stored.observed[:, modalities]

        self.generator = np.random.default_rng(rng)
        self.is_pooled = features is None
        self.is_balanced = groups is not None and groups.max() > 0
        self.is_discrete = all(stored.fit.schema.modalities[index].family().is_discrete for index in modalities)
        self.n_available = int(observed.any(axis=1).sum())
        self.cells = self._choose_cells(observed, _count_cells(stored, max_cells, groups), groups)
        self.series = self._read_series(stored, chosen)

    def _choose_cells(self, observed: np.ndarray, n_cells: int, groups: np.ndarray | None) -> np.ndarray:
        """Pick cells, and then enough more that no modality of `observed`, (cells, modalities), is left with few."""
        if groups is not None:
            observed = observed & (groups >= 0)[:, None]
        cells = pick(np.flatnonzero(observed.any(axis=1)), n_cells, self.generator, groups)
        cells = top_up(cells, observed, n_cells // 4, self.generator)
        if not len(cells):
            raise ValueError("No cell has values to plot. Choose another modality or column.")
        return cells

    def _read_series(self, stored: Stored, chosen: list[_ChosenFeatures]) -> list[ResidualSeries]:
        posterior = FittedData(stored).posterior(self.cells)
        seed = int(self.generator.integers(2**32))
        # A modality keeps its colour from plot to plot.
        modality_names = stored.fit.modality_names
        modality_colors = colors(len(modality_names))
        feature_colors = iter(colors(sum(len(part.places) for part in chosen)))

        found = []
        for part in chosen:
            residuals, fitted = profiles.residuals_and_fitted(posterior, part.places, seed, self.is_pooled)
            if self.is_pooled:
                name = modality_names[part.modality]
                found.append(ResidualSeries(name, modality_colors[part.modality], part.labels, residuals, fitted))
                continue
            for index, name in enumerate(part.labels):
                only = [index]
                color = next(feature_colors)
                found.append(ResidualSeries(name, color, part.labels[only], residuals[:, only], fitted[:, only]))

        with_values = [series for series in found if not np.isnan(series.residuals).all()]
        if not with_values:
            raise ValueError("These features have no values in the chosen cells. Raise `max_cells`, or name others.")
        return with_values

    def panel(self, ax: Axes | None, size: tuple[float, float] = (4.1, 3.6)) -> Axes:
        """Use the caller's axes, or make a panel of this size with room for the legend beside it."""
        width, height = size
        n_legend_columns = 1 + (len(self.series) + 3) // LEGEND_ROWS
        column_width = 0.6 + max(longest(series.name for series in self.series), 0.9)
        return panel(ax, (width + n_legend_columns * column_width, height))

    def annotate(self, ax: Axes, extra_entries: Iterable[Any] = ()) -> None:
        """Say which cells these are, and add a legend."""
        n_cells = len(self.cells)
        if n_cells == self.n_available:
            note(ax, f"all {n_cells:,} cells")
        else:
            how = "evenly by group" if self.is_balanced else "at random"
            note(ax, f"{n_cells:,} of {self.n_available:,} cells, {how}")

        handles = []
        if len(self.series) > 1 or not self.is_pooled:
            handles = [Line2D([], [], color=series.color, lw=2, label=label(series.name)) for series in self.series]
        handles.extend(extra_entries)
        if handles:
            side_legend(ax, handles)

    def label_fitted(self, ax: Axes) -> None:
        ax.set_xlabel("Fitted value, standardised within feature" if self.is_pooled else "Fitted value")
        if self.is_discrete and not self.is_pooled:
            ax.set_xscale("log")

    def dots(self, ax: Axes, series: ResidualSeries, x: np.ndarray, y: np.ndarray) -> None:
        """Scatter some of a series' entries behind its curves. `y` is (cells, features), and `x` broadcasts to it."""
        x = np.broadcast_to(x, y.shape).ravel()
        y = y.ravel()
        seen = np.flatnonzero(~np.isnan(x + y))
        n_dots = min(len(seen), MOST_DOTS // len(self.series))
        shown = self.generator.choice(seen, n_dots, replace=False)
        alpha = 0.18 if n_dots > 500 else 0.4
        ax.scatter(x[shown], y[shown], s=5, color=series.color, alpha=alpha, lw=0, rasterized=True)

    def trend(self, ax: Axes, series: ResidualSeries, x: np.ndarray, bins: np.ndarray) -> None:
        """Draw residuals against x, with their mean and central 95% in each bin. Both broadcast to the residuals."""
        self.dots(ax, series, x, series.residuals)
        table = profiles.profile(x, series.residuals, bins, (0.025, 0.975))
        ax.plot(table["x"], table["mean"], color=series.color, lw=2, label=label(series.name))
        ax.plot(table["x"], table[[0.025, 0.975]], color=series.color, lw=1.2, ls="--")


def mean_entry() -> Line2D:
    """Make the legend's entry for a curve of means."""
    return Line2D([], [], color=INK, lw=2, label="mean")


def trend_entries() -> list[Line2D]:
    """Make the legend's entries for the curves of `DrawnResiduals.trend`."""
    return [mean_entry(), Line2D([], [], color=INK, ls="--", label="2.5% and 97.5%")]


def expected_lines(ax: Axes, heights: Iterable[float] = (-NORMAL_LIMIT, 0, NORMAL_LIMIT)) -> Line2D:
    """Mark where the model puts each curve, and return the legend's entry for that."""
    lines = [ax.axhline(height, color=GREY, lw=0.8, zorder=1.5, label="expected") for height in heights]
    return lines[-1]


def fitted_bins(series: ResidualSeries) -> np.ndarray:
    """Bin the fitted values. A bin of pooled features needs more entries, since one cell can supply many."""
    n_entries = int(np.isfinite(series.fitted).sum())
    return profiles.bins(series.fitted, max(FEWEST_IN_BIN, n_entries // 200))


def _count_cells(stored: Stored, max_cells: int | None, groups: np.ndarray | None) -> int:
    if max_cells is not None:
        check_positive(max_cells=max_cells)
        return max_cells
    entries = EXACT_ENTRIES if stored.fit.is_exact else OTHER_ENTRIES
    n_cells = round(budget(len(stored.fit.features), entries, FEWEST_CELLS, MOST_CELLS), -1)
    if groups is not None:
        n_groups = int(groups.max()) + 1
        n_cells = int(np.clip(CELLS_PER_GROUP * n_groups, n_cells, 2 * n_cells))
    # Leaving out only a few cells would save little.
    return n_cells if len(stored.cells) > 1.3 * n_cells else len(stored.cells)


def _choose_features(
    stored: Stored, modality: str | None, wanted: str | Iterable[str] | None, gene_symbols: str | None
) -> list[_ChosenFeatures]:
    """Sort the wanted features into their modalities, in the model's order."""
    features = stored.features(gene_symbols)
    places, labels = features.choose(modality, wanted)
    order = np.argsort(places)
    places = places[order]
    labels = labels[order]
    modality_of = features.modality[places]
    chosen = []
    for index in np.unique(modality_of).tolist():
        is_in_modality = modality_of == index
        chosen.append(_ChosenFeatures(index, places[is_in_modality], labels[is_in_modality]))
    return chosen
