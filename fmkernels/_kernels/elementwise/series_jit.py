"""Power series in Triton, with as many terms as the precision needs."""

import triton
import triton.language as tl


@triton.jit
def sine(angle):
    """For |angle| up to pi/2, where `tl.sin` would bring a slow path that needs a stack."""
    return angle * taylor(angle * angle, 11 if angle.dtype == tl.float64 else 7, 1, 2)


@triton.jit
def cosine(angle):
    return taylor(angle * angle, 11 if angle.dtype == tl.float64 else 7, 0, 2)


@triton.jit
def taylor(x, TERMS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The sum of x^k / (FIRST + STEP k)!, with alternating signs if STEP is 2."""
    total = x * _coefficient(TERMS - 1, FIRST, STEP) + _coefficient(TERMS - 2, FIRST, STEP)
    for k in tl.static_range(TERMS - 3, -1, -1):
        total = total * x + _coefficient(k, FIRST, STEP)
    return total


@triton.constexpr_function
def _coefficient(k, first, step):
    coefficient = -1.0 if step == 2 and k % 2 else 1.0
    for factor in range(2, first + step * k + 1):
        coefficient /= factor
    return coefficient
