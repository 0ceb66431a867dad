"""The program of one fused pass, which every back end reads.

A pass evaluates a few *forms* at each element. A form is a sum of terms
`(offset + slope * factor) * source`; a form without terms is 1. A *formula* turns the forms into
*results*, and each output stores or sums one result.

The first operand, the *lead*, gives the shape, the device and the memory format. The others align
with its leading axes and broadcast. Noise is an operand too: its tensor is the seed, or
a seed for each sample.

Factors and sources are *values*, numbered in this order: the operands, the constants, and the
results of the instructions, which compute coefficients such as sin(πt/2) inside the kernel.

A call's numbers are each term's offset and slope, the divisor of sums, each noise's first index,
and the constants.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The order matches csrc/elementwise/pass.h.
FORMULAS = (
    "combine", "squared", "absolute", "huber", "moments", "scaled_error", "transition", "carry",
)  # fmt: skip
MAX_FORMS = 6
ABSENT = -1

# The forms and the results of the three loss formulas.
LOSSES = ("squared", "absolute", "huber")
RESIDUAL, WEIGHT, MASK, CONSTANT, SCALE, DERIVATIVE = range(6)
VALUE, GRADIENT = range(2)

# The forms and the results of "transition". POINT is the noise of a step that is drawn, or the
# end of one that is given. A log density is CURVATURE (end − MEAN)² + PEAK.
MEAN, POINT, CURVATURE, PEAK = range(4)
MEAN_ITSELF, DRAWN, LOG_DENSITY_OF_DRAWN, LOG_DENSITY_OF_GIVEN = range(4)

# Each result of "moments" is the product of two of 1 and its forms p and q.
MOMENT_FACTORS = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2), (0, 2))

# "combine" has a result for each form. The reference defines those of the other formulas.
RESULT_COUNTS = dict.fromkeys(LOSSES, 2) | {
    "moments": 7,
    "scaled_error": 2,
    "transition": 4,
    "carry": 3,
}


class Term(NamedTuple):
    form: int
    factor: int
    source: int


class Output(NamedTuple):
    """A result in the lead's shape or, if `summed`, added up over all but `Program.keep` axes."""

    result: int
    dtype: torch.dtype
    summed: bool = False


class NoiseOperand(NamedTuple):
    operand: int
    strides: tuple[int, ...]  # in logical indices


class Instruction(NamedTuple):
    operation: str
    arguments: tuple[int, ...]  # earlier values


class ValueOutput(NamedTuple):
    """A value itself, stored in a shape that aligns with the lead's. It has no derivative."""

    value: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Program(NamedTuple):
    formula: str
    terms: tuple[Term, ...]  # ordered by form
    outputs: tuple[Output, ...]
    keep: int = 0
    noises: tuple[NoiseOperand, ...] = ()
    constants: int = 0
    instructions: tuple[Instruction, ...] = ()
    value_outputs: tuple[ValueOutput, ...] = ()  # they follow the outputs
    frugal: bool = False  # hold nothing of the lead's size for the backward pass
    spent: int = ABSENT  # an operand that nothing reads afterwards, for the last output's memory

    @property
    def divisor_place(self) -> int:
        return 2 * len(self.terms)

    @property
    def number_count(self) -> int:
        return 2 * len(self.terms) + 1 + len(self.noises) + self.constants

    @property
    def has_wide_sums(self) -> bool:
        """Added in float64, a float32 sum has the same bits in any layout and any batch."""
        return self.formula == "transition"

    def term_values(self) -> set[int]:
        return {value for _, *values in self.terms for value in values} - {ABSENT}

    def coefficient_inputs(self) -> set[int]:
        """The values that instructions and value outputs read."""
        read = {value for _, arguments in self.instructions for value in arguments}
        return read | {output.value for output in self.value_outputs}

    def coefficients(self) -> set[int]:
        """The values that are factors or go into one, but for those that are sources too."""
        factors = self.coefficient_inputs() | {term.factor for term in self.terms}
        return factors - {term.source for term in self.terms} - {0}

    def is_wide(self, operands: Sequence[Tensor]) -> bool:
        """Whether arithmetic is float64. A float64 `t` or weight alone does not make it so."""
        shape = operands[0].shape
        return any(output.dtype is torch.float64 for output in self.outputs) or any(
            operand.dtype is torch.float64 and operand.shape == shape for operand in operands
        )

    def has_wide_instructions(self, operands: Sequence[Tensor]) -> bool:
        inputs = [operands[k] for k in self.coefficient_inputs() if k < len(operands)]
        dtypes = [x.dtype for x in inputs] + [output.dtype for output in self.value_outputs]
        return self.is_wide(operands) or torch.float64 in dtypes


class Lowered(NamedTuple):
    program: Program
    numbers: tuple[Any, ...]
    operands: Sequence[Tensor]


def aligned(tensor: Tensor, rank: int) -> Tensor:
    """A view that broadcasts, by torch's rules, along the leading axes of a tensor of `rank`."""
    missing = rank - tensor.ndim
    return tensor[(..., *[None] * missing)] if missing else tensor


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Of shapes that align at their first axes."""
    rank = max([0, *[len(shape) for shape in shapes]])
    return tuple([max([s[axis] for s in shapes if axis < len(s)]) for axis in range(rank)])


def stored_value(value: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """What a `ValueOutput` holds, as a new tensor."""
    rank = len(shape)
    value = aligned(value, rank) if value.ndim <= rank else value.reshape(value.shape[:rank])
    return value.expand(shape).to(dtype, copy=True, memory_format=torch.contiguous_format)
