"""Weighted, masked regression losses. The target, the error and the reduction are one pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import (
    as_coefficient,
    check_choice,
    check_data,
    check_data_like,
    check_number,
    leading_tensor,
)
from fmkernels.interpolation import checked_schedule
from fmkernels.noise import Noise
from fmkernels.ops import Coefficient, Form
from fmkernels.paths import LINEAR, Path, Schedule, as_time
from fmkernels.predictions import PREDICTIONS, residual_form
from fmkernels.weightings import Weighting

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
    check_choice("predict", predict, PREDICTIONS)
    schedule, z = checked_schedule(x0, x1, t, path, noise)
    point = PathPoint(x0, x1, z, path, as_time(path, t, x1), schedule, predict)
    return point.loss(pred, space, weight, mask, reduction, penalty, denominator, floor)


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
    check_data("pred", pred)
    check_data_like("target", target, "pred", pred)
    residual = ((1.0, pred), (-1.0, target))
    scale = None if weight is None else _as_weight(weight, pred)
    return _reduce(pred, residual, scale, mask, reduction, penalty, denominator)


@dataclass(slots=True)
class PathPoint:
    """Checked end points, noise and time: all that a target depends on."""

    x0: Tensor | Noise
    x1: Tensor
    z: Tensor | Noise | None
    path: Path
    time: Coefficient
    schedule: Schedule
    predict: str

    def loss(
        self,
        pred: Tensor,
        space: str | None,
        weight: float | Tensor | Weighting | None,
        mask: Tensor | None,
        reduction: str,
        penalty: str | PseudoHuber,
        denominator: float | Tensor | None,
        floor: float,
    ) -> Tensor:
        x1, schedule = self.x1, self.schedule
        check_data_like("pred", pred, "x1", x1)
        if space is None:
            space = self.predict
        else:
            check_choice("space", space, PREDICTIONS)
        if floor != 0:
            check_number("floor", floor, 0)
        if weight is None:
            scale = None
        elif isinstance(weight, Weighting):
            scale = weight.weight(self.path.noise_level(self.time), schedule, space)
        else:
            scale = _as_weight(weight, x1)
        residual = residual_form(pred, self.predict, space, schedule, self.x0, x1, self.z, floor)
        wide = x1.dtype is torch.float64
        return _reduce(pred, residual, scale, mask, reduction, penalty, denominator, wide)


def _reduce(
    pred: Tensor,
    residual: Form,
    weight: Coefficient | None,
    mask: Tensor | None,
    reduction: str,
    penalty: str | PseudoHuber,
    denominator: float | Tensor | None,
    wide: bool = False,
) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "sample" and pred.ndim == 0:
        raise ValueError('reduction "sample" needs a batch axis, but pred is a scalar')
    forms: list[Form] = [residual, () if weight is None else ((weight, None),)]
    if mask is not None:
        mask = _as_mask(mask, pred)
    forms.append(() if mask is None else ((1.0, mask),))
    if isinstance(penalty, PseudoHuber):
        formula = "huber"
        forms.append(((as_coefficient("c", penalty.c, pred), None),))
    elif penalty in ("squared", "absolute"):
        formula = penalty
    else:
        raise ValueError(f"penalty must be squared, absolute or PseudoHuber(c); got {penalty!r}")
    if denominator is not None:
        denominator = _as_denominator(denominator, reduction, pred)
    for _, source in residual:
        wide = wide or (isinstance(source, Tensor) and source.dtype is torch.float64)
    dtype = torch.float64 if wide else torch.float32

    if reduction == "none":
        return ops.evaluate(formula, pred, forms, ops.stored(0, dtype))[0]
    keep = 1 if reduction == "sample" else 0
    divisor, count = _divisors(pred, mask, reduction, denominator, keep, dtype)
    if count is not None and count.ndim == 0 and ops.is_readable(count):
        divisor, count = divisor * (count.item() or 1), None
    (loss,) = ops.evaluate(formula, pred, forms, ops.summed(0, dtype), keep, divisor)
    return loss if count is None else loss / count.where(count != 0, 1).to(dtype)


def _divisors(
    pred: Tensor,
    mask: Tensor | None,
    reduction: str,
    denominator: float | Tensor | None,
    keep: int,
    dtype: torch.dtype,
) -> tuple[float, Tensor | None]:
    """What a sum is divided by, as a number that is never zero and an optional tensor."""
    if reduction == "sum":
        return 1, None
    if denominator is not None:
        return (1, denominator) if isinstance(denominator, Tensor) else (denominator or 1, None)
    elements = _size_from(pred, keep)
    if mask is None:
        return elements, None
    # The mask is counted as it is stored; broadcasting repeats each entry equally often.
    (count,) = ops.evaluate("combine", mask, [[(1.0, mask)]], ops.summed(0, dtype), min(keep, mask.ndim))
    return max(elements // _size_from(mask, keep), 1), count


def _size_from(tensor: Tensor, axis: int) -> int:
    return max(tensor.shape[axis:].numel() if axis else tensor.numel(), 1)


def _as_weight(weight: Any, like: Tensor) -> Coefficient:
    if isinstance(weight, Weighting):
        raise TypeError("weight cannot be a weighting here, as there is no t; pass a tensor")
    if isinstance(weight, Tensor):
        return ops.Affine(_as_operand("weight", weight, like))
    return as_coefficient("weight", weight, like)


def _as_mask(mask: Any, like: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    return _as_operand("mask", mask, like)


def _as_operand(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """Boolean and floating tensors are read in place; integers are converted."""
    if tensor.is_floating_point() or tensor.is_complex():
        check_data(name, tensor)
    elif tensor.dtype is not torch.bool:
        tensor = tensor.float()
    return leading_tensor(name, tensor, like)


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
