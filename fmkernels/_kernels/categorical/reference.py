"""A token for each row of logits, in plain torch: the specification.

The token is where the running sum of a row's weights passes its uniform times their total. A row
whose uniform is negative is not read, and gives its state, or else −1. So does a row that cannot be
drawn from, except on the CPU, where that is an error.

The numbers are the temperature, top-k or 0, top-p, and a token that is never drawn, or −1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.program import aligned
from fmkernels._kernels.rows import refuse_rows, with_absent
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.precision import arithmetic_dtype

# Both orders match csrc/categorical/kernel.cpp. "weights" reads probabilities, and not logits.
READINGS = ("tempered", "greedy", "weights")
SCORES = ("", "confidence", "margin", "entropy")


class DrawProgram(NamedTuple):
    """A score is higher for a surer row. It is that of the distribution before top-k and top-p."""

    reading: str
    score: str
    has_state: bool
    is_guided: bool

    def present(self) -> list[bool]:
        """The logits, the uniforms, the state, and the unconditional logits with their scale."""
        return [True, True, self.has_state, self.is_guided, self.is_guided]


def draw(call: Call) -> list[Tensor]:
    program, (temperature, top_k, top_p, barred) = call.program, call.numbers
    logits, uniform, state, unconditional, scale = with_absent(call.operands, program.present())
    rank, size, dtype = logits.ndim, logits.shape[-1], arithmetic_dtype(logits.dtype)
    x, uniform = logits.detach().to(dtype), aligned(uniform.detach(), rank)
    if program.is_guided:
        other, excess = (
            unconditional.detach().to(dtype),
            aligned(scale.detach(), rank).to(dtype) - 1,
        )
        x = torch.where(x.isneginf() | other.isneginf(), x, x + excess * (x - other))
    places = torch.arange(size, device=x.device)
    if program.reading == "weights":
        weights = x = x.masked_fill(x < 0, torch.nan).masked_fill(places == barred, 0)
    else:
        x = x.masked_fill(places == barred, -torch.inf)
        x = (x - x.amax(-1, keepdim=True)) * min(1 / temperature, torch.finfo(dtype).max)
        weights = x.exp()
    total = weights.sum(-1, keepdim=True)
    drawable = (total > 0) & total.isfinite()
    refuse_rows((uniform >= 0) & ~drawable, _PROBLEMS[program.reading == "weights"])

    if program.reading == "greedy":
        token = x.argmax(-1, keepdim=True)
    else:
        running = _filtered(weights, top_k, top_p).cumsum(-1, dtype=uniform.dtype)
        mass = uniform * running[..., -1:]
        token = ((running <= mass) & (running < running[..., -1:])).sum(-1, keepdim=True)
    score = torch.zeros_like(total)
    if program.score == "confidence":
        score = weights.gather(-1, token) / total
    elif program.score == "margin":
        score = (1 - torch.nn.functional.pad(weights, (0, 1)).topk(2).values[..., 1:]) / total
    elif program.score == "entropy":
        score = (weights * x).where(weights > 0, 0).sum(-1, keepdim=True) / total - total.log()
    drawn = drawable & (uniform >= 0)
    token = token.where(drawn, -1 if state is None else aligned(state, rank))
    return [token[..., 0], score.where(drawn, -torch.inf)[..., 0]]


_PROBLEMS = (
    "with NaN, +inf or no finite value that may be drawn",
    "of probabilities that are negative, not finite or all 0",
)


def _filtered(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Tokens that tie with the last one to be kept are kept too."""
    if 0 < top_k < weights.shape[-1]:
        weights = weights.where(weights >= weights.topk(top_k).values[..., -1:], 0)
    if top_p < 1:
        falling = weights.sort(descending=True).values
        running = falling.cumsum(-1)
        last = (running < top_p * running[..., -1:]).sum(-1, keepdim=True)
        weights = weights.where(weights >= falling.gather(-1, last), 0)
    return weights
