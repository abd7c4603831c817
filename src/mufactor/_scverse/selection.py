"""The table that compares numbers of factors. It belongs to the data, and not to any one fit."""

from __future__ import annotations

from typing import Any

import pandas as pd

from .container import Container
from .transaction import Slot, Transaction


def stage_selection(container: Container, name: str) -> Transaction:
    """Refuse a name that anything but an earlier comparison has."""
    transaction = Transaction(container)
    if _is_selection(container.data.uns.get(name)):
        transaction.release(Slot(None, "uns", name))
    transaction.require_free(Slot(None, "uns", name))
    return transaction


def load_selection(container: Container, name: str) -> pd.DataFrame:
    table = container.data.uns.get(name)
    if not _is_selection(table):
        raise KeyError(f"There is no uns[{name!r}]. Run `mf.tl.select_n_factors` first.")
    # It comes to stand beside other cells by subsetting or concatenation, which change their number.
    if "n_cells" in table and (n_cells := table["n_cells"].iloc[0]) != len(container.cells):
        raise ValueError(
            f"uns[{name!r}] was computed from {n_cells} cells, and this object has {len(container.cells)}. "
            "Run `mf.tl.select_n_factors` again."
        )
    return table


def _is_selection(value: Any) -> bool:
    return isinstance(value, pd.DataFrame) and {"held_out_gap", "chosen_by", "recommended"} <= set(value.columns)
