"""The two times of a mean velocity, and the rows in which they differ."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._runtime.draws import random_tensor
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data, check_number, leading_tensor
from fmkernels.paths import Path
from fmkernels.times import LogitNormal, TimeSampler

_PAPERS_TIMES = LogitNormal(-0.4, 1.0)


class TimePair(NamedTuple):
    """`t` and `s` are `[B]`. They are equal outside `rows`, where None stands for all rows."""

    t: Tensor
    s: Tensor
    rows: Tensor | None


def drawn_pair(
    sampler: TimeSampler | None,
    x1: Tensor,
    path: Path,
    instant: float,
    generator: torch.Generator | None,
) -> TimePair:
    """Two draws, of which t is the noisier; and s = t in a share `instant` of the rows.

    The number of rows that may differ is fixed, so nothing waits for a device or changes shape.
    """
    sampler = sampler or _PAPERS_TIMES
    if sampler.axes != 1:
        raise ValueError(f"t must draw one time for each sample, but has axes={sampler.axes}")
    first, second = [
        sampler(x1, path=path, generator=generator).to(arithmetic_dtype(x1.dtype)) for _ in range(2)
    ]
    noisier = first <= second if path.noise_level(0.0) else first >= second
    t, s = torch.where(noisier, first, second), torch.where(noisier, second, first)
    if instant == 0:
        return TimePair(t, s, None)
    moving = (1 - instant) * len(x1)
    uniforms = uniform(len(x1) + 1, x1, generator)
    rows = uniforms[1:].argsort()[: max(math.ceil(moving), 1)]
    # The last of them moves by chance, so that the share is right in a small batch too.
    moves = torch.arange(len(rows), device=x1.device) + uniforms[0] < moving
    return TimePair(t, t.index_copy(0, rows, torch.where(moves, s[rows], t[rows])), rows)


def given_pair(t: float | Tensor, s: float | Tensor, x1: Tensor) -> TimePair:
    t, s = _per_sample("t", t, x1), _per_sample("s", s, x1)
    moves = t != s
    # One row at least, since under DDP or FSDP every rank must call its model equally often.
    rows = moves.nonzero()[:, 0] if moves.any() else moves.new_zeros(1, dtype=torch.int64)[: len(t)]
    return TimePair(t, s, None if len(rows) == len(t) else rows)


def uniform(count: int, like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return random_tensor("uniform_", (), [count], device, generator).to(like.device)


def _per_sample(name: str, time: float | Tensor, x1: Tensor) -> Tensor:
    dtype = arithmetic_dtype(x1.dtype)
    if not isinstance(time, Tensor):
        check_number(name, time, 0, 1)
        return x1.new_full(x1.shape[:1], time, dtype=dtype)
    check_data(name, time)
    time = leading_tensor(name, time, x1)
    if math.prod(time.shape[1:]) != 1:
        raise ValueError(f"{name} must have one time for each sample, got {list(time.shape)}")
    return time.detach().flatten().expand(len(x1)).to(dtype).contiguous()
