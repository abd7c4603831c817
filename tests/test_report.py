"""The HTML report, read back with a parser."""

import base64
import io
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import mudata
import numpy as np
import pytest

import mufactor as mf

MARKUP = r"<script>$\x{$ {{7*7}}"
FIT_PLOTS = ["overview", "variance_explained", "loadings_heatmap", "loadings", "factor_correlation"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags = set()
        self.attributes = []
        self.headings = []
        self.plots = []
        self.notes = []
        self.alerts = []
        self.rows = []
        self.columns = []
        self.current = None
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.current = "alert" if ("class", "alert") in attributes else tag
        if tag == "table":
            self.columns = []
        elif tag == "tr" and self.columns:
            self.rows.append({})
        elif tag == "td":
            self.column = self.columns[len(self.rows[-1])]
            self.rows[-1][self.column] = ""

    def handle_endtag(self, tag):
        self.current = None

    def handle_data(self, text):
        lists = {"h2": self.headings, "p": self.notes, "alert": self.alerts, "th": self.columns}
        if self.current in lists:
            lists[self.current].append(text)
        elif self.current == "td":
            self.rows[-1][self.column] += text
        elif self.current == "code":
            self.plots.append(text.removeprefix("mf.pl."))

    def rows_with(self, *columns):
        """The rows of all tables that have these columns, each as a dict."""
        return [row for row in self.rows if set(columns) <= set(row)]


def assert_shows_test(rows, table, subject="factor"):
    by_pvalue = table.sort_values("pvalue", kind="stable")
    assert [(row[subject], row["term"]) for row in rows] == list(
        zip(by_pvalue[subject], by_pvalue["term"], strict=True)
    )
    for column in ("estimate", "pvalue", "qvalue"):
        np.testing.assert_allclose([float(row[column]) for row in rows], by_pvalue[column], rtol=0.006)


def write(data, folder, **options):
    mf.report(data, folder / "report.html", **options)
    return Page(folder / "report.html")


def simulate(**options):
    return mf.datasets.simulate(400, {"rna": 24, "adt": 8}, n_factors=2, n_donors=6, **options)


def test_a_bare_fit_gets_checks_and_stays_as_it_was(tmp_path):
    mdata = simulate(missing=0.25)
    mf.tl.factor(mdata, 1, donor_key="donor")
    record = mdata.uns["factor"]
    names = set(mdata.uns["factor"])
    page = write(mdata, tmp_path)
    assert mdata.uns["factor"] is record
    assert set(record) == names
    assert not plt.get_fignums()

    assert page.headings == ["Design", "Factors", "Checks"]
    assert page.notes == ["1 factor of 32 features, fitted to 400 cells from 6 donors."]
    assert page.alerts == []
    assert [list(row.values()) for row in page.rows_with("likelihood")] == [
        ["adt", "gaussian", str(mdata["adt"].n_obs), "8", "8"],
        ["rna", "gaussian", "400", "24", "24"],
    ]
    top = mf.get.loadings(mdata).loc["Factor1"].sort_values(key=abs, ascending=False)[:8]
    top_names = [f"{name} (−)" if loading < 0 else name for name, loading in top.items()]
    assert page.rows_with("top features") == [{"factor": "Factor1", "top features": ", ".join(top_names)}]
    shown = {row["check"]: (row["result"] == "flagged", row["advice"]) for row in page.rows_with("check")}
    assert shown == {check: (row["flagged"], row["advice"]) for check, row in mf.tl.diagnose(mdata).iterrows()}
    assert shown["dimension"][0]


def test_the_report_says_which_factors_are_noise(tmp_path):
    mdata = simulate()
    mf.tl.factor(mdata, 3, donor_key="donor")
    mf.tl.diagnose(mdata, refit=False)
    rows = write(mdata, tmp_path).rows_with("top features")
    assert [row["below the noise"] for row in rows] == ["no", "no", "yes"]


def test_stored_results_come_from_a_file_and_names_stay_text(tmp_path):
    mdata = simulate(effect=2)
    mdata["rna"].var["symbol"] = MARKUP + mdata["rna"].var_names
    mdata.obs["condition"] = mdata.obs["condition"].cat.rename_categories({"treated": MARKUP})
    mdata["rna"].X[mdata.obs["condition"] == MARKUP, 0] += 4
    mdata.obsm["X_umap"] = mdata.obsm["true_scores"]
    mf.tl.factor(mdata, 2, donor_key="donor", key_added="mine")
    tests = mf.tl.associate(mdata, "~ condition", key="mine")
    mf.tl.diagnose(mdata, refit=False, key="mine")
    mf.tl.uncertainty(mdata, n_resamples=3, key="mine")
    invariance = mf.tl.invariance(mdata, "condition", gene_symbols="symbol", key="mine")
    mf.tl.predictive_check(mdata, key="mine")
    mf.tl.select_n_factors(mdata, [1, 2], donor_key="donor", n_folds=2, key="mine")
    mf.tl.latent_classes(mdata, 2, key="mine")
    mf.tl.associate_composition(mdata, "~ condition", key="mine")
    mdata.write(tmp_path / "fit.h5mu")
    page = write(mudata.read_h5mu(tmp_path / "fit.h5mu"), tmp_path, title=MARKUP, gene_symbols="symbol", key="mine")

    assert page.headings[3:] == ["Number of factors", "Tests", "Invariance", "Latent classes"]
    assert page.alerts == []
    assert all(MARKUP in term for term in tests["term"])
    assert_shows_test(page.rows_with("factor", "estimate"), tests)
    flagged = []
    for table in (invariance.loadings, invariance.intercepts, invariance.residual_variances):
        flagged.extend(table[table["flagged"]].sort_values("pvalue").index)
    assert f"{MARKUP}rna1" in flagged
    assert [row["feature"] for row in page.rows_with("feature")] == flagged
    assert not page.tags & {"script", "link", "iframe"}
    links = [value for name, value in page.attributes if name in ("src", "href")]
    images = [link.removeprefix("data:image/png;base64,") for link in links if not link.startswith("#")]
    assert page.plots == [
        *FIT_PLOTS,
        *("covariate_association", "embedding", "stability", "residual_correlation", "diagnostics"),
        *("predictive_check", "n_factors", "associations", "invariance", "class_profiles", "composition"),
    ]
    assert len(set(images)) == len(page.plots)
    expected = io.BytesIO()
    mf.pl.composition(mdata, key="mine", return_fig=True).savefig(expected, dpi=130)
    expected.seek(0)
    shown = io.BytesIO(base64.b64decode(images[-1], validate=True))
    np.testing.assert_array_equal(plt.imread(shown), plt.imread(expected))


def test_a_report_on_the_controls_shows_no_result_of_the_treated(tmp_path):
    mdata = simulate(effect=2)
    mf.tl.factor(mdata, 2, donor_key="donor")
    mf.tl.associate(mdata, "~ condition")
    mf.tl.diagnose(mdata, refit=False)
    mf.tl.invariance(mdata, "condition")
    mf.tl.predictive_check(mdata)
    mf.tl.latent_classes(mdata, 2, n_init=1)
    mf.tl.associate_composition(mdata, "~ condition")
    controls = mdata[mdata.obs["condition"] == "control"].copy()
    page = write(controls, tmp_path)

    stale = ["diagnostics", "predictive_check", "associations", "invariance", "latent_classes/composition"]
    reason = "isn't one of this object: it was computed from other cells, as before subsetting"
    assert [alert.partition(". Run")[0] for alert in page.alerts] == [
        f"The stored result {name!r} {reason}" for name in stale
    ]
    assert page.rows_with("pvalue") == []
    assert "treated" not in str([page.notes, page.rows])
    assert page.plots == [*FIT_PLOTS, "covariate_association", "diagnostics", "class_profiles", "composition"]
    for plot in (mf.pl.residual_correlation, mf.pl.predictive_check, mf.pl.associations, mf.pl.invariance):
        with pytest.raises(ValueError, match="other cells"):
            plot(controls)
    values = [float(row["value"] or "nan") for row in page.rows_with("check")]
    np.testing.assert_allclose(values, mf.tl.diagnose(controls)["value"], rtol=0.006)


def test_results_under_two_names_both_appear(tmp_path):
    mdata = simulate(effect=2)
    mdata.obs["age"] = np.array([30, 41, 35, 58, 62, 49])[mdata.obs["donor"].cat.codes]
    mf.tl.factor(mdata, 2, donor_key="donor")
    of_condition = mf.tl.associate(mdata, "~ condition")
    of_age = mf.tl.associate(mdata, "~ age", key_added="of_age")
    for name in ("first", "second"):
        mf.tl.diagnose(mdata, refit=False, key_added=f"{name}_checks")
        mf.tl.uncertainty(mdata, n_resamples=3, key_added=f"{name}_errors")
        mf.tl.select_n_factors(mdata, [1, 2], donor_key="donor", n_folds=2, key_added=f"{name}_choice")
    page = write(mdata, tmp_path)

    names = ["first_errors", "second_errors", "first_checks", "second_checks", "first_choice", "second_choice"]
    headings = [note for note in page.notes if note.startswith("Stored as")]
    assert headings == [f"Stored as {name!r}." for name in (*names, "associations", "of_age")]
    tests = page.rows_with("factor", "estimate")
    assert_shows_test(tests[:2], of_condition)
    assert_shows_test(tests[2:], of_age)
    for plot in ("stability", "residual_correlation", "n_factors", "associations"):
        assert page.plots.count(plot) == 2
    assert mf.pl.associations(mdata, key_added="of_age", show=False).get_title() == "age"


def test_a_test_of_proportions_follows_renamed_classes(tmp_path):
    mdata = simulate(effect=2)
    mf.tl.factor(mdata, 2, donor_key="donor")
    mf.tl.diagnose(mdata, refit=False)
    mf.tl.latent_classes(mdata, 3, n_init=1)
    table = mf.tl.associate_composition(mdata, "~ condition")
    names = {"Class1": "T", "Class2": "Class1", "Class3": "B"}
    mdata.obs["factor_class"] = mdata.obs["factor_class"].cat.rename_categories(names)
    table["class"] = table["class"].map(names)
    assert_shows_test(write(mdata, tmp_path).rows_with("class"), table, "class")


def test_changed_data_leave_the_factors_and_the_reason(tmp_path):
    adata = simulate()["rna"].copy()
    mf.tl.factor(adata, 2)
    adata = adata[:100].copy()
    adata.X = adata.X * 3
    page = write(adata, tmp_path)
    assert [row["factor"] for row in page.rows_with("top features")] == ["Factor1", "Factor2"]
    assert page.notes == ["2 factors of 24 features, fitted to 400 cells. This object holds 100 of those cells."]
    assert page.plots == FIT_PLOTS
    no_columns, no_checks, no_residuals = page.alerts
    assert "no `obs` column" in no_columns
    assert "no longer matches this object" in no_checks
    assert "no longer matches this object" in no_residuals


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    mdata = simulate()
    with pytest.raises(KeyError, match=r"mf\.tl\.factor"):
        mf.report(mdata, tmp_path / "report.html")
    mf.tl.factor(mdata, 2)
    with pytest.raises(FileNotFoundError, match="no folder"):
        mf.report(mdata, tmp_path / "absent" / "report.html")
    with pytest.raises(ValueError, match="name for data"):
        mf.report(mdata, tmp_path / "cells.h5mu")
    with pytest.raises(KeyError, match="var column"):
        mf.report(mdata, tmp_path / "report.html", gene_symbols="absent")
    assert not list(tmp_path.iterdir())
