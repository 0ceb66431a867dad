"""The linear assignment problem: the columns of the least total cost, for a batch of matrices.

A total is NaN if an entry of its matrix is not finite. Otherwise it is within the call's one
number, times |total + offset|, of the least.

With a third operand, it and the first are float64 points `[B, n, d]` of the columns and the rows,
and a cost is minus their product. A total is then also NaN if rounding keeps it from that bound.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._kernels.assignment.reference import by_augmenting_paths
from fmkernels._runtime.context import BACKENDS, context
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.examples import random_layout
from fmkernels._runtime.kernel import Call, Kernel, require
from fmkernels._runtime.library import declare

LARGEST, MOST_POINT_DIMS = _C.LARGEST_ASSIGNMENT, _C.MOST_POINT_DIMS


class AssignmentProgram(NamedTuple):
    """The operands say it all."""


def assign(costs: Tensor, offsets: Tensor, tolerance: float, *points: Tensor) -> Sequence[Tensor]:
    """Columns `[B, n]` and totals `[B]`, on the host, of costs `[B, n, n]` on any device."""
    return run(_call(costs.cpu(), offsets, tolerance, *[x.cpu() for x in points]))


def _call(costs: Tensor, offsets: Tensor, tolerance: float, *points: Tensor) -> Call:
    return Call(
        ASSIGNMENT, AssignmentProgram(), (tolerance,), [costs, offsets, *points], context.backend
    )


def _allocate(program: AssignmentProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    costs, offsets = operands[:2]
    return [costs.new_empty(costs.shape[:2], dtype=torch.int64), offsets.new_empty(offsets.shape)]


def _check(call: Call) -> None:
    costs, offsets, *points = call.operands
    require(
        costs.ndim == 3 and 2 <= costs.shape[1] <= LARGEST and len(points) <= 1,
        f"costs must be a batch of matrices of 2 to {LARGEST} rows",
    )
    require(bool(points) or costs.shape[1] == costs.shape[2], "costs must be square")
    for x in points:
        require(
            x.shape == costs.shape
            and x.shape[2] <= MOST_POINT_DIMS
            and x.is_cpu
            and x.dtype == costs.dtype == torch.float64,
            f"points must be alike: float64, on the host, in up to {MOST_POINT_DIMS} dimensions",
        )
    require(costs.dtype in (torch.float32, torch.float64), "costs must be float32 or float64")
    require(
        (offsets.shape, offsets.dtype) == (costs.shape[:1], torch.float64),
        "offsets must hold a float64 for each matrix",
    )
    require(costs.is_cpu and offsets.is_cpu, "costs and offsets must be on the host")
    require(len(call.numbers) == 1, "numbers must hold the tolerance alone")


def _reference(call: Call) -> Sequence[Tensor]:
    costs, _, *points = call.operands
    return by_augmenting_paths(-costs @ points[0].mT if points else costs)


def _example(rng: random.Random, size: int) -> Call:
    count, rows = rng.randint(1, 3), rng.randint(2, int((size / 8) ** 0.5))
    if rng.random() < 0.4:
        shape = 2, count, rows, rng.randint(1, MOST_POINT_DIMS)
        x, y = torch.randn(shape, dtype=torch.float64, device="cpu")
        return _call(x, x.new_zeros(count), 1e-9, y)
    dtype = rng.choice([torch.float32, torch.float64])
    costs = random_layout(rng, torch.rand(count, rows, rows, dtype=dtype, device="cpu"))
    return _call(costs, costs.new_zeros(count, dtype=torch.float64), 2e-7)


ASSIGNMENT: Kernel = declare(
    Kernel(
        name="assignment",
        program=AssignmentProgram,
        allocate=_allocate,
        check=_check,
        reference=_reference,
        # The auction is serial work, and the reference is too slow to stand in for it.
        launchers=dict.fromkeys(BACKENDS, f"{__name__}.cpu"),
        example=_example,
        waits_for_host=True,
    )
)
