"""The online softmax of reference.py, and its gradient. Each reads its logits once.

A row of an odd length starts anywhere. So it is read as a *body* of whole 16-byte pieces, and as
the *edge* of up to seven elements on either side of that.
"""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.formulas_jit import rounded_to
from fmkernels._kernels.rows_jit import locate, step_of

LOGITS, DATA, STATE, MASK, LOSS, PEAK, LOG_TOTAL, GRADIENT = map(tl.constexpr, range(8))
PIECE = tl.constexpr(8)


@triton.jit
def token_loss(
    arrays,
    numbers,
    sizes,
    AXES: tl.constexpr,
    PRESENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    OBJECTIVE: tl.constexpr,
):
    _, inside, offsets = locate(sizes, len(PRESENT), AXES, ROWS)
    DTYPE: tl.constexpr = arrays[LOSS].dtype.element_ty
    data, state, of_data, of_state, wrong = _targets(
        arrays, numbers, sizes, offsets, PRESENT[MASK], OBJECTIVE
    )
    counts, step = (of_data | of_state) & inside, step_of(sizes, LOGITS, AXES)
    row = arrays[LOGITS] + offsets[LOGITS]
    start, head, body, edge, in_edge = _split(offsets[LOGITS], sizes[1], LAYOUT)

    rim = tl.load(row + edge * step, counts & in_edge, -float("inf")).to(DTYPE)
    # Finite, so that a piece without a finite logit adds nothing.
    peak = tl.maximum(tl.max(rim, 1)[:, None], -3e38)
    others = tl.sum(tl.where(edge == data, 0, tl.exp(rim - peak)), 1)[:, None]
    lanes = tl.zeros((ROWS, COLUMNS), DTYPE)
    first, end = tl.zeros((), tl.int32), tl.max(tl.where(counts, body, 0))
    place = (data - head).to(tl.int32)
    while first < end:
        column = first + tl.arange(0, COLUMNS)[None, :]
        x = _body(arrays[LOGITS] + start, column, step, counts & (column < body), LAYOUT).to(DTYPE)
        higher = tl.maximum(peak, tl.max(x, 1)[:, None])
        decay, peak = tl.exp(peak - higher), higher
        lanes = lanes * decay + tl.where(column == place, 0, tl.exp(x - peak))
        others *= decay
        first += COLUMNS

    # Triton has neither log1p nor expm1, and in float64 needs neither.
    top = peak.to(tl.float64)
    own = tl.load(row + data * step, counts, 0).to(DTYPE).to(tl.float64) - top
    log_total = tl.log((others + tl.sum(lanes, 1)[:, None]).to(tl.float64) + tl.exp(own))
    at_state = tl.load(row + state * step, counts & of_state, 0).to(DTYPE).to(tl.float64)
    gain = tl.exp(at_state - top - log_total) - tl.where(of_data, 0, 1)
    loss = tl.where(of_data, log_total - own, 0) - tl.where(of_state, gain, 0)
    loss = tl.where(wrong, float("nan"), tl.where(loss < 0, 0, loss))
    tl.store(arrays[LOSS] + offsets[LOSS], loss, inside)
    tl.store(arrays[PEAK] + offsets[PEAK], tl.where(counts, peak, 0), inside)
    tl.store(arrays[LOG_TOTAL] + offsets[LOG_TOTAL], tl.where(counts, log_total, 0), inside)


@triton.jit
def token_gradient(
    arrays,
    numbers,
    sizes,
    AXES: tl.constexpr,
    PRESENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    OBJECTIVE: tl.constexpr,
):
    _, inside, offsets = locate(sizes, len(PRESENT), AXES, ROWS)
    DTYPE: tl.constexpr = arrays[PEAK].dtype.element_ty
    data, state, of_data, of_state, wrong = _targets(
        arrays, numbers, sizes, offsets, PRESENT[MASK], OBJECTIVE
    )
    counts, step = (of_data | of_state) & inside, step_of(sizes, LOGITS, AXES)
    row, out = arrays[LOGITS] + offsets[LOGITS], arrays[GRADIENT] + offsets[GRADIENT]
    start, head, body, edge, in_edge = _split(offsets[LOGITS], sizes[1], LAYOUT)
    peak = tl.load(arrays[PEAK] + offsets[PEAK])
    log_total = tl.load(arrays[LOG_TOTAL] + offsets[LOG_TOTAL])
    upstream = tl.load(arrays[LOSS] + offsets[LOSS]).to(DTYPE)
    upstream = tl.where(wrong, float("nan"), tl.where(counts, upstream, 0))

    log_data = tl.load(row + data * step, counts, 0).to(DTYPE) - peak - log_total
    shortfall = (tl.exp(log_data.to(tl.float64)) - 1).to(DTYPE)
    log_state = tl.load(row + state * step, counts & of_state, 0).to(DTYPE) - peak - log_total
    chance = tl.where(of_state, tl.exp(log_state), 0)
    at_data = tl.where(of_data, shortfall + chance * (shortfall + 1), chance * shortfall)
    gain = tl.where(of_data, chance + 1, chance)
    state = tl.where(of_state, state, -1)
    slopes = peak, log_total, upstream * gain, upstream * at_data, upstream * chance * chance
    # The gradient may be written over the logits, which other threads have just read.
    tl.debug_barrier()

    rim = tl.load(row + edge * step, counts & in_edge, -float("inf")).to(DTYPE)
    _store_slopes(out + edge, rim, edge == data, edge == state, slopes, inside & in_edge)
    to = arrays[GRADIENT] + (start if LAYOUT == "as the gradient" else offsets[GRADIENT] + head)
    data, state = (data - head).to(tl.int32), (state - head).to(tl.int32)
    first, end = tl.zeros((), tl.int32), tl.max(body)
    while first < end:
        column = first + tl.arange(0, COLUMNS)[None, :]
        x = _body(arrays[LOGITS] + start, column, step, counts & (column < body), LAYOUT).to(DTYPE)
        written = inside & (column < body)
        _store_slopes(to + column, x, column == data, column == state, slopes, written)
        first += COLUMNS


@triton.jit
def _targets(arrays, numbers, sizes, offsets, HAS_MASK: tl.constexpr, OBJECTIVE: tl.constexpr):
    """A row with a token out of range reads no logit."""
    data, state = tl.load(arrays[DATA] + offsets[DATA]), tl.load(arrays[STATE] + offsets[STATE])
    has_state = (state >= 0) & (state < sizes[1])
    fits = (data >= 0) & (data < sizes[1]) & (has_state | ((state >= 0) & (state == numbers[0])))
    wrong = ~fits
    if HAS_MASK:
        selected = tl.load(arrays[MASK] + offsets[MASK]) != 0
        fits, wrong = fits & selected, wrong & selected
    of_data = fits if OBJECTIVE == "cross_entropy" else fits & (state != data)
    of_state = fits & has_state if OBJECTIVE == "kl" else fits & ~fits
    return data, state, of_data, of_state, wrong


@triton.jit
def _split(offset, size, LAYOUT: tl.constexpr):
    """The body's offset, first column and length; and the edge's columns, and which there are."""
    start = offset if LAYOUT == "strided" else (offset + (PIECE - 1)) // PIECE * PIECE
    head = tl.minimum(start - offset, size)
    body = ((size - head) // PIECE).to(tl.int32) * PIECE
    lane = tl.arange(0, 2 * PIECE)[None, :]
    edge = tl.where(lane < PIECE, lane, head + body + lane - PIECE)
    return start, head, body, edge, edge < tl.where(lane < PIECE, head, size)


@triton.jit
def _body(pointers, column, step, wanted, LAYOUT: tl.constexpr):
    offsets = column * step if LAYOUT == "strided" else column
    return tl.load(pointers + offsets, wanted, -float("inf"))


@triton.jit
def _store_slopes(pointers, x, is_data, is_state, slopes, inside):
    peak, log_total, gain, at_data, at_state = slopes
    slope = gain * tl.exp(x - peak - log_total)
    slope = tl.where(is_data, at_data, tl.where(is_state, at_state, slope))
    tl.store(pointers, rounded_to(slope, pointers.dtype.element_ty), inside)
