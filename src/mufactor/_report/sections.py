"""What each section of the report says."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .. import pl
from .._scverse.classes import with_class_names
from .._scverse.diagnosis import CheckRequest, run_checks
from .._scverse.results import Result, current_results, load_result, result_names
from .._scverse.selection import load_selection
from .._scverse.stored import Stored
from .._store.keys import DIAGNOSTICS
from ..pl._features import DrawnFeatures
from ..pl._noise import BELOW_NOISE, is_below_noise
from .blocks import Block, NoteBlock, alert, figure_block, table_block

MOST_PANELS = 16
N_TOP_FEATURES = 8
FDR = 0.05
SETTINGS = (
    "donor_key",
    "sample_key",
    "layer",
    "size_factor_key",
    "covariates",
    "latent_covariates",
    "n_donor_factors",
    "residual_links",
    "noise",
    "soft_programs",
    "nonnegative",
    "rotation",
    "moderate",
)


class ReportSections:
    """The report on one stored fit."""

    def __init__(self, stored: Stored, gene_symbols: str | None, rng: int | np.random.Generator | None) -> None:
        self.stored = stored
        self.fit = stored.fit
        self.gene_symbols = gene_symbols
        self.rng = rng
        self.features = DrawnFeatures(stored, None, gene_symbols)

    def summary(self) -> str:
        fit = self.fit
        n_cells = len(self.stored.cells)
        noun = "factor" if fit.n_factors == 1 else "factors"
        factors = f"{fit.n_factors} {noun} of {len(fit.features):,} features"
        if self.stored.is_projection:
            return f"{n_cells:,} cells, projected onto {factors} that were fitted to other cells."
        text = f"{factors}, fitted to {fit.n_cells:,} cells"
        if fit.has_samples:
            text += f" in {len(fit.effects.sample_sizes):,} samples"
        if fit.has_donors:
            text += f" from {len(fit.donors):,} donors"
        text += "."
        if n_cells != fit.n_cells:
            text += f" This object holds {n_cells:,} of those cells."
        return text

    def by_heading(self) -> dict[str, list[Block]]:
        """Make the sections that have something to show."""
        sections = {
            "Design": list(self._design()),
            "Factors": list(self._factors()),
            "Checks": list(self._checks()),
            "Number of factors": list(self._selections()),
            "Tests": list(self._each_result("associate", self._test)),
            "Invariance": list(self._each_result("invariance", self._invariance)),
            "Latent classes": list(self._latent_classes()),
        }
        return {heading: blocks for heading, blocks in sections.items() if blocks}

    def _design(self) -> Iterator[Block]:
        if not self.fit.converged:
            yield alert("The fit did not converge, so all that follows is provisional. Raise max_iter.")
        yield table_block("Modalities", self._modalities())
        yield table_block("The fit", self._settings())
        yield self._figure(pl.overview, "Which cells have which modalities. Grey is missing.")

    def _modalities(self) -> pd.DataFrame:
        modalities = self.fit.schema.modalities
        columns = {
            "modality": self.fit.modality_names,
            "likelihood": [modality.likelihood for modality in modalities],
            "cells": self.stored.observed.sum(axis=0),
            "features fitted": [len(modality.fitted) for modality in modalities],
            "features in all": [len(modality.names) for modality in modalities],
        }
        return pd.DataFrame(columns)

    def _settings(self) -> pd.DataFrame:
        params = self.stored.fields.get("params")
        settings = {name: _setting(params[name]) for name in SETTINGS if name in params}
        if self.fit.options.nonnegative:
            settings.pop("rotation", None)  # It has no effect on these programs.
        settings[self.fit.objective_name] = f"{self.fit.log_likelihood:,.1f}"
        settings["steps"] = str(self.fit.n_steps)
        rows = [(name, text) for name, text in settings.items() if text]
        return pd.DataFrame(rows, columns=["setting", "value"])

    def _factors(self) -> Iterator[Block]:
        names = self.stored.factor_names
        caption = "The largest standardised loadings. (−) marks a negative one"
        yield table_block(caption, self._factor_table(), fold=False)
        yield self._figure(pl.variance_explained, "The share of each modality's variance that each term accounts for.")
        caption = "Each factor's top features, on all factors."
        yield self._figure(pl.loadings_heatmap, caption, gene_symbols=self.gene_symbols)
        for start in range(0, len(names), MOST_PANELS):
            some = names[start : start + MOST_PANELS]
            yield self._figure(pl.loadings, "Top loadings.", factors=some, gene_symbols=self.gene_symbols)
        if len(names) > 1:
            yield self._figure(pl.factor_correlation, "Correlations between the scores.")
        yield self._figure(pl.covariate_association, "Factors against obs columns, one at a time. This is no test.")
        if {"X_umap", "umap"} & set(self.stored.container.data.obsm):
            yield self._figure(pl.embedding, "The UMAP, coloured by the first factors.", factors=names[:MOST_PANELS])
        yield from self._each_result("uncertainty", self._stability)

    def _factor_table(self) -> pd.DataFrame:
        """List each factor's top features, whether it is noise, and its latest stability if that has been measured."""
        top_features = [self._top_features(factor) for factor in range(self.fit.n_factors)]
        table = pd.DataFrame({"factor": self.stored.factor_names, "top features": top_features})
        is_noise = is_below_noise(self.fit)
        if is_noise.any():
            table[BELOW_NOISE] = is_noise
        names = current_results(self.stored, "uncertainty")
        if not names:
            return table
        stability = load_result(self.stored, "uncertainty", names[-1]).value["stability"]
        return table.join(stability[["stability", "stable"]], on="factor")

    def _top_features(self, factor: int) -> str:
        texts = []
        for feature in self.features.top(factor, N_TOP_FEATURES):
            name = self.features.labels[feature]
            is_negative = self.features.loadings[factor, feature] < 0
            texts.append(f"{name} (−)" if is_negative else str(name))
        return ", ".join(texts)

    def _stability(self, name: str, _: Result) -> Iterator[Block]:
        yield self._figure(pl.stability, "How well each factor would repeat in other donors.", key_added=name)

    def _checks(self) -> Iterator[Block]:
        yield from self._each_result("diagnose", self._stored_checks)
        if not current_results(self.stored, "diagnose"):
            yield from self._new_checks()
        caption = "If the model is right, residuals follow the grey lines."
        yield self._figure(pl.diagnostics, caption, gene_symbols=self.gene_symbols, rng=self.rng)
        yield from self._each_result("predictive_check", self._predictive_check)

    def _stored_checks(self, name: str, result: Result) -> Iterator[Block]:
        yield _checks_block(result.value)
        caption = "Correlations that the factors leave."
        yield self._figure(pl.residual_correlation, caption, gene_symbols=self.gene_symbols, key_added=name)

    def _new_checks(self) -> Iterator[Block]:
        try:
            results = run_checks(self.stored, CheckRequest(gene_symbols=self.gene_symbols, rng=self.rng))
        except ValueError as error:
            yield alert(f"The checks can't be run. {error}")
            return
        if result_names(self.stored, "diagnose"):
            yield NoteBlock("The checks below were computed for this report, from this object's cells.")
        yield _checks_block(results[DIAGNOSTICS])

    def _predictive_check(self, name: str, _: Result) -> Iterator[Block]:
        caption = "Statistics of the data against simulations from the fit."
        yield self._figure(pl.predictive_check, caption, key_added=name)

    def _selections(self) -> Iterator[Block]:
        """Show every comparison of numbers of factors. They belong to the data, and stand in `uns` beside the fit."""
        for name in self.stored.container.data.uns:
            try:
                table = load_selection(self.stored.container, name)
            except KeyError:  # This entry is something else.
                continue
            except ValueError as error:
                yield alert(str(error))
                continue
            if name != self.stored.keys.selection:
                yield NoteBlock(f"Stored as {name!r}.")
            yield self._figure(pl.n_factors, "The candidates by each criterion.", key_added=name)
            candidates = table.drop(columns=["note", "n_cells"], errors="ignore").reset_index()
            yield table_block("Candidates", candidates, marked=table["recommended"])

    def _test(self, name: str, result: Result) -> Iterator[Block]:
        yield from _test_blocks(result.value, "factors")
        estimated = result.value["table"].dropna(subset="estimate")
        n_panels = len(estimated.filter(["term", "group"]).drop_duplicates())
        if 0 < n_panels <= MOST_PANELS:
            yield self._figure(pl.associations, "Estimates and 95% intervals.", key_added=name)

    def _invariance(self, name: str, result: Result) -> Iterator[Block]:
        caption = f"Features that behave differently between the groups of {result.value['groupby']}."
        yield self._figure(pl.invariance, caption, gene_symbols=self.gene_symbols, key_added=name)
        for kind in ("loadings", "intercepts", "residual_variances"):
            table = result.value[kind].set_axis(self.features.labels.rename("feature")).reset_index()
            flagged = table[table["flagged"]].sort_values("pvalue").drop(columns="flagged")
            yield table_block(f"{len(flagged):,} features flagged for their {kind.replace('_', ' ')}", flagged)

    def _latent_classes(self) -> Iterator[Block]:
        yield from self._each_result("latent_classes", self._classes)
        yield from self._each_result("associate_composition", self._composition_test)

    def _classes(self, name: str, _: Result) -> Iterator[Block]:
        yield self._figure(pl.class_profiles, "Each class's mean on the factors.", key_added=name)
        if self.fit.has_donors:
            yield self._figure(pl.composition, "Each donor's shares of the classes.", key_added=name)

    def _composition_test(self, name: str, result: Result) -> Iterator[Block]:
        """Show a test of proportions, with the names that the classes have now."""
        table = result.value["table"]
        try:
            table = with_class_names(self.stored, result)
        except (KeyError, ValueError) as error:
            yield alert(f"The classes in {name!r} have the names that they were tested under. {error.args[0]}")
        yield from _test_blocks({**result.value, "table": table}, "classes")

    def _each_result(self, tool: str, blocks_of: Callable[[str, Result], Iterator[Block]]) -> Iterator[Block]:
        """Show each of a tool's stored results, or why it isn't one of these cells."""
        names = result_names(self.stored, tool)
        for name in names:
            try:
                result = load_result(self.stored, tool, name)
            except ValueError as error:
                yield alert(str(error))
                continue
            if len(names) > 1:
                yield NoteBlock(f"Stored as {name!r}.")
            yield from blocks_of(name, result)

    def _figure(self, plot: Callable[..., Any], caption: str, **options: Any) -> Block:
        """Draw a plot of this fit, or say why it can't be drawn."""
        try:
            figure = plot(self.stored.container.data, **options, key=self.stored.keys.uns, return_fig=True)
        except (KeyError, ValueError) as error:
            return alert(f"mf.pl.{plot.__name__} is left out. {error.args[0]}")
        return figure_block(figure, caption, plot.__name__)


def _checks_block(checks: pd.DataFrame) -> Block:
    table = checks.reset_index()
    cases = {"flagged": table["flagged"], "not run": table["value"].isna(), "low power": table["low_power"]}
    table["result"] = np.select(list(cases.values()), list(cases), default="passed")
    caption = "A check is flagged when a discrepancy is both large enough to matter and beyond chance"
    columns = ["check", "result", "value", "threshold", "statistic", "advice"]
    return table_block(caption, table[columns], marked=table["flagged"])


def _test_blocks(test: Mapping[str, Any], subject: str) -> Iterator[Block]:
    """Show a test's tables. What all rows share is said once."""
    table = test["table"].drop(columns="top_features", errors="ignore")
    facts = [f"Formula: {test['formula']}", f"method: {test['method']}"]
    for column in ("design", "unit", "scale", "n_donors"):
        if column in table and table[column].nunique() == 1:
            facts.append(f"{column}: {table[column].iloc[0]}")
            table = table.drop(columns=column)
    yield NoteBlock(f"Donors are the replicates. {'; '.join(facts)}.")
    if "includes_composition" in table:
        if table["includes_composition"].any():
            yield NoteBlock("Without groupby, a contrast includes differences in the proportions of cell types.")
        table = table.drop(columns="includes_composition")
    yield table_block(f"One test over all {subject}", test["overall"])
    table = table.sort_values("pvalue", kind="stable")
    yield table_block(f"The {subject}, by p-value. Marked rows have q < {FDR}", table, marked=table["qvalue"] < FDR)
    if len(test.get("skipped", ())):
        yield table_block("Not tested", test["skipped"])


def _setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{modality}: {setting}" for modality, setting in value.items())
    return str(value)
