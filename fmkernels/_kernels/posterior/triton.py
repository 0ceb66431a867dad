"""Binds the posterior to its Triton kernel, which computes in the points' precision."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmkernels._kernels.posterior.kernel_jit import posterior
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.triton_launch import Grid, triton_launch

_TILE = (4, 64, 2)  # queries, lanes for each, and points that a lane takes at a time


def bind(program: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    dense = [operand.contiguous() for operand in operands]
    (points, dims), queries = dense[0].shape, len(dense[1])
    grid = Grid(
        posterior,
        -(-queries // _TILE[0]),
        range(3),
        (points, queries),
        (dims, *_TILE),
        vectorized={0},
        wide_sizes=max(points, queries) >= 2**31,
    )
    launch = triton_launch(dense, outputs, (), range(2), lambda _: [grid])
    return lambda numbers, points, queries: launch(
        numbers, points.contiguous(), queries.contiguous()
    )
