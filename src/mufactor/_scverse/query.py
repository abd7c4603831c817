"""Match a query with a fit, and notice one whose different preprocessing would give plausible wrong scores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .._data import matrices
from .._data.blocks import Blocks
from .._data.inputs import SINGLE, Aligned
from .._data.source import Block
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._prepare.features import match_features
from .._prepare.schema import Schema
from .._util.messages import listing, logger, unknown
from .._util.subsample import pick
from .container import Container
from .reading import check_var_column, feature_names
from .stored import Stored

LARGEST_DEPTH_RATIO, LARGEST_RESIDUAL = 1.25, 5.0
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
    namings = reference.features(), fit.features

    def find(name: str, query_name: str) -> Match:
        available = feature_names(query.modality(query_name), gene_symbols)
        fitted = fit.schema.modalities[fit.features.modality_index(name)].fitted
        matches = []
        for naming in namings:
            columns = match_features(naming.input_names[naming.inputs_of(name)], available, query_name, name)
            matches.append(Match(query_name, columns, float(np.mean(columns[fitted] >= 0))))
        # The reference's current names win, unless the query has more of those from the time of the fit.
        return max(matches, key=lambda found: found.share)

    common = [name for name in fit.modality_names if query.is_multimodal and name in query.modalities]
    matched = {name: find(name, name) for name in common} or _only_modality(fit.modality_names, query, chosen, find)
    for name, found in matched.items():
        n_fitted = len(fit.schema.modalities[fit.features.modality_index(name)].fitted)
        logger.info("%s: the query has %d of %d fitted features.", name, round(found.share * n_fitted), n_fitted)
    return matched


def _only_modality(
    names: list[str], query: Container, chosen: str | None, find: Callable[[str, str], Match]
) -> dict[str, Match]:
    """Pair one of the model's modalities with one of the query's, where only one side has names for them."""
    if query.is_multimodal and len(names) > 1:
        raise ValueError(f"The query has none of the modalities {listing(names)}. Rename its own.")
    if query.is_multimodal:
        pairs = {query_name: (names[0], query_name) for query_name in query.modalities}
    else:
        pairs = {name: (name, SINGLE) for name in names}
    if chosen is not None and chosen not in pairs:
        raise KeyError(unknown("modality", chosen, pairs))
    candidates = [(pair[0], find(*pair)) for label, pair in pairs.items() if chosen in (None, label)]
    name, best = max(candidates, key=lambda candidate: candidate[1].share)
    if sum(found.share > best.share / 2 for _, found in candidates) > 1:
        raise ValueError("The features could belong to more than one modality. Say which with `modality=`.")
    return {name: best}


def target_sums(inputs: Mapping[str, Aligned]) -> dict[str, float]:
    """Find the `target_sum` of each modality that is `log1p` of normalised counts, from a few of its cells."""
    found = {}
    for name, aligned in inputs.items():
        cells, source = np.flatnonzero(aligned.rows >= 0)[:16], aligned.source(np.arange(aligned.matrix.shape[1]))
        totals = np.concatenate(Blocks([source], cells).total(_unlogged_totals)) if len(cells) else np.zeros(0)
        if len(totals := totals[totals > 0]) > 2 and np.ptp(totals) < 1e-3 * totals[0] < 1e6:
            found[name] = float(totals[0])
    return found


def check_query(
    schema: Schema, fitted_sums: Mapping[str, float], inputs: Mapping[str, Aligned], posterior: Posterior
) -> None:
    """Refuse another kind of values, another `target_sum`, or values far outside what the model expects."""
    problem, kinds = posterior.problem, {modality.name: modality.kind for modality in schema.modalities}
    for modality, observed in zip(problem.modalities, problem.observed.T, strict=True):
        if observed.sum() >= 10 and modality.kind != kinds[modality.name]:
            raise ValueError(
                f"Modality {modality.name!r} was fitted to {kinds[modality.name]}, "
                f"but the query has {modality.kind}. {_REMEDY}"
            )
    for name, total in target_sums(inputs).items():
        if abs(np.log(total / fitted_sums.get(name, total))) > np.log(LARGEST_DEPTH_RATIO):
            raise ValueError(
                f"Modality {name!r} was fitted after `normalize_total(target_sum={fitted_sums[name]:.6g})`, "
                f"but the query's cells sum to {total:.6g}. {_REMEDY}"
            )
    few = pick(np.arange(problem.n_cells), 64, rng=None)
    for modality, sizes in zip(problem.modalities, np.hstack(posterior.total(_residual_sizes, few)), strict=True):
        if (sizes > LARGEST_RESIDUAL).sum() > (sizes > 0).sum() / 2:
            raise ValueError(f"The values of modality {modality.name!r} are far outside the fitted range. {_REMEDY}")


def _unlogged_totals(block: Block) -> list[np.ndarray]:
    return [np.expm1(np.minimum(matrices.to_dense(block[0].matrix), 50), dtype=np.float64).sum(axis=1)]


def _residual_sizes(predictions: list[Prediction]) -> list[np.ndarray]:
    """Find each cell's root mean squared residual in each modality, or zero."""
    sizes = []
    for prediction in predictions:
        residuals = prediction.residuals()
        n_values = np.maximum(np.isfinite(residuals).sum(axis=1), 1)
        sizes.append(np.sqrt(np.nansum(residuals**2, axis=1) / n_values))
    return [np.stack(sizes)]
