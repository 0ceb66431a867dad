"""Every formula in plain, differentiable torch: the specification of the fused pass.

It also serves devices that have no kernels, `vmap`, exported programs and second derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms.program import (
    ABSENT,
    CONSTANT,
    CURVATURE,
    DERIVATIVE,
    DRAWN,
    LOG_DENSITY_OF_DRAWN,
    MASK,
    MEAN,
    MEAN_ITSELF,
    MOMENT_FACTORS,
    PEAK,
    POINT,
    RESIDUAL,
    SCALE,
    VALUE,
    WEIGHT,
    aligned,
    stored_value,
)
from fmkernels._kernels.elementwise import reference_noise
from fmkernels._runtime.arithmetic import OPERATIONS
from fmkernels._runtime.kernel import Call


def evaluate(call: Call) -> list[Tensor]:
    program, lead = call.program, call.operands[0]
    forms = _Forms(call)
    outputs = []
    for result, dtype, summed in program.outputs:
        value = _RESULTS[program.formula](forms, result)
        if value.shape != lead.shape:
            value = value.expand(lead.shape).clone()
        if summed:
            # The extra axis keeps the list from being empty, which to torch means every axis.
            axes = list(range(program.keep, lead.ndim + 1))
            exact = forms.dtype if lead.device.type == "mps" else torch.float64
            value = value[..., None].sum(axes, dtype=exact) / call.numbers[program.divisor_place]
        outputs.append(value.to(dtype))
    for index, dtype, shape in program.value_outputs:
        outputs.append(stored_value(forms.coefficients[index].detach(), dtype, shape))
    return outputs


def _coefficients(call: Call) -> list[Any]:
    """Every value, in the precision of the instructions; None for operands that none reads."""
    program, operands, rank = call.program, call.operands, call.operands[0].ndim
    dtype = torch.float64 if program.has_wide_instructions(operands) else torch.float32
    read = program.coefficient_inputs()
    values: list[Any] = [
        aligned(operand, rank).to(dtype) if index in read else None
        for index, operand in enumerate(operands)
    ]
    for number in call.numbers[len(call.numbers) - program.constants :]:
        values.append(operands[0].new_full((), number, dtype=dtype))
    for operation, arguments in program.instructions:
        values.append(OPERATIONS[operation].on_tensors(*[values[k] for k in arguments]))
    return values


class _Forms:
    def __init__(self, call: Call) -> None:
        program, operands, lead = call.program, call.operands, call.operands[0]
        self.terms, self.numbers = program.terms, call.numbers
        self.lead_dtype = lead.dtype
        self.dtype = torch.float64 if program.is_wide(operands) else torch.float32
        self.one = torch.ones((), dtype=self.dtype, device=lead.device)
        self.values = [aligned(operand, lead.ndim).to(self.dtype) for operand in operands]
        first_indices = call.numbers[program.divisor_place + 1 :]
        for (index, strides), first in zip(program.noises, first_indices):
            seed = aligned(operands[index], lead.ndim)
            self.values[index] = reference_noise.draw(seed, first, lead.shape, strides, self.dtype)
        if program.instructions or program.value_outputs:
            self.coefficients = _coefficients(call)
            self.values += [value.to(self.dtype) for value in self.coefficients[len(operands) :]]

    def mask(self) -> tuple[Tensor, Tensor | None]:
        """The mask, and where it is not zero, if there is one."""
        mask = self.get(MASK)
        return mask, mask != 0 if MASK in [term.form for term in self.terms] else None

    def get(self, wanted: int, selected: Tensor | None = None) -> Tensor:
        """One form. Operands are cleared outside `selected`, so NaN there reaches no gradient."""

        def value(index: int) -> Tensor:
            return self.values[index] if selected is None else self.values[index].where(selected, 0)

        total = None
        for number, (form, factor, source) in enumerate(self.terms):
            if form == wanted:
                offset, slope = self.numbers[2 * number : 2 * number + 2]
                coefficient = offset if factor == ABSENT else offset + slope * value(factor)
                term = coefficient * (self.one if source == ABSENT else value(source))
                total = term if total is None else total + term
        return self.one if total is None else total


def _combine(forms: _Forms, result: int) -> Tensor:
    return forms.get(result)


def _squared(residual: Tensor, constant: Tensor, result: int) -> Tensor:
    return residual * residual if result == VALUE else 2 * residual


def _absolute(residual: Tensor, constant: Tensor, result: int) -> Tensor:
    return residual.abs() if result == VALUE else residual.sign()


def _huber(residual: Tensor, constant: Tensor, result: int) -> Tensor:
    """2c (√(r² + c²) − c), rearranged where that difference would cancel."""
    square = residual * residual
    under_root = square + constant * constant
    root = under_root.where(under_root != 0, 1).sqrt()
    if result != VALUE:
        return 2 * constant * residual / root
    large = square >= constant * constant
    return 2 * constant * torch.where(large, root - constant, square / (root + constant))


def _loss(penalty: Callable[[Tensor, Tensor, int], Tensor]) -> Callable[[_Forms, int], Tensor]:
    def formula(forms: _Forms, result: int) -> Tensor:
        mask, selected = forms.mask()
        value = penalty(forms.get(RESIDUAL, selected), forms.get(CONSTANT, selected), result)
        if result != VALUE:
            value = value * forms.get(DERIVATIVE, selected)
        value = value * (forms.get(WEIGHT, selected) * mask * forms.get(SCALE, selected))
        return value if selected is None else value.where(selected, 0)

    return formula


def _moments(forms: _Forms, result: int) -> Tensor:
    """For forms p, q and a mask: the masked 1, p, q, p², p q and q², and then q itself."""
    if result == 6:
        return forms.get(1)
    mask, selected = forms.mask()
    p, q = forms.get(0, selected), forms.get(1, selected)
    first, second = ((forms.one, p, q)[factor] for factor in MOMENT_FACTORS[result])
    return first * second * mask


def _scaled_error(forms: _Forms, result: int) -> Tensor:
    """A step's squared error in units of the tolerance, and a sixth form as it is."""
    if result == 1:
        return forms.get(5)
    error, before, after, atol, rtol = (forms.get(form) for form in range(5))
    return (error / (atol + rtol * torch.maximum(before.abs(), after.abs()))).square()


def _transition(forms: _Forms, result: int) -> Tensor:
    """A normal step. One that is drawn is scored as it is stored, and as a constant."""
    mean, end = forms.get(MEAN), forms.get(POINT)
    if result in (MEAN_ITSELF, DRAWN):
        return mean + end if result == DRAWN else mean
    if result == LOG_DENSITY_OF_DRAWN:
        end = (mean + end).detach().to(forms.lead_dtype).to(forms.dtype)
    deviation = end - mean
    return forms.get(CURVATURE) * deviation * deviation + forms.get(PEAK)


def _carry(forms: _Forms, result: int) -> Tensor:
    """gain · x + rest, where x is the exact state wherever that rounds to the lead's value.

    The other results are the last two forms as they are.
    """
    if result:
        return forms.get(3 + result)
    rounded, exact, gain, rest = (forms.get(form) for form in range(4))
    # The gradient goes to the rounded state, which is the one that the caller sees.
    restored = rounded + (exact - rounded).detach()
    unchanged = (exact.to(forms.lead_dtype) == rounded) & rounded.isfinite()
    return gain * torch.where(unchanged, restored, rounded) + rest


_RESULTS: dict[str, Callable[[_Forms, int], Tensor]] = {
    "combine": _combine,
    "squared": _loss(_squared),
    "absolute": _loss(_absolute),
    "huber": _loss(_huber),
    "moments": _moments,
    "scaled_error": _scaled_error,
    "transition": _transition,
    "carry": _carry,
}
