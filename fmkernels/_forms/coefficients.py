"""Coefficients and their arithmetic. A coefficient is a number, or `Affine` in a small tensor.

Paths, conversions and solvers are written once over these, and so run on the host for numbers and
on the device, differentiably, for tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fmkernels._forms.values import Source, derive, widened
from fmkernels._runtime.arithmetic import as_float, on_numbers

TINY = 1e-36


class Affine:
    """The coefficient `offset + slope * factor`, which is what a term of a pass holds.

    Arithmetic with numbers, and sums over one factor, stay in this form. Anything else derives a
    new factor.
    """

    __slots__ = ("factor", "offset", "slope")

    def __init__(self, factor: Any, slope: float = 1.0, offset: float = 0.0) -> None:
        self.factor = factor
        self.slope = slope
        self.offset = offset

    def value(self) -> Any:
        """As one factor. Outside a plan that is a tensor of float32 or float64."""
        if self.slope == -1:
            return derive("subtract", self.offset, self.factor)
        value = widened(self.factor)
        if self.slope != 1:
            value = derive("multiply", value, self.slope)
        return value if self.offset == 0 else derive("add", value, self.offset)

    def __add__(self, other: Coefficient) -> Coefficient:
        if not isinstance(other, Affine):
            return Affine(self.factor, self.slope, self.offset + other)
        offset = self.offset + other.offset
        if other.factor is self.factor:
            slope = self.slope + other.slope
            return Affine(self.factor, slope, offset) if slope != 0 else offset
        if other.slope == -self.slope:
            return Affine(derive("subtract", self.factor, other.factor), self.slope, offset)
        scaled = Affine(other.factor, other.slope / self.slope).value()
        return Affine(derive("add", self.factor, scaled), self.slope, offset)

    def __mul__(self, other: Coefficient) -> Coefficient:
        if not isinstance(other, Affine):
            return (
                Affine(self.factor, self.slope * other, self.offset * other) if other != 0 else 0.0
            )
        if self.offset == 0 and other.offset == 0:
            return Affine(derive("multiply", self.factor, other.factor), self.slope * other.slope)
        return Affine(derive("multiply", self.value(), other.value()))

    def __radd__(self, other: float) -> Coefficient:
        return self + other

    def __rmul__(self, other: float) -> Coefficient:
        return self * other

    def __neg__(self) -> Affine:
        return Affine(self.factor, -self.slope, -self.offset)

    def __sub__(self, other: Coefficient) -> Coefficient:
        return self + -other

    def __rsub__(self, other: float) -> Affine:
        return Affine(self.factor, -self.slope, other - self.offset)


Coefficient: TypeAlias = float | Affine
Form: TypeAlias = Sequence[tuple[Coefficient, Source | None]]


def coefficient_of(value: Tensor | float) -> Coefficient:
    return Affine(value) if isinstance(value, Tensor) else value


def value_of(x: Coefficient) -> Any:
    return x.value() if isinstance(x, Affine) else x


def _operation(name: str) -> Callable[..., Coefficient]:
    def function(*arguments: Coefficient) -> Coefficient:
        for argument in arguments:
            if isinstance(argument, Affine):
                return Affine(derive(name, *[value_of(x) for x in arguments]))
        return on_numbers(name, *arguments)

    return function


absolute = _operation("absolute")
at_least = _operation("at_least")
at_most = _operation("at_most")
divide = _operation("divide")
exp = _operation("exp")
expm1 = _operation("expm1")
log = _operation("log")
sign = _operation("sign")
sin_pi = _operation("sin_pi")
single = _operation("single")
sqrt = _operation("sqrt")
less = _operation("less")
less_equal = _operation("less_equal")
_power, _select = _operation("power"), _operation("select")


def reciprocal(x: Coefficient) -> Coefficient:
    return divide(1.0, x)


def power(x: Coefficient, exponent: float) -> Coefficient:
    if exponent == 1:
        return x
    return x * x if exponent == 2 else _power(x, as_float(exponent))


def floored_sqrt(x: Coefficient) -> Coefficient:
    """Stops just short of zero, so that the root's slope stays finite.

    Products and ratios of the two then take their limits at the ends of a path, and not 0 · inf.
    """
    return sqrt(at_least(x, TINY))


def is_zero(x: Coefficient) -> bool:
    """True where that is known without reading a tensor."""
    return not isinstance(x, Affine) and x == 0


def is_itself(x: Coefficient, tensor: Tensor) -> bool:
    return isinstance(x, Affine) and x.factor is tensor and x.slope == 1 and x.offset == 0


def evaluated(x: Coefficient) -> Coefficient:
    """The same value, computed now: scaling 1 − t lazily would lose its exactness near t = 1."""
    return Affine(x.value()) if isinstance(x, Affine) else x


def positive(x: Coefficient) -> Coefficient:
    """A flag: 1 where x > 0, and 0 elsewhere."""
    if isinstance(x, Affine):
        return less(0.0, x)
    return 1.0 if x > 0 else 0.0


def select(flag: Coefficient, if_set: Coefficient, if_clear: Coefficient) -> Coefficient:
    """Chooses by whether `flag` differs from zero, without reading one that is a tensor."""
    if isinstance(flag, Affine):
        return _select(flag, if_set, if_clear)
    return if_set if flag else if_clear


def nonzero(x: Coefficient) -> Coefficient:
    """x, or 1 where it is zero."""
    x = evaluated(x)
    return select(x, x, 1.0)


def plus(form: Form, gain: Coefficient, other: Form) -> Form:
    """form + gain · other, with each source named once."""
    total = list(form)
    if is_zero(gain):
        return total
    for coefficient, source in other:
        for index, (known, known_source) in enumerate(total):
            if known_source is source:
                total[index] = (known + gain * coefficient, source)
                break
        else:
            total.append((gain * coefficient, source))
    return total
