"""The passes of Dormand and Prince's 5(4) pair, and of its interpolant of fourth order."""

import math
import operator
from typing import Any, NamedTuple

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import combine, evaluate
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import record_type
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.parts import partwise
from fmkernels.sampling.runge_kutta import Sums, Tableau, stage_time
from fmkernels.sampling.stages import Memory, Step

# fmt: off
_PAIR = Tableau(
    [0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0],
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
        # Shampine's error estimate, two thirds of the original, so that a tolerance means what it
        # does in torchdiffeq. Its last slope is that at the result, which begins the next step.
        [71 / 86400, 0.0, -142 / 50085, 71 / 2880, -5751 / 169600, 44 / 1575, -1 / 60],
        # What the interpolant adds to the cubic through both ends.
        [-12715105075 / 11282082432, 0.0, 87487479700 / 32700410799, -10690763975 / 1880347072,
         701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423],
    ],
)
# fmt: on
_STAGES = _ERROR_ROW = len(_PAIR.nodes)
_QUARTIC_ROW = _STAGES + 1


@record_type
class Slope(NamedTuple):
    """A solver that stays where it is, and leaves the slope there."""

    earliest: float
    latest: float

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return cf.at_most(cf.at_least(step.times()[0], self.earliest), self.latest)

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State | None, Memory, bool]:
        return None, tuple(combine(x, (prediction.to("velocity"), field.exact_dtype))), True


@record_type
class Attempt(NamedTuple):
    """A step from its second stage on, as a solver whose memory begins as the state and its slope.

    It leaves a measure of the error, the slope at the result, and the other slopes. That measure is
    the error itself if `stores_error`, and otherwise its `scaled_squares`.
    """

    rtol: float
    atol: float
    earliest: float
    latest: float
    keep: int
    stores_error: bool

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        t = stage_time(_PAIR, step, min(len(memory) - 1, _STAGES - 1))
        return cf.at_most(cf.at_least(t, self.earliest), self.latest)

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State | None, Memory, bool]:
        first_state, *saved = memory
        (start, end), slope = step.times(), prediction.to("velocity")
        sums = Sums(_PAIR, first_state, end - start, (), saved)
        if len(saved) < _STAGES:
            is_result = len(saved) == _STAGES - 1
            state, saved = sums.write(field, slope, is_result or field.uses_schedule)
            return state, (first_state, *saved), False
        error, dtype = sums.row(_ERROR_ROW, slope), field.exact_dtype
        if self.stores_error:
            found = combine(x, (error, dtype), (slope, dtype))
        else:
            work = _scaled(error, first_state, x, self.atol, self.rtol, self.keep)
            outputs = [*work.outputs, Output(1, dtype)]
            found = evaluate(work._replace(forms=[*work.forms, slope], outputs=outputs))
        return None, (*found, tuple(saved)), True


@record_type
class Taken(NamedTuple):
    """A step that was accepted, but for its result and the slope there."""

    start: float
    end: float
    first_state: Tensor
    slopes: Any  # by stage


@planned
@partwise
def first_stage(field: Field, step: Step, x: Tensor, slope: Tensor) -> State:
    start, end = step.times()
    form = Sums(_PAIR, x, end - start, (), [slope]).row(0)
    return field.write(x, form, field.uses_schedule)[0]


@planned
@partwise
def interpolated(field: Field, step: Any, result: Tensor, last_slope: Tensor, t: float) -> State:
    size, x = step.end - step.start, step.first_state
    done = (t - step.start) / size
    left = 1.0 - done
    rise = done * done * (3.0 - 2.0 * done)
    quartic = Sums(_PAIR, x, size, (), step.slopes).row(_QUARTIC_ROW, [(1.0, last_slope)])
    form: Form = [(1.0 - rise, x), (rise, result)]
    form = cf.plus(form, size * done * left, [(left, step.slopes[0]), (-done, last_slope)])
    return field.write(x, cf.plus(form, done * done * left * left, quartic), True)[0]


@planned
@partwise
def scaled_squares(form: Form, x: Tensor, atol: float, rtol: float, keep: int) -> Tensor:
    """The mean square of `form` over the tolerance at `x`, over all but `keep` axes."""
    return evaluate(_scaled(form, x, x, atol, rtol, keep))[0]


def _scaled(form: Form, before: Tensor, after: Tensor, atol: float, rtol: float, keep: int) -> Pass:
    forms: list[Form] = [form, [(1.0, before)], [(1.0, after)], [(atol, None)], [(rtol, None)]]
    keep = operator.index(keep)
    size = max(math.prod(before.shape[keep:]), 1)
    return Pass("scaled_error", before, forms, [Output(0, before.dtype, True)], keep, size)
