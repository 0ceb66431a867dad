"""Squared distances between two sets of points, however they lie."""

import math

import torch
from torch import Tensor

from fmkernels.checks import check_finite

# A float64 product gives a distance this far below the squared norms to only nine digits.
_CANCELLED = 1e-6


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
