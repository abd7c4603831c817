"""Where in a fit's space each program's own process lies.

The likelihood can't say. Free factors load on every feature, so one that takes a gene set's process fits as well as
the program would, and better if the process reaches beyond the set. So the set's features vote.

Loadings are standardised, (p, K), with P programs first and then F free factors that correlate with nothing.
"""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit

from .varimax import varimax

HALF_VOTE = 0.03
"""A feature with this share of its variance explained has half a vote. No feature has more than one."""
CHANCE = 0.01
"""That any free factor seems to move a set's features together, when none does."""
LEAST_MAIN_SHARE = 1 / 3
LEAST_OWN_PART = 0.1
"""Of a program's standard deviation. It keeps Φ invertible where a free factor follows the same process."""
OVERLAP_RIDGE = 0.02
"""Divides a feature evenly between programs that measure one process."""
VOTING_STEPS = 50


def process_directions(loadings: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Write each program's process as a mix of its own column and the free factors, with a variance of one: (P, K).

    `signs` (p, P) is zero outside the sets, and -1 for a feature that is said to fall as its program rises.
    """
    n_programs = signs.shape[1]
    directions = np.eye(n_programs, loadings.shape[1])
    if n_programs == loadings.shape[1]:
        return directions
    axes = varimax(loadings[:, n_programs:])
    free = loadings[:, n_programs:] @ axes
    n_sets = np.count_nonzero(signs, axis=1)
    for program, of_program in enumerate(signs.T):
        inside = of_program != 0
        rows = np.column_stack([loadings[inside, program], free[inside]])
        communality = (rows**2).sum(axis=1)
        votes = communality**2 / (communality**2 + HALF_VOTE**2) / n_sets[inside]
        cosines = rows / np.sqrt(communality + 1e-300)[:, None]

        # Some mix of the factors always fits a few features, so a factor needs evidence of its own to take part.
        beyond_others = free[inside] - free[~inside].mean(axis=0)
        takes_part = _follows(beyond_others, of_program[inside]) | _follows(free[inside], rows[:, 0])
        shares = votes @ cosines**2 / votes.sum()
        takes_part |= shares[1:] > max(shares[0], LEAST_MAIN_SHARE)
        if takes_part.any():
            direction = _most_voted(cosines * np.r_[True, takes_part], votes, of_program[inside])
            own_part = max(abs(direction[0]), LEAST_OWN_PART)
            free_part = axes @ direction[1:] * np.copysign(1, direction[0])
            directions[program, program] = own_part
            directions[program, n_programs:] = free_part
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def loadings_on_processes(
    loadings: np.ndarray, covariance: np.ndarray, directions: np.ndarray, members: np.ndarray
) -> np.ndarray:
    """Regress each feature on the processes of its programs, and what that leaves on the free factors, (p, K)."""
    n_programs = len(directions)
    with_processes = loadings @ covariance @ directions.T
    among_processes = directions @ covariance @ directions.T + OVERLAP_RIDGE * np.eye(n_programs)
    among_processes /= 1 + OVERLAP_RIDGE

    result = loadings.copy()
    for pattern in np.unique(members[members.any(axis=1)], axis=0):
        entries = np.ix_((members == pattern).all(axis=1), pattern)
        result[entries] = with_processes[entries] @ np.linalg.inv(among_processes[np.ix_(pattern, pattern)])
    result[:, n_programs:] -= result[:, :n_programs] @ directions[:, n_programs:]
    return result


def lossless_directions(loadings: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Add to each program what the factors of its process do in proportion to its loadings. The fit stays the same."""
    n_programs = len(directions)
    slopes = np.linalg.lstsq(loadings[:, :n_programs], loadings[:, n_programs:])[0]
    free_parts = directions[:, n_programs:]
    units = free_parts / np.maximum(np.linalg.norm(free_parts, axis=1, keepdims=True), 1e-300)
    lossless = np.hstack([np.eye(n_programs), units * (slopes * units).sum(axis=1, keepdims=True)])
    return lossless / np.linalg.norm(lossless, axis=1, keepdims=True)


def _follows(columns: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Test each column's regression on the pattern, with the features as the observations."""
    df = len(pattern) - 1
    explained = (pattern @ columns) ** 2 / (pattern @ pattern + 1e-300)
    left = (columns**2).sum(axis=0) - explained
    return explained > stdtrit(df, CHANCE / 2 / columns.shape[1]) ** 2 * left / df


def _most_voted(cosines: np.ndarray, votes: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Find the direction that the most features lie near, by the fourth powers of their cosines with it.

    Features that follow something else hardly count. In a set with both signs, nor do those that go the wrong way.
    """
    cosines = cosines * signs[:, None]
    least_cosine = 0 if (signs < 0).any() else -1
    principal = np.linalg.eigh(cosines.T * votes @ cosines)[1]
    own_column = np.eye(len(principal))[0]
    candidates = np.column_stack([own_column, votes @ cosines, principal])
    candidates = np.hstack([candidates, -candidates])
    for _ in range(VOTING_STEPS):
        candidates = cosines.T * votes @ np.maximum(cosines @ candidates, least_cosine) ** 3
        candidates /= np.maximum(np.linalg.norm(candidates, axis=0), 1e-300)
    support = votes @ np.maximum(cosines @ candidates, least_cosine) ** 4
    return candidates[:, support.argmax()]
