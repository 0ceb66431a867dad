"""The description of one fused pass, which every back end reads.

A pass evaluates a few *forms* at each element. A form is a sum of terms
`(offset + slope * factor) * source`, where factor and source are operands; a form without terms
is 1. A *formula* turns the forms into *results*, and each output stores or sums one result.

The first operand, the *lead*, gives the shape, the device and the memory format. The others align
with its leading axes and broadcast. Noise is an operand too: its tensor is the seed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, TypeAlias

import torch
from torch import Tensor

# The orders of both match csrc/plan.h.
FORMULAS = ("combine", "squared", "absolute", "huber", "moments", "scaled_error", "carry")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
NOISE_CODE = len(DTYPES)

MAX_FORMS = 6
ABSENT = -1

# The forms and the results of the three loss formulas.
LOSSES = ("squared", "absolute", "huber")
RESIDUAL, WEIGHT, MASK, CONSTANT, DERIVATIVE, UPSTREAM = range(6)
VALUE, GRADIENT = range(2)

# Each result of "moments" is the product of two of 1 and its forms p and q.
MOMENT_FACTORS = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2), (0, 2))

# "combine" has a result for each form. reference.py defines those of the other formulas.
RESULT_COUNTS = dict.fromkeys(LOSSES, 2) | {"moments": 7, "scaled_error": 2, "carry": 1}


# A back end's function of (call, operands, outputs, whether those are new), and `Call.allocators`.
Prepared: TypeAlias = tuple[Callable[..., None], list[Callable[[Tensor], Tensor]]]


@dataclass(slots=True)
class Call:
    """Everything about a pass except its tensors, in the flat lists that an op's schema allows."""

    formula: str
    terms: list[int]  # form, factor and source of each term, ordered by form
    scalars: list[float]  # offset and slope of each term
    noise: list[int]  # for each noise: its operand, then its stride along each axis
    first_indices: list[int]  # for each noise: the logical index of its first element
    outputs: list[int]  # result, dtype code and whether it is summed, for each output
    keep: int  # leading axes that sums keep
    divisor: float  # of sums
    backend: str  # empty to follow the device

    # Not part of the ops' schema.
    pinned: bool = False  # always run eagerly, on plain operands with the same metadata
    prepared: Prepared | None = None  # how to run a pinned call
    may_hold_gradient: bool = False  # a loss may keep its gradient from the forward pass
    with_gradient: tuple[float, Call] | None = None  # the pass that does, by upstream gradient
    backward_passes: dict[Any, Any] | None = None  # see ops/gradient_memo.py

    def op_arguments(self) -> tuple[Any, ...]:
        return (
            self.terms,
            self.scalars,
            self.noise,
            self.first_indices,
            self.outputs,
            self.keep,
            self.divisor,
            self.backend,
        )

    def with_divisor(self, divisor: float) -> Call:
        call = Call(self.formula, *self.op_arguments())
        call.divisor, call.may_hold_gradient = divisor, self.may_hold_gradient
        call.pinned, call.prepared = self.pinned, self.prepared
        return call

    def dtype(self, output: int) -> torch.dtype:
        return DTYPES[self.outputs[3 * output + 1]]

    def noise_strides(self, rank: int) -> dict[int, tuple[int, ...]]:
        """The logical strides of each noise, by operand."""
        return {entry[0]: entry[1:] for entry in grouped(self.noise, rank + 1)}

    def allocate(self, lead: Tensor) -> list[Tensor]:
        return [make(lead) for make in self.allocators(lead)]

    def allocators(self, like: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """For each output, what makes it from a lead with the shape and the dtype of `like`."""
        makers: list[Callable[[Tensor], Tensor]] = []
        for _, code, summed in grouped(self.outputs, 3):
            options: Any = {} if DTYPES[code] is like.dtype else {"dtype": DTYPES[code]}
            if summed:
                makers.append(methodcaller("new_empty", tuple(like.shape[: self.keep]), **options))
            else:
                makers.append(partial(torch.empty_like, **options) if options else torch.empty_like)
        return makers

    def is_wide(self, operands: Sequence[Tensor]) -> bool:
        """Whether arithmetic is float64. A float64 `t` or weight alone does not make it so."""
        shape = operands[0].shape
        return DTYPE_CODES[torch.float64] in self.outputs[1::3] or any(
            operand.dtype == torch.float64 and operand.shape == shape for operand in operands
        )


def grouped(flat: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(flat[start : start + size]) for start in range(0, len(flat), size)]


def aligned(tensor: Tensor, rank: int) -> Tensor:
    """A view that broadcasts, by torch's rules, along the leading axes of a tensor of `rank`."""
    missing = rank - tensor.ndim
    return tensor[(..., *[None] * missing)] if missing else tensor
