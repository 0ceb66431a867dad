"""Launches a call on plain tensors, or notes the launch down for a plan."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._runtime.autograd import differentiable
from fmkernels._runtime.binding import bind, bind_in_place
from fmkernels._runtime.context import context
from fmkernels._runtime.kernel import Call, Kernel
from fmkernels._runtime.recorder import constant_type, record_type

constant_type(Kernel)
record_type(Call)


def launch(call: Call, with_graph: bool) -> Sequence[Tensor]:
    bound, outputs = bind(call)
    if with_graph:
        bound = differentiable(call, bound, context.recorder is not None)
        for index in range(len(outputs) - call.kernel.constant_outputs(call.program)):
            outputs[index].requires_grad_()
    if context.recorder is None:
        del outputs
        return bound(call.numbers, *call.operands)
    context.recorder.add_launch(bound, call.numbers, call.operands, outputs)
    return outputs


def launch_in_place(call: Call) -> None:
    bound = bind_in_place(call)
    if context.recorder is None:
        bound(call.numbers, *call.operands)
    else:
        context.recorder.add_launch(bound, call.numbers, call.operands, ())
