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
def arctangent(y, x):
    """For y and x that are not negative."""
    low, high = tl.minimum(x, y), tl.maximum(x, y)
    far = low > 0.41421356 * high
    ratio = tl.where(far, low - high, low) / tl.where(far, low + high, high)
    total = tl.zeros_like(ratio)
    for k in tl.static_range(20 if x.dtype == tl.float64 else 8, -1, -1):
        total = 1 / (2 * k + 1) - total * (ratio * ratio)
    angle = tl.where(far, ratio * total + 0.7853981633974483, ratio * total)
    return tl.where(y > x, 1.5707963267948966 - angle, angle)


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
