"""A small modality's own factors are held to it while they are fitted, or noise in the other modalities would win.

During the iteration they are further programs. Afterwards they are free factors, and are rotated with the others.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._util import linalg
from ..engine import Engine, State
from ..expansion import standard_basis
from .resizing import resized


def count_held(problem: Problem, held: Structure, base: Structure) -> np.ndarray:
    """Count each modality's own factors: the programs that the `base` lacks."""
    first_features = held.loading_mask[:, base.n_programs : held.n_programs].argmax(axis=0)
    return np.bincount(problem.modality_of_feature[first_features], minlength=len(problem.modalities))


def set_free(engine: Engine, state: State, held: Structure, base: Structure) -> State:
    """Make the own factors uncorrelated with all others, as free factors are."""
    basis = np.eye(held.loading_mask.shape[1])
    factors = np.s_[: held.n_factors, : held.n_factors]
    basis[factors] = standard_basis(state.parameters.cell_covariance[factors], base.n_programs)
    return engine.change_basis(state, basis)


def hold(
    engine: Engine, state: State, base: Structure, n_own: np.ndarray, weight: np.ndarray
) -> tuple[Structure, State]:
    """Undo `set_free` in a fitted state. A modality's own factors are the mixes that load least on the others."""
    modality_of_feature = engine.problem.modality_of_feature
    free = base.free
    loadings = state.parameters.loadings[:, free] * np.sqrt(weight)[:, None]
    rest = linalg.root(state.parameters.cell_covariance[free, free])
    own = []
    for modality in np.flatnonzero(n_own):
        outside = loadings[modality_of_feature != modality] @ rest
        of_modality, rest = np.split(rest @ np.linalg.eigh(outside.T @ outside)[1], [n_own[modality]], axis=1)
        own.append(of_modality)
    basis = np.eye(base.loading_mask.shape[1])
    basis[free, free] = np.hstack([*own, rest])

    of_own = modality_of_feature[:, None] == np.repeat(np.arange(len(n_own)), n_own)
    held = resized(base, rest.shape[1], of_own)
    state = engine.change_basis(state, basis)
    parameters = replace(state.parameters, loadings=state.parameters.loadings * held.loading_mask)
    return held, state.moved_to(parameters, state.means())
