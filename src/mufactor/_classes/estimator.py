"""The scikit-learn estimator of latent classes."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.inputs import cell_labels
from .._data.matrices import unmasked
from .._util.estimators import refitting
from .._util.labelled import by_cell
from .cells import Cells
from .fit import Annotations, ClassFit, ClassOptions, fit_classes
from .mixture import expected_offsets

_ROUTED = dict.fromkeys(Annotations._fields, True)


class LatentClassModel(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """A Gaussian mixture in which each donor has its own class proportions and its own shift of each class.

    `X` is cells × factors. Methods that take `X` also take, by keyword:

    - `groups`: each cell's donor;
    - `samples`: its sample within the donor. Samples differ in their proportions, and share the donor's effects;
    - `batches`: one or several columns of labels, whose effects add to the donors';
    - `errors`: the covariance of `X`'s measurement error, (factors, factors), or a stack of several. `X` must then be
      unbiased, which posterior means aren't;
    - `error_index`: each cell's place in that stack.

    Donors and batches that `fit` saw keep their fitted effects, and those of new ones are inferred. Classes are
    numbered from the largest to the smallest.

    Parameters
    ----------
    n_classes
        By default, the number at which no split or merge raises the approximate marginal likelihood.
    max_classes
        The most classes to choose by default.
    n_init
        Number of starts for each attempt to split a class.
    search_cells
        Classes are chosen on a random sample of this many cells, and then fitted to all.
    tol, max_iter
        The final fit stops when a step changes the log-likelihood by less than `tol` for each cell.
    random_state
        The seed.

    Examples
    --------
    >>> import numpy as np, mufactor as mf
    >>> rng = np.random.default_rng(0)
    >>> donors, classes = rng.integers(6, size=900), rng.integers(3, size=900)
    >>> X = 8 * np.eye(3)[classes] + rng.normal(size=(6, 3))[donors] + rng.normal(size=(900, 3))
    >>> model = mf.LatentClassModel().fit(X, groups=donors)
    >>> model.predict_proba(X, groups=donors).shape
    (900, 3)
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__predict: ClassVar = _ROUTED
    __metadata_request__predict_proba: ClassVar = _ROUTED
    __metadata_request__transform: ClassVar = _ROUTED
    __metadata_request__score: ClassVar = _ROUTED

    def __init__(
        self,
        n_classes: int | None = None,
        *,
        max_classes: int = 30,
        n_init: int = 4,
        search_cells: int = 10_000,
        tol: float = 3e-4,
        max_iter: int = 500,
        random_state: Any = 0,
    ) -> None:
        self.n_classes = n_classes
        self.max_classes = max_classes
        self.n_init = n_init
        self.search_cells = search_cells
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, **annotations: Any) -> Self:
        """Fit the model. `y` is ignored."""
        options = ClassOptions(**self.get_params())
        with refitting(self) as model:
            values = validate_data(model, unmasked(X), dtype=np.float64, ensure_min_samples=2)
            model.fit_, _ = fit_classes(values, _in_order(X, annotations), options)
        return self

    def fit_predict(self, X: Any, y: Any = None, **annotations: Any) -> np.ndarray:
        """Fit the model, and return each cell's most probable class."""
        return self.fit(X, **annotations).predict(X, **annotations)

    def fit_transform(self, X: Any, y: Any = None, **annotations: Any) -> np.ndarray:
        """Fit the model, and subtract each cell's expected donor and batch effects."""
        return self.fit(X, **annotations).transform(X, **annotations)

    def predict(self, X: Any, **annotations: Any) -> np.ndarray:
        """Find each cell's most probable class."""
        return self.predict_proba(X, **annotations).argmax(axis=1)

    def predict_proba(self, X: Any, **annotations: Any) -> np.ndarray:
        """Find the probability of each class, (cells, classes)."""
        fitted, cells = self._infer(X, annotations)
        return fitted.mixture.densities(cells).probabilities()

    def transform(self, X: Any, **annotations: Any) -> np.ndarray:
        """Subtract each cell's expected donor and batch effects, (cells, factors)."""
        fitted, cells = self._infer(X, annotations)
        probabilities = fitted.mixture.densities(cells).probabilities()
        offsets = expected_offsets(fitted.mixture, cells, probabilities)
        return fitted.basis.restore(cells.values - offsets)

    def score(self, X: Any, y: Any = None, **annotations: Any) -> float:
        """Find the mean log-likelihood of a cell, given its donor's effects and proportions, less their uncertainty."""
        fitted, cells = self._infer(X, annotations)
        summary = fitted.mixture.densities(cells).summarise()
        # The densities are in the mixture's coordinates, and leave out the Gaussian's constant.
        constant = np.linalg.slogdet(fitted.basis.whitening / np.sqrt(2 * np.pi)).logabsdet
        return float(summary.log_likelihood.sum() / cells.n_cells + constant)

    @property
    def n_classes_(self) -> int:
        """Number of classes, after empty and coincident ones were merged."""
        return self._fitted.mixture.n_classes

    @property
    def n_merged_(self) -> dict[str, int]:
        """How many classes were merged away as `"empty"`, and as `"coincident"`."""
        return {"empty": self._fitted.n_empty, "coincident": self._fitted.n_coincident}

    @property
    def weights_(self) -> np.ndarray:
        """Each class's share of the cells."""
        return self._fitted.mixture.weights

    @property
    def means_(self) -> np.ndarray:
        """Each class's mean in a typical donor, (classes, factors)."""
        return self._fitted.basis.restore(self._fitted.mixture.means)

    @property
    def covariances_(self) -> np.ndarray:
        """Each class's covariance within a donor, without measurement error, (classes, factors, factors)."""
        mixture = self._fitted.mixture
        inverse = self._fitted.basis.inverse
        without_error = mixture.covariances - mixture.floor * np.eye(mixture.n_factors)
        return inverse @ without_error @ inverse

    @property
    def effects_(self) -> pd.DataFrame:
        """What each donor and batch adds to each class's mean. Rows are (column, label, class)."""
        mixture = self._fitted.mixture
        effects = mixture.level_offsets @ self._fitted.basis.inverse
        rows = []
        for column, label in self._fitted.labels.of_levels():
            for class_index in range(mixture.n_classes):
                rows.append((column, label, class_index))
        index = pd.MultiIndex.from_tuples(rows, names=["column", "label", "class"])
        return pd.DataFrame(effects.reshape(-1, mixture.n_factors), index=index)

    @property
    def proportions_(self) -> pd.DataFrame:
        """The classes' shares in each combination of donor, sample and batches, shrunk toward `weights_`."""
        labels = self._fitted.labels
        table = pd.DataFrame(self._fitted.mixture.proportions)
        if not labels.columns:
            return table
        indexes = [pd.Index(labels.of_units[:, place], name=name) for place, name in enumerate(labels.columns)]
        return table.set_index(indexes)

    @property
    def n_iter_(self) -> int:
        """Number of steps of the final fit."""
        return self._fitted.n_iter

    @property
    def converged_(self) -> bool:
        """Whether `tol` was reached."""
        return self._fitted.converged

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    @property
    def _fitted(self) -> ClassFit:
        check_is_fitted(self)
        return self.fit_

    def _infer(self, X: Any, annotations: dict[str, Any]) -> tuple[ClassFit, Cells]:
        fitted = self._fitted
        values = validate_data(self, unmasked(X), dtype=np.float64, reset=False)
        return fitted.infer(values, _in_order(X, annotations), reuse=True)


def _in_order(X: Any, annotations: dict[str, Any]) -> Annotations:
    return Annotations(**by_cell(annotations, cell_labels(X)))
