"""How much of a Newton step to take, where η is a log or a logit."""

from __future__ import annotations

import numpy as np


def safe_share(largest_change: np.ndarray) -> np.ndarray:
    """Find `t = log(1 + d) / d`, where d is the most that the whole step would change any η.

    Along a step, the curvature of such a likelihood grows at most like `exp(t d)`. This t is the exact line search
    for that worst case, so it always gains. It tends to one for short steps, which keeps Newton's convergence.
    """
    change = np.maximum(largest_change, 1e-30)
    return np.log1p(change) / change
