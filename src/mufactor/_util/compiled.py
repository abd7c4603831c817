"""How loops are compiled. Every kernel releases the GIL, so that blocks run in parallel threads."""

from __future__ import annotations

import numba

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
vectorised_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
"""May add up in another order, which lets it use vector instructions."""
inlined = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})
"""For a function of numbers, which becomes part of the loops that call it and is vectorised with them."""
