from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._checks.score_summaries import grid_means
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.messages import listing
from ._figure import Factors, documented, finish, label, one_or_all, panels_for, pick_factors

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
) -> Any:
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
    chosen = pick_factors(stored.factor_names, factors, 8 if ax is None else 1)
    cells, points = _read_points(stored, basis)
    values, name = stored.scores[:, chosen][cells], basis.rpartition(":")[2].removeprefix("X_")
    name = label(name.upper() if name in ("umap", "tsne", "pca") else name, 20)
    grids, extent = grid_means(points, values, GRID_STEPS)
    order = np.random.default_rng(0).permutation(len(points))
    axes = panels_for(len(chosen), ax, 4 if len(chosen) != 9 else 3, (3.1, 2.7))
    for own, factor, column, grid in zip(axes, chosen, values.T, grids, strict=True):
        limit = np.quantile(np.abs(column), 0.99)
        style: dict[str, Any] = {"cmap": COLORMAP, "vmin": -limit, "vmax": limit}
        if len(points) > MOST_DOTS:
            drawn: Any = own.imshow(grid, extent=extent, origin="lower", aspect="auto", interpolation="none", **style)
        else:
            size = float(np.clip(10_000 / len(points), 1.5, 20))
            drawn = own.scatter(
                points[order, 0], points[order, 1], c=column[order], s=size, lw=0, rasterized=True, **style
            )
        own.figure.colorbar(drawn, cax=own.inset_axes((1.02, 0.15, 0.035, 0.7)), extend="both").ax.tick_params(
            labelsize=8
        )
        own.set(xticks=[], yticks=[], title=label(stored.factor_names[factor]))
        own.set_xlabel(f"{name} 1", fontsize=8)
        own.set_ylabel(f"{name} 2", fontsize=8)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _read_points(stored: Stored, basis: str) -> tuple[np.ndarray, np.ndarray]:
    """Find the cells that an embedding places, and their first two coordinates."""
    container = stored.container
    owners = {"": container.data} | (
        {f"{n}:": m for n, m in container.modalities.items()} if container.is_multimodal else {}
    )
    for prefix, owner in owners.items():
        bare = basis.removeprefix(prefix)
        for name in (name for name in (f"X_{bare}", bare) if name in owner.obsm):
            values = owner.obsm[name]
            if np.ndim(values) != 2 or values.shape[1] < 2:
                raise ValueError(f"obsm[{name!r}] has fewer than two columns, so it is no embedding.")
            rows = container.rows(prefix[:-1]) if prefix else container.table_rows
            points = np.asarray(np.asarray(values)[rows, :2], dtype=float)
            cells = np.flatnonzero((rows >= 0) & np.isfinite(points).all(axis=1))
            return cells, points[cells]
    known = [prefix + name for prefix, owner in owners.items() for name in owner.obsm if name.startswith("X_")]
    raise KeyError(
        f"There is no embedding {basis!r}, only {listing(known, 10)}. For a UMAP, run "
        f"`sc.pp.neighbors(data, use_rep={stored.keys.scaled!r})` and `sc.tl.umap(data)`."
    )
