from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from .._checks.score_summaries import grid_means
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.messages import listing
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OneOrMorePanels, columns_for, factor_panels, finish, one_or_all
from ._text import label

MOST_DOTS = 10_000
GRID_STEPS = 150
# Its middle is grey, so that cells near zero still show on white paper.
COLORMAP = "coolwarm"


@documented
def embedding(
    data: Data,
    factors: Factors = None,
    *,
    basis: str = "umap",
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Colour an existing embedding of the cells by their scores, in a panel for each factor.

    The colours end at the 99th percentile of a factor's size. With over 10,000 cells, each pixel of a grid shows the
    mean of its cells.

    Parameters
    ----------
    {data}
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default the first eight, or the first if `ax` is given.
    basis
        An `obsm` key, with or without its `X_`. The object's own comes before its modalities', unless one is
        named, as in `"rna:umap"`.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> axes = mf.pl.embedding(mdata, basis="true_scores", show=False)
    """
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors, default=8 if ax is None else 1)
    cells, points = _read_points(stored, basis)
    scores = stored.scores[:, chosen][cells]

    axes = factor_panels(len(chosen), ax, columns_for(len(chosen)), (3.1, 2.7))
    draw = _draw_grids if len(points) > MOST_DOTS else _draw_dots
    colorings = draw(axes, points, scores)
    name = _axis_name(basis)
    for factor_ax, factor, coloring in zip(axes, chosen, colorings, strict=True):
        bar_ax = factor_ax.inset_axes((1.02, 0.15, 0.035, 0.7))
        factor_ax.figure.colorbar(coloring, cax=bar_ax, extend="both")
        bar_ax.tick_params(labelsize=8)
        factor_ax.set(xticks=[], yticks=[], title=label(stored.factor_names[factor]))
        factor_ax.set_xlabel(f"{name} 1", fontsize=8)
        factor_ax.set_ylabel(f"{name} 2", fontsize=8)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _draw_dots(axes: list[Axes], points: np.ndarray, scores: np.ndarray) -> list[ScalarMappable]:
    """Colour the `points`, (cells, 2), by each column of `scores`, (cells, panels)."""
    # Shuffled, so that the last cells in the object don't hide the others.
    order = np.random.default_rng(0).permutation(len(points))
    x, y = points[order].T
    size = float(np.clip(10_000 / len(points), 1.5, 20))
    colorings: list[ScalarMappable] = []
    for ax, column in zip(axes, scores.T, strict=True):
        colorings.append(ax.scatter(x, y, c=column[order], s=size, lw=0, rasterized=True, **_color_scale(column)))
    return colorings


def _draw_grids(axes: list[Axes], points: np.ndarray, scores: np.ndarray) -> list[ScalarMappable]:
    """Do as `_draw_dots`, with the mean of the cells in each pixel."""
    grids, extent = grid_means(points, scores, GRID_STEPS)
    colorings: list[ScalarMappable] = []
    for ax, column, grid in zip(axes, scores.T, grids, strict=True):
        scale = _color_scale(column)
        colorings.append(ax.imshow(grid, extent=extent, origin="lower", aspect="auto", interpolation="none", **scale))
    return colorings


def _color_scale(scores: np.ndarray) -> dict[str, Any]:
    limit = np.quantile(np.abs(scores), 0.99)
    return {"cmap": COLORMAP, "vmin": -limit, "vmax": limit}


def _axis_name(basis: str) -> str:
    name = basis.rpartition(":")[2].removeprefix("X_")
    return label(name.upper() if name in ("umap", "tsne", "pca") else name, 20)


def _read_points(stored: Stored, basis: str) -> tuple[np.ndarray, np.ndarray]:
    """Find the cells that an embedding places, (n,), and their first two coordinates, (n, 2)."""
    modality, name = _find_embedding(stored, basis)
    container = stored.container
    if modality is None:
        values = container.data.obsm[name]
        rows = container.table_rows
    else:
        values = container.modalities[modality].obsm[name]
        rows = container.rows(modality)
    if np.ndim(values) != 2 or values.shape[1] < 2:
        raise ValueError(f"obsm[{name!r}] has fewer than two columns, so it is no embedding.")
    points = np.asarray(values)[rows, :2].astype(float)
    cells = np.flatnonzero((rows >= 0) & np.isfinite(points).all(axis=1))
    return cells, points[cells]


def _find_embedding(stored: Stored, basis: str) -> tuple[str | None, str]:
    """Name the modality that holds an embedding, or `None` for the object itself, and its key in `obsm`."""
    holders: dict[str | None, Data] = {None: stored.container.data}
    if stored.container.is_multimodal:
        holders.update(stored.container.modalities.items())
    known = []
    for modality, holder in holders.items():
        prefix = "" if modality is None else f"{modality}:"
        bare = basis.removeprefix(prefix)
        for name in (f"X_{bare}", bare):
            if name in holder.obsm:
                return modality, name
        known += [prefix + name for name in stored.container.embedding_names(modality)]
    raise KeyError(
        f"There is no embedding {basis!r}, only {listing(known, 10)}. For a UMAP, run "
        f"`sc.pp.neighbors(data, use='obsm.{stored.keys.scaled}')` (before scanpy 1.13, "
        f"`use_rep={stored.keys.scaled!r}`) and `sc.tl.umap(data)`."
    )
