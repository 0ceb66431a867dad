"""Refuses any call that would make a kernel leave its tensors.

The public functions give friendlier errors first. These checks also cover `torch.ops`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._forms.program import ABSENT, FORMULAS, MAX_FORMS, RESULT_COUNTS, Program
from fmkernels._kernels.elementwise.layout import value_shapes
from fmkernels._runtime.arithmetic import OPERATIONS, is_integer
from fmkernels._runtime.kernel import Call, require
from fmkernels._runtime.library import DTYPES


def check(call: Call) -> None:
    program, operands = call.program, call.operands
    require(len(operands) > 0, "operands is empty")
    _check_operands(program, operands)
    require(program.formula in FORMULAS, f"there is no formula named {program.formula!r}")
    require(
        program.constants >= 0 and len(call.numbers) == program.number_count,
        "numbers does not match the program",
    )
    for index in call.numbers[program.divisor_place + 1 :][: len(program.noises)]:
        require(is_integer(index), "the first index of noise must be an integer")
    _check_values(program, operands)

    forms = [term.form for term in program.terms]
    require(bool(forms) == bool(program.outputs), "terms and outputs need each other")
    require(bool(program.outputs or program.value_outputs), "the program has no output")
    require(
        forms == sorted(forms) and all(0 <= form < MAX_FORMS for form in forms),
        f"terms must be ordered by form, from 0 to {MAX_FORMS - 1}",
    )
    rank = operands[0].ndim
    require(0 <= program.keep <= rank, f"keep must be between 0 and {rank}")
    for result, dtype, _ in program.outputs:
        results = RESULT_COUNTS.get(program.formula, forms[-1] + 1)
        require(0 <= result < results, f"{program.formula} has no result {result} here")
        require(dtype.is_floating_point, f"an output cannot be {dtype}")


def _check_operands(program: Program, operands: Sequence[Tensor]) -> None:
    lead, seeds = operands[0], [noise.operand for noise in program.noises]
    require(
        seeds == sorted(set(seeds)) and all(0 < index < len(operands) for index in seeds),
        "noises must name operands after the first, in rising order",
    )
    for index, strides in program.noises:
        require(
            len(strides) == lead.ndim and min(strides, default=0) >= 0,
            "noise needs a stride for each axis, and none may be negative",
        )
        require(
            operands[index].ndim == 0 or strides[:1] == (0,),
            "noise with a seed for each sample needs a first stride of 0",
        )
    for index, operand in enumerate(operands):
        require(operand.device == lead.device, f"operand {index} is not on {lead.device}")
        if index in seeds:
            require(
                operand.dtype == torch.int64 and operand.ndim <= 1,
                f"operand {index} is a seed, so it must be an int64 scalar, or one for each sample",
            )
        require(operand.dtype in DTYPES, f"operand {index} has unsupported dtype {operand.dtype}")
        require(
            _broadcasts(operand.shape, lead.shape),
            f"operand {index} of shape {list(operand.shape)} does not broadcast "
            f"along the leading axes of {list(lead.shape)}",
        )


def _check_values(program: Program, operands: Sequence[Tensor]) -> None:
    count = len(operands) + program.constants
    for operation, arguments in program.instructions:
        require(
            operation in OPERATIONS
            and len(arguments) == OPERATIONS[operation].arity
            and all(0 <= value < count for value in arguments),
            f"{operation}{arguments} is no instruction here",
        )
        count += 1
    require(
        all(ABSENT <= value < count for value in program.term_values())
        and all(0 <= output.value < count for output in program.value_outputs),
        "the program names a value that does not exist",
    )
    seeds = {noise.operand for noise in program.noises}
    require(not seeds & program.coefficient_inputs(), "noise cannot be part of a coefficient")
    shapes = value_shapes(program, operands)
    for value, dtype, shape in program.value_outputs:
        full = (*shape, *[1] * (operands[0].ndim - len(shape)))
        require(
            dtype.is_floating_point
            and _broadcasts(shape, operands[0].shape)
            and _broadcasts(shapes[value], full),
            f"value {value} cannot be stored as {dtype} of shape {list(shape)}",
        )


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    return len(shape) <= len(full) and all(size in (1, own) for size, own in zip(shape, full))
