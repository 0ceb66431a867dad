"""The noise stream in Triton. docs/noise.md defines it."""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.series_jit import cosine, sine


@triton.jit
def normal_runs(
    seed, first, RUNS: tl.constexpr, LENGTH: tl.constexpr, PIECE: tl.constexpr, DTYPE: tl.constexpr
):
    """[RUNS, LENGTH] values, from the int64 index `first` of each run, which 4 divides.

    A thread draws a PIECE of 4 or 8, which is what it loads at a time, so no value changes threads.
    """
    piece = tl.broadcast_to(tl.arange(0, LENGTH // PIECE)[None, :], (RUNS, LENGTH // PIECE))
    counter = (first >> 2) + piece * (PIECE // 4)
    values = _four(seed, counter, DTYPE)
    if PIECE == 8:
        later = _four(seed, counter + 1, DTYPE)
        pairs = ()
        for k in tl.static_range(4):
            pairs = pairs + (tl.join(values[k], later[k]),)
        values = pairs
    joined = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    return tl.reshape(joined, (RUNS, LENGTH))


@triton.jit
def _four(seed, counter, DTYPE: tl.constexpr):
    word0, word1, word2, word3 = philox(seed, counter, 0, 0)
    value0, value1 = _box_muller(word0, word1, DTYPE)
    value2, value3 = _box_muller(word2, word3, DTYPE)
    return value0, value1, value2, value3


@triton.jit
def normal_at(seed, index, DTYPE: tl.constexpr):
    """The value at each int64 `index`, for four times the work."""
    word0, word1, word2, word3 = philox(seed, index >> 2, 0, 0)
    second = (index & 2) != 0
    even, odd = _box_muller(tl.where(second, word2, word0), tl.where(second, word3, word1), DTYPE)
    return tl.where((index & 1) == 0, even, odd)


@triton.jit
def _box_muller(radius_word, angle_word, DTYPE: tl.constexpr):
    uniform = ((radius_word >> 1) | 1).to(tl.int32).to(tl.float32).to(DTYPE) * 2.0**-31
    radius = tl.sqrt(-2 * tl.log(uniform))
    # Dropping the top bit folds the angle into [-pi/2, pi/2). A half turn flips both signs.
    folded = (angle_word << 1).to(tl.int32, bitcast=True)
    flipped = (angle_word.to(tl.int32, bitcast=True) ^ folded) < 0
    angle = folded.to(DTYPE) * (3.141592653589793 * 2.0**-32)
    radius = tl.where(flipped, -radius, radius)
    return radius * cosine(angle), radius * sine(angle)


@triton.jit
def philox(seed, counter, third, fourth):
    """`tl.philox` with one wide product in place of each high and low pair.

    The int64 `counter` gives the first two words.
    """
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    word0, word1 = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    word2 = tl.zeros_like(word0) + tl.cast(third, tl.uint32)
    word3 = tl.zeros_like(word0) + tl.cast(fourth, tl.uint32)
    for _ in tl.static_range(10):
        product0, product1 = word0.to(tl.uint64) * 0xD2511F53, word2.to(tl.uint64) * 0xCD9E8D57
        word0, word1 = (product1 >> 32).to(tl.uint32) ^ word1 ^ key0, product1.to(tl.uint32)
        word2, word3 = (product0 >> 32).to(tl.uint32) ^ word3 ^ key1, product0.to(tl.uint32)
        key0 = tl.add(key0, 0x9E3779B9, sanitize_overflow=False)
        key1 = tl.add(key1, 0xBB67AE85, sanitize_overflow=False)
    return word0, word1, word2, word3
