"""One stochastic step as a normal law, which reinforcement learning draws from and scores."""

import math
from dataclasses import dataclass

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import (
    DRAWN,
    LOG_DENSITY_OF_DRAWN,
    LOG_DENSITY_OF_GIVEN,
    MEAN_ITSELF,
    Output,
)
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import constant_type
from fmkernels.checks import check_number
from fmkernels.noise import Noise
from fmkernels.predictions import TOTAL_NOISE, total_noise_scale
from fmkernels.sampling.diffusion import CPS, STEPWISE, FlowGRPO
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.runge_kutta import off_pole
from fmkernels.sampling.stages import Memory, Step

# A narrower law is a point. Roots are floored far below this, and its square fits float32.
_NARROWEST = 1e-12
# A float32 t + dt that is this near to the data end was meant to reach it.
_LEAST_LEVEL = 1e-6


def step_law(
    field: Field, prediction: Prediction, like: Tensor, t: Coefficient, dt: Coefficient
) -> tuple[Form, Coefficient]:
    """The mean and the standard deviation of the state after the step."""
    rule, path, x = field.diffusion, field.path, prediction.x
    if rule is None:
        return cf.plus([(1.0, x)], dt, prediction.to("velocity")), 0.0
    if isinstance(rule, STEPWISE) and not isinstance(t + dt, Affine):
        check_number("t + dt", t + dt, -_LEAST_LEVEL, 1 + _LEAST_LEVEL)
    if isinstance(rule, CPS):
        level = path.noise_level(t + dt)
        then = field.schedule(path.noise_level(cf.less(_LEAST_LEVEL, level) * level), like)
        kept, fresh = rule.shares(like)
        scale, mean = total_noise_scale(then), cf.plus((), then.alpha, prediction.to("data"))
        return cf.plus(mean, scale * kept, prediction.to(TOTAL_NOISE)), scale * fresh
    if isinstance(rule, FlowGRPO):
        variance = rule.variance(path.noise_level(t), path.noise_level(t + dt), like)
    else:
        variance = field.variance(t, like, prediction.schedule)
    mean = cf.plus([(1.0, x)], dt, field.drift(prediction, variance, dt))
    return mean, cf.floored_sqrt(variance * cf.absolute(dt))


def scoring_pass(
    x: Tensor,
    mean: Form,
    std: Coefficient,
    noise: Tensor | Noise | None,
    given: Tensor | None,
    divisor: float,
) -> tuple[Pass, Coefficient]:
    """The pass for the mean, the log-density and, unless one is given, a draw; and the std.

    Coefficients are computed whole and rounded once, so that a draw and its later score have the
    same mean to the last bit, whether their times are numbers or tensors.
    """
    spreads = cf.less(_NARROWEST, std)
    safe, std = cf.select(spreads, std, 1.0), cf.select(spreads, std, 0.0)
    curvature = cf.divide(-0.5 * spreads, safe * safe)
    peak = spreads * (-0.5 * math.log(2 * math.pi) - cf.log(safe))
    forms: list[Form] = [
        [(cf.evaluated(coefficient), source) for coefficient, source in mean],
        [(std, noise)] if given is None else [(1.0, given)],
        [(curvature, None)],
        [(cf.evaluated(peak), None)],
    ]
    dtype = arithmetic_dtype(x.dtype)
    density = LOG_DENSITY_OF_DRAWN if given is None else LOG_DENSITY_OF_GIVEN
    outputs = [Output(MEAN_ITSELF, dtype), Output(density, dtype, True)]
    if given is None:
        outputs.append(Output(DRAWN, x.dtype))
    return Pass("transition", x, forms, outputs, 1, divisor), std


@constant_type
@dataclass(frozen=True, eq=False)
class Transitions:
    """The solver for a diffusion that is defined step by step."""

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return off_pole(step)

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State, Memory, bool]:
        start, end = step.times()
        mean, std = step_law(field, prediction, x, start, end - start)
        return field.write(x, [*mean, *step.kick(std)], not step.last)[0], (), True


TRANSITIONS = Transitions()
