from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._checks.residual_structure import LARGE_CORRELATION, strongest
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._store.keys import detail_name
from ._arguments import check_positive
from ._docs import documented
from ._figure import OneOrMorePanels, finish, panels
from ._heatmap import heatmap
from ._style import BLUE, DIVERGING, GREY, INK, ORANGE
from ._text import label, longest, name_above, note

AXIS_LABEL = "Residual correlation, observed less implied"


@documented
def residual_correlation(
    data: Data,
    *,
    n_pairs: int = 15,
    gene_symbols: str | None = None,
    key: str = "factor",
    key_added: str = "diagnostics",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot the residual correlations that :func:`mufactor.tl.diagnose` found, within and across modalities.

    The first panel names the strongest pairs of features against their thresholds, with a quarter of the places kept
    for pairs across modalities. The second is the matrix of such features, where a block is a missing factor. With
    several modalities, a third sets typical correlations beside those of chance. With `ax` only the first is drawn.

    Parameters
    ----------
    {data}
    n_pairs
        How many pairs to name, up to 200.
    {gene_symbols}
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 2, donor_key="donor")
    >>> table = mf.tl.diagnose(mdata)
    >>> axes = mf.pl.residual_correlation(mdata, show=False)
    """
    check_positive(n_pairs=n_pairs)
    stored = Stored(data, key)
    tables = _detail(stored, key_added, "residual_correlation")
    labels = stored.features(gene_symbols).labels
    pairs = strongest(tables["pairs"], _is_across(tables["pairs"]), n_pairs)
    if pairs.empty:
        raise ValueError("No two features were observed together in enough cells to have a correlation.")
    if ax is not None:
        _draw_pairs(ax, pairs, labels)
        return finish(ax, show=show, return_fig=return_fig, ax=ax)

    names = labels[tables["features"]["index"].to_numpy()]
    matrix = pd.DataFrame(tables["matrix"], index=names, columns=names)
    has_blocks = len(tables["modalities"]) > 1
    axes = _make_panels(names, len(pairs), has_blocks)
    _draw_pairs(axes[0], pairs, labels)
    _draw_matrix(axes[1], matrix, tables["features"]["modality"].to_numpy())
    if has_blocks:
        _draw_blocks(axes[2], tables["modalities"])
    n_cells = int(_detail(stored, key_added, "diagnostics_params")["n_cells"])
    note(axes[-1], f"{n_cells:,} cells")
    return finish(axes, show=show, return_fig=return_fig)


def _detail(stored: Stored, name: str, detail: str) -> Any:
    return load_result(stored, "diagnose", name, detail_name(name, detail)).value


def _is_across(pairs: pd.DataFrame) -> np.ndarray:
    return pairs["first_modality"].to_numpy() != pairs["second_modality"].to_numpy()


def _make_panels(matrix_names: pd.Index, n_pairs: int, has_blocks: bool) -> list[Axes]:
    name_width = longest(matrix_names)
    matrix_side = max(0.125 * len(matrix_names), 3)
    widths = [3, matrix_side, 1.5] if has_blocks else [3, matrix_side]
    # A pair has two names, and a row of the matrix has one.
    total_width = 3 * min(name_width, 1.6) + sum(widths) + 0.8 * len(widths)
    height = max(matrix_side + name_width + 0.8, 0.2 * n_pairs + 1.5)
    return panels(len(widths), size=(total_width / len(widths), height), width_ratios=widths)


def _draw_pairs(ax: Axes, pairs: pd.DataFrame, labels: pd.Index) -> None:
    rows = np.arange(len(pairs))
    values = pairs["correlation"].to_numpy()
    limits = pairs["noise_limit"].clip(lower=LARGE_CORRELATION).to_numpy()
    is_across = _is_across(pairs)

    def draw_kind(is_kind: np.ndarray, name: str, color: str, marker: str) -> list[Line2D]:
        if not is_kind.any():
            return []
        ax.hlines(rows[is_kind], 0, values[is_kind], color=color, lw=1)
        return ax.plot(values[is_kind], rows[is_kind], marker, color=color, ms=5, label=name)

    band = ax.barh(rows, 2 * limits, height=1, left=-limits, color=GREY, alpha=0.2, lw=0, label="Below the threshold")
    within = draw_kind(~is_across, "Within a modality", color=BLUE, marker="o")
    across = draw_kind(is_across, "Across modalities", color=ORANGE, marker="D")

    ticks = []
    for pair in pairs.itertuples():
        ticks.append(f"{label(labels[pair.first_index], 20)} – {label(labels[pair.second_index], 20)}")
    ax.set_yticks(rows, ticks, fontsize=8)
    ax.axvline(0, color=INK, lw=0.6)
    reach = 1.1 * max(np.abs(values).max(), limits.max())
    ax.set(xlim=(-reach, reach), ylim=(len(pairs) - 0.5, -0.5), xlabel=AXIS_LABEL)
    handles: list[Any] = [band, *within, *across] if across else [band]
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=8)


def _draw_matrix(ax: Axes, matrix: pd.DataFrame, modalities: np.ndarray) -> None:
    """Draw the `matrix`, (features, features), with lines between the features' `modalities`."""
    limit = max(float(np.nanmax(np.abs(matrix))), 2 * LARGE_CORRELATION)
    heatmap(ax, matrix, AXIS_LABEL, DIVERGING, (-limit, limit))
    ax.tick_params(labelsize=7)
    edges = np.flatnonzero(modalities[1:] != modalities[:-1]) + 1
    if not len(edges):
        return
    for edge in edges:
        ax.axhline(edge - 0.5, color=INK, lw=0.8)
        ax.axvline(edge - 0.5, color=INK, lw=0.8)
    starts = np.append(0, edges)
    stops = np.append(edges, len(modalities))
    name_above(ax, (starts + stops - 1) / 2, [label(name, 14) for name in modalities[starts]])


def _draw_blocks(ax: Axes, blocks: pd.DataFrame) -> None:
    """Draw the typical correlation within each modality and between each two."""
    blocks = blocks.dropna(subset="rms")
    names = []
    colors = []
    for first, second in zip(blocks["first"], blocks["second"], strict=True):
        if first == second:
            names.append(label(first, 14))
            colors.append(BLUE)
        else:
            names.append(f"{label(first, 14)} – {label(second, 14)}")
            colors.append(ORANGE)
    rows = np.arange(len(blocks))
    ax.barh(rows, blocks["rms"], height=0.45, color=colors)
    ax.vlines(blocks["chance_rms"], rows - 0.3, rows + 0.3, color="black", lw=1.5)
    ax.set_yticks(rows, names, fontsize=8)
    ax.set(xlabel="Root mean square", ylim=(len(rows) - 0.2, -0.6))
    ax.locator_params("x", nbins=3)
    chance = Line2D([], [], color="black", marker="|", ms=10, mew=1.5, ls="", label="Chance")
    ax.legend(handles=[chance], loc="lower right", frameon=False, fontsize=8)
