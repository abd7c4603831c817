"""How loops are compiled. Every kernel releases the GIL, so that blocks run in parallel threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def _cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(function, cache=True, nogil=True, error_model="numpy", **options)
        except RuntimeError:
            # No folder is writable, as in a Singularity image. Then each process compiles anew.
            return numba.njit(function, nogil=True, error_model="numpy", **options)

    return compile_lazily


kernel = _cached()
vectorised_kernel = _cached(fastmath={"contract", "reassoc"})
"""May add up in another order, which lets it use vector instructions."""
inlined = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})
"""For a function of numbers, which becomes part of the loops that call it and is vectorised with them."""
