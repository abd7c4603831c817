"""The residuals of a seeded subset of cells, and the marks that the residual plots share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._checks import residual_profiles as profiles
from .._fit.estimates import Estimates
from .._model.families import FAMILIES
from .._scverse.fitted_data import FittedData
from .._scverse.stored import Stored
from .._util.subsample import budget, pick, top_up
from ._figure import GREY, INK, LEGEND_ROWS, check_positive, colors, label, longest, note, panel, side_legend

EXACT_ENTRIES, OTHER_ENTRIES = 2_100_000, 420_000
FEWEST_CELLS, MOST_CELLS = 100, 5000
CELLS_PER_GROUP = 5
MOST_DOTS = 4000
NORMAL_LIMIT = 1.96


class Series(NamedTuple):
    """What gets one colour: a modality, or one feature. Arrays are (cells, features), and NaN where not observed."""

    name: str
    color: Any
    features: pd.Index
    residuals: np.ndarray
    fitted: np.ndarray


class Residuals:
    """Reads only the chosen cells, and infers them with their fitted donor effects."""

    def __init__(
        self,
        stored: Stored,
        modality: str | None = None,
        features: str | Iterable[str] | None = None,
        gene_symbols: str | None = None,
        max_cells: int | None = None,
        rng: int | np.random.Generator | None = 0,
        groups: np.ndarray | None = None,
    ) -> None:
        fit, self.generator = stored.fit, np.random.default_rng(rng)
        picked = list(_pick(stored, modality, features, gene_symbols))
        observed = stored.observed[:, [fit.modality_names.index(name) for name, _, _ in picked]]
        n_cells = _count_cells(stored, max_cells, groups)
        drawable = observed if groups is None else observed & (groups >= 0)[:, None]
        cells = pick(np.flatnonzero(drawable.any(axis=1)), n_cells, self.generator, groups)
        self.cells = top_up(cells, drawable, n_cells // 4, self.generator)
        if not len(self.cells):
            raise ValueError("No cell has values to plot. Choose another modality or column.")
        self.is_pooled, self.is_balanced = features is None, groups is not None and groups.max() > 0
        self.is_discrete = all(FAMILIES[Estimates(fit).likelihoods[name]].is_discrete for name, _, _ in picked)
        self.n_available = int(observed.any(axis=1).sum())

        posterior = FittedData(stored).posterior(self.cells)
        seed = int(self.generator.integers(2**32))
        found: list[Any] = []
        for name, columns, labels in picked:
            entries = profiles.residuals_and_fitted(posterior, columns, seed, self.is_pooled)
            each = [(feature, labels[[i]], *entries[:, :, [i]]) for i, feature in enumerate(labels)]
            found += [(name, labels, *entries)] if self.is_pooled else each
        # A modality keeps its colour from plot to plot.
        names = fit.modality_names if self.is_pooled else [name for name, *_ in found]
        shades = dict(zip(names, colors(len(names)), strict=True))
        self.series = [Series(name, shades[name], *rest) for name, *rest in found if not np.isnan(rest[1]).all()]
        if not self.series:
            raise ValueError("These features have no values in the chosen cells. Raise `max_cells`, or name others.")

    def panel(self, ax: Axes | None, size: tuple[float, float] = (4.1, 3.6)) -> Axes:
        """Use the caller's axes, or make a panel of this size with room for the legend beside it."""
        columns = 1 + (len(self.series) + 3) // LEGEND_ROWS
        return panel(ax, (size[0] + columns * (0.6 + max(longest(own.name for own in self.series), 0.9)), size[1]))

    def annotate(self, ax: Axes, extra: Iterable[Any] = ()) -> None:
        """Say which cells these are, and add a legend."""
        n_cells, how = len(self.cells), "evenly by group" if self.is_balanced else "at random"
        whole = n_cells == self.n_available
        note(ax, f"all {n_cells:,} cells" if whole else f"{n_cells:,} of {self.n_available:,} cells, {how}")
        named = self.series if len(self.series) > 1 or not self.is_pooled else []
        handles = [*(Line2D([], [], color=own.color, lw=2, label=label(own.name)) for own in named), *extra]
        if handles:
            side_legend(ax, handles)

    def label_fitted(self, ax: Axes) -> None:
        ax.set_xlabel("Fitted value, standardised within feature" if self.is_pooled else "Fitted value")
        if self.is_discrete and not self.is_pooled:
            ax.set_xscale("log")

    def dots(self, ax: Axes, series: Series, x: np.ndarray, y: np.ndarray) -> None:
        """Scatter some of a series' entries behind its curves."""
        x, y = (values.ravel() for values in np.broadcast_arrays(x, y))
        seen = np.flatnonzero(~np.isnan(x + y))
        shown = self.generator.choice(seen, min(len(seen), MOST_DOTS // len(self.series)), replace=False)
        alpha = 0.18 if len(shown) > 500 else 0.4
        ax.scatter(x[shown], y[shown], s=5, color=series.color, alpha=alpha, lw=0, rasterized=True)

    def trend(self, ax: Axes, series: Series, x: np.ndarray, bins: np.ndarray) -> None:
        """Draw residuals against x, with their mean and central 95% in each bin."""
        self.dots(ax, series, x, series.residuals)
        table = profiles.profile(x, series.residuals, bins, (0.025, 0.975))
        ax.plot(table["x"], table["mean"], color=series.color, lw=2, label=label(series.name))
        ax.plot(table["x"], table[[0.025, 0.975]], color=series.color, lw=1.2, ls="--")


def trend_legend() -> list[Line2D]:
    return [Line2D([], [], color=INK, lw=2, label="mean"), Line2D([], [], color=INK, ls="--", label="2.5% and 97.5%")]


def expected_lines(ax: Axes, heights: Iterable[float] = (-NORMAL_LIMIT, 0, NORMAL_LIMIT)) -> Line2D:
    """Mark where the model puts each curve, and return the legend's entry for that."""
    return [ax.axhline(height, color=GREY, lw=0.8, zorder=1.5, label="expected") for height in heights][-1]


def fitted_bins(series: Series) -> np.ndarray:
    """Bin the fitted values. A bin of pooled features needs more entries, since one cell can supply many."""
    return profiles.bins(series.fitted, max(80, int(np.isfinite(series.fitted).sum()) // 200))


def _count_cells(stored: Stored, max_cells: int | None, groups: np.ndarray | None) -> int:
    if max_cells is not None:
        check_positive(max_cells=max_cells)
        return max_cells
    fit = stored.fit
    entries = EXACT_ENTRIES if fit.is_exact else OTHER_ENTRIES
    n_cells = round(budget(len(fit.mean_weight), entries, FEWEST_CELLS, MOST_CELLS), -1)
    if groups is not None:
        n_cells = int(np.clip(CELLS_PER_GROUP * (int(groups.max()) + 1), n_cells, 2 * n_cells))
    return n_cells if len(stored.cells) > 1.3 * n_cells else len(stored.cells)


def _pick(
    stored: Stored, modality: str | None, features: str | Iterable[str] | None, gene_symbols: str | None
) -> Iterator[tuple[str, np.ndarray, pd.Index]]:
    """Yield each modality that has chosen features, with their places among the fitted ones and their labels."""
    named = stored.features(gene_symbols)
    places, labels = named.choose(modality, features)
    order = np.argsort(places)
    for index, name in enumerate(named.modalities):
        chosen = order[named.modality[places[order]] == index]
        if len(chosen):
            yield name, places[chosen], labels[chosen]
