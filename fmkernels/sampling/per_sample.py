"""A time grid for each sample, so that requests with different settings can share a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import widest_dtype
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.grids import check_on_path, checked_times
from fmkernels.sampling.parts import partwise
from fmkernels.sampling.poles import may_have_poles, near_poles
from fmkernels.sampling.stages import Step


def is_per_sample(times: Any) -> bool:
    if hasattr(times, "ndim"):
        return times.ndim == 2
    return isinstance(times, Sequence) and len(times) > 0 and _is_row(times[0])


def _is_row(value: Any) -> bool:
    return value.ndim == 1 if hasattr(value, "ndim") else isinstance(value, (list, tuple))


def steps_of_each(field: Field, times: Any, like: Tensor) -> list[Step]:
    """A sample whose grid has ended takes its last step again, and the result is dropped.

    So the model never sees a time that it would not have seen for that sample alone.
    """
    if like.ndim == 0 or len(times) != len(like):
        raise ValueError(f"times has {len(times)} grids, but x0 has shape {list(like.shape)}")
    if isinstance(times, Tensor) and (not is_readable(times, like) or not len(times)):
        if times.shape[1] < 2:
            raise ValueError("each grid in times needs at least two times")
        table, fewest = times.to(like.device, widest_dtype(like)), 0
    else:
        rows = [_checked_row(field, f"times[{k}]", row) for k, row in enumerate(times)]
        fewest, most = min([len(row) for row in rows]) - 1, max([len(row) for row in rows])
        padded = [row + row[-1:] * (most - len(row)) for row in rows]
        table = torch.tensor(padded, dtype=widest_dtype(like), device=like.device)

    table = table.T.contiguous()
    moving = table[1:] != table[:-1]
    last = (moving.sum(0) - 1).clamp_min(0)
    taken = torch.arange(len(moving), device=table.device)[:, None].minimum(last)
    starts, ends = table.gather(0, taken).unbind(), table.gather(0, taken + 1).unbind()
    steps = []
    for k, (start, end) in enumerate(zip(starts, ends)):
        flags = near_poles(field, start, end, like) if may_have_poles(field) else (False, False)
        own = None if k < fewest else moving[k]
        steps.append(Step(start, end, flags[0], flags[1], k == len(starts) - 1, moving=own))
    return steps


def _checked_row(field: Field, name: str, row: Any) -> list[float]:
    if not _is_row(row):
        raise ValueError(f"{name} must be a flat sequence of times, as times[0] is")
    values = [float(t) for t in (row.tolist() if hasattr(row, "tolist") else row)]
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    if len(values) < 2:
        raise ValueError(f"{name} needs at least two different times")
    check_on_path(field, checked_times(values, name), name)
    return values


@partwise
def where_moving(moving: Tensor, before: Any, exact: Any, rounded: Any) -> State:
    """The new state in the samples that moved, and the old one in the others."""
    exact = torch.where(moving.view(-1, *[1] * (exact.ndim - 1)), exact, before)
    return exact, exact.to(rounded.dtype)
