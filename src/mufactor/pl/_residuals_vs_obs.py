from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._checks import residual_profiles as profiles
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import GREY, INK, MARKERS, documented, finish, label, name_ticks
from ._groups import dodge, name_groups, ranges, read_column, room_for_names, size_for
from ._residuals import NORMAL_LIMIT, Residuals, expected_lines, trend_legend

MOST_NAMED, MOST_NAMED_GROUPS = 3, 8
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
) -> Any:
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
        The `obs` column. Numbers with at most 12 different values count as groups.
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
    groups = values.codes if isinstance(values, pd.Categorical) else np.where(np.isnan(values), -1, 0)
    sample = Residuals(stored, modality, features, gene_symbols, max_cells, rng, groups)
    width, height = (
        size_for(values.categories, len(sample.series)) if isinstance(values, pd.Categorical) else (4.4, 3.6)
    )
    own = draw(sample.panel(ax, (max(width, 3.6), height)), sample, column, values)
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def draw(ax: Axes, sample: Residuals, column: str, values: pd.Categorical | np.ndarray) -> Axes:
    if isinstance(values, pd.Categorical):
        bins = values.codes[sample.cells].astype(np.intp)
        x, entries = bins.astype(float), _draw_groups(ax, sample, bins, values.categories)
    else:
        x = values[sample.cells]
        bins = profiles.bins(x, max(30 if sample.is_pooled else 80, len(x) // 50), 12)
        for series in sample.series:
            sample.trend(ax, series, x[:, None], bins[:, None])
        entries = [*trend_legend(), expected_lines(ax)]
    ax.set(xlabel=label(column, 40) + ax.get_xlabel(), ylabel="Residual")
    named = _draw_dependent(ax, sample, x, bins, is_joined=not isinstance(values, pd.Categorical))
    sample.annotate(ax, [*entries, *named])
    return ax


def _draw_groups(ax: Axes, sample: Residuals, groups: np.ndarray, names: pd.Index) -> list[Line2D]:
    n_series, widths = len(sample.series), np.zeros(len(names))
    is_crowded = len(names) > room_for_names(ax)
    for index, series in enumerate(sample.series):
        table = profiles.by_group(groups[:, None], series.residuals)
        widths[table.index] = np.maximum(widths[table.index], table[0.975] - table[0.025])
        if is_crowded:
            at, ends = np.repeat(table.index, 3), table[[0.025, 0.5, 0.975]].to_numpy().ravel()
            ax.plot(at, ends, "o", ms=2.5, mew=0, color=series.color, label=label(series.name))
        else:
            at = table.index + dodge(index, n_series)
            ranges(ax, at, table, series.color, n_series * len(names), label(series.name))
    if is_crowded:
        _name_widest(ax, names, widths)
        return [Line2D([], [], color=INK, marker="o", ms=3, ls="", label="2.5%, 50%, 97.5%"), expected_lines(ax)]
    name_groups(ax, names)
    entries = [Line2D([], [], color=INK, lw=lw, label=text) for lw, text in ((4, "central 50%"), (1, "central 95%"))]
    return [*entries, expected_lines(ax, [-NORMAL_LIMIT, -NORMAL_QUARTILE, 0, NORMAL_QUARTILE, NORMAL_LIMIT])]


def _name_widest(ax: Axes, names: pd.Index, widths: np.ndarray) -> None:
    """Name the groups with the widest spread, where there is no room to name all."""
    gap, named = len(names) / room_for_names(ax), list[int]()
    for group in np.argsort(-widths, kind="stable")[:MOST_NAMED_GROUPS]:
        if all(abs(group - other) >= gap for other in named):
            named.append(group)
            ax.axvline(group, color=GREY, lw=0.5, ls=":", zorder=1)
    name_ticks(ax, "x", names[named], named, room=gap / len(names))
    ax.set(xlim=(-0.5 - gap / 2, len(names) - 0.5 + gap / 2), xlabel=f" ({len(names)} in all, the widest named)")


def _draw_dependent(ax: Axes, sample: Residuals, x: np.ndarray, bins: np.ndarray, is_joined: bool) -> list[Line2D]:
    if not sample.is_pooled:
        return []
    residuals = np.hstack([series.residuals for series in sample.series])
    names, lines = np.concatenate([series.features for series in sample.series]), []
    for marker, feature in zip(MARKERS[1:], profiles.dependent_features(bins, residuals, MOST_NAMED), strict=False):
        table = profiles.profile(x, residuals[:, feature], bins, ())
        style: dict[str, Any] = {"marker": marker, "ms": 4, "mfc": "none", "lw": 0.7 * is_joined, "color": "black"}
        lines += ax.plot(table["x"], table["mean"], label=f"mean of {label(names[feature], 20)}", **style)
    return lines
