"""Points on a path, and their regression targets."""

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import check_choice
from fmkernels.noise import Noise
from fmkernels.path_point import path_point
from fmkernels.paths import LINEAR, Path, Schedule
from fmkernels.predictions import PREDICTIONS


def interpolate(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    noise: Tensor | Noise | None = None,
) -> Tensor:
    """x_t = α x1 + β x0 + γ noise, in `x1`'s dtype and memory format.

    `t` is a number or a tensor along the leading axes. Only a stochastic path takes `noise`.
    """
    return ops.run(*lower_interpolation(x0, x1, t, path, noise, None, None, None))[0]


def interpolate_with_target(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    predict: str = "velocity",
    noise: Tensor | Noise | None = None,
) -> tuple[Tensor, Tensor]:
    """x_t and the target of a model that predicts `predict`, from one pass."""
    check_choice("predict", predict, PREDICTIONS)
    x_t, target = ops.run(*lower_interpolation(x0, x1, t, path, noise, None, predict, None))
    return x_t, target


@ops.memoized
def lower_interpolation(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    path: Path,
    noise: Tensor | Noise | None,
    schedule: Schedule | None,
    target_kind: str | None,
    target_dtype: torch.dtype | None,
    dtype: torch.dtype | None = None,
) -> ops.Lowered:
    point = path_point(x0, x1, t, path, noise, schedule)
    outputs = [(point.state(), dtype or x1.dtype)]
    if target_kind is not None:
        outputs.append((point.target(target_kind), target_dtype or x1.dtype))
    return ops.combination(x1, *outputs)
