"""Reduces the tensors of a call to the fewest axes, in the order in which memory is best walked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fmkernels.backends.call import DTYPE_CODES, NOISE_CODE, Call


@dataclass(frozen=True)
class Layout:
    """Axes run from the outermost in. The first `kept` survive sums; at least one does not."""

    sizes: tuple[int, ...]
    kept: int
    # For the operands and then the outputs. A summed output has no strides.
    dtype_codes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    wide: bool


def plan_layout(call: Call, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Layout:
    lead = operands[0]
    noise = call.noise_strides(lead.ndim)
    summed = [False] * len(operands) + [bool(flag) for flag in call.outputs[2::3]]
    used = {*call.terms[1::3], *call.terms[2::3]}
    arrays = [*operands, *outputs]
    strides = [
        (0,) * lead.ndim
        if summed[index] or (index < len(operands) and index not in used)
        else noise.get(index) or _broadcast_strides(array, lead.ndim)
        for index, array in enumerate(arrays)
    ]

    keep = call.keep if any(summed) else 0
    template = torch.empty_like(lead, device="meta") if any(summed) else outputs[0]
    in_memory_order = sorted(range(keep, lead.ndim), key=template.stride, reverse=True)
    kept = _merge_axes(range(keep), lead.shape, strides)
    rest = _merge_axes(in_memory_order, lead.shape, strides) or [(1, [0] * len(arrays))]
    return Layout(
        sizes=tuple(size for size, _ in kept + rest),
        kept=len(kept),
        dtype_codes=tuple(
            NOISE_CODE if index in noise else DTYPE_CODES[array.dtype]
            for index, array in enumerate(arrays)
        ),
        strides=tuple(
            () if summed[index] else tuple(steps[index] for _, steps in kept + rest)
            for index in range(len(arrays))
        ),
        wide=call.is_wide(operands),
    )


def _broadcast_strides(tensor: Tensor, rank: int) -> tuple[int, ...]:
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride())]
    return (*own, *[0] * (rank - tensor.ndim))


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
