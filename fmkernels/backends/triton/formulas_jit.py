"""What each op makes of its forms. fmkernels/backends/reference.py is the specification."""

import triton
import triton.language as tl


@triton.jit
def result(forms, FORMULA: tl.constexpr, RESULT: tl.constexpr):
    if FORMULA == "combine":
        return forms[RESULT]
    else:
        return _loss(forms, FORMULA, RESULT == 1)


@triton.jit
def _loss(forms, PENALTY: tl.constexpr, GRADIENT: tl.constexpr):
    residual, weight, mask, constant, derivative, upstream = forms
    if GRADIENT:
        value = _slope(residual, constant, PENALTY) * derivative
    else:
        value = _penalty(residual, constant, PENALTY)
    return tl.where(mask == 0, 0, value * (weight * mask * upstream))


@triton.jit
def _penalty(residual, c, PENALTY: tl.constexpr):
    square = residual * residual
    if PENALTY == "squared":
        return square
    elif PENALTY == "absolute":
        return tl.abs(residual)
    else:
        root = tl.sqrt(square + c * c)
        return 2 * c * tl.where(square >= c * c, root - c, square / (root + c))


@triton.jit
def _slope(residual, c, PENALTY: tl.constexpr):
    if PENALTY == "squared":
        return 2 * residual
    elif PENALTY == "absolute":
        return (residual > 0).to(residual.dtype) - (residual < 0).to(residual.dtype)
    else:
        root = tl.sqrt(residual * residual + c * c)
        return tl.where(root == 0, 0, 2 * c * residual / root)
