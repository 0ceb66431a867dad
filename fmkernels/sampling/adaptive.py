"""Dormand and Prince's 5(4) pair: step-size control, and interpolation to the output times."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._runtime.context import needs_gradient
from fmkernels.checks import check_count, check_number
from fmkernels.sampling import dormand_prince as pair
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.parts import each_part, parts_of, partwise
from fmkernels.sampling.poles import safe_times
from fmkernels.sampling.stages import Caller, Stages, Step
from fmkernels.sampling.steps import euler_step

_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0


class Control(NamedTuple):
    """How an adaptive solver is to run.

    Args:
        end: The last time, which no step passes.
        watched: A callback sees the states, and may edit them.
        norm: From an error and the states before and after it, its size over the tolerance. By
            default that is the root mean square in the worst sample.
    """

    rtol: float
    atol: float
    max_steps: int
    first_step: float | None
    end: float | Tensor
    watched: bool = False
    norm: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class Dopri5:
    """Steps as far as the tolerance allows, whatever the output times. It may be ahead of them."""

    def __init__(self, caller: Caller, control: Control, like: Tensor) -> None:
        check_number("rtol", control.rtol, 0)
        check_number("atol", control.atol, 0)
        if not control.rtol and not control.atol:
            raise ValueError("atol and rtol cannot both be 0")
        if control.first_step is not None:
            check_number("first_step", control.first_step, above=0)
        check_count("max_steps", control.max_steps)
        self.field, self.control, self.end = caller.fields, control, _number(control.end)
        # The floor lets an error of zero pass where the state is zero too.
        self.rtol, self.atol = float(control.rtol), max(float(control.atol), 1e-30)
        self.keep, bounds = len(caller.time_shape), safe_times(caller.field, like)
        attempt = pair.Attempt(self.rtol, self.atol, *bounds, self.keep, control.norm is not None)
        self.attempts, self.slopes = Stages(caller, attempt), Stages(caller, pair.Slope(*bounds))
        self.count, self.size = 0, control.first_step
        self.returned: tuple[Tensor, Tensor] | None = None  # the last output, and its values then

    def step(self, state: State, step: Step, following: Step | None) -> State:
        goal = _number(step.end)
        if self.returned is None or not self._is_unchanged(state[1]):
            self.t = _number(step.start)
            self.state = self._with_time_gradient(state, step.start, -1)
            self.slope = self._slope(self.state, self.t)
            self.size = self.size or self._first_size()
        while (goal - self.t) * (self.end - _number(step.start)) > 0:
            self._advance()
        if goal == self.t:
            state = self.state
        else:
            state = pair.interpolated(self.field, self.last, self.state[0], self.slope, goal)
        state = self._with_time_gradient(state, step.end, 1)
        watched = self.control.watched and following is not None
        self.returned = state[1], each_part(_snapshot, state[1]) if watched else state[1]
        return state

    def _is_unchanged(self, x: Tensor) -> bool:
        assert self.returned is not None
        return all(map(_is_as_returned, parts_of(x), *map(parts_of, self.returned)))

    def _advance(self) -> None:
        """Takes one step, after as many rejected attempts as that needs."""
        t, error, self.last = self.t, 0.0, None
        while True:
            assert self.size is not None
            lands = self.size >= abs(self.end - t)
            reach = self.end if lands else t + math.copysign(self.size, self.end - t)
            self._check_progress(reach, error)
            step = Step(t, reach)
            self.attempts.memory = self.state[0], self.slope
            stage = pair.first_stage(self.field, step, self.state[0], self.slope)
            result = self.attempts.step(stage, step, None)
            (measure, slope, slopes), self.attempts.memory = list(self.attempts.memory), ()
            error = self._norm(measure, result[0])
            # An attempt that overflows was too long.
            factor = _SAFETY * error**-0.2 if error > 0 else 0.0 if error else _MOST_GROWTH
            least = 1.0 if error < 1 else _MOST_SHRINKAGE
            self.size = abs(reach - t) * min(max(factor, least), _MOST_GROWTH)
            if error <= 1:
                self.last = pair.Taken(t, reach, self.state[0], slopes)
                self.state, self.t, self.slope = result, reach, slope
                return
            del result, measure, slope, slopes

    def _norm(self, measure: Tensor, after: Tensor) -> float:
        if self.control.norm is not None:
            return self.control.norm(
                measure.detach(), self.state[0].detach(), after.detach()
            ).item()
        return _worst(measure)

    def _check_progress(self, reach: float, error: float) -> None:
        self.count += 1
        stuck = reach == self.t or abs(reach - self.t) < 1e-300
        slopes = parts_of(self.slope)
        if not math.isfinite(error) and (stuck or not all(x.isfinite().all() for x in slopes)):
            raise RuntimeError(
                f"dopri5 met NaN at t={self.t:.6g}: the model's output or the state is not finite"
            )
        if stuck:
            raise RuntimeError(f"dopri5's step size fell to zero at t={self.t:.6g}")
        if self.count > self.control.max_steps:
            raise RuntimeError(
                f"dopri5 reached max_steps={self.control.max_steps} at t={self.t:.6g}; "
                "raise max_steps, rtol or atol"
            )

    def _slope(self, state: State, t: float) -> Tensor:
        self.slopes.step(state, Step(t, t), None)
        (slope,), self.slopes.memory = list(self.slopes.memory), ()
        return slope

    def _first_size(self) -> float:
        """Hairer, Nørsett and Wanner's: from the slope, and from its change over a short step."""
        x, slope = (each_part(Tensor.detach, y) for y in (self.state[0], self.slope))
        span = self.end - self.t

        def size_of(form: Sequence[Any]) -> float:
            return _worst(pair.scaled_squares(form, x, self.atol, self.rtol, self.keep))

        extent, speed = size_of([(1.0, x)]), size_of([(1.0, slope)])
        if not speed < math.inf:
            return 1e-6
        probe = min(0.01 * extent / speed if min(extent, speed) > 1e-5 else 1e-6, abs(span))
        shift = math.copysign(probe, span)
        later = self._slope(_moved(self.field, x, slope, shift), self.t + shift)
        later = each_part(Tensor.detach, later)
        rate = max(speed, size_of([(1 / probe, later), (-1 / probe, slope)]))
        if not 1e-15 < rate < math.inf:
            return max(1e-6, 1e-3 * probe)
        return min(100 * probe, (0.01 / rate) ** 0.2)

    def _with_time_gradient(self, state: State, t: float | Tensor, sign: int) -> State:
        """The same values, which move along the slope as `t` does."""
        if not isinstance(t, Tensor) or not needs_gradient([t]):
            return state
        return _moved(self.field, state[0], self._slope(state, _number(t)), sign * (t - t.detach()))


@partwise
def _moved(field: Field, x: Tensor, slope: Tensor, dt: float | Tensor) -> State:
    return field.state(euler_step(x, slope, dt))


def _worst(squares: Any) -> float:
    """The root of the largest mean square, over samples and parts. NaN counts as the largest."""
    largest = [x.max().item() for x in parts_of(squares) if x.numel()]
    return math.nan if any(map(math.isnan, largest)) else math.sqrt(max(largest, default=0.0))


def _snapshot(x: Tensor) -> Tensor:
    return x.detach().clone()


def _is_as_returned(x: Tensor, returned: Tensor, values: Tensor) -> bool:
    same_graph = x is returned or not needs_gradient([x, returned])
    return x is values or (same_graph and torch.equal(x, values))


def _number(t: float | Tensor) -> float:
    return t.item() if isinstance(t, Tensor) else t
