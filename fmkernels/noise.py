"""Standard normal noise held as a seed, which kernels expand in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fmkernels._forms.values import Draw, row_major_strides
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.context import is_plain, is_readable
from fmkernels._runtime.draws import random_seeds
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels._runtime.sharding import from_first_rank, is_sharded
from fmkernels.checks import (
    check_count,
    check_data,
    check_data_like,
    check_generator,
    check_matches,
)

Seed: TypeAlias = int | Sequence[int] | Tensor


@record_type
class Noise(Draw):
    """Standard normal noise of a known shape. Make one with `noise_like`.

    A value depends only on the seed and on the element's index in a logical, row-major tensor, of
    which this noise may be a part.
    """

    def __init__(
        self,
        seed: Tensor,
        shape: torch.Size,
        dtype: torch.dtype,
        first_index: int = 0,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.seed = seed
        self.shape = shape
        self.dtype = dtype
        self.first_index = first_index
        self.strides = strides

    @property
    def device(self) -> torch.device:
        return self.seed.device

    def materialize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, rounded to `dtype`: by default that of the tensor given to `noise_like`."""
        lead = torch.empty((), dtype=dtype or self.dtype, device=self.device).expand(self.shape)
        return _materialize(self, lead)

    @property
    def extent(self) -> int:
        """How many indices of a seed's stream it takes up."""
        if self.seed.ndim:
            return math.prod(self.shape[1:])
        return self.shape[0] * self.strides[0] if self.strides else math.prod(self.shape)

    def following(self, distance: int | None = None) -> Noise:
        """The noise that comes so much later in its seed's stream; by default, right after it."""
        first_index = self.first_index + (self.extent if distance is None else distance)
        return Noise(self.seed, self.shape, self.dtype, first_index, self.strides)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> Noise | Tensor:
        """`view` of this noise. It is materialized only if `view` would copy a tensor like it."""
        if self.seed.ndim == 0 and is_plain(
            [self.seed]
        ):  # compilers and transforms hide the storage
            strides = self.strides or row_major_strides(self.shape)
            layout = torch.empty_strided(self.shape, strides, device="meta")
            result = view(layout)
            if result.untyped_storage() is layout.untyped_storage():
                first_index = self.first_index + int(result.storage_offset())
                strides = torch.Size(result.stride())
                return Noise(self.seed, result.shape, self.dtype, first_index, strides)
        return view(self.materialize(arithmetic_dtype(self.dtype)))

    def __repr__(self) -> str:
        return f"Noise(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def noise_like(
    x: Tensor,
    *,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
    full_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> Noise:
    """Noise of `x`'s shape, accepted wherever `x0` is.

    Args:
        seed: A 64-bit integer, or an int64 tensor of one element, which compiles. With a list
            or a tensor of one for each sample, each gets the noise that it would get alone. By
            default one is drawn on `x`'s device, from `generator` or torch's default generator.
        full_shape, offset: Make this the shard that begins at `offset` in noise of `full_shape`.
    """
    check_data("x", x)
    seed = make_seed(x, seed, generator)
    if full_shape is None and offset is None:
        return noise_of_seed(seed, x)
    if seed.ndim:
        raise ValueError("full_shape and offset need one seed, and not one for each sample")
    if full_shape is None or offset is None:
        raise ValueError("full_shape and offset must be given together")
    for name, sizes in (("full_shape", full_shape), ("offset", offset)):
        for size in sizes:
            check_count(f"each entry of {name}", size, 0)
    if not (
        len(full_shape) == len(offset) == x.ndim
        and all(0 <= at <= full - size for at, size, full in zip(offset, x.shape, full_shape))
    ):
        raise ValueError(
            f"a shard of shape {list(x.shape)} at offset {list(offset)} "
            f"does not fit in full_shape {list(full_shape)}"
        )
    strides = torch.Size(row_major_strides([*map(operator.index, full_shape)]))
    first_index = sum(operator.index(at) * stride for at, stride in zip(offset, strides))
    return Noise(seed, x.shape, x.dtype, first_index, strides)


def noise_of_seed(seed: Tensor, like: Tensor, first_index: int = 0) -> Noise:
    strides = torch.Size((0, *row_major_strides(like.shape[1:]))) if seed.ndim else None
    return Noise(seed, like.shape, like.dtype, first_index, strides)


def draw_seed(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """An int64 scalar on `like`'s device. It is drawn outside the ops, so that they stay pure."""
    if generator is None:
        drawn = random_seeds((), like.device, None)
    else:
        check_generator(generator)
        drawn = random_seeds((), generator.device, generator)
        drawn = drawn if drawn.device == like.device else _on_device(drawn, like)
    return from_first_rank(drawn, like).to_local() if is_sharded(like) else drawn


def _on_device(seed: Tensor, like: Tensor) -> Tensor:
    """A copy. From the host it goes by value, which neither waits nor breaks graph capture."""
    if not like.is_cpu and seed.ndim == 0 and is_readable(seed, like):
        return torch.full((), seed.item(), dtype=torch.int64, device=like.device)
    return seed.to(like.device, copy=True)


def make_seed(like: Tensor, seed: Seed | None, generator: torch.Generator | None) -> Tensor:
    if seed is None:
        return draw_seed(like, generator)
    if generator is not None:
        raise ValueError("give seed or generator, not both")
    if not isinstance(seed, (Tensor, list, tuple, np.ndarray)):
        return torch.full((), _signed(seed), dtype=torch.int64, device=like.device)
    if not isinstance(seed, Tensor):
        seed = torch.tensor(
            [_signed(each) for each in (seed.flat if isinstance(seed, np.ndarray) else seed)],
            dtype=torch.int64,
        )
    if seed.dtype != torch.int64:
        raise TypeError(f"seed must be one int64, or one for each sample, got {seed.dtype}")
    if seed.numel() != 1 and (like.ndim == 0 or seed.shape != like.shape[:1]):
        raise TypeError(
            f"seed must be one int64, or one for each sample of {list(like.shape)}, "
            f"but has shape {list(seed.shape)}"
        )
    # A copy, so that a caller who steps their seed in place does not change this noise.
    return _on_device(seed.reshape(()) if seed.numel() == 1 else seed, like)


def _signed(seed: Any) -> int:
    check_count("seed", seed, -(2**63))
    if seed >= 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return seed if seed < 2**63 else int(seed) - 2**64


def check_source(name: str, source: Tensor | Noise, like_name: str, like: Tensor) -> None:
    if isinstance(source, Noise):
        check_matches(name, source, like_name, like)
    else:
        check_data_like(name, source, like_name, like)


@planned
def _materialize(noise: Noise, lead: Tensor) -> Tensor:
    check_data("dtype", lead)
    return combine(lead, ([(1.0, noise)], lead.dtype))[0]
