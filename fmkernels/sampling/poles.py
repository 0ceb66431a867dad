"""Finds where the model must not be called: at a pole, or so near one that it acts as one.

A prediction's conversion to the drift may have a gain without bound at an end of the path, and so
may the path's own velocity. A gain of 1e5 multiplies a model's error by 1e5. What counts is the
gain times the step's length, so a step's end is judged against the same step's middle.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._forms.program import broadcast_shape
from fmkernels._kernels.elementwise import store
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.plans import planned
from fmkernels.paths import Schedule
from fmkernels.predictions import conversion
from fmkernels.sampling.diffusion import STEPWISE
from fmkernels.sampling.field import Field

# For a gain of 1 / distance, this flags an end that is within a quarter of a step of the pole.
_MOST_GAIN_OVER_MIDDLE = 3.0
# Gains that cancel within a step do harm only through rounding.
_ROUNDING = 1e-6
_UNBOUNDED = 1e18
# What a data prediction's error may gain through the score in a step, unless the velocity has more.
_MOST_SCORE_GAIN = 0.25
# At this gain a single step means nothing, whatever its length.
POLE = 1e6

# An adaptive solver stays this far from a pole. Where the gain has a finite integral, it goes on
# until what is left of that is negligible, or as far as a float32 t can.
_MARGIN, _NEGLIGIBLE = 1e-3, 1e-4
_NEAREST = {0.0: 1e-30, 1.0: 1e-6}


def may_have_poles(field: Field) -> bool:
    return field.uses_schedule or not field.path.has_finite_velocity


def gain(field: Field, t: Coefficient, like: Tensor) -> Coefficient:
    """How strongly the drift at `t` answers to the model's output, the state and the data."""
    s = field.schedule(t, like)

    def size(source: str, to: str) -> Coefficient:
        of_output, of_state = conversion(source, to, s)
        return _bounded(of_output) + _bounded(of_state)

    total = 1.0 + _bounded(s.alpha_dot) + size(field.predict, "velocity")
    if field.diffusion is not None and not isinstance(field.diffusion, STEPWISE):
        total = total + 0.5 * _bounded(field.variance(t, like, s)) * size(field.predict, "score")
    for kind in (field.predict, *field.kinds):
        weight = field.is_noisy(like) if kind == "score" and field.diffusion is not None else 1.0
        total = total + _ROUNDING * weight * (size(field.space, kind) + size(field.predict, kind))
    return total + _ROUNDING * size(field.predict, field.space)


def _bounded(x: Coefficient) -> Coefficient:
    """|x|, or a large number for infinity, and for NaN, which is infinity times zero."""
    size = cf.absolute(x)
    return cf.select(cf.less(size, _UNBOUNDED), size, _UNBOUNDED)


def pole_flags(field: Field, times: Sequence[Any], like: Tensor) -> Sequence[Sequence[Any]]:
    """For each step, whether its start and whether its end is near a pole.

    These are booleans, or tensors where finding out would wait for the device.
    """
    if not may_have_poles(field):
        return [(False, False)] * (len(times) - 1)
    on_device = isinstance(times[0], Tensor)
    varies = callable(field.diffusion) or isinstance(field.diffusion, Tensor)
    if varies or (field.path.takes_numbers and not on_device):
        return [
            [_if_readable(flag, like) for flag in near_poles(field, start, end, like)]
            if on_device or min(start, end, 1 - start, 1 - end) < abs(end - start)
            else (False, False)
            for start, end in zip(times[:-1], times[1:])  # noqa: RUF007  (Dynamo lacks pairwise)
        ]
    if on_device:
        grid = torch.stack(list(times)).detach()
    else:  # a caller's own schedule takes tensors, and each call of it is slow
        grid = torch.stack([like.new_full((), t, dtype=field.exact_dtype) for t in times])
    with torch.no_grad():
        columns = near_poles(field, grid[:-1], grid[1:], grid[1:])
    return list(zip(*[x.bool().tolist() if is_readable(x, like) else x.unbind() for x in columns]))


def _if_readable(flag: Any, like: Tensor) -> Any:
    if not isinstance(flag, Tensor):
        return flag
    return bool(flag) if flag.ndim == 0 and is_readable(flag.detach(), like) else flag.detach()


@planned
def near_poles(field: Field, start: Any, end: Any, like: Tensor) -> Sequence[Any]:
    ends = cf.coefficient_of(start), cf.coefficient_of(end)
    most = _MOST_GAIN_OVER_MIDDLE * gain(field, 0.5 * ends[0] + 0.5 * ends[1], like)
    # Poles lie at the ends of a path, so a gain that is steep further in than a step is no pole.
    length = cf.absolute(ends[1] - ends[0])
    flags = [
        cf.less(most, gain(field, t, like)) * cf.less(0.5 - cf.absolute(t - 0.5), length)
        for t in ends
    ]
    if not isinstance(flags[0], Affine) and not isinstance(flags[1], Affine):
        return bool(flags[0]), bool(flags[1])
    shape = broadcast_shape([flag.factor.shape for flag in flags if isinstance(flag, Affine)])
    return store(like, *[Stored(flag, torch.float32, shape) for flag in flags])


def step_variance(
    field: Field, t: Coefficient, size: Coefficient, like: Tensor, schedule: Schedule | None
) -> Coefficient:
    """σ² at `t` in a step of this size.

    The score of a data prediction has a double pole, under which a model's error would grow with
    the number of steps. Every σ keeps the marginals, so there σ gives way.
    """
    s = schedule or field.schedule(t, like)
    variance = field.variance(t, like, s)
    if field.predict != "data":
        return variance
    of_velocity, of_score = (
        cf.absolute(conversion("data", to, s)[0]) for to in ("velocity", "score")
    )
    allowed = cf.at_least(of_velocity, cf.divide(_MOST_SCORE_GAIN, cf.absolute(size)))
    return cf.at_most(2.0 * cf.divide(allowed, cf.at_least(of_score, 1e-6)), variance)


def safe_times(field: Field, like: Tensor) -> tuple[float, float]:
    """The earliest and the latest time at which an adaptive solver calls the model."""
    if not may_have_poles(field):
        return -float("inf"), float("inf")
    low, high = _margin(field, 0.0, like), _margin(field, 1.0, like)
    return low or -float("inf"), 1 - high if high else float("inf")


def _margin(field: Field, end: float, like: Tensor) -> float:
    def gain_at(distance: float) -> float:
        with torch.no_grad():
            return float(cf.value_of(gain(field, abs(end - distance), like)))

    if gain_at(0.0) < _MOST_GAIN_OVER_MIDDLE * gain_at(_MARGIN):
        return 0.0
    margin = _MARGIN
    while margin > 1.01 * _NEAREST[end] and (left := margin * gain_at(margin)) > _NEGLIGIBLE:
        if not margin / 10 * gain_at(margin / 10) < 0.85 * left:
            break
        margin /= 10
    return margin
