"""Formulas mean what they seem to mean, whatever the columns are called, and never run code."""

import random
import sys

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, stats

import mufactor as mf
from mufactor._store.format_1.model import _with_backticks
from mufactor._util.formula import Encoder, check_spelling
from mufactor._util.formula.expressions import FUNCTIONS

N_CELLS = 240


def cells(**columns):
    """Twelve donors. Each column is repeated to fill the donors."""
    whole = mf.datasets.simulate(N_CELLS, {"rna": 16}, n_factors=2, n_donors=12, effect=2, loading_sd=1)
    adata = whole["rna"].copy()
    adata.obs = whole.obs[["donor", "condition"]].copy()
    for name, values in columns.items():
        adata.obs[name] = np.resize(values, 12)[adata.obs["donor"].cat.codes]
    return adata


def fit(data, **options):
    mf.tl.factor(data, 2, donor_key="donor", progress=False, **options)
    return data


@pytest.fixture(scope="module")
def _fitted():
    return fit(cells(age=[23, 31, 35, 38, 44, 47, 52, 58, 61, 66, 70, 85], arm=[0, 0, 1, 1], day=[0, 3, 7]))


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    lane = np.resize([1, 2, 3], 60)
    return pd.DataFrame({"x": rng.uniform(1, 9, 60), "lane": lane, "code": pd.Categorical(lane), "sick": lane == 2})


def encoded(formula, table):
    return Encoder.learn(formula, table).encode(table)


def natural_splines(x):
    knots = np.quantile(x, np.linspace(0, 1, 4))
    return interpolate.CubicSpline(knots, np.eye(4), bc_type="natural")(x)[:, 1:]


def b_splines(x, inner):
    knots = np.r_[[x.min()] * 4, inner, [x.max()] * 4]
    return interpolate.BSpline.design_matrix(x, knots, 3).toarray()[:, 1:]


VALUES = {
    "I(x ** 2 / (3 * 4) - -x)": lambda x, lane: x**2 / 12 + x,
    "I(x > 5)": lambda x, lane: x > 5,
    "I(code == 2)": lambda x, lane: lane == 2,
    "I(x * (sick == True))": lambda x, lane: x * (lane == 2),
    "center(x)": lambda x, lane: x - x.mean(),
    "scale(x)": lambda x, lane: stats.zscore(x, ddof=1),
    "scale(x, center=5, scale=2)": lambda x, lane: (x - 5) / 2,
    "standardize(log(x))": lambda x, lane: stats.zscore(np.log(x)),
    "bs(x, df=4)": lambda x, lane: b_splines(x, [np.median(x)]),
    "bs(x, knots=[3, 6])": lambda x, lane: b_splines(x, [3, 6]),
    "C(lane)": lambda x, lane: np.c_[lane == 2, lane == 3],
    "C(lane, Treatment(2))": lambda x, lane: np.c_[lane == 1, lane == 3],
    "C(code, Treatment(reference=2))": lambda x, lane: np.c_[lane == 1, lane == 3],
    "C(code, contr.treatment(base='3'))": lambda x, lane: np.c_[lane == 1, lane == 2],
    "C(code, levels=[3, 2, 1])": lambda x, lane: np.c_[lane == 2, lane == 1],
    "C(lane, Treatment)": lambda x, lane: np.c_[lane == 2, lane == 3],
    **dict.fromkeys(
        ["C(lane, Sum)", "C(code, Sum())", "C(code, contrasts=contr.sum)"],
        lambda x, lane: np.c_[lane == 1, lane == 2] - 1.0 * (lane == 3)[:, None],
    ),
    **{
        f"{name}(x)": lambda x, lane, name=name: getattr(np, name.removeprefix("np."))(x)
        for name in FUNCTIONS
        if name.startswith(("np.", "log", "exp"))
    },
}
SPANS = {
    "poly(x, 3)": lambda x: np.c_[x, x**2, x**3],
    "cr(x, df=3)": natural_splines,
    "cr(x, df=3, constraints='center')": natural_splines,
}


class TestFunctions:
    @pytest.mark.parametrize("term", VALUES)
    def test_values(self, table, term):
        expected = VALUES[term](table["x"].to_numpy(), table["lane"].to_numpy())
        np.testing.assert_allclose(encoded(f"~ {term}", table), expected.reshape(60, -1), atol=1e-12)

    @pytest.mark.parametrize("term", SPANS)
    def test_bases_span_their_curves(self, table, term):
        found = np.c_[np.ones(60), encoded(f"~ {term}", table)]
        expected = SPANS[term](table["x"].to_numpy())
        assert found.shape[1] == np.linalg.matrix_rank(found) == 4
        np.testing.assert_allclose(found @ np.linalg.lstsq(found, expected)[0], expected, atol=1e-8)

    def test_a_few_new_cells_are_encoded_as_they_were_in_the_fit(self, table):
        for term in [*VALUES, *SPANS]:
            encoder = Encoder.learn(f"~ {term}", table)
            np.testing.assert_allclose(encoder.encode(table[3:5]), encoder.encode(table)[3:5], err_msg=term)

    def test_splines_and_codings_in_a_saved_fit_and_in_a_test(self, fitted, tmp_path):
        adata = fit(cells(day=[0, 3, 7], age=np.arange(12) ** 2), covariates="~ cr(age, df=2) + C(day, Sum)")
        adata.write_h5ad(tmp_path / "fit.h5ad")
        query = adata.copy()
        mf.tl.project(query, ad.read_h5ad(tmp_path / "fit.h5ad"), key_added="again")
        np.testing.assert_allclose(query.obsm["X_again"], adata.obsm["X_factor"], atol=0.01)
        assert mf.tl.associate(fitted, "~ cr(age, df=2) + C(day, Sum)")["df_num"].max() == 2

    @pytest.mark.parametrize(
        ("formula", "message"),
        [
            ("~ x + (1 | lane)", "donor_key"),
            ("~ x + (x || lane)", "donor_key"),
            ("~ x + x**2", r"I\(x\*\*2\)"),
            ("~ x^2", r"I\(x\*\*2\)"),
            ("~ x - lane", r"I\(x - lane\)"),
            ("~ log(code)", "'code' holds labels"),
            ("~ I(lane == '2')", "without quotes"),
            ("~ C(code, levels=[1, 2])", "lacks '3'"),
            ("~ np.log(x, lane)", "one argument"),
            ("~ poly(x, 1000000000)", "at most 100"),
            ("~ I(x + 9**9**9)", "isn't finite"),
            ("~ 'x'", "backticks"),
            ("~ I(`x`1)", "Can't read"),
            ("~ I(``)", "Can't read"),
            ("~ x:(]", "Can't read"),
        ],
    )
    def test_refusals_say_what_to_do(self, table, formula, message):
        with pytest.raises(ValueError, match=message):
            mf.FactorModel(1, covariates=formula).fit(np.random.default_rng(0).normal(size=(60, 8)), obs=table)


class TestNames:
    @pytest.mark.parametrize(
        "name",
        [
            *("dose_µM", "Intercept", "percent.mt", "class", "center", "C", "np", "Treatment", "2nd", "w0"),
            *("`IL-6`", "`age (years)`", "`5' bias`", "`a|b`", "`rna:x`"),
        ],
    )
    def test_any_name_works_as_a_plain_one(self, table, name):
        template = "~ {0} + center(log({0})) + C({0} > 5, Treatment):lane"
        renamed = table.rename(columns={"x": name.strip("`")})
        check_spelling(template.format(name), renamed)
        np.testing.assert_array_equal(encoded(template.format(name), renamed), encoded(template.format("x"), table))

    def test_similar_names_keep_their_own_constants(self, table):
        columns = pd.DataFrame({"a b": table["x"], "a_b": table["x"] ** 2, "a b c": table["lane"]})
        found = encoded("~ center(`a b`) + center(a_b) + I(`a b` * `a b c`)", columns)
        expected = [columns[name] - columns[name].mean() for name in ("a b", "a_b")] + [table["x"] * table["lane"]]
        np.testing.assert_allclose(found, np.transpose(expected))

    def test_constants_that_format_1_kept_under_an_alias_are_found(self):
        state = repr({"categorical": (), "transforms": {"center(_2_h)": {"center": 10, "ddof": 1}}, "levels": {}})
        encoder = Encoder("~ center(`2 h`)", _with_backticks(state, "~ center(`2 h`)"))
        assert encoder.encode(pd.DataFrame({"2 h": [11.0, 13.0]})).iloc[:, 0].tolist() == [1, 3]

    def test_a_column_called_intercept_is_fitted_and_tested(self, fitted):
        fitted.obs["Intercept"] = fitted.obs["years"] = fitted.obs["age"] + 0.5
        found, expected = (mf.tl.associate(fitted, f"~ {name}") for name in ("Intercept", "years"))
        assert set(found["term"]) == {"Intercept"}
        np.testing.assert_allclose(found["pvalue"], expected["pvalue"])
        weighted = mf.tl.associate(fitted, "~ Intercept", contrast={"Intercept": 2})
        np.testing.assert_allclose(weighted["estimate"], 2 * expected["estimate"])
        found, expected = (mf.get.coefficients(fit(fitted, covariates=f"~ {name}")) for name in ("Intercept", "years"))
        np.testing.assert_allclose(found["Intercept"], expected["years"])

    @pytest.mark.parametrize("name", ["arm-day", "arm-1", "arm+", "arm/day", "arm day", "age (years)"])
    def test_a_name_with_signs_needs_backticks(self, fitted, name):
        fitted.obs[name] = fitted.obs["condition"]
        for call in (
            lambda formula: mf.tl.associate(fitted, formula),
            lambda formula: fit(fitted, latent_covariates=formula),
            lambda formula: mf.FactorModel(2, covariates=formula).fit(fitted.X, obs=fitted.obs),
        ):
            with pytest.raises(ValueError) as refusal:
                call(f"~ {name}")
            assert f"`{name}`" in str(refusal.value)
        found = mf.tl.associate(fitted, f"~ `{name}`", terms=name)
        np.testing.assert_allclose(found["estimate"], mf.tl.associate(fitted, "~ condition")["estimate"])

    def test_terms_can_still_be_taken_away(self, table):
        check_spelling("~ (x + code)**2 - x:code-1", table)
        assert list(encoded("~ (x + code)**2 - x:code-1", table)) == ["x", "code[T.2]", "code[T.3]"]


class TestNumbersAndLabels:
    @pytest.mark.parametrize("dtype", [int, np.uint8, "Int64", float, object])
    @pytest.mark.parametrize("covariates", ["~ batch", "~ condition:batch", {"X": "~ batch"}])
    def test_codes_in_covariates_are_refused(self, dtype, covariates):
        adata = cells()
        adata.obs["batch"] = pd.Series(np.resize([1, 2, 3, 4], N_CELLS), adata.obs_names).astype(dtype)
        with pytest.raises(ValueError, match=r"C\(batch\).*I\(batch\)"):
            fit(adata, covariates=covariates)
        assert "factor" not in adata.uns

    def test_consecutive_codes_are_refused_wherever_they_start(self):
        with pytest.raises(ValueError, match=r"C\(plate\)"):
            fit(cells(plate=[101.0, 102.0, 103.0, 104.0]), covariates="~ plate")

    def test_scattered_codes_of_a_modality_that_some_cells_lack_are_refused(self):
        mdata = mf.datasets.simulate(N_CELLS, {"rna": 16, "adt": 8}, n_factors=2, missing=0.3)
        mdata["adt"].obs["run"] = np.resize([2101, 2107, 2203], mdata["adt"].n_obs)
        with pytest.raises(ValueError, match=r"C\(run\)"):
            fit(mdata, covariates={"adt": "~ run"})

    @pytest.mark.parametrize("values", [[1, 2], [0.5, 1, 2], [1.0, 10.0, 100.0], range(20, 80)])
    @pytest.mark.parametrize("as_objects", [False, True])
    def test_other_numbers_get_one_slope(self, values, as_objects):
        rng = np.random.default_rng(0)
        x = np.resize(values, N_CELLS)
        X = rng.normal(size=(N_CELLS, 1)) + rng.normal(size=(N_CELLS, 6)) + x[:, None]
        obs = pd.DataFrame({"x": x.astype(object) if as_objects else x}, np.arange(N_CELLS).astype(str))
        adata = ad.AnnData(X)
        adata.obs = obs
        mf.tl.factor(adata, 1, covariates="~ x", moderate=False)
        np.testing.assert_allclose(mf.get.coefficients(adata)["x"], np.polyfit(x, X, 1)[0], atol=1e-3)

    def test_integers_in_a_test_get_a_slope_and_in_c_have_levels(self, fitted):
        assert set(mf.tl.associate(fitted, "~ day")["term"]) == {"day"}
        found = mf.tl.associate(fitted, "~ C(day)", reference={"day": 7}).query("term == 'C(day)[T.3.0]'")
        expected = mf.tl.associate(fitted, "~ C(day)", contrast=("day", 3, 7))
        np.testing.assert_allclose(found["estimate"], expected["estimate"])

    def test_scores_are_drawn_at_their_ages(self, fitted):
        medians = mf.get.scores(fitted)["Factor1"].groupby(fitted.obs["age"]).median()
        drawn = mf.pl.scores(fitted, "age", factors=1, show=False).lines[0].get_xydata()
        np.testing.assert_allclose(drawn, medians.reset_index())

    def test_the_checks_find_a_slope_in_the_donors_integer_ages(self, fitted):
        ages = stats.zscore(fitted.obs["age"].to_numpy())
        fitted.X = fitted.X + np.outer(ages, np.random.default_rng(0).normal(size=16))
        mf.tl.diagnose(fit(fitted), refit=False)
        assert 'covariates="~ I(age)"' in " ".join(mf.get.diagnostics(fitted)["advice"])

    @pytest.mark.parametrize("labels", [["day2", "day10"], ["0.25", "0.5"], ["-1", "1"], ["b", "C"], ["d01", "d1"]])
    def test_saving_changes_no_baseline(self, fitted, labels, tmp_path):
        fitted.obs["time"] = np.where(fitted.obs["condition"] == "control", *labels)
        before = mf.tl.associate(fitted, "~ time")[["term", "estimate"]]
        fitted.write_h5ad(tmp_path / "fit.h5ad")
        after = mf.tl.associate(ad.read_h5ad(tmp_path / "fit.h5ad"), "~ time")[["term", "estimate"]]
        pd.testing.assert_frame_equal(after, before)

    def test_saving_changes_no_baseline_that_modalities_share(self, tmp_path):
        mdata = mf.datasets.simulate(N_CELLS, {"rna": 16, "adt": 8}, n_factors=2, missing=0.3)
        for modality in mdata.mod.values():
            is_control = mdata.obs["condition"][modality.obs_names] == "control"
            modality.obs["time"] = np.where(is_control, "day10", "day2")
        before = mf.tl.associate(fit(mdata), "~ time")["term"]
        mdata.write(tmp_path / "fit.h5mu")
        after = mf.tl.associate(md.read(tmp_path / "fit.h5mu"), "~ time")["term"]
        assert set(before) == set(after) == {"time[T.day10]"}


@pytest.mark.parametrize("lacking", [(0, 0), (1, 7)], ids=["the baseline", "another"])
def test_an_empty_combination_is_named(fitted, lacking):
    arm, day = lacking
    fitted.obs.loc[(fitted.obs["arm"] == arm) & (fitted.obs["day"] == day), "day"] = 3
    message = rf"no cells have C\(arm\)='{arm}' and C\(day\)='{day}'.*Write `\+`"
    with pytest.raises(ValueError, match=message):
        mf.tl.associate(fitted, "~ C(arm) * C(day)")
    with pytest.raises(ValueError, match=message):
        fit(fitted, covariates="~ C(arm) * C(day)")
    assert mf.tl.associate(fitted, "~ C(arm) + C(day)")["pvalue"].notna().all()


class TestNoCodeIsRun:
    """Each payload would only touch a file, or set a flag in this process."""

    @pytest.fixture
    def payloads(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "formula_ran", False, raising=False)
        yield [
            "open('touched', 'w').close()",
            "__import__('sys').__dict__.update(formula_ran=True)",
            "np.save('touched', x)",
            "x.to_csv('touched')",
            "ｏｐｅｎ('touched', 'w')",
        ]
        assert not sys.formula_ran
        assert not list(tmp_path.iterdir())

    WRAPPERS = (
        *("I({})", "{{{}}}", "log(x + {})", "C(lane, {})", "C(lane, levels=[{}])", "scale(x, center={})", "x:{}"),
        *("I(`{}`)", "I(x == '{}')", "I(f'{{{}}}')", "I([{} for x in x])", "I((lambda: {})())", "I(x if {} else x)"),
        # formulaic's own evaluator pastes the text of such a call between double quotes.
        """scale(x, center='"+str({})+"')""",
        """scale(x, _state={})""",
    )
    PIECES = (*"()[]{}`'\"\\,.:+-*/|~=<>%#@ \n\0µ", "**", "==", "x", "lane", "code", "1", "2.5", "None", *FUNCTIONS)

    def mutated(self, text, rng):
        for _ in range(rng.randrange(3)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice(["", *self.PIECES]) + text[place + rng.randrange(3) :]
        return text

    def formulas(self, payloads, n_formulas, seed):
        rng = random.Random(seed)
        for _ in range(n_formulas):
            text = rng.choice(rng.choice([payloads, [*VALUES, *SPANS]]))
            if rng.random() < 0.3:
                text = text.replace("'", '"')
            for _ in range(rng.randrange(3)):
                text = rng.choice(self.WRAPPERS).format(text)
            yield "~ " + self.mutated(text, rng)

    @pytest.mark.filterwarnings("ignore:.*invalid (escape|decimal|octal)")
    def test_random_formulas_give_numbers_or_a_refusal(self, table, payloads, n_formulas=1500, seed=0):
        n_accepted = 0
        for formula in self.formulas(payloads, n_formulas, seed):
            try:
                check_spelling(formula, table)
                values = encoded(formula, table)
            except (ValueError, KeyError):
                continue
            assert np.isfinite(values).all(axis=None), formula
            n_accepted += 1
        assert 0.03 * n_formulas < n_accepted < 0.5 * n_formulas

    def test_no_payload_runs_in_any_wrapper(self, table, payloads):
        for payload in payloads:
            for wrapper in self.WRAPPERS:
                with pytest.raises((ValueError, KeyError)):
                    encoded("~ " + wrapper.format(payload), table)


@pytest.mark.parametrize("formula", ["~ (a + b + c) ** 99", "~ " + " * ".join("abcdefghijklmnopqrstuvwxyz")])
def test_an_endless_expansion_is_refused(formula):
    with pytest.raises(ValueError, match="Name the interactions that you need"):
        check_spelling(formula, [])
