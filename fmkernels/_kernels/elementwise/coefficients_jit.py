"""The operations of fmkernels/_runtime/arithmetic.py in Triton."""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.series_jit import sine, taylor


@triton.jit
def apply(values, OPERATION: tl.constexpr, ARGUMENTS: tl.constexpr, DTYPE: tl.constexpr):
    a = values[ARGUMENTS[0]].to(DTYPE)
    if len(ARGUMENTS) == 1:
        return _unary(a, OPERATION)
    elif len(ARGUMENTS) == 2:
        return _binary(a, values[ARGUMENTS[1]].to(DTYPE), OPERATION)
    else:
        return tl.where(a != 0, values[ARGUMENTS[1]].to(DTYPE), values[ARGUMENTS[2]].to(DTYPE))


@triton.jit
def _unary(x, OPERATION: tl.constexpr):
    if OPERATION == "sign":
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    elif OPERATION == "absolute":
        return tl.abs(x)
    elif OPERATION == "single":
        return x.to(tl.float32).to(x.dtype)
    elif OPERATION == "sqrt":
        return tl.sqrt(x)
    elif OPERATION == "exp":
        return tl.exp(x)
    elif OPERATION == "expm1":
        near_zero = x * taylor(x, 15 if x.dtype == tl.float64 else 8, 1, 1)
        return tl.where(tl.abs(x) < 0.5, near_zero, tl.exp(x) - 1)
    elif OPERATION == "log":
        return tl.log(x)
    else:
        tl.static_assert(OPERATION == "sin_pi")
        turns = tl.floor(x + 0.5)
        return _flipped_if_odd(sine((x - turns) * 3.141592653589793), turns)


@triton.jit
def _binary(a, b, OPERATION: tl.constexpr):
    if OPERATION == "add":
        return a + b
    elif OPERATION == "subtract":
        return a - b
    elif OPERATION == "multiply":
        return a * b
    elif OPERATION == "divide":
        return a / b
    elif OPERATION == "at_least":
        return tl.where(a < b, b, a)
    elif OPERATION == "at_most":
        return tl.where(a > b, b, a)
    elif OPERATION == "less":
        return (a < b).to(a.dtype)
    elif OPERATION == "less_equal":
        return (a <= b).to(a.dtype)
    elif OPERATION == "equal":
        return (a == b).to(a.dtype)
    else:
        tl.static_assert(OPERATION == "power")
        size = tl.exp(b * tl.log(tl.abs(a)))
        of_negative = tl.where(tl.floor(b) == b, _flipped_if_odd(size, b), float("nan"))
        return tl.where(b == 0, 1, tl.where(a < 0, of_negative, size))


@triton.jit
def _flipped_if_odd(x, whole):
    return tl.where(tl.floor(whole * 0.5) * 2 == whole, x, -x)
