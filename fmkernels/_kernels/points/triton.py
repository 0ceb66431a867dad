"""Binds the operations on points to their Triton kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._kernels.points.cpu import bind_walk
from fmkernels._kernels.points.kernel_jit import points
from fmkernels._kernels.points.reference import PointProgram
from fmkernels._kernels.rows import Walk
from fmkernels._runtime.kernel import Launch

# A point must fit in a tile. Up to _MOST_IN_A_THREAD, its coordinates are one thread's registers.
_TILE, _MOST_DIMS, _MOST_IN_A_THREAD = 512, 2048, 4


def bind(
    program: PointProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Launch | None:
    def launch_of(walk: Walk, dims: int) -> Launch:
        in_a_thread = program.manifold == "rotations" or dims <= _MOST_IN_A_THREAD
        columns = 1 if in_a_thread else 1 << (dims - 1).bit_length()
        constants = dims, columns, *program[:3], program.dtype is torch.float64
        rows = 128 if in_a_thread else max(_TILE // columns, 1)
        return walk.on_triton(points, rows, dims, "ddddq", *constants)

    return bind_walk(program, operands, outputs, _MOST_DIMS, launch_of)
