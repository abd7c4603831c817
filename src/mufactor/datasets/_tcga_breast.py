from __future__ import annotations

from typing import Any

import numpy as np
from anndata import AnnData
from mudata import MuData

from ._download import fetch, join, labelled_table, read_r_object


def tcga_breast() -> MuData:
    """Load bulk mRNA, miRNA and protein profiles of 220 breast tumours, of which 70 lack protein.

    The data are from The Cancer Genome Atlas, as prepared by Singh et al. (Bioinformatics, 2019) for the R package
    mixOmics (`mixOmicsTeam/mixOmics`, GPL 2 or later). The first call downloads 0.7 MB into your user's cache folder,
    or into the folder named by the environment variable `MUFACTOR_DATA_DIR`.

    Returns
    -------
    Normalised values in `"mrna"` (200 features), `"mirna"` (184) and `"protein"` (142). `obs["condition"]` is the
    subtype, `obs["split"]` is mixOmics' training or test set, and `obs["donor"]` and `obs["sample"]` name the tumour.

    Examples
    --------
    >>> import mufactor as mf
    >>> mf.datasets.tcga_breast().shape  # doctest: +SKIP
    (220, 526)
    """
    path = fetch(
        "mixOmicsTeam/mixOmics",
        "d732983ad52fdd7fb2496a7ca8ac1bec501a63ab",
        "data/breast.TCGA.rda",
        "0812db063ceee018470b59249a27289e8231909b9ec858c9b3e8fc9ead67af48",
    )
    splits = {name.removeprefix("data."): split for name, split in read_r_object(path).items()}
    return join({name: _assay(name, splits) for name in ("mrna", "mirna", "protein")})


def _assay(name: str, splits: dict[str, Any]) -> AnnData:
    tables = {label: split[name].to_pandas() for label, split in splits.items() if name in split}
    tumours = np.concatenate([table.index for table in tables.values()])
    columns = {
        "donor": tumours,
        "sample": tumours,
        "condition": np.concatenate([splits[label]["subtype"] for label in tables]),
        "split": [label for label, table in tables.items() for _ in table.index],
    }
    features = tables["train"].columns
    matrix = np.vstack([table[features].to_numpy() for table in tables.values()])
    return AnnData(matrix, labelled_table(columns, tumours), labelled_table({}, features))
