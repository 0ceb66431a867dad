"""The four prediction types, as targets and as conversions of one another.

Velocity, data and noise are each p x1 + q x0, as x_t is, so any one of them and x_t give the others
by a 2 x 2 solve. The score is the noise over −β. On a path with a noise term γ z, "noise" is z and
the score is −z/γ.
"""

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.plans import planned
from fmkernels.checks import check_choice, check_data, check_data_like, check_number
from fmkernels.paths import LINEAR, Path, Schedule, as_time

PREDICTIONS = ("velocity", "data", "noise", "score")
# All the noise in x_t, at unit scale: the same as "noise" unless the path has a noise term.
TOTAL_NOISE = "total noise"


def convert(
    y: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    *,
    source: str,
    to: str,
    path: Path = LINEAR,
    floor: float = 0.0,
) -> Tensor:
    """The prediction `y` of type `source` as type `to`, in `x_t`'s dtype and memory format.

    The result is a y + b x_t. `floor` is a lower bound on the denominators of a and b.
    """
    return converted(y, x_t, t, source, to, path, floor, None)


@planned
def converted(
    y: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    source: str,
    to: str,
    path: Path,
    floor: float,
    dtype: torch.dtype | None,
) -> Tensor:
    check_data("x_t", x_t)
    check_data_like("y", y, "x_t", x_t)
    check_choice("source", source, PREDICTIONS)
    check_choice("to", to, PREDICTIONS)
    check_number("floor", floor, 0)
    time = as_time(path, t, x_t)
    gain, state_gain = conversion(source, to, path.schedule(time), floor)
    form = [(gain, y)] if cf.is_zero(state_gain) else [(gain, y), (state_gain, x_t)]
    return combine(x_t, (form, dtype or x_t.dtype))[0]


def conversion(
    source: str, to: str, s: Schedule, floor: float = 0.0
) -> tuple[Coefficient, Coefficient]:
    """The a and b for which the prediction `to` is a y + b x_t."""
    if to == TOTAL_NOISE and cf.is_zero(s.gamma):
        to = "noise"
    if source == to:
        return 1.0, 0.0
    if source == "score":
        gain, state_gain = conversion("noise", to, s, floor)
        return gain * -noise_scale(s), state_gain
    if to == "score":
        gain, state_gain = conversion(source, "noise", s, floor)
        inverse = -_floored_reciprocal(noise_scale(s), floor)
        return gain * inverse, state_gain * inverse

    beta, rows = _marginal_rows(s)
    (p, q), (to_p, to_q) = rows[source], rows[to]
    determinant = p * beta - q * s.alpha
    sign: Coefficient = {"velocity": s.direction, "data": 1.0, "noise": -1.0}[source]
    if floor and source == "velocity":  # a caller's own schedule may run the other way
        sign = cf.select(cf.positive(-sign * determinant), -sign, sign)
    inverse = sign * _floored_reciprocal(sign * determinant, floor)
    return (to_p * beta - to_q * s.alpha) * inverse, (p * to_q - q * to_p) * inverse


def noise_scale(s: Schedule) -> Coefficient:
    """The scale in x_t of the noise that "noise" and "score" refer to."""
    return s.beta if cf.is_zero(s.gamma) else s.gamma


def total_noise_scale(s: Schedule) -> Coefficient:
    """For a normal x0, β x0 + γ z is one noise of this scale."""
    return s.beta if cf.is_zero(s.gamma) else cf.sqrt(s.beta * s.beta + s.gamma * s.gamma)


def _marginal_rows(s: Schedule) -> tuple[Coefficient, dict[str, tuple[Coefficient, Coefficient]]]:
    """The total noise's scale, and each type as multiples (p, q) of the data and of that noise."""
    beta, beta_dot = s.beta, s.beta_dot
    noise_share: Coefficient = 1.0
    if not cf.is_zero(s.gamma):
        beta = total_noise_scale(s)
        inverse = cf.reciprocal(beta)
        beta_dot = (s.beta * s.beta_dot + s.gamma * s.gamma_dot) * inverse
        noise_share = s.gamma * inverse
    return beta, {
        "velocity": (s.alpha_dot, beta_dot),
        "data": (1.0, 0.0),
        "noise": (0.0, noise_share),
        TOTAL_NOISE: (0.0, 1.0),
    }


def _floored_reciprocal(x: Coefficient, floor: float) -> Coefficient:
    return cf.reciprocal(cf.at_least(x, floor) if floor else x)
