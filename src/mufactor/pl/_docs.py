"""The parts of a docstring that many plots share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Plot = TypeVar("Plot", bound=Callable[..., Any])

_SHARED_DOCS = {
    "{data}": "data\n    An object with a fit.",
    "{gene_symbols}": "gene_symbols\n    A `var` column of names to use for the features.",
    "{residuals}": """modality
    One modality. By default all, each in its own colour.
features
    Fitted features to draw, each on its own. By default a modality's features are pooled.
max_cells
    How many cells to draw at random. By default as many as keep the plot quick. The plot says how many it used.
rng
    Seed of that choice, and of the randomised residuals of counts and censored values.""",
    "{key}": "key\n    The fit to use.",
    "{key_added}": "key_added\n    That of the tool whose result is drawn.",
    "{ax}": "ax\n    Axes to draw on.",
    "{show}": """show
    Whether to show the figure. By default it is shown unless `ax` is given.
return_fig
    Whether to return the figure.

Returns
-------
The figure with `return_fig`, else `None` if it was shown, else the axes: a list where there are several.""",
}


def documented(plot: Plot) -> Plot:
    """Replace each line of a plot's docstring that names a shared part, such as `{key}`."""
    lines = inspect.cleandoc(plot.__doc__ or "").splitlines()
    plot.__doc__ = "\n".join(_SHARED_DOCS.get(line, line) for line in lines)
    return plot
