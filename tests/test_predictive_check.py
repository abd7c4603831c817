"""`tl.predictive_check`, and the plots of it and of the residual correlations."""

import faults
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import mufactor as mf


def checked(data, *arguments, **options):
    return mf.tl.predictive_check(faults.fitted(data, *arguments), **options).set_index(["statistic", "modality"])


def values(data, statistic):
    table = data.uns["factor"]["predictive_check"]["table"]
    return table[table["statistic"] == statistic].set_index("feature")


@pytest.fixture(scope="module")
def counts():
    mdata = faults.clean(0, n_features=(30, 10), likelihood={"rna": "negative_binomial"}, mean_count=1, loading_sd=0.6)
    checked(mdata, {"size_factor_key": {"rna": "true_size_factor"}})
    return mdata


def test_data_from_the_model_lie_inside_the_ranges(counts):
    table = counts.uns["factor"]["predictive_check"]["table"]
    assert set(table["statistic"]) == {"covariance", "quantile", "tail", "zeros", "contrast", "donor_spread"}
    assert table["outside"].mean() < 0.08


def test_observed_statistics_match_pandas(counts):
    zeros = (counts["rna"].to_df() == 0).mean()
    np.testing.assert_allclose(values(counts, "zeros")["observed"], zeros)
    data = counts["adt"].to_df().astype(float)
    data = (data - data.mean()) / data.std(ddof=0)
    donors, groups = (data.groupby(counts.obs[name], observed=True) for name in ("donor", "condition"))
    np.testing.assert_allclose(values(counts, "donor_spread").loc[data.columns, "observed"], donors.mean().std())
    np.testing.assert_allclose(values(counts, "contrast").loc[data.columns, "observed"], groups.mean().diff().iloc[1])
    tails = data.quantile(0.99, interpolation="nearest")
    np.testing.assert_allclose(values(counts, "tail").loc[data.columns, "observed"], tails, atol=1e-5)
    quantiles = data.stack().quantile(stats.norm.cdf(np.linspace(-3, 3, 25)))
    np.testing.assert_allclose(values(counts, "quantile").query("modality == 'adt'")["observed"], quantiles, atol=1e-5)


def test_every_covariance_and_its_range_match_pandas(counts):
    sizes = counts["rna"].obs["true_size_factor"]
    logged = np.log1p(counts["rna"].to_df().div(sizes / sizes.mean(), axis=0))
    data = logged.join(counts["adt"].to_df()).astype(float)
    data = (data - data.mean()) / data.std(ddof=0)
    within = data - data.groupby(counts.obs["donor"], observed=True).transform("mean")
    covariances = within.cov(ddof=0)
    found = values(counts, "covariance")
    assert len(found) == 40 * 39 / 2
    expected = [covariances.loc[first, second] for first, second in found["detail"].items()]
    np.testing.assert_allclose(found["observed"], expected, atol=1e-5)

    # Ranges that were too wide would hold any data. They span 39 draws, or 4.3 standard errors on average.
    errors = [(within[first] * within[second]).sem() for first, second in found["detail"].items()]
    assert ((found["high"] - found["low"]) / errors).mean() == pytest.approx(4.3, rel=0.1)


def test_a_missing_factor_shows_in_the_covariances():
    mdata = faults.clean(0, n_features=(20, 10))
    few, enough = (checked(mdata, {"n_factors": n}).loc[("covariance", "across")] for n in (2, 3))
    assert few["outside"] > 0.1 > enough["outside"]


def test_counts_fitted_as_gaussian_lack_zeros():
    mdata = faults.clean(0, n_features=(20,), likelihood="negative_binomial", mean_count=1)
    summary = checked(mdata, {"likelihood": "gaussian"})
    assert summary.loc[("zeros", "rna"), "outside"] == 1
    assert summary.loc[("quantile", "rna"), "outside"] > 0.5


def test_a_contrast_beside_the_factors_stands_out():
    mdata = faults.clean(0, n_features=(30,))
    mdata["rna"].X[:, 4] += mdata.obs["batch"] == "b"
    checked(mdata, groupby="batch", features=["rna2", "rna5"])
    assert values(mdata, "contrast")["outside"].to_dict() == {"rna2": False, "rna5": True}


def test_bad_arguments_are_refused(counts):
    with pytest.raises(KeyError, match="Nearest"):
        mf.tl.predictive_check(counts, features=["rna0"])
    with pytest.raises(ValueError, match="n_simulations"):
        mf.tl.predictive_check(counts, n_simulations=5)
    with pytest.raises(KeyError, match="'zeros'"):
        mf.pl.predictive_check(counts, "zero")
    with pytest.raises(ValueError, match="one panel"):
        mf.pl.predictive_check(counts, ax=plt.gca())
    with pytest.raises(KeyError, match=r"mf\.tl\.diagnose"):
        mf.pl.residual_correlation(counts)


def test_the_plot_draws_the_stored_values(counts):
    ax = mf.pl.predictive_check(counts, "zeros", ax=plt.gca())
    drawn = ax.collections[-1].get_offsets()
    stored = values(counts, "zeros")[["expected", "observed"]].to_numpy()
    np.testing.assert_allclose(sorted(drawn.tolist()), sorted(stored.tolist()))


def test_the_top_pair_is_named_as_text():
    mdata = faults.plant("correlated_pair", 0).data
    mdata["rna"].var["symbol"] = [f"$g_{i}$" for i in range(60)]
    faults.diagnosed(mdata)
    figure = mf.pl.residual_correlation(mdata, gene_symbols="symbol", return_fig=True)
    figure.canvas.draw()
    assert figure.axes[0].get_yticklabels()[0].get_text() == r"adt2 – \$g_0\$"
    assert len(mf.pl.residual_correlation(mdata, n_pairs=4, ax=plt.figure().gca()).get_yticklabels()) == 4
