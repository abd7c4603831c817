"""Maximum-likelihood fits against those of lavaan and R's factanal.

Each test runs on the simulated tables in `data/lavaan`, and on lavaan's own example data where those are at hand.
"""

import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from mudata import MuData

import mufactor as mf

PROGRAMS = {"first": ["x1", "x2", "x3"], "second": ["x4", "x5", "x6"], "third": ["x7", "x8", "x9"]}
CASES = {
    "no_donors": {},
    "donors": {},
    "missing_modality": {},
    "covariates": {"covariates": "~ x1"},
    "latent_covariates": {"latent_covariates": "~ x1 + w1"},
    "donor_factor": {"n_donor_factors": 1},
    "programs": {"programs": PROGRAMS, "n_factors": 0},
    "residual_link": {"programs": PROGRAMS, "n_factors": 0, "residual_links": [("x7", "x8")]},
}


@pytest.fixture(params=["simulated", "shared"])
def folder(request):
    """A folder of tables, with lavaan's figures for them in `expected.json`."""
    if request.param == "shared":
        return request.getfixturevalue("shared") / "reference"
    return Path(__file__).parent / "data/lavaan"


def fit_case(folder, name, **options):
    expected = json.loads((folder / "expected.json").read_text())[name]
    table = pd.read_csv(folder / expected["file"]).rename(index=str)
    values = table[expected["features"]]
    if name == "missing_modality":
        data = MuData({"a": anndata.AnnData(values.iloc[:, :3]), "b": anndata.AnnData(values.iloc[:, 3:].dropna())})
        data.obs["cluster"] = table["cluster"]
    else:
        data = anndata.AnnData(values, obs=table.drop(columns=values.columns))
    options = {"n_factors": expected["n_factors"], **CASES.get(name, {}), **options}
    mf.tl.factor(
        data, donor_key="cluster" if "cluster" in table else None, moderate=False, likelihood="gaussian", **options
    )
    return data, mf.get.model(data), expected


def common_covariance(model):
    return model.components_.T @ model.factor_covariance_ @ model.components_


@pytest.mark.parametrize("name", CASES)
def test_matches_lavaan(folder, name):
    data, model, expected = fit_case(folder, name)
    assert data.uns["factor"]["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=0.01)
    np.testing.assert_allclose(data.var["factor_psi"], expected["psi"], rtol=0.005)
    np.testing.assert_allclose(data.var["factor_donor_var"], expected.get("donor_variance", 0), rtol=0.005)
    np.testing.assert_allclose(common_covariance(model), expected["common_covariance"], atol=1e-3)
    assert np.diff(model.fit_.objectives).min() > -1e-6


def test_scattered_gaps_come_close_to_lavaan(folder):
    _, model, expected = fit_case(folder, "missing_entries")
    np.testing.assert_allclose(common_covariance(model), expected["common_covariance"], atol=0.05)
    np.testing.assert_allclose(model.noise_variance_, expected["psi"], atol=0.05)
    np.testing.assert_allclose(model.donor_variance_, expected["donor_variance"], atol=0.05)
    assert model.objective_ == "variational_bound"
    assert expected["log_likelihood"] - 15 < model.log_likelihood_ < expected["log_likelihood"]


def test_varimax_matches_factanal(folder):
    data, _, expected = fit_case(folder, "no_donors", rotation="varimax")
    theirs = np.array(expected["varimax_standardised_loadings"])
    np.testing.assert_allclose(mf.get.loadings(data).T, theirs, atol=2e-3)


def test_coefficients_match_lavaan(folder):
    data, _, expected = fit_case(folder, "covariates")
    np.testing.assert_allclose(mf.get.coefficients(data)["x1"], expected["slopes_x1"], atol=1e-3)
    data, _, expected = fit_case(folder, "latent_covariates")
    slopes = mf.get.coefficients(data, latent=True).loc["Factor1", ["x1", "w1"]]
    np.testing.assert_allclose(slopes, [expected["slope_x1"], expected["slope_w1"]], atol=1e-3)


def test_link_and_criteria_match_lavaan(folder):
    data, linked, expected = fit_case(folder, "residual_link")
    assert linked.residual_links_["covariance"].item() == pytest.approx(expected["covariance_x7_x8"], abs=1e-3)
    # 9 loadings, 9 variances, 3 correlations, 9 means and the link.
    assert linked.aic_ == pytest.approx(2 * 31 - 2 * expected["log_likelihood"], abs=0.02)
    assert linked.bic_ == pytest.approx(np.log(data.n_obs) * 31 - 2 * expected["log_likelihood"], abs=0.02)
