"""The softmax-weighted mean of many points, for each of many queries. No route holds all weights.

A query is a row (anchor, slope, curvature) of 2 d + 1 numbers. With δ = point − anchor, a point's
weight is 2^(curvature ‖δ‖² + slope · δ). A result is a float64 row of the weighted mean of δ, and
the base-2 logarithm of the sum of weights. An anchor near that mean keeps all of these small.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fmkernels import _C

MOST_KERNEL_DIMS = 8
_QUERIES_PER_BLOCK, _WEIGHTS_PER_BLOCK = 512, 2**19
_TAG_TURNS = (math.sqrt(2), math.sqrt(3))
# The share of the weight that the rounding of attention's logits may move.
_MOST_MOVED_WEIGHT = 1e-3


def by_kernel(points: Tensor, queries: Tensor, backend: str) -> Tensor:
    """In the points' precision, for up to `MOST_KERNEL_DIMS` dimensions."""
    points, queries = points.contiguous(), queries.to(points.dtype).contiguous()
    if backend == "triton":
        from fmkernels.backends.triton import launch_posterior

        return launch_posterior(points, queries)
    if not points.is_cpu:
        raise ValueError(f"the cpu back end cannot run tensors on {points.device}")
    return torch.from_numpy(_C.posterior(points.numpy(), queries.numpy(), torch.get_num_threads()))


def by_products(points: Tensor, queries: Tensor, recompute: bool = False) -> Tensor:
    """The reference: differentiable float64 torch. `recompute` keeps weights out of the graph."""
    block = partial(checkpoint, _block, use_reentrant=False) if recompute else _block
    dims = points.shape[1]
    centre = points[:: len(points) // 64 + 1].median(0).values.double()
    anchor, slope, curvature = queries.split([dims, dims, 1], 1)
    anchor = anchor - centre
    factors = _expanded(anchor, slope, curvature) * math.log(2)
    blocks = factors.split(_QUERIES_PER_BLOCK)
    step = _WEIGHTS_PER_BLOCK // max(len(blocks[0]), min(dims, _QUERIES_PER_BLOCK))

    mean, log_mass = anchor.new_zeros(()), anchor.new_full((), -math.inf)
    for part in points.split(step):
        keys = _with_squares(part - centre)
        means, log_masses = zip(*[block(keys, rows) for rows in blocks])
        part_log_mass = torch.cat(log_masses)
        mean = mean + torch.sigmoid(part_log_mass - log_mass) * (torch.cat(means) - mean)
        log_mass = torch.logaddexp(log_mass, part_log_mass) if log_mass.ndim else part_log_mass
    at_centre = (anchor * (curvature * anchor - slope)).sum(1, keepdim=True)
    return torch.cat([mean - anchor, log_mass / math.log(2) + at_centre], 1)


def _block(keys: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    logits = factors @ keys.T
    peak = logits.detach().amax(1, keepdim=True)
    # The floor keeps subnormal numbers, which are slow, out of the product.
    weights = logits.sub_(peak).clamp_min_(-200).exp_()
    mass = weights.sum(1, keepdim=True)
    return weights @ keys[:, :-1] / mass, mass.log() + peak


def attention_keys(points: Tensor) -> Tensor:
    """The points, their squared norms, and tags on two circles, which show how weight is spread."""
    turns = torch.arange(len(points), dtype=torch.float64, device=points.device)[:, None]
    angles = 2 * math.pi * turns * turns.new_tensor(_TAG_TURNS)
    tags = torch.cat([angles.cos(), angles.sin()], 1).to(points.dtype) / math.sqrt(len(_TAG_TURNS))
    keys = torch.cat([_with_squares(points), tags], 1)
    # A GPU's fused attention takes whole 16-byte words.
    return keys if keys.is_cpu else pad(keys, (0, -keys.shape[1] % 4))


def by_attention(keys: Tensor, queries: Tensor) -> Tensor:
    """The means alone, from float32 attention. Queries that its rounding could spoil are redone."""
    dims = queries.shape[1] // 2
    anchor, slope, curvature = queries.split([dims, dims, 1], 1)
    factors = _expanded(anchor, slope, curvature) * math.log(2)
    rows = pad(factors.to(keys.dtype), (0, keys.shape[1] - dims - 1))
    heads = keys[None, None]
    means = scaled_dot_product_attention(rows[None, None], heads, heads, scale=1.0)[0, 0]

    square = means[:, dims]
    logit_error = torch.finfo(keys.dtype).eps * (
        rows[:, :dims].norm(dim=1) * square.sqrt() - rows[:, dims] * square
    )
    # Zero where one point has all the weight. Errors below 1 cannot hide a rival.
    spread = 1 - means[:, dims + 1 :].square().sum(1)
    trusted = (logit_error * spread < _MOST_MOVED_WEIGHT) & (logit_error < 1)
    offsets = means[:, :dims] - anchor
    doubtful = trusted.logical_not().nonzero().flatten()
    if len(doubtful):
        offsets[doubtful] = by_products(keys[:, :dims], queries[doubtful])[:, :dims]
    return offsets


def _with_squares(points: Tensor) -> Tensor:
    return torch.cat([points, points.square().sum(1, keepdim=True)], 1)


def _expanded(anchor: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """The factors of a point and of its squared norm in the logit, less a constant."""
    return torch.cat([torch.addcmul(slope, curvature, anchor, value=-2), curvature], 1)
