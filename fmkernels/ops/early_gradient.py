"""Writes a scalar loss's gradient in the forward pass, on the CPU.

The gradient needs the upstream gradient before it is rounded, and that is known only in the
backward pass. But it seldom changes: it is 1, or one over the accumulation steps, or a loss scale.
So the forward pass assumes the last one seen. A right guess saves the whole backward pass, and
with it a draw of the noise. A wrong one costs one write, and the result has the same bits.

On a GPU, checking the guess would stall the host.
"""

from collections.abc import Sequence

from torch import Tensor

from fmkernels.backends import launch
from fmkernels.backends.call import ABSENT, DERIVATIVE, GRADIENT, Call
from fmkernels.ops.terms import stored

_last_upstream = 1.0


def applies(call: Call, operands: list[Tensor]) -> bool:
    """Whether the lead alone needs a gradient, and enters through the first term alone."""
    for operand in operands[1:]:
        if operand.requires_grad:
            return False
    terms = call.terms
    return call.with_gradient is not None or (
        terms[2] == 0 and (terms[1::3] + terms[2::3]).count(0) == 1
    )


def forward(call: Call, operands: list[Tensor]) -> tuple[Tensor, tuple[float, Tensor]]:
    guess, known = _last_upstream, call.with_gradient
    if known is None or known[0] != guess:
        known = call.with_gradient = guess, _with_gradient(call, call.outputs, operands[0], guess)
        known[1].pinned = call.pinned
    loss, gradient = launch(known[1], operands)
    return loss, (guess, gradient)


def backward(
    call: Call, operands: Sequence[Tensor], early: tuple[float, Tensor] | None, upstream: float
) -> Tensor:
    global _last_upstream
    if early is not None and early[0] == upstream:
        return early[1]
    _last_upstream = upstream
    return launch(_with_gradient(call, [], operands[0], upstream), list(operands))[0]


def _with_gradient(call: Call, outputs: list[int], lead: Tensor, upstream: float) -> Call:
    scale = upstream / call.divisor
    return Call(
        call.formula,
        [*call.terms, DERIVATIVE, call.terms[1], ABSENT],
        [*call.scalars, call.scalars[0] * scale, call.scalars[1] * scale],
        call.noise,
        call.first_indices,
        outputs + stored(GRADIENT, lead.dtype),
        call.keep,
        call.divisor,
        call.backend,
    )
