"""The training interface: one object binds path, time and noise for both passes."""

from __future__ import annotations

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import arithmetic_dtype, check_choice, check_data
from fmkernels.interpolation import path_noise
from fmkernels.losses import PathPoint, PseudoHuber
from fmkernels.noise import Noise, check_source, make_seed
from fmkernels.ops import Affine, Coefficient
from fmkernels.paths import LINEAR, Path, as_time, check_path
from fmkernels.predictions import PREDICTIONS, state_form, target_form
from fmkernels.times import TimeSampler, Uniform
from fmkernels.weightings import Weighting

_UNIFORM = Uniform()


class PathSample:
    """A batch on its way from noise to data. Make one with `sample_path`.

    Attributes:
        x_t: The model's input, in `x1`'s dtype and memory format.
        t: Its times: `[B]`, or as given where they vary within a sample.
    """

    __slots__ = ("_point", "_versions", "t", "x_t")

    def __init__(self, x_t: Tensor, t: Tensor, point: PathPoint) -> None:
        self.x_t = x_t
        self.t = t
        self._point = point
        self._versions = _versions(point)

    @property
    def x0(self) -> Tensor | Noise:
        """The source, in the order in which it is paired with the data."""
        return self._point.x0

    def target(self) -> Tensor:
        """What the model should predict, in `x1`'s dtype. `loss` does not need it."""
        p = self._unchanged_point()
        return ops.combine(p.x1, target_form(p.predict, p.schedule, p.x0, p.x1, p.z))

    def loss(
        self,
        pred: Tensor,
        *,
        space: str | None = None,
        weight: float | Tensor | Weighting | None = None,
        mask: Tensor | None = None,
        reduction: str = "mean",
        penalty: str | PseudoHuber = "squared",
        denominator: float | Tensor | None = None,
        floor: float = 0.0,
    ) -> Tensor:
        """The loss of `pred` against the unrounded target; `cfm_loss` describes the arguments."""
        point = self._unchanged_point()
        return point.loss(pred, space, weight, mask, reduction, penalty, denominator, floor)

    def _unchanged_point(self) -> PathPoint:
        if self._versions and self._versions != _versions(self._point):
            raise RuntimeError(
                "x0, x1, t or noise was modified in place after sample_path, "
                "so the target would not match x_t; modify a copy instead"
            )
        return self._point


def sample_path(
    x1: Tensor,
    *,
    x0: Tensor | Noise | None = None,
    t: float | Tensor | TimeSampler | None = None,
    path: Path = LINEAR,
    predict: str = "velocity",
    noise: Tensor | Noise | None = None,
    generator: torch.Generator | None = None,
) -> PathSample:
    """Draws times and noise, and interpolates the data `x1`, in one pass.

    Args:
        x0: The source; by default fresh standard normal noise, which is never stored.
        t: Times along the leading axes, or a time sampler; by default `Uniform()`.
        predict: What the model predicts: "velocity", "data", "noise" or "score".
        noise: The noise term of a stochastic path; by default drawn as `x0` is.
        generator: For whatever is drawn; by default torch's own.
    """
    check_data("x1", x1)
    check_path(path)
    check_choice("predict", predict, PREDICTIONS)
    if x0 is not None:
        check_source("x0", x0, "x1", x1)
    z = path_noise(path, noise, x1)

    if t is None or isinstance(t, TimeSampler):
        model_t = (t or _UNIFORM).draw(x1, path, predict, generator)
        if x1.dtype is torch.float64:
            model_t = model_t.double()
        time: Coefficient = Affine(model_t)
        if model_t.ndim == 0:
            model_t = _model_time(time, x1)
    else:
        time = as_time(path, t, x1)
        model_t = _model_time(time, x1)
    if x0 is None:
        x0 = Noise(make_seed(x1.device, None, generator), x1.shape, x1.dtype)
    if z is None and path.is_stochastic:
        z = Noise(make_seed(x1.device, None, generator), x1.shape, x1.dtype)

    schedule = path.schedule(time)
    x_t = ops.combine(x1, state_form(schedule, x0, x1, z))
    return PathSample(x_t, model_t, PathPoint(x0, x1, z, path, time, schedule, predict))


def _model_time(time: Coefficient, x1: Tensor) -> Tensor:
    dtype, batch = arithmetic_dtype(x1.dtype), x1.shape[:1]
    if not isinstance(time, Affine):
        return x1.new_full(batch, time, dtype=dtype)
    t = time.factor if time.factor.dtype is dtype else time.factor.to(dtype)
    if t.shape == batch or t.shape[1:].numel() != 1:
        return t
    return t.reshape(t.shape[:1]).expand(batch).contiguous()


def _versions(point: PathPoint) -> list[int]:
    """The target is computed later than x_t, so edits to their inputs in between must be noticed."""
    if torch.compiler.is_compiling():
        return []
    t = point.time.factor if isinstance(point.time, Affine) else None
    return [
        tensor._version
        for tensor in (point.x0, point.x1, point.z, t)
        if isinstance(tensor, Tensor) and not tensor.is_inference()
    ]
