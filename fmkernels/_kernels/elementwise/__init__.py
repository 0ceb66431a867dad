"""The fused pass over linear forms, which is nearly all that the mathematics asks of kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms import derivatives
from fmkernels._forms.coefficients import Affine, Form, value_of
from fmkernels._forms.lowering import Lifted, Pass, Stored, lower
from fmkernels._forms.program import Output, Program, stored_value
from fmkernels._forms.values import Derived, Draw, Source
from fmkernels._kernels.elementwise import early_gradient, examples, reference, shards, validation
from fmkernels._runtime.context import context, is_recording, needs_gradient, runs_on_host
from fmkernels._runtime.dispatch import run, run_in_place
from fmkernels._runtime.kernel import Call, Kernel, Origin, Tangents
from fmkernels._runtime.library import declare
from fmkernels._runtime.recorder import Unplannable

# A form, and each dtype in which it is written.
Written: TypeAlias = tuple[Form, *tuple[torch.dtype, ...]]

# Every thread of a GPU runs a pass's instructions, and many GPUs are slow in float64.
_MOST_WIDE_INSTRUCTIONS = 8
# From this size up, a CPU reads a float32 tensor sooner than it draws the noise again.
_FEWEST_ELEMENTS_TO_STORE = 2**16


def evaluate(work: Pass, backend: str | None = None) -> Sequence[Tensor]:
    """The pass's outputs, and then its stored coefficients."""
    backend = context.backend if backend is None else backend
    if work.stored and not is_recording():
        stored = [_by_torch(item, work.lead) for item in work.stored]
        return [*(evaluate(work._replace(stored=()), backend) if work.outputs else ()), *stored]
    program, numbers, operands = lower(work)
    if work.stored and needs_gradient(
        [operands[k] for k in program.coefficient_inputs() if k < len(operands)]
    ):
        raise Unplannable("a stored coefficient needs a gradient")
    if (
        len(program.instructions) > _MOST_WIDE_INSTRUCTIONS
        and work.outputs
        and program.has_wide_instructions(operands)
        and not program.is_wide(operands)
    ):
        return _with_coefficients_first(work, backend)
    return run(Call(ELEMENTWISE, program, numbers, operands, backend))


def combine(lead: Tensor, *outputs: Written) -> Sequence[Tensor]:
    """Each form in its dtypes, with `lead`'s shape and memory format, from one pass."""
    return evaluate(combination(lead, outputs))


def combination(lead: Tensor, outputs: Sequence[Written], stored: Sequence[Stored] = ()) -> Pass:
    results = [Output(k, dtype) for k, output in enumerate(outputs) for dtype in output[1:]]
    return Pass("combine", lead, [output[0] for output in outputs], results, 0, 1.0, stored)


def combine_into(out: Tensor, form: Form) -> None:
    lowered = lower(combination(out, [(form, out.dtype)]))
    run_in_place(Call(ELEMENTWISE, *lowered, context.backend))


def store(lead: Tensor, *coefficients: Stored) -> Sequence[Tensor]:
    """Coefficients as new tensors, on `lead`'s device."""
    return evaluate(Pass("combine", lead, (), (), 0, 1.0, coefficients))


def is_worth_storing(form: Form, lead: Tensor) -> bool:
    """Whether a later pass would rather read `form` in float32 than compute it again."""
    if not runs_on_host(lead) or lead.dtype is torch.float64:
        return False
    draws = any([isinstance(source, Draw) for _, source in form])  # noqa: C419
    if torch.compiler.is_compiling():  # there, the later pass would read copies of the sources
        return draws or len(form) > 1
    return draws and lead.numel() >= _FEWEST_ELEMENTS_TO_STORE


def _by_torch(item: Stored, lead: Tensor) -> Tensor:
    value = value_of(item.coefficient)
    if isinstance(value, Tensor):
        return stored_value(value, item.dtype, item.shape)
    return torch.full(tuple(item.shape), value, dtype=item.dtype, device=lead.device)


def _with_coefficients_first(work: Pass, backend: str) -> Sequence[Tensor]:
    """Leaves the instructions to a small pass of their own."""
    factors = {
        id(coefficient.factor): coefficient.factor
        for form in work.forms
        for coefficient, _ in form
        if isinstance(coefficient, Affine) and isinstance(coefficient.factor, Derived)
    }
    wanted = [Stored(Affine(x), torch.float32, x.shape) for x in factors.values()]
    found = evaluate(Pass("combine", work.lead, (), (), stored=[*wanted, *work.stored]), backend)
    computed = dict(zip(factors, found))

    def ready(c: Any, source: Source | None) -> tuple[Any, Source | None]:
        known = isinstance(c, Affine) and id(c.factor) in computed
        return (Affine(computed[id(c.factor)], c.slope, c.offset) if known else c), source

    forms = [[ready(*term) for term in form] for form in work.forms]
    return [*evaluate(work._replace(forms=forms, stored=()), backend), *found[len(wanted) :]]


def _allocate(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    lead = operands[0]
    outputs = [
        lead.new_empty(lead.shape[: program.keep], dtype=dtype)
        if summed
        else torch.empty_like(lead, dtype=dtype)
        for _, dtype, summed in program.outputs
    ]
    return outputs + [
        lead.new_empty(shape, dtype=dtype) for _, dtype, shape in program.value_outputs
    ]


def _gradients(
    origin: Origin, numbers: Sequence[Any], operands: Sequence[Any], upstream: Sequence[Any]
) -> dict[int, Tensor] | None:
    on_backend = partial(evaluate, backend=origin.backend)
    return derivatives.Backward(origin, numbers, operands, on_backend).gradients(upstream)


def _tangents(call: Call, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents] | None:
    if call.program.value_outputs:
        return None
    lifted = Lifted(call.program, call.numbers, call.operands, call.program.is_wide(call.operands))
    return derivatives.forward_mode(lifted, tangents, partial(evaluate, backend=call.backend))


def _with_noise_drawn(call: Call) -> Call:
    """The reference's own noise is a hundred torch ops, where a kernel draws it in one pass."""
    program, operands, shape = call.program, list(call.operands), call.operands[0].shape
    first = program.divisor_place + 1
    if not program.terms or (len(operands) == 2 and len(program.terms) == 1 and program.noises):
        return call  # it is such a draw itself, from a batch of seeds
    dtype = torch.float64 if program.is_wide(operands) else torch.float32
    for (index, strides), first_index in zip(program.noises, call.numbers[first:]):
        seed = operands[index]
        lead = torch.empty((), dtype=dtype, device=seed.device).expand(shape)
        work = combination(lead, [([(1.0, Draw(seed, first_index, strides))], dtype)])
        (operands[index],) = evaluate(work, call.backend)
    numbers = call.numbers[:first] + call.numbers[first + len(program.noises) :]
    return Call(ELEMENTWISE, program._replace(noises=()), numbers, operands, call.backend)


ELEMENTWISE: Kernel = declare(
    Kernel(
        name="elementwise",
        program=Program,
        allocate=_allocate,
        check=validation.check,
        reference=reference.evaluate,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=lambda rng, size: Call(ELEMENTWISE, *examples.random_pass(rng, size), ""),
        gradients=_gradients,
        saves=derivatives.operands_to_save,
        coefficients=Program.coefficients,
        constant_outputs=lambda program: len(program.value_outputs),
        own_autograd=early_gradient.early_loss,
        tangents=_tangents,
        prepare_reference=_with_noise_drawn,
        on_shards=shards.run_on_shards,
        writes_in_place=True,
    )
)
