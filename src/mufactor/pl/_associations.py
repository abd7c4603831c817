from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._figure import GREY, INK, PALETTE, Factors, documented, finish, label, one_or_all, panels, pick_factors

MOST_COLUMNS, MOST_PANELS = 7, 48


@documented
def associations(
    data: Data,
    terms: str | Iterable[str] | None = None,
    *,
    factors: Factors = None,
    groups: str | Iterable[str] | None = None,
    fdr: float = 0.05,
    key: str = "factor",
    key_added: str = "associations",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot the estimates and 95% intervals of :func:`mufactor.tl.associate`, in a panel for each term and group.

    Joint tests have no estimate, and aren't drawn. After `exclude`, the results with all features are in grey.

    Parameters
    ----------
    {data}
    terms
        Names in the table's `term` column, or a column's name for all of its coefficients. By default all.
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default all.
    groups
        Levels of the test's `groupby`. By default all.
    fdr
        Estimates with a q-value below this are filled.
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3, effect=2)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> table = mf.tl.associate(mdata, "~ condition")
    >>> ax = mf.pl.associations(mdata, show=False)
    """
    table = load_result(Stored(data, key), "associate", key_added).value["table"]
    table = table[~(table["df_num"] > 1) & table.groupby("term", observed=True)["estimate"].transform("count").gt(0)]
    table = _choose(_choose(table.assign(group=table.get("group", "")), "term", terms), "group", groups)
    names = list(table["factor"].unique())
    names = [names[index] for index in pick_factors(names, factors)]
    order = {term: place for place, term in enumerate(table["term"].unique())}
    parts = sorted(table.groupby(["term", "group"], sort=False, observed=True), key=lambda part: order[part[0][0]])
    if len(parts) > (most := MOST_PANELS if ax is None else 1):
        raise ValueError(f"These results need {len(parts)} panels, and the most is {most}. Name `terms` or `groups`.")
    rows = table.drop_duplicates("factor").set_index("factor").loc[names]
    ticks = [f"{label(name, 22)}: {_leading(own)}" for name, own in rows["top_features"].items()]
    n_groups = table["group"].nunique()
    n_columns = min(len(parts), n_groups if len(order) > 1 and 1 < n_groups <= MOST_COLUMNS else 4)
    size = 2.5 + (0.4 + 0.065 * max(map(len, ticks))) / n_columns, 1.5 + 0.22 * len(names)
    axes = panels(len(parts), n_columns, size, sharey=True) if ax is None else [ax]
    first_of_term: dict[str, Axes] = {}
    for own, ((term, group), part) in zip(axes, parts, strict=True):
        if first_of_term.setdefault(term, own) is not own:
            own.sharex(first_of_term[term])
        _draw(own, part.set_index("factor").reindex(names), fdr)
        own.set_title("\n".join(label(text, 32) for text in (term, group) if text), fontsize=9)
        own.set_xlabel(_axis_label(part[part["factor"].isin(names)]), fontsize=8)
    axes[0].set_yticks(range(len(names)), ticks, fontsize=8)
    axes[0].set_ylim(len(names) - 0.4, -0.6)
    style: dict[str, Any] = {"handles": _legend(table, fdr), "frameon": False, "fontsize": 8, "handletextpad": 0.2}
    if ax is None:
        axes[0].figure.legend(loc="outside lower right", ncols=3, **style)
    else:
        ax.legend(loc="best", **style)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _choose(table: pd.DataFrame, column: str, wanted: str | Iterable[str] | None) -> pd.DataFrame:
    if wanted is None:
        return table
    values, chosen = table[column].astype(str), np.zeros(len(table), dtype=bool)
    bare = values.str.replace(r"\[[^\]]*\]", "", regex=True) if column == "term" else values
    for name in map(str, wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]):
        if not (found := ((values == name) | (bare == name)).to_numpy()).any():
            raise KeyError(unknown(column, name, filter(None, values)))
        chosen |= found
    if not chosen.any():
        raise ValueError(f"`{column}s` is empty. Name at least one.")
    return table[chosen]


def _leading(top_features: str) -> str:
    return ", ".join(label(name, 16) for name in top_features.split(", ")[:2])


def _axis_label(rows: pd.DataFrame) -> str:
    unit, *others = rows["unit"].unique()
    lines = [f"Change ({unit})", *(f"donor factors: {other}" for other in others)]
    lines.append(f"{rows['n_donors'].max()} donors, {rows['design'].iloc[0]}")
    return "\n".join(lines + ["includes cell-type composition"] * bool(rows["includes_composition"].any()))


def _draw(ax: Axes, rows: pd.DataFrame, fdr: float) -> None:
    at = np.arange(len(rows), dtype=float)
    ax.axvline(0, color=GREY, lw=0.8, zorder=0)
    if "estimate_all_features" in rows:
        ax.hlines(at + 0.2, rows["ci_low_all_features"], rows["ci_high_all_features"], color=GREY, lw=1)
        ax.scatter(rows["estimate_all_features"], at + 0.2, s=10, color=GREY, marker="s", lw=0)
        at -= 0.15
    found = (rows["qvalue"] < fdr).to_numpy()
    edges, faces = np.where(found, PALETTE[1], INK).tolist(), np.where(found, PALETTE[1], "white").tolist()
    ax.hlines(at, rows["ci_low"], rows["ci_high"], color=edges, lw=1.2)
    ax.scatter(rows["estimate"], at, s=22, facecolors=faces, edgecolors=edges, zorder=3)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.tick_params(labelsize=8)
    ax.tick_params("y", length=0)


def _legend(table: pd.DataFrame, fdr: float) -> list[Line2D]:
    entries = [(f"q < {fdr:g}", PALETTE[1], PALETTE[1], "o"), (f"q ≥ {fdr:g}", INK, "white", "o")]
    entries += [("with all features", GREY, GREY, "s")] * ("estimate_all_features" in table)
    return [Line2D([], [], label=name, mec=edge, mfc=face, marker=m, ms=5, ls="") for name, edge, face, m in entries]
