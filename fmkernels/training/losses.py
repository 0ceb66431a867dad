"""Weighted, masked regression losses. The target, the error and the reduction are one pass."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import VALUE, Output, aligned
from fmkernels._kernels.elementwise import combine, evaluate
from fmkernels._runtime.context import is_readable, needs_gradient
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import before_torch_ops, read_number, record_type
from fmkernels._runtime.sharding import is_sharded
from fmkernels.checks import (
    as_coefficient,
    as_mask,
    as_operand,
    check_choice,
    check_data,
    check_data_like,
    check_number,
    check_values,
    is_host_scalar,
)
from fmkernels.losses import PseudoHuber
from fmkernels.noise import Noise
from fmkernels.paths import LINEAR, Path, Schedule
from fmkernels.predictions import PREDICTIONS
from fmkernels.training.path_point import PathInputs, compared_as, path_point
from fmkernels.weightings import MinSNRWeighting, Weighting

SAMPLE_REDUCTIONS = ("mean", "sum", "sample")
REDUCTIONS = (*SAMPLE_REDUCTIONS, "none")


@record_type
class Scoring(NamedTuple):
    """How errors become a loss; `regression_loss` and `cfm_loss` describe the fields."""

    weight: float | Tensor | Weighting | None
    mask: Tensor | None
    reduction: str
    penalty: str | PseudoHuber
    denominator: float | Tensor | None
    space: str | None = None
    floor: float = 0.0


def cfm_loss(
    pred: Tensor,
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    predict: str = "velocity",
    space: str | None = None,
    weight: float | Tensor | Weighting | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    penalty: str | PseudoHuber = "squared",
    denominator: float | Tensor | None = None,
    floor: float = 0.0,
    noise: Tensor | Noise | None = None,
) -> Tensor:
    """The loss of `pred` against its conditional target, which is never stored.

    Args:
        predict: What `pred` is: "velocity", "data", "noise" or "score".
        space: Which of those the error is measured in; by default `predict`.
        floor: A lower bound on the denominators of the conversion to `space`.
        noise: The noise of a stochastic path, as given to `interpolate`.

    `regression_loss` describes the rest. Here `weight` may also be a weighting of time.
    """
    scoring = Scoring(weight, mask, reduction, penalty, denominator, space, floor)
    return path_loss(pred, PathInputs(x0, x1, t, path, noise), predict, scoring, None)


def regression_loss(
    pred: Tensor,
    target: Tensor,
    *,
    weight: float | Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    penalty: str | PseudoHuber = "squared",
    denominator: float | Tensor | None = None,
) -> Tensor:
    """The reduction of weight · mask · penalty(pred − target), in float32 or float64.

    Args:
        weight: Multiplies the loss. A number, or a tensor along the leading axes.
        mask: Selects, along the leading axes. Where it is zero, loss and gradient are zero, even
            for NaN. Means divide by its sum after broadcasting, and are 0 if that is.
        reduction: "mean", "sum", "sample" (a mean for each index of the first axis) or "none".
        penalty: "squared", "absolute" or `PseudoHuber(c)`.
        denominator: What "mean" divides by instead, such as a count over all ranks.
    """
    return _regression_loss(pred, target, Scoring(weight, mask, reduction, penalty, denominator))


@planned
def path_loss(
    pred: Tensor, inputs: PathInputs, predict: str, scoring: Scoring, kept_target: Tensor | None
) -> Tensor:
    """`kept_target`, if given, holds the target of `compared_as(predict)`."""
    check_choice("predict", predict, PREDICTIONS)
    space = predict if scoring.space is None else scoring.space
    check_choice("space", space, PREDICTIONS)
    check_number("floor", scoring.floor, 0)
    point = path_point(inputs)
    check_data_like("pred", pred, "x1", inputs.x1)
    if scoring.mask is not None and _has_learned_time(inputs):
        point = path_point(_with_safe_times(inputs, point.time, as_mask(scoring.mask, pred)))
    weighting = scoring.weight
    if (
        isinstance(weighting, MinSNRWeighting)
        and scoring.penalty == "squared"
        and not scoring.floor
    ):
        space = compared_as(predict)  # the same loss in every space, and in this one without poles
    weight = weight_at(weighting, inputs.path, point.time, point.schedule, space, inputs.x1)
    residual = point.error(pred, predict, space, scoring.floor, kept_target)
    # At most one tensor of this size is held for the backward pass.
    return reduced(pred, residual, weight, scoring, inputs.x1.dtype, kept_target is not None)


def _has_learned_time(inputs: PathInputs) -> bool:
    """Whether a gradient may go through the path's coefficients."""
    if isinstance(inputs.t, Tensor) and needs_gradient([inputs.t]):
        return True
    return torch.is_grad_enabled() and not inputs.path.takes_numbers


def _with_safe_times(inputs: PathInputs, time: Coefficient, mask: Tensor) -> PathInputs:
    """Moves times that the mask hides away from any pole, where a zero gradient would be NaN."""
    before_torch_ops()
    t = cf.value_of(time)
    rank = max(t.ndim, mask.ndim)
    selected: Any = aligned(mask != 0, rank)
    shape = aligned(t, rank).shape
    for axis in range(rank):
        if shape[axis] == 1:
            selected = selected.any(axis, keepdim=True)
    if is_sharded(selected) and not is_sharded(t):
        selected = selected.full_tensor()
    flag = Affine(selected[(..., *[0] * (rank - t.ndim))])
    (safe,) = combine(t, ([(flag, t), (0.5 - 0.5 * flag, None)], t.dtype))
    return PathInputs(inputs.x0, inputs.x1, safe, inputs.path, inputs.noise)


@planned
def _regression_loss(pred: Tensor, target: Tensor, scoring: Scoring) -> Tensor:
    check_data("pred", pred)
    check_data_like("target", target, "pred", pred)
    residual = ((1.0, pred), (-1.0, target))
    return reduced(pred, residual, as_weight(scoring.weight, pred), scoring, target.dtype, False)


def reduced(
    pred: Tensor,
    residual: Form,
    weight: Coefficient,
    scoring: Scoring,
    data_dtype: torch.dtype,
    frugal: bool,
) -> Tensor:
    reduction, penalty = scoring.reduction, scoring.penalty
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "sample" and pred.ndim == 0:
        raise ValueError('reduction "sample" needs a batch axis, but pred is a scalar')
    mask = None if scoring.mask is None else as_mask(scoring.mask, pred)
    forms: list[Form] = [
        residual,
        () if not isinstance(weight, Affine) and weight == 1 else ((weight, None),),
        () if mask is None else ((1.0, mask),),
        (),
    ]
    dtype = torch.float64 if pred.dtype is torch.float64 else arithmetic_dtype(data_dtype)
    if isinstance(penalty, PseudoHuber):
        # Past this, c² would overflow, and the penalty is the squared error to rounding.
        largest = 1e150 if dtype is torch.float64 else 1e18
        c = cf.at_most(as_coefficient("c", penalty.c, pred), largest)
        formula, forms[-1] = "huber", ((c, None),)
    elif penalty in ("squared", "absolute"):
        formula = penalty
    else:
        raise ValueError(f"penalty must be squared, absolute or PseudoHuber(c); got {penalty!r}")

    keep = 1 if reduction == "sample" else 0
    divisor, count = _divisors(pred, mask, scoring, keep, dtype)
    differentiated = isinstance(count, Affine) and needs_gradient([count.factor])
    if not isinstance(count, Affine):
        divisor = divisor * cf.nonzero(count)
    elif not differentiated:
        forms.append(((cf.reciprocal(cf.nonzero(count)), None),))
    outputs = [Output(VALUE, dtype, reduction != "none")]
    (loss,) = evaluate(Pass(formula, pred, forms, outputs, keep, divisor, (), frugal))
    return loss / cf.value_of(cf.nonzero(count)).to(dtype) if differentiated else loss


def over_samples(each: Tensor, reduction: str) -> Tensor:
    """One of `SAMPLE_REDUCTIONS` of a loss for each sample. The mean of none is 0."""
    if reduction == "sample":
        return each
    return each.sum() / max(len(each), 1) if reduction == "mean" else each.sum()


def _divisors(
    pred: Tensor, mask: Tensor | None, scoring: Scoring, keep: int, dtype: torch.dtype
) -> tuple[Any, Coefficient]:
    """A loss's sum is divided by both. The second may be a tensor, and counts as 1 if it is 0."""
    if scoring.denominator is not None:
        return 1, _as_denominator(scoring.denominator, scoring.reduction, pred)
    if scoring.reduction in ("sum", "none"):
        return 1, 1
    if mask is None:
        return _size_from(pred, keep), 1
    # The mask is counted as it is stored; broadcasting repeats each entry equally often.
    counting = Pass(
        "combine", mask, [[(1.0, mask)]], [Output(0, dtype, True)], min(keep, mask.ndim)
    )
    return max(_size_from(pred, keep) // _size_from(mask, keep), 1), Affine(evaluate(counting)[0])


def _size_from(tensor: Tensor, axis: int) -> int:
    return max(math.prod(tensor.shape[axis:]), 1)


def weight_at(
    weight: Any, path: Path, t: Coefficient, schedule: Schedule, space: str, like: Tensor
) -> Coefficient:
    """`as_weight`, or a weighting's value at this point of the path."""
    if isinstance(weight, Weighting):
        return weight.weight(path.noise_level(t), schedule, space)
    return as_weight(weight, like)


def as_weight(weight: Any, like: Tensor) -> Coefficient:
    if weight is None:
        return 1.0
    if isinstance(weight, Weighting):
        raise TypeError("weight cannot be a weighting here, as there is no t; pass a tensor")
    if not isinstance(weight, Tensor):
        return as_coefficient("weight", weight, like)
    if is_host_scalar(weight, like):
        return read_number(weight)
    return Affine(as_operand("weight", weight, like))


def _as_denominator(denominator: Any, reduction: str, like: Tensor) -> Coefficient:
    if reduction != "mean":
        raise ValueError(f'denominator goes with reduction "mean", not {reduction!r}')
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator, 0)
        return as_coefficient("denominator", denominator, like)
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, got shape {list(denominator.shape)}")
    scalar = denominator.reshape(()) if denominator.ndim else denominator
    if is_readable(scalar, like):
        return _as_denominator(read_number(scalar), reduction, like)
    if scalar.requires_grad and scalar.is_cpu:
        before_torch_ops()
        check_values("denominator", scalar, 0)
    return Affine(as_operand("denominator", scalar, like))
