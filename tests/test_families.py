import anndata
import numpy as np
import pytest
from helpers import as_fitted, centred, recovery, rotated_truth
from scipy import special, stats
from scipy.linalg import orthogonal_procrustes

import mufactor as mf
from mufactor._model import families
from mufactor._model.families import Family, Noise, Sites, Slopes

NOISE = Noise(np.array([0.3, 0.8, 1.5]), np.array([3.0, 5.0, 9.0]))
FAMILIES = {name: kind() for name, kind in families.FAMILIES.items()}
FAMILIES["censored"] = families.FAMILIES["censored"](np.array([-0.5, 0, -np.inf]), np.array([1, np.inf, 0.5]))


def log_density(name, y, eta, psi, df=None, lower=-np.inf, upper=np.inf):
    if name == "poisson":
        return stats.poisson.logpmf(y, np.exp(eta))
    if name == "negative_binomial":
        return stats.nbinom.logpmf(y, 1 / psi, 1 / (1 + psi * np.exp(eta)))
    if name == "bernoulli":
        return stats.bernoulli.logpmf(y, special.expit(eta))
    if name == "cloglog":
        return np.where(y > 0, np.log(-np.expm1(-np.exp(eta))), -np.exp(eta))
    if name == "student_t":
        return stats.t.logpdf(y, df, eta, np.sqrt(psi))
    normal = stats.norm(eta, np.sqrt(psi))
    return np.where(y <= lower, normal.logcdf(y), np.where(y >= upper, normal.logsf(y), normal.logpdf(y)))


def entries(name, n_cells=40):
    rng = np.random.default_rng(0)
    mean = rng.normal(0.5, 1.5, (n_cells, 3))
    return FAMILIES[name].sample(mean, NOISE, rng), mean, rng.uniform(0.05, 0.6, mean.shape)


@pytest.mark.parametrize("name", FAMILIES)
def test_objective_is_the_log_density(name):
    y, mean, _ = entries(name)
    limits = {side: value for side, value in vars(FAMILIES[name]).items() if side in ("lower", "upper")}
    expected = log_density(name, y, mean, *NOISE, **limits).sum(axis=0)
    np.testing.assert_allclose(FAMILIES[name].sites(y, mean, 0 * mean, NOISE).objective, expected, rtol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_derivatives_agree_with_finite_differences(name):
    y, mean, variance = entries(name)
    y[0, 0] = np.nan
    direction, step = np.random.default_rng(1).normal(size=y.shape), 1e-5

    def slope(of_mean=0, of_variance=0, of_dispersion=0, of_df=0):
        def objective(h):
            noise = Noise(NOISE.dispersion * np.exp(h * of_dispersion), NOISE.df * np.exp(h * of_df))
            return FAMILIES[name].sites(y, mean + h * of_mean, variance + h * of_variance, noise).objective

        return pytest.approx((objective(step) - objective(-step)) / (2 * step), rel=1e-5, abs=1e-6)

    sites = FAMILIES[name].sites(y, mean, variance, NOISE)
    assert (sites.gradient * direction).sum(axis=0) == slope(of_mean=direction)
    assert (-sites.weight * direction / 2).sum(axis=0) == slope(of_variance=direction)
    assert sites.slopes.dispersion + np.zeros(3) == slope(of_dispersion=1)
    assert sites.slopes.df + np.zeros(3) == slope(of_df=1)
    assert (sites.weight >= 0).all() and sites.weight[0, 0] == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_follow_the_cdf(name):
    y, mean, _ = entries(name, 3000)
    below, upto = FAMILIES[name].cdf(y, mean, NOISE)
    uniform = below + np.random.default_rng(2).random(y.shape) * (upto - below)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.001


def simulate(name, n_cells, n_features, **options):
    """One modality, and the `likelihood` that matches it."""
    mdata = mf.datasets.simulate(
        n_cells, {"rna": n_features}, likelihood=name.replace("censored", "gaussian"), **options
    )
    adata = mdata["rna"].copy()
    adata.obs["donor"], adata.obsm["true_scores"] = mdata.obs["donor"], mdata.obsm["true_scores"]
    if name == "censored":
        adata.var["limit"] = np.quantile(adata.X, 0.3, axis=0).astype(np.float32)
        adata.X = np.maximum(adata.X, adata.var["limit"].to_numpy())
    return adata, mf.Censored(lower="limit") if name == "censored" else name


@pytest.mark.parametrize("name", FAMILIES)
def test_one_factor_agrees_with_quadrature(name):
    adata, likelihood = simulate(name, 300, 40, n_factors=1, n_donors=1, mean_count=1)
    mf.tl.factor(adata, 1, likelihood=likelihood, size_factor_key=False)
    model, grid = as_fitted(mf.get.model(adata)), np.linspace(-5, 5, 201)
    eta = model.mean_ + grid[:, None, None] * model.components_[0]
    values, df = adata.to_df().to_numpy(), model.degrees_of_freedom_.get("X")
    lower = adata.var["limit"].to_numpy() if name == "censored" else -np.inf
    densities = log_density(name, values, eta, model.noise_variance_, df, lower)
    joint = densities[..., adata.var["factor_used"]].sum(axis=2) + stats.norm.logpdf(grid)[:, None]
    posterior = special.softmax(joint, axis=0)
    mean = grid @ posterior
    variance = grid**2 @ posterior - mean**2
    assert np.mean(np.abs(adata.obsm["X_factor"][:, 0] - mean) / np.sqrt(variance)) < 0.06
    assert np.median(model.score_variances(values, size_factors=False)[:, 0] / variance) == pytest.approx(1, abs=0.06)
    exact = special.logsumexp(joint, axis=0).sum() + 300 * np.log(grid[1] - grid[0])
    assert exact - 0.25 * 300 < model.log_likelihood_ < exact + 0.01


def true_share_of_factors(name, adata):
    """Of each feature's variance on the scale of η. Discrete noise is one over the mean Fisher weight."""
    loadings = adata.varm["true_loadings"]
    explained = adata.obsm["true_scores"] @ loadings.T
    eta = adata.var["true_mean"].to_numpy() + explained
    if "true_size_factor" in adata.obs:
        eta += np.log(adata.obs[["true_size_factor"]].to_numpy())
    noise = adata.var["true_psi"].to_numpy()
    if name == "bernoulli":
        noise = 1 / np.mean(special.expit(eta) * special.expit(-eta), axis=0)
    elif name == "cloglog":
        noise = 1 / np.mean(np.exp(2 * eta - np.exp(eta)) / -np.expm1(-np.exp(eta)), axis=0)
    elif name in ("poisson", "negative_binomial"):
        noise = 1 / np.mean(1 / (np.exp(-eta) + noise), axis=0)
    return (loadings**2).sum(axis=1) / (explained.var(axis=0) + adata.var["true_donor_var"] + noise)


@pytest.mark.parametrize("name", FAMILIES)
def test_truth_is_recovered_with_honest_uncertainty(name):
    adata, likelihood = simulate(name, 1500, 150, n_factors=3, n_donors=15, mean_count=0.4)
    sizes = "true_size_factor" if "true_size_factor" in adata.obs else None
    mf.tl.factor(adata, 3, donor_key="donor", likelihood=likelihood, size_factor_key=sizes)
    scores, truth = adata.obsm["X_factor"], adata.obsm["true_scores"]
    covered = np.abs(centred(scores) - rotated_truth(scores, truth)) < 1.96 * np.sqrt(adata.obsm["factor_variance"])
    assert 0.92 < covered.mean() < 0.97
    loadings = adata.varm["true_loadings"] @ orthogonal_procrustes(centred(truth), centred(scores))[0]
    assert np.vdot(adata.varm["factor_loadings"], loadings) / np.vdot(loadings, loadings) == pytest.approx(1, abs=0.05)
    if FAMILIES[name].has_dispersion:
        assert np.median(adata.var["factor_psi"] / adata.var["true_psi"]) == pytest.approx(1, abs=0.07)
    residuals = mf.get.residuals(adata).to_numpy()
    assert (
        abs(residuals.mean()) < 0.02
        and abs(residuals.std() - 1) < 0.02
        and abs(stats.kurtosis(residuals.ravel())) < 0.1
    )
    shares = mf.get.variance_explained(adata, by="feature")
    of_factors = shares[["Factor1", "Factor2", "Factor3"]].sum(axis=1)
    expected = true_share_of_factors(name, adata)[adata.var["factor_used"]]
    assert of_factors.mean() == pytest.approx(expected.mean(), rel=0.07)
    assert np.corrcoef(of_factors, expected)[0, 1] > 0.85
    if name == "student_t":
        assert mf.get.model(adata).degrees_of_freedom_["X"] == pytest.approx(4, rel=0.15)


def loading_error(adata):
    fitted, truth = adata.varm["factor_loadings"], adata.varm["true_loadings"]
    return np.linalg.norm(fitted @ orthogonal_procrustes(fitted, truth)[0] - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("fault", ["outliers", "censored"])
def test_the_matching_family_keeps_the_loadings(fault):
    adata, likelihood = simulate("censored" if fault == "censored" else "gaussian", 1500, 40, n_factors=3, loading_sd=1)
    if fault == "outliers":
        rng, likelihood = np.random.default_rng(0), "student_t"
        adata.X = adata.X + (rng.random(adata.shape) < 0.02) * rng.normal(0, 40, adata.shape)
    matching, gaussian = (
        loading_error(mf.tl.factor(adata, 3, donor_key="donor", likelihood=family, copy=True))
        for family in (likelihood, "gaussian")
    )
    assert matching < 0.1 and gaussian > 2.5 * matching


def test_counts_beat_their_logs():
    adata, _ = simulate("negative_binomial", 1000, 300, n_factors=4)
    counts = adata.to_df().to_numpy()
    logged = np.log1p(counts / counts.sum(axis=1, keepdims=True) * np.median(counts.sum(axis=1)))
    of_counts, of_logs = (mf.FactorModel(4).fit_transform(X, groups=adata.obs["donor"]) for X in (adata.X, logged))
    assert recovery(of_counts, adata.obsm["true_scores"]) > recovery(of_logs, adata.obsm["true_scores"]) + 0.01


def test_auto_reads_each_modality():
    kinds = {"atac": "bernoulli", "protein": "gaussian", "rna": "negative_binomial"}
    mdata = mf.datasets.simulate(
        400, dict.fromkeys(kinds, 30), n_factors=2, likelihood=kinds, mean_count=1, missing=0.2
    )
    mf.tl.factor(mdata, 2, donor_key="donor")
    assert mdata.uns["factor"]["params"]["likelihood"] == kinds
    assert recovery(mdata.obsm["X_factor"], mdata.obsm["true_scores"]) > 0.7
    drawn = mf.get.model(mdata).sample(2000, random_state=0)
    assert set(np.unique(drawn["atac"])) == {0, 1}
    assert drawn["rna"].mean() == pytest.approx(mdata["rna"].X.mean(), rel=0.2)


def test_gaps_are_imputed_with_honest_intervals():
    adata, _ = simulate("gaussian", 1000, 40, n_factors=3)
    truth, gaps = adata.X.copy(), np.random.default_rng(0).random(adata.shape) < 0.2
    adata.X[gaps] = np.nan
    mf.tl.factor(adata, 3, donor_key="donor")
    imputed = mf.tl.impute(adata)
    np.testing.assert_array_equal(imputed.layers["imputed"], gaps)
    np.testing.assert_allclose(imputed.X[~gaps], truth[~gaps], atol=1e-6)
    assert 0.93 < np.mean(np.abs(imputed.X - truth)[gaps] < 1.96 * np.sqrt(imputed.layers["variance"][gaps])) < 0.97


def test_features_with_few_values_are_left_out_or_get_wide_intervals():
    adata, _ = simulate("gaussian", 200, 100, n_factors=5, n_donors=1)
    truth, rng = adata.X.copy(), np.random.default_rng(0)
    for feature in range(30):
        adata.X[rng.permutation(200)[8 if feature < 10 else 35 :], feature] = np.nan
    mf.tl.factor(adata, 5)
    np.testing.assert_array_equal(adata.var["factor_used"], np.arange(100) >= 10)
    imputed = mf.tl.impute(adata)
    covered = np.abs(imputed.X - truth[:, 10:]) < 1.96 * np.sqrt(imputed.layers["variance"])
    assert 0.9 < covered[imputed.layers["imputed"]].mean() < 0.97


@pytest.mark.parametrize("name", ["gaussian", "negative_binomial"])
def test_dispersions_hold_with_few_cells_for_each_factor(name):
    adata, _ = simulate(name, 40, 400, n_factors=10, n_donors=1, mean_count=30)
    mf.tl.factor(adata, 10)
    assert np.median(adata.var["factor_psi"] / adata.var["true_psi"]) == pytest.approx(1, abs=0.2)


class Logistic(Family):
    """Logistic noise of variance ψ. The package doesn't have it, and this class is all that it would need."""

    name = "logistic"

    def scale(self, noise):
        return np.sqrt(3 * noise.dispersion) / np.pi

    def _sites(self, y, mean, variance, noise, total):
        # With z = (y - η) / scale, the log density is -2 log(2 cosh(z / 2)) - log scale. That is convex in z²,
        # so putting E z² for z² gives a lower bound, as for Student's t.
        scale = self.scale(noise)
        size = np.sqrt((y - mean) ** 2 + variance + 1e-12) / scale
        pull = np.tanh(size / 2)
        weight = pull / (size * scale**2)
        objective = total(-size - 2 * np.log1p(np.exp(-size)) - np.log(scale))
        slopes = Slopes(total(pull * size - 1) / 2, total.count * (3 + np.pi**2) / 36)
        return Sites(objective, weight * (y - mean), weight, slopes)

    def information_share(self, noise):
        # The Fisher information is 1 / (3 scale²), and the bound's weights average 7 ζ(3) / (2 π² scale²).
        return 2 * np.pi**2 / (21 * special.zeta(3))

    def cdf(self, y, eta, noise):
        below = special.expit((y - eta) / self.scale(noise))
        return below, below

    def sample(self, eta, noise, rng):
        return rng.logistic(eta, self.scale(noise))


def test_a_new_family_needs_only_its_class(monkeypatch, tmp_path):
    monkeypatch.setitem(families.FAMILIES, "logistic", Logistic)
    adata, _ = simulate("logistic", 800, 50, n_factors=2, n_donors=10)
    truth = adata.X.copy()
    gaps = np.random.default_rng(0).random(adata.shape) < 0.1
    adata.X[gaps] = np.nan
    as_gaussian = mf.tl.factor(adata, 2, donor_key="donor", copy=True)
    mf.tl.factor(adata, 2, donor_key="donor", likelihood="logistic")
    adata.write_h5ad(tmp_path / "fit.h5ad")
    saved = anndata.read_h5ad(tmp_path / "fit.h5ad")

    model = mf.get.model(saved)
    assert model.likelihoods_ == {"X": "logistic"}
    scores = model.transform(saved.X, groups=saved.obs["donor"])
    np.testing.assert_allclose(scores, adata.obsm["X_factor"], atol=0.01)
    errors = centred(scores) - rotated_truth(scores, saved.obsm["true_scores"])
    assert 0.92 < np.mean(np.abs(errors) < 1.96 * np.sqrt(saved.obsm["factor_variance"])) < 0.97
    assert loading_error(saved) < 0.12
    assert np.median(saved.var["factor_psi"] / saved.var["true_psi"]) == pytest.approx(1, abs=0.05)

    # The logistic has an excess kurtosis of 1.2, which only its own distribution function takes away.
    residuals = mf.get.residuals(saved).to_numpy()[~gaps]
    assert residuals.std() == pytest.approx(1, abs=0.02)
    assert abs(stats.kurtosis(residuals)) < 0.1
    assert stats.kurtosis(mf.get.residuals(as_gaussian).to_numpy()[~gaps]) > 0.8

    imputed = mf.tl.impute(saved)
    errors = (imputed.X - truth)[gaps]
    assert np.std(errors / np.sqrt(imputed.layers["variance"][gaps])) == pytest.approx(1, abs=0.05)
    assert errors.var() < 1.15 * saved.var["true_psi"].mean()

    findings = mf.tl.diagnose(saved)
    assert findings.loc[["dimension", "distribution", "mean_variance"], "value"].notna().all()
    assert not findings["flagged"].any()
    assert mf.tl.predictive_check(saved)["outside"].max() < 0.1
