"""Each token's loss, and its gradient, in plain torch: the specification.

With p the softmax of a row, and m = 1 where x_t ≠ x1, the losses are

    kl              (1 − m) − p(x_t) − m log p(x1)
    masked          −m log p(x1)
    cross_entropy   −log p(x1)

and 0 outside the mask, whatever the row holds. The one number is a token that x_t may hold though
it has no logit, as a mask token past the vocabulary does. Any other token out of range is an
error on the CPU, and elsewhere makes its row's loss NaN.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.program import aligned
from fmkernels._kernels.rows import refuse_rows, refuse_tokens, with_absent
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.precision import arithmetic_dtype

OBJECTIVES = ("kl", "masked", "cross_entropy")  # as in csrc/token_loss/kernel.cpp


class LossProgram(NamedTuple):
    objective: str
    has_mask: bool

    def present(self, later: int) -> list[bool]:
        """The logits, x1, x_t and the mask, and then `later` more arrays."""
        return [True, True, True, self.has_mask, *[True] * later]


class _Rows:
    """Tensors here have the logits' rank."""

    def __init__(self, call: Call, later: int) -> None:
        logits, *small = with_absent(call.operands, call.program.present(later))
        shape, size = (*logits.shape[:-1], 1), logits.shape[-1]
        data, state, mask, *self.later = [
            None if x is None else aligned(x, logits.ndim).expand(shape) for x in small
        ]
        assert data is not None
        assert state is not None
        selected: Any = torch.ones_like(data, dtype=torch.bool) if mask is None else mask
        has_data, has_state = (data >= 0) & (data < size), (state >= 0) & (state < size)
        may_be_state = has_state | ((state >= 0) & (state == call.numbers[0]))
        refuse_tokens("x1", data, selected & ~has_data, size)
        refuse_tokens("x_t", state, selected & ~may_be_state, size)
        self.wrong = selected & ~(has_data & may_be_state)

        objective = call.program.objective
        self.of_data = selected if objective == "cross_entropy" else selected & (state != data)
        self.of_state = selected & has_state if objective == "kl" else torch.zeros_like(selected)
        self.counts = self.of_data | self.of_state
        self.data, self.state = data.clamp(0, size - 1), state.clamp(0, size - 1)
        self.logits = logits.to(arithmetic_dtype(logits.dtype)).where(self.counts, 0)


def losses(call: Call) -> list[Tensor]:
    """The losses; and for the gradient, each row's peak and the log of its weights' sum."""
    rows = _Rows(call, 0)
    refuse_rows(~rows.logits.isfinite().any(-1), "with no finite value")
    peak = rows.logits.detach().amax(-1, keepdim=True)
    shifted = rows.logits - peak
    own = shifted.gather(-1, rows.data)
    # The data's own weight is left out of the sum, where it would swamp the rest as it nears 1.
    others = shifted.exp().scatter(-1, rows.data, 0).sum(-1, keepdim=True)
    log_total = (others + own.expm1()).log1p()
    log_state = shifted.gather(-1, rows.state) - log_total
    of_state = torch.where(rows.of_data, log_state.exp(), log_state.expm1())
    loss = (log_total - own).where(rows.of_data, 0) - of_state.where(rows.of_state, 0)
    loss = (loss - loss.detach().clamp_max(0)).masked_fill(rows.wrong, torch.nan)
    return [x[..., 0] for x in (loss, peak, log_total.detach().where(rows.counts, 0))]


def gradient(call: Call) -> list[Tensor]:
    """Its further operands are the upstream gradient of each loss, and the loss's other outputs."""
    rows = _Rows(call, 3)
    later: list[Any] = rows.later
    upstream, peak, log_total = later
    log_p = rows.logits - peak - log_total
    of_data = rows.of_data.to(log_p.dtype)
    of_state = log_p.gather(-1, rows.state).exp().where(rows.of_state, 0)
    shortfall = log_p.gather(-1, rows.data).expm1()
    at_data = torch.where(
        rows.of_data, shortfall + of_state * (shortfall + 1), of_state * shortfall
    )
    slope = (of_data + of_state) * log_p.exp()
    at_state = torch.where(rows.of_state, of_state * of_state, slope.gather(-1, rows.state))
    slope = upstream * slope.scatter(-1, rows.state, at_state).scatter(-1, rows.data, at_data)
    slope = slope.where(rows.counts, 0).masked_fill(rows.wrong, torch.nan)
    return [slope.to(call.operands[0].dtype)]
