"""Connects the ops to autograd, through the dispatcher and past it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends import launch, reference
from fmkernels.backends.call import FORMULAS, Call
from fmkernels.ops import early_gradient, sharded
from fmkernels.ops.gradient_memo import remembered
from fmkernels.ops.gradients import Backward, Run, operands_to_save
from fmkernels.ops.library import call_op, library
from fmkernels.ops.routing import is_eager, is_plain, is_transformed, needs_gradient


def run(call: Call, operands: list[Tensor]) -> Sequence[Tensor]:
    """Runs a call, differentiably, by the cheapest route that is right.

    The dispatcher costs more than a small kernel, so plain tensors go straight to what it would
    have called.
    """
    if not call.pinned and not is_plain(operands):
        if any(map(sharded.is_sharded, operands)):
            return sharded.run_on_shards(run, call, operands)
        return reference.evaluate(call, operands) if is_transformed() else call_op(call, operands)
    if not needs_gradient(operands):
        return launch(call, operands)
    if call.may_hold_gradient and early_gradient.applies(call, operands):
        return _apply_early(call, *operands)
    return _apply(call, launch, *operands)


class FusedPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, execute: Run, *operands: Tensor) -> tuple[Tensor, ...]:
        wanted = _wanted(operands, ctx.needs_input_grad[2:])
        ctx.save_for_backward(*operands_to_save(call, operands, wanted))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.shape, ctx.wanted = call, operands[0].shape, wanted
        return tuple(execute(call, list(operands)))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx.call, ctx.saved_tensors, ctx.wanted, ctx.shape, upstream)


class FusedLoss(torch.autograd.Function):
    """A scalar loss whose forward pass also writes its gradient; see `early_gradient`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor]:
        ctx.save_for_backward(*operands)
        ctx.call = call
        loss, ctx.early = early_gradient.forward(call, [*operands])
        return (loss,)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        # The buffer is handed over once: whoever receives a gradient may write into it.
        early, ctx.early = ctx.early, None
        if torch.is_grad_enabled() or not is_plain((upstream,)) or _is_batched(upstream):
            wanted = _wanted(operands, ctx.needs_input_grad[1:])
            return None, *_gradients(ctx.call, operands, wanted, operands[0].shape, (upstream,))
        gradient = early_gradient.backward(ctx.call, operands, early, upstream.item())
        return None, gradient, *[None] * (len(operands) - 1)


# `Function.apply` only adds the handling of torch.func, which never comes this way.
_apply = super(torch.autograd.Function, FusedPass).apply
_apply_early = super(torch.autograd.Function, FusedLoss).apply

# Gradients under `is_grads_batched` look plain, but have no memory of their own.
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def _wanted(
    operands: Sequence[Tensor], needs: Sequence[bool]
) -> dict[int, tuple[torch.Size, torch.dtype]]:
    return {index: (x.shape, x.dtype) for index, x in enumerate(operands) if needs[index]}


def _gradients(
    call: Call,
    operands: Sequence[Tensor | None],
    wanted: dict[int, tuple[torch.Size, torch.dtype]],
    shape: torch.Size,
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    upstream = [None if grad is None or grad._is_zerotensor() else grad for grad in upstream]
    given = [grad for grad in upstream if grad is not None]
    if not given:
        return [None] * len(operands)

    def derive(execute: Run) -> list[Tensor | None]:
        gradients = Backward(call, operands, wanted, shape, execute).gradients(upstream)
        return [gradients.get(index) for index in range(len(operands))]

    if any(map(_is_batched, given)):
        return derive(reference.evaluate)
    if call.pinned and not torch.is_grad_enabled() and is_eager():
        return remembered(call, tuple(wanted), [*operands, *upstream], derive) or derive(run)
    return derive(run)


def _below_autograd(call: Call, operands: list[Tensor]) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return call_op(call, operands)


def _autograd_kernel(formula: str, operands: list[Tensor], *arguments: Any) -> Sequence[Tensor]:
    call = Call(formula, *arguments)
    if is_transformed():
        return reference.evaluate(call, operands)
    if needs_gradient(operands):
        return _apply(call, _below_autograd, *operands)
    return _below_autograd(call, operands)


for _name in FORMULAS:
    library.impl(_name, partial(_autograd_kernel, _name), "Autograd")
