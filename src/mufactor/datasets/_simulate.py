from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from .._model.families import FAMILIES, Link, Noise, simple_families
from .._util.grouping import tiles
from .._util.labels import by_modality
from .._util.messages import unknown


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
    families, means = by_modality(likelihood, list(sizes), "gaussian"), by_modality(mean_count, list(sizes), None)
    n_samples, has_samples = n_donors * samples_per_donor, samples_per_donor > 1
    shares = np.cumsum(generator.permutation(np.geomspace(1, imbalance, n_samples)))
    sample = np.searchsorted(shares / shares[-1], (np.arange(n_cells) + 0.5) / n_cells)
    donor, visit = np.divmod(sample, samples_per_donor)
    treated = (visit if has_samples else donor) % 2

    def nested(width: int, of_donors: float, of_samples: float) -> np.ndarray:
        effects = np.repeat(generator.normal(0, of_donors, (n_donors, width)), samples_per_donor, axis=0)
        return effects + generator.normal(0, of_samples * has_samples, (n_samples, width))

    scores = generator.standard_normal((n_cells, n_factors)) + nested(n_factors, donor_sd, sample_sd)[sample]
    scores[:, 0] += effect * (treated - 0.5)
    obs = pd.DataFrame(index=[f"cell{i + 1}" for i in range(n_cells)])
    obs["donor"] = pd.Categorical.from_codes(donor, [f"donor{j + 1}" for j in range(n_donors)])
    obs["sample"] = pd.Categorical.from_codes(visit, [f"visit{s + 1}" for s in range(samples_per_donor)])
    obs["condition"] = pd.Categorical.from_codes(treated, ["control", "treated"])
    modalities = {}
    for index, (name, size) in enumerate(sizes.items()):
        cells = np.flatnonzero(generator.random(n_cells) >= (missing if index else 0))
        loadings = generator.normal(0, loading_sd / 7, (size, n_factors))
        signs = np.where(generator.random(size) < 0.8, 1, -1)
        loadings[np.arange(size), np.arange(size) % n_factors] = loading_sd * signs * generator.uniform(0.5, 1.5, size)
        level = means[name] or (20 if index and families[name] != "bernoulli" else 0.08)
        offsets = nested(size, offset_sd, offset_sd / 2)
        modality = _modality(name, families[name], level, scores[cells], loadings, offsets, sample[cells], generator)
        modality.obs_names, modality.var["true_donor_var"] = obs.index[cells], offset_sd**2
        modalities[name] = modality
    mdata = MuData(modalities)
    mdata.obs[list(obs)] = obs
    mdata.obsm["true_scores"] = scores
    return mdata


def _modality(
    name: str,
    likelihood: str,
    level: float,
    scores: np.ndarray,
    loadings: np.ndarray,
    offsets: np.ndarray,
    sample: np.ndarray,
    rng: np.random.Generator,
) -> AnnData:
    if likelihood not in (choices := simple_families()):
        raise ValueError(unknown("likelihood", likelihood, sorted(choices)))
    family, n_features = FAMILIES[likelihood](), len(loadings)
    mean, psi = rng.normal(size=n_features), rng.uniform(0.5, 1.5, n_features)
    log_size = rng.normal(0, 0.3 * family.takes_size_factors, len(scores))
    if family.link is not Link.IDENTITY:
        mean, psi = mean + np.log(level), 0.3 * psi * family.has_dispersion
    pieces: list[Any] = []
    for cells in tiles(len(scores), n_features):
        eta = mean + scores[cells] @ loadings.T + offsets[sample[cells]] + log_size[cells, None]
        values = family.sample(eta, Noise(psi, np.full(n_features, 4.0)), rng).astype(np.float32)
        pieces.append(sparse.csr_matrix(values) if family.is_discrete else values)
    var = pd.DataFrame({"true_mean": mean, "true_psi": psi}, index=[f"{name}{i + 1}" for i in range(n_features)])
    matrix = sparse.vstack(pieces, format="csr") if family.is_discrete else np.vstack(pieces)
    modality = AnnData(matrix, var=var, varm={"true_loadings": loadings})
    if family.takes_size_factors:
        modality.obs["true_size_factor"] = np.exp(log_size)
    return modality
