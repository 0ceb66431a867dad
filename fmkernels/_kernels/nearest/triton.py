"""Binds the search to its Triton kernel. Few queries split the points, so as to fill a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._kernels.nearest.kernel_jit import nearest
from fmkernels._kernels.nearest.reference import joined
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.triton_launch import Grid, triton_launch

_MOST_DIMS_WITHOUT_PRODUCTS = 4
_PROGRAMS, _FEWEST_POINTS_IN_PART = 1024, 1024


def bind(program: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    queries, (count, dims) = operands[0], operands[1].shape
    by_products = dims > _MOST_DIMS_WITHOUT_PRODUCTS and queries.dtype is torch.float32
    tile = (64, 64, 16 if dims <= 16 else 32) if by_products else (32, 32, 0)
    tiles = -(-len(queries) // tile[0])
    parts = max(min(_PROGRAMS // tiles, count // _FEWEST_POINTS_IN_PART), 1)
    results = [x.new_empty(len(queries), parts) for x in (*outputs, outputs[1])]
    first = len(operands)
    grid = Grid(
        nearest,
        tiles * parts,
        [0, 1, 2, first - 1, first, first + 1, first + 2],
        (len(queries), count, parts),
        (dims, first == 4, *tile),
        vectorized={0, 1},
        wide_sizes=len(queries) * parts >= 2**31,
    )
    launch = triton_launch(operands, results, (), range(first), lambda _: [grid])
    return lambda numbers, *operands: joined(*launch(numbers, *operands))
