"""How loops are compiled. Every kernel releases the GIL, so that blocks run in parallel threads."""

from __future__ import annotations

import numba

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
vectorised_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
"""May add up in another order, which lets it use vector instructions."""
