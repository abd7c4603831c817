"""The one record of what model was asked for, and how to fit it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from .._util.messages import unknown
from .families import Likelihood, simple_families
from .gene_sets import FeatureName, as_sets, plain_name

NOISE_MODELS = ("feature", "modality", "shared")
ROTATIONS = ("sparse", "varimax", "promax", None)


@dataclass(frozen=True)
class Options:
    """`FactorModel` documents each. They are checked, and programs and links are made into plain lists."""

    n_factors: int | None = None
    likelihood: Any = "auto"
    covariates: str | Mapping[str, str] | None = None
    latent_covariates: str | None = None
    n_donor_factors: int = 0
    programs: Any = None
    soft_programs: bool = False
    nonnegative: bool = False
    residual_links: Any = None
    noise: str = "feature"
    rotation: str | None = "sparse"
    moderate: bool | float = True
    tol: float | None = None
    max_iter: int = 1000
    check_values: bool = True
    progress: bool = True
    rng: Any = 0

    def __post_init__(self) -> None:
        check_scalar(self.n_factors or 0, "The number of factors", Integral, min_val=0)
        check_scalar(self.n_donor_factors, "n_donor_factors", Integral, min_val=0)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        check_scalar(self.moderate, "moderate", (Real, np.bool_), min_val=0)
        check_scalar(self.tol or 0, "tol", Real, min_val=0)
        if self.noise not in NOISE_MODELS:
            raise ValueError(unknown("noise", self.noise, NOISE_MODELS))
        if self.rotation not in ROTATIONS:
            raise ValueError(unknown("rotation", self.rotation, ROTATIONS))
        for request in self.likelihood.values() if isinstance(self.likelihood, Mapping) else [self.likelihood]:
            _check_likelihood(request)
        object.__setattr__(self, "programs", as_sets(self.programs))
        if self.soft_programs and not self.programs:
            raise ValueError("`soft_programs=True` needs gene sets. Pass them as `programs`.")
        if self.nonnegative and self.programs:
            raise ValueError("`nonnegative=True` finds its own programs, so it can't be combined with `programs`.")
        object.__setattr__(self, "residual_links", _as_pairs(self.residual_links))
        for name in ("likelihood", "covariates"):
            # A fit keeps its options, so the caller's later changes to a dict must not reach them.
            if isinstance(by_modality := getattr(self, name), Mapping):
                object.__setattr__(self, name, dict(by_modality))


def _check_likelihood(request: Any) -> None:
    names = ["auto", *simple_families()]
    if not isinstance(request, Likelihood) and request not in names:
        raise ValueError(unknown("likelihood", request, names))


def _as_pairs(links: Iterable[Any] | None) -> list[list[FeatureName]]:
    pairs = []
    for link in () if links is None else links:
        pair = [] if isinstance(link, str) else [plain_name(feature) for feature in link]
        if len(pair) != 2:
            raise ValueError("`residual_links` must be a list of pairs of features, such as [('rna:CD4', 'adt:CD4')].")
        pairs.append(pair)
    return pairs
