from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._checks import residual_profiles as profiles
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish
from ._groups import dodge, name_groups, ranges, read_column, room_for_names, size_for
from ._residuals import FEWEST_IN_BIN, NORMAL_LIMIT, DrawnResiduals, expected_lines, trend_entries
from ._style import GREY, INK, MARKERS
from ._text import label, name_ticks

MOST_NAMED_FEATURES = 3
MOST_NAMED_GROUPS = 8
MOST_BINS = 12
FEWEST_IN_POOLED_BIN = 30
NORMAL_QUARTILE = 0.674


@documented
def residuals_vs_obs(
    data: Data,
    column: str,
    modality: str | None = None,
    *,
    features: str | Iterable[str] | None = None,
    max_cells: int | None = None,
    rng: int | np.random.Generator | None = 0,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot leave-one-out residuals against an `obs` column, such as a batch or the sequencing depth.

    Numbers get the residuals' mean and central 95% in bins. Groups get the median, the central half and the central
    95%, from about as many cells each. If the model is right, all lie on the grey lines. Where groups
    are too many to name, each gets three dots and the widest are named.

    Pooling hides an effect that raises some features and lowers others, so up to three features that clearly depend
    on the column have their means drawn in black. Such a column belongs in `covariates`, or needs more factors.

    Parameters
    ----------
    {data}
    column
        The `obs` column. A numeric one is a number, however few values it has, except the fit's donors and samples.
        For groups, make it categorical.
    {residuals}
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.residuals_vs_obs(mdata, "condition", show=False)
    """
    stored = Stored(data, key)
    values = read_column(stored, column)
    # Cells that have a number are one group, so that those without are never drawn.
    groups = values.codes if isinstance(values, pd.Categorical) else np.where(np.isnan(values), -1, 0)
    sample = DrawnResiduals(
        stored,
        modality=modality,
        features=features,
        gene_symbols=gene_symbols,
        max_cells=max_cells,
        rng=rng,
        groups=groups,
    )
    if isinstance(values, pd.Categorical):
        width, height = size_for(values.categories, len(sample.series))
        plot_ax = sample.panel(ax, (max(width, 3.6), height))
    else:
        plot_ax = sample.panel(ax, (4.4, 3.6))
    draw_against_column(plot_ax, sample, column, values)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def draw_against_column(ax: Axes, sample: DrawnResiduals, column: str, values: pd.Categorical | np.ndarray) -> None:
    """Draw residuals against a column's `values` for all of the object's cells."""
    x_label = label(column, 40)
    if isinstance(values, pd.Categorical):
        names = values.categories
        bins = values.codes[sample.cells].astype(np.intp)
        x = bins.astype(float)
        if len(names) > room_for_names(ax):
            entries = _draw_crowded_groups(ax, sample, bins, names)
            x_label += f" ({len(names)} in all, the widest named)"
        else:
            entries = _draw_groups(ax, sample, bins, names)
    else:
        x = values[sample.cells]
        bins = _bins(x, sample.is_pooled)
        for series in sample.series:
            sample.trend(ax, series, x[:, None], bins[:, None])
        entries = [*trend_entries(), expected_lines(ax)]
    if sample.is_pooled:
        entries += _draw_dependent_features(ax, sample, x, bins, is_joined=not isinstance(values, pd.Categorical))
    ax.set(xlabel=x_label, ylabel="Residual")
    sample.annotate(ax, entries)


def _bins(x: np.ndarray, is_pooled: bool) -> np.ndarray:
    """Find each cell's bin. Where the numbers are few, each has a bin, so that no mean stands between two of them."""
    distinct, codes = np.unique(x, return_inverse=True)
    if len(distinct) <= MOST_BINS:
        return codes
    fewest = FEWEST_IN_POOLED_BIN if is_pooled else FEWEST_IN_BIN
    return profiles.bins(x, max(fewest, len(x) // 50), MOST_BINS)


def _draw_groups(ax: Axes, sample: DrawnResiduals, groups: np.ndarray, names: pd.Index) -> list[Line2D]:
    """Draw each group's ranges, and return the legend's entries. `groups` is (cells,)."""
    n_series = len(sample.series)
    for index, series in enumerate(sample.series):
        table = profiles.by_group(groups[:, None], series.residuals)
        at = table.index + dodge(index, n_series)
        ranges(ax, at, table, series.color, n_marks=n_series * len(names), name=label(series.name))
    name_groups(ax, names)
    return [
        Line2D([], [], color=INK, lw=4, label="central 50%"),
        Line2D([], [], color=INK, lw=1, label="central 95%"),
        expected_lines(ax, [-NORMAL_LIMIT, -NORMAL_QUARTILE, 0, NORMAL_QUARTILE, NORMAL_LIMIT]),
    ]


def _draw_crowded_groups(ax: Axes, sample: DrawnResiduals, groups: np.ndarray, names: pd.Index) -> list[Line2D]:
    """Do as `_draw_groups`, with three dots for each group."""
    widths = np.zeros(len(names))
    for series in sample.series:
        table = profiles.by_group(groups[:, None], series.residuals)
        widths[table.index] = np.maximum(widths[table.index], table[0.975] - table[0.025])
        at = np.repeat(table.index, 3)
        heights = table[[0.025, 0.5, 0.975]].to_numpy().ravel()
        ax.plot(at, heights, "o", ms=2.5, mew=0, color=series.color, label=label(series.name))
    _name_widest(ax, names, widths)
    return [Line2D([], [], color=INK, marker="o", ms=3, ls="", label="2.5%, 50%, 97.5%"), expected_lines(ax)]


def _name_widest(ax: Axes, names: pd.Index, widths: np.ndarray) -> None:
    """Name the groups with the widest spread, where there is no room to name all."""
    gap = len(names) / room_for_names(ax)
    named: list[int] = []
    for group in np.argsort(-widths, kind="stable")[:MOST_NAMED_GROUPS]:
        if all(abs(group - other) >= gap for other in named):
            named.append(group)
            ax.axvline(group, color=GREY, lw=0.5, ls=":", zorder=1)
    name_ticks(ax, "x", names[named], named, room=gap / len(names))
    ax.set_xlim(-0.5 - gap / 2, len(names) - 0.5 + gap / 2)


def _draw_dependent_features(
    ax: Axes, sample: DrawnResiduals, x: np.ndarray, bins: np.ndarray, is_joined: bool
) -> list[Line2D]:
    """Draw the means of the features that differ most among the bins. `x` and `bins` are (cells,)."""
    residuals = np.hstack([series.residuals for series in sample.series])
    names = np.concatenate([series.features for series in sample.series])
    lines = []
    for rank, feature in enumerate(profiles.dependent_features(bins, residuals, MOST_NAMED_FEATURES)):
        table = profiles.profile(x, residuals[:, feature], bins, ())
        lines += ax.plot(
            table["x"],
            table["mean"],
            label=f"mean of {label(names[feature], 20)}",
            # The first marker is the groups' dot.
            marker=MARKERS[rank + 1],
            ms=4,
            mfc="none",
            lw=0.7 if is_joined else 0,
            color="black",
        )
    return lines
