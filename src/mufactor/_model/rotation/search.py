"""Turns axes until a criterion peaks, by quasi-Newton steps in what each axis takes from each other one."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

MOST_STEPS = 1000
MEMORY = 8
LARGEST_TURN = 0.1
"""Of one step, in radians. Longer ones jump between peaks, so that rounding decides which is reached."""
ROUNDING = 1e-13


class Axes(Protocol):
    """A criterion at one choice of axes. All arrays are (K, K)."""

    basis: np.ndarray
    criterion: float
    slopes: np.ndarray

    def newton_step(self, slopes: np.ndarray) -> np.ndarray:
        """Divide slopes by the curvature, as if each pair of axes turned on its own."""

    def turned(self, step: np.ndarray) -> Self: ...


def best_basis(current: Axes, tolerance: float) -> np.ndarray:
    """Climb until no entry of a step exceeds the tolerance."""
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=MEMORY)
    for _ in range(MOST_STEPS):
        step = _quasi_newton_step(current, history)
        largest = np.abs(step).max()
        if not largest > tolerance:
            break
        step *= min(1, LARGEST_TURN / largest)
        turned = current.turned(step)
        lowest = current.criterion - ROUNDING * abs(current.criterion)
        while turned.criterion < lowest and np.abs(step).max() > tolerance:
            step /= 2
            turned = current.turned(step)
        slope_change = current.slopes - turned.slopes
        if np.vdot(step, slope_change) > 0:
            history.append((step, slope_change))
        else:
            history.clear()
        current = turned
    return current.basis


def _quasi_newton_step(current: Axes, history: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Correct the Newton step by what earlier steps did to the slopes (L-BFGS)."""
    slopes = current.slopes
    shares = []
    for earlier, slope_change in reversed(history):
        shares.append(np.vdot(earlier, slopes) / np.vdot(earlier, slope_change))
        slopes = slopes - shares[-1] * slope_change
    step = current.newton_step(slopes)
    for earlier, slope_change in history:
        step += earlier * (shares.pop() - np.vdot(slope_change, step) / np.vdot(earlier, slope_change))
    return step
