"""The linear assignment problem. The solver is in `csrc`, and runs on the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fmkernels._kernels.assignment import LARGEST, assign
from fmkernels._runtime.library import host_routine
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data, check_finite

# The solver's share of the promised 1e-6. The rest is for the rounding of a cost matrix.
SOLVER_TOLERANCE = 2e-7


def linear_assignment(cost: Tensor) -> Tensor:
    """The int64 `c` for which row `i` takes column `c[i]` at the least total cost, within 1e-6.

    `cost` is `[n, n]` and finite, with n up to 16384. Leading axes hold independent problems,
    which are shared among torch's threads. The result is on `cost`'s device.
    """
    if not isinstance(cost, Tensor) or cost.is_floating_point() or cost.is_complex():
        check_data("cost", cost)
    if cost.ndim < 2 or cost.shape[-1] != cost.shape[-2]:
        raise ValueError(f"cost must be square in its last two axes, got shape {list(cost.shape)}")
    check_size("cost", cost.shape[-1])
    return _linear_assignment(cost.detach())


def check_size(name: str, size: int) -> None:
    if size > LARGEST:
        raise ValueError(f"{name} has {size} rows to pair, past the limit of {LARGEST}")


@host_routine("linear_assignment", lambda cost: cost.new_empty(cost.shape[:-1], dtype=torch.int64))
def _linear_assignment(cost: Tensor) -> Tensor:
    size = cost.shape[-1]
    if size < 2 or cost.numel() == 0:
        check_finite("cost", cost)
        return cost.new_zeros(cost.shape[:-1], dtype=torch.int64)
    costs = cost.reshape(-1, size, size)
    columns, totals = solve(costs, np.zeros(len(costs)))
    if np.isnan(totals).any():
        raise ValueError("cost holds NaN or infinity")
    return torch.from_numpy(columns.reshape(cost.shape[:-1])).to(cost.device)


def solve(
    costs: Tensor, offsets: NDArray[np.float64], *points: Tensor
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Columns and totals for `[B, n, n]`. Each total plus its offset is within the tolerance.

    With the columns' `points`, `costs` holds the rows', and a cost is minus their product.
    """
    dtype = arithmetic_dtype(costs.dtype) if costs.is_floating_point() else torch.float64
    columns, totals = assign(costs.to(dtype), torch.from_numpy(offsets), SOLVER_TOLERANCE, *points)
    return columns.numpy(), totals.numpy()
