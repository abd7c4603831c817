"""The fit under other families, which drops the factors that they don't support: after a few steps, and at its end.

Transformed values show more factors than there are, because a curved link adds the squares of the strong ones.
They also hide some weak factors, and some outlying cells.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..._model.options import Options
from ..._model.parameters import Parameters
from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._prepare.layout import Layout
from ..exact.start import Seeds
from ..memory import check_memory
from ..solver import Solution, solve_as_asked
from ..variational.engine import VariationalEngine
from ..variational.start import from_scores, rebinned
from .outliers import TAKEN_SHARE, others_than, outlying_among
from .rare import OUTLYING_SHARE
from .resizing import resized
from .support import Support

TRIAL_STEPS = 4
MOST_ROUNDS = 6


class Tried(NamedTuple):
    """The end of the iteration."""

    engine: VariationalEngine
    structure: Structure
    solution: Solution
    kept: np.ndarray
    """The cells that the engine has."""
    is_noise: bool
    """Whether the only factor is there because a model needs one."""


def try_factors(
    problem: Problem, kept: np.ndarray, structure: Structure, layout: Layout, seeds: Seeds | None, options: Options
) -> Tried:
    """Start with the `kept` cells and the factors of `structure`, and keep at least those of the `layout`."""
    check_memory(problem, structure, lean=True)
    part = problem.take(kept) if len(kept) < problem.n_cells else problem
    engine = VariationalEngine(part, structure.n_varying, lean=True)
    state = engine.start(structure, np.random.default_rng(options.rng), seeds)
    is_trial = True
    for n_left in reversed(range(MOST_ROUNDS)):
        is_trial = is_trial and n_left > 0
        asked = replace(options, moderate=True, tol=None, max_iter=TRIAL_STEPS) if is_trial else options
        solution = solve_as_asked(engine, structure, state, asked)
        state = solution.state
        donors = engine.passes.donors(state)
        mean_weight = solution.weight / part.n_cells_of_feature
        support = Support(donors, layout.schema, structure, mean_weight, float(asked.moderate))
        smaller = _supported_part(support, layout.structure)
        scores = engine.passes.scores(state, donors) @ smaller.of_scores.T

        scored = np.flatnonzero(~engine.is_left_out)
        others = kept
        if options.moderate:
            samples = engine.problem.hierarchy.sample_of_cell
            share = OUTLYING_SHARE if is_trial else TAKEN_SHARE
            outlying = outlying_among(problem, samples, scores[:, : smaller.structure.n_factors], share)
            others = others_than(scored[outlying], kept, problem)
        is_settled = smaller.structure.n_factors == structure.n_factors and len(others) == len(kept)
        if (is_settled and not is_trial) or not n_left:
            break
        if is_settled:
            is_trial = False
            continue

        # Outlying cells may leave a factor behind, which a few more steps will show.
        is_trial = len(others) < len(kept)
        if is_trial:
            scores = scores[np.isin(kept[scored], others)]
            kept = others
            part = problem.take(kept)
        structure = smaller.structure
        engine = VariationalEngine(part, structure.n_varying, lean=True)
        state = from_scores(engine.passes, smaller.mix(state.parameters), scores, donors.sample_offsets)
        state = engine.passes.improve(rebinned(engine.passes, state)).state
    return Tried(engine, structure, solution, kept, smaller.is_noise)


class _Smaller(NamedTuple):
    """A model with l of the L latent columns."""

    structure: Structure
    of_loadings: np.ndarray
    """(L, l)."""
    of_scores: np.ndarray
    """(l, L)."""
    is_noise: bool

    def mix(self, parameters: Parameters) -> Parameters:
        return replace(
            parameters,
            loadings=parameters.loadings @ self.of_loadings,
            latent_coefficients=self.of_scores @ parameters.latent_coefficients,
            cell_covariance=self.of_scores @ parameters.cell_covariance @ self.of_scores.T,
            level_covariances=self.of_scores @ parameters.level_covariances @ self.of_scores.T,
        )


def _supported_part(support: Support, base: Structure) -> _Smaller:
    """Keep the supported mixes of each modality's own factors, and those of the free factors."""
    structure = support.structure
    mask = structure.loading_mask
    own = np.arange(base.n_programs, structure.n_programs)
    first_features = mask[:, own].argmax(axis=0)
    blocks = []
    masks_of_own = [mask[:, :0]]
    for first in dict.fromkeys(first_features.tolist()):
        columns = own[first_features == first]
        strong = support.of_programs(columns)
        blocks.append((support.root(columns), strong))
        masks_of_own.append(mask[:, columns[: strong.shape[1]]])
    of_own = np.hstack(masks_of_own)

    strong = support.of_free()
    is_noise = of_own.shape[1] + strong.shape[1] < base.n_free
    if is_noise and not structure.n_free:
        return _Smaller(structure, np.eye(mask.shape[1]), np.eye(mask.shape[1]), is_noise)
    if is_noise:
        strong = np.eye(structure.n_free, 1)
    blocks.append((support.root(np.arange(structure.n_factors)[structure.free]), strong))

    programs = np.eye(base.n_programs)
    others = np.eye(mask.shape[1] - structure.n_factors)
    of_loadings = scipy.linalg.block_diag(programs, *(root @ kept for root, kept in blocks), others)
    of_scores = scipy.linalg.block_diag(programs, *(np.linalg.solve(root, kept).T for root, kept in blocks), others)
    return _Smaller(resized(base, strong.shape[1], of_own), of_loadings, of_scores, is_noise)
