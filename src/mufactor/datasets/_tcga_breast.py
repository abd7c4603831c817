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
        repository="mixOmicsTeam/mixOmics",
        commit="d732983ad52fdd7fb2496a7ca8ac1bec501a63ab",
        path="data/breast.TCGA.rda",
        sha256="0812db063ceee018470b59249a27289e8231909b9ec858c9b3e8fc9ead67af48",
    )
    splits = {name.removeprefix("data."): split for name, split in read_r_object(path).items()}
    return join({name: _assay(name, splits) for name in ("mrna", "mirna", "protein")})


def _assay(name: str, splits: dict[str, Any]) -> AnnData:
    """Stack the training and test sets of one modality. The test set has no protein."""
    features = splits["train"][name].to_pandas().columns
    matrices = []
    tumours: list[str] = []
    subtypes: list[str] = []
    split_names: list[str] = []
    for split_name, split in splits.items():
        if name not in split:
            continue
        table = split[name].to_pandas()
        matrices.append(table[features].to_numpy())
        tumours.extend(table.index)
        subtypes.extend(split["subtype"])
        split_names.extend(np.repeat(split_name, len(table)))
    columns = {"donor": tumours, "sample": tumours, "condition": subtypes, "split": split_names}
    return AnnData(np.vstack(matrices), obs=labelled_table(columns, tumours), var=labelled_table({}, features))
