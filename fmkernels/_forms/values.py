"""What a term's factor and source can be, besides a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms.program import aligned, broadcast_shape
from fmkernels._runtime.arithmetic import OPERATIONS
from fmkernels._runtime.context import is_recording, needs_gradient
from fmkernels._runtime.recorder import Unplannable


class Draw:
    """Normal noise that a kernel draws from an int64 `seed`, by each element's logical index.

    With a seed for each sample, the first stride is 0.
    """

    def __init__(self, seed: Tensor, first_index: int, strides: Sequence[int] | None) -> None:
        self.seed = seed
        self.first_index = first_index
        self.strides = strides  # None for row-major


class Derived:
    """An operation on small tensors, which the kernel that reads it computes for itself."""

    __slots__ = ("arguments", "operation", "shape")

    def __init__(self, operation: str, arguments: Sequence[Any]) -> None:
        self.operation, self.arguments = operation, arguments
        self.shape: tuple[int, ...] = broadcast_shape(
            [x.shape for x in arguments if isinstance(x, (Tensor, Derived))]
        )


Source: TypeAlias = Tensor | Draw


def derive(operation: str, *arguments: Any) -> Any:
    """An operation on factors and numbers. A plan leaves it to a kernel; otherwise torch does it.

    Torch's ops are what autograd differentiates, and what a compiler fuses by itself.
    """
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if is_recording():
        if needs_gradient(tensors):
            raise Unplannable("a coefficient needs a gradient")
        return Derived(operation, arguments)
    rank = max([x.ndim for x in tensors])
    return OPERATIONS[operation].on_tensors(
        *[_for_torch(x, rank) if isinstance(x, Tensor) else x for x in arguments]
    )


def widened(factor: Any) -> Any:
    """No coefficient is computed in less than float32. A kernel widens what it reads by itself."""
    if isinstance(factor, Derived) or is_recording():
        return factor
    return factor if factor.dtype in (torch.float32, torch.float64) else factor.float()


def _for_torch(factor: Tensor, rank: int) -> Tensor:
    return aligned(widened(factor), rank) if factor.ndim else widened(factor)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
