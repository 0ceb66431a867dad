"""The softmax-weighted mean of many points, for each of many queries. No route holds all weights.

A query is a row (anchor, slope, curvature) of 2 d + 1 numbers. With δ = point − anchor, a point's
weight is 2^(curvature ‖δ‖² + slope · δ). A result is a float64 row of the weighted mean of δ, and
the base-2 logarithm of the sum of weights. An anchor near that mean keeps all of these small.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERIES_PER_BLOCK, _WEIGHTS_PER_BLOCK = 512, 2**19


def by_products(points: Tensor, queries: Tensor, recompute: bool = False) -> Tensor:
    """The reference: differentiable float64 torch. `recompute` keeps weights out of the graph."""
    block = partial(checkpoint, _block, use_reentrant=False) if recompute else _block
    dims = points.shape[1]
    centre = _centre(points)
    anchor, slope, curvature = queries.split([dims, dims, 1], 1)
    anchor = anchor - centre
    factors = expanded(anchor, slope, curvature) * math.log(2)
    blocks = factors.split(_QUERIES_PER_BLOCK)
    step = _WEIGHTS_PER_BLOCK // max(len(blocks[0]), min(dims, _QUERIES_PER_BLOCK))

    mean, log_mass = anchor.new_zeros(()), anchor.new_full((), -math.inf)
    for part in points.split(step):
        keys = with_squares(part - centre)
        means, log_masses = zip(*[block(keys, rows) for rows in blocks])
        part_log_mass = torch.cat(log_masses)
        mean = mean + torch.sigmoid(part_log_mass - log_mass) * (torch.cat(means) - mean)
        log_mass = torch.logaddexp(log_mass, part_log_mass) if log_mass.ndim else part_log_mass
    at_centre = (anchor * (curvature * anchor - slope)).sum(1, keepdim=True)
    return torch.cat([mean - anchor, log_mass / math.log(2) + at_centre], 1)


def by_differences(points: Tensor, queries: Tensor) -> Tensor:
    """The same from each δ itself: several times slower, but nothing cancels."""
    dims = points.shape[1]
    step = max(_WEIGHTS_PER_BLOCK // points.numel(), 1)

    def block(queries: Tensor) -> Tensor:
        anchor, slope, curvature = queries[:, None].split([dims, dims, 1], 2)
        offsets = points - anchor
        logits = (offsets * torch.addcmul(slope, curvature, offsets)).sum(2) * math.log(2)
        mean = (logits.softmax(1)[:, None] @ offsets)[:, 0]
        return torch.cat([mean, logits.logsumexp(1, keepdim=True) / math.log(2)], 1)

    return torch.cat([block(rows) for rows in queries.split(step)])


def is_doubtful(points: Tensor, queries: Tensor) -> Tensor:
    """For each query, whether the rounding in `by_products` could show in a float32 result."""
    dims = points.shape[1]
    reach = (queries[:, :dims] - _centre(points)).square().sum(1)
    return -queries[:, -1] * reach > 1e-6 / torch.finfo(torch.float64).eps


def _centre(points: Tensor) -> Tensor:
    return points[:: len(points) // 64 + 1].median(0).values.double()


def _block(keys: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    logits = factors @ keys.T
    peak = logits.detach().amax(1, keepdim=True)
    # The floor keeps subnormal numbers, which are slow, out of the product.
    weights = logits.sub_(peak).clamp_min_(-200).exp_()
    mass = weights.sum(1, keepdim=True)
    return weights @ keys[:, :-1] / mass, mass.log() + peak


def with_squares(points: Tensor) -> Tensor:
    return torch.cat([points, points.square().sum(1, keepdim=True)], 1)


def expanded(anchor: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """The factors of a point and of its squared norm in the logit, less a constant."""
    return torch.cat([torch.addcmul(slope, curvature, anchor, value=-2), curvature], 1)
