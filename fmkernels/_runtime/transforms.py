"""Runs calls under `torch.func` and forward-mode autograd, by what their operands really carry."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.compiler import is_dynamo_compiling

from fmkernels._runtime.context import needs_gradient
from fmkernels._runtime.kernel import Call, Tangents
from fmkernels._runtime.torch_private import Transform, is_func_active, is_symbolic_zero

Run: TypeAlias = Callable[[Call], Sequence[Tensor]]


def run_transformed(call: Call, run: Run) -> Sequence[Tensor] | None:
    """The outputs, or None where no transform touches the call. `run` runs it one level further in.

    Tangents take the kernel's rule. Batches, and gradients under `torch.func`, take the reference.
    """
    if not is_func_active():
        primals, tangents = unpacked(call.operands)
        if all(primal is operand for primal, operand in zip(primals, call.operands)):
            return None
        found = None if _saves_a_tangent(call, tangents) else _by_rule(call.on(primals), tangents)
        return _by_reference(call) if found is None else list(map(_packed, *found))

    transform = Transform()
    wrapped = [operand for operand in call.operands if transform.wraps(operand)]
    if not wrapped:
        with transform.suspended():
            return run(call)
    if not transform.differentiates or needs_gradient(wrapped):
        return _by_reference(call)
    primals, tangents = unpacked(call.operands, transform.wraps)
    inner = call.on([transform.unwrapped(primal) for primal in primals])
    tangents = [None if tangent is None else transform.unwrapped(tangent) for tangent in tangents]
    with transform.suspended():
        if all(tangent is None for tangent in tangents):
            return run(inner)
        found = _by_rule(inner, tangents)
    if found is None:
        return _by_reference(call)
    return [
        _packed(transform.wrapped(output), None if tangent is None else transform.wrapped(tangent))
        for output, tangent in zip(*found)
    ]


def unpacked(
    operands: Sequence[Tensor], may_be_dual: Callable[[Tensor], bool] = lambda operand: True
) -> tuple[Sequence[Tensor], Tangents]:
    primals, tangents = [], []
    for operand in operands:
        primal, tangent = unpack_dual(operand) if may_be_dual(operand) else (operand, None)
        primals.append(operand if tangent is None else primal)
        is_zero = tangent is None or (not is_dynamo_compiling() and is_symbolic_zero(tangent))
        tangents.append(None if is_zero else tangent)
    return primals, tangents


def _packed(output: Tensor, tangent: Tensor | None) -> Tensor:
    return output if tangent is None else make_dual(output, tangent)


def _saves_a_tangent(call: Call, tangents: Tangents) -> bool:
    """Whether a backward pass would read a dual operand, and so have a tangent of its own."""
    if not needs_gradient(call.operands):
        return False
    wanted = [index for index, operand in enumerate(call.operands) if operand.requires_grad]
    saved = call.kernel.saves(call, wanted)
    return saved is None or any(tangents[index] is not None for index in saved)


def _by_rule(call: Call, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents] | None:
    return None if call.kernel.tangents is None else call.kernel.tangents(call, tangents)


def _by_reference(call: Call) -> Sequence[Tensor]:
    return call.kernel.reference(call.kernel.prepare_reference(call))
