"""Which features a soft program adds to its set, and which it drops.

Loadings are standardised, (p, K), with P programs first and then F free factors that correlate with nothing.
"""

from __future__ import annotations

import numpy as np

from .._util import linalg
from .rotation.processes import OVERLAP_RIDGE

SAME_PROCESS = 0.75
"""Free factors that explain this share of a program's variance hold the rest of its process, and not another one."""
STANDARD_ERRORS_TO_STAY = 2.5
STANDARD_ERRORS_TO_JOIN = 4.0
SHARE_TO_STAY = 0.05
SHARE_TO_JOIN = 0.1
"""Of the upper quartile of the listed features' loadings. With many cells, nearly every loading is significant."""
LARGEST_INFLATION = 4.0
"""Of a loading's variance by correlated factors. A feature shouldn't miss two programs because it could be either's."""
FEWEST_MEMBERS = 3
REWEIGHTINGS = 30


def soften(
    loadings: np.ndarray, covariance: np.ndarray, directions: np.ndarray, signs: np.ndarray, n_cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Let each program take its whole process. Return the new factors as mixes of the old, (K, K), and their loadings.

    `loadings` have no zeros, `directions` are the `process_directions`, and `signs` (p, P) is zero outside the given
    sets. `n_cells` (p,) counts the cells that have each feature.
    """
    n_programs = len(directions)
    taken, others = _split_free_factors(directions)
    scores = np.vstack([directions, others])
    among_scores = scores @ covariance @ scores.T
    ridge = OVERLAP_RIDGE * (np.arange(len(scores)) < n_programs)
    regression = np.linalg.inv(among_scores + np.diag(ridge)) * (1 + ridge)
    partial = loadings @ covariance @ scores.T @ regression
    unexplained = np.clip(1 - (loadings @ covariance * loadings).sum(axis=1), 0.05, 1)
    inflation = np.minimum(np.diag(regression.T @ among_scores @ regression), LARGEST_INFLATION)
    se = np.sqrt(np.outer(unexplained / n_cells, inflation))

    of_programs = np.zeros(signs.shape)
    of_others = partial[:, n_programs:]
    for program, given in enumerate(signs.T):
        mix = _sparsest_mix(partial[:, program], of_others, se[:, program], is_used=given == 0)
        effects = partial[:, program] - of_others @ mix
        of_programs[:, program] = effects * _members(effects, se[:, program], given)
        others = others + np.outer(mix, directions[program])

    # A free factor that held a program's process keeps only what the program lacks.
    taken = taken - taken @ covariance @ scores.T @ np.linalg.solve(among_scores, scores)
    free = np.vstack([others, taken])
    free = np.linalg.solve(linalg.root(free @ covariance @ free.T), free)
    of_free = (loadings - of_programs @ directions) @ covariance @ free.T
    return np.vstack([directions, free]), np.hstack([of_programs, of_free])


def _split_free_factors(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the mixes of free factors that hold the rest of some program's process, and the others. Rows have K."""
    n_programs = len(directions)
    free_parts = directions[:, n_programs:]
    eclipsed = free_parts[(free_parts**2).sum(axis=1) > SAME_PROCESS]
    shares, axes = np.linalg.eigh(eclipsed.T @ eclipsed)
    mixes = np.pad(axes.T, ((0, 0), (n_programs, 0)))
    is_taken = shares > 1 - SAME_PROCESS
    return mixes[is_taken], mixes[~is_taken]


def _sparsest_mix(column: np.ndarray, others: np.ndarray, se: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Regress a column on others by least absolute errors, over the used features.

    With that left in, the features of any process that correlates with the program would seem to be the program's.
    """
    mix = np.zeros(others.shape[1])
    for _ in range(REWEIGHTINGS):
        weighted = others.T * (is_used / np.hypot(column - others @ mix, se))
        mix = np.linalg.lstsq(weighted @ others, weighted @ column)[0]
    return mix


def _members(effects: np.ndarray, se: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Ask less evidence of a listed feature than of another, unless it goes against a signed set's direction."""
    is_listed = signs != 0
    sizes = np.abs(effects)
    typical = np.quantile(sizes[is_listed], 0.75)
    stays = is_listed & (sizes > np.maximum(STANDARD_ERRORS_TO_STAY * se, SHARE_TO_STAY * typical))
    if (signs < 0).any():
        stays &= effects * signs * (signs @ effects**3) > 0
    if stays.sum() < FEWEST_MEMBERS:
        return is_listed  # The set has no process to follow.
    return stays | (sizes > np.maximum(STANDARD_ERRORS_TO_JOIN * se, SHARE_TO_JOIN * typical))
