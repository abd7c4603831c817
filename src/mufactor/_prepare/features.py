"""The one lookup of features by name.

Features have two numberings. *Input* features are all those that the modalities had, side by side. *Fitted* features
are those that the model uses, in the same order. Every array of the model is over the fitted ones.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._model.families import Likelihood
from .._model.gene_sets import FeatureName
from .._util.labelled import by_feature
from .._util.labels import as_names, by_modality, match
from .._util.messages import listing, unknown


@dataclass(frozen=True)
class Features:
    """The names of the input features, and which of them are fitted."""

    modalities: list[str]
    input_modality: np.ndarray
    """Each input feature's place in `modalities`."""
    input_names: np.ndarray
    fitted: np.ndarray
    """Where the fitted features stand among the input ones."""

    @classmethod
    def named(cls, names: Mapping[str, np.ndarray], fitted: Iterable[np.ndarray] | None = None) -> Features:
        """Stack each modality's names, and its columns that are `fitted`. By default all are."""
        sizes = [len(modality_names) for modality_names in names.values()]
        columns = [np.arange(size) for size in sizes] if fitted is None else fitted
        starts = np.cumsum([0, *sizes[:-1]])
        return cls(
            modalities=list(names),
            input_modality=np.repeat(np.arange(len(sizes)), sizes),
            input_names=np.concatenate(list(names.values())),
            fitted=np.concatenate([start + chosen for start, chosen in zip(starts, columns, strict=True)]),
        )

    def __len__(self) -> int:
        return len(self.fitted)

    @cached_property
    def modality(self) -> np.ndarray:
        """Each fitted feature's place in `modalities`."""
        return self.input_modality[self.fitted]

    @property
    def modality_names(self) -> np.ndarray:
        """The name of each fitted feature's modality."""
        return np.array(self.modalities, dtype=object)[self.modality]

    @property
    def names(self) -> np.ndarray:
        """The fitted features' own names, which may repeat."""
        return self.input_names[self.fitted]

    @cached_property
    def labels(self) -> pd.Index:
        """The fitted features' names, with the modality before a name that several have, as in `"rna:CD4"`."""
        pairs = list(zip(self.modality_names, self.names, strict=True))
        n_modalities = Counter(name for _, name in set(pairs))
        return pd.Index([name if n_modalities[name] == 1 else f"{modality}:{name}" for modality, name in pairs])

    @property
    def index(self) -> pd.MultiIndex:
        """The fitted features' modalities and names, for the rows of a table."""
        return pd.MultiIndex.from_arrays([self.modality_names, self.names], names=["modality", "feature"])

    def inputs_of(self, modality: str) -> slice:
        """Find a modality among the input features."""
        return _span(self.input_modality, self.modality_index(modality))

    def fitted_of(self, modality: str) -> slice:
        """Find a modality among the fitted features."""
        return _span(self.modality, self.modality_index(modality))

    def modality_index(self, modality: str | None) -> int:
        """Find a modality's place. It needn't be named if it is the only one."""
        if modality is None and len(self.modalities) > 1:
            raise ValueError(f"Name a modality: {listing(self.modalities)}.")
        if modality is not None and modality not in self.modalities:
            raise KeyError(unknown("fitted modality", modality, self.modalities))
        return 0 if modality is None else self.modalities.index(modality)

    def over_inputs(self, values: np.ndarray, fill: float | bool = np.nan) -> np.ndarray:
        """Put the rows of the fitted features among rows for all input features."""
        widened = np.full((len(self.input_names), *values.shape[1:]), fill)
        widened[self.fitted] = values
        return widened

    def find_inputs(self, name: FeatureName) -> list[int]:
        """Find the input features with a name or position. A name that several modalities have means them all."""
        return self._places.get(name, [])

    def find(self, name: FeatureName) -> np.ndarray:
        """Find the fitted features with a name."""
        places = self._fitted_place[self.find_inputs(name)]
        return places[places >= 0]

    def choose(self, modality: str | None, wanted: str | Iterable[str] | None = None) -> tuple[np.ndarray, pd.Index]:
        """Find and label the `wanted` fitted features of a modality. `None` means all of either."""
        span = slice(0, len(self)) if modality is None else self.fitted_of(modality)
        labels = self.labels if modality is None else pd.Index(self.names)
        if wanted is None:
            return np.r_[span], labels[span]
        chosen: list[int] = []
        for name in as_names(wanted):
            found = [place for place in self.find(str(name)) if span.start <= place < span.stop]
            if not found:
                raise KeyError(unknown("fitted feature", name, labels[span]))
            chosen += found
        if not chosen:
            raise ValueError("`features` is empty. Name at least one feature, or leave it out.")
        places = pd.unique(np.array(chosen))
        return places, labels[places]

    def marked(self, names: str | Iterable[str]) -> np.ndarray:
        """Mark the fitted features that have any of these names. Each must name some input feature."""
        is_named = np.zeros(len(self), dtype=bool)
        for name in map(str, as_names(names)):
            if not self.find_inputs(name):
                raise KeyError(unknown("feature", name, self.input_names))
            is_named[self.find(name)] = True
        return is_named

    def full_name(self, place: int) -> str:
        """Name an input feature with its modality."""
        modality = self.modalities[self.input_modality[place]]
        return f"{modality}:{_bare(self.input_names[place], modality)}"

    @cached_property
    def _places(self) -> dict[FeatureName, list[int]]:
        places = defaultdict(list)
        for place, (index, name) in enumerate(zip(self.input_modality.tolist(), self.input_names, strict=True)):
            modality = self.modalities[index]
            bare = _bare(name, modality)
            for key in (place, bare, f"{modality}:{bare}"):
                places[key].append(place)
        return dict(places)

    @cached_property
    def _fitted_place(self) -> np.ndarray:
        return self.over_inputs(np.arange(len(self)), fill=-1)


def match_features(wanted: Iterable[str], available: Iterable[str], *modalities: str) -> np.ndarray:
    """Find each wanted name among the available ones, or -1, whether or not either has these modalities as prefix."""
    return match((_bare(name, *modalities) for name in wanted), (_bare(name, *modalities) for name in available))


def with_settings_by_feature(likelihood: Any, names: Mapping[str, np.ndarray | None]) -> Any:
    """Put each labelled setting of a family, such as `Censored`'s limits, in the order of its modality's features."""
    requests = by_modality(likelihood, list(names), "auto")
    matched = {}
    for modality, request in requests.items():
        settings = vars(request) if isinstance(request, Likelihood) else {}
        for key, values in settings.items():
            if isinstance(values, pd.Series) and (features := names[modality]) is not None:
                ordered = by_feature(values, features, f"`{key}` of modality {modality!r}")
                request = replace(request, **{key: ordered.to_numpy(dtype=float, na_value=np.nan)})
                matched[modality] = request
    return requests | matched if matched else likelihood


def _bare(name: str, *modalities: str) -> str:
    """Take off the prefix that `MuData.var_names_make_unique` adds."""
    for modality in modalities:
        name = name.removeprefix(f"{modality}:")
    return name


def _span(sorted_codes: np.ndarray, code: int) -> slice:
    return slice(*np.searchsorted(sorted_codes, [code, code + 1]).tolist())
