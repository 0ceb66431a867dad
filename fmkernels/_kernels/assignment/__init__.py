"""The linear assignment problem: the columns of the least total cost, for a batch of matrices.

A total is NaN if an entry of its matrix is not finite. Otherwise it is within the call's one
number, times |total + offset|, of the least.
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

LARGEST = _C.LARGEST_ASSIGNMENT


class AssignmentProgram(NamedTuple):
    """The operands say it all."""


def assign(costs: Tensor, offsets: Tensor, tolerance: float) -> Sequence[Tensor]:
    """Columns `[B, n]` and totals `[B]`, on the host, of costs `[B, n, n]` on any device."""
    return run(_call(costs.cpu(), offsets, tolerance))


def _call(costs: Tensor, offsets: Tensor, tolerance: float) -> Call:
    return Call(ASSIGNMENT, AssignmentProgram(), (tolerance,), [costs, offsets], context.backend)


def _allocate(program: AssignmentProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    costs, offsets = operands
    return [costs.new_empty(costs.shape[:2], dtype=torch.int64), offsets.new_empty(offsets.shape)]


def _check(call: Call) -> None:
    costs, offsets = call.operands
    require(
        costs.ndim == 3 and 2 <= costs.shape[1] == costs.shape[2] <= LARGEST,
        f"costs must be a batch of square matrices of 2 to {LARGEST} rows",
    )
    require(costs.dtype in (torch.float32, torch.float64), "costs must be float32 or float64")
    require(
        (offsets.shape, offsets.dtype) == (costs.shape[:1], torch.float64),
        "offsets must hold a float64 for each matrix",
    )
    require(costs.is_cpu and offsets.is_cpu, "costs and offsets must be on the host")
    require(len(call.numbers) == 1, "numbers must hold the tolerance alone")


def _example(rng: random.Random, size: int) -> Call:
    count, rows = rng.randint(1, 3), rng.randint(2, int((size / 8) ** 0.5))
    dtype = rng.choice([torch.float32, torch.float64])
    costs = random_layout(rng, torch.rand(count, rows, rows, dtype=dtype, device="cpu"))
    return _call(costs, costs.new_zeros(count, dtype=torch.float64), 2e-7)


ASSIGNMENT: Kernel = declare(
    Kernel(
        name="assignment",
        program=AssignmentProgram,
        allocate=_allocate,
        check=_check,
        reference=lambda call: by_augmenting_paths(call.operands[0]),
        # The auction is serial work, and the reference is too slow to stand in for it.
        launchers=dict.fromkeys(BACKENDS, f"{__name__}.cpu"),
        example=_example,
        waits_for_host=True,
    )
)
