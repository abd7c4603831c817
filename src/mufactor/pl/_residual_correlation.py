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
from ._figure import (
    DIVERGING,
    GREY,
    INK,
    PALETTE,
    check_positive,
    documented,
    finish,
    heatmap,
    label,
    longest,
    note,
    panels,
)

AXIS = "Residual correlation, observed less implied"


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
) -> Any:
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
    record, labels = _detail(stored, key_added, "residual_correlation"), stored.features(gene_symbols).labels
    pairs = strongest(record["pairs"], _is_across(record["pairs"]), n_pairs)
    names = labels[record["features"]["index"].to_numpy()]
    if pairs.empty:
        raise ValueError("No two features were observed together in enough cells to have a correlation.")
    if ax is not None:
        return finish(_draw_pairs(ax, pairs, labels), show=show, return_fig=return_fig, ax=ax)
    margin, side = longest(names), max(0.125 * len(names), 3)
    height = max(side + margin + 0.8, 0.2 * len(pairs) + 1.5)
    widths = [3, side, 1.5][: 2 + (len(record["modalities"]) > 1)]
    size = (3 * min(margin, 1.6) + sum(widths) + 0.8 * len(widths)) / len(widths), height
    axes = panels(len(widths), 3, size, width_ratios=widths)
    _draw_pairs(axes[0], pairs, labels)
    _draw_matrix(axes[1], pd.DataFrame(record["matrix"], names, names), record["features"]["modality"].to_numpy())
    for last in axes[2:]:
        _draw_blocks(last, record["modalities"])
    note(axes[-1], f"{int(_detail(stored, key_added, 'diagnostics_params')['n_cells']):,} cells")
    return finish(axes, show=show, return_fig=return_fig)


def _detail(stored: Stored, name: str, detail: str) -> Any:
    return load_result(stored, "diagnose", name, detail_name(name, detail)).value


def _is_across(pairs: pd.DataFrame) -> np.ndarray:
    return pairs["first_modality"].to_numpy() != pairs["second_modality"].to_numpy()


def _draw_pairs(ax: Axes, pairs: pd.DataFrame, labels: pd.Index) -> Axes:
    rows, values = np.arange(len(pairs)), pairs["correlation"].to_numpy()
    limits = pairs["noise_limit"].clip(lower=LARGE_CORRELATION).to_numpy()
    band = ax.barh(rows, 2 * limits, 1, -limits, color=GREY, alpha=0.2, lw=0, label="Below the threshold")
    across = _is_across(pairs)
    handles: list[Any] = [band]
    for own, name, color, marker in (
        (~across, "Within a modality", PALETTE[0], "o"),
        (across, "Across modalities", PALETTE[1], "D"),
    ):
        if own.any():
            ax.hlines(rows[own], 0, values[own], color=color, lw=1)
            handles += ax.plot(values[own], rows[own], marker, color=color, ms=5, label=name)
    names = zip(labels[pairs["first_index"].to_numpy()], labels[pairs["second_index"].to_numpy()], strict=True)
    ax.set_yticks(rows, [f"{label(first, 20)} – {label(second, 20)}" for first, second in names], fontsize=8)
    ax.axvline(0, color=INK, lw=0.6)
    reach = 1.1 * max(np.abs(values).max(), limits.max())
    ax.set(xlim=(-reach, reach), ylim=(len(pairs) - 0.5, -0.5), xlabel=AXIS)
    shown = handles if across.any() else handles[:1]
    ax.legend(handles=shown, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=8)
    return ax


def _draw_matrix(ax: Axes, matrix: pd.DataFrame, modalities: np.ndarray) -> None:
    limit = max(float(np.nanmax(np.abs(matrix))), 2 * LARGE_CORRELATION)
    heatmap(ax, matrix, AXIS, DIVERGING, (-limit, limit))
    ax.tick_params(labelsize=7)
    edges = np.flatnonzero(modalities[1:] != modalities[:-1]) + 1
    for edge in edges:
        ax.axhline(edge - 0.5, color=INK, lw=0.8)
        ax.axvline(edge - 0.5, color=INK, lw=0.8)
    if len(edges):
        starts, top = np.r_[0, edges], ax.secondary_xaxis("top")
        centres = (starts + np.r_[edges, len(modalities)] - 1) / 2
        top.set_xticks(centres, [label(name, 14) for name in modalities[starts]], fontsize=9)
        top.tick_params(length=0)
        top.spines[:].set_visible(False)


def _draw_blocks(ax: Axes, blocks: pd.DataFrame) -> None:
    blocks = blocks.dropna(subset="rms")
    first, second, rows = blocks["first"].to_numpy(), blocks["second"].to_numpy(), np.arange(len(blocks))
    names = [label(a, 14) if a == b else f"{label(a, 14)} – {label(b, 14)}" for a, b in zip(first, second, strict=True)]
    ax.barh(rows, blocks["rms"], 0.45, color=np.where(first == second, *PALETTE[:2]))
    ax.vlines(blocks["chance_rms"], rows - 0.3, rows + 0.3, color="black", lw=1.5)
    ax.set_yticks(rows, names, fontsize=8)
    ax.set(xlabel="Root mean square", ylim=(len(rows) - 0.2, -0.6))
    ax.locator_params("x", nbins=3)
    chance = Line2D([], [], color="black", marker="|", ms=10, mew=1.5, ls="", label="Chance")
    ax.legend(handles=[chance], loc="lower right", frameon=False, fontsize=8)
