"""The toss of reference.py."""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.noise_jit import philox
from fmkernels._kernels.rows_jit import locate

TOKENS, SEED, TO_SOURCE, TO_DATA, SOURCE, MASK, MOVED, UNIFORM = map(tl.constexpr, range(8))
TOKEN_STREAM = tl.constexpr(1)


@triton.jit
def mixture(
    arrays,
    numbers,
    sizes,
    AXES: tl.constexpr,
    PRESENT: tl.constexpr,
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
):
    row, inside, offsets = locate(sizes, len(PRESENT), AXES, ROWS)
    setting, step = tl.cast(numbers[0], tl.int64), tl.cast(numbers[1], tl.int64)
    seed, token = tl.load(arrays[SEED] + offsets[SEED]), tl.load(arrays[TOKENS] + offsets[TOKENS])
    word0, word1, word2, word3 = philox(seed, row % sizes[1], step, TOKEN_STREAM)
    coin, uniform = _uniform(word0, word1), _uniform(word2, word3)
    selected = tl.load(arrays[MASK] + offsets[MASK]) != 0 if PRESENT[MASK] else inside
    to_source = tl.load(arrays[TO_SOURCE] + offsets[TO_SOURCE]).to(tl.float64)
    returns = selected & (coin < to_source)
    if KIND == "given":
        origin = tl.load(arrays[SOURCE] + offsets[SOURCE])
    elif KIND == "uniform":
        origin = (uniform * setting.to(tl.float64)).to(tl.int64)
    else:
        origin = setting
    tl.store(arrays[MOVED] + offsets[MOVED], tl.where(returns, origin, token), inside)
    if PRESENT[UNIFORM]:
        to_data = tl.load(arrays[TO_DATA] + offsets[TO_DATA]).to(tl.float64)
        jumps = selected & ~returns & (coin < to_source + to_data)
        if KIND == "masked":
            jumps = jumps & (token == setting)
        tl.store(arrays[UNIFORM] + offsets[UNIFORM], tl.where(jumps, uniform, -1), inside)


@triton.jit
def _uniform(high, low):
    return (high.to(tl.int64) << 21 | (low >> 11).to(tl.int64)).to(tl.float64) * 2.0**-53
