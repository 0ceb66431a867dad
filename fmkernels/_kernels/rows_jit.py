"""Finds the rows of a tile. `sizes` is the number of rows, a size of the kernel's own, the size of
each of AXES axes, and then for each array its strides along those and along the vocabulary.
"""

import triton
import triton.language as tl


@triton.jit
def locate(sizes, ARRAYS: tl.constexpr, AXES: tl.constexpr, ROWS: tl.constexpr):
    """The tile's row numbers, which of them exist, and each array's offsets: all [ROWS, 1].

    Rows past the end repeat the last one, so that loads need no mask.
    """
    wanted = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(wanted, sizes[0] - 1)
    rest, position = row, ()
    for axis in tl.static_range(AXES - 1):
        size = sizes[1 + AXES - axis]
        rest, position = rest // size, (rest % size,) + position
    position, offsets = (rest,) + position, ()
    for k in tl.static_range(ARRAYS):
        offset = tl.zeros_like(row)
        for axis in tl.static_range(AXES):
            offset += position[axis] * sizes[2 + AXES + k * (AXES + 1) + axis]
        offsets = offsets + (offset,)
    return row, wanted == row, offsets


@triton.jit
def step_of(sizes, K: tl.constexpr, AXES: tl.constexpr):
    return sizes[2 + AXES + K * (AXES + 1) + AXES]
