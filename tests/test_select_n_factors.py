import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mufactor as mf
from mufactor._checks import n_factors as selection


def simulate(**options):
    return mf.datasets.simulate(**{"n_cells": 600, "n_features": {"rna": 40, "adt": 10}, "n_factors": 2} | options)


def as_anndata(mdata):
    return anndata.AnnData(mdata["rna"].X, mdata.obs[["donor"]].copy())


@pytest.mark.parametrize(
    "design",
    [
        {"missing": 0.3, "imbalance": 10},
        {"likelihood": "negative_binomial", "mean_count": 2.0},
        {"n_cells": 150, "n_donors": 150},
        {"n_donors": 2},
    ],
)
def test_the_true_number_is_recommended(design):
    mdata = simulate(**design)
    table = mf.tl.select_n_factors(mdata, [3, 1, 2], donor_key="donor", n_folds=3)
    assert table["recommended"].to_dict() == {1: False, 2: True, 3: False}
    assert table.loc[2, "note"] == "All four criteria choose 2."
    assert list(mdata.uns) == ["factor_selection"]


def test_held_out_likelihood_and_bic_agree_with_separate_fits():
    adata = as_anndata(simulate(n_donors=4, n_cells=400))
    table = mf.tl.select_n_factors(adata, [1, 2], donor_key="donor", tol=1e-10)
    values, donors, folds = adata.X, adata.obs["donor"].to_numpy(), np.empty((2, 4))
    for k, j in np.ndindex(folds.shape):
        held = donors == f"donor{j + 1}"
        model = mf.FactorModel(k + 1).fit(values[~held], groups=donors[~held])
        folds[k, j] = model.score(values[held], groups=donors[held])
    np.testing.assert_allclose(table["held_out"], folds.mean(axis=1), atol=2e-3)
    assert table.loc[1, "held_out_se"] == pytest.approx(stats.sem(folds[0] - folds[1]), rel=0.01)
    plain = mf.tl.select_n_factors(adata, [1, 2], moderate=False, n_folds=2)
    assert plain.loc[2, "bic"] == pytest.approx(mf.FactorModel(2, moderate=False).fit(values).bic_)


def test_a_feature_of_one_donor_does_not_decide():
    adata = as_anndata(simulate(n_donors=5))
    adata.X[(adata.obs["donor"] != "donor1").to_numpy(), 0] = 0
    table = mf.tl.select_n_factors(adata, [1, 2], donor_key="donor")
    assert table["recommended"].idxmax() == 2
    assert table.loc[1, "held_out_gap"] < -3 * table.loc[1, "held_out_se"]


def test_the_recommendation_is_the_fewest_within_one_error_and_reports_dissent():
    table = pd.DataFrame({"held_out_gap": [-3, -0.1, 0], "held_out_se": [1, 0.2, 0], "bic": [1, 2, 3]}, [5, 10, 15])
    table = table.assign(eigenvalue=[4, 3, 2], eigenvalue_limit=1.5)
    table = selection.recommend(table.assign(residual_correlation=[3, 2, 1], residual_correlation_limit=1))
    assert table["chosen_by"].tolist() == ["bic", "held_out", "residual_correlation"]
    assert table.query("recommended")["note"].item() == (
        "The criteria disagree: held-out prediction 10, eigenvalues over 15, BIC 5, residual correlation 15."
    )


def test_too_few_candidates_are_reported_and_the_table_survives_a_fit_and_a_file(tmp_path, caplog):
    adata = as_anndata(simulate(n_factors=4))
    with pytest.raises(KeyError, match="select_n_factors"):
        mf.pl.n_factors(adata)
    table = mf.tl.select_n_factors(adata, [1, 2], donor_key="donor", n_folds=3)
    assert "try larger ones" in caplog.text and "a fit takes 4" in caplog.text
    mf.tl.factor(adata, 2, donor_key="donor")
    adata.write_h5ad(tmp_path / "fit.h5ad")
    read = anndata.read_h5ad(tmp_path / "fit.h5ad")
    axes = mf.pl.n_factors(read, show=False)
    np.testing.assert_allclose(axes[1].lines[1].get_xydata(), table["eigenvalue"].reset_index())
    assert "disagree" in axes[0].figure.get_suptitle()
    ax = plt.subplots()[1]
    assert mf.pl.n_factors(read, "bic", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[1].get_xydata()[:, 1], table["bic"] - table["bic"].min())


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        (5, {}, "at least two"),
        ([1, 2.5], {}, "Each candidate"),
        ([0, 1], {}, "at least one factor"),
        ([2, 400], {}, "can identify"),
        ([1, 2], {"copy": True}, "No fit is stored"),
        ([1, 2], {"donor": "donor"}, "'donor'"),
    ],
)
def test_refusals(candidates, options, message):
    adata = as_anndata(simulate(n_cells=100))
    with pytest.raises((ValueError, TypeError), match=message):
        mf.tl.select_n_factors(adata, candidates, **options)
    assert not adata.uns
