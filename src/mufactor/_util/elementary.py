"""Elementary functions for compiled loops, accurate to a few roundings in single and in double precision.

The C library's versions take one number at a time. These are plain arithmetic, so the compiler turns a loop that
calls them into vector instructions, which is about ten times faster.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

LOG_2 = math.log(2)
LOG_2_HEAD = 0.693359375
"""So short that its whole multiples are exact."""
LOG_2_TAIL = -2.121944400546905827679e-4
INLINE: Any = {"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}


def exp(x: Any) -> Any:
    """`e^x`, for x between -80 and 80."""
    return np.exp(x)


def log1p(x: Any) -> Any:
    """`log(1 + x)`, for a finite x above -1."""
    return np.log1p(x)


def hyperbolic(square: Any) -> Any:
    """`cosh(x)` and `sinh(x) / x`, given `x²` between 0 and 400."""
    root = np.sqrt(np.maximum(square, 1e-30))
    return np.cosh(root), np.sinh(root) / root


def _layout(n_bits: int) -> tuple[Any, Any, int, int]:
    """Give the types of a float and of its bits, where its exponent starts, and the exponent's bias."""
    return (np.float32, np.int32, 23, 127) if n_bits == 32 else (np.float64, np.int64, 52, 1023)


@overload(exp, jit_options=INLINE)
def _compiled_exp(x: Any) -> Callable[[Any], Any]:
    real, integer, shift, bias = _layout(x.bitwidth)
    degree = 7 if x.bitwidth == 32 else 13
    series = tuple(real(1 / math.factorial(power)) for power in range(degree, -1, -1))

    def implementation(x: Any) -> Any:
        # e^x = 2^n e^rest, and the rest is small enough for a Taylor series.
        n = np.floor(x * real(1 / LOG_2) + real(0.5))
        rest = x - n * real(LOG_2_HEAD) - n * real(LOG_2_TAIL)
        total = real(0)
        for coefficient in series:
            total = total * rest + coefficient
        return total * integer((np.int32(n) + bias) << shift).view(real)

    return implementation


@overload(log1p, jit_options=INLINE)
def _compiled_log1p(x: Any) -> Callable[[Any], Any]:
    real, integer, shift, bias = _layout(x.bitwidth)
    degree = 9 if x.bitwidth == 32 else 19
    series = tuple(real(2 / power) for power in range(degree, 0, -2))

    def implementation(x: Any) -> Any:
        # 1 + x = 2^n (1 + rest), and log(1 + rest) = 2 artanh(rest / (2 + rest)).
        whole = real(1) + x
        n = np.int32((real(whole * real(math.sqrt(2))).view(integer) >> shift) - bias)
        scaled = whole * integer((bias - n) << shift).view(real)
        rest = x if n == 0 else scaled - real(1)
        ratio = rest / (real(2) + rest)
        total = real(0)
        for coefficient in series:
            total = total * (ratio * ratio) + coefficient
        return total * ratio + real(n) * real(LOG_2)

    return implementation


@overload(hyperbolic, jit_options=INLINE)
def _compiled_hyperbolic(square: Any) -> Callable[[Any], Any]:
    real = _layout(square.bitwidth)[0]
    powers = range(5 if square.bitwidth == 32 else 10, 0, -1)
    of_cosh = tuple(real(1 / math.factorial(2 * power)) for power in powers)
    of_sinh = tuple(real(1 / math.factorial(2 * power + 1)) for power in powers)

    def implementation(square: Any) -> Any:
        # Taylor series at x / 16, and four doublings. `excess` is cosh - 1, which keeps its digits.
        small = square * real(1 / 256)
        excess = real(0)
        ratio = real(0)
        for coefficient in of_cosh:
            excess = excess * small + coefficient
        for coefficient in of_sinh:
            ratio = ratio * small + coefficient
        excess *= small
        ratio = ratio * small + real(1)
        for _ in range(4):
            ratio += ratio * excess
            excess *= real(2) * excess + real(4)
        return real(1) + excess, ratio

    return implementation
