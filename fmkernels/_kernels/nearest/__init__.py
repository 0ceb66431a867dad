"""A streaming argmax of scores over a set of points; reference.py defines it."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._kernels import rows
from fmkernels._kernels.nearest import reference
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.kernel import Call, Kernel, require
from fmkernels._runtime.library import declare


class NearestProgram(NamedTuple):
    """The operands say it all."""


def nearest(
    queries: Tensor, points: Tensor, potential: Tensor, spans: Tensor | None
) -> Sequence[Tensor]:
    """Each query's index into the points, and its lead. All operands are contiguous."""
    return run(_call([queries, points, potential, *([] if spans is None else [spans])]))


def _call(operands: Sequence[Tensor]) -> Call:
    return Call(NEAREST, NearestProgram(), (), operands, context.backend)


def _check(call: Call) -> None:
    require(len(call.operands) in (3, 4), "operands must be three tensors or four")
    queries, points, potential, *spans = call.operands
    require(
        queries.ndim == points.ndim == 2
        and queries.shape[1] == points.shape[1]
        and potential.shape == points.shape[:1]
        and 0 < len(points) < 2**31 - 2**20
        and queries.dtype == points.dtype == potential.dtype in rows.REALS,
        "queries must be [B, d], points [N, d] and the potential [N], all float32 or float64",
    )
    for x in spans:
        require(
            (x.shape, x.dtype) == ((len(queries), 2), torch.int64), "spans must be int64 [B, 2]"
        )
    require(
        all(x.is_contiguous() and x.device == queries.device for x in call.operands),
        "operands must be contiguous, and on one device",
    )


def _allocate(program: NearestProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    queries = operands[0]
    return [queries.new_empty(queries.shape[:1], dtype=x) for x in (torch.int64, queries.dtype)]


def _example(rng: random.Random, size: int) -> Call:
    """On small integers scores are exact, and often equal."""
    dims = rng.choice([1, 2, 3, 8, 17, 70])
    count, queries = rng.randint(1, size // dims), rng.choice([1, 7, 64, 100])
    dtype = rng.choice(rows.REALS)
    shapes = (queries, dims), (count, dims), (count,)
    operands = [torch.randint(-9, 10, shape).to(dtype) for shape in shapes]
    spans = torch.randint(count, (rng.choice([1, queries]), 2)).sort().values + torch.arange(2)
    return _call(operands + [spans.expand(queries, 2).contiguous()] * rng.randint(0, 1))


NEAREST: Kernel = declare(
    Kernel(
        name="nearest",
        program=NearestProgram,
        allocate=_allocate,
        check=_check,
        reference=reference.nearest,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
    )
)
