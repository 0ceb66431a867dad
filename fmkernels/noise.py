"""Standard normal noise held as a seed, which kernels expand in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import (
    arithmetic_dtype,
    check_count,
    check_data,
    check_data_like,
    check_generator,
    check_matches,
)


class Noise(ops.Draw):
    """Standard normal noise of a known shape. Make one with `noise_like`.

    A value depends only on the seed and on the element's index in a logical, row-major tensor, of
    which this noise may be a part.
    """

    __slots__ = ("dtype", "shape")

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
        self.strides = _row_major_strides(shape) if strides is None else strides

    @property
    def device(self) -> torch.device:
        return self.seed.device

    @property
    def memo_key(self) -> tuple[Any, ...]:
        seed = self.seed
        return Noise, type(seed), seed.device, self.shape, self.first_index, *self.strides

    def materialize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, rounded to `dtype`: by default that of the tensor given to `noise_like`."""
        lead = torch.empty((), dtype=dtype or self.dtype, device=self.device).expand(self.shape)
        check_data("dtype", lead)
        return ops.run(*ops.combination(lead, ([(1.0, self)], lead.dtype)))[0]

    def following(self) -> Noise:
        """The noise that comes after this one in its seed's stream."""
        first_index = (
            self.first_index + self.shape[0] * self.strides[0]
            if self.shape
            else self.first_index + 1
        )
        return Noise(self.seed, self.shape, self.dtype, first_index, self.strides)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> Noise | Tensor:
        """`view` of this noise. It is materialized only if `view` would copy a tensor like it."""
        if ops.is_plain([self.seed]):  # compilers and transforms hide the storage
            layout = torch.empty_strided(self.shape, self.strides, device="meta")
            result = view(layout)
            if result.untyped_storage() is layout.untyped_storage():
                first_index = self.first_index + int(result.storage_offset())
                return Noise(self.seed, result.shape, self.dtype, first_index, result.stride())
        return view(self.materialize(arithmetic_dtype(self.dtype)))

    def __repr__(self) -> str:
        return f"Noise(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def noise_like(
    x: Tensor,
    *,
    seed: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    full_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> Noise:
    """Noise of `x`'s shape, accepted wherever `x0` is.

    Args:
        seed: A 64-bit integer, or an int64 tensor of one element, which compiles. Without one, a
            seed is drawn on `x`'s device from `generator`, or from torch's default generator.
        full_shape, offset: Make this the shard that begins at `offset` in noise of `full_shape`.
    """
    check_data("x", x)
    seed = make_seed(x, seed, generator)
    if full_shape is None and offset is None:
        return Noise(seed, x.shape, x.dtype)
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
    strides = _row_major_strides(full_shape)
    first_index = sum(at * stride for at, stride in zip(offset, strides))
    return Noise(seed, x.shape, x.dtype, first_index, strides)


def make_seed(like: Tensor, seed: int | Tensor | None, generator: torch.Generator | None) -> Tensor:
    """An int64 scalar on `like`'s device. It is drawn outside the ops, so that they stay pure."""
    device, bounds = like.device, (-(2**63), 2**63 - 1)
    if seed is None:
        if generator is None:
            drawn = torch.randint(*bounds, (), device=device)
        else:
            check_generator(generator)
            drawn = torch.randint(*bounds, (), device=generator.device, generator=generator)
            drawn = drawn.to(device)
        return ops.agreed(drawn, like).to_local() if ops.is_sharded(like) else drawn
    if generator is not None:
        raise ValueError("give seed or generator, not both")
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise TypeError(f"seed must be one int64, got {seed.dtype} of shape {list(seed.shape)}")
        # A copy, so that a caller who steps their seed in place does not change this noise.
        return seed.reshape(()).to(device, copy=True)
    check_count("seed", seed, -(2**63))
    if seed >= 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return torch.full(
        (), seed if seed < 2**63 else int(seed) - 2**64, dtype=torch.int64, device=device
    )


def check_source(name: str, source: Tensor | Noise, like_name: str, like: Tensor) -> None:
    if isinstance(source, Noise):
        check_matches(name, source, like_name, like)
    else:
        check_data_like(name, source, like_name, like)


def _row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides
