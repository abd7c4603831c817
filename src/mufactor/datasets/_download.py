"""Fetch pinned upstream files into the cache, and what their loaders share."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._util.labels import is_number

CACHE_VARIABLE = "MUFACTOR_DATA_DIR"


def fetch(*, repository: str, commit: str, path: str, sha256: str) -> Path:
    """Find a file of a GitHub repository in the cache, or download it there. Its checksum must match."""
    import pooch  # Only the loaders need it.

    name = Path(path).name
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"
    folder = pooch.os_cache("mufactor")
    cache = pooch.create(folder, base_url="", env=CACHE_VARIABLE, registry={name: sha256}, urls={name: url})
    try:
        return Path(cache.fetch(name))
    except PermissionError:  # It is an OSError too, but no failure of the download.
        raise
    except OSError as error:
        raise ConnectionError(
            f"{cache.abspath} has no intact copy of {name}, and the download failed. If this machine is offline, get "
            f"{url} elsewhere and put it in that folder, or in one named by the environment variable {CACHE_VARIABLE}."
        ) from error


def read_r_object(path: Path) -> Any:
    """Read the one object of an `.rda` file. Bioconductor's classes come as their plain slots."""
    import rdata  # It loads xarray, which only the loaders need.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        (value,) = rdata.read_rda(path).values()
    return value


def labelled_table(columns: dict[str, Any], names: Any) -> pd.DataFrame:
    """Make an `obs` or `var` table, with text as categoricals."""
    index = [str(name) for name in names]
    # As lists, the columns leave any index of their own behind.
    table = pd.DataFrame({str(name): list(values) for name, values in columns.items()}, index=index)
    for name in table.columns:
        if not is_number(table[name]):
            table[name] = pd.Categorical([str(value) for value in table[name]])
    return table


def join(modalities: dict[str, AnnData]) -> MuData:
    """Make a MuData whose own `obs` is that of the first modality, which has all cells."""
    with warnings.catch_warnings():
        # A gene and its protein may share a name. The names stay as their authors gave them.
        warnings.filterwarnings("ignore", ".*var_names", UserWarning)
        mdata = MuData(modalities)
    first = next(iter(modalities.values()))
    mdata.obs = first.obs.loc[mdata.obs_names]
    return mdata
