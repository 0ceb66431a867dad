"""Makes a launch differentiable by its kernel's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._runtime.kernel import Call, Launch, Origin
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import before_torch_ops, constant_type
from fmkernels._runtime.torch_private import count_edits, is_symbolic_zero, unchecked_apply

constant_type(Origin)
_is_inference = Tensor.is_inference


def differentiable(call: Call, launch: Launch, lasting: bool) -> Launch:
    """`launch`, recorded by autograd. It is `lasting` if a plan will hold it."""
    kernel, operands = call.kernel, call.operands
    wanted = [index for index, operand in enumerate(operands) if operand.requires_grad]
    shapes, dtypes = [x.shape for x in operands], [x.dtype for x in operands]
    read = kernel.saves(call, wanted)
    read = range(len(operands)) if read is None else read
    loose = set(kernel.coefficients(call.program)).difference(wanted)
    saved, held = [k for k in read if k not in loose], [k for k in read if k in loose]
    constant = kernel.constant_outputs(call.program)
    if kernel.saves_constant_outputs:
        saved += range(len(operands), len(operands) + constant)
    origin = Origin(
        kernel, call.program, call.backend, shapes, dtypes, wanted, saved, held, lasting
    )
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
        ctx.call = origin, numbers
        outputs = launch(numbers, *operands)
        if origin.kernel.saves_constant_outputs:
            operands = (*operands, *outputs[-constant:])
        save_operands(ctx, origin, operands)
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        if constant:
            ctx.mark_non_differentiable(*outputs[-constant:])
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        origin, numbers = ctx.call
        derive = planned_gradients if origin.lasting else gradients
        return None, *derive(origin, numbers, saved_operands(ctx), upstream)


def save_operands(ctx: Any, origin: Origin, operands: Sequence[Tensor]) -> None:
    """Keeps what the backward pass reads. Tensors from inference mode are copied.

    A plan's coefficients are other tensors than torch's. Checkpointing may recompute by the other
    route, and would then hand back one for the other; so those are kept out of its sight.
    """
    if any(map(_is_inference, operands)):
        read = {*origin.saved, *origin.held}
        operands = [
            x.clone() if k in read and x.is_inference() else x for k, x in enumerate(operands)
        ]
    everything = len(origin.saved) == len(operands)
    ctx.save_for_backward(*operands if everything else [operands[k] for k in origin.saved])
    ctx.held = origin.held and [(operands[k], count_edits(operands[k])) for k in origin.held]


def saved_operands(ctx: Any) -> tuple[Tensor, ...]:
    """`Origin.saved`, and then `Origin.held`."""
    saved = ctx.saved_tensors
    for tensor, edits in ctx.held:
        if count_edits(tensor) != edits:
            raise RuntimeError(
                "a time, weight or other coefficient that is needed for the gradient "
                "has been modified by an inplace operation"
            )
        saved += (tensor,)
    return saved


def operands_of(origin: Origin, saved: Sequence[Tensor]) -> list[Any]:
    """In their places, with None for those that were not kept."""
    by_place = dict(zip([*origin.saved, *origin.held], saved))
    return [by_place.get(place) for place in range(max([len(origin.shapes) - 1, *by_place]) + 1)]


def gradients(
    origin: Origin,
    numbers: tuple[Any, ...],
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    """The gradient of each operand that wants one."""
    upstream = [None if grad is None or is_symbolic_zero(grad) else grad for grad in upstream]
    if all(grad is None for grad in upstream):
        return [None for _ in origin.wanted]
    operands = operands_of(origin, saved)
    rule: Any = origin.kernel.gradients
    found = rule(origin, numbers, operands, upstream)
    if found is None:
        call = Call(
            origin.kernel, origin.program, numbers, operands[: len(origin.shapes)], origin.backend
        )
        found = _through_reference(call, origin.wanted, upstream)
    return [found.get(place) for place in origin.wanted]


def _through_reference(
    call: Call, wanted: Sequence[int], upstream: Sequence[Tensor | None]
) -> Mapping[int, Tensor]:
    before_torch_ops()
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
