"""Simulated mixtures with known classes, and the share of a cell's neighbours that are like it."""

import anndata
import mudata
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.neighbors import NearestNeighbors


def simulate_scores(
    rng, n_cells=3000, n_classes=4, n_factors=6, n_donors=8, distance=6.0, effect_sd=0.3, shift_sd=0.5, shares=None
):
    """Classes `distance` apart with unlike covariances, in donors that move each and have their own `shares`.

    Half of the donors are treated, which changes nothing.
    """
    means = np.linalg.qr(rng.normal(size=(n_factors, n_factors)))[0][:n_classes] * distance / np.sqrt(2)
    roots = np.eye(n_factors) + rng.normal(0, 0.3 / np.sqrt(n_factors), (n_classes, n_factors, n_factors))
    shares = softmax(rng.normal(0, 0.5, (n_donors, n_classes)), axis=1) if shares is None else np.asarray(shares)
    donor = np.arange(n_cells) % n_donors
    classes = (shares.cumsum(axis=1)[donor, :-1] < rng.random((n_cells, 1))).sum(axis=1)
    effects = rng.normal(0, effect_sd, (n_donors, n_classes, n_factors))
    effects += rng.normal(0, shift_sd, (n_donors, 1, n_factors))
    scores = means[classes] + effects[donor, classes]
    for class_index, root in enumerate(roots):
        members = classes == class_index
        scores[members] += rng.normal(size=(members.sum(), n_factors)) @ root
    labels = {"donor": donor, "class": classes, "condition": np.where(donor % 2, "treated", "control")}
    obs = pd.DataFrame(labels, index=[f"cell{i}" for i in range(n_cells)]).astype(str).astype("category")
    return scores, obs


def measure(rng, scores, obs, missing=0.0, counts=False):
    """Two modalities. Only `"adt"` sees the last two factors, and a share of the cells lack it."""
    n_factors = scores.shape[1]
    modalities = {}
    for name, n_features in (("rna", 10 * n_factors), ("adt", 3 * n_factors)):
        loadings = rng.normal(0, 0.3, (n_features, n_factors))
        if name == "rna":
            loadings[:, -2:] = 0
        else:
            loadings[:, -2:] *= 2
        kept = rng.random(len(scores)) >= (missing if name == "adt" else 0)
        signal = (scores[kept] - scores.mean(axis=0)) @ loadings.T
        if counts and name == "rna":
            values = rng.poisson(np.exp(signal / 2 + rng.normal(0.5, 0.7, (len(signal), 1))))
        else:
            values = signal + rng.normal(size=signal.shape)
        var = pd.DataFrame(index=[f"{name}{i}" for i in range(n_features)])
        modalities[name] = anndata.AnnData(values.astype(np.float32), obs[kept][[]], var)
    mdata = mudata.MuData(modalities)
    mdata.obs[list(obs)] = obs
    mdata.obs["lacks"] = ~mdata.obs_names.isin(modalities["adt"].obs_names)
    return mdata


def simulate_mixture(seed=0, missing=0.0, counts=False, **options):
    rng = np.random.default_rng(seed)
    return measure(rng, *simulate_scores(rng, **options), missing, counts)


def neighbour_shares(embedding, labels, cells=None):
    """For each column, the share of 30 nearest neighbours that have a cell's own label."""
    cells = np.arange(len(embedding)) if cells is None else np.arange(len(embedding))[cells]
    neighbours = NearestNeighbors(n_neighbors=31).fit(embedding).kneighbors(embedding[cells], return_distance=False)
    shares = {}
    for name, values in labels.items():
        codes, _ = pd.factorize(values)
        shares[name] = float((codes[neighbours[:, 1:]] == codes[cells, None]).mean())
    return shares


def matched(probabilities, classes):
    """Name each fitted class for its commonest true one. Return those classes' probabilities, and the truth."""
    truth = np.eye(classes.cat.categories.size)[classes.cat.codes]
    return probabilities @ np.eye(truth.shape[1])[(probabilities.T @ truth).argmax(axis=1)], truth
