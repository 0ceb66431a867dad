"""The attention of reference.py, by an online softmax over blocks of keys.

`sizes` is the heads, the queries, the keys, the query heads for each key head and each value head,
and then four strides for each array. A layout says whether an array is present, the unit of its
first three strides, and whether its last is 1. A row is held as a tuple of pieces.
"""

import triton
import triton.language as tl

from fmkernels._kernels.products_jit import product

QUERY, KEY, VALUE, MASK, TANGENT = map(tl.constexpr, range(5))
OUTPUT = tl.constexpr(8)
LOG2_E, LOWEST = tl.constexpr(1.4426950408889634), tl.constexpr(-3.4028234663852886e38)


@triton.jit
def attention(
    arrays,
    numbers,
    sizes,
    LAYOUTS: tl.constexpr,
    KEY_PIECES: tl.constexpr,
    VALUE_PIECES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASKS_KEYS_ALONE: tl.constexpr,
):
    heads, length, key_count = sizes[0], sizes[1], sizes[2]
    tiles, program = tl.cdiv(length, QUERIES), tl.program_id(0)
    batch, head = program // tiles // heads, program // tiles % heads
    # Causal attention has the most work in its last queries, so those come first.
    first = (tiles - 1 - program % tiles) * QUERIES
    starts = ()
    for k in tl.static_range(len(LAYOUTS)):
        own = head // sizes[2 + k % 4] if k < OUTPUT and (k % 4 == KEY or k % 4 == VALUE) else head
        offset = batch * sizes[5 + 4 * k] + own * sizes[6 + 4 * k]
        starts = starts + (arrays[k] + offset * LAYOUTS[k][1],)

    row = first + tl.arange(0, QUERIES)
    query = _rows(starts, sizes, LAYOUTS, QUERY, KEY_PIECES, row, row < length)
    query_tangent = _rows(starts, sizes, LAYOUTS, QUERY + TANGENT, KEY_PIECES, row, row < length)
    mass, sums = tl.zeros((QUERIES,), tl.float32), ()
    for p in tl.static_range(len(VALUE_PIECES)):
        sums = sums + (tl.zeros((QUERIES, VALUE_PIECES[p][1]), tl.float32),)
    state = mass + LOWEST, mass, mass, sums, sums

    # Only the last blocks need to ask which keys a query sees.
    whole = (tl.minimum(first, key_count) if CAUSAL else key_count) // KEYS * KEYS
    end = tl.minimum(first + QUERIES, key_count) if CAUSAL else key_count
    given = starts, sizes, numbers[0], row, query, query_tangent
    for start in range(0, whole, KEYS):
        state = _block(
            state, given, start, LAYOUTS, KEY_PIECES, VALUE_PIECES, KEYS, MASKS_KEYS_ALONE, "inside"
        )
    EDGE: tl.constexpr = "diagonal" if CAUSAL else "end"
    for start in tl.range(whole, end, KEYS, num_stages=1):
        state = _block(
            state, given, start, LAYOUTS, KEY_PIECES, VALUE_PIECES, KEYS, MASKS_KEYS_ALONE, EDGE
        )

    share = 1 / tl.where(state[1] == 0, 1, state[1])[:, None]
    for part in tl.static_range(2):
        for p in tl.static_range(len(VALUE_PIECES)):
            column = tl.arange(0, VALUE_PIECES[p][1])
            place = _places(starts, sizes, LAYOUTS, OUTPUT + part, row, VALUE_PIECES[p][0] + column)
            inside = (row < length)[:, None] & (column < VALUE_PIECES[p][2])[None, :]
            tl.store(place, state[3 + part][p] * share, inside)


@triton.jit
def _block(
    state,
    given,
    start,
    LAYOUTS: tl.constexpr,
    KEY_PIECES: tl.constexpr,
    VALUE_PIECES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKS_KEYS_ALONE: tl.constexpr,
    PLACE: tl.constexpr,
):
    """`drift` is the weighted mean of the scores' tangents. Taken about it, they are small where
    the weight is, so that rounding them for the product loses little and nothing cancels later.
    """
    peak, mass, drift, sums, tangent_sums = state
    starts, sizes, scale, row, query, query_tangent = given
    index = start + tl.arange(0, KEYS)
    exists = tl.full((KEYS,), True, tl.int1) if PLACE == "inside" else index < sizes[2]
    key = _rows(starts, sizes, LAYOUTS, KEY, KEY_PIECES, index, exists)
    key_tangent = _rows(starts, sizes, LAYOUTS, KEY + TANGENT, KEY_PIECES, index, exists)
    scores = tl.zeros((row.shape[0], KEYS), tl.float32)
    change = scores
    for p in tl.static_range(len(KEY_PIECES)):
        scores = product(query[p], key[p].T, scores)
        if LAYOUTS[QUERY + TANGENT][0]:
            change = product(query_tangent[p], key[p].T, change)
        if LAYOUTS[KEY + TANGENT][0]:
            change = product(query[p], key_tangent[p].T, change)
    scores, change = scores * scale, change * scale - drift[:, None]

    if LAYOUTS[MASK][0]:
        own = tl.zeros((1,), tl.int32) if MASKS_KEYS_ALONE else tl.minimum(row, sizes[1] - 1)
        mask = tl.load(_places(starts, sizes, LAYOUTS, MASK, own, index), exists[None, :], 0)
        if mask.dtype.is_floating():
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, -float("inf"))
        if LAYOUTS[MASK + TANGENT][0]:
            place = _places(starts, sizes, LAYOUTS, MASK + TANGENT, own, index)
            change += tl.load(place, exists[None, :], 0).to(tl.float32)
    if PLACE == "diagonal":
        scores = tl.where(exists[None, :] & (index[None, :] <= row[:, None]), scores, -float("inf"))
    elif PLACE == "end":
        scores = tl.where(exists[None, :], scores, -float("inf"))

    higher = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2((peak - higher) * LOG2_E)
    weights = tl.exp2((scores - higher[:, None]) * LOG2_E)
    mass = decay * mass + tl.sum(weights, 1)
    shift = tl.sum(weights * change, 1) / tl.where(mass == 0, 1, mass)
    DTYPE: tl.constexpr = query[0].dtype
    weights, moved = weights.to(DTYPE), (weights * (change - shift[:, None])).to(DTYPE)

    value = _rows(starts, sizes, LAYOUTS, VALUE, VALUE_PIECES, index, exists)
    value_tangent = _rows(starts, sizes, LAYOUTS, VALUE + TANGENT, VALUE_PIECES, index, exists)
    new_sums, new_tangent_sums = (), ()
    for p in tl.static_range(len(VALUE_PIECES)):
        total = decay[:, None] * sums[p]
        tangent = decay[:, None] * tangent_sums[p] - shift[:, None] * total
        tangent = product(moved, value[p], tangent)
        if LAYOUTS[VALUE + TANGENT][0]:
            tangent = product(weights, value_tangent[p], tangent)
        new_sums = new_sums + (product(weights, value[p], total),)
        new_tangent_sums = new_tangent_sums + (tangent,)
    return higher, mass, drift + shift, new_sums, new_tangent_sums


@triton.jit
def _rows(starts, sizes, LAYOUTS: tl.constexpr, K: tl.constexpr, PIECES: tl.constexpr, row, exists):
    pieces = ()
    for p in tl.static_range(len(PIECES)):
        if LAYOUTS[K][0]:
            column = tl.arange(0, PIECES[p][1])
            place = _places(starts, sizes, LAYOUTS, K, row, PIECES[p][0] + column)
            inside = exists[:, None]
            if PIECES[p][2] < PIECES[p][1]:
                inside = inside & (column < PIECES[p][2])[None, :]
            pieces = pieces + (tl.load(place, inside, 0),)
        else:
            pieces = pieces + (row,)  # which nothing reads
    return pieces


@triton.jit
def _places(starts, sizes, LAYOUTS: tl.constexpr, K: tl.constexpr, row, column):
    along = column if LAYOUTS[K][2] else column * sizes[8 + 4 * K]
    return starts[K] + (row * (sizes[7 + 4 * K] * LAYOUTS[K][1]))[:, None] + along[None, :]
