"""The model that was asked for, in terms of the fitted features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .._model import variance
from .._model.gene_sets import FeatureName, Member, signed
from .._model.identification import check_identified, count_free_factors
from .._model.options import Options
from .._model.problem import Problem
from .._model.structure import Structure
from .._util.messages import listing, unknown, warn
from .schema import Schema


@dataclass(frozen=True)
class Layout:
    """All that a fit settles before it estimates anything."""

    schema: Schema
    structure: Structure
    program_names: list[str]
    links: np.ndarray
    """The two fitted features of each residual link."""
    missing_program_features: np.ndarray
    """A row of program and feature for each feature that a program had to do without."""

    @property
    def factor_names(self) -> list[str]:
        return [*self.program_names, *(f"Factor{k + 1}" for k in range(self.structure.n_free))]

    @property
    def donor_factor_names(self) -> list[str]:
        return [f"DonorFactor{k + 1}" for k in range(self.structure.n_donor_factors)]

    @classmethod
    def build(cls, schema: Schema, problem: Problem, options: Options) -> Layout:
        """Find the programs and links among the features, and refuse a model that can't be identified."""
        programs, missing = _find_programs(schema, options.programs)
        links = _find_links(schema, options.residual_links)
        _check_links(problem, links, options.noise)
        n_free = count_free_factors(options)
        structure = Structure.build(
            problem, schema.design, programs, links, n_free, options.n_donor_factors, options.noise
        )
        check_identified(problem, schema.design, structure, list(programs), links)
        layout = cls(schema, structure, list(programs), np.array(links, dtype=np.intp).reshape(-1, 2), missing)
        reserved = {*layout.factor_names[len(programs) :], *layout.donor_factor_names, *variance.TERMS}
        if taken := programs.keys() & reserved:
            raise ValueError(f"The name {listing(taken)} is used for another term of the model. Rename the program.")
        return layout


def listed_signs(schema: Schema, programs: Mapping[str, list[Member]]) -> np.ndarray:
    """Give each fitted feature the sign that each program lists it with, or zero, (p, programs)."""
    signs = np.zeros((len(schema.scale), len(programs)))
    for column, members in enumerate(programs.values()):
        for name, sign in map(signed, members):
            signs[schema.find(name), column] = sign
    return signs


def _find_programs(schema: Schema, programs: Mapping[str, list[Member]]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Find each program's fitted features, and list those that it has to do without."""
    found = {}
    missing = []
    reports = []
    for program, members in programs.items():
        places = {name: schema.find(name) for name, _ in map(signed, members)}
        found[program] = np.unique(np.concatenate([np.arange(0), *places.values()]))
        lacking = [str(name) for name in places if len(places[name]) == 0]
        missing += [(program, name) for name in lacking]
        if lacking:
            reports.append(f"{program}: {listing(lacking, 3)}")
    if reports:
        warn(
            f"Some features of {len(reports)} programs were not found, or are masked or barely detected. "
            + "; ".join(reports[:5])
        )
    return found, np.array(missing, dtype=object).reshape(-1, 2)


def _find_links(schema: Schema, pairs: list[list[FeatureName]]) -> list[tuple[int, int]]:
    links = set()
    for pair in pairs:
        first, second = sorted(_find_one(schema, name) for name in pair)
        if first == second:
            raise ValueError(f"A residual link joins {pair[0]!r} to itself, or to a duplicate of it.")
        links.add((first, second))
    return sorted(links)


def _find_one(schema: Schema, name: FeatureName) -> int:
    features = schema.features
    n_named = len(features.find_inputs(name))
    if n_named == 0:
        raise KeyError(unknown("feature", name, features.input_names))
    if n_named > 1:
        raise ValueError(f"Several features are called {name!r}. Write 'modality:name', or make the names unique.")
    places = schema.find(name)
    if len(places) == 0:
        raise ValueError(f"Feature {name!r} is masked or barely detected, so it can't have a residual link.")
    return int(places[0])


def _check_links(problem: Problem, links: list[tuple[int, int]], noise: str) -> None:
    if links and noise != "feature":
        raise ValueError("Residual links need a ψ for each feature. Use noise='feature'.")
    for link in links:
        for feature in link:
            modality = problem.modalities[problem.modality_of_feature[feature]]
            if not modality.is_exact:
                raise ValueError(
                    f"Residual links join Gaussian features without gaps, and those of {modality.name!r} aren't."
                )
