"""Squared distances between two sets of points, however they lie."""

import math

import torch
from torch import Tensor

from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_finite
from fmkernels.manifolds.base import Manifold, check_manifold

# A float64 product gives a distance this far below the squared norms to only nine digits.
_CANCELLED = 1e-6
_ENTRIES_AT_ONCE = 2**21


def has_exact_float32_products(device: torch.device) -> bool:
    """False where torch is set to multiply float32 matrices in TF32 or bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("none", "ieee")


def squared_distances(a: Tensor, b: Tensor, names: tuple[str, str]) -> tuple[Tensor, float]:
    """‖a[i] − b[j]‖² / unit² in float64, to nine digits, and the unit, which prevents overflow."""
    points = torch.cat([a.double(), b.double()])
    largest = points.abs().max().item()
    if not math.isfinite(largest):
        check_finite(names[0], a)
        check_finite(names[1], b)
    unit = math.ldexp(1, min(max(math.frexp(largest)[1], -1000), 1000))
    points /= unit
    centred = points - points.mean(0)
    squares = centred.square().sum(1)
    count = len(a)
    scale = squares[:count, None] + squares[count:]
    distances = torch.addmm(scale, centred[:count], centred[count:].T, alpha=-2)
    cancelled = distances < scale.mul_(_CANCELLED)
    for row in cancelled.any(1).nonzero().flatten().tolist():
        columns = cancelled[row].nonzero().flatten()
        distances[row, columns] = (points[count:][columns] - points[row]).square_().sum(1)
    return distances, unit


def geodesic_costs(manifold: Manifold, x0: Tensor, x1: Tensor, axes: int) -> Tensor:
    """The squared distance of each sample of `x1` from each of `x0`, which have `axes` leading."""
    check_manifold(manifold, "x1", x1)
    if x1.ndim < axes + manifold.point_axes:
        raise ValueError(f"x1 needs {axes} leading axes, but has shape {list(x1.shape)}")
    dtype, axis = arithmetic_dtype(torch.promote_types(x0.dtype, x1.dtype)), axes - 1
    x0, x1 = manifold._settled("x0", x0, dtype), manifold._settled("x1", x1, dtype)
    blocks = [
        manifold.distance(rows.unsqueeze(axes), x0.unsqueeze(axis))
        .square()[..., None]
        .flatten(axes + 1)
        .sum(-1)
        for rows in x1.split(max(_ENTRIES_AT_ONCE // max(x0.numel(), 1), 1), axis)
    ]
    return torch.cat(blocks, axis)
