"""Attention and its tangent in plain torch, a block of queries at a time: the specification.

The inputs are the query `[B, H, L, E]`, the key, the value, and a mask that broadcasts to
`[B, H, L, S]`; and then a tangent of each. The key's and the value's heads divide H. A query that
may see no key gives zeros. The one number is the scale.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmkernels._kernels.rows import with_absent
from fmkernels._runtime.context import is_plain, needs_gradient
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.precision import arithmetic_dtype

_SCORES_PER_BLOCK = {"cpu": 2**21}
_SCORES_PER_BLOCK_ELSEWHERE = 2**26


class AttentionProgram(NamedTuple):
    present: tuple[bool, ...]  # which of the eight inputs are operands
    causal: bool


def attend(call: Call) -> list[Tensor]:
    inputs = with_absent(call.operands, call.program.present)
    query, (batch, heads, length, _) = inputs[0], inputs[0].shape
    dtype = arithmetic_dtype(query.dtype)
    inputs = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in inputs]
    for k in (1, 2, 5, 6):
        if inputs[k] is not None and inputs[k].shape[1] != heads:
            inputs[k] = inputs[k].repeat_interleave(heads // inputs[k].shape[1], 1)

    block: Any = partial(_block, call.numbers[0], call.program.causal)
    step = max(length, 1)
    if is_plain(call.operands):  # a compiler would unroll the loop
        most = _SCORES_PER_BLOCK.get(query.device.type, _SCORES_PER_BLOCK_ELSEWHERE)
        step = max(most // max(batch * heads * inputs[1].shape[2], 1), 16)
        if step < length and needs_gradient(call.operands):
            block = partial(checkpoint, block, use_reentrant=False)
    with torch.autocast(query.device.type, enabled=False):
        blocks = [block(first, step, *inputs) for first in range(0, max(length, 1), step)]
    return [torch.cat(parts, 2).to(query.dtype) for parts in zip(*blocks)]


def _block(scale: float, causal: bool, first: int, count: int, *inputs: Any) -> list[Tensor]:
    def own_rows(x: Any) -> Any:
        return x if x is None or x.shape[2] == 1 else x[:, :, first : first + count]

    query, mask, query_tangent, mask_tangent = [own_rows(inputs[k]) for k in (0, 3, 4, 7)]
    key, value, key_tangent, value_tangent = [inputs[k] for k in (1, 2, 5, 6)]
    scores = (scale * query) @ key.mT
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).tril(first)
        scores = scores.where(seen, -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)

    change = 0 if mask_tangent is None else mask_tangent
    if query_tangent is not None:
        change = change + (scale * query_tangent) @ key.mT
    if key_tangent is not None:
        change = change + (scale * query) @ key_tangent.mT
    tangent = (weights * (change - (weights * change).sum(-1, keepdim=True))) @ value
    return [
        weights @ value,
        tangent if value_tangent is None else tangent + weights @ value_tangent,
    ]
