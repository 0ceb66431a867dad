"""Binds the assignment to the auction in csrc/assignment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._runtime.kernel import Launch


def bind(program: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    return _launch


def _launch(numbers: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
    costs, offsets, *points = (operand.contiguous().numpy(force=True) for operand in operands)
    of_columns = points[0] if points else None
    columns, totals = _C.assign(costs, offsets, numbers[0], torch.get_num_threads(), of_columns)
    return torch.from_numpy(columns), torch.from_numpy(totals)
