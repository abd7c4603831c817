"""Donors, samples, covariates, programs and projection, against simulated truth."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import centred, imputed_coverage, new_donor_coverage, recovery, rotated_truth
from scipy import sparse

import mufactor as mf
from mufactor._store.checksums import sealed


def test_score_intervals_cover_the_truth():
    covered = []
    for seed in range(10):
        mdata = mf.datasets.simulate(1500, {"rna": 100, "adt": 20}, n_factors=4, missing=0.3, rng=seed)
        mf.tl.factor(mdata, 4, donor_key="donor")
        scores = mdata.obsm["X_factor"]
        errors = centred(scores) - rotated_truth(scores, mdata.obsm["true_scores"])
        covered.append(np.mean(np.abs(errors) < 1.96 * np.sqrt(mdata.obsm["factor_variance"])))
    assert 0.93 < np.mean(covered) < 0.97


def test_intervals_for_new_donors_hold_with_fewer_donors_than_factors():
    assert np.mean([new_donor_coverage(seed) for seed in range(3)]) >= 0.88


def test_moderation_keeps_donor_variances_off_zero():
    mdata = mf.datasets.simulate(300, {"rna": 100}, n_factors=2, n_donors=5, offset_sd=0.12)
    moderated, plain = (
        mf.tl.factor(mdata, 2, donor_key="donor", moderate=moderate, tol=1e-7, copy=True).var["factor_donor_var"]
        for moderate in (True, False)
    )
    assert (plain < 1e-3).mean() > 0.2
    assert moderated.min() > 1e-3 and np.median(moderated) == pytest.approx(0.12**2, rel=0.6)


def test_nested_variances_are_recovered():
    mdata = mf.datasets.simulate(4000, {"rna": 60}, n_factors=2, n_donors=40, samples_per_donor=3, offset_sd=0.4)
    mf.tl.factor(mdata, 2, donor_key="donor", sample_key="sample")
    model = mf.get.model(mdata)
    assert len(model.fit_.effects.sample_labels) == 120
    assert model.donor_variance_.mean() == pytest.approx(0.16, rel=0.12)
    assert model.sample_variance_.mean() == pytest.approx(0.04, rel=0.12)
    assert np.trace(model.donor_covariance_) / 2 == pytest.approx(0.25, rel=0.4)
    assert np.trace(model.sample_covariance_) / 2 == pytest.approx(0.09, rel=0.4)


@pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial"])
def test_donor_factors_are_recovered(likelihood):
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(40), 30)
    donor_scores = rng.normal(size=40)
    gamma = rng.normal(0, 0.4, 50)
    eta = rng.normal(size=(1200, 2)) @ rng.normal(0, 0.4, (2, 50)) + np.outer(donor_scores, gamma)[donors]
    values = rng.normal(eta) if likelihood == "gaussian" else rng.poisson(np.exp(eta + 0.5))
    adata = anndata.AnnData(values, obs=pd.DataFrame({"donor": donors}).rename(index=str))
    mf.tl.factor(adata, 2, donor_key="donor", n_donor_factors=1, size_factor_key=False)
    assert abs(np.corrcoef(mf.get.donor_scores(adata)["DonorFactor1"], donor_scores)[0, 1]) > 0.97
    assert abs(np.corrcoef(adata.varm["factor_donor_loadings"][:, 0], gamma)[0, 1]) > 0.97
    assert mf.get.variance_explained(adata)["DonorFactor1"].item() > 0.05


def programs_of(mdata, n_programs, n_factors):
    """Make the first factors load only on their own genes, and name those."""
    for modality in mdata.mod.values():
        loadings = modality.varm["true_loadings"]
        stray = (
            loadings
            * (np.arange(n_factors) < n_programs)
            * (np.arange(len(loadings))[:, None] % n_factors != np.arange(n_factors))
        )
        modality.X -= (
            pd.DataFrame(mdata.obsm["true_scores"], mdata.obs_names).loc[modality.obs_names] @ stray.T
        ).to_numpy()
    names = [modality.var_names for modality in mdata.mod.values()]
    return {f"set/{k}": [name for index in names for name in index[k::n_factors]] for k in range(n_programs)}


def test_everything_together_is_saved_reloaded_and_projected(tmp_path):
    mdata = mf.datasets.simulate(
        2400, {"rna": 80, "adt": 20}, n_factors=4, n_donors=12, samples_per_donor=2, missing=0.3, effect=1
    )
    programs, rng = programs_of(mdata, 2, 4), np.random.default_rng(0)
    mdata.obs["batch"], slopes = rng.choice(["a", "b", "c"], 2400), rng.normal(0, 0.5, 80)
    mdata["rna"].X += np.outer(mdata.obs["batch"] == "b", slopes)
    mdata["adt"].obs["background"] = rng.normal(5, 2, mdata["adt"].n_obs)
    mdata["adt"].X += 0.3 * mdata["adt"].obs[["background"]].to_numpy()
    is_new = mdata.obs["donor"].isin(["donor1", "donor2"]).to_numpy()
    reference, query = mdata[~is_new].copy(), mdata[is_new].copy()
    options = {"covariates": {"rna": "~ batch", "adt": "~ batch + background"}, "latent_covariates": "~ condition"}
    mf.tl.factor(reference, 2, donor_key="donor", sample_key="sample", programs=programs, **options)
    reference.write(tmp_path / "fit.h5mu")
    reference = mudata.read_h5mu(tmp_path / "fit.h5mu")

    assert list(mf.get.scores(reference)) == ["set/0", "set/1", "Factor1", "Factor2"]
    assert set(mf.get.loadings(reference).loc["set/0"].loc[lambda row: row != 0].index) == set(programs["set/0"])
    coefficients = mf.get.coefficients(reference)
    assert np.abs(coefficients.loc["rna", "batch[T.b]"] - slopes).mean() < 0.07
    assert coefficients.loc["adt", "background"].mean() == pytest.approx(0.3, abs=0.02)
    assert (coefficients.loc["rna", "background"] == 0).all()
    assert mf.get.coefficients(reference, latent=True).loc["set/0"].item() == pytest.approx(1, abs=0.3)
    shares = mf.get.variance_explained(reference)
    assert list(shares)[4:] == ["shared", "covariates", "latent_covariates", "samples", "donors", "residual"]
    rna = reference["rna"]
    variance = rna.X.var(axis=0)
    of_batch = slopes**2 * np.var(reference.obs["batch"].to_numpy() == "b")
    assert shares.loc["rna", "covariates"] == pytest.approx(np.mean(of_batch / variance), rel=0.1)
    assert shares.loc["rna", "residual"] == pytest.approx(np.mean(rna.var["true_psi"] / variance), rel=0.03)
    model = mf.get.model(reference)
    assert np.median(model.feature_variance_[20:] / reference["rna"].X.var(axis=0)) == pytest.approx(1, abs=0.05)

    mf.tl.project(query, reference)
    assert recovery(query.obsm["X_factor"], query.obsm["true_scores"]) > 0.85
    for same_donors in (False, True):
        again = mdata[~is_new].copy()
        mf.tl.project(again, reference, same_donors=same_donors)
        for slot in ("X_factor", "factor_variance", "X_factor_scaled"):
            np.testing.assert_allclose(again.obsm[slot], reference.obsm[slot], atol=1e-8)
        np.testing.assert_allclose(mf.get.donor_scores(again), mf.get.donor_scores(reference), atol=1e-8)


def test_counts_work_with_every_term():
    mdata = mf.datasets.simulate(
        900, {"rna": 60, "adt": 12}, n_factors=3, samples_per_donor=2, missing=0.3, effect=1.5, mean_count=2,
        likelihood={"rna": "negative_binomial"},
    )  # fmt: skip
    mdata.obs["noise"] = np.random.default_rng(0).normal(size=900)
    options = {"covariates": "~ noise", "latent_covariates": "~ condition", "residual_links": [("adt1", "adt2")]}
    programs = {"first": [*mdata["rna"].var_names[::3], *mdata["adt"].var_names[::3]]}
    again = mdata.copy()
    mf.tl.factor(mdata, 2, donor_key="donor", sample_key="sample", programs=programs, **options)
    assert np.corrcoef(mdata.obsm["X_factor"][:, 0], mdata.obsm["true_scores"][:, 0])[0, 1] > 0.85
    assert mf.get.coefficients(mdata).abs().mean().item() < 0.05
    mf.tl.project(again, mdata)
    np.testing.assert_allclose(again.obsm["X_factor"], mdata.obsm["X_factor"], atol=0.02)
    np.testing.assert_allclose(again.obsm["factor_variance"], mdata.obsm["factor_variance"], rtol=0.01)
    imputed = mf.tl.impute(mdata, "rna", keep_observed=False)
    assert imputed.X.mean() == pytest.approx(mdata["rna"].X.mean(), rel=0.05)
    # The features' means alone would give that, so compare how each feature varies.
    truth = mdata.obsm["true_scores"] @ mdata["rna"].varm["true_loadings"].T
    truth += np.log(mdata["rna"].obs[["true_size_factor"]].to_numpy())
    assert np.corrcoef(centred(np.log(imputed.X)).ravel(), centred(truth).ravel())[0, 1] > 0.85


class TestPrograms:
    @pytest.fixture
    def mdata(self):
        return mf.datasets.simulate(400, {"rna": 30}, n_factors=3)

    def test_decoupler_tables_symbols_and_absent_genes(self, mdata):
        programs = programs_of(mdata, 2, 3)
        expected = mf.tl.factor(mdata, 1, programs=programs, copy=True).obsm["X_factor"]
        mdata["rna"].var["symbol"] = mdata["rna"].var_names.str.upper()
        rows = [(name, gene.upper(), 1.0) for name, genes in programs.items() for gene in [*genes, "absent"]]
        with pytest.warns(UserWarning, match="set/0: 'ABSENT'"):
            mf.tl.factor(
                mdata, 1, programs=pd.DataFrame(rows, columns=["source", "target", "weight"]), gene_symbols="symbol"
            )
        np.testing.assert_allclose(mdata.obsm["X_factor"], expected)
        assert list(mf.get.model(mdata).missing_program_features_["feature"]) == ["ABSENT", "ABSENT"]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"programs": {"small": range(3), "large": range(6)}}, "'small' is nested in 'large'"),
            ({"programs": {"one": [0], "other": range(2, 8)}}, "too few to identify"),
            ({"programs": {"all": range(30)}}, "leaves out too few"),
            ({"programs": {"pair": [0, 1], "other": range(2, 8)}, "residual_links": [(0, 1)]}, "only two features"),
            ({"programs": {"three": range(3)}, "residual_links": [(0, 1)]}, "can't be identified together"),
            ({"programs": {"donors": range(5)}}, "Rename the program"),
            ({"residual_links": [(0, 1), (1, 2), (2, 3), (3, 0)]}, "ring"),
            ({"residual_links": [("rna1", "rna1")]}, "to itself"),
            ({"residual_links": [("rna1", "rna2")], "noise": "shared"}, "noise='feature'"),
        ],
    )
    def test_unidentified_patterns_are_refused(self, mdata, options, message):
        with pytest.raises(ValueError, match=message):
            mf.tl.factor(mdata, 1, **options)


def test_a_triangle_of_links_is_recovered():
    rng = np.random.default_rng(0)
    covariance = np.eye(12)
    covariance[:3, :3] = [[1, 0.7, -0.6], [0.7, 1, -0.7], [-0.6, -0.7, 1]]
    X = np.outer(rng.normal(size=4000), np.ones(12)) + rng.multivariate_normal(np.zeros(12), covariance, 4000)
    model = mf.FactorModel(1, residual_links=[(0, 1), (0, 2), (1, 2)]).fit(X)
    np.testing.assert_allclose(model.residual_links_["correlation"], [0.7, -0.6, -0.7], atol=0.04)


class TestCovariates:
    @pytest.fixture
    def mdata(self):
        mdata = mf.datasets.simulate(400, {"rna": 30}, n_factors=2)
        rng = np.random.default_rng(0)
        mdata.obs = mdata.obs.assign(
            batch=rng.choice(["a", "b"], 400), depth=rng.uniform(1, 9, 400), lane=rng.integers(3, size=400)
        )
        return mdata

    def test_column_types_do_not_matter(self, mdata):
        expected = mf.tl.factor(mdata, 2, covariates="~ batch + depth", copy=True).obsm["X_factor"]
        mdata.obs["depth"] = (1e6 * mdata.obs["depth"] + 1e9).astype("Float64")
        for batch in (
            pd.Categorical(mdata.obs["batch"], ["unused", "b", "a"]),
            mdata.obs["batch"].astype("string"),
            mdata.obs["batch"] == "a",
        ):
            mdata.obs["batch"] = batch
            np.testing.assert_allclose(
                mf.tl.factor(mdata, 2, covariates="0 + batch + depth", copy=True).obsm["X_factor"], expected, atol=1e-4
            )

    def test_new_cells_are_encoded_as_the_fitted_ones(self, mdata):
        chosen = ((mdata.obs["lane"] == 2) & (mdata.obs["batch"] == "b")).to_numpy()
        few = mdata[chosen].copy()
        mf.tl.factor(mdata, 2, covariates="~ C(lane) + scale(depth):batch + poly(np.log(depth), 2)")
        mf.tl.project(few, mdata)
        np.testing.assert_allclose(few.obsm["X_factor"], mdata.obsm["X_factor"][chosen], atol=1e-8)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"covariates": "~ depth + I(2 * depth) + batch"}, r"rank deficient: 'depth', 'I\(2 \* depth\)' depend"),
            ({"covariates": "~ batch", "latent_covariates": "~ batch"}, "in both"),
            ({"covariates": "~ donor", "donor_key": "donor"}, "tell all 8 donors apart"),
            ({"covariates": "~ dept"}, "Nearest: 'depth'"),
            ({"covariates": "depth ~ batch"}, "one side"),
            ({"covariates": "~ np.log(lane)"}, "isn't finite"),
            ({"covariates": "~ open('written', 'w')"}, "isn't allowed"),
            ({"covariates": "~ I(depth.__class__)"}, "isn't allowed"),
            ({"n_donor_factors": 1}, "several donors"),
            ({"n_donor_factors": 7, "donor_key": "donor"}, "at most 6 donor factors"),
        ],
    )
    def test_refusals(self, mdata, options, message):
        with pytest.raises((ValueError, KeyError), match=message):
            mf.tl.factor(mdata, 2, **options)

    def test_covariates_of_a_modality_that_many_cells_lack(self):
        mdata = mf.datasets.simulate(2000, {"rna": 40, "adt": 12}, n_factors=2, missing=0.7)
        adt = mdata["adt"]
        adt.obs["background"] = np.random.default_rng(0).normal(size=adt.n_obs)
        adt.X += adt.obs[["background"]].to_numpy()
        mf.tl.factor(mdata, 2, donor_key="donor", covariates={"adt": "~ background"})
        share = mf.get.variance_explained(mdata).loc["adt", "covariates"]
        assert share == pytest.approx(np.mean(1 / adt.X.var(axis=0)), abs=0.04)
        with pytest.raises(ValueError, match="tell all 8 donors apart"):
            mf.tl.factor(mdata, 2, donor_key="donor", covariates={"adt": "~ donor"})

    def test_a_covariate_of_donors_stays_in_the_projections_whatever_cells_without_its_modality_hold(self):
        mdata = mf.datasets.simulate(600, {"rna": 30, "adt": 12}, n_factors=2, missing=0.3)
        dose = 1.0 + mdata.obs["donor"].cat.codes
        has_adt = mdata.obs_names.isin(mdata["adt"].obs_names)
        projections = []
        for recorded in (dose, dose.where(has_adt, 0)):
            mdata.obs["dose"] = recorded
            mf.tl.factor(mdata, 2, donor_key="donor", covariates={"adt": "~ I(dose)"}, moderate=False)
            projections.append(np.asarray(mdata.obsm["factor_projections"]))
        np.testing.assert_allclose(projections[0], projections[1], atol=0.01)

    @pytest.mark.parametrize("is_known", [True, False])
    def test_imputation_allows_for_a_modalitys_covariates(self, is_known):
        mdata, rng = mf.datasets.simulate(600, {"rna": 60, "adt": 12}, n_factors=2), np.random.default_rng(0)
        batch, hidden = rng.choice(["a", "b"], 600), rng.random(600) < 0.3
        mdata["adt"].X += 5 * (batch == "b")[:, None]
        truth, (mdata if is_known else mdata["adt"]).obs["batch"] = mdata["adt"].X.copy(), batch
        mdata.mod["adt"] = mdata["adt"][~hidden].copy()
        mf.tl.factor(mdata, 2, donor_key="donor", covariates={"adt": "~ batch"})
        imputed = mf.tl.impute(mdata, "adt")[hidden]
        errors = imputed.X - truth[hidden]
        assert errors.std() < (1.2 if is_known else 3)
        assert np.std(errors / np.sqrt(imputed.layers["variance"])) == pytest.approx(1, abs=0.06)

    def test_missing_values_are_refused(self, mdata):
        mdata.obs.loc["cell3", "depth"] = np.nan
        with pytest.raises(ValueError, match="'depth' is missing for 1 cells"):
            mf.tl.factor(mdata, 2, covariates="~ depth")

    def test_a_stored_formula_cannot_run_code(self, mdata, tmp_path):
        mf.tl.factor(mdata, 2, covariates="~ depth")
        record = mdata.uns["factor"]
        record["model"]["design"]["formulas"]["0"]["text"] = f"~ np.save('{tmp_path}/written', depth)"
        # Whoever crafts a file can also make its checksums agree.
        mdata.uns["factor"] = sealed({name: value for name, value in record.items() if name != "checksums"})
        with pytest.raises(ValueError, match="isn't allowed"):
            mf.tl.project(mdata.copy(), mdata)
        assert not list(tmp_path.iterdir())


class TestLevelsOfAQuery:
    @pytest.fixture
    def adata(self):
        adata = mf.datasets.simulate(300, {"rna": 20}, n_factors=2)["rna"].copy()
        rng = np.random.default_rng(0)
        adata.obs["batch"] = rng.choice(["a", "b", "c"], 300)
        adata.obs["run id"] = adata.obs["batch"]
        adata.obs["lane"] = rng.integers(3, size=300)
        adata.obs["lane no."] = adata.obs["lane"]
        adata.obs["age"] = rng.uniform(20, 60, 300)
        return adata

    @pytest.mark.parametrize("argument", ["covariates", "latent_covariates"])
    @pytest.mark.parametrize(
        ("formula", "column", "unseen"),
        [
            ("~ batch", "batch", "new"),
            ("~ age:batch", "batch", "new"),
            ("~ C(batch, Treatment('b'))", "batch", "new"),
            ("~ C(lane)", "lane", 7),
            ("~ `run id`", "run id", "new"),
            ("~ C(`run id`)", "run id", "new"),
            ("~ C(`lane no.`)", "lane no.", 7),
        ],
    )
    def test_an_unseen_level_is_refused(self, adata, argument, formula, column, unseen):
        query = adata[:50].copy()
        query.obs[column] = [unseen, *query.obs[column].iloc[1:]]
        mf.tl.factor(adata, 2, **{argument: formula})
        with pytest.raises(ValueError, match=f"never saw: '{unseen}"):
            mf.tl.project(query, adata)
        assert "X_factor" not in query.obsm

    def test_an_unseen_outcome_of_a_comparison_is_refused(self, adata):
        reference = adata[adata.obs["age"] <= 40].copy()
        mf.tl.factor(reference, 2, covariates="~ batch + C(age > 40)")
        mf.tl.project(adata[adata.obs["age"] <= 30].copy(), reference)
        with pytest.raises(ValueError, match="never saw: 'True'"):
            mf.tl.project(adata, reference)

    @pytest.mark.parametrize(
        ("formula", "selection"),
        [
            ("~ C(batch, Treatment('b'))", "batch == 'b'"),
            ("~ C(batch, Treatment('b'))", "batch == 'c'"),
            ("~ C(batch, Treatment('b'))", "batch != 'b'"),
            ("~ C(`run id`, Treatment('b'))", "batch != 'a'"),
            ("~ C(`lane no.`)", "lane == 2"),
            ("~ C(age > 40)", "age > 40"),
        ],
    )
    def test_some_of_the_levels_are_enough(self, adata, formula, selection):
        chosen = adata.obs.eval(selection).to_numpy()
        query = adata[chosen].copy()
        mf.tl.factor(adata, 2, covariates=formula)
        mf.tl.project(query, adata)
        np.testing.assert_allclose(query.obsm["X_factor"], adata.obsm["X_factor"][chosen], atol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
class TestAQueryThatLacksFeatures:
    KEPT = np.random.default_rng(0).permutation(30)[:18]

    def split(self, likelihood):
        """A fitted reference of six donors, and the cells of two others."""
        mdata = mf.datasets.simulate(320, {"rna": 30}, n_factors=2, likelihood=likelihood, mean_count=2)
        adata = anndata.AnnData(
            mdata["rna"].to_df().astype(float), obs=mdata["rna"].obs.assign(donor=mdata.obs["donor"])
        )
        is_new = adata.obs["donor"].isin(["donor1", "donor2"])
        reference = adata[~is_new].copy()
        mf.tl.factor(reference, 2, donor_key="donor")
        return reference, adata[is_new].copy()

    def project_kept(self, query, reference, form):
        kept = anndata.AnnData(form(query.X[:, self.KEPT]), obs=query.obs, var=query.var.iloc[self.KEPT])
        mf.tl.project(kept, reference)
        return kept

    def test_gaussian_scores_are_those_of_the_joint_normal(self, form):
        reference, query = self.split("gaussian")
        mf.tl.factor(reference, 2, donor_key="donor", moderate=False)
        kept = self.project_kept(query, reference, form)
        model = mf.get.model(reference)
        loadings = model.components_.T[self.KEPT]
        for cells in query.obs.groupby("donor", observed=True).indices.values():
            each_cell = np.eye(len(cells))
            all_cells = np.ones_like(each_cell)
            of_scores = np.kron(each_cell, model.factor_covariance_) + np.kron(all_cells, model.donor_covariance_)
            of_noise = np.kron(each_cell, np.diag(model.noise_variance_[self.KEPT]))
            of_offsets = np.kron(all_cells, np.diag(model.donor_variance_[self.KEPT]))
            all_loadings = np.kron(each_cell, loadings)
            cross = all_loadings @ of_scores
            gain = np.linalg.solve(cross @ all_loadings.T + of_noise + of_offsets, cross).T
            deviations = (query.X[cells] - model.mean_)[:, self.KEPT].ravel()
            variances = np.diag(of_scores - gain @ cross)
            np.testing.assert_allclose(kept.obsm["X_factor"][cells].ravel(), gain @ deviations, atol=1e-8)
            np.testing.assert_allclose(kept.obsm["factor_variance"][cells].ravel(), variances, atol=1e-8)

    @pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial"])
    def test_absent_columns_are_columns_of_nan(self, form, likelihood):
        reference, query = self.split(likelihood)
        kept = self.project_kept(query, reference, form)
        values = np.full(query.shape, np.nan)
        values[:, self.KEPT] = query.X[:, self.KEPT]
        padded = anndata.AnnData(form(values), obs=query.obs, var=query.var)
        mf.tl.project(padded, reference)
        for slot in ("X_factor", "factor_variance"):
            np.testing.assert_allclose(kept.obsm[slot], padded.obsm[slot], atol=1e-8)

        # Both could take the absent values for zeros, or for the mean, and then be as sure as with all features.
        mf.tl.project(query, reference)
        assert kept.obsm["factor_variance"].mean() > 1.2 * query.obsm["factor_variance"].mean()
        assert recovery(kept.obsm["X_factor"], query.obsm["X_factor"]) > 0.8


class TestProjection:
    @pytest.fixture
    def split(self):
        mdata = mf.datasets.simulate(2400, {"rna": 80, "adt": 15}, n_factors=3, n_donors=24)
        is_new = (mdata.obs["donor"].cat.codes >= 18).to_numpy()
        return mf.tl.factor(mdata[~is_new].copy(), 3, donor_key="donor", copy=True), mdata[is_new].copy()

    def test_features_are_matched_by_name(self, split):
        reference, query = split
        rna = query["rna"][:, np.random.default_rng(0).permutation(80)[:50]].copy()
        rna.obs["patient"] = query.obs["donor"]
        mf.tl.project(rna, reference, donor_key="patient")
        X = {"rna": rna.to_df().reindex(columns=query["rna"].var_names).to_numpy()}
        expected = mf.get.model(reference).transform(X, groups=query.obs["donor"])
        np.testing.assert_allclose(rna.obsm["X_factor"], expected, atol=1e-9)
        np.testing.assert_array_equal(
            rna.varm["factor_loadings"], reference["rna"][:, rna.var_names].varm["factor_loadings"]
        )

        for name, absent in (("adt", np.s_[:]), ("rna", ~query["rna"].var_names.isin(rna.var_names))):
            imputed = mf.tl.impute(rna, name)
            errors = ((imputed.X - query[name].X) / np.sqrt(np.maximum(imputed.layers["variance"], 1e-12)))[:, absent]
            assert 0.93 < np.mean(np.abs(errors) < 1.96) < 0.97

    def test_other_preprocessing_and_other_names_are_refused(self, split):
        reference, query = split[0], split[1].copy()
        query["rna"].X = np.rint(np.exp(query["rna"].X))
        with pytest.raises(ValueError, match="query has whole numbers"):
            mf.tl.project(query, reference)
        query["rna"].var_names = "ENSG" + query["rna"].var_names
        with pytest.raises(ValueError, match="None of the fitted features"):
            mf.tl.project(query, reference)
        assert "X_factor" not in query.obsm


def test_imputed_intervals_cover_a_missing_modality():
    assert 0.93 < imputed_coverage(0) < 0.97
