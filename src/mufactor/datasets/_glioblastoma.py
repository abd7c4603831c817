from __future__ import annotations

import numpy as np
from anndata import AnnData
from scipy import sparse

from ._download import fetch, labelled_table, read_r_object


def glioblastoma() -> AnnData:
    """Load slices of five patients' glioblastomas, each cultured with and without panobinostat.

    The data are from Zhao, Dovas, Spinazzi et al. (Genome Medicine, 2021), as cut down for the R package lemur
    (`const-ae/lemur`, MIT licence). The first call downloads 2.7 MB into your user's cache folder, or into the folder
    named by the environment variable `MUFACTOR_DATA_DIR`.

    Returns
    -------
    Raw counts of 5,000 cells × 300 genes, with `obs["donor"]`, `obs["sample"]`, `obs["condition"]` and the patients'
    details. Genes are named by Ensembl ID, and their symbols are in `var["symbol"]`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mf.datasets.glioblastoma().shape  # doctest: +SKIP
    (5000, 300)
    """
    path = fetch(
        repository="const-ae/lemur",
        commit="0e62bc1287b17deec678f7db435ec09098a475f2",
        path="data/glioblastoma_example_data.rda",
        sha256="4e56d9cff16fb6750dd0054a0f7f05a7429c612906dc610c8dd44cb3e60de37e",
    )
    experiment = read_r_object(path)

    cell_columns = experiment.colData.listData
    cell_names = cell_columns.pop("id")
    obs = labelled_table(cell_columns, cell_names)
    obs = obs.rename(columns={"patient_id": "donor", "sample_id": "sample"}).astype({"age": np.int64})

    gene_columns = experiment.rowRanges.elementMetadata.listData
    gene_names = gene_columns.pop("gene_id")
    var = labelled_table(gene_columns, gene_names).rename_axis("gene_id")
    var = var.rename(columns={"strand.": "strand"}).astype({"gene_length": np.int64})

    counts = experiment.assays.data.listData["counts"]
    # R holds genes × cells by column, which is cells × genes by row.
    matrix = sparse.csr_matrix((counts.x, counts.i, counts.p), shape=(len(obs), len(var)), dtype=np.int32)
    return AnnData(matrix, obs=obs, var=var)
