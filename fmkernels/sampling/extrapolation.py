"""The coefficients of multistep methods, for `sample` and for the diffusers schedulers.

Over a step of length h in λ = log(α/β), the ODE's solution is x′ = decay · x + gain · mean(D). D is
the predicted data, and the mean is over the step's fraction u in [0, 1], with the density exp(h u).
DPM-Solver++ and UniPC take the mean of the polynomial in u through a few known D: the one at the
step's start, earlier ones and, in UniPC's corrector, the one at its end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form

# With α and β held above this floor, a step that touches an end is longer in λ than ENDLESS.
FLOOR = 1e-18
ENDLESS = 25.0


class Level(NamedTuple):
    """The scales of the data and of the noise at one time."""

    alpha: Coefficient
    beta: Coefficient

    def log_ratio(self) -> Coefficient:
        return cf.log(cf.at_least(self.alpha, FLOOR)) - cf.log(cf.at_least(self.beta, FLOOR))


def is_finite(length: Coefficient) -> Coefficient:
    """A flag: whether a stretch of λ stays clear of the path's ends."""
    return cf.positive(ENDLESS - cf.absolute(length))


def decay_and_gain(now: Level, then: Level) -> tuple[Coefficient, Coefficient]:
    decay = then.beta * cf.reciprocal(cf.at_least(now.beta, FLOOR))
    return decay, then.alpha - now.alpha * decay


def moments(length: Coefficient, count: int) -> list[Coefficient]:
    """The means of u, u², ... over a step whose length is not zero."""
    inverse, boundary = cf.reciprocal(-length), cf.reciprocal(cf.expm1(-length))
    means: list[Coefficient] = [1.0]
    for power in range(1, count + 1):
        means.append(power * means[-1] * inverse - boundary)
    return means[1:]


def weights(
    means: Sequence[Coefficient], inverse_places: Sequence[Coefficient]
) -> list[Coefficient]:
    """The polynomial's mean less D at the start, as weights on each other D less that one.

    `means` are those of u, u², ..., one for each other D. Such a D is given by 1/u at its place, so
    that 0 stands for one that is infinitely far, which drops out and lowers the order.
    """
    result = []
    for index, own in enumerate(inverse_places):
        # Lagrange's polynomial, one factor at a time: the means of it times 1, u, u², ...
        products = [own * mean for mean in means]
        for other in [*inverse_places[:index], *inverse_places[index + 1 :]]:
            scale = own * cf.reciprocal(cf.nonzero(own - other))
            products = [scale * (low - other * high) for low, high in zip(products, products[1:])]  # noqa: RUF007
        result.append(products[0])
    return result


def plus_differences(
    form: Form,
    gain: Coefficient,
    weights: Sequence[Coefficient],
    others: Sequence[Form],
    base: Form,
) -> Form:
    """form + gain · Σ weight · (other − base)."""
    for weight, other in zip(weights, others):
        scaled = gain * weight
        form = cf.plus(cf.plus(form, -scaled, base), scaled, other)
    return form
