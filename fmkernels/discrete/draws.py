"""Draws from logits, by one 53-bit uniform for each row, so that no token is too rare to come."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._kernels.categorical import Drawing, draw_tokens
from fmkernels._kernels.mixture import Origins, toss
from fmkernels._kernels.projection import projected_draws
from fmkernels._runtime.plans import planned
from fmkernels.checks import check_count, check_number
from fmkernels.discrete.logits import Logits, Projection, checked_logits
from fmkernels.noise import Seed, make_seed

_ANY_TOKEN = Origins("uniform", 1)


def categorical(
    logits: Logits,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An int64 token for each row of `logits`, drawn from the softmax of logits / temperature.

    Args:
        temperature: 0 takes the first of the likeliest tokens.
        top_k, top_p: Keep the k likeliest tokens, and of those the fewest that have a share p of
            the probability. Tokens that tie with the last one are kept too.
        seed, generator: As in `noise_like`.
    """
    drawing = drawing_of(temperature, top_k, top_p)
    return draw_rows(checked_logits("logits", logits), drawing, seed, generator)


def draw_rows(
    logits: Any, drawing: Drawing, seed: Seed | None, generator: torch.Generator | None
) -> Tensor:
    zeros = torch.zeros((), dtype=torch.int64, device=logits.device).expand(logits.shape[:-1])
    chances = torch.arange(2.0, device=logits.device).unbind()
    uniforms = _uniforms(zeros, make_seed(zeros, seed, generator), chances)
    return draw([logits], None, uniforms, drawing, None)[0]


@planned
def _uniforms(zeros: Tensor, seed: Tensor, chances: Sequence[Tensor]) -> Tensor:
    return toss(zeros, seed, 0, _ANY_TOKEN, chances, None)[1]


def drawing_of(temperature: float, top_k: int | None, top_p: float | None) -> Drawing:
    check_number("temperature", temperature, 0)
    if top_k is not None:
        check_count("top_k", top_k)
    if top_p is not None:
        check_number("top_p", top_p, high=1, above=0)
    return Drawing(
        "tempered" if temperature else "greedy",
        float(temperature or 1),
        min(int(top_k or 0), 2**31),
        float(top_p or 1),
    )


def draw(
    branches: Sequence[Any],
    scale: Tensor | None,
    uniforms: Tensor,
    drawing: Drawing,
    state: Tensor | None,
) -> Sequence[Tensor]:
    """Tokens and scores, from one model output or, with a `scale`, from a guided pair."""
    if all([isinstance(x, Projection) for x in branches]):  # noqa: C419
        return projected_draws(branches, branches[0].dtype, uniforms, drawing, state, scale)
    logits = [(x.materialize() if isinstance(x, Projection) else x).detach() for x in branches]
    guidance = () if scale is None else (logits[1], scale)
    return _draw_tokens(logits[0], uniforms, drawing, state, guidance)


_draw_tokens = planned(draw_tokens)
