"""Fitting latent classes, step by step, and the record that it leaves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from .._util import linalg
from .._util.messages import warn
from .cells import Cells, shuffled
from .labels import Labels, take_known
from .mixture import Mixture, adapt, run
from .search import Search, prune


class Annotations(NamedTuple):
    """What `LatentClassModel` takes beside `X`."""

    groups: Any = None
    samples: Any = None
    batches: Any = None
    errors: Any = None
    error_index: Any = None


@dataclass(frozen=True)
class ClassOptions:
    """`LatentClassModel` documents each."""

    n_classes: int | None
    max_classes: int
    n_init: int
    search_cells: int
    tol: float
    max_iter: int
    random_state: Any

    def __post_init__(self) -> None:
        if self.n_classes is not None:
            check_scalar(self.n_classes, "n_classes", Integral, min_val=1)
        for name in ("max_classes", "n_init", "search_cells", "max_iter"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        check_scalar(self.tol, "tol", Real, min_val=0)


@dataclass(frozen=True)
class Basis:
    """The mixture's coordinates, in which the average measurement error is the same in all directions."""

    centre: np.ndarray
    whitening: np.ndarray
    floor: float

    @classmethod
    def learn(cls, values: np.ndarray, errors: np.ndarray | None, index: np.ndarray) -> Basis:
        if errors is None:
            spread = np.sqrt(values.var(axis=0).mean())
            return cls(values.mean(axis=0), np.eye(values.shape[1]) / (spread or 1), 1e-6)
        used, precisions = np.unique(index), np.linalg.inv(errors)
        total = np.tensordot(np.bincount(index)[used], precisions[used], 1)
        centre = np.linalg.solve(total, sum(precisions[own] @ values[index == own].sum(axis=0) for own in used))
        whitening = linalg.root(total / len(values))
        return cls(centre, whitening, float(np.linalg.eigvalsh(whitening @ errors[used] @ whitening).min()))

    @property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.whitening)

    def excess(self, errors: np.ndarray | None) -> np.ndarray:
        """Whiten error covariances and take off the floor. No cell counts as more precise than that."""
        if errors is None:
            return np.zeros((1, *self.whitening.shape))
        values, vectors = np.linalg.eigh(self.whitening @ errors @ self.whitening)
        return (vectors * np.where(values > self.floor * 1.001, values - self.floor, 0)[:, None]) @ vectors.mT

    def cells(
        self, values: np.ndarray, errors: np.ndarray | None, index: np.ndarray, labels: Labels, unit: np.ndarray
    ) -> Cells:
        return Cells((values - self.centre) @ self.whitening, unit, labels.levels, index, self.excess(errors))


@dataclass(frozen=True)
class ClassFit:
    """Everything that a fitted `LatentClassModel` holds."""

    mixture: Mixture
    basis: Basis
    labels: Labels
    n_supported: int
    n_empty: int
    n_coincident: int
    n_iter: int
    converged: bool

    def infer(self, values: np.ndarray, annotations: Annotations, *, reuse: bool) -> tuple[ClassFit, Cells]:
        """Carry the classes to any cells. With `reuse`, levels and units that were fitted keep their values."""
        labels, unit = Labels.read(len(values), *annotations[:3], like=self.labels)
        cells = self.basis.cells(values, *_read_errors(values, annotations), labels, unit)
        (levels, units), fitted = self.labels.find(labels, reuse=reuse), self.mixture
        start = replace(fitted, shifts=take_known(fitted.shifts, levels), effects=take_known(fitted.effects, levels))
        mixture = adapt(replace(start, counts=take_known(fitted.counts, units)), cells, levels < 0, units < 0)
        return replace(self, mixture=mixture, labels=labels), cells


def fit_classes(values: np.ndarray, annotations: Annotations, options: ClassOptions) -> tuple[ClassFit, Cells]:
    """Choose the classes on a sample of the cells, then fit them to all."""
    rng, asked = np.random.default_rng(options.random_state), options.n_classes
    if asked is not None and asked > min(len(values), options.search_cells):
        raise ValueError(f"{min(len(values), options.search_cells)} cells can't form {asked} classes. Ask for fewer.")
    labels, unit = Labels.read(len(values), *annotations[:3])
    errors, index = _read_errors(values, annotations)
    basis = Basis.learn(values, errors, index)
    cells = basis.cells(values, errors, index, labels, unit)
    search = Search(cells.take(shuffled(values, rng)[: options.search_cells]), basis.floor, options.n_init, rng)
    search.explore(max(options.max_classes, asked or 1))
    n_supported = search.mixture.n_classes
    search.resize(asked or n_supported)
    mixture, n_empty, n_coincident, n_iter = search.mixture, 0, 0, 0
    while True:
        fitted, _, n_steps, converged = run(mixture, cells, options.max_iter, options.tol)
        mixture, empty, coincident = prune(fitted)
        n_empty, n_coincident, n_iter = n_empty + empty, n_coincident + coincident, n_iter + n_steps
        if mixture.n_classes == fitted.n_classes:
            break
    if not converged:
        message = f"The classes did not converge in {options.max_iter} steps. Raise `max_iter`, or use fewer classes."
        warn(message, ConvergenceWarning)
    mixture = mixture.take(np.argsort(-mixture.weights, kind="stable"))
    return ClassFit(mixture, basis, labels, n_supported, n_empty, n_coincident, n_iter, converged), cells


def _read_errors(values: np.ndarray, annotations: Annotations) -> tuple[np.ndarray | None, np.ndarray]:
    (n_cells, size), index = values.shape, annotations.error_index
    if annotations.errors is None:
        if index is not None:
            raise ValueError("`error_index` needs `errors`.")
        return None, np.zeros(n_cells, np.intp)
    errors = np.array(annotations.errors, dtype=float, ndmin=3)
    if errors.shape[1:] != (size, size) or not np.isfinite(errors).all() or np.linalg.eigvalsh(errors).min() <= 0:
        raise ValueError(f"`errors` must be a positive-definite {size} × {size} covariance, or a stack of them.")
    index = np.zeros(n_cells, np.intp) if index is None and len(errors) == 1 else np.asarray(index)
    if index.shape != (n_cells,) or not np.isin(index, np.arange(len(errors))).all():
        raise ValueError(f"`error_index` must give each cell's place among the {len(errors)} `errors`.")
    return errors, index.astype(np.intp)
