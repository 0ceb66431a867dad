"""DPM-Solver++ 2M and UniPC (second order, B(h) = e^h − 1): one model call and one pass a step.

Both extend the first-order step α D + β N, for the predicted data D and noise N, by differences of
earlier D over λ = log(α/β). λ is infinite at the ends of most paths, where the order drops to one.
"""

from dataclasses import dataclass

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._runtime.recorder import constant_type
from fmkernels.predictions import TOTAL_NOISE, total_noise_scale
from fmkernels.sampling import extrapolation
from fmkernels.sampling.extrapolation import ENDLESS, Level
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.runge_kutta import off_pole
from fmkernels.sampling.stages import Memory, Step

KINDS = ("data", TOTAL_NOISE, "velocity")

# Over a longer step, which only one near an end can be, D is far from linear in λ.
_LONGEST_EXTRAPOLATED = 2.5
_MOST_LANDING_WEIGHT = 2.0


@constant_type
@dataclass(frozen=True, eq=False)
class Multistep:
    """Its memory is the latest predictions of the data, newest first, and these coefficients:

    one over the last step's length in λ, or 0 if that is of no use; and UniPC's correction of the
    state, as weights on the next prediction and on those.
    """

    corrects: bool

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return off_pole(step)

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State, Memory, bool]:
        history, carried = memory or ((), (0.0,))
        inverse_length, *correction = [cf.coefficient_of(value) for value in carried]
        start, end = step.times()
        pole = step.poles()[0]
        known = prediction.schedule if cf.is_zero(pole) else None
        schedules = known or field.schedule(start, x), field.schedule(end, x)
        now, then = [Level(s.alpha, total_noise_scale(s)) for s in schedules]
        data = prediction.to("data")
        form = cf.plus(cf.plus((), then.alpha, data), then.beta, prediction.to(TOTAL_NOISE))
        if not cf.is_zero(pole):
            euler = cf.plus([(1.0, x)], end - start, prediction.to("velocity"))
            form = cf.plus(cf.plus((), 1.0 - pole, form), pole, euler)

        length = then.log_ratio() - now.log_ratio()
        finite = extrapolation.is_finite(length) * (1.0 - pole)
        decay, gain = extrapolation.decay_and_gain(now, then)
        short = cf.positive(_LONGEST_EXTRAPOLATED - cf.absolute(length))
        ratio = short * finite * length * inverse_length
        earlier: list[Form] = [((1.0, tensor),) for tensor in history]
        (predictor,) = extrapolation.weights([0.5], [-ratio])
        if earlier:
            weight = predictor
            if not field.path.has_finite_velocity:
                weight = weight - (1.0 - pole) * _landing_weight(now, length, inverse_length)
            form = extrapolation.plus_differences(form, gain, [weight], earlier, data)
        for weight, term in zip(correction, [data, *earlier]):
            form = cf.plus(form, decay * weight, term)

        if step.last:
            return field.write(x, form, False)[0], (), True
        coefficients = [finite * cf.reciprocal(length)]
        if self.corrects:
            # Leaving the data end, `gain` has no bound; leaving a pole, D was taken further in.
            usable = cf.positive(now.beta - 1e-12) * (1.0 - pole)
            coefficients += [usable * gain * w for w in _correction(length, ratio, predictor)]
        state, saved, carried = field.write(x, form, True, data, coefficients)
        return state, ((saved, *history[:1]) if self.corrects else (saved,), carried), True


def _landing_weight(now: Level, length: Coefficient, inverse_length: Coefficient) -> Coefficient:
    """The weight on D's last change in a long step towards the data.

    Where β has an infinite slope, even a short last step in t removes much noise, and a step of
    first order would shrink the result. Near the data, D is linear in β² / (α² + β²).
    """
    lands = cf.positive(length - _LONGEST_EXTRAPOLATED) * cf.positive(inverse_length)
    if cf.is_zero(lands):
        return 0.0
    growth = cf.expm1(cf.divide(2.0, cf.at_least(inverse_length, 1 / ENDLESS)))
    noise_over_signal = cf.exp(-2.0 * now.log_ratio())
    weight = cf.reciprocal(growth) * (1.0 + noise_over_signal) + noise_over_signal
    weight = cf.at_most(weight, _MOST_LANDING_WEIGHT)
    return lands * weight * -cf.expm1(-cf.at_least(length, 0.0))


def _correction(
    length: Coefficient, ratio: Coefficient, predictor: Coefficient
) -> list[Coefficient]:
    """UniPC's corrected state minus its predicted one, as weights on the three latest D."""
    newest, oldest = extrapolation.weights(extrapolation.moments(length, 2), [1.0, -ratio])
    newest, oldest = cf.select(cf.positive(ratio), newest, 0.5), oldest - predictor
    return [newest, -oldest - newest, oldest]
