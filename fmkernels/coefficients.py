"""Functions of coefficients. A coefficient is a Python number, or `Affine` in a small tensor.

Paths, conversions and solvers are written once over these, and so run on the host for numbers and
on the device, differentiably, for tensors.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.ops import Affine, Coefficient, Form

TINY = 1e-36


def value_of(x: Coefficient) -> Tensor | float:
    return x.tensor() if isinstance(x, Affine) else x


def _elementwise(
    on_number: Callable[[float], float], on_tensor: Callable[[Tensor], Tensor]
) -> Callable[[Coefficient], Coefficient]:
    def function(x: Coefficient) -> Coefficient:
        return Affine(on_tensor(x.tensor())) if isinstance(x, Affine) else on_number(x)

    return function


cos = _elementwise(math.cos, torch.cos)
log = _elementwise(math.log, torch.log)
absolute = _elementwise(abs, torch.abs)
sign = _elementwise(lambda x: math.copysign(1.0, x), torch.sign)
sin = _elementwise(math.sin, torch.sin)
exp = _elementwise(math.exp, torch.exp)
expm1 = _elementwise(math.expm1, torch.expm1)
sqrt = _elementwise(lambda x: math.sqrt(x) if x >= 0 else math.nan, torch.sqrt)
reciprocal = _elementwise(lambda x: 1 / x if x != 0 else math.inf, torch.reciprocal)


def power(x: Coefficient, exponent: float) -> Coefficient:
    return Affine(x.tensor() ** exponent) if isinstance(x, Affine) else x**exponent


def at_least(x: Coefficient, floor: float) -> Coefficient:
    return Affine(x.tensor().clamp_min(floor)) if isinstance(x, Affine) else max(x, floor)


def at_most(x: Coefficient, ceiling: float) -> Coefficient:
    return Affine(x.tensor().clamp_max(ceiling)) if isinstance(x, Affine) else min(x, ceiling)


def floored_sqrt(x: Coefficient) -> Coefficient:
    """Stops just short of zero, so that the root's slope stays finite.

    Products and ratios of the two then take their limits at the ends of a path, and not 0 · inf.
    """
    return sqrt(at_least(x, TINY))


def is_zero(x: Coefficient) -> bool:
    """True where that is known without reading a tensor."""
    return not isinstance(x, Affine) and x == 0


def evaluated(x: Coefficient) -> Coefficient:
    """The same value, computed now: scaling 1 − t lazily would lose its exactness near t = 1."""
    return Affine(x.tensor()) if isinstance(x, Affine) else x


def positive(x: Coefficient) -> Coefficient:
    """A flag: 1 where x > 0, and 0 elsewhere."""
    if not isinstance(x, Affine):
        return 1.0 if x > 0 else 0.0
    value = x.tensor()
    return Affine((value > 0).to(value.dtype))


def select(flag: Coefficient, if_set: Coefficient, if_clear: Coefficient) -> Coefficient:
    """Chooses between finite values, without reading a flag that is a tensor."""
    if not isinstance(flag, Affine):
        return if_set if flag else if_clear
    return flag * if_set + (1.0 - flag) * if_clear


def plus(form: Form, gain: Coefficient, other: Form) -> Form:
    """form + gain · other, with each source named once."""
    total = list(form)
    if is_zero(gain):
        return total
    for coefficient, source in other:
        index = 0
        for known, known_source in total:
            if known_source is source:
                total[index] = (known + gain * coefficient, source)
                break
            index += 1  # noqa: SIM113  (enumerate doubles the cost of this hot loop)
        else:
            total.append((gain * coefficient, source))
    return total
