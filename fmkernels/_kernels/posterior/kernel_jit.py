"""The online softmax of reference.py, for a few dimensions."""

import triton
import triton.language as tl


@triton.jit
def posterior(
    arrays,
    numbers,
    sizes,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Each of a query's LANES runs its own softmax, so threads meet only after the loop."""
    points, queries, results = arrays
    point_count, query_count = sizes
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    row = queries + tl.minimum(query, query_count - 1) * (2 * DIMS + 1)
    DTYPE: tl.constexpr = points.dtype.element_ty
    curvature = tl.load(row + 2 * DIMS).to(DTYPE)[:, None]
    mass = tl.zeros((QUERIES, LANES), curvature.dtype)
    peak = mass - 3e38
    anchor, slope, moments = (), (), ()
    for d in tl.static_range(DIMS):
        anchor = anchor + (tl.load(row + d).to(DTYPE)[:, None],)
        slope = slope + (tl.load(row + DIMS + d).to(DTYPE)[:, None],)
        moments = moments + (mass,)

    first = tl.zeros((), tl.int64)
    while first < point_count:
        logits, offsets, higher = (), (), peak
        for step in tl.static_range(STEPS):
            index = first + step * LANES + tl.arange(0, LANES)[None, :]
            logit = tl.where(index < point_count, 0, -float("inf")).to(mass.dtype)
            for d in tl.static_range(DIMS):
                offset = tl.load(points + index * DIMS + d, index < point_count, 0) - anchor[d]
                logit = logit + offset * (curvature * offset + slope[d])
                offsets = offsets + (offset,)
            logits = logits + (logit,)
            higher = tl.maximum(higher, logit)
        decay, peak = tl.exp2(peak - higher), higher
        mass = mass * decay
        for step in tl.static_range(STEPS):
            weight, added = tl.exp2(logits[step] - peak), ()
            for d in tl.static_range(DIMS):
                moment = moments[d] * decay if step == 0 else moments[d]
                added = added + (moment + weight * offsets[step * DIMS + d],)
            mass, moments = mass + weight, added
        first += STEPS * LANES

    highest = tl.max(peak, 1)
    share = tl.exp2(peak - highest[:, None]).to(tl.float64)
    total = tl.sum(mass * share, 1)
    out = results + query * (DIMS + 1)
    for d in tl.static_range(DIMS):
        tl.store(out + d, tl.sum(moments[d] * share, 1) / total, query < query_count)
    tl.store(out + DIMS, highest + tl.log2(total), query < query_count)
