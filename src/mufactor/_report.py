"""One HTML file about a fit. Each section is a list of figures, tables and notes, which the template lays out."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from . import pl
from ._scverse.container import Data
from ._scverse.diagnosis import CheckRequest, run_checks
from ._scverse.results import current_results, load_result, result_names
from ._scverse.selection import load_selection
from ._scverse.stored import Stored
from ._store.keys import DIAGNOSTICS
from .pl._features import DrawnFeatures

Item: TypeAlias = dict[str, Any]

MOST_ROWS, FOLDED_ROWS = 1000, 25
MOST_PANELS = 16
N_TOP = 8
DPI, PIXELS_PER_INCH = 130, 85
SETTINGS = (
    *("donor_key", "sample_key", "layer", "size_factor_key", "covariates", "latent_covariates"),
    *("n_donor_factors", "residual_links", "noise", "rotation", "moderate"),
)


def report(
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "Factor analysis",
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
) -> None:
    """Write one self-contained HTML file with a fit's design, factors and checks, and the results stored beside it.

    The object isn't changed. If :func:`mufactor.tl.diagnose` hasn't been run, its checks are computed for the report
    alone. Tests, invariance, stability, latent classes, predictive checks and the choice of the number of factors
    appear where they have been stored. What can't be shown, as after the data have changed, is replaced by the reason.

    Parameters
    ----------
    data
        An object with a fit.
    path
        The file to write or overwrite.
    title
        The page's heading.
    gene_symbols
        A `var` column of names to use for the features. Stored tables keep the names that they were made with.
    rng
        Seed of the choice of cells and of the randomised residuals.
    key
        The fit to use.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mf.report(mdata, pathlib.Path(folder) / "report.html")
    """
    file = Path(path).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        problem = f"{str(file)!r} is a folder" if file.is_dir() else f"There is no folder {str(file.parent)!r}"
        raise FileNotFoundError(f"{problem}. Name a file in an existing folder, such as 'report.html'.")
    if file.suffix in (".h5ad", ".h5mu"):
        raise ValueError(f"{file.name!r} is a name for data, which the report would overwrite. End it in '.html'.")
    page = _Page(Stored(data, key), gene_symbols, rng)
    with plt.ioff():
        sections = {name: blocks for name, write in page.sections().items() if (blocks := list(write()))}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("_report.html.jinja").read_text(encoding="utf-8"))
    text = template.render(title=title, summary=page.summary(), sections=sections, version=version("mufactor"))
    file.write_text(text, encoding="utf-8")


class _Page:
    def __init__(self, stored: Stored, gene_symbols: str | None, rng: int | np.random.Generator | None) -> None:
        self.stored, self.fit = stored, stored.fit
        self.features, self.rng = DrawnFeatures(stored, None, gene_symbols), rng
        self.symbols: dict[str, Any] = {"gene_symbols": gene_symbols}

    def sections(self) -> dict[str, Callable[[], Iterator[Item]]]:
        return {
            "Design": self.design,
            "Factors": self.factors,
            "Checks": self.checks,
            "Number of factors": self.selection,
            "Tests": self.tests,
            "Invariance": self.invariance,
            "Latent classes": self.classes,
        }

    def summary(self) -> str:
        effects, n_donors = self.fit.effects, len(self.fit.donors)
        source = f" in {len(effects.sample_sizes):,} samples" * effects.has_samples
        source += f" from {n_donors:,} donors" * effects.has_donors
        n_factors, n_fitted, n_cells = self.fit.n_factors, self.fit.n_cells, len(self.stored.cells)
        factors = f"{n_factors} factor{'s' * (n_factors > 1)} of {len(self.features.places):,} features"
        if self.stored.is_projection:
            return f"{n_cells:,} cells, projected onto {factors} that were fitted to other cells."
        subset = f" This object holds {n_cells:,} of those cells." * bool(n_cells != n_fitted)
        return f"{factors}, fitted to {n_fitted:,} cells{source}.{subset}"

    def design(self) -> Iterator[Item]:
        fit, params = self.fit, self.stored.fields.get("params")
        modalities = fit.schema.modalities
        rows = [
            (own.name, own.likelihood, cells, len(own.fitted), len(own.names))
            for own, cells in zip(modalities, self.stored.observed.sum(axis=0), strict=True)
        ]
        if not fit.converged:
            yield _note("The fit did not converge, so all that follows is provisional. Raise max_iter.")
        columns = ["modality", "likelihood", "cells", "features fitted", "features in all"]
        yield _table("Modalities", pd.DataFrame(rows, columns=columns))
        settings = {name: _setting(params[name]) for name in SETTINGS if name in params}
        settings |= {fit.objective_name: f"{fit.log_likelihood:,.1f}", "steps": str(fit.n_steps)}
        shown = [(name, value) for name, value in settings.items() if value]
        yield _table("The fit", pd.DataFrame(shown, columns=["setting", "value"]))
        yield self.figure(pl.overview, "Which cells have which modalities. Grey is missing.")

    def factors(self) -> Iterator[Item]:
        names = self.stored.factor_names
        table = pd.DataFrame({"factor": names, "top features": [self._top_features(k) for k in range(len(names))]})
        resampled = result_names(self.stored, "uncertainty")[-1:]
        for name in resampled:
            stability = load_result(self.stored, "uncertainty", name).value["stability"]
            table = table.join(stability[["stability", "stable"]], on="factor")
        yield _table("The largest standardised loadings. (−) marks a negative one", table, fold=False)
        yield self.figure(pl.variance_explained, "The share of each modality's variance that each term accounts for.")
        yield self.figure(pl.loadings_heatmap, "Each factor's top features, on all factors.", **self.symbols)
        for start in range(0, len(names), MOST_PANELS):
            yield self.figure(pl.loadings, "Top loadings.", names[start : start + MOST_PANELS], **self.symbols)
        if len(names) > 1:
            yield self.figure(pl.factor_correlation, "Correlations between the scores.")
        yield self.figure(pl.covariate_association, "Factors against obs columns, one at a time. This is no test.")
        if "X_umap" in self.stored.container.data.obsm:
            yield self.figure(pl.embedding, "The UMAP, coloured by the first factors.", names[:MOST_PANELS])
        for name in resampled:
            yield self.figure(pl.stability, "How well each factor would repeat in other donors.", key_added=name)

    def checks(self) -> Iterator[Item]:
        latest = current_results(self.stored, "diagnose")[-1:]
        try:
            if latest:
                table = load_result(self.stored, "diagnose", latest[0]).value
            else:
                table = run_checks(self.stored, CheckRequest(**self.symbols, rng=self.rng))[DIAGNOSTICS]
        except ValueError as error:
            yield _note(f"The checks can't be run. {error}")
            return
        table = table.reset_index()
        cases = [table["flagged"], table["value"].isna(), table["low_power"]]
        table["result"] = np.select(cases, ["flagged", "not run", "low power"], "passed")
        caption = "A check is flagged when a discrepancy is both large enough to matter and beyond chance"
        yield _table(caption, table[["check", "result", "value", "threshold", "statistic", "advice"]], table["flagged"])
        caption = "If the model is right, residuals follow the grey lines."
        yield self.figure(pl.diagnostics, caption, **self.symbols, rng=self.rng)
        for name in latest:
            caption = "Correlations that the factors leave."
            yield self.figure(pl.residual_correlation, caption, **self.symbols, key_added=name)
        yield from self._each("predictive_check", self._predictive_check)

    def _predictive_check(self, name: str, _: Any) -> Iterator[Item]:
        caption = "Statistics of the data against simulations from the fit."
        yield self.figure(pl.predictive_check, caption, key_added=name)

    def selection(self) -> Iterator[Item]:
        try:
            table = load_selection(self.stored.container, self.stored.keys.selection)
        except KeyError:
            return
        except ValueError as error:
            yield _note(str(error))
            return
        yield self.figure(pl.n_factors, "The candidates by each criterion.")
        yield _table(
            "Candidates", table.drop(columns=["note", "n_cells"], errors="ignore").reset_index(), table["recommended"]
        )

    def tests(self) -> Iterator[Item]:
        return self._each("associate", self._test)

    def _test(self, name: str, test: Any) -> Iterator[Item]:
        yield from _tests(test, "factors")
        drawn = test["table"].dropna(subset="estimate").filter(["term", "group"])
        if 0 < len(drawn.drop_duplicates()) <= MOST_PANELS:
            yield self.figure(pl.associations, "Estimates and 95% intervals.", key_added=name)

    def invariance(self) -> Iterator[Item]:
        return self._each("invariance", self._invariance)

    def _invariance(self, name: str, tables: Any) -> Iterator[Item]:
        caption = f"Features that behave differently between the groups of {tables['groupby']}."
        yield self.figure(pl.invariance, caption, **self.symbols, key_added=name)
        for kind in ("loadings", "intercepts", "residual_variances"):
            table = tables[kind].set_axis(self.features.labels.rename("feature")).reset_index()
            flagged = table[table["flagged"]].sort_values("pvalue").drop(columns="flagged")
            yield _table(f"{len(flagged):,} features flagged for their {kind.replace('_', ' ')}", flagged)

    def classes(self) -> Iterator[Item]:
        yield from self._each("latent_classes", self._classes)
        yield from self._each("associate_composition", lambda _, test: _tests(test, "classes"))

    def _classes(self, name: str, _: Any) -> Iterator[Item]:
        yield self.figure(pl.class_profiles, "Each class's mean on the factors.", key_added=name)
        if self.fit.has_donors:
            yield self.figure(pl.composition, "Each donor's shares of the classes.", key_added=name)

    def _each(self, tool: str, show: Callable[[str, Any], Iterator[Item]]) -> Iterator[Item]:
        """Show each of a tool's stored results, or why it isn't one of these cells."""
        names = result_names(self.stored, tool)
        for name in names:
            try:
                result = load_result(self.stored, tool, name)
            except ValueError as error:
                yield _note(str(error))
                continue
            if len(names) > 1:
                yield _note(f"Stored as {name!r}.", alert=False)
            yield from show(name, result.value)

    def figure(self, plot: Callable[..., Any], caption: str, *arguments: Any, **options: Any) -> Item:
        try:
            figure = plot(self.stored.container.data, *arguments, **options, key=self.stored.keys.uns, return_fig=True)
        except (KeyError, ValueError) as error:
            return _note(f"mf.pl.{plot.__name__} is left out. {error.args[0]}")
        try:
            figure.savefig(image := io.BytesIO(), format="png", dpi=DPI, facecolor="white")
        finally:
            plt.close(figure)
        png, width = base64.b64encode(image.getvalue()).decode(), round(figure.get_figwidth() * PIXELS_PER_INCH)
        return {"kind": "figure", "png": png, "width": width, "caption": caption, "plot": plot.__name__}

    def _top_features(self, factor: int) -> str:
        labels, values = self.features.labels, self.features.loadings[factor]
        return ", ".join(f"{labels[i]}{' (−)' * bool(values[i] < 0)}" for i in self.features.top(factor, N_TOP))


def _tests(tests: Mapping[str, Any], subject: str) -> Iterator[Item]:
    """Show a test's tables. What all rows share is said once."""
    table = tests["table"].drop(columns="top_features", errors="ignore")
    about = table.filter(["design", "unit", "scale", "n_donors"])
    shared = about.loc[:, about.nunique() == 1][:1].to_dict("list")
    facts = "".join(f"; {name}: {values[0]}" for name, values in shared.items())
    yield _note(
        f"Donors are the replicates. Formula: {tests['formula']}; method: {tests['method']}{facts}.", alert=False
    )
    if "includes_composition" in table and table.pop("includes_composition").any():
        yield _note("Without groupby, a contrast includes differences in the proportions of cell types.", alert=False)
    yield _table(f"One test over all {subject}", tests["overall"])
    table = table.drop(columns=list(shared)).sort_values("pvalue", kind="stable")
    yield _table(f"The {subject}, by p-value. Marked rows have q < 0.05", table, marked=table["qvalue"] < 0.05)
    if len(tests.get("skipped", ())):
        yield _table("Not tested", tests["skipped"])


def _note(text: str, alert: bool = True) -> Item:
    return {"kind": "note", "text": text, "alert": alert}


def _table(caption: str, table: pd.DataFrame, marked: Any = None, fold: bool = True) -> Item:
    """Format a table, without its empty columns. `marked` says which rows to highlight."""
    flags = np.zeros(len(table), dtype=bool) if marked is None else marked
    if len(table) > MOST_ROWS:
        caption += f" (the first {MOST_ROWS:,} of {len(table):,} rows)"
    table = table.dropna(axis=1, how="all")[:MOST_ROWS]
    rows = [[_cell(value) for value in row] for row in table.itertuples(index=False)]
    return {
        "kind": "table",
        "caption": caption,
        "columns": list(table),
        "styles": [_style(table[name]) for name in table],
        "rows": list(zip(rows, flags, strict=False)),
        "folded": fold and len(rows) > FOLDED_ROWS,
    }


def _style(column: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(column):
        return "number"
    return "prose" if column.astype(str).str.len().max() > 40 else "name"


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | float | np.number):
        return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{value:.3g}"
    return str(value)


def _setting(value: Any) -> str:
    return ", ".join(f"{name}: {own}" for name, own in value.items()) if isinstance(value, Mapping) else str(value)
