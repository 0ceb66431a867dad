"""Points on a path, and their regression targets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.plans import planned
from fmkernels.checks import check_choice
from fmkernels.manifolds.base import MANIFOLD_PREDICTIONS, Manifold
from fmkernels.noise import Noise
from fmkernels.paths import LINEAR, Path
from fmkernels.predictions import PREDICTIONS
from fmkernels.training.geodesics import on_geodesic
from fmkernels.training.path_point import PathInputs, path_point


def interpolate(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    noise: Tensor | Noise | None = None,
    manifold: Manifold | None = None,
) -> Tensor:
    """x_t = α x1 + β x0 + γ noise, in `x1`'s dtype and memory format.

    `t` is a number or a tensor along the leading axes. Only a stochastic path takes `noise`.
    On a `manifold` it is exp(x0, α log(x0, x1)), and a `Noise` as `x0` stands for uniform points.
    """
    if manifold is not None:
        return on_geodesic(manifold, PathInputs(x0, x1, t, path, noise), None)[0]
    return interpolated(PathInputs(x0, x1, t, path, noise), None, None)[0]


def interpolate_with_target(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    predict: str = "velocity",
    noise: Tensor | Noise | None = None,
    manifold: Manifold | None = None,
) -> tuple[Tensor, Tensor]:
    """x_t and the target of a model that predicts `predict`, from one pass."""
    check_choice("predict", predict, PREDICTIONS if manifold is None else MANIFOLD_PREDICTIONS)
    if manifold is not None:
        x_t, velocity = on_geodesic(manifold, PathInputs(x0, x1, t, path, noise), None)
        return x_t, velocity if predict == "velocity" else x1.clone()
    x_t, target = interpolated(PathInputs(x0, x1, t, path, noise), predict, None)
    return x_t, target


@planned
def interpolated(
    inputs: PathInputs, predict: str | None, dtype: torch.dtype | None
) -> Sequence[Tensor]:
    """x_t, and the target of `predict` unless that is None; by default in `x1`'s dtype."""
    point = path_point(inputs)
    forms = [point.state()] if predict is None else [point.state(), point.target(predict)]
    return combine(point.x1, *[(form, dtype or point.x1.dtype) for form in forms])
