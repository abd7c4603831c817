"""Find a fit's modalities and features in a query."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from .._prepare.features import match_features
from .._util.messages import listing, logger, unknown
from .assays import Assay
from .stored import Stored

_AMBIGUOUS = "The features could belong to more than one modality. Say which with `modality=`."


class Match(NamedTuple):
    """Where one of the model's modalities is in the query."""

    assay: Assay
    columns: np.ndarray
    """The assay's column for each input feature, or -1."""
    fitted_columns: np.ndarray
    """The same for the fitted features."""

    @property
    def share(self) -> float:
        """Of the fitted features that it has."""
        return float(np.mean(self.fitted_columns >= 0))

    def overlaps(self, other: Match) -> bool:
        """Say whether both take some column of one assay."""
        is_shared = np.isin(self.columns[self.columns >= 0], other.columns)
        return self.assay is other.assay and bool(is_shared.any())


def match_query(
    reference: Stored, assays: dict[str, Assay], chosen: str | None, gene_symbols: str | None
) -> dict[str, Match]:
    """Pair the model's modalities with the query's assays: by their names, or else by those of their features.

    `chosen` names the modality that an AnnData stands for.
    """
    matcher = _Matcher(reference, gene_symbols)
    names = reference.fit.modality_names
    is_multimodal = next(iter(assays.values())).container.is_multimodal
    matched = _namesakes(matcher, names, assays) if is_multimodal else {}
    if not matched:
        is_one_matrix = len(set(reference.origin.modalities.values())) == 1 and not reference.container.is_multimodal
        if is_multimodal and len(names) > 1 and not is_one_matrix:
            raise ValueError(f"The query has none of the modalities {listing(names)}. Rename its own.")
        if chosen is not None and chosen in assays:
            assays = {chosen: assays[chosen]}
        elif chosen is not None and chosen in names:
            names = [chosen]
        elif chosen is not None:
            raise KeyError(unknown("modality", chosen, assays if is_multimodal else names))
        matched = _plausible({name: matcher.best_match(name, list(assays.values())) for name in names})
    for name, found in matched.items():
        n_found = np.count_nonzero(found.fitted_columns >= 0)
        logger.info("%s: the query has %d of %d fitted features.", name, n_found, len(found.fitted_columns))
    return matched


class _Matcher:
    """Finds the model's features in a query."""

    def __init__(self, reference: Stored, gene_symbols: str | None) -> None:
        self.schema = reference.fit.schema
        self.feature_types = reference.origin.feature_types
        # The reference's current names win a tie with those from the time of the fit.
        self.namings = [reference.features(), reference.fit.features]
        self.gene_symbols = gene_symbols
        self.modality_of = {name: name.removesuffix(f" ({self.feature_types.get(name)})") for name in self.schema.names}

    def match(self, name: str, assay: Assay) -> Match:
        """Match one of the model's modalities with an assay, by the naming that finds most."""
        available = assay.feature_names(self.gene_symbols)
        fitted = self.schema.modalities[self.schema.features.modality_index(name)].fitted
        matches = []
        for naming in self.namings:
            columns = match_features(naming.input_names[naming.inputs_of(name)], available, assay.modality, name)
            matches.append(Match(assay, columns, columns[fitted]))
        return max(matches, key=lambda found: found.share)

    def best_match(self, name: str, assays: list[Assay]) -> Match | None:
        """Find the assay that has a modality's type of feature, or else most of its features."""
        feature_type = self.feature_types.get(name)
        candidates = [assay for assay in assays if feature_type is not None and assay.feature_type == feature_type]
        if not candidates:
            # An antibody may have the name of a gene, but an assay that has another modality's type isn't this one.
            other_types = set(self.feature_types.values()) - {feature_type}
            candidates = [assay for assay in assays if assay.feature_type not in other_types]
        matches = sorted((self.match(name, assay) for assay in candidates), key=lambda found: -found.share)
        if len(matches) > 1 and matches[1].share > matches[0].share / 2:
            raise ValueError(_AMBIGUOUS)
        return matches[0] if matches else None


def _namesakes(matcher: _Matcher, names: list[str], assays: dict[str, Assay]) -> dict[str, Match]:
    """Match the modalities that a MuData has by name, though one side may hold several assays under that name."""
    matched = {}
    for name in names:
        modality = matcher.modality_of[name]
        parts = [assay for assay in assays.values() if assay.modality == modality]
        found = matcher.match(name, assays[name]) if name in assays else matcher.best_match(name, parts)
        if found is not None:
            matched[name] = found
    if any(first.overlaps(second) for first, second in combinations(matched.values(), 2)):
        raise ValueError(f"The query's features of {listing(matched)} have the same names. Add their `feature_types`.")
    return {name: found for name, found in matched.items() if name in assays or found.share > 0}


def _plausible(best_matches: dict[str, Match | None]) -> dict[str, Match]:
    """Drop each match that has only a few names in common with an assay that another modality fits far better."""
    matches = {name: found for name, found in best_matches.items() if found is not None}
    if not matches:
        raise ValueError(f"The query's types of feature aren't those of {listing(best_matches)}. Check `modality=`.")
    kept: dict[str, Match] = {}
    for name, found in matches.items():
        best_share = max(other.share for other in matches.values() if other.assay is found.assay)
        if found.share > best_share / 2:
            if any(found.overlaps(other) for other in kept.values()):
                raise ValueError(_AMBIGUOUS)
            kept[name] = found
    # Where no name matches, reading the first modality says which names it wants.
    return kept or dict([next(iter(matches.items()))])
