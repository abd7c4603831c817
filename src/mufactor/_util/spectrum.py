"""The eigenvalues that noise alone gives."""

from __future__ import annotations

import numpy as np


def noise_edge(n_rows: float, n_columns: float) -> tuple[float, float]:
    """Find the largest eigenvalue of the correlations of pure noise, and its Tracy-Widom scale."""
    root = np.sqrt(n_rows) + np.sqrt(n_columns)
    edge = root**2 / n_rows
    scale = root * (n_rows**-0.5 + n_columns**-0.5) ** (1 / 3) / n_rows
    return edge, scale
