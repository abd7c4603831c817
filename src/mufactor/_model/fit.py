"""Fitting, step by step, and the record that it leaves."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from . import memory, parallel, variance
from .effects import Effects
from .exact import ExactEngine
from .gene_sets import FeatureIndex, as_pairs, as_sets
from .general import GeneralEngine
from .general_start import general_start
from .hierarchy import Hierarchy
from .inputs import Aligned
from .labels import listing
from .parameters import Parameters
from .posterior import Posterior
from .problem import Problem
from .rotation import canonical_basis
from .schema import DEFAULT_FACTORS, Metadata, Schema
from .solver import Engine, State, solve
from .start import gaussian_start
from .structure import IdentificationWarning, Structure, most_factors
from .transfer import Transfer

logger = logging.getLogger("mufactor")


@dataclass(frozen=True)
class Layout:
    """The model that was asked for, in terms of the used features."""

    schema: Schema
    structure: Structure
    program_names: list[str]
    links: np.ndarray
    missing_program_features: np.ndarray
    """A row of program and feature for each feature that a program had to do without."""

    @property
    def factor_names(self) -> list[str]:
        return [*self.program_names, *(f"Factor{k + 1}" for k in range(self.structure.n_free))]

    @property
    def donor_factor_names(self) -> list[str]:
        return [f"DonorFactor{k + 1}" for k in range(self.structure.n_donor_factors)]


@dataclass(frozen=True)
class Fit:
    """Everything that a fitted model holds."""

    layout: Layout
    parameters: Parameters
    effects: Effects
    transfer: Transfer
    is_exact: bool
    converged: bool
    objectives: np.ndarray
    n_parameters: int
    mean_weight: np.ndarray
    """Each feature's mean weight over the cells that have its modality."""
    term_names: list[str]
    variance_parts: np.ndarray
    """Each feature's variance from each factor, each donor factor, then each of `term_names`."""

    @parallel.instead_of_blas()
    def infer(
        self, inputs: Mapping[str, Aligned], metadata: Metadata, *, reuse: bool, start: np.ndarray | None = None
    ) -> Posterior:
        """Find the posterior of any cells. With `reuse`, fitted donors and samples keep their effects."""
        problem, parameters = self._pose(inputs, metadata, reuse)
        engine, state, _ = self._settle(problem, parameters, start)
        posterior = engine.posterior(state)
        posterior.known_covariance = self.effects.known_covariance(posterior) if reuse else None
        return posterior

    def log_likelihood(self, inputs: Mapping[str, Aligned], metadata: Metadata) -> float:
        """Evaluate any cells, with the effects of their donors and samples integrated out."""
        engine, state, objective = self._settle(*self._pose(inputs, metadata, reuse=False), None)
        return engine.summarise(state)[1].objective if objective is None else objective

    def hierarchy_of(self, n_cells: int, metadata: Metadata) -> Hierarchy:
        """Nest new cells in the levels that the model has."""
        levels = {"groups": self.effects.has_donors, "samples": self.effects.has_samples}
        for name, is_modelled in levels.items():
            if is_modelled and getattr(metadata, name) is None:
                raise ValueError(f"This model was fitted with `{name}`, so it needs `{name}` here too.")
        return Hierarchy.build(n_cells, *(getattr(metadata, name) if used else None for name, used in levels.items()))

    def _pose(self, inputs: Mapping[str, Aligned], metadata: Metadata, reuse: bool) -> tuple[Problem, Parameters]:
        schema = self.layout.schema
        problem = schema.pose(inputs, metadata, self.hierarchy_of(_n_cells(inputs), metadata))
        memory.check(problem, self.layout.structure)
        features = schema.positions(problem)
        return replace(problem, known=self.effects.known(problem, features) if reuse else None), self.parameters.take(
            features
        )

    def _settle(
        self, problem: Problem, parameters: Parameters, start: np.ndarray | None
    ) -> tuple[Engine, State, float | None]:
        if problem.is_exact:
            return ExactEngine(problem), State(parameters), None
        engine = GeneralEngine(problem, self.layout.structure.n_varying)
        state, objective, settled = engine.infer(engine.initial_state(parameters, start))
        if not settled:
            message = "The scores did not converge. These cells may be unlike those that were fitted."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return engine, state, objective


@parallel.instead_of_blas()
def fit(inputs: Mapping[str, Aligned], metadata: Metadata, options: Mapping[str, Any]) -> tuple[Fit, Posterior]:
    """Fit from nothing. `options` are `FactorModel`'s parameters."""
    programs, pairs = as_sets(options["programs"]), as_pairs(options["residual_links"])
    hierarchy = Hierarchy.identified(_n_cells(inputs), metadata.groups, metadata.samples)
    schema, problem = Schema.learn(inputs, metadata, hierarchy, options)
    layout = _lay_out(schema, problem, programs, pairs, options)
    memory.check(problem, layout.structure)
    fitted, posterior = _from_nothing(problem, layout, options)
    _report_eclipsed_programs(fitted)
    return fitted, posterior


@parallel.instead_of_blas()
def refit(
    earlier: Fit,
    inputs: Mapping[str, Aligned],
    metadata: Metadata,
    options: Mapping[str, Any],
    start: np.ndarray | None,
    warm: bool,
) -> tuple[Fit, Posterior]:
    """Fit the same features, families and design to other cells, starting from the earlier fit if `warm`."""
    seen, parameters = earlier._pose(inputs, metadata, reuse=True)
    problem, layout = replace(seen, known=None), earlier.layout
    if len(problem.modalities) > len(layout.schema.modalities) or not problem.observed.any(axis=0).all():
        raise ValueError("A refit needs some values of every fitted feature.")
    if not warm:
        return _from_nothing(problem, layout, options)
    if problem.is_exact:
        return _finish(ExactEngine(problem), layout, State(parameters), options)
    state = GeneralEngine(seen, layout.structure.n_varying).initial_state(parameters, start)
    engine = GeneralEngine(problem, layout.structure.n_varying)
    return _finish(engine, layout, engine.infer(state, tol=0.03)[0], options)


def _from_nothing(problem: Problem, layout: Layout, options: Mapping[str, Any]) -> tuple[Fit, Posterior]:
    rng = np.random.default_rng(options["random_state"])
    if problem.is_exact:
        exact = ExactEngine(problem)
        return _finish(exact, layout, State(gaussian_start(exact, layout.structure, rng)), options)
    general = GeneralEngine(problem, layout.structure.n_varying)
    means = layout.schema.stacked("input_mean")[layout.schema.used]
    return _finish(general, layout, general_start(general, layout.structure, means, rng), options)


def _report_eclipsed_programs(fitted: Fit) -> None:
    """Say where a process reaches so far beyond its gene set that a free factor has taken it."""
    structure, names = fitted.layout.structure, fitted.layout.factor_names
    shares = fitted.variance_parts[:, : structure.n_factors] / fitted.variance_parts.sum(axis=1, keepdims=True)
    for program, of_its_features in enumerate(structure.loading_mask[:, : structure.n_programs].T @ shares):
        if of_its_features[structure.free].max(initial=0) > of_its_features[program]:
            logger.warning(
                "%s explains more of the features of program %r than the program does, which measures only the rest. "
                "Read that factor instead, or fit with fewer free factors.",
                names[structure.n_programs + of_its_features[structure.free].argmax()],
                names[program],
            )


def _n_cells(inputs: Mapping[str, Aligned]) -> int:
    return len(next(iter(inputs.values())).rows)


def _lay_out(
    schema: Schema, problem: Problem, programs: dict[str, list[Any]], pairs: list[list[Any]], options: Mapping[str, Any]
) -> Layout:
    found: dict[str, np.ndarray] = {}
    lacking: dict[str, list[str]] = {}
    links: list[tuple[int, int]] = []
    if programs or pairs:
        index = FeatureIndex(schema)
        (found, lacking), links = index.programs(programs), index.links(pairs)
    if links and options["noise"] != "feature":
        raise ValueError("Residual links need a ψ for each feature. Use noise='feature'.")
    for modality in (problem.modalities[index] for index in problem.modality_of_feature[np.ravel(links).astype(int)]):
        if not modality.is_exact:
            raise ValueError(
                f"Residual links join Gaussian features without gaps, and those of {modality.name!r} aren't."
            )
    n_free = int(_count_free_factors(problem, len(programs), options))
    structure = Structure.build(
        problem, schema.design, found, links, n_free, options["n_donor_factors"], options["noise"]
    )
    missing = np.array([(name, feature) for name, features in lacking.items() for feature in features], dtype=object)
    layout = Layout(
        schema, structure, list(programs), np.reshape(links, (-1, 2)).astype(np.intp), missing.reshape(-1, 2)
    )
    reserved = [*layout.factor_names[len(programs) :], *layout.donor_factor_names, *variance.TERMS]
    if taken := programs.keys() & set(reserved):
        raise ValueError(f"The name {listing(taken)} is used for another term of the model. Rename the program.")
    return layout


def _count_free_factors(problem: Problem, n_programs: int, options: Mapping[str, Any]) -> int:
    most, asked = max(most_factors(problem, options["noise"]) - n_programs, 0), options["n_components"]
    n_free = max(min(DEFAULT_FACTORS, most), 0 if n_programs else 1) if asked is None else asked
    if n_free + n_programs == 0:
        raise ValueError("A model without programs needs at least one factor.")
    n_repeats = problem.n_cells - problem.hierarchy.n_samples
    if n_repeats < min(problem.n_cells / 4, 2 * (DEFAULT_FACTORS if asked is None else asked)):
        message = (
            f"Factors are defined by how the cells of one donor or sample differ, and only {n_repeats} of "
            f"{problem.n_cells} rows repeat one. Fit without donors and samples, and give `donor_key` to the tests."
        )
    elif n_free > most:
        message = (
            f"{problem.n_features} usable features and {problem.n_cells} cells can identify at most {most} free "
            f"factors here, not {n_free}. Use fewer factors, or more features."
        )
    else:
        return n_free
    warnings.warn(message, IdentificationWarning, stacklevel=2)
    return n_free


def _finish(engine: Engine, layout: Layout, start: State, options: Mapping[str, Any]) -> tuple[Fit, Posterior]:
    problem, structure = engine.problem, layout.structure
    tol = engine.default_tol if options["tol"] is None else options["tol"]
    settings = {"tol": tol, "max_iter": options["max_iter"], "progress": options["progress"]}
    solution = solve(engine, structure, start, strength=float(options["moderate"]), **settings)
    if not solution.converged:
        message = f"The fit did not converge in {options['max_iter']} steps. Raise `max_iter`, or use fewer factors."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)

    weight, parameters = (
        solution.weight / problem.observed.sum(axis=0)[problem.modality_of_feature],
        solution.state.parameters,
    )
    standardised = parameters.loadings / np.sqrt(variance.total(problem, structure, parameters, weight))[:, None]
    posterior = engine.posterior(
        engine.change_basis(solution.state, canonical_basis(standardised, structure, options["rotation"]))
    )
    own, terms = variance.components(problem, structure, posterior.parameters, weight)
    correlated = structure.n_programs > 1 or (options["rotation"] == "promax" and structure.n_free > 1)
    names = variance.term_names(problem, structure, correlated)
    record = Fit(
        layout,
        posterior.parameters,
        Effects.of(posterior),
        Transfer.measure(posterior, structure.n_varying, weight),
        problem.is_exact,
        solution.converged,
        np.array(solution.objectives),
        structure.count_parameters(problem, len(layout.links)),
        weight,
        names,
        np.column_stack([own, *(terms[name] for name in names)]),
    )
    return record, posterior
