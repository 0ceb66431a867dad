"""Binds the toss to the C++ in csrc/mixture."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.mixture.reference import SOURCES, MixtureProgram, tokens_per_seed
from fmkernels._kernels.rows import Walk, places_of
from fmkernels._runtime.kernel import Launch


def walk_of(program: MixtureProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Walk:
    places = places_of([*program.present(), True, program.marks])
    return Walk(operands[0].shape, operands, outputs, places)


def bind(program: MixtureProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    options = [SOURCES.index(program.source), tokens_per_seed(*operands[:2])]
    return walk_of(program, operands, outputs).on_cpu("mixture", 1, options)
