"""Writes a scalar loss's gradient in the forward pass, on the CPU.

The gradient needs the upstream gradient before it is rounded, and that is known only in the
backward pass. But it seldom changes: it is 1, or one over the accumulation steps, or a loss scale.
So the forward pass assumes the last one seen. A right guess saves the whole backward pass, and
with it a draw of the noise. A wrong one costs one write, and the result has the same bits.

On a GPU, checking the guess would stall the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms.program import (
    ABSENT,
    DERIVATIVE,
    GRADIENT,
    LOSSES,
    VALUE,
    Output,
    Program,
    Term,
)
from fmkernels._runtime.autograd import gradients, operands_of, save_operands, saved_operands
from fmkernels._runtime.binding import bind
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.kernel import Call, Launch, Origin
from fmkernels._runtime.plans import planned
from fmkernels._runtime.torch_private import is_batched_gradient, is_intercepted, unchecked_apply

_last_upstream = 1.0


def early_loss(origin: Origin, operands: Sequence[Tensor]) -> Launch | None:
    """For a scalar loss whose lead alone needs a gradient, and is the first term's source alone."""
    program = origin.program
    if not (
        operands[0].is_cpu
        and origin.backend != "triton"
        and program.formula in LOSSES
        and not (program.frugal or program.keep or program.value_outputs)
        and [(output.result, output.summed) for output in program.outputs] == [(VALUE, True)]
        and program.terms[-1].form < DERIVATIVE
        and origin.wanted == [0]
        and program.terms[0][::2] == (0, 0)
        and [value for _, *values in program.terms for value in values].count(0) == 1
    ):
        return None
    both = _with_gradient(origin, program.outputs)
    numbers = (0,) * both.number_count
    launch, _ = bind(Call(origin.kernel, both, numbers, operands, origin.backend))
    # Autograd spends time on each argument, and only the lead has a gradient.
    return lambda numbers, *operands: _apply(operands[0], (origin, launch, numbers, operands))


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lead: Tensor, call: tuple[Any, ...]) -> tuple[Tensor]:
        origin, launch, numbers, operands = call
        guess = _last_upstream
        loss, gradient = launch(_numbers(origin.program, numbers, guess), *operands)
        save_operands(ctx, origin, operands)
        ctx.state = origin, numbers, guess, gradient
        return (loss,)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None]:
        global _last_upstream
        saved = saved_operands(ctx)
        origin, numbers, guess, gradient = ctx.state
        # The buffer is handed over once: whoever receives a gradient may write into it.
        ctx.state = origin, numbers, None, None
        if (
            torch.is_grad_enabled()
            or type(upstream) is not Tensor
            or is_intercepted()
            or is_batched_gradient(upstream)
        ):
            return gradients(origin, numbers, saved, (upstream,))[0], None
        scale = upstream.item()
        if scale != guess:
            _last_upstream = scale
            gradient = _gradient(origin, numbers, saved, scale)
        return gradient, None


@planned
def _gradient(
    origin: Origin, numbers: tuple[Any, ...], saved: Sequence[Tensor], upstream: float
) -> Tensor:
    program, numbers = _with_gradient(origin, ()), _numbers(origin.program, numbers, upstream)
    return run(Call(origin.kernel, program, numbers, operands_of(origin, saved), origin.backend))[0]


def _with_gradient(origin: Origin, outputs: tuple[Output, ...]) -> Program:
    program = origin.program
    return program._replace(
        terms=(*program.terms, Term(DERIVATIVE, program.terms[0].factor, ABSENT)),
        outputs=(*outputs, Output(GRADIENT, origin.dtypes[0])),
    )


def _numbers(program: Program, numbers: tuple[Any, ...], upstream: float) -> tuple[Any, ...]:
    end = 2 * len(program.terms)
    scale = upstream / numbers[end]
    return numbers[:end] + (numbers[0] * scale, numbers[1] * scale) + numbers[end:]  # noqa: RUF005


_apply = unchecked_apply(FusedLoss)
