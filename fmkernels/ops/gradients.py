"""Derivatives of fused passes, as further fused passes.

A form's derivative with respect to any operand is again a form, so `combine` is closed under
differentiation, and each first derivative of a loss is one more pass of the same loss formula.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends import reference
from fmkernels.backends.call import (
    ABSENT,
    CONSTANT,
    DERIVATIVE,
    GRADIENT,
    LOSSES,
    MASK,
    MAX_FORMS,
    MOMENT_FACTORS,
    RESIDUAL,
    VALUE,
    WEIGHT,
    Call,
    grouped,
)
from fmkernels.ops.terms import Affine, Coefficient, Draw, Form, Source, lower, stored, summed

Run = Callable[[Call, list[Tensor]], Sequence[Tensor]]


def operands_to_save(
    call: Call, operands: Sequence[Tensor], wanted: Container[int]
) -> Sequence[Tensor | None]:
    """The operands that the gradients read. A sum with constant coefficients reads none."""
    if call.formula != "combine":
        return operands
    saved: list[Tensor | None] = [None] * len(operands)
    for factor, source in zip(call.terms[1::3], call.terms[2::3]):
        if factor != ABSENT and source != ABSENT:
            if source in wanted:
                saved[factor] = operands[factor]
            if factor in wanted:
                saved[source] = operands[source]
    return saved


@dataclass
class Backward:
    """The gradients of one call, given those of its outputs."""

    call: Call
    operands: Sequence[Any]  # None where `operands_to_save` left one out
    # The shape and dtype of each operand that needs a gradient.
    wanted: dict[int, tuple[torch.Size, torch.dtype]]
    shape: torch.Size
    run: Run

    def gradients(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        if self.call.formula == "combine":
            return self._of_combine(upstream)
        if self._is_fused_loss():
            assert upstream[0] is not None
            return self._of_loss(upstream[0])
        if self._are_fused_moments():
            return self._of_moments(upstream)
        return self._by_autograd(upstream)

    def _of_combine(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        grads = [
            (result, grad / self.call.divisor if is_summed else grad)
            for (result, _, is_summed), grad in zip(grouped(self.call.outputs, 3), upstream)
            if grad is not None
        ]
        lead = grads[0][1]
        if lead.shape != self.shape:
            lead = lead.new_empty(()).expand(self.shape)

        gradients: dict[int, Tensor] = {}
        whole: dict[int, Form] = {}
        for index, (shape, dtype) in self.wanted.items():
            form = [
                (coefficient, grad)
                for result, grad in grads
                for coefficient in self._derivative(result, index)
            ]
            if not form:
                continue
            if shape != self.shape:
                gradients[index] = self._reduce("combine", lead, [form], 0, index)
            elif len(form) == 1 and form[0][0] == 1 and form[0][1].shape == shape:
                gradients[index] = form[0][1].to(dtype)
            else:
                whole[index] = form
        for batch in grouped(list(whole), MAX_FORMS):
            outputs = [n for k, index in enumerate(batch) for n in stored(k, self.wanted[index][1])]
            forms = [whole[index] for index in batch]
            gradients.update(zip(batch, self._evaluate("combine", lead, forms, outputs)))
        return gradients

    def _is_fused_loss(self) -> bool:
        call = self.call
        return (
            call.formula in LOSSES
            and call.outputs[::3] == [VALUE]
            and call.terms[-3] < DERIVATIVE
            and not torch.is_grad_enabled()
            and not any(
                self._derivative(form, index) for form in (MASK, CONSTANT) for index in self.wanted
            )
        )

    def _of_loss(self, grad: Tensor) -> dict[int, Tensor]:
        scale: Coefficient = 1.0
        if self.call.outputs[2] and isinstance(self.call.divisor, torch.SymInt):
            grad = grad / self.call.divisor
        elif self.call.outputs[2]:
            scale = 1 / self.call.divisor
        residual, weight, mask, constant = (self._form(form) for form in range(DERIVATIVE))
        gradients: dict[int, Tensor] = {}
        for index in self.wanted:
            for form, result in ((RESIDUAL, GRADIENT), (WEIGHT, VALUE)):
                derivative = [(coefficient, None) for coefficient in self._derivative(form, index)]
                if not derivative:
                    continue
                forms: list[Form] = [residual, weight, mask, constant, [], [(scale, grad)]]
                forms[DERIVATIVE if form == RESIDUAL else WEIGHT] = derivative
                part = self._reduce(self.call.formula, self.operands[0], forms, result, index)
                gradients[index] = gradients[index] + part if index in gradients else part
        return gradients

    def _are_fused_moments(self) -> bool:
        """Without a mask, their gradients with respect to whole sources are forms again."""
        call = self.call
        return (
            call.formula == "moments"
            and set(call.terms[::3]) == {0, 1}
            and call.divisor == 1
            and all(
                shape == self.shape and index not in call.terms[1::3]
                for index, (shape, _) in self.wanted.items()
            )
        )

    def _of_moments(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        factors: list[Form] = [[(1.0, None)], self._form(0), self._form(1)]
        gradients: dict[int, Tensor] = {}
        for index, (_, dtype) in self.wanted.items():
            total: dict[int, tuple[Coefficient, Source | None]] = {}
            for result, grad in zip(self.call.outputs[::3], upstream):
                a, b = MOMENT_FACTORS[result]
                for own, other in () if grad is None else ((a, b), (b, a)):
                    for slope in self._derivative(own - 1, index):
                        for coefficient, source in factors[other]:
                            term = Affine(grad) * (slope * coefficient)
                            total[id(source)] = term + total.get(id(source), (0.0,))[0], source
            if total:
                forms, outputs = [list(total.values())], stored(0, dtype)
                (gradients[index],) = self._evaluate("combine", self.operands[0], forms, outputs)
        return gradients

    def _by_autograd(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh aliases keep apart operands that depend on each other, as `pred` does on `t`.
            operands = [operand.view_as(operand) for operand in self.operands]
            pairs = [
                (output, grad)
                for output, grad in zip(reference.evaluate(self.call, operands), upstream)
                if grad is not None and output.requires_grad
            ]
            if not pairs:
                return {}
            gradients = torch.autograd.grad(
                [output for output, _ in pairs],
                [operands[index] for index in self.wanted],
                [grad for _, grad in pairs],
                create_graph=create_graph,
                allow_unused=True,
            )
        return dict(zip(self.wanted, gradients))

    def _reduce(
        self, formula: str, lead: Tensor, forms: Sequence[Form], result: int, index: int
    ) -> Tensor:
        """A result, summed over the axes along which operand `index` is broadcast."""
        shape, dtype = self.wanted[index]
        if shape == self.shape:
            return self._evaluate(formula, lead, forms, stored(result, dtype))[0]
        keep = max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
        output = stored if keep == len(self.shape) else summed
        exact = torch.promote_types(dtype, torch.float32)
        (total,) = self._evaluate(formula, lead, forms, output(result, exact), keep)
        return total.sum_to_size(shape[:keep]).reshape(shape).to(dtype)

    def _evaluate(
        self, formula: str, lead: Tensor, forms: Sequence[Form], outputs: list[int], keep: int = 0
    ) -> Sequence[Tensor]:
        call, operands = lower(formula, lead, forms, outputs, keep)
        call.backend = self.call.backend
        return self.run(call, operands)

    def __post_init__(self) -> None:
        call = self.call
        self._values: list[Source | None] = [*self.operands, None]  # ABSENT indexes the None
        noise = call.noise_strides(len(self.shape))
        for (index, strides), first_index in zip(noise.items(), call.first_indices):
            self._values[index] = Draw(self.operands[index], first_index, strides)
        self._terms = list(zip(grouped(call.terms, 3), grouped(call.scalars, 2)))

    def _coefficient(self, factor: int, offset: float, slope: float) -> Coefficient:
        return offset if factor == ABSENT else Affine(self._values[factor], slope, offset)

    def _form(self, wanted: int) -> Form:
        return [
            (self._coefficient(factor, offset, slope), self._values[source])
            for (form, factor, source), (offset, slope) in self._terms
            if form == wanted
        ]

    def _derivative(self, wanted: int, index: int) -> list[Coefficient]:
        """The parts of a form's derivative with respect to one operand."""
        parts = []
        for (form, factor, source), (offset, slope) in self._terms:
            if form == wanted and source == index:
                parts.append(self._coefficient(factor, offset, slope))
            if form == wanted and factor == index:
                parts.append(slope if source == ABSENT else Affine(self._values[source], slope))
        return parts
