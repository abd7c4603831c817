"""`dimension` and `local_dependence`: structure that is left in the residuals' correlations."""

from __future__ import annotations

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from ..._model.identification import most_factors
from ..._model.structure import MAX_LINKS
from ..residual_structure import LARGE_CORRELATION, N_EIGENVALUES, ResidualStructure, strongest
from .checked import Checked
from .finding import Finding

N_STORED_PAIRS, N_MAPPED_PAIRS, MOST_NAMED_LINKS = 200, 24, 10


def dimension(checked: Checked, structure: ResidualStructure, rng: np.random.Generator) -> Finding:
    """Look for a further factor that could be measured with a reliability of a half, or less in a small panel."""
    sample, spectrum = checked.sample, structure.spectrum(rng)
    n_cells, n_features = sample.residuals.shape
    signal, aspect = min(1, n_features / 25), n_features / (n_cells * sample.free_share)
    # Sampling noise lifts an eigenvalue. One that is too weak to leave the noise stays below `noise_limit`.
    size = (1 + signal) * (1 + aspect / signal) if signal**2 > aspect else (1 + signal) * (1 + np.sqrt(aspect))
    n_more = max(int((spectrum.values > max(size, spectrum.noise_limit)).sum()), 1)
    weights = spectrum.vectors[:, 0] ** 2
    leading = sample.features[np.argsort(-weights)[: max((weights > 2 * weights.mean()).sum(), 3)]]
    count = f"{'at least ' * (n_more == N_EIGENVALUES)}{n_more} more factor{'s' * (n_more > 1)}"
    shape = checked.fit.structure
    remedy = f"Try `n_factors={shape.n_free + n_more}`, or compare with `mf.tl.select_n_factors`."
    if shape.n_factors + n_more > most_factors(checked.problem, "feature"):
        remedy = "So few features or cells can't identify that many. Fit more features, or add `residual_links`."
    return Finding(
        "dimension",
        "eigenvalue",
        "the largest eigenvalue of the residual correlations",
        spectrum.values[0],
        size,
        spectrum.noise_limit,
        f"The residuals hold {count}, the first led by {checked.names(leading)}.",
        remedy,
        _unchecked_features(checked),
        features=leading,
    )


def local_dependence(checked: Checked, pairs: pd.DataFrame) -> Finding:
    """Look for two features that share something besides the factors."""
    header = "local_dependence", "pair", "the strongest residual correlation of two features"
    if pairs.empty:
        return Finding(*header, observation="too few cells have any two features.")
    size = pairs["correlation"].abs()
    flagged = size > pairs["noise_limit"].clip(lower=LARGE_CORRELATION)
    features = checked.sample.features[pairs[["first", "second"]].to_numpy()[: max(flagged.sum(), 1)]]
    first, second = checked.labels[features[0]]
    others = f" {len(features) - 1}{' or more' * bool(flagged.all())} other pairs are flagged." * (len(features) > 1)
    return Finding(
        *header,
        size.iloc[0],
        LARGE_CORRELATION,
        pairs["noise_limit"].iloc[0],
        f"The residuals of {first!r} and {second!r} correlate at {pairs['correlation'].iloc[0]:.2f}.{others}",
        _pair_remedy(checked, features),
        _unchecked_features(checked),
        features=pd.unique(features.ravel()),
    )


def _pair_remedy(checked: Checked, pairs: np.ndarray) -> str:
    problem, layout = checked.problem, checked.fit.layout
    if len(pairs) > MOST_NAMED_LINKS or len(pairs) + len(layout.links) > MAX_LINKS:
        return "So many pairs point to a missing factor: raise `n_factors`. `mf.pl.residual_correlation` shows them."
    if all(problem.modalities[index].is_exact for index in problem.modality_of_feature[pairs.ravel()]):
        links = [tuple(map(str, checked.labels[pair])) for pair in pairs]
        return f"Add `residual_links={links}`, or leave out one feature of each pair with `mask_var`."
    return f"Leave out one feature of each pair with `mask_var`, such as {checked.names(pd.unique(pairs[:, 1]), 10)}."


def _unchecked_features(checked: Checked) -> str:
    n_all = int(checked.problem.present.sum())
    n_used = len(checked.sample.features)
    return f"Only {n_used:,} of the {n_all:,} features were compared." * (n_used < n_all)


def _shown_features(structure: ResidualStructure, pairs: pd.DataFrame, owner: np.ndarray) -> np.ndarray:
    """Take the features of some pairs, by modality, with those that correlate next to each other."""
    shown = pd.unique(pairs[["first", "second"]].to_numpy().ravel())
    if len(shown) > 2:
        distance = 1 - np.abs(np.nan_to_num(structure.correlation[np.ix_(shown, shown)]))
        shown = shown[hierarchy.leaves_list(hierarchy.linkage(distance[np.triu_indices(len(shown), 1)], "average"))]
    return shown[np.argsort(owner[shown], kind="stable")]


def correlation_tables(checked: Checked, structure: ResidualStructure, pairs: pd.DataFrame) -> dict[str, object]:
    """Keep what a plot needs: the top pairs, their features' matrix, and a summary for each two modalities."""
    features, owner = checked.sample.features, checked.owner
    across = owner[pairs["first"]] != owner[pairs["second"]]
    shown = _shown_features(structure, strongest(pairs, across, N_MAPPED_PAIRS), owner)
    pairs = strongest(pairs, across, N_STORED_PAIRS).reset_index(drop=True)
    names = np.array([modality.name for modality in checked.problem.modalities], dtype=object)
    table = pairs.copy()
    for side in ("first", "second"):
        table[side] = checked.labels[features[pairs[side]]]
        table[f"{side}_modality"], table[f"{side}_index"] = names[owner[pairs[side]]], features[pairs[side]]
    table["flagged"] = table["correlation"].abs() > table["noise_limit"].clip(lower=LARGE_CORRELATION)
    blocks = []
    for first, second in combinations_with_replacement(checked.modalities, 2):
        rows, columns = (slice(*np.searchsorted(owner, [index, index + 1])) for index in (first, second))
        values = np.abs(structure.correlation[rows, columns])
        blocks.append(
            (names[first], names[second], *structure.spread(rows, columns), np.fmax.reduce(values, axis=None))
        )
    return {
        "pairs": table,
        "modalities": pd.DataFrame(blocks, columns=["first", "second", "rms", "chance_rms", "largest"]),
        "features": pd.DataFrame({"modality": names[owner[shown]], "index": features[shown]}),
        "matrix": structure.correlation[np.ix_(shown, shown)],
    }
