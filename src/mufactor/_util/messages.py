"""What users are told: the log, warnings, and the wording that errors share."""

from __future__ import annotations

import difflib
import inspect
import logging
import warnings
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger("mufactor")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the package, however deep inside it the cause was found."""
    frame = inspect.currentframe()
    modules = []
    while frame is not None:
        modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    caller = 1 + max(depth for depth, module in enumerate(modules) if module.startswith("mufactor."))
    # scikit-learn wraps an estimator's methods, and calls them from pipelines.
    while caller < len(modules) - 1 and modules[caller].startswith(("sklearn.", "joblib.")):
        caller += 1
    warnings.warn(message, category, stacklevel=caller + 1)


def unknown(kind: str, name: Any, known: Iterable[Any]) -> str:
    """Word the error for a name that doesn't exist."""
    choices = [str(choice) for choice in dict.fromkeys(known)]
    nearest = difflib.get_close_matches(str(name), choices, n=5, cutoff=0)
    return f"Unknown {kind} {name!r}. " + (f"Nearest: {listing(nearest)}." if nearest else "There are none.")


def listing(names: Iterable[Any], limit: int = 6) -> str:
    """Quote the first few names."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
