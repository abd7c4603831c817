"""`dimension` and `local_dependence`: structure that is left in the residuals' correlations.

A table of `pairs` is that of `ResidualStructure.pairs`, whose `first` and `second` are places in `sample.features`.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from ..._fit.number.rare import outlying_cells
from ..._model.identification import most_factors
from ..._model.structure import MAX_LINKS
from ..residual_structure import LARGE_CORRELATION, N_EIGENVALUES, ResidualStructure, strongest
from .checked import Checked
from .finding import Finding, largest_above

N_STORED_PAIRS = 200
N_MAPPED_PAIRS = 24
MOST_NAMED_LINKS = 10
SMALL_PANEL = 25
"""With fewer features than this, a weaker factor already matters."""


def dimension(checked: Checked, structure: ResidualStructure, rng: np.random.Generator) -> Finding:
    """Look for a further factor that could be measured with a reliability of a half, or less in a small panel."""
    spectrum = structure.spectrum(rng)
    size = _eigenvalue_that_matters(checked)
    n_large = int((spectrum.values > max(size, spectrum.noise_limit)).sum())
    n_more = max(n_large, 1)
    count = "1 more factor" if n_more == 1 else f"{n_more} more factors"
    if n_more == N_EIGENVALUES:
        count = f"at least {count}"

    weights = spectrum.vectors[:, 0] ** 2
    leading = checked.sample.features[largest_above(weights, 2 * weights.mean(), fewest=3)]

    outlying = outlying_cells(checked.sample.residuals @ spectrum.vectors[:, :1])
    if len(outlying) and checked.fit.options.moderate:
        remedy = "A handful of outlying cells holds it, and they take no factor. Consider removing them."
    elif checked.fit.n_factors + n_more > most_factors(checked.problem, "feature"):
        remedy = "So few features or cells can't identify that many. Fit more features, or add `residual_links`."
    else:
        remedy = f"Try `n_factors={checked.fit.structure.n_free + n_more}`, or compare with `mf.tl.select_n_factors`."
    return Finding(
        check="dimension",
        part="eigenvalue",
        statistic="the largest eigenvalue of the residual correlations",
        value=spectrum.values[0],
        size=size,
        noise=spectrum.noise_limit,
        observation=f"The residuals hold {count}, the first led by {checked.feature_listing(leading)}.",
        remedy=remedy,
        blind_spot=_unchecked_features(checked),
        features=leading,
    )


def _eigenvalue_that_matters(checked: Checked) -> float:
    n_cells, n_features = checked.sample.residuals.shape
    signal = min(1, n_features / SMALL_PANEL)
    aspect = n_features / (n_cells * checked.sample.free_share)
    # Sampling noise lifts an eigenvalue. One that is too weak to leave the noise stays below `noise_limit`.
    lift = aspect / signal if signal**2 > aspect else np.sqrt(aspect)
    return (1 + signal) * (1 + lift)


def local_dependence(checked: Checked, pairs: pd.DataFrame) -> Finding:
    """Look for two features that share something besides the factors."""
    finding = Finding(
        check="local_dependence", part="pair", statistic="the strongest residual correlation of two features"
    )
    if pairs.empty:
        return replace(finding, observation="too few cells have any two features.")

    flagged = _is_flagged(pairs)
    n_faulty = max(flagged.sum(), 1)
    faulty = checked.sample.features[pairs[["first", "second"]].to_numpy()[:n_faulty]]
    first, second = checked.labels[faulty[0]]
    correlation = pairs["correlation"].iloc[0]
    observation = f"The residuals of {first!r} and {second!r} correlate at {correlation:.2f}."
    if n_faulty > 1:
        # The table holds only the strongest pairs.
        or_more = " or more" if flagged.all() else ""
        observation += f" {n_faulty - 1}{or_more} other pairs are flagged."
    return replace(
        finding,
        value=abs(correlation),
        size=LARGE_CORRELATION,
        noise=pairs["noise_limit"].iloc[0],
        observation=observation,
        remedy=_pair_remedy(checked, faulty),
        blind_spot=_unchecked_features(checked),
        features=pd.unique(faulty.ravel()),
    )


def _is_flagged(pairs: pd.DataFrame) -> pd.Series:
    return pairs["correlation"].abs() > pairs["noise_limit"].clip(lower=LARGE_CORRELATION)


def _pair_remedy(checked: Checked, faulty: np.ndarray) -> str:
    """Advise on some pairs of fitted features, (pairs, 2)."""
    problem = checked.problem
    n_links = len(checked.fit.layout.links) + len(faulty)
    if len(faulty) > MOST_NAMED_LINKS or n_links > MAX_LINKS:
        return "So many pairs point to a missing factor: raise `n_factors`. `mf.pl.residual_correlation` shows them."
    if all(problem.modalities[index].is_exact for index in problem.modality_of_feature[faulty.ravel()]):
        links = [(str(first), str(second)) for first, second in checked.labels[faulty]]
        return f"Add `residual_links={links}`, or leave out one feature of each pair with `mask_var`."
    seconds = checked.feature_listing(pd.unique(faulty[:, 1]), limit=MOST_NAMED_LINKS)
    return f"Leave out one feature of each pair with `mask_var`, such as {seconds}."


def _unchecked_features(checked: Checked) -> str:
    n_present = int(checked.problem.present.sum())
    n_compared = len(checked.sample.features)
    if n_compared < n_present:
        return f"Only {n_compared:,} of the {n_present:,} features were compared."
    return ""


def correlation_tables(checked: Checked, structure: ResidualStructure, pairs: pd.DataFrame) -> dict[str, object]:
    """Keep what a plot needs: the top pairs, their features' matrix, and a summary for each two modalities."""
    modality = checked.modality_of_compared
    across = modality[pairs["first"]] != modality[pairs["second"]]
    shown = _shown_features(structure, strongest(pairs, across, N_MAPPED_PAIRS), modality)
    shown_features = checked.sample.features[shown]
    return {
        "pairs": _named_pairs(checked, strongest(pairs, across, N_STORED_PAIRS)),
        "modalities": _modality_summary(checked, structure),
        "features": pd.DataFrame(
            {"modality": checked.fit.features.modality_names[shown_features], "index": shown_features}
        ),
        "matrix": structure.correlation[np.ix_(shown, shown)],
    }


def _shown_features(structure: ResidualStructure, pairs: pd.DataFrame, modality: np.ndarray) -> np.ndarray:
    """Take the features of some pairs, by modality, with those that correlate next to each other."""
    shown = pd.unique(pairs[["first", "second"]].to_numpy().ravel())
    if len(shown) > 2:
        distance = 1 - np.abs(np.nan_to_num(structure.correlation[np.ix_(shown, shown)]))
        tree = hierarchy.linkage(distance[np.triu_indices(len(shown), 1)], "average")
        shown = shown[hierarchy.leaves_list(tree)]
    return shown[np.argsort(modality[shown], kind="stable")]


def _named_pairs(checked: Checked, pairs: pd.DataFrame) -> pd.DataFrame:
    table = pairs.reset_index(drop=True)
    for side in ("first", "second"):
        features = checked.sample.features[table[side]]
        table[side] = checked.labels[features]
        table[f"{side}_modality"] = checked.fit.features.modality_names[features]
        table[f"{side}_index"] = features
    table["flagged"] = _is_flagged(table)
    return table


def _modality_summary(checked: Checked, structure: ResidualStructure) -> pd.DataFrame:
    """Make a row for the correlations within each modality, and for those between each two."""
    spans = {}
    for index in checked.modalities:
        start, stop = np.searchsorted(checked.modality_of_compared, [index, index + 1])
        spans[index] = slice(start, stop)

    rows = []
    for first, second in combinations_with_replacement(checked.modalities, 2):
        rms, chance_rms = structure.spread(spans[first], spans[second])
        sizes = np.abs(structure.correlation[spans[first], spans[second]])
        rows.append(
            {
                "first": checked.modalities[first].name,
                "second": checked.modalities[second].name,
                "rms": rms,
                "chance_rms": chance_rms,
                # Unlike `nanmax`, this doesn't warn where all are NaN.
                "largest": np.fmax.reduce(sizes, axis=None),
            }
        )
    return pd.DataFrame(rows)
