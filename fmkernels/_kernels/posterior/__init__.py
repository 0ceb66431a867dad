"""The posterior mean of a data set; reference.py defines it."""

import random
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._kernels.posterior.attention import attention_keys, by_attention
from fmkernels._kernels.posterior.reference import by_differences, by_products, is_doubtful
from fmkernels._runtime.context import context, default_backend, is_plain, needs_gradient
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.examples import random_layout
from fmkernels._runtime.kernel import Call, Kernel, require
from fmkernels._runtime.library import declare, host_routine
from fmkernels._runtime.torch_private import is_transformed

MOST_KERNEL_DIMS = 8

# Where a MarginalField that 0.1.0 pickled looks for PointSet.
sys.modules["fmkernels.ops.posterior"] = sys.modules[__name__]


class PointSet:
    """Holds `[N, d]` float32 or float64 points in the form that their fastest route reads."""

    def __init__(self, points: Tensor) -> None:
        self.dims = points.shape[1]
        self.attends = self.dims > MOST_KERNEL_DIMS
        self.stored = attention_keys(points) if self.attends else points.contiguous()

    def posterior(self, queries: Tensor, with_mass: bool) -> Tensor:
        """The result for float64 `queries`. Its last column may be missing unless `with_mass`."""
        with torch.autocast(queries.device.type, enabled=False):
            backend = context.backend or default_backend(queries.device)
            by_torch = backend == "reference" or needs_gradient([queries]) or is_transformed()
            points = self.stored[:, : self.dims]
            if with_mass and (by_torch or self.attends):
                return _with_exact_mass(points, queries)
            if not self.attends:
                return run(_call(self.stored, queries))[0]
            if by_torch:
                return _reference(_call(points, queries))[0]
            return _by_attention(self.stored, queries)


def _with_exact_mass(points: Tensor, queries: Tensor) -> Tensor:
    """Matrix products round the logits of points far from the centre, which the mass shows."""
    if not is_plain([queries]):
        return by_differences(points, queries)
    (result,) = _reference(_call(points, queries))
    doubtful = is_doubtful(points, queries).nonzero().flatten()
    if not len(doubtful):
        return result
    return result.index_copy(0, doubtful, by_differences(points, queries[doubtful]))


class PosteriorProgram(NamedTuple):
    """The operands say it all."""


def _call(points: Tensor, queries: Tensor) -> Call:
    return Call(POSTERIOR, PosteriorProgram(), (), [points, queries], context.backend)


def _allocate(program: PosteriorProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    points, queries = operands
    return [queries.new_empty(queries.shape[0], points.shape[1] + 1)]


def _check(call: Call) -> None:
    points, queries = call.operands
    require(
        points.ndim == queries.ndim == 2
        and len(points) > 0
        and 1 <= points.shape[1] <= MOST_KERNEL_DIMS
        and queries.shape[1] == 2 * points.shape[1] + 1,
        "points must be [N, d] and queries [B, 2 d + 1], for d from 1 to 8",
    )
    require(
        points.dtype in (torch.float32, torch.float64)
        and (queries.dtype, queries.device) == (torch.float64, points.device),
        "points must be float32 or float64, and queries float64 on their device",
    )


def _reference(call: Call) -> list[Tensor]:
    points, queries = call.operands
    return [by_products(points, queries, needs_gradient(call.operands) and not is_transformed())]


def _example(rng: random.Random, size: int) -> Call:
    dims, count = rng.randint(1, MOST_KERNEL_DIMS), rng.randint(1, 40)
    points = torch.randn(rng.randint(1, size // 40), dims)
    queries = torch.cat([torch.randn(count, 2 * dims), -torch.rand(count, 1)], 1).double()
    points = points.to(rng.choice([torch.float32, torch.float64]))
    return _call(random_layout(rng, points), random_layout(rng, queries))


POSTERIOR: Kernel = declare(
    Kernel(
        name="posterior",
        program=PosteriorProgram,
        allocate=_allocate,
        check=_check,
        reference=_reference,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
    )
)
_by_attention = host_routine(
    "posterior_by_attention",
    lambda keys, queries: queries.new_empty(queries.shape[0], queries.shape[1] // 2),
)(by_attention)
