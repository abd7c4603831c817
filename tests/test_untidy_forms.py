"""Random data, made untidy in random ways, give the fit of their tidy form."""

from dataclasses import dataclass, field
from pathlib import Path

import anndata
import dask.array as da
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mufactor as mf

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:Consolidated metadata")


@dataclass
class Case:
    """Two assays in one table, whose features are `gene0`, `gene1`, ..., `protein0` and so on."""

    rng: np.random.Generator
    values: pd.DataFrame
    obs: pd.DataFrame
    has_counts: bool
    """Whether the genes are counts. The proteins are always continuous."""
    options: dict = field(default_factory=lambda: {"donor_key": "donor", "covariates": "~ dose + C(plate)"})
    excluded: list = field(default_factory=list)

    @classmethod
    def draw(cls, rng):
        n_cells = int(rng.integers(150, 250))
        n_genes, n_proteins = int(rng.integers(15, 25)), int(rng.integers(8, 12))
        donors = np.arange(n_cells) % rng.integers(4, 8)
        obs = pd.DataFrame({"donor": [f"d{donor}" for donor in donors]}, index=[f"cell{i}" for i in range(n_cells)])
        obs["dose"] = rng.uniform(1, 2, n_cells)
        obs["plate"] = rng.choice(["p1", "p2"], n_cells)
        scores = rng.normal(size=(n_cells, 2)) * [1.2, 0.8] + rng.normal(0, 0.4, (8, 2))[donors]
        signal = scores @ rng.normal(0, 0.6, (2, n_genes + n_proteins))
        values = signal + rng.normal(0, 0.5, signal.shape)
        has_counts = bool(rng.random() < 0.3)
        if has_counts:
            values[:, :n_genes] = rng.poisson(3 * np.exp(signal[:, :n_genes] / 2 + rng.normal(0, 0.3, (n_cells, 1))))
        if rng.random() < 0.3:
            values[rng.integers(n_cells, size=20), n_genes + rng.integers(n_proteins, size=20)] = np.nan
        names = [f"gene{j}" for j in range(n_genes)] + [f"protein{j}" for j in range(n_proteins)]
        return cls(rng, pd.DataFrame(values, obs.index, names), obs, has_counts)

    @property
    def proteins(self):
        return [name for name in self.values if name.startswith("protein")]

    def as_anndata(self, convert=np.asarray):
        var = pd.DataFrame({"feature_types": np.where(self.values.columns.isin(self.proteins), "adt", "rna")})
        return anndata.AnnData(convert(self.values.to_numpy()), self.obs.copy(), var.set_axis(self.values.columns))

    def as_mudata(self):
        parts = {"rna": self.values.drop(columns=self.proteins), "adt": self.values[self.proteins]}
        return mudata.MuData({name: anndata.AnnData(part, obs=self.obs.copy()) for name, part in parts.items()})


def shuffled_cells(case):
    case.values = case.values.sample(frac=1, random_state=case.rng)
    case.obs = case.obs.loc[case.values.index]


def shuffled_features(case):
    case.values = case.values.sample(frac=1, axis=1, random_state=case.rng)


def other_units(case):
    factors = 10.0 ** case.rng.integers(-45, 45, len(case.proteins))
    case.values[case.proteins] = (case.values[case.proteins] + 1e6) * factors
    case.options["likelihood"] = {"adt": "gaussian"}


def useless_features(case):
    case.values["protein constant"] = 2.5
    case.values["protein unmeasured"] = np.nan
    case.values["protein rare"] = 7.5 * (np.arange(len(case.values)) < 2)


def a_stray_fraction(case):
    if case.has_counts:
        case.values.loc[case.values["gene0"].idxmax(), "gene0"] += 0.01


def a_duplicate_feature(case):
    case.values["protein again"] = 3 * case.values["protein0"]


def masked_out_features(case):
    case.values["protein noise"] = case.rng.normal(size=len(case.values))
    case.excluded.append("protein noise")


def empty_rows(case):
    extra = case.obs.iloc[:5].add_prefix("empty ", axis=0)
    case.obs = pd.concat([case.obs, extra])
    case.values = case.values.reindex(case.obs.index)
    if case.has_counts:
        case.values.loc[extra.index, case.values.columns.str.startswith("gene")] = 0


def coded_labels(case):
    case.obs["donor"] = pd.factorize(case.obs["donor"])[0] * 7.0
    case.obs["plate"] = pd.Categorical(case.obs["plate"], categories=["unused", "p2", "p1"])


def awkward_column_names(case):
    dose = str(case.rng.choice(["dose-v2", "dose µM", "Intercept"]))
    case.obs = case.obs.rename(columns={"dose": dose})
    case.options["covariates"] = f"~ `{dose}` + C(plate)"


def batches_as_integers(case):
    case.obs["plate"] = np.where(case.obs["plate"] == "p1", 10, 2)


CHANGES = [
    other_units,
    useless_features,
    a_stray_fraction,
    a_duplicate_feature,
    masked_out_features,
    empty_rows,
    coded_labels,
    awkward_column_names,
    batches_as_integers,
    shuffled_cells,
    shuffled_features,
]


def in_a_mudata(case, folder):
    mdata = case.as_mudata()
    mdata.mod["adt"] = mdata["adt"][::-1].copy()
    return mdata


def as_csc(case, folder):
    return case.as_anndata(sparse.csc_matrix)


def as_masked_array(case, folder):
    return case.as_anndata(lambda values: np.ma.masked_array(np.nan_to_num(values, nan=-999), np.isnan(values)))


def in_dask(case, folder):
    return case.as_anndata(lambda values: da.from_array(values, chunks=(120, 20)))


def in_raw(case, folder):
    adata = case.as_anndata(sparse.csr_matrix)
    adata.raw = adata[:, ::-1].copy()
    adata.X = adata.X * 0
    case.options["use_raw"] = True
    return adata


def backed_csc(case, folder):
    as_csc(case, folder).write_h5ad(folder / "data.h5ad")
    return anndata.read_h5ad(folder / "data.h5ad", backed="r")


def in_a_lazy_layer(case, folder):
    adata = case.as_anndata()
    anndata.AnnData(obs=adata.obs, var=adata.var, layers={"values": adata.X}).write_zarr(folder / "data.zarr")
    case.options["layer"] = "values"
    return anndata.experimental.read_lazy(folder / "data.zarr")


HOLDERS = [in_a_mudata, as_csc, as_masked_array, in_dask, in_raw, backed_csc, in_a_lazy_layer]


def results(data, options):
    """Give the scores, and the proteins' fitted values in their standard deviations, which rotation doesn't change."""
    mf.tl.factor(data, 2, **options)
    fitted = mf.get.residuals(data, "adt", kind="fitted")
    return mf.get.scores(data), (fitted - fitted.mean()) / fitted.std()


def check_agreement(seed: int, folder: Path):
    case = Case.draw(np.random.default_rng(seed))
    tidy_scores, tidy_fitted = results(case.as_mudata(), case.options)
    for index, change in enumerate(CHANGES):
        if index == seed % len(CHANGES) or case.rng.random() < 0.4:
            change(case)
    if case.excluded:
        case.options["mask_var"] = pd.Series(
            ~case.values.columns.isin(case.excluded), case.values.columns
        ).sort_values()
    data = HOLDERS[seed % len(HOLDERS)](case, folder)

    scores, fitted = results(data, case.options)

    np.testing.assert_allclose(scores.loc[tidy_scores.index], tidy_scores, atol=0.02)
    np.testing.assert_allclose(fitted.loc[tidy_fitted.index, tidy_fitted.columns], tidy_fitted, atol=0.02)
    if data.isbacked:
        data.file.close()


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_tidy_and_untidy_forms_agree(seed, tmp_path):
    check_agreement(seed, tmp_path)
