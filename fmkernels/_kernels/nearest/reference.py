"""For each query x, the point y of the highest score potential + ⟨x, y⟩: the specification.

The operands are the queries `[B, d]`, the points `[N, d]`, the potential `[N]`, and perhaps a span
`[B, 2]` of the points that each query may take. The outputs are the point's index, the first among
equals, and its score's lead over the next best. No route holds all scores.
"""

import math

import torch
from torch import Tensor

from fmkernels._runtime.kernel import Call

_POINTS_PER_BLOCK, _QUERIES_PER_BLOCK = 4096, 1024


def nearest(call: Call) -> list[Tensor]:
    queries, points, potential, *spans = [x.detach() for x in call.operands]
    with torch.autocast(queries.device.type, enabled=False):
        blocks = [
            _of_block(points, potential, *rows)
            for rows in zip(*[x.split(_QUERIES_PER_BLOCK) for x in (queries, *spans)])
        ]
    return [torch.cat(parts) for parts in zip(*blocks)]


def _of_block(
    points: Tensor, potential: Tensor, queries: Tensor, spans: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    found = []
    for first in range(0, len(points), _POINTS_PER_BLOCK):
        own = slice(first, first + _POINTS_PER_BLOCK)
        scores = torch.addmm(potential[own], queries, points[own].T)
        if spans is not None:
            place = torch.arange(first, first + scores.shape[1], device=scores.device)
            scores = scores.where((spans[:, :1] <= place) & (place < spans[:, 1:]), -math.inf)
        index, best, second = _best_two(scores)
        found.append((index[:, 0] + first, best, second))
    return joined(*[torch.stack(parts, 1) for parts in zip(*found)])


def joined(indices: Tensor, best: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, from the results `[B, parts]` on consecutive parts of the points."""
    part, highest, runner_up = _best_two(best)
    return indices.gather(1, part)[:, 0], highest - torch.maximum(runner_up, second.amax(1))


def _best_two(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    best, index = scores.max(1, keepdim=True)
    return index, best[:, 0], scores.scatter(1, index, -math.inf).amax(1)
