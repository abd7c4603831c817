"""How much of the scores, the residuals or the offsets an annotation of the cells explains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import sparse, stats

from ..._model.problem import Modality
from ..._util.grouping import mean_by
from .checked import Checked

FEWEST_CELLS = 10


class Tracking(NamedTuple):
    """Of the scores, within samples."""

    each: np.ndarray
    """The share of each factor."""
    together: float
    """The share of the direction that is explained best."""
    direction: np.ndarray
    noise: float


class Share(NamedTuple):
    """The mean share over one modality's features, less what chance gives on average."""

    modality: Modality
    value: float
    noise: float
    features: np.ndarray
    """Those with the largest shares first."""


def is_labels(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def _design(column: pd.Series) -> sparse.csr_array:
    """Encode a column as indicators, or as one standardised column. A cell without a value gets zeros."""
    if not is_labels(column):
        return sparse.csr_array(((column - column.mean()) / (column.std(ddof=0) or 1)).fillna(0).to_numpy()[:, None])
    cells, shape = np.flatnonzero(column.notna()), (len(column), len(column.cat.categories))
    return sparse.csr_array((np.ones(len(cells)), (cells, column.cat.codes.to_numpy()[cells])), shape)


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - mean_by(groups, values, groups.max() + 1)[groups]


def of_scores(checked: Checked, column: pd.Series) -> Tracking | None:
    """Return `None` if the column doesn't vary within samples."""
    known = column.notna().to_numpy()
    samples = checked.problem.hierarchy.sample_of_cell[known]
    if (n_free := len(samples) - len(np.unique(samples))) < FEWEST_CELLS:
        return None
    design, scores = _centred(_design(column[known]).toarray(), samples), _centred(checked.scores[known], samples)
    inverse, rank = scipy.linalg.pinvh(design.T @ design, atol=1e-10 * len(design), return_rank=True)
    if rank == 0:
        return None
    cross, total = design.T @ scores, scores.T @ scores + 1e-9 * np.eye(scores.shape[1])
    explained = cross.T @ inverse @ cross
    shares, directions = scipy.linalg.eigh(explained, total)
    direction = total @ directions[:, -1] * np.sign(cross[0] @ directions[:, -1])
    noise = (np.sqrt(rank) + np.sqrt(len(total)) + 2) ** 2 / n_free
    return Tracking(np.diag(explained) / np.diag(total), float(shares[-1]), direction, noise)


def of_residuals(checked: Checked, column: pd.Series, level: float) -> Iterator[Share]:
    """Chance passes a share's `noise` with probability `level`."""
    sample, known, design = checked.sample, column.notna().to_numpy(), _design(column).T.astype(np.float32)
    cross, squares = design @ sample.residuals, design.power(2) @ sample.ones
    n_cells, df = known.astype(np.float32) @ sample.ones, (squares > 0).sum(axis=0)
    between = (cross**2 / np.maximum(squares, 1e-12)).sum(axis=0)
    if is_labels(column):
        between, df = between - cross.sum(axis=0) ** 2 / np.maximum(n_cells, 1), df - 1
    chance = df / np.maximum(n_cells * sample.free_share, 1)
    shares = between / np.maximum(sample.squares(known), 1e-12) - chance
    for index, modality in checked.modalities.items():
        if (own := (checked.owner == index) & (df > 0) & (n_cells > 2 * df + FEWEST_CELLS)).any():
            noise = pooled_limit(chance[own], df[own], level)
            yield Share(modality, max(shares[own].mean(), 0), noise, sample.features[own][np.argsort(-shares[own])])


def pooled_limit(chance: np.ndarray, df: np.ndarray, level: float) -> float:
    """Find how far the mean of independent features' shares passes its expectation with probability `level`."""
    pooled = max(float(df.sum()), 1)
    return float(chance.mean() * (stats.chi2.isf(level, pooled) / pooled - 1))


def of_offsets(checked: Checked, column: pd.Series, of_donors: bool, level: float) -> Iterator[Share]:
    """Compare donors, or the samples of each donor. The model has their offsets independent."""
    problem, hierarchy, features = checked.problem, checked.problem.hierarchy, checked.sample.features
    unit_of_sample = hierarchy.donor_of_sample if of_donors else np.arange(hierarchy.n_samples)
    unit_of_cell, n_units = unit_of_sample[hierarchy.sample_of_cell], unit_of_sample.max() + 1
    offsets = mean_by(unit_of_sample, checked.posterior.shared.donors.sample_offsets[:, features], n_units)
    covariates = problem.design[:, problem.of_donors if of_donors else problem.of_samples]
    peers = hierarchy.donor_of_cell * (hierarchy.has_donors and not of_donors)
    for index, modality in checked.modalities.items():
        cells, own = np.flatnonzero(column.notna() & problem.observed[:, index]), checked.owner == index
        units, first = np.unique(unit_of_cell[cells], return_index=True)
        if len(units) < 3:
            continue
        cells = cells[first]
        design = _design(column.iloc[cells]).toarray()
        shares, df, n_free = _among_units(offsets[units][:, own], design, covariates[cells], peers[cells])
        if 0 < df < n_free:
            # The factors have taken some of the features' freedom.
            n_features, chance = own.sum() * max(1 - checked.scores.shape[1] / len(features), 0.1), df / n_free
            limit = stats.beta.isf(level, df * n_features / 2, (n_free - df) * n_features / 2)
            value, noise = (max(share - chance, 0) / (1 - chance) for share in (shares.mean(), limit))
            yield Share(modality, value, noise, features[own][np.argsort(-shares)])


def _among_units(
    values: np.ndarray, design: np.ndarray, covariates: np.ndarray, peers: np.ndarray
) -> tuple[np.ndarray, int, int]:
    """Find the design's share of each column, its degrees of freedom, and those of all contrasts among peers."""
    known = _basis(_centred(covariates, peers))

    def left(matrix: np.ndarray) -> np.ndarray:
        centred = _centred(matrix, peers)
        return centred - known @ (known.T @ centred)

    # Offsets of small units are shrunk more, so every unit is given the same weight.
    values = _unit_columns(left(_unit_columns(_unit_columns(left(values)).T).T))
    tested = _basis(left(design))
    return ((tested.T @ values) ** 2).sum(axis=0), tested.shape[1], len(peers) - len(np.unique(peers)) - known.shape[1]


def _basis(matrix: np.ndarray) -> np.ndarray:
    vectors, strengths, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors[:, strengths > 1e-8]


def _unit_columns(values: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(values, axis=0)
    return values / np.where(norms > 1e-12, norms, np.inf)


def by_own_slopes(checked: Checked, groups: np.ndarray, level: float) -> tuple[float, float, np.ndarray] | None:
    """Regress the residuals on the scores in each group, and find what that adds to one regression for all.

    Return the mean share, its limit by chance and each feature's share, or `None` without two large enough groups.
    """
    sample, groups = checked.sample, groups.astype(np.intp)
    scores = _centred(checked.scores, checked.problem.hierarchy.sample_of_cell)
    used = (groups >= 0) & (np.bincount(groups + 1)[groups + 1] > 2 * scores.shape[1])
    if len(levels := np.unique(groups[used])) < 2:
        return None

    def explained(cells: np.ndarray) -> np.ndarray:
        basis, rows = _basis(scores[cells]).astype(np.float32), np.s_[:] if cells.all() else cells
        return np.stack(
            [((basis.T @ sample.residuals[rows]) ** 2).sum(axis=0), (basis**2).sum(axis=1) @ sample.ones[rows]]
        )

    gain, df = sum(explained(used & (groups == own)) for own in levels) - explained(used)
    chance = np.maximum(df, 0) / np.maximum(used.astype(np.float32) @ sample.ones * sample.free_share, 1)
    shares = gain / np.maximum(sample.squares(used), 1e-12) - chance
    return max(float(shares.mean()), 0), pooled_limit(chance, df, level), shares
