"""Weighted, masked regression losses. The target, the error and the reduction are one pass."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import (
    arithmetic_dtype,
    as_coefficient,
    as_mask,
    as_operand,
    check_choice,
    check_data,
    check_data_like,
    check_number,
    leading_tensor,
)
from fmkernels.noise import Noise
from fmkernels.ops import Coefficient, Form
from fmkernels.path_point import compared_as, path_point
from fmkernels.paths import LINEAR, Path, Schedule
from fmkernels.predictions import PREDICTIONS
from fmkernels.weightings import MinSNRWeighting, Weighting

REDUCTIONS = ("mean", "sum", "sample", "none")


@dataclass(frozen=True, eq=False)
class PseudoHuber:
    """The penalty 2c (√(d² + c²) − c): d² for small errors and 2c |d| for large ones.

    `c` is a positive number, or a tensor along the leading axes.
    """

    c: float | Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.c, Tensor):
            check_number("c", self.c, above=0)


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
    lowered = lower_cfm_loss(
        pred,
        x0,
        x1,
        t,
        path,
        noise,
        None,
        None,
        predict,
        space,
        floor,
        weight,
        mask,
        reduction,
        penalty,
    )
    return run_loss(lowered, mask, reduction, denominator)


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
    lowered = _lower_regression_loss(pred, target, weight, mask, reduction, penalty)
    return run_loss(lowered, mask, reduction, denominator)


@ops.memoized
def lower_cfm_loss(
    pred: Tensor,
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    path: Path,
    noise: Tensor | Noise | None,
    schedule: Schedule | None,
    kept_target: Tensor | None,
    predict: str,
    space: str | None,
    floor: float,
    weight: float | Tensor | Weighting | None,
    mask: Tensor | None,
    reduction: str,
    penalty: str | PseudoHuber,
) -> ops.Lowered:
    check_choice("predict", predict, PREDICTIONS)
    space = predict if space is None else space
    check_choice("space", space, PREDICTIONS)
    check_number("floor", floor, 0)
    point = path_point(x0, x1, t, path, noise, schedule)
    check_data_like("pred", pred, "x1", x1)
    if isinstance(weight, MinSNRWeighting) and penalty == "squared" and not floor:
        space = compared_as(predict)  # the same loss in every space, and in this one without poles
    if isinstance(weight, Weighting):
        scale = weight.weight(path.noise_level(point.time), point.schedule, space)
    else:
        scale = _as_weight(weight, x1)
    residual = point.error(pred, predict, space, floor, kept_target)
    call, operands = _lower_loss(pred, residual, scale, mask, reduction, penalty, x1.dtype)
    # At most one tensor of this size is held for the backward pass.
    call.may_hold_gradient = call.may_hold_gradient and kept_target is None
    return call, operands


@ops.memoized
def _lower_regression_loss(
    pred: Tensor,
    target: Tensor,
    weight: float | Tensor | None,
    mask: Tensor | None,
    reduction: str,
    penalty: str | PseudoHuber,
) -> ops.Lowered:
    check_data("pred", pred)
    check_data_like("target", target, "pred", pred)
    residual = ((1.0, pred), (-1.0, target))
    return _lower_loss(
        pred, residual, _as_weight(weight, pred), mask, reduction, penalty, target.dtype
    )


def _lower_loss(
    pred: Tensor,
    residual: Form,
    weight: Coefficient,
    mask: Tensor | None,
    reduction: str,
    penalty: str | PseudoHuber,
    data_dtype: torch.dtype,
) -> ops.Lowered:
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "sample" and pred.ndim == 0:
        raise ValueError('reduction "sample" needs a batch axis, but pred is a scalar')
    forms: list[Form] = [
        residual,
        () if not isinstance(weight, ops.Affine) and weight == 1 else ((weight, None),),
        () if mask is None else ((1.0, as_mask(mask, pred)),),
    ]
    if isinstance(penalty, PseudoHuber):
        formula = "huber"
        forms.append(((as_coefficient("c", penalty.c, pred), None),))
    elif penalty in ("squared", "absolute"):
        formula = penalty
    else:
        raise ValueError(f"penalty must be squared, absolute or PseudoHuber(c); got {penalty!r}")

    dtype = torch.float64 if pred.dtype is torch.float64 else arithmetic_dtype(data_dtype)
    if reduction == "none":
        return ops.lower(formula, pred, forms, ops.stored(0, dtype))
    keep = 1 if reduction == "sample" else 0
    divisor = 1 if reduction == "sum" else _size_from(pred, keep)
    call, operands = ops.lower(formula, pred, forms, ops.summed(0, dtype), keep, divisor)
    call.may_hold_gradient = keep == 0 and ops.runs_on_host(pred)
    return call, operands


def run_loss(
    lowered: ops.Lowered, mask: Tensor | None, reduction: str, denominator: float | Tensor | None
) -> Tensor:
    """Runs a loss, whose mean divides by the number of elements unless told otherwise here."""
    call, operands = lowered
    if denominator is not None:
        divisor, count = 1, _as_denominator(denominator, reduction, operands[0])
    elif mask is not None and reduction in ("mean", "sample"):
        # The mask is counted as it is stored; broadcasting repeats each entry equally often.
        divisor = max(_size_from(operands[0], call.keep) // _size_from(mask, call.keep), 1)
        (count,) = ops.run(*_lower_count(as_mask(mask, operands[0]), call.keep, call.dtype(0)))
    else:
        return ops.run(call, operands)[0]
    if isinstance(count, Tensor) and not (count.ndim == 0 and ops.is_readable(count)):
        (total,) = ops.run(call.with_divisor(divisor), operands)
        return total / count.where(count != 0, 1).to(total.dtype)
    return ops.run(call.with_divisor(divisor * (float(count) or 1)), operands)[0]


@ops.memoized
def _lower_count(mask: Tensor, keep: int, dtype: torch.dtype) -> ops.Lowered:
    return ops.lower("combine", mask, [[(1.0, mask)]], ops.summed(0, dtype), min(keep, mask.ndim))


def _size_from(tensor: Tensor, axis: int) -> int:
    return max(math.prod(tensor.shape[axis:]), 1)


def _as_weight(weight: Any, like: Tensor) -> Coefficient:
    if weight is None:
        return 1.0
    if isinstance(weight, Weighting):
        raise TypeError("weight cannot be a weighting here, as there is no t; pass a tensor")
    if isinstance(weight, Tensor):
        return ops.Affine(as_operand("weight", weight, like))
    return as_coefficient("weight", weight, like)


def _as_denominator(denominator: Any, reduction: str, like: Tensor) -> float | Tensor:
    if reduction != "mean":
        raise ValueError(f'denominator goes with reduction "mean", not {reduction!r}')
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator, 0)
        count = as_coefficient("denominator", denominator, like)
        return count.tensor() if isinstance(count, ops.Affine) else count
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, got shape {list(denominator.shape)}")
    return leading_tensor("denominator", denominator.reshape(()), like)
