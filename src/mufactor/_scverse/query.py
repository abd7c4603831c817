"""Match a query with a fit, and notice one whose different preprocessing would give plausible wrong scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._data import matrices
from .._data.blocks import Blocks
from .._data.inputs import SINGLE, Aligned
from .._data.source import Block
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._prepare.features import Features, match_features
from .._prepare.schema import Schema
from .._util.messages import listing, logger, unknown
from .._util.subsample import pick
from .container import Container
from .reading import check_var_column, feature_names
from .stored import Stored

LARGEST_DEPTH_RATIO = 1.25
LARGEST_RESIDUAL = 5.0
FEWEST_CELLS_FOR_KIND = 10
"""Fewer cells can look like another kind of values by chance."""
N_CELLS_FOR_RESIDUALS = 64
N_CELLS_FOR_SUMS = 16
FEWEST_CELLS_FOR_SUMS = 3
SUM_TOLERANCE = 1e-3
"""How far the totals of normalised cells may differ, relative to their size."""
LARGEST_SUM = 1e9
"""A larger total comes from values that aren't logarithms."""
LARGEST_LOG = 50
"""Values are cut off here, so that `expm1` can't overflow."""
_REMEDY = "Preprocess the query as the reference was, or pass `check_values=False` if it is."


class Match(NamedTuple):
    """Where one of the model's modalities is in the query."""

    modality: str
    columns: np.ndarray
    """The query's column for each input feature, or -1."""
    share: float
    """Of the fitted features that it has."""


def match_query(reference: Stored, query: Container, chosen: str | None, gene_symbols: str | None) -> dict[str, Match]:
    """Find the model's modalities and features in a query. `chosen` names the modality that an AnnData stands for."""
    check_var_column(query, gene_symbols)
    fit = reference.fit
    matcher = _Matcher(
        schema=fit.schema,
        namings=[reference.features(), fit.features],
        query=query,
        gene_symbols=gene_symbols,
    )
    common = [name for name in fit.modality_names if query.is_multimodal and name in query.modalities]
    matched = {name: matcher.match(name, name) for name in common}
    if not matched:
        matched = _only_modality(matcher, chosen)
    for name, found in matched.items():
        n_fitted = len(matcher.fitted_columns(name))
        logger.info("%s: the query has %d of %d fitted features.", name, round(found.share * n_fitted), n_fitted)
    return matched


class _Matcher(NamedTuple):
    """Finds the model's features in a query."""

    schema: Schema
    namings: list[Features]
    """The reference's current names, which win a tie, and those from the time of the fit."""
    query: Container
    gene_symbols: str | None

    def fitted_columns(self, name: str) -> np.ndarray:
        """Find a modality's fitted features among its input features."""
        return self.schema.modalities[self.schema.features.modality_index(name)].fitted

    def match(self, name: str, query_name: str) -> Match:
        """Match one of the model's modalities with one of the query's, by the naming that finds most."""
        available = feature_names(self.query.modality(query_name), self.gene_symbols)
        matches = []
        for naming in self.namings:
            wanted = naming.input_names[naming.inputs_of(name)]
            columns = match_features(wanted, available, query_name, name)
            is_found = columns[self.fitted_columns(name)] >= 0
            matches.append(Match(modality=query_name, columns=columns, share=float(is_found.mean())))
        return max(matches, key=lambda found: found.share)


def _only_modality(matcher: _Matcher, chosen: str | None) -> dict[str, Match]:
    """Pair one of the model's modalities with one of the query's, where only one side has names for them."""
    names = matcher.schema.names
    query = matcher.query
    if query.is_multimodal and len(names) > 1:
        raise ValueError(f"The query has none of the modalities {listing(names)}. Rename its own.")
    choices = list(query.modalities) if query.is_multimodal else names
    if chosen is not None:
        if chosen not in choices:
            raise KeyError(unknown("modality", chosen, choices))
        choices = [chosen]

    if query.is_multimodal:
        matches = {choice: matcher.match(names[0], choice) for choice in choices}
    else:
        matches = {choice: matcher.match(choice, SINGLE) for choice in choices}
    best = max(matches, key=lambda choice: matches[choice].share)
    n_plausible = sum(found.share > matches[best].share / 2 for found in matches.values())
    if n_plausible > 1:
        raise ValueError("The features could belong to more than one modality. Say which with `modality=`.")
    name = names[0] if query.is_multimodal else best
    return {name: matches[best]}


def target_sums(inputs: Mapping[str, Aligned]) -> dict[str, float]:
    """Find the `target_sum` of each modality that is `log1p` of normalised counts, from a few of its cells."""
    found = {}
    for name, aligned in inputs.items():
        cells = np.flatnonzero(aligned.rows >= 0)[:N_CELLS_FOR_SUMS]
        if len(cells) < FEWEST_CELLS_FOR_SUMS:
            continue
        source = aligned.source(np.arange(aligned.matrix.shape[1]))
        totals = np.concatenate(Blocks([source], cells).total(_unlogged_totals))
        totals = totals[totals > 0]
        if len(totals) < FEWEST_CELLS_FOR_SUMS:
            continue
        if np.ptp(totals) < SUM_TOLERANCE * totals[0] and totals[0] < LARGEST_SUM:
            found[name] = float(totals[0])
    return found


def check_query(
    schema: Schema, fitted_sums: Mapping[str, float], inputs: Mapping[str, Aligned], posterior: Posterior
) -> None:
    """Refuse another kind of values, another `target_sum`, or values far outside what the model expects."""
    _check_kinds(schema, posterior.problem)
    _check_target_sums(fitted_sums, inputs)
    _check_range(posterior)


def _check_kinds(schema: Schema, problem: Problem) -> None:
    fitted_kinds = {modality.name: modality.kind for modality in schema.modalities}
    for modality, observed in zip(problem.modalities, problem.observed.T, strict=True):
        if observed.sum() >= FEWEST_CELLS_FOR_KIND and modality.kind != fitted_kinds[modality.name]:
            raise ValueError(
                f"Modality {modality.name!r} was fitted to {fitted_kinds[modality.name]}, "
                f"but the query has {modality.kind}. {_REMEDY}"
            )


def _check_target_sums(fitted_sums: Mapping[str, float], inputs: Mapping[str, Aligned]) -> None:
    for name, total in target_sums(inputs).items():
        if name in fitted_sums and abs(np.log(total / fitted_sums[name])) > np.log(LARGEST_DEPTH_RATIO):
            raise ValueError(
                f"Modality {name!r} was fitted after `normalize_total(target_sum={fitted_sums[name]:.6g})`, "
                f"but the query's cells sum to {total:.6g}. {_REMEDY}"
            )


def _check_range(posterior: Posterior) -> None:
    """Refuse a modality in which most cells have huge residuals."""
    problem = posterior.problem
    cells = pick(np.arange(problem.n_cells), N_CELLS_FOR_RESIDUALS, rng=None)
    residual_sizes = np.hstack(posterior.total(_residual_sizes, cells))
    for modality, sizes in zip(problem.modalities, residual_sizes, strict=True):
        n_observed = (sizes > 0).sum()
        if (sizes > LARGEST_RESIDUAL).sum() > n_observed / 2:
            raise ValueError(f"The values of modality {modality.name!r} are far outside the fitted range. {_REMEDY}")


def _unlogged_totals(block: Block) -> list[np.ndarray]:
    logs = np.minimum(matrices.to_dense(block[0].matrix), LARGEST_LOG)
    return [np.expm1(logs, dtype=np.float64).sum(axis=1)]


def _residual_sizes(predictions: list[Prediction]) -> list[np.ndarray]:
    """Find each cell's root mean squared residual in each modality, or zero, (modalities, cells)."""
    sizes = []
    for prediction in predictions:
        residuals = prediction.residuals()
        n_values = np.maximum(np.isfinite(residuals).sum(axis=1), 1)
        sizes.append(np.sqrt(np.nansum(residuals**2, axis=1) / n_values))
    return [np.stack(sizes)]
