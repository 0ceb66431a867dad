"""The draw of reference.py. It sweeps a row several times, and all but the first hit the cache."""

import triton
import triton.language as tl

from fmkernels._kernels.rows_jit import locate, step_of

LOGITS, UNIFORM, STATE, UNCONDITIONAL, SCALE, TOKEN, SCORE = map(tl.constexpr, range(7))


@triton.jit
def categorical(
    arrays,
    numbers,
    sizes,
    AXES: tl.constexpr,
    PRESENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    READING: tl.constexpr,
    SCORING: tl.constexpr,
):
    _, inside, offsets = locate(sizes, len(PRESENT), AXES, ROWS)
    DTYPE: tl.constexpr = arrays[SCORE].dtype.element_ty
    GUIDED: tl.constexpr = PRESENT[SCALE]
    uniform = tl.load(arrays[UNIFORM] + offsets[UNIFORM]).to(tl.float64)
    wanted, zero = inside & (uniform >= 0), tl.zeros((ROWS, 1), DTYPE)
    end = tl.max(tl.where(wanted, sizes[1], 0)).to(tl.int32)
    rate = tl.minimum(1 / _real(numbers[0]), 3e38).to(DTYPE)
    excess = tl.load(arrays[SCALE] + offsets[SCALE]).to(DTYPE) - 1 if GUIDED else zero
    source = (
        arrays[LOGITS] + offsets[LOGITS],
        step_of(sizes, LOGITS, AXES),
        arrays[UNCONDITIONAL] + offsets[UNCONDITIONAL],
        step_of(sizes, UNCONDITIONAL, AXES),
        excess,
        tl.where(wanted, sizes[1], 0).to(tl.int32),
        tl.cast(numbers[3], tl.int64),
    )

    peak, token = zero - float("inf"), tl.zeros((ROWS, 1), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < (0 if READING == "weights" else end):
        column = first + tl.arange(0, COLUMNS)[None, :]
        x = _logits(source, column, GUIDED, READING)
        highest = tl.max(x, 1)[:, None]
        if READING == "greedy":
            token = tl.where(highest > peak, _first(x == highest, column), token)
        peak = tl.maximum(peak, highest)
        first += COLUMNS

    total, moment, second, tops = zero.to(tl.float64), zero, zero, zero
    first = tl.zeros((), tl.int32)
    while first < end:
        x = _logits(source, first + tl.arange(0, COLUMNS)[None, :], GUIDED, READING)
        weight = _weight(x, peak, rate, READING)
        total += tl.sum(weight, 1)[:, None].to(tl.float64)
        if SCORING == "entropy":
            moment += tl.sum(tl.where(weight > 0, weight * ((x - peak) * rate), 0), 1)[:, None]
        if SCORING == "margin":
            second = tl.maximum(second, tl.max(tl.where(weight < 1, weight, 0), 1)[:, None])
            tops += tl.sum(tl.where(weight == 1, weight, 0), 1)[:, None]
        first += COLUMNS

    if READING != "greedy":
        least, mass = zero, total
        weighing = source, peak, rate, end
        if READING == "tempered":
            top_k, top_p = tl.cast(numbers[1], tl.int64), _real(numbers[2])
            if top_k > 0:
                least = _threshold(weighing, least, top_k + 0 * total, False, COLUMNS, GUIDED)
                mass = _sum_from(weighing, least, True, COLUMNS, GUIDED)
            if top_p < 1:
                least = _threshold(weighing, least, top_p * mass, True, COLUMNS, GUIDED)
                mass = _sum_from(weighing, least, True, COLUMNS, GUIDED)
        token = _invert(weighing, least, uniform * mass, COLUMNS, GUIDED, READING)

    score = zero.to(tl.float64)
    if SCORING == "confidence":
        score = _weight(_logits(source, token, GUIDED, READING), peak, rate, READING) / total
    elif SCORING == "margin":
        score = tl.where(tops > 1, 0, 1 - second) / total
    elif SCORING == "entropy":
        score = moment / total - tl.log(total)
    drawn = wanted & (total > 0) & (total < float("inf"))
    state = tl.load(arrays[STATE] + offsets[STATE]) if PRESENT[STATE] else -1
    tl.store(arrays[TOKEN] + offsets[TOKEN], tl.where(drawn, token.to(tl.int64), state), inside)
    tl.store(arrays[SCORE] + offsets[SCORE], tl.where(drawn, score, -float("inf")), inside)


@triton.jit
def _real(bits):
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _first(flags, column):
    return tl.min(tl.where(flags, column, 2**31 - 1), 1)[:, None]


@triton.jit
def _logits(source, column, GUIDED: tl.constexpr, READING: tl.constexpr):
    row, step, other_row, other_step, excess, size, barred = source
    wanted = (column < size) & (column != barred)
    nothing: tl.constexpr = 0.0 if READING == "weights" else -float("inf")
    x = tl.load(row + column.to(tl.int64) * step, wanted, nothing).to(excess.dtype)
    if GUIDED:
        other = tl.load(other_row + column.to(tl.int64) * other_step, wanted, 0).to(excess.dtype)
        x = tl.where((x == nothing) | (other == nothing), x, x + excess * (x - other))
    return x


@triton.jit
def _weight(x, peak, rate, READING: tl.constexpr):
    if READING == "weights":
        return tl.where(x < 0, float("nan"), x)
    else:
        return tl.exp((x - peak) * rate)


@triton.jit
def _sum_from(weighing, least, BY_MASS: tl.constexpr, COLUMNS: tl.constexpr, GUIDED: tl.constexpr):
    """The sum or the number of the weights that are at least `least`."""
    source, peak, rate, end = weighing
    total, first = tl.zeros(least.shape, tl.float64), tl.zeros((), tl.int32)
    while first < end:
        x = _logits(source, first + tl.arange(0, COLUMNS)[None, :], GUIDED, "tempered")
        weight = _weight(x, peak, rate, "tempered")
        part = tl.where(weight >= least, weight if BY_MASS else 1, 0)
        total += tl.sum(part, 1)[:, None].to(tl.float64)
        first += COLUMNS
    return total


@triton.jit
def _threshold(
    weighing, least, goal, BY_MASS: tl.constexpr, COLUMNS: tl.constexpr, GUIDED: tl.constexpr
):
    """The highest bound from which on the weights reach `goal`, by halving a range of bits."""
    BITS: tl.constexpr = tl.int64 if least.dtype == tl.float64 else tl.int32
    low = least.to(BITS, bitcast=True)
    high = tl.full(least.shape, 1, least.dtype).to(BITS, bitcast=True) + 1
    while tl.max(high - low) > 1:
        middle = low + ((high - low) >> 1)
        found = _sum_from(weighing, middle.to(least.dtype, bitcast=True), BY_MASS, COLUMNS, GUIDED)
        low = tl.where(found >= goal, middle, low)
        high = tl.where(found > goal if not BY_MASS else found >= goal, high, middle)
    return low.to(least.dtype, bitcast=True)


@triton.jit
def _invert(
    weighing, least, mass, COLUMNS: tl.constexpr, GUIDED: tl.constexpr, READING: tl.constexpr
):
    """Finds the tile in which the running sum passes `mass`, and then the column, in float64.

    Rounding errs towards the last token that has weight, and within a tile only by a share of each.
    """
    source, peak, rate, end = weighing
    lane = tl.arange(0, COLUMNS)[None, :]
    tile, share = tl.zeros(mass.shape, tl.int32), tl.zeros(mass.shape, tl.float64)
    first = tl.zeros((), tl.int32)
    while (first < end) & (tl.max(tl.where(mass >= 0, 1, 0)) > 0):
        weight = _weight(_logits(source, first + lane, GUIDED, READING), peak, rate, READING)
        part = tl.sum(tl.where(weight >= least, weight, 0), 1)[:, None].to(tl.float64)
        reached = (mass >= 0) & (part > 0)
        tile, share = tl.where(reached, first, tile), tl.where(reached, mass / part, share)
        mass -= part
        first += COLUMNS
    weight = _weight(_logits(source, tile + lane, GUIDED, READING), peak, rate, READING)
    weight = tl.where(weight >= least, weight, 0).to(tl.float64)
    before = tl.cumsum(weight, 1) - weight
    reached = (weight > 0) & (before <= share * tl.sum(weight, 1)[:, None])
    return tile + tl.max(tl.where(reached, lane, 0), 1)[:, None]
