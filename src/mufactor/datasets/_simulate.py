from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from .._model.families import FAMILIES, Family, Link, Noise, simple_families
from .._util.grouping import tiles
from .._util.labels import by_modality
from .._util.messages import unknown

# The median feature's mean, as in the RNA and the protein of CITE-seq.
LOW_MEAN_COUNT = 0.08
HIGH_MEAN_COUNT = 20
POSITIVE_SHARE = 0.8
"""Of the features' main loadings."""
LOG_DEPTH_SD = 0.3
TYPICAL_OVERDISPERSION = 0.3
STUDENT_DF = 4.0


def simulate(
    n_cells: int = 2000,
    n_features: Mapping[str, int] | None = None,
    *,
    n_factors: int = 5,
    n_donors: int = 8,
    samples_per_donor: int = 1,
    likelihood: str | Mapping[str, str] = "gaussian",
    effect: float = 0.0,
    missing: float = 0.0,
    imbalance: float = 1.0,
    loading_sd: float = 0.6,
    donor_sd: float = 0.5,
    sample_sd: float = 0.3,
    offset_sd: float = 0.25,
    mean_count: float | Mapping[str, float] | None = None,
    rng: int | np.random.Generator | None = 0,
) -> MuData:
    """Simulate several modalities from the model, and keep the truth.

    Parameters
    ----------
    n_cells, n_features, n_factors, n_donors
        The sizes. By default there are 300 features of `"rna"` and 30 of `"adt"`.
    samples_per_donor
        With one, half of the donors are treated. With more, each donor's samples are control and treated in turn.
    likelihood
        The family, or one for each modality. Counts and binary data come sparse, with varying depth.
    effect
        How far treatment shifts the first factor.
    missing
        The share of cells that lack each modality but the first.
    imbalance
        The ratio of the largest sample's cell count to the smallest's.
    loading_sd
        The size of a feature's loading on its main factor. Its other loadings are a seventh of that.
    donor_sd, sample_sd
        The standard deviations of donors' and samples' mean scores.
    offset_sd
        That of the donors' offsets on each feature. The samples' is half of it.
    mean_count
        The median feature's mean count, or its odds of a 1. By default 0.08 in the first modality and 20 in the others,
        as in CITE-seq, and 0.08 for binary data.
    rng
        The seed.

    Returns
    -------
    A MuData with `obs["donor"]`, `obs["sample"]`, `obs["condition"]` and `obsm["true_scores"]`. Each modality has
    `varm["true_loadings"]`, `var["true_mean"]`, `var["true_psi"]`, `var["true_donor_var"]`, and where it is
    discrete `obs["true_size_factor"]`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mf.datasets.simulate(500, {"rna": 200, "adt": 20}, likelihood="negative_binomial").shape
    (500, 220)
    """
    generator = np.random.default_rng(rng)
    sizes = {"rna": 300, "adt": 30} if n_features is None else dict(n_features)
    likelihoods = by_modality(likelihood, list(sizes), "gaussian")
    mean_counts = by_modality(mean_count, list(sizes), None)

    cohort = _Cohort.draw(n_cells, n_donors, samples_per_donor, imbalance, generator)
    scores = generator.standard_normal((n_cells, n_factors))
    scores += cohort.draw_effects(n_factors, generator, donor_sd=donor_sd, sample_sd=sample_sd)[cohort.sample_of_cell]
    scores[:, 0] += effect * (cohort.treated - 0.5)
    obs = cohort.obs()

    modalities = {}
    for index, (name, size) in enumerate(sizes.items()):
        is_first = index == 0
        family = _family(likelihoods[name])
        cells = np.flatnonzero(generator.random(n_cells) >= (0 if is_first else missing))
        loadings = _draw_loadings(size, n_factors, loading_sd, generator)
        offsets = cohort.draw_effects(size, generator, donor_sd=offset_sd, sample_sd=offset_sd / 2)
        default_mean = LOW_MEAN_COUNT if is_first or family.link is not Link.LOG else HIGH_MEAN_COUNT
        modality = _draw_modality(
            name,
            family,
            mean_count=mean_counts[name] or default_mean,
            scores=scores[cells],
            loadings=loadings,
            offsets=offsets,
            sample_of_cell=cohort.sample_of_cell[cells],
            rng=generator,
        )
        modality.obs_names = obs.index[cells]
        modality.var["true_donor_var"] = offset_sd**2
        modalities[name] = modality
    mdata = MuData(modalities)
    mdata.obs[list(obs)] = obs
    mdata.obsm["true_scores"] = scores
    return mdata


@dataclass(frozen=True)
class _Cohort:
    """Cells in samples in donors. Samples are numbered through all donors, and visits within each."""

    n_donors: int
    samples_per_donor: int
    sample_of_cell: np.ndarray

    @classmethod
    def draw(
        cls, n_cells: int, n_donors: int, samples_per_donor: int, imbalance: float, rng: np.random.Generator
    ) -> _Cohort:
        relative_sizes = rng.permutation(np.geomspace(1, imbalance, n_donors * samples_per_donor))
        stops = np.cumsum(relative_sizes)
        cell_positions = (np.arange(n_cells) + 0.5) / n_cells
        return cls(n_donors, samples_per_donor, sample_of_cell=np.searchsorted(stops / stops[-1], cell_positions))

    @property
    def has_samples(self) -> bool:
        return self.samples_per_donor > 1

    @property
    def donor_of_cell(self) -> np.ndarray:
        return self.sample_of_cell // self.samples_per_donor

    @property
    def visit_of_cell(self) -> np.ndarray:
        return self.sample_of_cell % self.samples_per_donor

    @property
    def treated(self) -> np.ndarray:
        """1 for each treated cell, and 0 for each control."""
        return (self.visit_of_cell if self.has_samples else self.donor_of_cell) % 2

    def draw_effects(self, n_columns: int, rng: np.random.Generator, donor_sd: float, sample_sd: float) -> np.ndarray:
        """Draw each sample's effect, its donor's included, (samples, columns). A donor's only sample adds nothing."""
        n_samples = self.n_donors * self.samples_per_donor
        of_donors = rng.normal(0, donor_sd, (self.n_donors, n_columns))
        of_samples = rng.normal(0, sample_sd if self.has_samples else 0, (n_samples, n_columns))
        return np.repeat(of_donors, self.samples_per_donor, axis=0) + of_samples

    def obs(self) -> pd.DataFrame:
        obs = pd.DataFrame(index=_numbered("cell", len(self.sample_of_cell)))
        obs["donor"] = pd.Categorical.from_codes(self.donor_of_cell, _numbered("donor", self.n_donors))
        obs["sample"] = pd.Categorical.from_codes(self.visit_of_cell, _numbered("visit", self.samples_per_donor))
        obs["condition"] = pd.Categorical.from_codes(self.treated, ["control", "treated"])
        return obs


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(1, count + 1)]


def _family(likelihood: str) -> Family:
    choices = simple_families()
    if likelihood not in choices:
        raise ValueError(unknown("likelihood", likelihood, sorted(choices)))
    return FAMILIES[likelihood]()


def _draw_loadings(n_features: int, n_factors: int, loading_sd: float, rng: np.random.Generator) -> np.ndarray:
    """Give the features a main factor each in turn, and small loadings on the others, (features, factors)."""
    loadings = rng.normal(0, loading_sd / 7, (n_features, n_factors))
    signs = np.where(rng.random(n_features) < POSITIVE_SHARE, 1, -1)
    features = np.arange(n_features)
    loadings[features, features % n_factors] = loading_sd * signs * rng.uniform(0.5, 1.5, n_features)
    return loadings


def _draw_modality(
    name: str,
    family: Family,
    *,
    mean_count: float,
    scores: np.ndarray,
    loadings: np.ndarray,
    offsets: np.ndarray,
    sample_of_cell: np.ndarray,
    rng: np.random.Generator,
) -> AnnData:
    """Draw values from scores (cells, factors), loadings (features, factors) and offsets (samples, features)."""
    n_cells = len(scores)
    n_features = len(loadings)
    mean = rng.normal(size=n_features)
    psi = rng.uniform(0.5, 1.5, n_features)
    log_size = rng.normal(0, LOG_DEPTH_SD if family.takes_size_factors else 0, n_cells)
    if family.link is not Link.IDENTITY:
        mean += np.log(mean_count)
        psi *= TYPICAL_OVERDISPERSION if family.has_dispersion else 0
    noise = Noise(dispersion=psi, df=np.full(n_features, STUDENT_DF))

    # A few cells at a time, so that sparse data are never dense as a whole.
    pieces: list[Any] = []
    for cells in tiles(n_cells, n_features):
        eta = mean + scores[cells] @ loadings.T + offsets[sample_of_cell[cells]] + log_size[cells, None]
        values = family.sample(eta, noise, rng).astype(np.float32)
        pieces.append(sparse.csr_matrix(values) if family.is_discrete else values)
    matrix = sparse.vstack(pieces, format="csr") if family.is_discrete else np.vstack(pieces)

    var = pd.DataFrame({"true_mean": mean, "true_psi": psi}, index=_numbered(name, n_features))
    modality = AnnData(matrix, var=var, varm={"true_loadings": loadings})
    if family.takes_size_factors:
        modality.obs["true_size_factor"] = np.exp(log_size)
    return modality
