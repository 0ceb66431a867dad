"""Losses over the vocabulary. No tensor of the logits' size is made, except their gradient."""

from typing import Any

import torch
from torch import Tensor

from fmkernels._kernels.projection import projected_losses
from fmkernels._kernels.token_loss import Targets, token_losses
from fmkernels._kernels.token_loss.reference import OBJECTIVES
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.torch_private import is_transformed
from fmkernels.checks import check_choice, check_matches
from fmkernels.discrete.logits import Logits, Projection, checked_logits
from fmkernels.discrete.sources import as_selection, as_tokens, mixing
from fmkernels.paths import LINEAR, Path, as_time
from fmkernels.training.losses import Scoring, as_weight, reduced
from fmkernels.weightings import Weighting


def loss(
    logits: Logits,
    x1: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    *,
    objective: str = "kl",
    path: Path = LINEAR,
    mask: Tensor | None = None,
    weight: float | Tensor | Weighting | None = None,
    reduction: str = "mean",
    denominator: float | Tensor | None = None,
) -> Tensor:
    """The loss of a model's `logits` for the data `x1`, in float32 or float64.

    With p the softmax of a row, a = κ̇/(1 − κ), and m = 1 where x_t ≠ x1, a token's loss is

        "kl"             a [(1 − m) − p(x_t) − m log p(x1)]
        "masked"         −a m log p(x1)
        "cross_entropy"  −log p(x1)

    Args:
        logits: `[B, ..., V]` with any strides, or a `Projection`.
        mask: Selects tokens, along the leading axes. Others may hold anything, as may their logits.
            A mean is over all selected tokens.

    `fmkernels.regression_loss` describes the rest.
    """
    x1, x_t = as_tokens("x1", x1), as_tokens("x_t", x_t)
    check_matches("x_t", x_t, "x1", x1)
    mask, logits = as_selection(mask, x1), checked_logits("logits", logits, x1)
    # Only "kl" reads the state's logit. For the others, a mask token may follow the vocabulary.
    targets = Targets(x1, x_t, mask, objective, -1 if objective == "kl" else logits.shape[-1])
    return scored(
        logits, targets, t, path, Scoring(weight, mask, reduction, "absolute", denominator)
    )


def scored(
    logits: Any, targets: Targets, t: float | Tensor, path: Path, scoring: Scoring
) -> Tensor:
    """A token's loss is never negative, so the penalty in `scoring` is the absolute value."""
    check_choice("objective", targets.objective, OBJECTIVES)
    if not isinstance(logits, Projection):
        return _of_logits(logits, targets, t, path, scoring)
    if is_transformed():
        return _of_logits(logits.materialize(), targets, t, path, scoring)
    dtype, objective = logits.dtype, targets.objective
    ones = torch.ones_like(targets.x1, dtype=arithmetic_dtype(dtype))
    with torch.no_grad():
        _weighted(ones, objective, t, path, scoring)  # which refuses bad arguments before the sweep
        shares = None
        if scoring.reduction in ("mean", "sum"):
            each = Scoring(scoring.weight, scoring.mask, "none", "absolute", None)
            shares = _weighted(ones, objective, t, path, each)
    losses = projected_losses(logits, dtype, targets, shares)
    return _weighted(losses, objective, t, path, scoring)


@planned
def _of_logits(
    logits: Tensor, targets: Targets, t: float | Tensor, path: Path, scoring: Scoring
) -> Tensor:
    return _weighted(token_losses(logits, targets)[0], targets.objective, t, path, scoring)


@planned
def _weighted(
    losses: Tensor, objective: str, t: float | Tensor, path: Path, scoring: Scoring
) -> Tensor:
    time = as_time(path, t, losses)
    now, weight = mixing(path, time), scoring.weight
    if isinstance(weight, Weighting):
        gain = weight.weight(path.noise_level(time), now.schedule, "data")
    else:
        gain = as_weight(weight, losses)
    gain = gain if objective == "cross_entropy" else gain * now.rate
    return reduced(losses, [(1.0, losses)], gain, scoring, losses.dtype, False)
