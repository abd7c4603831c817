"""Find the `obs` columns that a check can hold against a fit."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from .._util.formula import columns_of
from .._util.labels import as_categorical, as_variable, by_modality, is_number, may_be_codes
from .._util.messages import listing
from .container import Container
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
MOST_LEVELS = 500
FEWEST_CELLS_PER_LEVEL = 3
"""On average."""


def all_columns(stored: Stored) -> dict[str, pd.Series]:
    """Read every column once. One on which the modalities disagree comes as `modality:column` for each."""
    container = stored.container
    written_by_tools: set[str] = set()
    for result in stored.index.values():
        written_by_tools.update(result.slots.get("obs", ()))

    found = {}
    for name in container.column_names():
        if not isinstance(name, str) or name in written_by_tools or _is_copy(container, name):
            continue
        try:
            found[name] = container.column(name)
        except ValueError:
            for modality_name, modality in container.modalities.items():
                if name in modality.obs:
                    key = f"{modality_name}:{name}"
                    found[key] = container.column(key)
    return found


def _is_copy(container: Container, name: str) -> bool:
    """Say whether a column is a MuData's `modality:column` copy of one that the modality still has."""
    prefix, _, bare = name.partition(":")
    return container.is_multimodal and prefix in container.modalities and bare in container.modalities[prefix].obs


def modelled(stored: Stored) -> set[str]:
    """Name the columns that the model has a term for in every modality."""

    def columns(formula: str | None) -> set[str]:
        return set(columns_of(formula)) if formula else set()

    options = stored.fit.options
    formulas = by_modality(options.covariates, stored.fit.modality_names, None).values()
    of_each_modality = [columns(formula) for formula in formulas]
    levels = {key for key in (stored.origin.donor_key, stored.origin.sample_key) if key}
    return set.intersection(*of_each_modality) | columns(options.latent_covariates) | levels


def depth_columns(columns: Mapping[str, pd.Series]) -> dict[str, pd.Series]:
    """Keep the columns of numbers that have a usual name for sequencing depth."""
    return {name: values for name, values in columns.items() if DEPTH.search(name) and is_number(values)}


def as_numbers(columns: Mapping[str, pd.Series], cells: np.ndarray) -> pd.DataFrame:
    """Take some cells of numeric columns, with NaN for what isn't finite."""
    numbers = {name: _finite(as_variable(column.iloc[cells])) for name, column in columns.items()}
    return pd.DataFrame(numbers, pd.RangeIndex(len(cells)))


def as_variables(columns: Mapping[str, pd.Series], cells: np.ndarray, labels: bool = False) -> pd.DataFrame:
    """Take some cells as floats or categoricals. Constants, and labels that few cells share, are left out.

    Numbers that `may_be_codes` are screened as labels, and with `labels` any numbers are.
    """
    variables = {}
    for name, column in columns.items():
        values = column.iloc[cells]
        try:
            variable = as_variable(values)
        except TypeError:  # Lists and the like can't be labels.
            continue
        if is_number(values):
            variable = as_categorical(values) if labels or may_be_codes(column) else _finite(variable)
        if _can_be_compared(variable):
            variables[name] = variable
    return pd.DataFrame(variables, pd.RangeIndex(len(cells)))


def required(columns: Mapping[str, pd.Series], cells: np.ndarray, argument: str) -> pd.DataFrame:
    """Do as `as_variables` for columns that an argument named, and refuse any that it would leave out."""
    table = as_variables(columns, cells, labels=argument == "groupby")
    lost = [name for name in columns if name not in table]
    if lost:
        raise ValueError(f"{listing(lost)} in `{argument}` is constant or has too many levels. Merge them, or drop it.")
    return table


def _finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _can_be_compared(variable: np.ndarray | pd.Categorical) -> bool:
    if isinstance(variable, pd.Categorical):
        most_levels = min(MOST_LEVELS, len(variable) // FEWEST_CELLS_PER_LEVEL)
        return 1 < len(variable.categories) <= most_levels
    return pd.Series(variable).nunique() > 1
