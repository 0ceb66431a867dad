"""The matrix product of the Triton kernels."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def product(a, b, total):
    """total + a @ b in float32. Float32 factors keep their precision, on the tensor cores too."""
    if _INTERPRETED:  # which has no bfloat16 arithmetic
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="bf16x6")
    else:
        return tl.dot(a, b, total)
