"""Makes a launch differentiable by its kernel's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._runtime.context import is_recording
from fmkernels._runtime.kernel import Call, Launch, Origin
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import Unplannable, constant_type
from fmkernels._runtime.torch_private import is_symbolic_zero, unchecked_apply

constant_type(Origin)


def differentiable(call: Call, launch: Launch, lasting: bool) -> Launch:
    """`launch`, recorded by autograd. It is `lasting` if a plan will hold it."""
    kernel, operands = call.kernel, call.operands
    wanted = [index for index, operand in enumerate(operands) if operand.requires_grad]
    shapes, dtypes = [x.shape for x in operands], [x.dtype for x in operands]
    saved = kernel.saves(call, wanted)
    constant = kernel.constant_outputs(call.program)
    origin = Origin(kernel, call.program, call.backend, shapes, dtypes, wanted, saved, lasting)
    if lasting and kernel.own_autograd and (own := kernel.own_autograd(origin, operands)):
        return own

    def with_graph(numbers: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        # Autograd spends time on each argument, so it is shown only those that it needs.
        inputs = operands[:1] if wanted == [0] else [operands[k] for k in wanted]
        return _apply((origin, launch, numbers, operands, constant), *inputs)

    return with_graph


class FusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        origin, launch, numbers, operands, constant = call
        saved = origin.saved
        ctx.save_for_backward(*operands if saved is None else [operands[k] for k in saved])
        ctx.call = origin, numbers
        outputs = launch(numbers, *operands)
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        if constant:
            ctx.mark_non_differentiable(*outputs[-constant:])
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        origin, numbers = ctx.call
        derive = planned_gradients if origin.lasting else gradients
        return None, *derive(origin, numbers, ctx.saved_tensors, upstream)


def gradients(
    origin: Origin,
    numbers: tuple[Any, ...],
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    """The gradient of each operand that wants one."""
    places = range(len(origin.shapes))
    upstream = [None if grad is None or is_symbolic_zero(grad) else grad for grad in upstream]
    if all(grad is None for grad in upstream):
        return [None for _ in origin.wanted]
    by_place = dict(zip(places if origin.saved is None else origin.saved, saved))
    operands: list[Any] = [by_place.get(place) for place in places]
    rule: Any = origin.kernel.gradients
    found = rule(origin, numbers, operands, upstream)
    if found is None:
        call = Call(origin.kernel, origin.program, numbers, operands, origin.backend)
        found = _through_reference(call, origin.wanted, upstream)
    return [found.get(place) for place in origin.wanted]


def _through_reference(
    call: Call, wanted: Sequence[int], upstream: Sequence[Tensor | None]
) -> Mapping[int, Tensor]:
    if is_recording():
        raise Unplannable("the reference is made of torch ops")
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases keep apart operands that depend on each other, as `pred` does on `t`.
        operands = [operand.view_as(operand) for operand in call.operands]
        pairs = [
            (output, grad)
            for output, grad in zip(call.kernel.reference(call.on(operands)), upstream)
            if grad is not None and output.requires_grad
        ]
        if not pairs:
            return {}
        found = torch.autograd.grad(
            [output for output, _ in pairs],
            [operands[index] for index in wanted],
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    return dict(zip(wanted, found))


planned_gradients = planned(gradients)
_apply: Callable[..., Any] = unchecked_apply(FusedOp)
