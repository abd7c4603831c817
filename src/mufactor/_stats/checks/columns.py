"""`depth` and `unit_dependence`: annotations of the cells that show in the scores, residuals or offsets."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import sparse, stats

from ..._model.hierarchy import constant_within, mean_by
from ..residual_structure import FALSE_ALARMS
from .checked import Checked, within
from .finding import Finding

FEWEST_CELLS = 10


def depth(checked: Checked, measures: pd.DataFrame) -> Iterator[Finding]:
    """Compare the scores with the log of each measure of depth, within samples."""
    candidates = [(values, f"{name!r}", _depth_remedy(values)) for name, values in measures.items()]
    n_found = 0
    for values, described, remedy in [*candidates, *_own_depths(checked)]:
        column = np.log(values.where(values > 0)) if _needs_log(values) else values
        if (tracking := _tracking(checked, column)) is None:
            continue
        n_found += 1
        (each, together, _), noise = tracking
        best, finding = (
            int(each.argmax()),
            Finding("depth", "", "", noise=noise, remedy=remedy, column=column.rename(described)),
        )
        seen = f"{checked.factor_names[best]!r} tracks {described} (R² = {each[best]:.2f})."
        yield replace(
            finding,
            part=f"{described}: one factor",
            statistic=f"R² of a factor with {described}",
            value=each[best],
            size=0.5,
            observation=seen,
        )
        if each[best] <= 0.5:
            yield replace(
                finding,
                part=f"{described}: all factors",
                statistic=f"R² of all factors with {described}",
                value=together,
                size=0.8,
                observation=f"Together the factors track {described} (R² = {together:.2f}).",
            )
    if not n_found:
        reason = "no measure of depth was found. Name an `obs` column in `depth_key`."
        yield Finding("depth", "one factor", "R² of a factor with depth", observation=reason)


def _needs_log(values: pd.Series) -> bool:
    return "log" not in str(values.name).lower() and not (values < 0).any()


def _depth_remedy(values: pd.Series) -> str:
    term = f"np.log{'1p' * bool((values == 0).any())}({_quoted(values)})" if _needs_log(values) else _quoted(values)
    return f'Unless cell size is the biology of interest, add `covariates="~ {term}"`.'


def _quoted(values: pd.Series) -> str:
    return str(values.name) if str(values.name).isidentifier() else f"`{values.name}`"


def _own_depths(checked: Checked) -> Iterator[tuple[pd.Series, str, str]]:
    """Take what the data say of depth: size factors, or else totals of counts, or else how many features are seen."""
    problem, cells = checked.problem, checked.sample.of_cells
    recorded = 'Record depth with `sc.pp.calculate_qc_metrics`, and add `covariates="~ np.log(n_genes_by_counts)"`.'
    for index, modality in checked.modalities.items():
        has_it, log_size = problem.observed[:, index], problem.log_size[:, index]
        if np.ptp(log_size[has_it]) > 0:
            yield pd.Series(np.exp(log_size)).where(has_it), f"the size factors{within(modality)}", recorded
        elif modality.family.discrete:
            totals = pd.Series(cells.total[:, index]).where(has_it)
            # Totals follow any factor. They stand for depth only if nearly every feature rises with them.
            tracking = _tracking(checked, np.log(totals.where(totals > 0)))
            loadings = checked.posterior.parameters.loadings[modality.features, : checked.scores.shape[1]]
            if tracking is not None and np.mean(loadings @ tracking[0][2] > 0) >= 0.95:
                yield totals, f"the total counts{within(modality)}", "Use size factors: see `size_factor_key`."
        elif modality.family.name != "censored" and cells.detected[:, index].sum() < 0.95 * cells.count[:, index].sum():
            detected = pd.Series(cells.detected[:, index]).where(has_it)
            yield detected, f"the number of features detected{within(modality)}", recorded


def _design(column: pd.Series) -> tuple[np.ndarray, sparse.csr_array]:
    """Find the cells that have a value, and encode them as one column or as indicators."""
    known = column.notna().to_numpy()
    if not isinstance(column.dtype, pd.CategoricalDtype):
        values = column.to_numpy(dtype=float)[known]
        return known, sparse.csr_array((values - values.mean() if len(values) else values)[:, None])
    levels, codes = np.unique(column.cat.codes[known], return_inverse=True)
    return known, sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)), (len(codes), len(levels)))


def _tracking(checked: Checked, column: pd.Series) -> tuple[tuple[np.ndarray, float, np.ndarray], float] | None:
    """Find the column's share of each factor within samples, its share of the best direction, and that direction.

    Also find the share that chance reaches. Return `None` if the column doesn't vary within samples.
    """
    known, design = _design(column)
    levels, samples = np.unique(checked.problem.hierarchy.sample_of_cell[known], return_inverse=True)
    n_free = known.sum() - len(levels)
    if n_free < FEWEST_CELLS:
        return None
    design, scores = (
        own - mean_by(samples, own, len(levels))[samples] for own in (design.toarray(), checked.scores[known])
    )
    inverse, rank = scipy.linalg.pinvh(design.T @ design, atol=1e-12 * len(design), return_rank=True)
    if rank == 0:
        return None
    cross, total = design.T @ scores, scores.T @ scores + 1e-9 * np.eye(scores.shape[1])
    explained = cross.T @ inverse @ cross
    shares, directions = scipy.linalg.eigh(explained, total)
    direction = total @ directions[:, -1] * np.sign(cross[0] @ directions[:, -1])
    noise = (np.sqrt(rank) + np.sqrt(len(total)) + 2) ** 2 / n_free
    return (np.diag(explained) / np.diag(total), float(shares[-1]), direction), noise


def unit_dependence(checked: Checked, columns: pd.DataFrame, technical: Collection[str]) -> Iterator[Finding]:
    """Test each column at the level where it varies: on cells' residuals, or on samples' or donors' offsets."""
    hierarchy, findings = checked.problem.hierarchy, []
    level = FALSE_ALARMS / max(columns.shape[1] * len(checked.modalities), 1)
    for name, column in columns.items():
        known, is_number = column.notna().to_numpy(), not isinstance(column.dtype, pd.CategoricalDtype)
        codes = pd.factorize(column)[0][known, None]
        tested = column.rank(pct=True) if is_number else column
        if not constant_within(hierarchy.sample_of_cell[known], codes, hierarchy.n_samples)[0]:
            own = [*_in_residuals(checked, tested, level), *(_in_scores(checked, tested) if name in technical else ())]
        else:
            of_donors = constant_within(hierarchy.donor_of_cell[known], codes, hierarchy.n_donors)[0]
            own = list(_in_offsets(checked, tested, bool(of_donors and hierarchy.has_donors), level))
        findings += [replace(finding, column=column.rename(repr(name))) for finding in own]
    reason = "`obs` has no column that the model lacks. Name any in `obs_keys`."
    yield from findings or [
        Finding("unit_dependence", "residuals", "a column's share of the residuals", observation=reason)
    ]


def _remedy(checked: Checked, column: pd.Series) -> str:
    name, hierarchy = column.name, checked.problem.hierarchy
    remedy = f'If {name!r} is technical, add `covariates="~ {_quoted(column)}"`.'
    if isinstance(column.dtype, pd.CategoricalDtype) and not hierarchy.has_samples:
        unit = "sample" if hierarchy.has_donors else "donor"
        remedy += f" If it marks {unit}s, use `{unit}_key={name!r}`."
    return f"{remedy} If it is biology, such as cell type, raise `n_factors`."


def _in_residuals(checked: Checked, column: pd.Series, level: float) -> Iterator[Finding]:
    sample, (known, design) = checked.sample, _design(column)
    owner = checked.problem.modality_of_feature[sample.features]
    weights = sparse.csr_array(design.T @ sparse.eye_array(len(known), format="csr")[known], dtype=np.float32)
    cross, squares = weights @ sample.residuals, weights.power(2) @ sample.ones
    n_cells = known.astype(np.float32) @ sample.ones
    total = np.maximum(sample.squares(known), 1e-12)
    between = (cross**2 / np.maximum(squares, 1e-12)).sum(axis=0)
    df = (squares > 0).sum(axis=0)
    if isinstance(column.dtype, pd.CategoricalDtype):
        between, df = between - cross.sum(axis=0) ** 2 / np.maximum(n_cells, 1), df - 1
    # With few cells in each sample, the offsets take up part of each residual and leave the rest noisier.
    chance = df / np.maximum(n_cells * sample.free_share, 1)
    for index, modality in checked.modalities.items():
        own = (owner == index) & (df > 0) & (n_cells > 2 * df + FEWEST_CELLS)
        if own.any():
            share, pooled = between[own] / total[own] - chance[own], df[own].sum()
            worst = sample.features[own][np.argsort(-share)[:3]]
            yield Finding(
                "unit_dependence",
                f"{column.name}: residuals{within(modality)}",
                f"the share of {column.name!r} in the residuals{within(modality)}",
                max(share.mean(), 0),
                0.01,
                chance[own].mean() * (stats.chi2.isf(level, pooled) / pooled - 1),
                f"{column.name!r} explains {share.mean():.1%} of the residuals{within(modality)}, "
                f"most of all in {checked.names(worst)}.",
                _remedy(checked, column),
            )


def _in_scores(checked: Checked, column: pd.Series) -> Iterator[Finding]:
    """A factor can take a batch up, and then the residuals show nothing."""
    if (tracking := _tracking(checked, column)) is not None:
        (each, together, _), noise = tracking
        yield Finding(
            "unit_dependence",
            f"{column.name}: scores",
            f"the share of {column.name!r} in a direction of the scores",
            together,
            0.5,
            noise,
            f"The factors track {column.name!r} (R² = {together:.2f}), most of all {checked.factor_names[each.argmax()]!r}.",
            _remedy(checked, column),
        )


def _in_offsets(checked: Checked, column: pd.Series, of_donors: bool, level: float) -> Iterator[Finding]:
    """Offsets take up whatever is constant in a sample, and the model has them independent."""
    problem, hierarchy, kind = checked.problem, checked.problem.hierarchy, "donor" if of_donors else "sample"
    unit_of_sample = hierarchy.donor_of_sample if of_donors else np.arange(hierarchy.n_samples)
    unit_of_cell, n_units = unit_of_sample[hierarchy.sample_of_cell], unit_of_sample.max() + 1
    offsets = mean_by(
        unit_of_sample, checked.posterior.shared.donors.sample_offsets[:, checked.sample.features], n_units
    )
    nuisance = problem.design[:, constant_within(unit_of_cell, problem.design, n_units)]
    owner = problem.modality_of_feature[checked.sample.features]
    for index, modality in checked.modalities.items():
        cells = np.flatnonzero(column.notna() & problem.observed[:, index])
        units, first = np.unique(unit_of_cell[cells], return_index=True)
        if len(units) < 3:
            continue
        known = nuisance[cells[first]]
        if not of_donors and hierarchy.has_donors:
            known = np.hstack([known, pd.get_dummies(hierarchy.donor_of_sample[units]).to_numpy(dtype=float)])
        basis = scipy.linalg.orth(known)
        design, values = _design(column.iloc[cells[first]])[1].toarray(), offsets[units][:, owner == index]
        design, values = (own - basis @ (basis.T @ own) for own in (design / max(np.abs(design).max(), 1e-12), values))
        left, strengths, _ = np.linalg.svd(design, full_matrices=False)
        tested, n_free = left[:, strengths > 1e-8], len(units) - basis.shape[1]
        if not 0 < tested.shape[1] < n_free:
            continue
        # Offsets of small units are shrunk more, so every unit is given the same weight.
        values = _unit_columns(_unit_columns(values).T).T
        values = _unit_columns(values - basis @ (basis.T @ values))
        chance = tested.shape[1] / n_free
        share = (((tested.T @ values) ** 2).sum(axis=0).mean() - chance) / (1 - chance)
        n_features = values.shape[1] * max(1 - checked.scores.shape[1] / len(owner), 0.1)
        pooled = tested.shape[1] * n_features, (n_free - tested.shape[1]) * n_features
        yield Finding(
            "unit_dependence",
            f"{column.name}: {kind} offsets{within(modality)}",
            f"the share of {column.name!r} in the {kind}s' offsets{within(modality)}",
            max(share, 0),
            0.1,
            (stats.beta.isf(level, pooled[0] / 2, pooled[1] / 2) - chance) / (1 - chance),
            f"{column.name!r} explains {share:.0%} of the {kind}s' offsets{within(modality)}.",
            f'If {column.name!r} is technical, add `covariates="~ {_quoted(column)}"`, and put it in the formula of '
            "`mf.tl.associate`. If it is a condition under study, this is its effect beside the factors.",
        )


def _unit_columns(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=0), 1e-300)
