"""Derivatives of fused passes, as further fused passes.

A form's derivative with respect to any operand is again a form, so `combine` is closed under
differentiation, and each first derivative of a loss is one more pass of the same loss formula.
Where a rule gives None, the reference is differentiated instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient, Form, plus
from fmkernels._forms.lowering import Lifted, Pass
from fmkernels._forms.program import (
    ABSENT,
    CONSTANT,
    CURVATURE,
    DERIVATIVE,
    GRADIENT,
    LOG_DENSITY_OF_GIVEN,
    LOSSES,
    MASK,
    MAX_FORMS,
    MEAN,
    MEAN_ITSELF,
    MOMENT_FACTORS,
    POINT,
    RESIDUAL,
    SCALE,
    VALUE,
    WEIGHT,
    Output,
)
from fmkernels._forms.values import Source
from fmkernels._runtime.kernel import Call, Origin, Tangents

Evaluate: TypeAlias = Callable[[Pass], Sequence[Tensor]]


def operands_to_save(call: Call, wanted: Sequence[int]) -> Sequence[int] | None:
    """The operands that the gradients read. A sum with constant coefficients reads none."""
    program = call.program
    if program.formula != "combine":
        return None
    read = program.coefficient_inputs() if program.instructions else set()
    for _, factor, source in program.terms:
        if ABSENT not in (factor, source):
            read |= {factor} if source in wanted else set()
            read |= {source} if factor in wanted else set()
    return [index for index in range(len(call.operands)) if index in read]


def _is_plain_loss(lifted: Lifted, varying: Sequence[int]) -> bool:
    """Whether it is a loss's value, in which only the residual and the weight vary."""
    program = lifted.program
    return (
        program.formula in LOSSES
        and [output.result for output in program.outputs] == [VALUE]
        and program.terms[-1].form < DERIVATIVE
        and not any(lifted.derivative(form, k) for form in (MASK, CONSTANT, SCALE) for k in varying)
    )


class Backward:
    """The gradients of one pass, given those of its outputs."""

    def __init__(
        self, origin: Origin, numbers: Sequence[Any], operands: Sequence[Any], evaluate: Evaluate
    ) -> None:
        self.origin, self.program, self.evaluate = origin, origin.program, evaluate
        self.lifted = Lifted(origin.program, numbers, operands, torch.float64 in origin.dtypes)
        self.shape = origin.shapes[0]

    def gradients(self, upstream: Sequence[Any]) -> dict[int, Tensor] | None:
        if self.program.formula == "combine":
            return self._of_combine(upstream)
        if _is_plain_loss(self.lifted, self.origin.wanted) and not torch.is_grad_enabled():
            return self._of_loss(upstream[0])
        if self._are_fused_moments():
            return self._of_moments(upstream)
        if self._is_scored_transition():
            return self._of_transition(*upstream[:2])
        return None

    def _scaled(self, output: Output, grad: Tensor) -> tuple[Coefficient, Tensor]:
        """The upstream gradient of a result's every element, as a term."""
        if not output.summed:
            return 1.0, grad
        divisor = self.lifted.divisor
        return (1.0, grad / divisor) if isinstance(divisor, torch.SymInt) else (1 / divisor, grad)

    def _of_combine(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        grads = [
            (output.result, *self._scaled(output, grad))
            for output, grad in zip(self.program.outputs, upstream)
            if grad is not None
        ]
        if not grads:
            return {}
        lead = grads[0][2]
        if lead.shape != self.shape:
            lead = lead.new_empty(()).expand(self.shape)

        gradients: dict[int, Tensor] = {}
        whole: list[tuple[int, Form]] = []
        for index in self.origin.wanted:
            form = [
                (scale * coefficient, grad)
                for result, scale, grad in grads
                for coefficient in self.lifted.derivative(result, index)
            ]
            if not form:
                continue
            if self.origin.shapes[index] != self.shape:
                gradients[index] = self._reduce("combine", lead, [form], 0, index)
            elif len(form) == 1 and form[0][0] == 1 and self._fits(form[0][1], index):
                gradients[index] = form[0][1]
            else:
                whole.append((index, form))
        for first in range(0, len(whole), MAX_FORMS):
            indices, forms = zip(*whole[first : first + MAX_FORMS])
            outputs = [Output(k, self.origin.dtypes[index]) for k, index in enumerate(indices)]
            gradients.update(zip(indices, self.evaluate(Pass("combine", lead, forms, outputs))))
        return gradients

    def _fits(self, grad: Tensor, index: int) -> bool:
        return (grad.shape, grad.dtype) == (self.origin.shapes[index], self.origin.dtypes[index])

    def _of_loss(self, grad: Tensor) -> dict[int, Tensor] | None:
        lifted = self.lifted
        scale = lifted.form(SCALE) or [(1.0, None)]
        if any(source is not None for _, source in scale):
            return None
        gain, grad = self._scaled(self.program.outputs[0], grad)
        gradients: dict[int, Tensor] = {}
        for index in self.origin.wanted:
            for form, result in ((RESIDUAL, GRADIENT), (WEIGHT, VALUE)):
                derivative = [(part, None) for part in lifted.derivative(form, index)]
                if not derivative:
                    continue
                forms: list[Form] = [lifted.form(number) for number in range(SCALE)]
                forms += [[(gain * coefficient, grad) for coefficient, _ in scale], []]
                forms[DERIVATIVE if form == RESIDUAL else WEIGHT] = derivative
                part = self._reduce(self.program.formula, lifted.values[0], forms, result, index)
                gradients[index] = gradients[index] + part if index in gradients else part
        return gradients

    def _are_fused_moments(self) -> bool:
        """Without a mask, their gradients with respect to whole sources are forms again."""
        terms = self.program.terms
        return (
            self.program.formula == "moments"
            and {term.form for term in terms} == {0, 1}
            and self.lifted.divisor == 1
            and all(output.summed or output.result == 6 for output in self.program.outputs)
            and self._wants_whole_sources()
        )

    def _wants_whole_sources(self) -> bool:
        factors = [term.factor for term in self.program.terms]
        return all(
            self.origin.shapes[k] == self.shape and k not in factors for k in self.origin.wanted
        )

    def _of_moments(self, upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
        lifted = self.lifted
        factors: list[Form] = [[(1.0, None)], lifted.form(0), lifted.form(1)]
        gradients: dict[int, Tensor] = {}
        for index in self.origin.wanted:
            total: dict[int, tuple[Coefficient, Source | None]] = {}
            for output, grad in zip(self.program.outputs, upstream):
                a, b = MOMENT_FACTORS[output.result]
                for own, other in () if grad is None else ((a, b), (b, a)):
                    for slope in lifted.derivative(own - 1, index):
                        for coefficient, source in factors[other]:
                            term = Affine(grad) * (slope * coefficient)
                            total[id(source)] = term + total.get(id(source), (0.0,))[0], source
            if total:
                outputs = [Output(0, self.origin.dtypes[index])]
                work = Pass("combine", lifted.values[0], [list(total.values())], outputs)
                (gradients[index],) = self.evaluate(work)
        return gradients

    def _is_scored_transition(self) -> bool:
        """Of a given step, with a gradient for nothing but the sources of its mean."""
        terms = self.program.terms
        return (
            self.program.formula == "transition"
            and [(output.result, output.summed) for output in self.program.outputs]
            == [(MEAN_ITSELF, False), (LOG_DENSITY_OF_GIVEN, True)]
            and [term.source for term in terms if term.form == CURVATURE] == [ABSENT]
            and {MEAN, POINT} <= {term.form for term in terms}
            and all(term.form == MEAN for term in terms if term.source in self.origin.wanted)
            and self._wants_whole_sources()
        )

    def _of_transition(
        self, of_mean: Tensor | None, of_density: Tensor | None
    ) -> dict[int, Tensor]:
        lifted = self.lifted
        total: Form = [] if of_mean is None else [(1.0, of_mean)]
        if of_density is not None:
            scale, grad = self._scaled(self.program.outputs[1], of_density)
            gain = Affine(grad) * (2.0 * scale * lifted.form(CURVATURE)[0][0])
            total = plus(plus(total, gain, lifted.form(MEAN)), -gain, lifted.form(POINT))
        gradients: dict[int, Tensor] = {}
        for index in self.origin.wanted:
            if parts := lifted.derivative(MEAN, index):
                slope = sum(parts[1:], parts[0])
                form = [
                    (slope * coefficient, source) for coefficient, source in total or [(0.0, None)]
                ]
                outputs = [Output(0, self.origin.dtypes[index])]
                (gradients[index],) = self.evaluate(
                    Pass("combine", lifted.values[0], [form], outputs)
                )
        return gradients

    def _reduce(
        self, formula: str, lead: Tensor, forms: Sequence[Form], result: int, index: int
    ) -> Tensor:
        """A result, summed over the axes along which operand `index` is broadcast."""
        shape, dtype = self.origin.shapes[index], self.origin.dtypes[index]
        if shape == self.shape:
            return self.evaluate(Pass(formula, lead, forms, [Output(result, dtype)]))[0]
        keep = max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)
        exact = torch.promote_types(dtype, torch.float32)
        outputs = [Output(result, exact, keep < len(self.shape))]
        (total,) = self.evaluate(Pass(formula, lead, forms, outputs, keep))
        if self._fits(total, index):
            return total
        return total.sum_to_size(shape[:keep]).reshape(shape).to(dtype)


def forward_mode(
    lifted: Lifted, tangents: Tangents, evaluate: Evaluate
) -> tuple[Sequence[Tensor], Tangents] | None:
    """A pass's outputs and their tangents. Where both fit in one pass, noise is drawn once."""
    program, lead = lifted.program, lifted.values[0]
    varying = [index for index, tangent in enumerate(tangents) if tangent is not None]
    forms = [lifted.form(number) for number in range(program.terms[-1].form + 1)]
    outputs = list(program.outputs)

    def tangent_of(form: int) -> Form:
        return [(part, tangents[k]) for k in varying for part in lifted.derivative(form, k)]

    def run(forms: Sequence[Form], outputs: Sequence[Output]) -> Sequence[Tensor]:
        return evaluate(Pass(program.formula, lead, forms, outputs, program.keep, lifted.divisor))

    if program.formula == "combine":
        rates = [tangent_of(number) or [(0.0, None)] for number in range(len(forms))]
        if 2 * len(forms) > MAX_FORMS:
            return run(forms, outputs), run(rates, outputs)
        later = [output._replace(result=output.result + len(forms)) for output in outputs]
        both = run([*forms, *rates], outputs + later)
        return both[: len(outputs)], both[len(outputs) :]
    if not _is_plain_loss(lifted, varying):
        return None
    forms += [[]] * (DERIVATIVE - len(forms))
    rate = tangent_of(RESIDUAL) or [(0.0, None)]
    value, tangent = run([*forms, rate], [outputs[0], outputs[0]._replace(result=GRADIENT)])
    if rate := tangent_of(WEIGHT):
        tangent = tangent + run([forms[RESIDUAL], rate, *forms[MASK:]], outputs)[0]
    return [value], [tangent]
