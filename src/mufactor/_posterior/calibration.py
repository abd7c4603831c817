"""Makes scores and their variances honest where the model alone would overstate what it knows.

Three things are allowed for: the errors of the fitted parameters; cells that are noisier than others, as shallow ones
are after taking logs; and modalities that predict the scores less well than the model says. With more structure in the
data than factors in the model, a factor that one modality defines picks up small loadings in the others, and would be
extrapolated from those. So some cells that have more modalities are kept as *anchors*, to show what those add.

V counts the latent columns that vary from cell to cell.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from .._util.grouping import each_pattern, tiles
from .._util.subsample import top_up
from .cells import MISFIT_PRIOR, Posterior
from .information import Information
from .prediction import Prediction

N_ANCHORS = 1000
"""For each modality."""
FEWEST_ANCHORS = 8
TILE_ENTRIES = 2**15
SIGNIFICANT = 2
"""In standard errors. A smaller departure from the model is ignored, and a larger one counts ever more fully."""


class Anchors(NamedTuple):
    """Fitted cells that have several modalities."""

    observed: np.ndarray
    """(anchors, modalities)."""
    scores: np.ndarray
    """Of the factors, (anchors, K)."""
    gradients: np.ndarray
    """Of each modality's log-likelihood at those scores, (anchors, modalities, V)."""

    @staticmethod
    def choose(observed: np.ndarray) -> np.ndarray:
        """Pick evenly spaced cells."""
        has_several = observed.sum(axis=1, keepdims=True) > 1
        return top_up(np.arange(0), observed & has_several, N_ANCHORS, rng=None)

    @classmethod
    def of(cls, posterior: Posterior, information: Information, cells: np.ndarray) -> Anchors:
        problem = posterior.problem
        parameters = posterior.parameters
        structure = information.structure
        varying = slice(structure.n_varying)
        observed = problem.observed[cells]
        gradients = np.zeros((0, observed.shape[1], structure.n_varying))
        if len(cells):
            gradients = np.concatenate(posterior.total(partial(_gradients, parameters.loadings[:, varying]), cells))
            # They balance the prior's, but for what an approximate posterior leaves. A Newton step takes that off.
            prior_means = posterior.shared.donors.location[problem.hierarchy.sample_of_cell[cells]]
            prior_means += problem.design[cells] @ parameters.latent_coefficients.T
            of_prior = (prior_means - posterior.scores[cells])[:, varying] @ information.prior_precision
            steps = gradients.sum(axis=1) + of_prior
            for modalities, rows in each_pattern(observed):
                steps[rows] = steps[rows] @ information.model_covariance(modalities)
            gradients -= (steps @ information.fitted).swapaxes(0, 1) * observed[:, :, None]
        scores = posterior.scores[cells, : structure.n_factors]
        return cls(observed, scores.astype(np.float32), gradients.astype(np.float32))

    def fuller_than(self, modalities: np.ndarray) -> np.ndarray:
        """Find the anchors that have these modalities and more. Those with the most are taken, if they are enough."""
        n_modalities = self.observed.sum(axis=1) * self.observed[:, modalities].all(axis=1)
        for fewest in range(len(modalities), modalities.sum(), -1):
            if np.count_nonzero(n_modalities >= fewest) >= FEWEST_ANCHORS:
                return np.flatnonzero(n_modalities >= fewest)
        return np.arange(0)


class Correction(NamedTuple):
    """For the K factors of cells with one set of modalities. Their scores become `intercept + scores @ slopes`."""

    intercept: np.ndarray
    slopes: np.ndarray
    of_parameters: np.ndarray
    """What the errors of the loadings and ψ add to the scores' covariance."""
    excess: np.ndarray
    """How far the anchors' errors exceed even that. It is indefinite."""
    excess_noise: np.ndarray
    """The errors' covariance times the relative standard error of a variance."""

    def scores(self, scores: np.ndarray) -> np.ndarray:
        return self.intercept + scores @ self.slopes

    def added_variance_of(self, weights: np.ndarray) -> np.ndarray:
        """Find what is added to the variance of `weights @ z`, for each row of `weights`."""
        of_parameters = np.maximum((weights @ self.of_parameters * weights).sum(axis=1), 0)
        excess = np.maximum((weights @ self.excess * weights).sum(axis=1), 1e-300)
        standard_error = (weights @ self.excess_noise * weights).sum(axis=1)
        return of_parameters + excess * _credible_share(np.minimum(standard_error, excess) / excess)

    @property
    def added_variance(self) -> np.ndarray:
        """To that of each score."""
        return self.added_variance_of(np.eye(len(self.slopes)))


@dataclass(frozen=True)
class Calibration:
    """Learnt from a fit's cells, and applied to any."""

    information: Information
    anchors: Anchors
    typical_misfit: np.ndarray
    """The mean of each modality's `Posterior.misfit`."""
    misfit_weight: np.ndarray
    """The share of each modality's spread in that which isn't chance. It is zero unless the family is Gaussian."""
    _corrections: dict[bytes, Correction] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def learn(cls, posterior: Posterior, information: Information, cells: np.ndarray) -> Calibration:
        """Learn from some of a fit's cells."""
        problem = posterior.problem
        observed = np.zeros_like(problem.observed)
        observed[cells] = problem.observed[cells]
        typical_misfit = np.ones(len(problem.modalities))
        misfit_weight = np.zeros(len(problem.modalities))
        for index in range(len(problem.modalities)):
            misfit = posterior.misfit[observed[:, index], index]
            n_left = information.values_per_cell[index] - information.structure.n_varying
            if n_left < 1 or not misfit.any():
                continue
            typical_misfit[index] = misfit.mean()
            found_variance = max(np.var(misfit / misfit.mean()), 1e-300)
            chance_variance = 2 * n_left / (n_left + MISFIT_PRIOR) ** 2
            misfit_weight[index] = max(1 - chance_variance / found_variance, 0)
        anchors = Anchors.of(posterior, information, Anchors.choose(observed))
        return cls(information, anchors, typical_misfit, misfit_weight)

    def scores(self, scores: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Calibrate the model's scores of the factors, (cells, K), for cells that have these modalities."""
        if observed.all():
            return scores
        calibrated = scores.copy()
        for modalities, cells in each_pattern(observed):
            calibrated[cells] = self.correction(modalities).scores(scores[cells])
        return calibrated

    def variances(self, posterior: Posterior) -> np.ndarray:
        """Find the calibrated variances of the factors, (cells, K)."""
        n_factors = self.information.structure.n_factors
        everyone = np.arange(len(posterior.scores))
        variances = np.empty((len(everyone), n_factors))
        for modalities, of_pattern in each_pattern(posterior.problem.observed):
            added = self.correction(modalities).added_variance
            shares = self._shares_of_noise(modalities)
            members = everyone[of_pattern]
            for tile in tiles(len(members), n_factors, entries=TILE_ENTRIES):
                cells = members[tile]
                extra_noise = ((posterior.misfit[cells] / self.typical_misfit - 1) * self.misfit_weight)[:, modalities]
                scale = 1 + np.hstack([np.minimum(extra_noise, 0), np.maximum(extra_noise, 0)]) @ shares
                own = posterior.own_variances(n_factors, cells)
                # Of a variance v, about v² is the prior's, which no lack of noise removes.
                own *= np.maximum(scale, np.minimum(own, 1))
                own += added * np.maximum(scale, 1)
                variances[cells] = own + posterior.shared_variances(n_factors, cells)
        return variances

    def undo(self, scores: np.ndarray, variances: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take the factors' scores and variances, (cells, K), back to the model's. Each cell keeps its own noise."""
        scores = scores.copy()
        variances = variances.copy()
        for modalities, cells in each_pattern(observed):
            correction = self.correction(modalities)
            variances[cells] -= correction.added_variance
            if not modalities.all():
                scores[cells] = (scores[cells] - correction.intercept) @ np.linalg.pinv(correction.slopes)
        return scores, variances

    def correction(self, modalities: np.ndarray) -> Correction:
        key = modalities.tobytes()
        if key not in self._corrections:
            self._corrections[key] = self._find_correction(modalities)
        return self._corrections[key]

    def _find_correction(self, modalities: np.ndarray) -> Correction:
        information = self.information
        n_factors = information.structure.n_factors
        factors = np.s_[:n_factors, :n_factors]
        nothing = np.zeros((n_factors, n_factors))
        correction = Correction(np.zeros(n_factors), np.eye(n_factors), nothing, nothing, nothing)
        if not modalities.any():
            return correction
        honest = information.honest_covariance(modalities)[factors]
        correction = correction._replace(of_parameters=honest - information.model_covariance(modalities)[factors])
        rows = self.anchors.fuller_than(modalities)
        if len(rows) == 0:
            return correction

        full_scores = self.anchors.scores[rows]
        of_others = self.anchors.gradients[rows][:, ~modalities].sum(axis=1)
        gains = of_others @ information.covariance_without_echo(modalities)[:, :n_factors]
        intercept, slopes, n_spent = _regress(full_scores - gains, gains)
        correction = correction._replace(intercept=intercept, slopes=correction.slopes + slopes)

        # Other cells' errors are larger than those of the anchors that the slopes and the loadings were fitted to.
        errors = full_scores - correction.scores(full_scores - gains)
        errors *= np.sqrt((len(rows) + n_spent) / (len(rows) - n_spent))
        leverage = n_factors / information.n_within[~modalities].max()
        errors /= max(1 - leverage, 0.5)
        error_covariance = errors.T @ errors / len(rows)
        of_anchors = information.honest_covariance(self.anchors.observed[rows].any(axis=0))[factors]
        return correction._replace(
            excess=of_anchors + error_covariance - honest,
            excess_noise=error_covariance * np.sqrt(2 / len(rows)),
        )

    def _shares_of_noise(self, modalities: np.ndarray) -> np.ndarray:
        """Find the share of each variance that follows each modality's noise down, then up: (2 modalities, K).

        Less noise reduces only the part of the error that noise causes. More raises all of it, since the signal of a
        noisy cell is weaker too.
        """
        n_factors = self.information.structure.n_factors
        covariance = self.information.model_covariance(modalities)
        of_noise = np.einsum("mkk->mk", covariance @ self.information.fitted[modalities] @ covariance) + 1e-300
        return np.vstack([of_noise / np.diag(covariance), of_noise / of_noise.sum(axis=0)])[:, :n_factors]


def _gradients(loadings: np.ndarray, predictions: list[Prediction]) -> list[np.ndarray]:
    gradients = [each.sites.gradient @ loadings[each.modality.features] for each in predictions]
    return [np.stack(gradients, axis=1)]


def _regress(scores: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Predict what more modalities add to the scores, as far as that beats chance. Both are (anchors, K).

    Each factor's own score comes first, as few anchors suffice for one slope. This gives the intercepts (K,), the
    slopes (K, K), and the degrees of freedom that each factor has spent.
    """
    n_anchors, n_factors = scores.shape
    centred = scores - scores.mean(axis=0)
    squares = (centred**2).sum(axis=0) + 1e-12
    own_slopes = (centred * gains).sum(axis=0) / squares
    standard_errors = np.sqrt((gains - centred * own_slopes).var(axis=0) * n_anchors / (n_anchors - 2) / squares)
    n_spent = _credible_share(SIGNIFICANT * standard_errors / (np.abs(own_slopes) + 1e-12))
    slopes = np.vstack([np.zeros(n_factors), np.diag(own_slopes * n_spent)])

    design = np.column_stack([np.ones(n_anchors), centred])
    n_slopes = design.shape[1]
    if n_anchors > 2 * n_slopes:
        remaining = gains - design @ slopes
        further = np.linalg.solve(design.T @ design + np.eye(n_slopes), design.T @ remaining)
        explained = ((design @ further) ** 2).sum(axis=0) / n_slopes
        unexplained = ((remaining - design @ further) ** 2).sum(axis=0) / (n_anchors - n_slopes)
        by_chance = unexplained * (1 + SIGNIFICANT * np.sqrt(2 / n_slopes))
        shares = _credible_share(np.sqrt(by_chance / (explained + 1e-300)))
        slopes += shares * further
        n_spent += shares * n_slopes
    return slopes[0] - scores.mean(axis=0) @ slopes[1:], slopes[1:], n_spent


def _credible_share(noise_ratio: np.ndarray) -> np.ndarray:
    """Shrink an estimate as James and Stein do, given the ratio of its noise to itself."""
    return 1 - np.minimum(noise_ratio, 1) ** 2
