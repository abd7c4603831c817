"""The text on a plot: safe labels, ticks, notes and legends."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ._figure import width_of

INCHES_PER_LETTER = 0.075
LEGEND_ROWS = 17


def label(name: Any, width: int = 28) -> str:
    """Make a user's name into a label that matplotlib draws as it is, shortened in the middle if it is long."""
    text = " ".join(str(name).split())
    if len(text) > width:
        n_first = width // 2
        n_last = width - n_first - 1
        text = f"{text[:n_first]}…{text[-n_last:]}"
    if text.startswith("_"):
        # A legend would skip it, so a space of no width goes first.
        text = "\u200b" + text
    return text.replace("$", r"\$")


def number(value: float, spec: str) -> str:
    """Format a number with a real minus sign, as matplotlib's ticks have."""
    return format(value, spec).replace("-", "−")


def longest(names: Iterable[Any]) -> float:
    """Estimate the inches that the longest of some labels takes."""
    return INCHES_PER_LETTER * max((len(label(name)) for name in names), default=0)


def name_ticks(
    ax: Axes,
    axis: Literal["x", "y"],
    names: Iterable[Any],
    at: Any = None,
    most: int | None = None,
    room: float | None = None,
) -> None:
    """Name categories, thinned to `most`, and turned where they would collide.

    `room` is the share of the axis between the closest two, if they aren't evenly spaced.
    """
    texts = [label(name) for name in names]
    places = np.arange(len(texts)) if at is None else np.asarray(at)
    if most is not None and len(texts) > most:
        step = math.ceil(len(texts) / most)
        places = places[::step]
        texts = texts[::step]
    fontsize = 9 if len(texts) <= 12 else 8
    if axis == "y":
        ax.set_yticks(places, texts, fontsize=fontsize)
    else:
        share = room or 1 / max(len(texts), 1)
        ax.set_xticks(places, texts, fontsize=fontsize, **_turned_to_fit(texts, share * width_of(ax)))


def _turned_to_fit(texts: list[str], inches_each: float) -> dict[str, Any]:
    """Keep labels level if they fit, else slant them, else stand them upright."""
    n_letters = max((len(text) for text in texts), default=0)
    if 0.1 * n_letters <= inches_each:
        return {}
    if inches_each > 0.3:
        return {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    return {"rotation": 90}


def name_above(ax: Axes, at: np.ndarray, texts: list[str], rotation: float = 0) -> None:
    """Put headings over some places along the x axis."""
    above = ax.secondary_xaxis("top")
    above.set_xticks(at, texts, fontsize=9, rotation=rotation)
    above.tick_params(length=0)
    above.spines[:].set_visible(False)


def note(ax: Axes, text: str) -> None:
    """Say above a panel what it was drawn from."""
    ax.set_title(text, loc="right", fontsize=8, color="#595959", pad=3)


def swatch(name: Any, color: Any, marker: str = "o") -> Line2D:
    """Make a legend's entry."""
    return Line2D([], [], color=color, marker=marker, ls="", label=label(name))


def side_legend(ax: Axes, handles: list[Any], title: str | None = None, on_figure: bool = False) -> None:
    """Put a legend to the right of a panel or of its figure, where it covers nothing."""
    options: dict[str, Any] = {
        "handles": handles,
        "title": title,
        "ncols": max(math.ceil(len(handles) / LEGEND_ROWS), 1),
        "frameon": False,
        "fontsize": 8,
        "title_fontsize": 9,
        "handletextpad": 0.4,
    }
    if on_figure:
        ax.figure.legend(loc="outside right upper", **options)
    else:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), **options)
