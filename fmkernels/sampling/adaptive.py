"""Dormand and Prince's 5(4) pair with step-size control."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import evaluate
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_count, check_number
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.runge_kutta import Sums, Tableau, stage_time
from fmkernels.sampling.stages import Caller, Memory, Stages, Step

_DOPRI5 = Tableau(
    [0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0],
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
        # The error estimate. Its last slope is that at the result, which also begins the next step.
        [71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
    ],
)
_STAGES = len(_DOPRI5.nodes)

FIRST_STEP = 0.05
_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0
# The model is not called nearer to a pole than this.
_POLE_MARGIN = 1e-3


class Tolerances(NamedTuple):
    rtol: float
    atol: float
    max_steps: int
    first_step: float = FIRST_STEP


@record_type
class _Attempt(NamedTuple):
    """One step as a solver. It leaves the mean square of its scaled error, and its last slope."""

    rtol: float
    atol: float
    earliest: float
    latest: float

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        t = stage_time(_DOPRI5, step, min(max(len(memory) - 1, 0), _STAGES - 1))
        return cf.at_most(cf.at_least(t, self.earliest), self.latest)

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State | None, Memory, bool]:
        first_state, *saved = memory or (x,)
        (start, end), slope = step.times(), prediction.to("velocity")
        sums = Sums(_DOPRI5, first_state, end - start, (), saved)
        if len(saved) < _STAGES:
            is_result = len(saved) == _STAGES - 1
            state, saved = sums.write(field, slope, is_result or field.uses_schedule)
            return state, (first_state, *saved), False
        forms: Sequence[Form] = [
            sums.row(_STAGES, slope),
            [(1.0, first_state)],
            [(1.0, x)],
            [(self.atol, None)],
            [(self.rtol, None)],
            slope,
        ]
        outputs = [Output(0, field.exact_dtype, True), Output(1, field.exact_dtype)]
        found = evaluate(Pass("scaled_error", first_state, forms, outputs, 0, max(x.numel(), 1)))
        return None, tuple(found), True


@planned
def _first_stage(field: Field, step: Step, x: Tensor, slope: Tensor) -> State:
    start, end = step.times()
    form = Sums(_DOPRI5, x, end - start, (), [slope]).row(0)
    return field.write(x, form, field.uses_schedule)[0]


class Dopri5:
    def __init__(self, caller: Caller, tolerances: Tolerances) -> None:
        rtol, atol, self.max_steps, first_step = tolerances
        check_number("rtol", rtol, 0)
        check_number("atol", atol, above=0)
        check_number("first_step", first_step, above=0)
        check_count("max_steps", self.max_steps)
        self.caller, self.rtol, self.atol = caller, float(rtol), float(atol)
        self.attempts = 0
        self.size = float(first_step)
        self.slope: Tensor | None = None
        self.returned: State | None = None
        self.stages: Stages | None = None

    def step(self, state: State, step: Step, following: Step | None) -> State:
        """As many steps as it takes to land on the end."""
        t, goal = _number(step.start), _number(step.end)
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
                state, t, self.slope = result, reach, slope
        self.returned = state
        return state

    def _attempt(self, state: State, start: float, end: float) -> tuple[State, Tensor, float]:
        """The result, its slope, and the root mean square of its error over the tolerance."""
        field, x = self.caller.field, state[0]
        if self.stages is None:
            earliest = _POLE_MARGIN if field.pole(0.0, x) else -math.inf
            latest = 1 - _POLE_MARGIN if field.pole(1.0, x) else math.inf
            self.stages = Stages(self.caller, _Attempt(self.rtol, self.atol, earliest, latest))
        step, self.stages.memory = Step(start, end, False, False), ()
        if self.slope is not None:
            state, self.stages.memory = _first_stage(field, step, x, self.slope), (x, self.slope)
        result = self.stages.step(state, step, None)
        mean_square, saved = list(self.stages.memory)
        norm = math.sqrt(mean_square.item())
        if math.isnan(norm):
            raise RuntimeError(
                f"dopri5 met NaN between t={start:.6g} and t={end:.6g}: "
                "the model's output or the state is not finite"
            )
        return result, saved, norm


def _number(value: float | Tensor) -> float:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError("dopri5 gives no gradient for times; use a fixed-grid method")
    return float(value)
