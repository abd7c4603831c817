"""Factor analysis of the cells' deviations from their samples' means, which hold nearly all that is known of Λ and ψ.

Given ψ, the best loadings come from the leading solutions of `S w = θ Ψ w`, with S the covariance within samples. EM
finds these as slowly as the power method, so it crawls where eigenvalues are close. Here each step takes the best
vectors within a larger space (LOBPCG; Knyazev 2001), and then takes a scoring step for ψ.

Shapes are in p features, K factors and b > K vectors.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import scipy.linalg

from ..._util import linalg, parallel
from ..._util.grouping import mean_by
from ..priors import PSI_DF, PSI_SHARE

SPARE_VECTORS = 10
"""Only the gap to the first eigenvalue beyond these slows the search."""
MOST_STEPS = 200
STEPS_BEFORE_PSI = 3
"""ψ waits for this many steps, so that the first vectors don't decide which maximum is reached."""
TRIAL_FACTORS = 5
"""A factor of a few features shows its strength only once their ψ has fallen, so its first step tries some more."""
LEAST_PSI = 1e-4
"""As a share of the feature's variance."""
PSI_STEP_RANGE = 0.3, 3.0
HIGH_LEVERAGE = 0.05
LEAST_NOVELTY = 1e-5
"""A direction with less of its square outside the space may be only rounding error."""
LEAST_SIGNAL = 0.01
"""A factor whose loadings are zero would stay so in every later step."""


class Covariance(Protocol):
    """A covariance of standardised features that is known by its products."""

    variance: np.ndarray
    n_free: np.ndarray

    def times(self, vectors: np.ndarray) -> np.ndarray: ...


class WithinFit(NamedTuple):
    """The maximum of the likelihood within samples."""

    loadings: np.ndarray
    """Principal axes, the strongest first, with some columns beyond the K that were fitted, (p, b)."""
    psi: np.ndarray


def fit_within(covariance: Covariance, n_factors: int, noise_groups: np.ndarray, precision: float) -> WithinFit:
    """Iterate until the estimates are within `precision` standard errors of the maximum, as a root mean square."""
    noise = PsiSearch(covariance, n_factors, noise_groups)
    search = Eigenvectors(covariance, n_factors + SPARE_VECTORS, noise.psi)
    n_cells = covariance.n_free.mean()
    negligible = precision**2 / 2 * len(noise.psi) * (n_factors + 1)
    for step in range(MOST_STEPS):
        gains = n_cells * search.remaining_gains(noise.psi)
        if step >= STEPS_BEFORE_PSI:
            n_psi_steps = step - STEPS_BEFORE_PSI
            loadings = search.loadings()
            if n_psi_steps == 1:
                loadings = _by_usefulness(loadings, noise.psi)
            n_trial = TRIAL_FACTORS if n_psi_steps == 0 else 0
            gain = gains[:n_factors].sum() + noise.step(loadings[:, : n_factors + n_trial])
            if gain < negligible and n_psi_steps > 0:
                break
            gains = n_cells * search.remaining_gains(noise.psi)
        search.step(noise.psi, improvable=gains > negligible / (4 * n_factors))
    return WithinFit(search.loadings().astype(float), noise.psi)


def _by_usefulness(loadings: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """Sort factors by the likelihood that is lost if ψ takes one over. Eigenvalues flatter those of few features."""
    squares = loadings**2 / psi[:, None]
    lost = np.log1p(squares).sum(axis=0) - np.log1p(squares.sum(axis=0))
    return loadings[:, np.argsort(-lost)]


class Eigenvectors:
    """The best solutions so far of `S w = θ Ψ w`. Their products with S stay valid when ψ changes."""

    def __init__(self, covariance: Covariance, width: int, psi: np.ndarray) -> None:
        self.covariance = covariance
        self.width = min(width, len(psi))
        self.is_complete = len(psi) <= 4 * width
        """Whether the space that is searched holds all vectors."""
        if self.is_complete:
            self.space = np.eye(len(psi))
        else:
            self._ranks = covariance.times(np.ones((len(psi), 1), np.float32))[:, 0].argsort(kind="stable").argsort()
            self._n_waves = 0
            self.space = self._new_waves(width)
        """The b vectors, then the directions in which they last moved."""
        self.products = covariance.times(self.space)
        self._choose(psi, np.arange(0))

    def loadings(self) -> np.ndarray:
        """(p, b)."""
        signal = np.maximum(self.values - 1, LEAST_SIGNAL)
        return self.products[:, : self.width] * (np.sqrt(signal) / np.maximum(self.values, 1)).astype(self.space.dtype)

    def remaining_gains(self, psi: np.ndarray) -> np.ndarray:
        """Estimate how much log-likelihood for each cell each vector's error costs, (b,)."""
        residuals = self._residuals(psi)
        squares = psi.astype(residuals.dtype) @ residuals**2
        gaps = np.maximum(self.values - self.values[-1], np.sqrt(squares) + 1e-12)
        return squares / gaps * np.maximum(self.values - 1, LEAST_SIGNAL) / np.maximum(self.values, 1) / 2

    def step(self, psi: np.ndarray, improvable: np.ndarray) -> None:
        """Add the residuals of the `improvable` vectors to the space, and choose again."""
        if improvable.any() and not self.is_complete:
            self._add(self._residuals(psi)[:, improvable], psi)
        self._choose(psi, np.flatnonzero(improvable))

    def widen(self, width: int, psi: np.ndarray) -> None:
        """Search for more vectors, and keep what is known of the first."""
        self.width = min(width, len(psi))
        if not self.is_complete:
            self._add(self._new_waves(max(self.width - self.space.shape[1], 1)), psi)
        self._choose(psi, np.arange(0))

    def _new_waves(self, n_waves: int) -> np.ndarray:
        """Make vectors to start from: cosines over the features, in the order of their summed covariances.

        They serve as well as random ones, and neither a seed nor the order of cells or features changes them.
        """
        frequencies = self._n_waves + np.arange(n_waves)
        self._n_waves += n_waves
        return np.cos(np.outer((self._ranks + 0.5) * np.pi / len(self._ranks), frequencies), dtype=np.float32)

    def _add(self, directions: np.ndarray, psi: np.ndarray) -> None:
        directions = _orthonormal_beside(directions, self.space, psi)
        self.space = np.hstack([self.space, directions])
        self.products = np.hstack([self.products, self.covariance.times(directions)])

    def _residuals(self, psi: np.ndarray) -> np.ndarray:
        dtype = self.space.dtype
        residuals = self.products[:, : self.width] / psi.astype(dtype)[:, None]
        residuals -= self.space[:, : self.width] * self.values.astype(dtype)
        return residuals

    def _choose(self, psi: np.ndarray, moving: np.ndarray) -> None:
        """Solve the problem within the space (Rayleigh and Ritz), and keep the best vectors and their moves."""
        scaled = self.space * np.sqrt(psi).astype(self.space.dtype)[:, None]
        metric = (scaled.T @ scaled).astype(float)
        projected = linalg.symmetric(parallel.product(self.space.T, self.products))
        values, mixes = scipy.linalg.eigh(projected, metric, check_finite=False)
        values = values[::-1]
        mixes = mixes[:, ::-1]
        self.values = values[: self.width]
        if not self.is_complete:
            # The moves are the parts of the old vectors that the new ones lack.
            best, others = mixes[:, : self.width], mixes[:, self.width :]
            moves = np.linalg.qr(others.T @ metric[:, moving])[0] if len(moving) else np.zeros((others.shape[1], 0))
            mixes = np.hstack([best, others @ moves])
        mixes = mixes.astype(self.space.dtype)
        self.space = parallel.product(self.space, mixes)
        self.products = parallel.product(self.products, mixes)


def _orthonormal_beside(directions: np.ndarray, space: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """Make the directions orthonormal under Ψ, and orthogonal to the space. Those that add nothing are dropped."""
    weighted = space * psi.astype(space.dtype)[:, None]
    sizes = np.sqrt(psi.astype(space.dtype) @ directions**2)
    overlap = np.linalg.solve(weighted.T @ space, weighted.T @ directions)
    directions = (directions - space @ overlap) / sizes
    values, axes = np.linalg.eigh(directions.T @ (directions * psi.astype(space.dtype)[:, None]))
    is_new = values > LEAST_NOVELTY
    return directions @ (axes[:, is_new] / np.sqrt(values[is_new]))


class PsiSearch:
    """ψ, under the default prior."""

    def __init__(self, covariance: Covariance, n_factors: int, groups: np.ndarray) -> None:
        self.groups = groups
        self.variance = covariance.variance
        self.n_free = covariance.n_free
        self.allow_for(n_factors)
        self.psi = mean_by(groups, self.variance, groups.max() + 1)[groups]
        self.floor = LEAST_PSI * self.psi
        self.is_pooled = groups.max() + 1 < len(groups)
        self.last_move = np.zeros(len(groups))
        self.pace = np.ones(len(groups))

    def allow_for(self, n_factors: int) -> None:
        """Count the degrees of freedom that so many loadings leave, and those of the prior."""
        self.count = self.n_free - np.minimum(n_factors, 0.9 * self.n_free) + PSI_DF

    def step(self, loadings: np.ndarray) -> float:
        """Take a scoring step in log ψ, allowing for how the best loadings follow it. Return the gain expected."""
        scaled = loadings / np.sqrt(self.psi)[:, None]
        unexplained = self.variance / self.psi - np.einsum("pk,pk->p", scaled, scaled)
        of_prior = PSI_DF * PSI_SHARE / self.psi
        gradient = (self.n_free * unexplained + of_prior - self.count) / 2
        gradient[(self.psi <= self.floor) & (gradient < 0)] = 0
        axes = scaled / np.linalg.norm(scaled, axis=0)
        move = self._scoring_move(gradient, axes, of_prior)
        move = np.log(np.clip(1 + move, *PSI_STEP_RANGE))

        # The expected curvature can be far from the true one, so a feature that overshoots slows down.
        has_overshot = move * self.last_move < -0.5 * self.last_move**2
        self.pace = np.where(has_overshot, self.pace / 2, np.minimum(1.25 * self.pace, 1))
        self.last_move = move
        self.psi = np.maximum(self.psi * np.exp(self.pace * move), self.floor)
        return float(np.abs(gradient @ move)) / 2

    def _scoring_move(self, gradient: np.ndarray, axes: np.ndarray, of_prior: np.ndarray) -> np.ndarray:
        """Divide by the information, which is the elementwise square of the projection away from the `axes`."""
        leverage = np.minimum(np.einsum("pk,pk->p", axes, axes), 1)
        row_sums = (self.count * (1 - leverage) + of_prior) / 2
        if self.is_pooled:
            return (np.bincount(self.groups, gradient) / np.bincount(self.groups, row_sums))[self.groups]
        move = gradient / row_sums
        # A feature that nearly has a factor to itself has far less information than that, and would crawl.
        high = np.flatnonzero(leverage > HIGH_LEVERAGE)
        projection = np.eye(len(high)) - axes[high] @ axes[high].T
        root_count = np.sqrt(self.count[high])
        information = (projection**2 * np.outer(root_count, root_count) + np.diag(of_prior[high] + 1)) / 2
        move[high] = np.linalg.solve(information, gradient[high])
        return move
