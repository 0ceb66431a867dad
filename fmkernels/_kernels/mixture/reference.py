"""Tosses a coin for each token, in plain torch: the specification. docs/noise.md has the stream.

A selected token goes to the source if its coin is below `to_source`. Otherwise, if the coin is
below `to_source + to_data`, the token is marked for a draw: the second output is its uniform, and
−1 elsewhere. Under a masked source only the mask token is marked.

The numbers are the mask token or the size of the vocabulary, and the step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.program import aligned
from fmkernels._kernels.elementwise.reference_noise import philox
from fmkernels._kernels.rows import refuse_tokens, with_absent
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.precision import widest_dtype

SOURCES = ("masked", "uniform", "given")  # as in csrc/mixture/kernel.cpp
_TOKEN_STREAM, _WORD = 1, 0xFFFFFFFF


class MixtureProgram(NamedTuple):
    source: str
    marks: bool
    has_mask: bool

    def present(self) -> list[bool]:
        """The tokens, the seed, `to_source`, `to_data`, the source's tokens, and the mask."""
        return [True, True, True, self.marks, self.source == "given", self.has_mask]


def tokens_per_seed(tokens: Tensor, seed: Tensor) -> int:
    return math.prod(tokens.shape[seed.ndim :])


def toss(call: Call) -> list[Tensor]:
    program, (setting, step), rank = call.program, call.numbers, call.operands[0].ndim
    tokens, seed, to_source, to_data, source, mask = [
        None if x is None else aligned(x.detach(), rank)
        for x in with_absent(call.operands, program.present())
    ]
    assert tokens is not None
    assert seed is not None
    assert to_source is not None
    shape, dtype = tokens.shape[call.operands[1].ndim :], widest_dtype(tokens)
    index = torch.arange(math.prod(shape), device=tokens.device).view(shape).expand(tokens.shape)
    counter = [index & _WORD, index >> 32, 0 * index + step, 0 * index + _TOKEN_STREAM]
    words = philox(counter, [seed & _WORD, (seed >> 32) & _WORD])
    coin, uniform = [
        (((high << 21) | (low >> 11)).to(dtype) * 2.0**-53).clamp_max(
            1 - torch.finfo(dtype).eps / 2
        )
        for high, low in (words[:2], words[2:])
    ]

    selected = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
    wrong = tokens < 0
    if program.source == "uniform" and step == 0:  # later steps hold the model's own draws
        wrong = wrong | (tokens >= setting)
    refuse_tokens("x0" if program.marks else "x1", tokens, selected & wrong, setting)
    returns = selected & (coin < to_source)
    origin = (uniform * setting).long() if program.source == "uniform" else source
    moved = torch.where(returns, setting if origin is None else origin, tokens)
    if to_data is None:
        return [moved]
    jumps = selected & ~returns & (coin < to_source.to(dtype) + to_data)
    if program.source == "masked":
        jumps = jumps & (tokens == setting)
    return [moved, uniform.where(jumps, -1)]
