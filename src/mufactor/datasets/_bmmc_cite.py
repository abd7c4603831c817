from __future__ import annotations

import numpy as np
from anndata import AnnData, read_h5ad
from mudata import MuData
from scipy import sparse

from ._download import fetch, join, labelled_table

REPOSITORY = "openproblems-bio/neurips2021_multimodal_viash"
COMMIT = "75281c039ab98b459edbf52058a18597e710ed4d"
STEM = "resources_test/common/openproblems_bmmc_cite_starter/openproblems_bmmc_cite_starter.output"


def bmmc_cite() -> MuData:
    """Load CITE-seq of bone marrow mononuclear cells from two donors.

    The data and cell types are from Luecken et al. (NeurIPS, 2021), as cut down for the starter kit of their
    competition (`openproblems-bio/neurips2021_multimodal_viash`, MIT licence). The first call downloads 2.2 MB into
    your user's cache folder, or into the folder named by the environment variable `MUFACTOR_DATA_DIR`.

    Returns
    -------
    Raw counts of 600 cells in `"rna"` (1,000 genes) and `"adt"` (134 proteins), with `obs["donor"]`, `obs["sample"]`,
    `obs["cell_type"]`, `obs["phase"]` and the RNA's `obs["size_factors"]`. Three names occur in both modalities.

    Examples
    --------
    >>> import mufactor as mf
    >>> mf.datasets.bmmc_cite().shape  # doctest: +SKIP
    (600, 1134)
    """
    sources = {
        "rna": _read("rna", sha256="e111b6ad48f7236b9291dab56d0aa2ebcc1a5f8d1d402fa232d9bfe3d1af6f61"),
        "adt": _read("mod2", sha256="ad4df05778c27c930bdb9764452af0fa381cbd9b3fb8de669420148f20fb1fed"),
    }
    cells = sources["rna"].obs
    columns = {
        # A batch is named for its site and its donor, as in "s1d2".
        "donor": [batch[2:] for batch in cells["batch"]],
        "sample": cells["batch"],
        "cell_type": cells["cell_type"],
        "phase": cells["phase"],
        "size_factors": cells["size_factors"],
    }
    obs = labelled_table(columns, cells.index)
    modalities = {}
    for name, source in sources.items():
        counts = sparse.csr_matrix(source.layers["counts"], dtype=np.int32)
        modalities[name] = AnnData(counts, obs=obs.copy(), var=source.var[[]])
    return join(modalities)


def _read(suffix: str, sha256: str) -> AnnData:
    return read_h5ad(fetch(repository=REPOSITORY, commit=COMMIT, path=f"{STEM}_{suffix}.h5ad", sha256=sha256))
