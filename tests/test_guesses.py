"""What is guessed about the data: their family, which rows are empty, and which features can be fitted."""

import logging

import anndata
import dask.array as da
import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import recovery
from mudata import MuData
from scipy import sparse

import mufactor as mf
from mufactor._data.inputs import Observations, align
from mufactor._fit.fitting import plan_fit
from mufactor._model.options import Options
from mufactor._prepare.learning import learn_schema

STORAGES = [np.asarray, sparse.csr_array, lambda values: da.from_array(values, chunks=(130, -1))]


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def one_factor(rng, n_cells=400, n_features=30):
    """Standard normal values that all follow one score, and that score."""
    score = rng.normal(size=(n_cells, 1))
    return np.sqrt(0.5) * (score + rng.normal(size=(n_cells, n_features))), score


def two_factors(rng, n_cells=300, n_features=20):
    scores = rng.normal(size=(n_cells, 2))
    return scores @ rng.normal(size=(2, n_features)) + rng.normal(size=(n_cells, n_features)), scores


def screened(values, likelihood="auto", **per_cell):
    """Give what is decided before a fit: the modality's schema, and which cells have it."""
    schema, problem, _ = learn_schema(Observations(align(values), **per_cell), Options(likelihood=likelihood))
    return schema.modalities[0], problem.observed[:, 0]


def levels(values, lowest, highest):
    return np.clip(np.rint(values), lowest, highest)


def with_strays(values, stray, share, rng):
    return np.where(rng.random(values.shape) < share, stray, values)


def counts(normal, rng, mean=2.0):
    return rng.poisson(mean * np.exp(0.7 * normal)).astype(float)


class TestFamily:
    @pytest.mark.parametrize(
        ("make", "family"),
        [
            (lambda x, rng: levels(2 + 0.6 * x, 0, 6), "gaussian"),
            (lambda x, rng: levels(3 + x, 1, 5), "gaussian"),
            (lambda x, rng: levels(3 + 1.8 * x, 0, 20), "gaussian"),
            (lambda x, rng: rng.poisson(3 * np.exp(0.5 * x[:, :1]), x.shape), "negative_binomial"),
            (lambda x, rng: np.minimum(counts(np.tile(2 * x, 5), rng, mean=0.1), 4), "negative_binomial"),
            (lambda x, rng: levels(6 + 2 * x, 2, 10) / 2, "gaussian"),
            (lambda x, rng: rng.binomial(2, 0.35, x.shape), "gaussian"),
            (lambda x, rng: np.log2(1 + counts(x, rng, mean=0.8)), "gaussian"),
            (lambda x, rng: 1e3 * (10 + x), "gaussian"),
            (lambda x, rng: rng.poisson(0.1, x.shape), "negative_binomial"),
            (lambda x, rng: rng.poisson(40, x.shape), "negative_binomial"),
            (lambda x, rng: counts(x, rng, mean=2e4), "negative_binomial"),
            (lambda x, rng: with_strays(counts(x, rng), 0.5, 0.005, rng), "negative_binomial"),
            (lambda x, rng: np.vstack([0 * x, levels(2 + 0.6 * x, 1, 6)]), "gaussian"),
            (lambda x, rng: np.log1p(3000 * counts(x, rng, mean=0.8)), "gaussian"),
            (lambda x, rng: 1 + (x > 0), "gaussian"),
            (lambda x, rng: x > 0, "bernoulli"),
        ],
    )
    def test_values_that_settle_it(self, make, family, rng):
        values = make(one_factor(rng)[0], rng).astype(np.float32)
        assert [screened(store(values))[0].likelihood for store in STORAGES] == [family] * 3

    @pytest.mark.parametrize(
        ("make", "cause"),
        [
            (lambda x, rng: levels(0.4 + 1.3 * x, 0, 3), "stop at 3"),
            (lambda x, rng: levels(4 + 3 * x, 0, 10), "stop at 10"),
            (lambda x, rng: 1 + counts(x, rng), "too few of them are zero"),
            (lambda x, rng: np.rint(100 + 15 * x), "symmetrically"),
            (lambda x, rng: levels(np.linspace(8, 40, 30) * (1 + 0.5 * x), 0, 999), "symmetrically"),
            (lambda x, rng: with_strays(25 + x, 0, 0.2, rng), "has 0 in many features"),
            (lambda x, rng: with_strays(x, -999, 0.1, rng), "has -999 in many features"),
            (lambda x, rng: np.rint(1e9 * np.exp(x)), "too large"),
            (lambda x, rng: 1e4 * np.exp(x), "too skewed"),
            (lambda x, rng: with_strays(counts(x, rng), 1.5, 0.2, rng), "are fractions"),
            (lambda x, rng: with_strays(counts(x, rng), -1, 0.01, rng), "negative values"),
            (lambda x, rng: with_strays(x > 0, 0.5, 0.005, rng), "between them"),
        ],
    )
    def test_values_that_do_not(self, make, cause, rng):
        values = make(one_factor(rng)[0], rng)
        with pytest.raises(ValueError, match=f"{cause}.*likelihood="):
            mf.FactorModel(1).fit(values)
        assert screened(values, "gaussian")[0].likelihood == "gaussian"

    @pytest.mark.parametrize("n_rows", [12, 30, 60])
    @pytest.mark.parametrize(
        "make",
        [
            lambda x: levels(3 + 1.4 * x, 1, 5),
            lambda x: levels(0.6 + 1.3 * x, 0, 3),
            lambda x: levels(4 + 3 * x, 0, 10),
            lambda x: levels(50 + 20 * x, 0, 100),
            lambda x: np.rint(np.logspace(2, 4, x.shape[1]) * (1 + 0.15 * x)),
        ],
    )
    def test_a_small_table_of_other_whole_numbers_is_no_counts(self, make, n_rows, rng):
        for _ in range(5):
            values = make(one_factor(rng, n_rows, 12)[0])
            try:
                outcome = screened(values)[0].likelihood
            except ValueError as error:
                outcome = str(error)
            assert outcome == "gaussian" or "likelihood='gaussian'" in outcome

    @pytest.mark.parametrize("mean_count", [0.5, 3, 500])
    def test_a_small_table_of_counts_is_fitted(self, mean_count):
        mdata = mf.datasets.simulate(
            120, {"rna": 12}, n_factors=2, likelihood="negative_binomial", mean_count=mean_count
        )
        for rows in np.split(np.arange(120), [12, 24, 54]):
            assert screened(mdata["rna"].X[rows])[0].likelihood == "negative_binomial"

    def test_copy_numbers_keep_their_general_factor(self, rng):
        normal, score = one_factor(rng)
        assert recovery(mf.FactorModel(1).fit_transform(levels(2 + 0.7 * normal, 0, 6)), score) > 0.9

    def test_intensities_are_no_counts_even_by_name(self, rng):
        with pytest.raises(ValueError, match=r"too large.*take logs"):
            screened(np.rint(1e9 * np.exp(one_factor(rng)[0])), "negative_binomial")

    @pytest.mark.parametrize("n_features", [150, 600])
    def test_depth_or_a_general_factor(self, n_features, rng):
        normal, score = one_factor(rng, 200, n_features)
        with pytest.raises(ValueError, match=r"cloglog.*size_factor_key=False"):
            mf.FactorModel(1).fit(normal > 1)
        assert recovery(mf.FactorModel(1).fit_transform(normal > 1, size_factors=False), score) > 0.85
        assert screened(normal > 1, "cloglog")[0].depth.method == "weighted"
        assert screened(rng.random(normal.shape) < 0.2)[0].likelihood == "bernoulli"

    def test_a_genome_of_peaks_has_depth(self, rng):
        assert screened(one_factor(rng, 60, 5000)[0] > 1)[0].likelihood == "cloglog"


def standardised(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


class TestMissing:
    @pytest.mark.parametrize(
        "make",
        [
            lambda x: levels(2.3 + 1.4 * x, 1, 5),
            lambda x: levels(1.3 + 1.4 * x, 0, 4),
            lambda x: levels(-0.7 + 1.4 * x, -2, 2),
            lambda x: standardised(levels(2.3 + 1.4 * x, 1, 5)),
            lambda x: np.maximum(x + 0.6, 0),
            lambda x: np.maximum(x + 12.6, 12.1),
        ],
    )
    def test_rows_at_the_floor_are_data(self, make, rng):
        values = make(one_factor(rng, n_features=12)[0])
        is_lowest = (values == values.min(axis=0)).all(axis=1)
        assert is_lowest.any()
        for store in STORAGES:
            assert screened(store(values), "gaussian")[1].all()
        model = mf.FactorModel(1, likelihood="gaussian").fit(values)
        assert (model.transform(values[is_lowest]) < -1).all()

    @pytest.mark.parametrize("make", [lambda x: x, lambda x: np.rint(x), lambda x: (x > 0).astype(float)])
    def test_signed_and_binary_zeros_are_data(self, make, rng):
        values = make(one_factor(rng)[0])
        values[:3] = 0
        assert screened(values)[1].all()

    @pytest.mark.parametrize(
        "make",
        [
            lambda x, rng: counts(x, rng, mean=8),
            lambda x, rng: counts(x[:, :5], rng, mean=40) * (np.arange(5) < 3),
            lambda x, rng: np.log1p(counts(x, rng)),
            lambda x, rng: levels(3 + x, 1, 5),
            lambda x, rng: 3 + x,
        ],
    )
    def test_zeros_that_no_measured_cell_could_have(self, make, rng):
        values = make(one_factor(rng)[0], rng)
        values[:20] = 0
        for store in STORAGES:
            np.testing.assert_array_equal(screened(store(values))[1], np.arange(400) >= 20)

    @pytest.mark.parametrize("store", STORAGES)
    def test_one_empty_row_of_deep_pseudobulk(self, store, rng):
        normal = one_factor(rng, 30, 200)[0]
        with_rare = counts(normal, rng, mean=np.logspace(0, 4, 200))
        deep = counts(normal, rng, mean=500)
        for values in (with_rare, deep):
            assert screened(store(standardised(np.log1p(values))))[1].all()
            values[7] = 0
            np.testing.assert_array_equal(screened(store(np.log2(values + 0.5)))[1], np.arange(30) != 7)
        np.testing.assert_array_equal(screened(store(standardised(np.log1p(with_rare))))[1], np.arange(30) != 7)
        # Without other zeros, nothing tells it from a specimen with little material.
        with pytest.raises(ValueError, match=r"position 7.*NaN.*size_factor_key=False"):
            screened(store(standardised(np.log1p(deep))))
        assert screened(store(standardised(np.log1p(deep))), size_factors=False)[1].all()

    def test_many_rows_of_zeros_among_centred_values_are_ambiguous(self, rng):
        values = one_factor(rng)[0]
        values[:100] = 0
        with pytest.raises(ValueError, match=r"100 cells.*NaN.*size_factor_key=False"):
            screened(values)
        assert screened(values, size_factors=False)[1].all()

    @pytest.mark.parametrize("fill", [0, np.nan])
    def test_empty_rows_repeat_no_donor(self, fill, rng):
        values = 10 + two_factors(rng, 40)[0]
        padded = np.vstack([values, np.full_like(values, fill)])
        donors = np.tile(np.arange(40), 2)
        model = mf.FactorModel(2)
        scores = model.fit_transform(padded, groups=donors)
        assert len(model.donors_) == 0
        np.testing.assert_allclose(scores[:40], mf.FactorModel(2).fit_transform(values), atol=0.02)

        padded[40:43] = values[:3] + rng.normal(size=(3, 20))
        with pytest.raises(ValueError, match="only 3 of 43 rows repeat one"):
            mf.tl.factor(AnnData(padded, obs={"donor": donors}), 2, donor_key="donor")

    def test_donors_with_only_empty_rows_change_nothing(self, rng):
        donors = np.repeat(np.arange(30), 4)
        values = 10 + two_factors(rng, 120)[0] + rng.normal(size=(30, 20))[donors]
        has_values = (donors < 20) & (np.arange(120) % 5 > 0)
        tidy, model = mf.FactorModel(2, tol=1e-10), mf.FactorModel(2, tol=1e-10)
        expected = tidy.fit_transform(values[has_values], groups=donors[has_values])
        scores = model.fit_transform(values * has_values[:, None], groups=donors)
        np.testing.assert_allclose(scores[has_values], expected, atol=2e-3)
        np.testing.assert_allclose(model.donor_variance_, tidy.donor_variance_, rtol=0.02)

    def test_nan_beside_a_limit_is_ambiguous(self, rng, tmp_path):
        values = np.maximum(two_factors(rng)[0], -1)
        with_gaps = with_strays(values, np.nan, 0.05, rng)
        model = mf.FactorModel(2, likelihood=mf.Censored(lower=-1))
        with pytest.raises(ValueError, match="nan_is_unmeasured=True"):
            model.fit(with_gaps)
        model.fit(np.vstack([values, np.full((1, 20), np.nan)]))
        with pytest.raises(ValueError, match="nan_is_unmeasured=True"):
            model.transform(with_gaps)

        adata = AnnData(with_gaps)
        mf.tl.factor(adata, 2, likelihood=mf.Censored(lower=-1, nan_is_unmeasured=True))
        adata.write_h5ad(tmp_path / "fit.h5ad")
        imputed = mf.tl.impute(anndata.read_h5ad(tmp_path / "fit.h5ad")).layers["imputed"]
        np.testing.assert_array_equal(imputed, np.isnan(with_gaps))


class TestFeatures:
    @pytest.mark.parametrize("store", STORAGES)
    def test_rare_genes_are_found_after_a_regression(self, store, rng):
        n_detected = np.r_[2, 5, 12, 19, 40, 100, 300]
        genes = np.column_stack([(rng.permutation(600) < n) * rng.uniform(1, 2, 600) for n in n_detected])
        depth = standardised(rng.normal(size=(600, 1)))
        residuals = standardised(genes - depth @ (depth.T @ genes) / 600)
        for values in (genes, residuals, np.clip(residuals, -10, 10), -genes):
            np.testing.assert_array_equal(screened(store(values))[0].fitted, np.flatnonzero(n_detected >= 20))

    def test_an_outlier_makes_no_feature_rare(self, rng):
        values = two_factors(rng)[0]
        values[7] += 40
        assert len(screened(values)[0].fitted) == 20

    @pytest.mark.parametrize("n_shifted", [40, 150])
    def test_a_shift_makes_no_duplicates(self, n_shifted, rng):
        values = two_factors(rng)[0]
        values[:n_shifted] += 1e4
        assert len(screened(values)[0].fitted) == 20

    def test_the_number_of_factors_selects_no_features(self, rng):
        values = two_factors(rng)[0]
        values[20:, 0] = np.nan
        values[35:, 1] = np.nan
        for n_factors in (1, 8):
            model = mf.FactorModel(n_factors).fit(values)
            np.testing.assert_array_equal(model.used_features_, np.arange(20) > 0)

    def test_what_is_left_out_is_said_once_and_by_default(self, rng, caplog):
        table = pd.DataFrame(10 + two_factors(rng)[0]).add_prefix("gene").assign(flat=1.0)
        table[:4] = 0
        with caplog.at_level(logging.WARNING):
            mf.tl.select_n_factors(AnnData(table.rename(index=str)), [1, 2], n_folds=2)
        (record,) = [record for record in caplog.records if "'flat'" in record.message]
        assert "4 cells have no counts" in record.message

    def test_an_assay_measured_once_for_each_donor(self, rng):
        donors = np.repeat(np.arange(80), 3)
        scores = rng.normal(size=(80, 2))[donors] + rng.normal(size=(240, 2))
        loadings = rng.normal(size=(2, 45))
        values = scores @ loadings + rng.normal(size=(240, 45))
        is_first = np.arange(240) % 3 == 0
        repeated = {"rna": values[:, :30], "plasma": values[is_first, 30:][donors]}
        with pytest.raises(ValueError, match=r"'plasma'.*NaN.*donor_key"):
            mf.FactorModel(2).fit(repeated, groups=donors)

        once = repeated | {"plasma": np.where(is_first[:, None], repeated["plasma"], np.nan)}
        model = mf.FactorModel(2).fit(once, groups=donors)
        assert model.converged_ and model.used_features_.all()
        found = model.components_.T @ model.components_
        assert np.corrcoef(found[:30, 30:].ravel(), (loadings.T @ loadings)[:30, 30:].ravel())[0, 1] > 0.97


class TestTwins:
    @pytest.fixture
    def fits(self, rng, tmp_path):
        """A fit with a twin in each modality, read back from a file, and one without them."""
        values = pd.DataFrame(two_factors(rng)[0]).add_prefix("g").rename(index=str)
        obs = pd.DataFrame({"donor": np.arange(300) % 6, "age": rng.normal(size=300)}, index=values.index)
        first, second = values.iloc[:, :12], values.iloc[:, 12:]
        twins = {"a": first.assign(same=first["g3"]), "b": second.assign(opposite=(5 - 2 * first["g0"]).round(3))}
        results = []
        for tables in (twins, {"a": first, "b": second}):
            mdata = MuData({name: AnnData(table) for name, table in tables.items()})
            mdata.obs[list(obs)] = obs
            mf.tl.factor(mdata, 2, donor_key="donor", covariates="~ age")
            results.append(mdata)
        results[0].write(tmp_path / "fit.h5mu")
        return mudata.read_h5mu(tmp_path / "fit.h5mu"), results[1]

    def test_they_share_results_in_their_own_units(self, fits):
        mdata, tidy = fits
        np.testing.assert_allclose(mdata.obsm["X_factor"], tidy.obsm["X_factor"], atol=1e-8)
        assert mdata.var["factor_used"].all()
        for table in (
            mf.get.loadings(mdata, standardized=False),
            mf.get.coefficients(mdata).droplevel("modality").T,
            mf.get.residuals(mdata, kind="response"),
            pd.DataFrame(mdata.varm["factor_donor_effects"].T, columns=mdata.var_names),
        ):
            np.testing.assert_allclose(table["same"], table["g3"])
            np.testing.assert_allclose(table["opposite"], -2 * table["g0"], rtol=1e-3)
        np.testing.assert_allclose(mf.get.loadings(mdata)["opposite"], -mf.get.loadings(tidy)["g0"])
        assert mdata.var["factor_psi"]["opposite"] == pytest.approx(4 * tidy.var["factor_psi"]["g0"], rel=1e-3)
        assert mdata.var["factor_mean"]["opposite"] == pytest.approx(5 - 2 * tidy.var["factor_mean"]["g0"], rel=1e-3)

        ours = mf.tl.impute(mdata, "b", keep_observed=False)[:, "opposite"]
        theirs = mf.tl.impute(tidy, "a", keep_observed=False)[:, "g0"]
        np.testing.assert_allclose(ours.X, 5 - 2 * theirs.X, atol=1e-2)
        np.testing.assert_allclose(ours.layers["variance"], 4 * theirs.layers["variance"], rtol=1e-3)

        model = mf.get.model(mdata)
        expected = model.inverse_transform(np.eye(2))
        np.testing.assert_allclose(expected[:, -1], 5 - 2 * expected[:, 0], atol=1e-2)
        covariance = model.get_covariance()
        np.testing.assert_allclose(covariance[-1], -2 * covariance[0], rtol=1e-3)

    @pytest.mark.parametrize("store", STORAGES)
    def test_their_gaps_may_differ(self, store, rng):
        values = two_factors(rng)[0]
        tidy = with_strays(values, np.nan, 0.1, rng)
        twins = with_strays(5 - 2 * values[:, [0, 1, 1]], np.nan, 0.3, rng)
        model = mf.FactorModel(2)
        scores = model.fit_transform(store(np.hstack([twins, tidy])))
        np.testing.assert_allclose(scores, mf.FactorModel(2).fit_transform(tidy), atol=1e-3)
        np.testing.assert_allclose(model.components_[:, :3], -2 * model.components_[:, [3, 4, 4]], rtol=1e-5)
        np.testing.assert_allclose(model.mean_[:3], 5 - 2 * model.mean_[[3, 4, 4]], rtol=1e-5)

    def test_their_modalities_may_have_other_cells(self, rng):
        table = pd.DataFrame(two_factors(rng)[0]).add_prefix("g").rename(index=str)
        first, second = table.iloc[30:, :10], table.iloc[:-60, 10:]
        twin = 3 * table["g0"].iloc[:-60]
        tidy = MuData({"a": AnnData(first), "b": AnnData(second)})
        mdata = MuData({"a": AnnData(first), "b": AnnData(second.assign(twin=twin))})
        for data in (tidy, mdata):
            mf.tl.factor(data, 2)
        np.testing.assert_allclose(mdata.obsm["X_factor"], tidy.obsm["X_factor"], atol=1e-6)
        imputed = mf.tl.impute(mdata, "b")[table.index, "twin"]
        np.testing.assert_allclose(imputed.X[:, 0], 3 * table["g0"], atol=1e-4)
        np.testing.assert_array_equal(imputed.layers["imputed"][:, 0], np.arange(300) >= 240)

        panels = MuData({"a": AnnData(table.iloc[100:, :15]), "b": AnnData(table.iloc[:180, 5:].add_suffix("b"))})
        with pytest.raises(ValueError, match=r"10 features of modality 'b'.*values of their own.*mask_var"):
            mf.tl.factor(panels, 2)

    def test_close_features_with_gaps_are_no_twins(self, rng):
        values = two_factors(rng)[0]
        values[:, 1] = values[:, 0] + 0.05 * values[:, 0].std() * rng.normal(size=300)
        for other in (values, values + 1e4 * (np.arange(300) < 40)[:, None]):
            assert len(screened(with_strays(other, np.nan, 0.2, rng))[0].fitted) == 20

    def test_a_program_may_name_one(self, rng):
        table = pd.DataFrame(two_factors(rng)[0]).add_prefix("g")
        model = mf.FactorModel(1, programs={"set": ["g1", "g2", "g3", "twin"]}).fit(table.assign(twin=table["g0"]))
        np.testing.assert_array_equal(np.flatnonzero(model.components_[0]), [0, 1, 2, 3, 20])

    @pytest.mark.parametrize(("kind", "slope", "shift"), [("binary", -1, 0), ("counts", 1, np.log(2))])
    def test_discrete_twins_share_on_the_scale_of_the_link(self, kind, slope, shift, rng):
        normal = one_factor(rng, 200, 12)[0]
        values = (normal > 0).astype(float) if kind == "binary" else counts(normal, rng)
        twin = 1 - values[:, 0] if kind == "binary" else 2 * values[:, 0]
        model = mf.FactorModel(1).fit(np.column_stack([values, twin]), size_factors=False)
        assert model.components_[0, -1] == pytest.approx(slope * model.components_[0, 0])
        assert model.mean_[-1] == pytest.approx(shift + slope * model.mean_[0])


@pytest.mark.parametrize("n_features", [12, 41, 300, 1500])
def test_identification_does_not_depend_on_size(n_features, rng):
    values = two_factors(rng, 100, n_features)[0]

    def plan(size):
        options = Options(n_factors=1, programs={"small": range(size)}, residual_links=[(0, 1)])
        return plan_fit(Observations(align(values)), options)

    # Three covariances can't give three loadings and a link, and six can give four and a link.
    with pytest.raises(ValueError, match="can't be identified together"):
        plan(3)
    assert plan(4).objection is None


@pytest.mark.parametrize("n_features", [12, 1500])
def test_programs_that_are_unidentified_only_together(n_features, rng):
    # Three features have six variances and covariances, against four loadings, three ψ and a correlation.
    options = Options(n_factors=1, programs={"first": [0, 1], "second": [1, 2]})
    with pytest.raises(ValueError, match="can't be identified together"):
        plan_fit(Observations(align(two_factors(rng, 100, n_features)[0])), options)


@pytest.mark.parametrize("store", STORAGES)
def test_a_wild_cell_is_named_and_costs_no_features(store, rng):
    values, _ = two_factors(rng)
    values[17] *= 1000
    with pytest.raises(ValueError, match=r"position 17\..*NaN.*student_t"):
        screened(store(values))
    assert len(screened(store(values), "student_t")[0].fitted) == 20


def test_most_features_may_be_rare_in_different_cells(rng):
    values, _ = two_factors(rng, n_features=100)
    values[np.arange(70), np.arange(70)] = 1000
    np.testing.assert_array_equal(screened(values)[0].fitted, np.arange(70, 100))
