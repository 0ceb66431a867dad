"""Chooses how a call runs. The dispatcher costs more than a small kernel, so most calls skip it."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._runtime import torch_private
from fmkernels._runtime.context import context, default_backend, have_plain_types, needs_gradient
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.launching import launch, launch_in_place
from fmkernels._runtime.library import call_op, call_op_in_place
from fmkernels._runtime.plans import run_planned
from fmkernels._runtime.recorder import before_torch_ops
from fmkernels._runtime.sharding import is_sharded
from fmkernels._runtime.transforms import run_transformed


def run(call: Call) -> Sequence[Tensor]:
    """A call's outputs, differentiably, by the cheapest route that is right."""
    kernel, operands = call.kernel, call.operands
    with_graph = needs_gradient(operands)
    lacks_rule = with_graph and kernel.gradients is None
    if lacks_rule:
        before_torch_ops()
    if context.recorder is not None:
        return launch(call, with_graph)
    if any(map(is_sharded, operands)):
        return (kernel.on_shards or kernel.reference)(call)
    if is_compiling():
        if lacks_rule or torch_private.is_transformed() or _traces_reference(call):
            return _as_allocated(call, kernel.reference(call))
        return call_op(call)
    if torch_private.is_jit_tracing():  # which cannot record the op's arguments
        return kernel.reference(call)
    if any(map(torch_private.is_func_wrapper, operands)):
        call = call.on([torch_private.outside_dead_transforms(x) for x in operands])
    if torch_private.is_transformed() and (outputs := run_transformed(call, run)) is not None:
        return outputs
    if lacks_rule or any(map(torch_private.is_batched_gradient, operands)):
        return kernel.reference(call)
    if _needs_dispatcher(call.operands):
        return call_op(call)
    return run_planned(launch, (call, with_graph))


def run_without_tangents(call: Call) -> Sequence[Tensor]:
    """`run` in forward mode, on operands that have been unpacked. A compiler keeps the kernel."""
    return call_op(call) if is_compiling() and not _traces_reference(call) else run(call)


def run_in_place(call: Call) -> None:
    """Writes a call's one output over its first operand."""
    operands = call.operands
    if needs_gradient(operands):
        raise ValueError("out cannot be used while it or an input requires grad")
    if context.recorder is not None:
        launch_in_place(call)
    elif (
        torch_private.is_transformed()
        or any(map(is_sharded, operands))
        or (_traces_reference(call) if is_compiling() else torch_private.is_jit_tracing())
    ):
        operands[0].copy_(run(call)[0])
    elif is_compiling() or _needs_dispatcher(operands):
        call_op_in_place(call)
    else:
        run_planned(launch_in_place, (call,))


def _needs_dispatcher(operands: Sequence[Tensor]) -> bool:
    return torch_private.count_dispatch_modes() > 0 or not have_plain_types(operands)


def _traces_reference(call: Call) -> bool:
    """An exported program then holds ATen ops alone, and runs without this package."""
    backend = call.backend or default_backend(call.operands[0].device)
    return backend == "reference" and not call.kernel.waits_for_host


def _as_allocated(call: Call, values: Sequence[Tensor]) -> Sequence[Tensor]:
    """The values in the memory format that the kernel gives them."""
    if torch_private.is_transformed():
        return values
    outputs = call.kernel.allocate(call.program, call.operands)
    return [output.copy_(value) for output, value in zip(outputs, values)]
