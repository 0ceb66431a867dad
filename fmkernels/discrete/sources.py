"""Tokens, where they come from, and the schedule on which they turn into data."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._kernels.mixture import Origins
from fmkernels._kernels.rows import LARGEST_TOKEN
from fmkernels.checks import check_count, check_matches, check_number, leading_tensor
from fmkernels.paths import Path, Schedule, convex_schedule

_INTEGERS = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
)
# How far α + β may be from 1, in numbers and in float32.
# Keeps the rate finite at the data end, so that a loss of 0 stays 0 there.
_LEAST_SOURCE_SHARE = 1e-12


@dataclass(frozen=True)
class Masked:
    """Every position starts as `token`, which need not have a logit."""

    token: int

    def __post_init__(self) -> None:
        check_count("token", self.token, 0)
        check_number("token", operator.index(self.token), 0, LARGEST_TOKEN)


@dataclass(frozen=True)
class Uniform:
    """Every position starts as any of `vocabulary` tokens."""

    vocabulary: int

    def __post_init__(self) -> None:
        check_count("vocabulary", self.vocabulary)
        check_number("vocabulary", operator.index(self.vocabulary), 1, LARGEST_TOKEN)


Source: TypeAlias = Masked | Uniform | Tensor


def origins_of(source: Any, like_name: str, like: Tensor) -> Origins:
    if isinstance(source, Masked):
        return Origins("masked", operator.index(source.token))
    if isinstance(source, Uniform):
        return Origins("uniform", operator.index(source.vocabulary))
    if not isinstance(source, Tensor):
        raise TypeError(
            "source must be a tensor of tokens, or fmkernels.discrete's Masked(token) or "
            f"Uniform(vocabulary); got {source!r}"
        )
    check_matches("source", source, like_name, like)
    return Origins("given", 0, as_tokens("source", source))


def as_tokens(name: str, tokens: Any) -> Tensor:
    if not isinstance(tokens, Tensor) or tokens.dtype not in _INTEGERS:
        kind = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
        raise TypeError(f"{name} must be a tensor of integer tokens, got {kind}")
    return tokens if tokens.dtype is torch.int64 else tokens.long()


def as_selection(mask: Any, like: Tensor) -> Tensor | None:
    """Whatever is not zero is selected, so an attention mask serves."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    return leading_tensor("mask", mask if mask.dtype is torch.bool else mask != 0, like)


class Mixing(NamedTuple):
    """The shares κ and 1 − κ of the data and the source, and the rate κ̇/(1 − κ) of jumps."""

    data: Coefficient
    source: Coefficient
    rate: Coefficient
    schedule: Schedule


def mixing(path: Path, t: Coefficient) -> Mixing:
    s = convex_schedule(path, t)
    rate = cf.divide(s.direction * s.alpha_dot, cf.at_least(s.beta, _LEAST_SOURCE_SHARE))
    return Mixing(s.alpha, s.beta, rate, s)
