"""Find the `obs` columns that a check can hold against a fit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from .._util.formula import columns_of
from .._util.labels import as_categorical, by_modality, is_number
from .._util.messages import listing
from .stored import Stored

DEPTH = re.compile(
    r"depth|(^|[_.: ])(total_counts|n_counts|ncount_\w+|nfeature_\w+|n_genes(_by_counts)?|n_features_by_counts"
    r"|n_?umis?|n_fragments|lib(rary)?_?size|size_?factors?)$",
    re.IGNORECASE,
)
TECHNICAL = re.compile(
    r"batch|mito|(^|[_.: ])(plate|lane|run|chip|well|site|pool|library|chemistry|flowcell|mt)s?($|[_.: \d])",
    re.IGNORECASE,
)
MOST_LEVELS, MOST_WHOLE_NUMBERS = 500, 50


def all_columns(stored: Stored) -> dict[str, pd.Series]:
    """Read every column once. One on which the modalities disagree comes as `modality:column` for each."""
    container, found = stored.container, {}
    derived = {name for result in stored.index.values() for name in result.slots.get("obs", ())}
    for name in container.column_names():
        owner, _, bare = str(name).partition(":")
        is_copy = container.is_multimodal and owner in container.modalities and bare in container.modalities[owner].obs
        if is_copy or name in derived or not isinstance(name, str):
            continue
        try:
            found[name] = container.column(name)
        except ValueError:
            keys = (f"{owner}:{name}" for owner, modality in container.modalities.items() if name in modality.obs)
            found |= {key: container.column(key) for key in keys}
    return found


def modelled(stored: Stored) -> set[str]:
    """Name the columns that the model has a term for in every modality."""

    def columns(formula: str | None) -> set[str]:
        return set(columns_of(formula)) if formula else set()

    options = stored.fit.options
    formulas = by_modality(options.covariates, stored.fit.modality_names, None).values()
    levels = filter(None, (stored.origin.donor_key, stored.origin.sample_key))
    return set.intersection(*map(columns, formulas)) | columns(options.latent_covariates) | set(levels)


def depth_columns(columns: Mapping[str, pd.Series]) -> dict[str, pd.Series]:
    return {name: values for name, values in columns.items() if DEPTH.search(name) and is_number(values)}


def as_numbers(columns: Mapping[str, pd.Series], cells: np.ndarray) -> pd.DataFrame:
    """Take some cells of numeric columns, with NaN for what isn't finite."""
    numbers = {name: values.iloc[cells].to_numpy(dtype=float, na_value=np.nan) for name, values in columns.items()}
    return pd.DataFrame(numbers, pd.RangeIndex(len(cells))).replace([-np.inf, np.inf], np.nan)


def as_variables(columns: Mapping[str, pd.Series], cells: np.ndarray, labels: bool = False) -> pd.DataFrame:
    """Take some cells as floats or categoricals. Constants, and labels that few cells share, are left out.

    A few distinct whole numbers count as labels, and with `labels` any numbers do.
    """
    return pd.DataFrame(dict(_variables(columns, cells, labels)), pd.RangeIndex(len(cells)))


def required(columns: Mapping[str, pd.Series], cells: np.ndarray, argument: str) -> pd.DataFrame:
    """Do as `as_variables` for columns that an argument named, and refuse any that it would leave out."""
    table = as_variables(columns, cells, labels=argument == "groupby")
    if lost := [name for name in columns if name not in table]:
        raise ValueError(f"{listing(lost)} in `{argument}` is constant or has too many levels. Merge them, or drop it.")
    return table


def _variables(
    columns: Mapping[str, pd.Series], cells: np.ndarray, labels: bool
) -> Iterator[tuple[str, np.ndarray | pd.Categorical]]:
    for name, values in columns.items():
        if is_number(values) and not labels:
            numbers = as_numbers({name: values}, cells)[name]
            if numbers.nunique() > MOST_WHOLE_NUMBERS or (numbers.dropna() % 1).any():
                yield from [(name, numbers.to_numpy())] * (numbers.nunique() > 1)
                continue
        try:
            levels = as_categorical(values.iloc[cells], keep_order=True)
        except TypeError:  # Lists and the like can't be labels.
            continue
        if 1 < len(levels.categories) <= min(MOST_LEVELS, len(cells) // 3):
            yield name, levels
