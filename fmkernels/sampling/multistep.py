"""DPM-Solver++ 2M and UniPC (second order, B(h) = e^h − 1): one model call and one pass a step.

Both extend the first-order step α D + β N, for the predicted data D and noise N, by differences of
earlier D over λ = log(α/β). λ is infinite at the ends of most paths, where the order drops to one.
"""

from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels.ops import Coefficient, Form
from fmkernels.paths import Schedule
from fmkernels.predictions import TOTAL_NOISE, total_noise_scale
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.runge_kutta import off_pole

METHODS = ("dpmpp_2m", "unipc")
KINDS = ("data", TOTAL_NOISE, "velocity")

# With α and β held above this floor, a step that touches an end is longer in λ than _ENDLESS.
_FLOOR = 1e-18
_ENDLESS = 25.0


class Multistep:
    def __init__(self, field: Field, method: str) -> None:
        self.field, self.corrects = field, method == "unipc"
        self.history: list[Tensor] = []  # the latest predictions of the data, newest first
        self.inverse_length: Coefficient = 0.0  # of the last step in λ; 0 if it is of no use
        self.correction: list[Coefficient] = []  # weights on the next D and on `history`

    def step(
        self, state: State, start: Coefficient, end: Coefficient, first: bool, last: bool
    ) -> State:
        field, x = self.field, state.exact
        now, then = field.schedule(start), field.schedule(end)
        beta, next_beta = total_noise_scale(now), total_noise_scale(then)
        pole = field.pole(start) if first else 0.0
        prediction = field(state, off_pole(field, start, end - start) if first else start)
        data = prediction.to("data")
        form = cf.plus(cf.plus((), then.alpha, data), next_beta, prediction.to(TOTAL_NOISE))
        if not cf.is_zero(pole):
            euler = cf.plus([(1.0, x)], end - start, prediction.to("velocity"))
            form = cf.plus(cf.plus((), 1.0 - pole, form), pole, euler)

        length = _log_ratio(then) - _log_ratio(now)
        finite = cf.positive(_ENDLESS - cf.absolute(length)) * (1.0 - pole)
        decay = next_beta * cf.reciprocal(cf.at_least(beta, _FLOOR))
        gain = then.alpha - now.alpha * decay
        ratio = finite * length * self.inverse_length
        earlier: list[Form] = [((1.0, tensor),) for tensor in self.history]
        if earlier:
            form = cf.plus(cf.plus(form, 0.5 * gain * ratio, data), -0.5 * gain * ratio, earlier[0])
        for weight, term in zip(self.correction, [data, *earlier]):
            form = cf.plus(form, decay * weight, term)

        state, saved = field.write(x, form, None if last else data, exact=not last)
        self.history = [saved, *self.history[:1]] if self.corrects else [saved]
        self.inverse_length = finite * cf.reciprocal(length)
        if self.corrects and not last:
            # Leaving the data end, `gain` has no bound; leaving a pole, D was taken further in.
            usable = cf.positive(beta - 1e-12) * (1.0 - pole)
            self.correction = [usable * gain * weight for weight in _corrector(length, ratio)]
        return state


def _log_ratio(s: Schedule) -> Coefficient:
    return cf.log(cf.at_least(s.alpha, _FLOOR)) - cf.log(cf.at_least(total_noise_scale(s), _FLOOR))


def _corrector(length: Coefficient, ratio: Coefficient) -> list[Coefficient]:
    """UniPC's corrected state minus its predicted one, as weights on the three latest D."""
    inverse, inverse_b = cf.reciprocal(-length), cf.reciprocal(cf.expm1(-length))
    first = inverse - inverse_b
    second = 2.0 * first * inverse - inverse_b
    older = (first - second) * ratio * cf.reciprocal(1.0 + ratio)
    newest = cf.select(cf.positive(ratio), first - older, 0.5)
    lag = (older - 0.5) * ratio
    return [newest, lag - newest, -lag]
