"""The HTML report, read back with a parser."""

import base64
import io
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import mudata
import pytest

import mufactor as mf

MARKUP = r"<script>$\x{$ {{7*7}}"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.rows, self.headings, self.text = set(), [], [], [], ""
        self.current = None
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.current = tag
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.current = None

    def handle_data(self, text):
        self.text += text
        if self.current == "td":
            self.rows[-1][-1] += text
        elif self.current == "h2":
            self.headings.append(text)

    def starting(self, *cells):
        return [row for row in self.rows if tuple(row[: len(cells)]) == cells]


def write(data, folder, **options):
    mf.report(data, folder / "report.html", **options)
    return Page(folder / "report.html")


def simulate(**options):
    return mf.datasets.simulate(400, {"rna": 24, "adt": 8}, n_factors=2, n_donors=6, **options)


def test_a_bare_fit_gets_checks_and_stays_as_it_was(tmp_path):
    mdata = simulate(missing=0.25)
    mf.tl.factor(mdata, 1, donor_key="donor")
    record, names = mdata.uns["factor"], set(mdata.uns["factor"])
    page = write(mdata, tmp_path)
    assert mdata.uns["factor"] is record
    assert set(record) == names
    assert not plt.get_fignums()

    assert page.headings == ["Design", "Factors", "Checks"]
    assert "1 factor of 32 features, fitted to 400 cells from 6 donors." in page.text
    assert page.starting("adt") == [["adt", "gaussian", str(mdata["adt"].n_obs), "8", "8"]]
    assert page.starting("Factor1")[0][1].startswith(mf.get.loadings(mdata).loc["Factor1"].abs().idxmax())
    for check, row in mf.tl.diagnose(mdata).iterrows():
        (shown,) = page.starting(check)
        assert (shown[1] == "flagged", shown[-1]) == (row["flagged"], row["advice"])
    assert page.starting("dimension", "flagged")
    assert "left out" not in page.text


def test_stored_results_come_from_a_file_and_names_stay_text(tmp_path):
    mdata = simulate(effect=2)
    mdata["rna"].var["symbol"] = MARKUP + mdata["rna"].var_names
    mdata.obs["condition"] = mdata.obs["condition"].cat.rename_categories({"treated": MARKUP})
    mdata["rna"].X[mdata.obs["condition"] == MARKUP, 0] += 4
    mdata.obsm["X_umap"] = mdata.obsm["true_scores"]
    own = {"key": "mine"}
    mf.tl.factor(mdata, 2, donor_key="donor", key_added="mine")
    tests = mf.tl.associate(mdata, "~ condition", **own)
    mf.tl.diagnose(mdata, refit=False, **own)
    mf.tl.uncertainty(mdata, n_resamples=3, **own)
    mf.tl.invariance(mdata, "condition", **own)
    mf.tl.predictive_check(mdata, **own)
    mf.tl.select_n_factors(mdata, [1, 2], donor_key="donor", n_folds=2, **own)
    mf.tl.latent_classes(mdata, 2, **own)
    mf.tl.associate_composition(mdata, "~ condition", **own)
    mdata.write(tmp_path / "fit.h5mu")
    page = write(mudata.read_h5mu(tmp_path / "fit.h5mu"), tmp_path, title=MARKUP, gene_symbols="symbol", **own)

    assert page.headings[3:] == ["Number of factors", "Tests", "Invariance", "Latent classes"]
    assert "left out" not in page.text
    for row in tests.itertuples():
        (shown,) = page.starting(row.factor, row.term)
        assert MARKUP in row.term
        assert float(shown[2]) == pytest.approx(row.estimate, rel=0.01)
        assert f"{row.qvalue:.3g}" in shown
    assert page.starting(f"{MARKUP}rna1", "rna")
    assert not page.tags & {"script", "link", "iframe"}
    links = [value for name, value in page.attributes if name in ("src", "href")]
    images = [link.removeprefix("data:image/png;base64,") for link in links if not link.startswith("#")]
    assert len(images) >= 15
    assert all(plt.imread(io.BytesIO(base64.b64decode(image, validate=True))).std() > 0 for image in images)


def test_changed_data_leave_the_factors_and_the_reason(tmp_path):
    adata = simulate()["rna"].copy()
    mf.tl.factor(adata, 2)
    adata = adata[:100].copy()
    adata.X = adata.X * 3
    page = write(adata, tmp_path)
    assert page.starting("Factor2")
    assert "This object holds 100 of those cells." in page.text
    assert "no longer matches this object" in page.text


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
