"""Binds attention to the C++ in csrc/attention."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.attention.reference import AttentionProgram
from fmkernels._kernels.rows import Walk, places_of
from fmkernels._runtime.kernel import Launch


def walk_of(
    program: AttentionProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Walk:
    places = places_of([*program.present, True, True])
    return Walk(operands[0].shape[:3], operands, outputs, places, merges=False)


def bind(
    program: AttentionProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Launch:
    query, key, value = operands[:3]
    groups = [query.shape[1] // x.shape[1] for x in (key, value)]
    options = [*key.shape[2:], value.shape[3], *groups, program.causal]
    work = key.shape[2] * key.shape[3]
    return walk_of(program, operands, outputs).on_cpu("attention", work, options)
