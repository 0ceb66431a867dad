"""Draws what a batch lacks, and interpolates it: all that happens before the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import combination, evaluate, is_worth_storing
from fmkernels._runtime.context import is_recording, runs_on_host
from fmkernels._runtime.draws import first_of
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import before_torch_ops
from fmkernels._runtime.sharding import is_sharded
from fmkernels.checks import check_choice, check_data
from fmkernels.couplings import AnyCoupling, paired_source
from fmkernels.noise import Noise, check_source, draw_seed
from fmkernels.paths import Path, Schedule, check_path
from fmkernels.predictions import PREDICTIONS
from fmkernels.times import TimeSampler, Uniform, UniformOfSeeds
from fmkernels.training.path_point import PathInputs, PathPoint, compared_as, path_point

UNIFORM, _UNIFORM_OF_SEEDS = Uniform(), UniformOfSeeds()


@planned
def draw_batch(
    given: Any, predict: str, coupling: AnyCoupling | None, generator: torch.Generator | None
) -> tuple[Tensor, Tensor, PathInputs, Tensor | None]:
    """x_t, the model's times, and the inputs and the kept target of the loss."""
    x0, x1, t, path, noise = given
    check_data("x1", x1)
    check_path(path)
    check_choice("predict", predict, PREDICTIONS)
    sampler: TimeSampler | None = None
    if t is None and x0 is None and generator is None and _counts_launches(x1):
        sampler = _UNIFORM_OF_SEEDS
        t = sampler.draw(x1, path, predict, None)
        x0 = Noise(first_of(t), x1.shape, x1.dtype)
    elif t is None or isinstance(t, TimeSampler):
        sampler = t or UNIFORM
        t = sampler.draw(x1, path, predict, generator)
    else:
        t = as_batch_times(t, x1)
    if x0 is None:
        x0 = Noise(draw_seed(x1, generator), x1.shape, x1.dtype)
    if coupling is not None:
        refuse_score("predict", predict, path)
        before_torch_ops()
        check_source("x0", x0, "x1", x1)
        points = x0.materialize(arithmetic_dtype(x1.dtype)) if isinstance(x0, Noise) else x0
        x0 = paired_source(coupling, points, x1, generator)
    if noise is None and path.is_stochastic:
        noise = Noise(draw_seed(x1, generator), x1.shape, x1.dtype)

    inputs = PathInputs(x0, x1, t, path, noise)
    x_t, model_time, time, schedule, kept_target = _interpolate(inputs, sampler, predict)
    inputs = PathInputs(x0, x1, t if time is None else time, path, noise, schedule)
    return x_t, model_time, inputs, kept_target


def _counts_launches(x1: Tensor) -> bool:
    """Whether a draw costs a launch, so that the times and the seed had better share one."""
    return not (runs_on_host(x1) or is_sharded(x1)) and x1.ndim > 0 and x1.shape[0] > 0


@planned
def _interpolate(
    inputs: PathInputs, sampler: TimeSampler | None, predict: str
) -> tuple[Tensor, Tensor, Tensor | None, Schedule | None, Tensor | None]:
    """x_t, the model's times, and what the loss should reuse of the times, schedule and target.

    With a sampler, `inputs.t` holds its draws.
    """
    x1, path = inputs.x1, inputs.path
    t: Any = inputs.t
    drawn, time, stored = None, None, []
    if sampler is not None and is_recording():
        drawn = sampler.times(t, path, predict)
        stored = [] if cf.is_itself(drawn, t) else [Stored(drawn, torch.float32, t.shape)]
    elif sampler is not None:
        time = t = sampler.stored_times(t, path, predict)
    point = path_point(PathInputs(inputs.x0, x1, t, path, inputs.noise), drawn)

    outputs = [(point.state(), x1.dtype)]
    target = point.target(compared_as(predict))
    # A gradient that went back through a kept target would not see the loss's mask.
    keeps_target = is_worth_storing(target, x1) and not _is_learned(point)
    if keeps_target:
        outputs.append((target, torch.float32))
    stored.append(Stored(point.time, arithmetic_dtype(x1.dtype), model_time_shape(t, x1)))
    x_t, *others, model_time = evaluate(combination(x1, outputs, stored))
    return (
        x_t,
        model_time,
        others[-1] if len(stored) == 2 else time,
        None if is_recording() or path.is_affine else point.schedule,
        others[0] if keeps_target else None,
    )


def refuse_score(name: str, kind: str | None, path: Path) -> None:
    """A stochastic path's score comes from its own noise term, which no coupling touches."""
    if kind == "score" and not path.is_stochastic:
        raise ValueError(
            f'{name}="score" is wrong under a coupling: the score is −x0/β only while x0 is '
            "independent of x1"
        )


def _is_learned(point: PathPoint) -> bool:
    parts = [part for term in point.state() for part in term]
    values = [part.factor if isinstance(part, Affine) else part for part in parts]
    return any([isinstance(x, Tensor) and x.requires_grad for x in values])  # noqa: C419


def as_batch_times(t: Any, x1: Tensor) -> Any:
    """`[B, 1, ...]` as `[B]`."""
    if isinstance(t, Tensor) and 1 < t.ndim == x1.ndim and t.numel() == t.shape[0] == x1.shape[0]:
        return t.flatten()
    return t


def model_time_shape(t: float | Tensor, x1: Tensor) -> Sequence[int]:
    if isinstance(t, Tensor) and (t.numel() != 1 or t.ndim == 2 < x1.ndim):
        return t.shape
    return x1.shape[:1]
