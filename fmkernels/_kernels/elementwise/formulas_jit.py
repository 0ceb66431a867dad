"""What each op makes of its forms. reference.py is the specification."""

import triton
import triton.language as tl


@triton.jit
def result(forms, FORMULA: tl.constexpr, RESULT: tl.constexpr, LEAD_DTYPE: tl.constexpr):
    if FORMULA == "combine":
        return forms[RESULT]
    elif FORMULA == "moments":
        return _moment(forms[0], forms[1], forms[2], RESULT)
    elif FORMULA == "scaled_error":
        return _scaled_error(forms, RESULT)
    elif FORMULA == "transition":
        return _transition(forms[0], forms[1], forms[2], forms[3], RESULT, LEAD_DTYPE)
    elif FORMULA == "carry" and RESULT > 0:
        return forms[3 + RESULT]
    elif FORMULA == "carry":
        return _carry(forms[0], forms[1], forms[2], forms[3], LEAD_DTYPE)
    else:
        return _loss(forms, FORMULA, RESULT == 1)


@triton.jit
def rounded_to(value, DTYPE: tl.constexpr):
    # Half precision is reached through float32, as in torch.
    if tl.float64 != DTYPE:
        value = value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def _moment(p, q, mask, RESULT: tl.constexpr):
    if RESULT == 6:
        return q
    else:
        moments = (tl.full((1, 1), 1, p.dtype), p, q, p * p, p * q, q * q)
        return tl.where(mask == 0, 0, moments[RESULT] * mask)


@triton.jit
def _scaled_error(forms, RESULT: tl.constexpr):
    error, before, after, atol, rtol, aside = forms
    if RESULT == 1:
        return aside
    else:
        ratio = error / (atol + rtol * tl.maximum(tl.abs(before), tl.abs(after)))
        return ratio * ratio


@triton.jit
def _transition(mean, end, curvature, peak, RESULT: tl.constexpr, LEAD_DTYPE: tl.constexpr):
    if RESULT == 0:
        return mean
    elif RESULT == 1:
        return mean + end
    else:
        if RESULT == 2:
            end = rounded_to(mean + end, LEAD_DTYPE).to(mean.dtype)
        deviation = end - mean
        return curvature * deviation * deviation + peak


@triton.jit
def _carry(rounded, exact, gain, rest, LEAD_DTYPE: tl.constexpr):
    unchanged = rounded_to(exact, LEAD_DTYPE).to(exact.dtype) == rounded
    return gain * tl.where(unchanged, exact, rounded) + rest


@triton.jit
def _loss(forms, PENALTY: tl.constexpr, GRADIENT: tl.constexpr):
    residual, weight, mask, constant, scale, derivative = forms
    if GRADIENT:
        value = _slope(residual, constant, PENALTY) * derivative
    else:
        value = _penalty(residual, constant, PENALTY)
    return tl.where(mask == 0, 0, value * (weight * mask * scale))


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
