"""How these files were written, by mufactor 0.1.0. They stand for users' files, and are never rewritten.

`every_family.h5mu` is `rich_fit()` of `stored_tables.py`, with the tools' results.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from stored_tables import tables_of

import mufactor as mf

FOLDER = Path(__file__).parent


def simulated(n_cells=160, **options):
    mdata = mf.datasets.simulate(n_cells, {"rna": 16}, n_factors=2, effect=1.5, loading_sd=1, **options)
    adata = mdata["rna"].copy()
    adata.obs = mdata.obs[["donor", "sample", "condition"]].copy()
    adata.obs["depth"] = np.random.default_rng(0).normal(size=n_cells)
    adata.var["highly_variable"] = np.arange(16) != 3
    return adata


def with_tables(data):
    assert data.uns["factor"]["format_version"] == 1
    data.uns["expected"] = tables_of(data)
    return data


def write_gaussian():
    adata = simulated()
    mf.tl.factor(adata, 2, donor_key="donor", covariates="~ depth", moderate=False)
    with_tables(adata).write_h5ad(FOLDER / "gaussian.h5ad")


def write_without_donors():
    adata = simulated()
    mf.tl.factor(adata, 2, rotation="promax")
    with_tables(adata).write_h5ad(FOLDER / "no_donors.h5ad")


def write_projection():
    adata = simulated(240, n_donors=12, samples_per_donor=2)
    is_query = (adata.obs["donor"].cat.codes >= 6).to_numpy()
    reference = adata[~is_query].copy()
    mf.tl.factor(reference, 2, donor_key="donor", sample_key="sample")
    mf.tl.latent_classes(reference, 2)
    query = adata[is_query, :1:-1].copy()
    mf.tl.project(query, reference)
    with_tables(query).write_h5ad(FOLDER / "projection.h5ad")


def write_zarr():
    adata = simulated(likelihood="negative_binomial", mean_count=3)
    mf.tl.factor(adata, 2, donor_key="donor")
    with tempfile.TemporaryDirectory() as store:
        with_tables(adata).write_zarr(store)
        shutil.make_archive(str(FOLDER / "counts.zarr"), "zip", store)


def write_every_tool():
    mdata = mf.datasets.simulate(240, {"rna": 16, "adt": 6}, n_factors=2, effect=1.5, missing=0.2, loading_sd=1)
    mdata.obs["lane"] = np.resize(["a", "b", "c"], 240)
    mf.tl.select_n_factors(mdata, [1, 2, 3], donor_key="donor")
    mf.tl.factor(mdata, 2, donor_key="donor")
    mf.tl.associate(mdata, "~ condition", exclude="rna1", method="permutation")
    mf.tl.invariance(mdata, "condition")
    mf.tl.uncertainty(mdata)
    mf.tl.diagnose(mdata)
    mf.tl.predictive_check(mdata)
    mf.tl.latent_classes(mdata, 2, batch_key="lane")
    mf.tl.associate_composition(mdata, "~ condition")
    with_tables(mdata).write(FOLDER / "every_tool.h5mu")


if __name__ == "__main__":
    write_gaussian()
    write_without_donors()
    write_projection()
    write_zarr()
    write_every_tool()
