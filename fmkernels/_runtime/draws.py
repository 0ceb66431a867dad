"""Draws from torch's generators as steps of a plan. Kernels themselves stay pure."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmkernels._runtime.context import context
from fmkernels._runtime.torch_private import allocator, is_func_active

_SEED_RANGE = (-(2**63), 2**63 - 1)


def random_tensor(
    method: str,
    numbers: tuple[Any, ...],
    shape: Sequence[int],
    device: torch.device,
    generator: torch.Generator | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A tensor that is filled by a method such as `Tensor.uniform_`."""
    if is_func_active():  # a draw of nothing is batched just where `vmap` wants different draws
        blank = torch.rand(0, device=device).new_empty(shape, dtype=dtype)
    else:
        blank = torch.empty(shape, dtype=dtype, device=device)
    if generator is not None:
        return getattr(blank, method)(*numbers, generator=generator)
    if context.recorder is None:
        return getattr(blank, method)(*numbers)
    fill, allocate, layout = getattr(Tensor, method), *allocator(blank)
    if not blank.is_cpu:  # its device may not be the current one
        allocate, layout = partial(torch.empty, dtype=dtype, device=device), (shape,)
    context.recorder.add_launch(
        lambda numbers: (fill(allocate(*layout), *numbers),), numbers, (), [blank]
    )
    return blank


def random_seeds(
    shape: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    if generator is None and context.recorder is None:  # compilers do not take `random_`
        return torch.randint(*_SEED_RANGE, shape, device=device)
    return random_tensor("random_", _SEED_RANGE, shape, device, generator, torch.int64)


def first_of(tensor: Tensor) -> Tensor:
    """`tensor[0]`, also in a plan."""
    first = tensor[0]
    if context.recorder is not None:
        context.recorder.add_launch(lambda _, tensor: (tensor[0],), (), [tensor], [first])
    return first
