"""The two Triton kernels: one fused pass over a tile, and the sum of its partial sums.

Terms, formula and kinds of access are compile-time constants, so each launch compiles to the same
straight-line code that a kernel written for that one case would have.
"""

import triton
import triton.language as tl

from fmkernels.backends.call import MAX_FORMS
from fmkernels.backends.triton.formulas_jit import result, rounded_to
from fmkernels.backends.triton.noise_jit import normal

FORMS = tl.constexpr(MAX_FORMS)


@triton.jit(do_not_specialize=["rows"])
def fused_pass(
    arrays,  # the operands, then the outputs
    strides,  # of each array: along each of outer_sizes, then along a row
    first_indices,  # of each operand that is noise
    scalars,
    outer_sizes,  # innermost first; the outermost is left out, as nothing divides by it
    rows,
    columns,
    FORMULA: tl.constexpr,
    TERMS: tl.constexpr,
    RESULTS: tl.constexpr,
    ACCESS: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0).to(INDEX)
    column_tiles = tl.cdiv(columns, COLUMNS)
    row = program // column_tiles * ROWS + tl.arange(0, ROWS)
    first_column = program % column_tiles * COLUMNS
    within = tl.arange(0, COLUMNS)[None, :]
    column = first_column + within
    inside = (row < rows)[:, None] & (column < columns)

    position, outer = (), row
    for axis in tl.static_range(len(outer_sizes)):
        position = position + (outer % outer_sizes[axis],)
        outer = outer // outer_sizes[axis]
    position = position + (outer,)

    OPERANDS: tl.constexpr = len(ACCESS) - len(RESULTS)
    values = ()
    for k in tl.static_range(OPERANDS):
        start = _row_start(position, strides[k])
        step = strides[k][len(position)]
        if ACCESS[k] == "unused":
            value = tl.zeros((1, 1), DTYPE)
        elif ACCESS[k] == "scalar":
            value = tl.load(arrays[k]).to(DTYPE)
        elif ACCESS[k] == "per row":
            value = tl.load(arrays[k] + start, row < rows, 0).to(DTYPE)[:, None]
        elif ACCESS[k] == "aligned noise":
            first = start.to(tl.int64) + first_column + first_indices[k]
            # Triton knows that a quotient is constant over four elements, but not that a shift is.
            counter = (first >> 2)[:, None] + within // 4
            value = normal(tl.load(arrays[k]), counter, within & 3, DTYPE)
        elif ACCESS[k] == "noise":
            index = (start[:, None] + column * step).to(tl.int64) + first_indices[k]
            value = normal(tl.load(arrays[k]), index >> 2, index & 3, DTYPE)
        else:
            value = tl.load(arrays[k] + start[:, None] + column * step, inside, 0).to(DTYPE)
        values = values + (value,)

    forms = ()
    for number in tl.static_range(FORMS):
        forms = forms + (_form(values, scalars, TERMS, number, DTYPE),)

    for k in tl.static_range(OPERANDS, len(ACCESS)):
        value = result(forms, FORMULA, RESULTS[k - OPERANDS], arrays[0].dtype.element_ty)
        value = tl.broadcast_to(value, (ROWS, COLUMNS))
        if ACCESS[k] == "tile sum":
            tl.store(arrays[k] + program, tl.sum(tl.where(inside, value, 0)))
        elif ACCESS[k] == "row sums":
            sums = tl.sum(tl.where(inside, value, 0), 1)
            tl.store(arrays[k] + row * column_tiles + program % column_tiles, sums, row < rows)
        else:
            offset = _row_start(position, strides[k])[:, None] + column * strides[k][len(position)]
            _store(arrays[k] + offset, value, inside)


@triton.jit(do_not_specialize=["groups", "count"])
def finish_sums(partials, totals, scale, groups, count, GROUPS: tl.constexpr, COUNT: tl.constexpr):
    """Adds each group's `count` partial sums in float64, in a fixed order and with no atomics."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    for k in tl.static_range(len(partials)):
        total = tl.zeros((GROUPS, COUNT), tl.float64)
        first = tl.zeros((), tl.int64)
        while first < count:
            index = first + tl.arange(0, COUNT)[None, :]
            inside = (group[:, None] < groups) & (index < count)
            total += tl.load(partials[k] + group[:, None] * count + index, inside, 0).to(tl.float64)
            first += COUNT
        _store(totals[k] + group, tl.sum(total, 1) * _scalar(scale, 0, tl.float64), group < groups)


@triton.jit
def _row_start(position, strides):
    start = position[0] * strides[0]
    for axis in tl.static_range(1, len(position)):
        start += position[axis] * strides[axis]
    return start


@triton.jit
def _form(values, scalars, TERMS: tl.constexpr, NUMBER: tl.constexpr, DTYPE: tl.constexpr):
    total = tl.full((1, 1), 1, DTYPE)
    for k in tl.static_range(len(TERMS) // 3):
        if TERMS[3 * k] == NUMBER:
            term = _scalar(scalars, 2 * k, DTYPE) + tl.zeros((1, 1), DTYPE)
            if TERMS[3 * k + 1] >= 0:
                term = term + _scalar(scalars, 2 * k + 1, DTYPE) * values[TERMS[3 * k + 1]]
            if TERMS[3 * k + 2] >= 0:
                term = term * values[TERMS[3 * k + 2]]
            if k > 0 and TERMS[3 * k - 3] == NUMBER:
                total = total + term
            else:
                total = term
    return total


@triton.jit
def _scalar(scalars, K: tl.constexpr, DTYPE: tl.constexpr):
    """Triton rounds floats in a tuple to float32, so doubles come as pairs of tagged words."""
    if tl.float64 == DTYPE:
        high, low = (scalars[2 * K] >> 1) & 0xFFFFFFFF, (scalars[2 * K + 1] >> 1) & 0xFFFFFFFF
        return (high << 32 | low).to(tl.float64, bitcast=True)
    else:
        return tl.cast(scalars[K], tl.float32)


@triton.jit
def _store(pointers, value, inside):
    tl.store(pointers, rounded_to(value, pointers.dtype.element_ty), inside)
