"""Fused passes over linear forms: the whole interface between the mathematics and the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.backends import reference
from fmkernels.ops.autograd import run
from fmkernels.ops.library import call_op_out, launch_out
from fmkernels.ops.routing import is_plain, is_readable, is_transformed, needs_gradient
from fmkernels.ops.terms import Affine, Coefficient, Draw, Form, Source, lower, stored, summed

__all__ = [
    "Affine",
    "Coefficient",
    "Draw",
    "Form",
    "Source",
    "combine",
    "combine_into",
    "evaluate",
    "is_readable",
    "stored",
    "summed",
]


def evaluate(
    formula: str,
    lead: Tensor,
    forms: Sequence[Form],
    outputs: list[int],
    keep: int = 0,
    divisor: float = 1.0,
) -> Sequence[Tensor]:
    """One pass over `lead`'s shape; `fmkernels.backends.call` explains the arguments."""
    return run(*lower(formula, lead, forms, outputs, keep, divisor))


def combine(lead: Tensor, form: Form, dtype: torch.dtype | None = None) -> Tensor:
    """One form, with `lead`'s shape and memory format, and by default its dtype."""
    return run(*lower("combine", lead, (form,), stored(0, dtype or lead.dtype)))[0]


def combine_into(out: Tensor, form: Form) -> Tensor:
    call, operands = lower("combine", out, (form,), stored(0, out.dtype))
    if needs_gradient(operands):
        raise ValueError("out cannot be used while it or an input requires grad")
    if is_plain(operands):
        launch_out(call, operands, [out])
    elif is_transformed():
        out.copy_(reference.evaluate(call, operands)[0])
    else:
        call_op_out(call, operands, [out])
    return out
