"""Dormand and Prince's 5(4) pair with step-size control."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels import ops
from fmkernels.checks import check_count, check_number
from fmkernels.ops import Coefficient, Form
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.runge_kutta import Tableau, run_stages, stage_times

_DOPRI5 = Tableau(
    [0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0],
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
        # The error estimate, but for the slope at the result, which also begins the next step.
        [71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525],
    ],
)
_LAST_ERROR_WEIGHT = -1 / 40

FIRST_STEP = 0.05
_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0
# The model is not called nearer to a pole than this.
_POLE_MARGIN = 1e-3


class Dopri5:
    def __init__(
        self, field: Field, rtol: float, atol: float, max_steps: int, first_step: float = FIRST_STEP
    ) -> None:
        check_number("rtol", rtol, 0)
        check_number("atol", atol, above=0)
        check_number("first_step", first_step, above=0)
        check_count("max_steps", max_steps)
        self.field, self.rtol, self.atol, self.max_steps = (
            field,
            float(rtol),
            float(atol),
            max_steps,
        )
        self.attempts = 0
        self.size = float(first_step)
        self.slope: Form | None = None
        self.low = _POLE_MARGIN if field.pole(0.0) else -math.inf
        self.high = 1 - _POLE_MARGIN if field.pole(1.0) else math.inf
        self.returned: State | None = None

    def step(
        self, state: State, start: Coefficient, end: Coefficient, first: bool, last: bool
    ) -> State:
        """As many steps as it takes to land on `end`."""
        t, goal = _number(start), _number(end)
        if state is not self.returned:
            self.slope = None
        while t != goal:
            if self.attempts == self.max_steps:
                raise RuntimeError(
                    f"dopri5 reached max_steps={self.max_steps} at t={t:.6g}; "
                    "raise max_steps, rtol or atol"
                )
            self.attempts += 1
            lands = self.size >= abs(goal - t)
            reach = goal if lands else t + math.copysign(self.size, goal - t)
            if reach == t:
                raise RuntimeError(f"dopri5's step size fell to zero at t={t:.6g}")
            result, slope, error = self._attempt(state, t, reach)
            factor = _SAFETY * error**-0.2 if error else _MOST_GROWTH
            size = abs(reach - t) * min(max(factor, _MOST_SHRINKAGE), _MOST_GROWTH)
            # A step that was cut short to land on the grid says little about the next one.
            self.size = max(size, self.size) if lands and error <= 1 else size
            if error <= 1:
                state, t, self.slope = result, reach, ((1.0, slope),)
        self.returned = state
        return state

    def _attempt(self, state: State, start: float, end: float) -> tuple[State, Tensor, float]:
        """The result, its slope, and the root mean square of its error over the tolerance."""
        field, x = self.field, state.exact
        times = [
            cf.at_most(cf.at_least(t, self.low), self.high)
            for t in stage_times(_DOPRI5, start, end)
        ]
        result, (error,) = run_stages(field, _DOPRI5, state, times, end - start, self.slope)
        slope = field(result, times[-1]).to("velocity")
        forms: Sequence[Form] = [
            cf.plus(error, (end - start) * _LAST_ERROR_WEIGHT, slope),
            [(1.0, x)],
            [(1.0, result.exact)],
            [(self.atol, None)],
            [(self.rtol, None)],
            slope,
        ]
        outputs = ops.summed(0, field.exact_dtype) + ops.stored(1, field.exact_dtype)
        mean_square, saved = ops.run(
            *ops.lower("scaled_error", x, forms, outputs, 0, max(x.numel(), 1))
        )
        norm = math.sqrt(mean_square.item())
        if math.isnan(norm):
            raise RuntimeError(
                f"dopri5 met NaN between t={start:.6g} and t={end:.6g}: "
                "the model's output or the state is not finite"
            )
        return result, saved, norm


def _number(t: Coefficient) -> float:
    value = cf.value_of(t)
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError("dopri5 gives no gradient for times; use a fixed-grid method")
    return float(value)
