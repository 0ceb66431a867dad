"""Reduces the tensors of a pass to the fewest axes, in the order in which memory is best walked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from fmkernels._forms.program import Program, broadcast_shape

Strides: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Axes run from the outermost in. The first `kept` survive sums; at least one does not."""

    sizes: tuple[int, ...]
    kept: int
    strides: Mapping[int, Strides]  # by buffer


def buffer_strides(program: Program, tensors: Sequence[Tensor]) -> list[Strides]:
    """Of the lead and each tensor after it, along the lead's axes. Those of noise are logical."""
    rank, noises = tensors[0].ndim, dict(program.noises)
    return [
        noises.get(k) or broadcast_strides(x.shape, x.stride(), rank) for k, x in enumerate(tensors)
    ]


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> Strides:
    own = [stride if size > 1 else 0 for size, stride in zip(shape, strides)]
    return (*own, *[0] * (rank - len(shape)))


def value_shapes(program: Program, operands: Sequence[Tensor]) -> list[Sequence[int]]:
    shapes: list[Sequence[int]] = [x.shape for x in operands]
    shapes += [()] * program.constants
    for _, arguments in program.instructions:
        shapes.append(broadcast_shape([shapes[value] for value in arguments]))
    return shapes


def seed_of(buffer: int) -> int:
    """Where a layout keeps the strides of a noise's seeds, beside its logical ones."""
    return ~buffer


def pass_layout(
    program: Program,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    strides: Mapping[int, Strides],
) -> Layout:
    """Walks the lead's shape, or no more than its value outputs need if it has no others.

    Samples that have their own seeds are the outermost axis, and never the innermost.
    """
    if not program.outputs:
        return small_layout([output.shape for output in program.value_outputs], strides)
    lead = operands[0]
    seeds = {
        seed_of(k): broadcast_strides(operands[k].shape, operands[k].stride(), lead.ndim)
        for k, _ in program.noises
        if k in strides
    }
    stored = [x for x, output in zip(outputs, program.outputs) if not output.summed]
    keep = program.keep if len(stored) < len(program.outputs) else 0
    outer = max(keep, any(map(any, seeds.values())))
    template = stored[0] if stored else torch.empty_like(lead, device="meta")
    in_memory_order = sorted(range(outer, lead.ndim), key=template.stride, reverse=True)
    layout = _merged(lead.shape, range(outer), in_memory_order, {**strides, **seeds})
    return layout if keep else replace(layout, kept=0)


def small_layout(shapes: Sequence[Sequence[int]], strides: Mapping[int, Strides]) -> Layout:
    """Walks what these shapes broadcast to."""
    shape = broadcast_shape(shapes)
    return _merged(shape, (), range(len(shape)), strides)


def _merged(
    shape: Sequence[int], kept: Sequence[int], rest: Sequence[int], strides: Mapping[int, Strides]
) -> Layout:
    arrays = list(strides.values())
    outer = _merge_axes(kept, shape, arrays)
    axes = outer + (_merge_axes(rest, shape, arrays) or [(1, [0] * len(arrays))])
    return Layout(
        tuple(size for size, _ in axes),
        len(outer),
        {buffer: tuple(steps[k] for _, steps in axes) for k, buffer in enumerate(strides)},
    )


def _merge_axes(
    axes: Sequence[int], shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[tuple[int, list[int]]]:
    """The size and every array's stride for each axis that remains."""
    merged: list[tuple[int, list[int]]] = []
    for axis in axes:
        size, steps = shape[axis], [array[axis] for array in strides]
        if size == 1:
            continue
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    return merged
