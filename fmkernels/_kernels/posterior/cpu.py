"""Binds the posterior to the C++ in csrc/posterior, which computes in the points' precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._runtime.kernel import Launch


def bind(program: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    return _launch


def _launch(numbers: tuple[Any, ...], points: Tensor, queries: Tensor) -> tuple[Tensor]:
    arrays = [x.to(points.dtype).contiguous().numpy(force=True) for x in (points, queries)]
    return (torch.from_numpy(_C.posterior(arrays[0], arrays[1], torch.get_num_threads())),)
