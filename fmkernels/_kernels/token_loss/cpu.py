"""Binds the loss and its gradient to the C++ in csrc/token_loss."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.rows import Walk, places_of
from fmkernels._kernels.token_loss.reference import OBJECTIVES, LossProgram
from fmkernels._runtime.kernel import Launch, require


def walk_of(program: LossProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Walk:
    """The loss has three outputs, and the gradient one."""
    is_gradient = len(outputs) == 1
    require(not is_gradient or outputs[0].is_contiguous(), "out must be contiguous")
    places = places_of(program.present(3 + is_gradient))
    return Walk(operands[0].shape[:-1], operands, outputs, places)


def bind(program: LossProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    kernel = "token_gradient" if len(outputs) == 1 else "token_loss"
    options = [OBJECTIVES.index(program.objective)]
    return walk_of(program, operands, outputs).on_cpu(kernel, operands[0].shape[-1], options)
