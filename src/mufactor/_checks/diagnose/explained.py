"""How much of the scores, the residuals or the offsets an annotation of the cells explains.

A `column` has a float or a category for each of the n checked cells, and may have gaps. Chance passes the `noise` of a
result with probability `level`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import sparse, stats

from ..._model.problem import Modality
from ..._util.grouping import mean_by
from ..._util.labels import is_number
from .checked import Checked

FEWEST_CELLS = 10
FEWEST_UNITS = 3
LEAST_FREE_FEATURES = 0.1
"""The least share of the features that count as independent."""


class Tracking(NamedTuple):
    """How far the scores follow a column, within samples."""

    each: np.ndarray
    """The column's share of each factor, (K,)."""
    together: float
    """Its share of the direction that it explains best."""
    direction: np.ndarray
    """How the scores change along that direction, (K,)."""
    noise: float


class Share(NamedTuple):
    """The mean share over one modality's features, less what chance gives on average."""

    modality: Modality
    value: float
    noise: float
    features: np.ndarray
    """Those with the largest shares first."""


class SlopeGain(NamedTuple):
    """The share of the residuals that separate slopes in each group explain, less what chance gives on average."""

    value: float
    """The mean over the features."""
    noise: float
    each: np.ndarray
    """That of each feature in `sample.features`."""


class _UnitShares(NamedTuple):
    each: np.ndarray
    """The design's share of each feature's offsets, (features,)."""
    df: int
    """The design's degrees of freedom."""
    total_df: int
    """Those of all contrasts among peers."""


def of_scores(checked: Checked, column: pd.Series) -> Tracking | None:
    """Regress the scores on a column within samples. Return `None` if it doesn't vary there."""
    known = column.notna().to_numpy()
    samples = checked.problem.hierarchy.sample_of_cell[known]
    n_free = len(samples) - len(np.unique(samples))
    if n_free < FEWEST_CELLS:
        return None
    design = _centred(_design(column[known]).toarray(), samples)
    inverse, rank = scipy.linalg.pinvh(design.T @ design, atol=1e-10 * len(design), return_rank=True)
    if rank == 0:
        return None

    n_factors = checked.fit.n_factors
    scores = _centred(checked.scores[known], samples)
    products = design.T @ scores
    total = scores.T @ scores + 1e-9 * np.eye(n_factors)
    explained = products.T @ inverse @ products
    shares, combinations = scipy.linalg.eigh(explained, total)
    best = combinations[:, -1]
    # The sign makes the column rise along the direction.
    direction = total @ best * np.sign(products[0] @ best)
    return Tracking(
        each=np.diag(explained) / np.diag(total),
        together=float(shares[-1]),
        direction=direction,
        noise=(np.sqrt(rank) + np.sqrt(n_factors) + 2) ** 2 / n_free,
    )


def of_residuals(checked: Checked, column: pd.Series, level: float) -> Iterator[Share]:
    """Regress each feature's residuals on a column, and pool the shares of each modality."""
    sample = checked.sample
    known = column.notna().to_numpy()
    design = _design(column).T.astype(np.float32)
    # Both are (the design's columns, features).
    products = design @ sample.residuals
    squares = design.power(2) @ sample.ones

    n_cells = known.astype(np.float32) @ sample.ones
    df = (squares > 0).sum(axis=0)
    explained = (products**2 / np.maximum(squares, 1e-12)).sum(axis=0)
    if not is_number(column):
        # Indicators of all levels also explain the mean.
        explained = explained - products.sum(axis=0) ** 2 / np.maximum(n_cells, 1)
        df = df - 1
    chance = df / np.maximum(n_cells * sample.free_share, 1)
    shares = explained / np.maximum(sample.squares(known), 1e-12) - chance

    is_testable = (df > 0) & (n_cells > 2 * df + FEWEST_CELLS)
    for index, modality in checked.modalities.items():
        tested = is_testable & (checked.modality_of_compared == index)
        if tested.any():
            yield Share(
                modality=modality,
                value=max(shares[tested].mean(), 0),
                noise=_pooled_limit(chance[tested], df[tested], level),
                features=sample.features[tested][np.argsort(-shares[tested])],
            )


def of_offsets(checked: Checked, column: pd.Series, of_donors: bool, level: float) -> Iterator[Share]:
    """Compare donors, or the samples of each donor. The model has their offsets independent."""
    problem = checked.problem
    hierarchy = problem.hierarchy
    features = checked.sample.features
    unit_of_sample = hierarchy.donor_of_sample if of_donors else np.arange(hierarchy.n_samples)
    unit_of_cell = unit_of_sample[hierarchy.sample_of_cell]
    sample_offsets = checked.posterior.shared.donors.sample_offsets[:, features]
    offsets = mean_by(unit_of_sample, sample_offsets, unit_of_sample.max() + 1)
    covariates = problem.design[:, problem.of_donors if of_donors else problem.of_samples]
    is_within_donors = hierarchy.has_donors and not of_donors
    peers = hierarchy.donor_of_cell if is_within_donors else np.zeros_like(hierarchy.donor_of_cell)
    # The factors have taken some of the features' freedom.
    free_features = max(1 - checked.fit.n_factors / len(features), LEAST_FREE_FEATURES)

    for index, modality in checked.modalities.items():
        cells = np.flatnonzero(column.notna() & problem.observed[:, index])
        units, first = np.unique(unit_of_cell[cells], return_index=True)
        if len(units) < FEWEST_UNITS:
            continue
        first_cells = cells[first]
        in_modality = checked.modality_of_compared == index
        shares = _among_units(
            offsets=offsets[units][:, in_modality],
            design=_design(column.iloc[first_cells]).toarray(),
            covariates=covariates[first_cells],
            peers=peers[first_cells],
        )
        if not 0 < shares.df < shares.total_df:
            continue
        n_independent = in_modality.sum() * free_features
        error_df = shares.total_df - shares.df
        limit = stats.beta.isf(level, shares.df * n_independent / 2, error_df * n_independent / 2)
        chance = shares.df / shares.total_df
        yield Share(
            modality=modality,
            value=_beyond(shares.each.mean(), chance),
            noise=_beyond(limit, chance),
            features=features[in_modality][np.argsort(-shares.each)],
        )


def of_group_slopes(checked: Checked, groups: np.ndarray, level: float) -> SlopeGain | None:
    """Regress the residuals on the scores in each group, and find what that adds to one regression for all.

    `groups` has a code for each cell, and -1 for none. Return `None` without two large enough groups.
    """
    sample = checked.sample
    groups = groups.astype(np.intp)
    group_size = np.bincount(groups + 1)[groups + 1]
    used = (groups >= 0) & (group_size > 2 * checked.fit.n_factors)
    used_groups = np.unique(groups[used])
    if len(used_groups) < 2:
        return None
    scores = _centred(checked.scores, checked.problem.hierarchy.sample_of_cell)

    def regression(cells: np.ndarray) -> np.ndarray:
        """Find each feature's explained sum of squares and its degrees of freedom, (2, features)."""
        basis = _basis(scores[cells]).astype(np.float32)
        # A slice spares a copy of the residuals.
        rows = np.s_[:] if cells.all() else cells
        squares = ((basis.T @ sample.residuals[rows]) ** 2).sum(axis=0)
        leverage = (basis**2).sum(axis=1)
        return np.stack([squares, leverage @ sample.ones[rows]])

    separately = sum(regression(used & (groups == group)) for group in used_groups)
    gain, df = separately - regression(used)
    n_cells = used.astype(np.float32) @ sample.ones
    chance = np.maximum(df, 0) / np.maximum(n_cells * sample.free_share, 1)
    shares = gain / np.maximum(sample.squares(used), 1e-12) - chance
    return SlopeGain(value=max(float(shares.mean()), 0), noise=_pooled_limit(chance, df, level), each=shares)


def _among_units(offsets: np.ndarray, design: np.ndarray, covariates: np.ndarray, peers: np.ndarray) -> _UnitShares:
    """Find the design's share of the offsets, among units with the same `peers` code. Each has a row for each unit."""
    modelled = _basis(_centred(covariates, peers))

    def unmodelled(matrix: np.ndarray) -> np.ndarray:
        centred = _centred(matrix, peers)
        return centred - modelled @ (modelled.T @ centred)

    values = _normalised_columns(unmodelled(offsets))
    # Offsets of small units are shrunk more, so every unit is given the same weight.
    values = _normalised_columns(values.T).T
    values = _normalised_columns(unmodelled(values))
    tested = _basis(unmodelled(design))
    return _UnitShares(
        each=((tested.T @ values) ** 2).sum(axis=0),
        df=tested.shape[1],
        total_df=len(peers) - len(np.unique(peers)) - modelled.shape[1],
    )


def _design(column: pd.Series) -> sparse.csr_array:
    """Encode a column as indicators, (cells, levels), or standardised, (cells, 1). A gap gets zeros."""
    if is_number(column):
        standardised = (column - column.mean()) / (column.std(ddof=0) or 1)
        return sparse.csr_array(standardised.fillna(0).to_numpy()[:, None])
    cells = np.flatnonzero(column.notna())
    levels = column.cat.codes.to_numpy()[cells]
    return sparse.csr_array((np.ones(len(cells)), (cells, levels)), shape=(len(column), len(column.cat.categories)))


def _pooled_limit(chance: np.ndarray, df: np.ndarray, level: float) -> float:
    """Find how far the mean of independent features' shares passes its expectation with probability `level`."""
    pooled_df = max(float(df.sum()), 1)
    return float(chance.mean() * (stats.chi2.isf(level, pooled_df) / pooled_df - 1))


def _beyond(share: float, chance: float) -> float:
    """Rescale a share so that chance gives zero, as for an adjusted R²."""
    return max(share - chance, 0) / (1 - chance)


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - mean_by(groups, values, groups.max() + 1)[groups]


def _basis(matrix: np.ndarray) -> np.ndarray:
    """Find orthonormal columns that span those of a matrix, (rows, rank)."""
    vectors, strengths, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors[:, strengths > 1e-8]


def _normalised_columns(values: np.ndarray) -> np.ndarray:
    """Give each column a length of one, unless it is zero."""
    norms = np.linalg.norm(values, axis=0)
    return values / np.where(norms > 1e-12, norms, np.inf)
