"""Binds attention to its Triton kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._kernels.attention.cpu import walk_of
from fmkernels._kernels.attention.kernel_jit import attention
from fmkernels._kernels.attention.reference import AttentionProgram
from fmkernels._runtime.binding import span_in_bytes
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.triton_launch import Grid, triton_launch

# By the bytes of a row: queries and keys in a tile, warps, and blocks of keys in flight. Wider rows
# would spill registers, and take the reference.
_TILES = {128: (64, 64, 4, 2), 192: (64, 32, 4, 2), 256: (128, 16, 8, 2), 512: (32, 16, 8, 1)}
_FLOAT32_TILES = {256: (64, 16, 4, 1)}


def bind(
    program: AttentionProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Launch | None:
    query, key, value = operands[:3]
    (batch, heads, length, key_width), value_width = query.shape, value.shape[3]
    row_bytes = max(key_width, value_width) * query.itemsize
    tiles = _TILES if query.itemsize == 2 else _FLOAT32_TILES
    if query.dtype is torch.float64 or row_bytes > max(tiles):
        return None
    queries, keys, warps, stages = next(tile for most, tile in tiles.items() if row_bytes <= most)
    arrays = walk_of(program, operands, outputs).arrays
    masks_keys_alone = arrays[3].strides[2] == 0
    if not masks_keys_alone or any(x.buffer >= 0 and x.step != 1 for x in arrays):
        keys = 16  # each element then has an address of its own, and more would spill registers
    # Strides are given in units, which tells the compiler how rows are aligned.
    units = [8 if all(stride % 8 == 0 for stride in x.strides) else 1 for x in arrays]
    strides = [
        size for x, unit in zip(arrays, units) for size in (*[s // unit for s in x.strides], x.step)
    ]
    groups = heads // key.shape[1], heads // value.shape[1]
    layouts = tuple((x.buffer >= 0, unit, x.step == 1) for x, unit in zip(arrays, units))
    grid = Grid(
        attention,
        batch * heads * -(-length // queries),
        [max(array.buffer, 0) for array in arrays],
        (heads, length, key.shape[2], *groups, *strides),
        (
            *(layouts, _pieces(key_width), _pieces(value_width), queries, keys),
            *(program.causal, masks_keys_alone),
        ),
        vectorized={array.buffer for array in arrays if array.step == 1},
        numbers=[0],
        formats="f",
        wide_sizes=any(span_in_bytes(x) >= 2**31 for x in (*operands, *outputs)),
        warps=warps,
        stages=stages,
    )
    return triton_launch(operands, outputs, (), range(len(operands)), lambda _: [grid])


def _pieces(width: int) -> tuple[tuple[int, int, int], ...]:
    """A head as one or two powers of two, so that 72 costs 80: each has (start, size, used)."""
    whole = max(1 << (width - 1).bit_length(), 16)
    half, rest = whole // 2, max(1 << max(width - whole // 2 - 1, 0).bit_length(), 16)
    if half + rest >= whole:
        return ((0, whole, width),)
    return (0, half, half), (half, rest, width - half)
