"""Binds the draw to the C++ in csrc/categorical."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.categorical.reference import READINGS, SCORES, DrawProgram
from fmkernels._kernels.rows import Walk, places_of
from fmkernels._runtime.kernel import Launch


def walk_of(program: DrawProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Walk:
    places = places_of([*program.present(), True, True])
    return Walk(operands[0].shape[:-1], operands, outputs, places)


def bind(program: DrawProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    options = [READINGS.index(program.reading), SCORES.index(program.score)]
    return walk_of(program, operands, outputs).on_cpu("categorical", operands[0].shape[-1], options)
