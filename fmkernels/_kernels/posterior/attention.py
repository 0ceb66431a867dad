"""The posterior mean in many dimensions, where it is torch's fused attention."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from fmkernels._kernels.posterior.reference import by_products, expanded, with_squares

_TAG_TURNS = (math.sqrt(2), math.sqrt(3))
# The share of the weight that the rounding of attention's logits may move.
_MOST_MOVED_WEIGHT = 1e-3


def attention_keys(points: Tensor) -> Tensor:
    """The points, their squared norms, and tags on two circles, which show how weight is spread."""
    turns = torch.arange(len(points), dtype=torch.float64, device=points.device)[:, None]
    angles = 2 * math.pi * turns * turns.new_tensor(_TAG_TURNS)
    tags = torch.cat([angles.cos(), angles.sin()], 1).to(points.dtype) / math.sqrt(len(_TAG_TURNS))
    keys = torch.cat([with_squares(points), tags], 1)
    # A GPU's fused attention takes whole 16-byte words.
    return keys if keys.is_cpu else pad(keys, (0, -keys.shape[1] % 4))


def by_attention(keys: Tensor, queries: Tensor) -> Tensor:
    """The means alone, from float32 attention. Queries that its rounding could spoil are redone."""
    dims = queries.shape[1] // 2
    anchor, slope, curvature = queries.split([dims, dims, 1], 1)
    factors = expanded(anchor, slope, curvature) * math.log(2)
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
