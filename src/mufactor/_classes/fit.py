"""Fitting latent classes, step by step, and the record that it leaves.

There are N cells, K factors and G kinds of measurement error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from .._util import linalg
from .._util.messages import warn
from .._util.subsample import shuffled
from .cells import Cells
from .em import adapt, run
from .labels import Labels, take_known
from .mixture import Mixture
from .search import Search, prune

FLOOR_WITHOUT_ERRORS = 1e-6
"""Keeps a class of identical cells from having a singular covariance."""
AT_THE_FLOOR = 1.001
"""An error variance up to this multiple of the floor has no excess."""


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
    """(K,)."""
    whitening: np.ndarray
    """(K, K), symmetric."""
    floor: float
    """The least error variance of any cell in any direction."""

    @classmethod
    def learn(cls, values: np.ndarray, errors: np.ndarray | None, error_index: np.ndarray) -> Basis:
        """Take the values, (N, K), the error covariances, (G, K, K), and each cell's place among them."""
        n_cells, n_factors = values.shape
        if errors is None:
            spread = np.sqrt(values.var(axis=0).mean())
            whitening = np.eye(n_factors) / (spread or 1)
            return cls(centre=values.mean(axis=0), whitening=whitening, floor=FLOOR_WITHOUT_ERRORS)

        used = np.unique(error_index)
        precisions = np.linalg.inv(errors)
        total_precision = np.tensordot(np.bincount(error_index)[used], precisions[used], 1)
        weighted_sum = np.zeros(n_factors)
        for kind in used:
            weighted_sum += precisions[kind] @ values[error_index == kind].sum(axis=0)
        whitening = linalg.root(total_precision / n_cells)
        floor = float(np.linalg.eigvalsh(whitening @ errors[used] @ whitening).min())
        return cls(centre=np.linalg.solve(total_precision, weighted_sum), whitening=whitening, floor=floor)

    @property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.whitening)

    def restore(self, points: np.ndarray) -> np.ndarray:
        """Take points, (n, K), from the mixture's coordinates back to those of the scores."""
        return self.centre + points @ self.inverse

    def excess(self, errors: np.ndarray | None) -> np.ndarray:
        """Whiten error covariances, (G, K, K), and take off the floor. No cell counts as more precise than that."""
        if errors is None:
            return np.zeros((1, *self.whitening.shape))
        variances, axes = np.linalg.eigh(self.whitening @ errors @ self.whitening)
        above_floor = np.where(variances > self.floor * AT_THE_FLOOR, variances - self.floor, 0)
        return (axes * above_floor[:, None]) @ axes.mT

    def cells(
        self, values: np.ndarray, errors: np.ndarray | None, error_index: np.ndarray, labels: Labels, unit: np.ndarray
    ) -> Cells:
        """Put cells into the mixture's coordinates."""
        return Cells(
            values=(values - self.centre) @ self.whitening,
            unit=unit,
            levels=labels.levels,
            error_index=error_index,
            excess_errors=self.excess(errors),
        )


@dataclass(frozen=True)
class ClassFit:
    """Everything that a fitted `LatentClassModel` holds."""

    mixture: Mixture
    basis: Basis
    labels: Labels
    n_supported: int
    """How many classes the search found, whatever number was asked for."""
    n_empty: int
    n_coincident: int
    n_iter: int
    converged: bool

    def infer(self, values: np.ndarray, annotations: Annotations, *, reuse: bool) -> tuple[ClassFit, Cells]:
        """Carry the classes to any cells, (N, K). With `reuse`, levels and units that were fitted keep their values."""
        labels, unit = _read_labels(values, annotations, like=self.labels)
        errors, error_index = _read_errors(values, annotations)
        cells = self.basis.cells(values, errors, error_index, labels, unit)
        known_levels, known_units = self.labels.find(labels, reuse=reuse)
        start = replace(
            self.mixture,
            shifts=take_known(self.mixture.shifts, known_levels),
            effects=take_known(self.mixture.effects, known_levels),
            counts=take_known(self.mixture.counts, known_units),
        )
        mixture = adapt(start, cells, new_levels=known_levels < 0, new_units=known_units < 0)
        return replace(self, mixture=mixture, labels=labels), cells


def fit_classes(values: np.ndarray, annotations: Annotations, options: ClassOptions) -> tuple[ClassFit, Cells]:
    """Choose the classes on a sample of the cells, (N, K), then fit them to all."""
    rng = np.random.default_rng(options.random_state)
    n_searched = min(len(values), options.search_cells)
    if options.n_classes is not None and options.n_classes > n_searched:
        raise ValueError(f"{n_searched} cells can't form {options.n_classes} classes. Ask for fewer.")
    labels, unit = _read_labels(values, annotations)
    errors, error_index = _read_errors(values, annotations)
    basis = Basis.learn(values, errors, error_index)
    cells = basis.cells(values, errors, error_index, labels, unit)

    sample = shuffled(values, rng)[:n_searched]
    search = Search(cells.take(sample), basis.floor, options.n_init, rng)
    search.explore(max(options.max_classes, options.n_classes or 1))
    n_supported = search.mixture.n_classes
    search.resize(options.n_classes or n_supported)

    mixture = search.mixture
    n_empty = 0
    n_coincident = 0
    n_iter = 0
    while True:
        final = run(mixture, cells, n_steps=options.max_iter, tol=options.tol)
        mixture, newly_empty, newly_coincident = prune(final.mixture)
        n_empty += newly_empty
        n_coincident += newly_coincident
        n_iter += final.n_steps
        if mixture.n_classes == final.mixture.n_classes:
            break
    if not final.converged:
        message = f"The classes did not converge in {options.max_iter} steps. Raise `max_iter`, or use fewer classes."
        warn(message, ConvergenceWarning)

    largest_first = np.argsort(-mixture.weights, kind="stable")
    fit = ClassFit(
        mixture=mixture.take(largest_first),
        basis=basis,
        labels=labels,
        n_supported=n_supported,
        n_empty=n_empty,
        n_coincident=n_coincident,
        n_iter=n_iter,
        converged=final.converged,
    )
    return fit, cells


def _read_labels(values: np.ndarray, annotations: Annotations, like: Labels | None = None) -> tuple[Labels, np.ndarray]:
    return Labels.read(len(values), annotations.groups, annotations.samples, annotations.batches, like)


def _read_errors(values: np.ndarray, annotations: Annotations) -> tuple[np.ndarray | None, np.ndarray]:
    """Check the error covariances, (G, K, K), and each cell's place among them, (N,)."""
    n_cells, n_factors = values.shape
    if annotations.errors is None:
        if annotations.error_index is not None:
            raise ValueError("`error_index` needs `errors`.")
        return None, np.zeros(n_cells, np.intp)

    errors = np.array(annotations.errors, dtype=float, ndmin=3)
    has_shape = errors.shape[1:] == (n_factors, n_factors)
    if not has_shape or not np.isfinite(errors).all() or np.linalg.eigvalsh(errors).min() <= 0:
        raise ValueError(
            f"`errors` must be a positive-definite {n_factors} × {n_factors} covariance, or a stack of them."
        )
    if annotations.error_index is None and len(errors) == 1:
        return errors, np.zeros(n_cells, np.intp)

    error_index = np.asarray(annotations.error_index)
    if error_index.shape != (n_cells,) or not np.isin(error_index, np.arange(len(errors))).all():
        raise ValueError(f"`error_index` must give each cell's place among the {len(errors)} `errors`.")
    return errors, error_index.astype(np.intp)
