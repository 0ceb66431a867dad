"""Binds the loss and its gradient to their Triton kernels."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.rows import tile_of
from fmkernels._kernels.token_loss.cpu import walk_of
from fmkernels._kernels.token_loss.kernels_jit import token_gradient, token_loss
from fmkernels._kernels.token_loss.reference import LossProgram
from fmkernels._runtime.kernel import Launch

_TILE_BYTES = 8192


def bind(program: LossProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    logits, walk = operands[0], walk_of(program, operands, outputs)
    size = logits.shape[-1]
    rows, columns = tile_of(size, _TILE_BYTES // logits.element_size())
    layout = "strided" if walk.arrays[0].step != 1 else "rows"
    kernel = token_gradient if len(outputs) == 1 else token_loss
    if kernel is token_gradient and logits.is_contiguous() and layout == "rows":
        layout = "as the gradient"
    return walk.on_triton(kernel, rows, size, "q", columns, layout, program.objective)
