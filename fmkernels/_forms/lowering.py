"""Lowers forms to a program, and lifts a program's forms back out for its derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient, Form, value_of
from fmkernels._forms.program import (
    ABSENT,
    Instruction,
    Lowered,
    NoiseOperand,
    Output,
    Program,
    Term,
    ValueOutput,
)
from fmkernels._forms.values import Derived, Draw, derive, row_major_strides
from fmkernels._runtime.context import is_recording


class Stored(NamedTuple):
    """A coefficient to be written out, in a shape that aligns with the lead's."""

    coefficient: Coefficient
    dtype: torch.dtype
    shape: Sequence[int]


class Pass(NamedTuple):
    """A fused pass as the mathematics writes it. `Program` describes the fields."""

    formula: str
    lead: Tensor
    forms: Sequence[Form]
    outputs: Sequence[Output]
    keep: int = 0
    divisor: float = 1.0
    stored: Sequence[Stored] = ()
    frugal: bool = False
    spent: Tensor | None = None


def lower(work: Pass) -> Lowered:
    values = _Values(work.lead)
    parts, numbers = [], []
    for number, form in enumerate(work.forms):
        for coefficient, source in form:
            if isinstance(coefficient, Affine):
                factor = coefficient.factor
                numbers += [coefficient.offset, coefficient.slope]
            else:
                factor = None
                numbers += [coefficient, 0.0]
            parts.append((number, factor, source))
            values.add(source)
            values.add(factor)
    stored = [value_of(item.coefficient) for item in work.stored]
    for value in stored:
        values.add(value)

    instructions = values.instructions() if values.derived else ()
    program = Program(
        work.formula,
        tuple([Term(form, values.place(a), values.place(b)) for form, a, b in parts]),
        tuple(work.outputs),
        work.keep,
        tuple(values.noises),
        len(values.constants),
        instructions,
        tuple(
            ValueOutput(values.place(value), item.dtype, tuple(item.shape))
            for value, item in zip(stored, work.stored)
        ),
        work.frugal,
        # Only a plan may write over it: a graph or a compiler could still hold it.
        values.place(work.spent) if is_recording() and not torch.is_grad_enabled() else ABSENT,
    )
    numbers += [work.divisor, *values.first_indices, *values.constants]
    return Lowered(program, tuple(numbers), values.operands)


class _Values:
    """Numbers the operands, the constants and the derived factors of one pass."""

    def __init__(self, lead: Tensor) -> None:
        self.given: list[Any] = [lead]
        self.operands = [lead]
        self.noises: list[NoiseOperand] = []
        self.first_indices: list[int] = []
        self.constants: list[Any] = []
        self.derived: dict[int, Derived] = {}
        self._places: dict[int, int] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, Derived):
            if id(value) not in self.derived:
                for argument in value.arguments:
                    self.add(argument)
                self.derived[id(value)] = value
        elif value is None or self.place(value) != ABSENT:
            return
        elif isinstance(value, Tensor):
            self.given.append(value)
            self.operands.append(value)
        elif isinstance(value, Draw):
            shape = self.operands[0].shape
            strides = row_major_strides(shape) if value.strides is None else tuple(value.strides)
            self.noises.append(NoiseOperand(len(self.operands), strides))
            self.first_indices.append(value.first_index)
            self.given.append(value)
            self.operands.append(value.seed)
        else:
            self.constants.append(value)

    def place(self, value: Any) -> int:
        """Final only once all values are added."""
        if isinstance(value, Derived):
            return self._places[id(value)]
        if isinstance(value, (Tensor, Draw)):
            for place, known in enumerate(self.given):
                if known is value:
                    return place
        elif value is not None:
            for place, known in enumerate(self.constants):
                if known is value or (type(known) is type(value) is float and known == value):
                    return len(self.operands) + place
        return ABSENT

    def instructions(self) -> tuple[Instruction, ...]:
        first = len(self.operands) + len(self.constants)
        places: dict[Instruction, int] = {}
        for identity, value in self.derived.items():
            instruction = Instruction(value.operation, tuple(map(self.place, value.arguments)))
            self._places[identity] = places.setdefault(instruction, first + len(places))
        return tuple(places)


class Lifted:
    """A program's forms, over operands of which those that nothing will read may be None."""

    def __init__(
        self, program: Program, numbers: Sequence[Any], operands: Sequence[Any], wide: bool
    ) -> None:
        self.program, self.numbers = program, numbers
        self.divisor, *rest = numbers[program.divisor_place :]
        self.values = [*operands, *rest[len(program.noises) :]]
        for (index, strides), first_index in zip(program.noises, rest):
            self.values[index] = Draw(operands[index], first_index, strides)
        for operation, arguments in program.instructions:
            inputs = [self.values[k] for k in arguments]
            if wide and not is_recording():  # torch, unlike a kernel, computes in the inputs' dtype
                inputs = [x.double() if isinstance(x, Tensor) else x for x in inputs]
            self.values.append(derive(operation, *inputs))
        self.values.append(None)  # which ABSENT indexes

    def form(self, wanted: int) -> Form:
        return [
            (self._coefficient(number), self.values[term.source])
            for number, term in enumerate(self.program.terms)
            if term.form == wanted
        ]

    def derivative(self, wanted: int, operand: int) -> list[Coefficient]:
        """The parts of a form's derivative with respect to one operand."""
        parts = []
        for number, (form, factor, source) in enumerate(self.program.terms):
            if form == wanted and source == operand:
                parts.append(self._coefficient(number))
            if form == wanted and factor == operand:
                slope = self.numbers[2 * number + 1]
                parts.append(slope if source == ABSENT else Affine(self.values[source], slope))
        return parts

    def _coefficient(self, number: int) -> Coefficient:
        offset, slope = self.numbers[2 * number : 2 * number + 2]
        factor = self.program.terms[number].factor
        return offset if factor == ABSENT else Affine(self.values[factor], slope, offset)
