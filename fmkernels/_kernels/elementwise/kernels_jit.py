"""The two Triton kernels: one fused pass over a tile, and the sum of its partial sums.

The program and the tiling are compile-time constants, so each launch compiles to the same
straight-line code that a kernel written for that one case would have.
"""

import triton
import triton.language as tl

from fmkernels._forms.program import MAX_FORMS
from fmkernels._kernels.elementwise.coefficients_jit import apply
from fmkernels._kernels.elementwise.formulas_jit import result, rounded_to
from fmkernels._kernels.elementwise.noise_jit import normal_at, normal_runs

FORMS = tl.constexpr(MAX_FORMS)


@triton.jit
def fused_pass(
    buffers,  # the operands, then the outputs
    numbers,
    sizes,  # see tiling.py
    FORMULA: tl.constexpr,
    TERMS: tl.constexpr,
    CONSTANTS: tl.constexpr,
    OPERATIONS: tl.constexpr,
    ARGUMENTS: tl.constexpr,
    RESULTS: tl.constexpr,
    STORED_VALUES: tl.constexpr,
    ACCESS: tl.constexpr,  # of each buffer, as the next three are
    STRIDES: tl.constexpr,
    FIRST_INDEX: tl.constexpr,  # its place among the numbers
    SEED_STRIDES: tl.constexpr,
    TILE: tl.constexpr,
    NOISE_ORDER: tl.constexpr,
    FIRST_NOISE: tl.constexpr,
    DIVIDES: tl.constexpr,  # sums are final, and not partial
    DTYPE: tl.constexpr,
    SUM: tl.constexpr,  # the dtype of sums
    COEFFICIENT: tl.constexpr,  # the dtype of numbers and instructions
    INDEX: tl.constexpr,
):
    ROWS: tl.constexpr = TILE[0]
    COLUMNS: tl.constexpr = TILE[1]
    OPERANDS: tl.constexpr = len(ACCESS) - len(RESULTS) - len(STORED_VALUES)
    program = tl.program_id(0).to(INDEX)
    rest, column_tile = _divide(program, sizes, 0)
    first_row, position = _rows(rest, sizes, ROWS, TILE[3], TILE[4])
    row_inside = first_row + tl.arange(0, ROWS)[:, None] < sizes[1] * TILE[5]
    first_column = column_tile * COLUMNS
    if NOISE_ORDER == "shifted":
        # Each row starts early, at the first element of a Philox counter.
        start = _row_start(position, sizes, STRIDES[FIRST_NOISE])
        first_index = tl.cast(numbers[FIRST_INDEX[FIRST_NOISE]], tl.int64)
        first_column = first_column - ((start + first_index.to(INDEX)) & 3)
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = row_inside & (column < sizes[0] * TILE[2])
    if NOISE_ORDER == "shifted":
        inside = inside & (column >= 0)

    values = ()
    for k in tl.static_range(OPERANDS):
        if ACCESS[k] == "unused":
            value = tl.zeros((1, 1), DTYPE)
        elif ACCESS[k] == "noise" or ACCESS[k] == "noise by rows":
            address = buffers[k] + _row_start(position, sizes, SEED_STRIDES[k])
            seed = tl.load(address) if ACCESS[k] == "noise" else tl.load(address, row_inside, 0)
            first_index = tl.cast(numbers[FIRST_INDEX[k]], tl.int64)
            corner = first_row, first_column
            value = _noise(
                seed, first_index, corner, position, sizes, STRIDES[k], NOISE_ORDER, TILE, DTYPE
            )
        else:
            address = buffers[k] + _offset(position, column, sizes, STRIDES[k])
            if ACCESS[k] == "scalar":
                value = tl.load(address)
            else:
                value = tl.load(address, row_inside if ACCESS[k] == "rows" else inside, 0)
        values = values + (value,)
    for k in tl.static_range(len(numbers) - CONSTANTS, len(numbers)):
        values = values + (_number(numbers, k, COEFFICIENT),)
    for k in tl.static_range(len(OPERATIONS)):
        values = values + (apply(values, OPERATIONS[k], ARGUMENTS[k], COEFFICIENT),)

    forms = ()
    for number in tl.static_range(FORMS):
        forms = forms + (_form(values, numbers, TERMS, number, DTYPE, COEFFICIENT),)

    for k in tl.static_range(OPERANDS, len(ACCESS)):
        if k - OPERANDS < len(RESULTS):
            value = result(forms, FORMULA, RESULTS[k - OPERANDS], buffers[0].dtype.element_ty)
        else:
            value = values[STORED_VALUES[k - OPERANDS - len(RESULTS)]]
        if ACCESS[k] == "tile sum" or ACCESS[k] == "row sums":
            value = tl.where(inside, value, 0).to(SUM)
            total = tl.sum(value) if ACCESS[k] == "tile sum" else tl.sum(value, 1)[:, None]
            if DIVIDES:
                total = total.to(tl.float64) / _number(numbers, 2 * len(TERMS), COEFFICIENT)
            if ACCESS[k] == "tile sum":
                _store(buffers[k] + program, total, None)
            else:
                _store(buffers[k] + position[TILE[3]] * sizes[2] + column_tile, total, row_inside)
        else:
            address = buffers[k] + _offset(position, column, sizes, STRIDES[k])
            if ACCESS[k] == "elements":
                _store(tl.broadcast_to(address, (ROWS, COLUMNS)), value, inside)
            elif k - OPERANDS < len(RESULTS):  # a result of one element
                _store(address + tl.zeros((ROWS, COLUMNS), INDEX), value, inside)
            elif column_tile == 0:
                _store(address, value, row_inside if ACCESS[k] == "rows" else None)


@triton.jit
def finish_sums(buffers, numbers, sizes, GROUPS: tl.constexpr, COUNT: tl.constexpr):
    """Adds each group's partial sums in float64, in a fixed order and with no atomics."""
    groups, count = sizes
    SUMS: tl.constexpr = len(buffers) // 2
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    scale = 1 / _number(numbers, 0, tl.float64)
    for k in tl.static_range(SUMS):
        total = tl.zeros((GROUPS, COUNT), tl.float64)
        first = tl.zeros((), tl.int64)
        while first < count:
            index = first + tl.arange(0, COUNT)[None, :]
            inside = (group[:, None] < groups) & (index < count)
            total += tl.load(buffers[k] + group[:, None] * count + index, inside, 0).to(tl.float64)
            first += COUNT
        _store(buffers[SUMS + k] + group, tl.sum(total, 1) * scale, group < groups)


@triton.jit
def _divide(n, sizes, DIVISOR: tl.constexpr):
    """The quotient and the remainder. A GPU has no instruction for them."""
    divisor = sizes[2 + 3 * DIVISOR]
    if n.dtype == tl.int64:
        quotient = n // divisor
    else:
        factor = tl.cast(sizes[3 + 3 * DIVISOR], tl.int32).to(tl.uint32).to(tl.uint64)
        high = (n.to(tl.uint32).to(tl.uint64) * factor >> 32).to(tl.uint32)
        shift = tl.cast(sizes[4 + 3 * DIVISOR], tl.uint32)
        quotient = ((high + n.to(tl.uint32)) >> shift).to(tl.int32)
    return quotient, n - quotient * divisor


@triton.jit
def _rows(rest, sizes, ROWS: tl.constexpr, AXES: tl.constexpr, PLANAR: tl.constexpr):
    """A tile's first row; and its rows' positions along the outer axes, then their own numbers."""
    within = tl.arange(0, ROWS)[:, None]
    if PLANAR:
        outer, row_tile = _divide(rest, sizes, 1)
        first_row = row_tile * ROWS
        position, flat_row = (first_row + within,), outer * sizes[1] + first_row + within
    else:
        first_row = rest * ROWS
        position, flat_row = (), first_row + within
        outer = flat_row
    for axis in tl.static_range(1 if PLANAR else 0, AXES - 1):
        outer, index = _divide(outer, sizes, 1 + axis)
        position = position + (index,)
    return first_row, position + (outer, flat_row)


@triton.jit
def _times(index, sizes, STRIDE: tl.constexpr):
    if STRIDE[0] < 0:
        return index * STRIDE[1]
    else:
        return index * sizes[STRIDE[0]] * STRIDE[1]


@triton.jit
def _row_start(position, sizes, STRIDES: tl.constexpr):
    start = 0
    for axis in tl.static_range(len(position)):
        if STRIDES[1 + axis][1] != 0:
            start = start + _times(position[axis], sizes, STRIDES[1 + axis])
    return start


@triton.jit
def _offset(position, column, sizes, STRIDES: tl.constexpr):
    offset = _row_start(position, sizes, STRIDES)
    if STRIDES[0][1] != 0:
        offset = offset + _times(column, sizes, STRIDES[0])
    return offset


@triton.jit
def _noise(
    seed,
    first_index,
    corner,
    position,
    sizes,
    STRIDES: tl.constexpr,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
    DTYPE: tl.constexpr,
):
    ROWS: tl.constexpr = TILE[0]
    COLUMNS: tl.constexpr = TILE[1]
    first_row, first_column = corner
    if ORDER == "transposed":
        # The noise runs down the tile's columns.
        column = first_column + tl.arange(0, COLUMNS)[:, None]
        start = _offset((first_row,) + position[1:], column, sizes, STRIDES)
        return tl.trans(normal_runs(seed, first_index + start, COLUMNS, ROWS, 4, DTYPE))
    elif ORDER == "flat":
        run = normal_runs(
            seed, first_index + first_row * COLUMNS, 1, ROWS * COLUMNS, TILE[6], DTYPE
        )
        return tl.reshape(run, (ROWS, COLUMNS))
    elif ORDER == "scattered":
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        return normal_at(seed, first_index + _offset(position, column, sizes, STRIDES), DTYPE)
    else:
        start = _offset(position, first_column, sizes, STRIDES)
        return normal_runs(seed, first_index + start, ROWS, COLUMNS, TILE[6], DTYPE)


@triton.jit
def _form(
    values,
    numbers,
    TERMS: tl.constexpr,
    NUMBER: tl.constexpr,
    DTYPE: tl.constexpr,
    COEFFICIENT: tl.constexpr,
):
    total = tl.full((1, 1), 1, DTYPE)
    for k in tl.static_range(len(TERMS)):
        if TERMS[k][0] == NUMBER:
            term = _number(numbers, 2 * k, COEFFICIENT).to(DTYPE)
            if TERMS[k][1] >= 0:
                slope = _number(numbers, 2 * k + 1, COEFFICIENT).to(DTYPE)
                term = term + slope * values[TERMS[k][1]].to(DTYPE)
            if TERMS[k][2] >= 0:
                term = term * values[TERMS[k][2]].to(DTYPE)
            if k > 0 and TERMS[k - 1][0] == NUMBER:
                total = total + term
            else:
                total = total * term
    return total


@triton.jit
def _number(numbers, K: tl.constexpr, DTYPE: tl.constexpr):
    if tl.float64 == DTYPE:
        return tl.cast(numbers[K], tl.int64).to(tl.float64, bitcast=True)
    else:
        return tl.cast(numbers[K], tl.float32)


@triton.jit
def _store(pointers, value, inside):
    tl.store(pointers, rounded_to(value, pointers.dtype.element_ty), inside)
