"""The search of reference.py on one part of the points: the index, and the best two scores."""

import triton
import triton.language as tl

from fmkernels._kernels.products_jit import product


@triton.jit
def nearest(
    arrays,
    numbers,
    sizes,
    DIMS: tl.constexpr,
    HAS_SPANS: tl.constexpr,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Scores are matrix products over DEPTH coordinates at a time, or plain sums if that is 0."""
    queries, points, potential, spans, indices, bests, seconds = arrays
    query_count, point_count, parts = sizes
    # Neighbouring programs read the same points.
    tiles, program = tl.cdiv(query_count, QUERIES), tl.program_id(0)
    part, wanted = (
        program // tiles,
        (program % tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES),
    )
    row = tl.minimum(wanted, query_count - 1)
    share = tl.cdiv(point_count, parts)
    begin, end = part * share, tl.minimum((part + 1) * share, point_count)
    if HAS_SPANS:
        low, high = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
        begin, end = tl.maximum(begin, tl.min(low)), tl.minimum(end, tl.max(high))

    best = tl.full((QUERIES,), -float("inf"), points.dtype.element_ty)
    second, found = best, tl.zeros((QUERIES,), tl.int32)
    for first in range(begin.to(tl.int32), end.to(tl.int32), POINTS):
        index = first + tl.arange(0, POINTS)
        point = tl.minimum(index, end - 1).to(tl.int64)
        scores = tl.broadcast_to(tl.load(potential + point)[None, :], (QUERIES, POINTS))
        if DEPTH == 0:
            for d in range(DIMS):
                x, y = tl.load(queries + row * DIMS + d), tl.load(points + point * DIMS + d)
                scores += x[:, None] * y[None, :]
        else:
            for d in range(0, DIMS, DEPTH):
                column = d + tl.arange(0, DEPTH)[None, :]
                x = tl.load(queries + row[:, None] * DIMS + column, column < DIMS, 0)
                y = tl.load(points + point[:, None] * DIMS + column, column < DIMS, 0)
                scores = product(x, y.T, scores)
        inside = (index < end)[None, :]
        if HAS_SPANS:
            inside = inside & (low[:, None] <= index[None, :]) & (index[None, :] < high[:, None])
        scores = tl.where(inside, scores, -float("inf"))
        top = tl.max(scores, 1)
        winner = tl.min(tl.where(scores < top[:, None], 2**31 - 1, index[None, :]), 1)
        rival = tl.max(tl.where(index[None, :] == winner[:, None], -float("inf"), scores), 1)
        found = tl.where(top > best, winner, found)
        second = tl.maximum(tl.maximum(second, rival), tl.minimum(best, top))
        best = tl.maximum(best, top)

    place = wanted * parts + part
    tl.store(indices + place, found, wanted == row)
    tl.store(bests + place, best, wanted == row)
    tl.store(seconds + place, second, wanted == row)
