"""Binds the draw to its Triton kernel."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.categorical.cpu import walk_of
from fmkernels._kernels.categorical.kernel_jit import categorical
from fmkernels._kernels.categorical.reference import DrawProgram
from fmkernels._kernels.rows import tile_of
from fmkernels._runtime.kernel import Launch

_TILE = 1024


def bind(program: DrawProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    size, walk = operands[0].shape[-1], walk_of(program, operands, outputs)
    rows, columns = tile_of(size, _TILE)
    return walk.on_triton(categorical, rows, size, "dqdq", columns, program.reading, program.score)
