"""The noise stream in Triton. docs/noise.md defines it."""

import triton
import triton.language as tl


@triton.jit
def normal(seed, counter, word, DTYPE: tl.constexpr):
    """Value number `word`, of four, from each int64 `counter`.

    This reads as one Philox call per element. Where a thread holds the four elements of a counter,
    the compiler merges their identical calls and resolves the selects, with no shared memory.
    """
    word0, word1, word2, word3 = _philox(seed, counter)
    radius_word = tl.where(word >= 2, word2, word0)
    angle_word = tl.where(word >= 2, word3, word1)

    uniform = ((radius_word >> 1) | 1).to(tl.int32).to(tl.float32).to(DTYPE) * 2.0**-31
    radius = tl.sqrt(-2 * tl.log(uniform))

    # Dropping the top bit folds the angle into [-pi/2, pi/2), where short series are exact enough
    # and tl.cos's slow path is not needed. A half turn flips both signs.
    folded = (angle_word << 1).to(tl.int32, bitcast=True)
    flipped = (angle_word.to(tl.int32, bitcast=True) ^ folded) < 0
    angle = folded.to(DTYPE) * (3.141592653589793 * 2.0**-32)
    TERMS: tl.constexpr = 11 if tl.float64 == DTYPE else 7
    cos = _series(angle * angle, TERMS, 0)
    sin = _series(angle * angle, TERMS, 1) * angle
    return tl.where(flipped, -radius, radius) * tl.where((word & 1) == 0, cos, sin)


@triton.jit
def _philox(seed, counter):
    """`tl.philox` with one wide product in place of each high and low pair."""
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    word0, word1 = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    word2, word3 = tl.zeros_like(word0), tl.zeros_like(word0)
    for _ in tl.static_range(10):
        product0, product1 = word0.to(tl.uint64) * 0xD2511F53, word2.to(tl.uint64) * 0xCD9E8D57
        word0, word1 = (product1 >> 32).to(tl.uint32) ^ word1 ^ key0, product1.to(tl.uint32)
        word2, word3 = (product0 >> 32).to(tl.uint32) ^ word3 ^ key1, product0.to(tl.uint32)
        key0 = tl.add(key0, 0x9E3779B9, sanitize_overflow=False)
        key1 = tl.add(key1, 0xBB67AE85, sanitize_overflow=False)
    return word0, word1, word2, word3


@triton.jit
def _series(square, TERMS: tl.constexpr, ODD: tl.constexpr):
    """The Taylor series of sin(x) / x if ODD, or else of cos(x), given x^2."""
    total = tl.zeros_like(square)
    for k in tl.static_range(TERMS - 1, -1, -1):
        total = total * square + _taylor_coefficient(2 * k + ODD)
    return total


@triton.constexpr_function
def _taylor_coefficient(power):
    coefficient = -1.0 if power & 2 else 1.0
    for factor in range(2, power + 1):
        coefficient /= factor
    return coefficient
