"""Fused passes over linear forms: the whole interface between the mathematics and the kernels."""

import torch
from torch import Tensor

from fmkernels.backends import launch_into, runs_on_host
from fmkernels.backends.call import Call, aligned
from fmkernels.ops.autograd import run
from fmkernels.ops.library import call_op_out
from fmkernels.ops.memo import layouts, memoized
from fmkernels.ops.opaque import opaque_op
from fmkernels.ops.posterior import PointSet
from fmkernels.ops.routing import is_plain, is_readable, is_transformed, needs_gradient
from fmkernels.ops.sharded import agreed, is_sharded
from fmkernels.ops.terms import (
    Affine,
    Coefficient,
    Draw,
    Form,
    Lowered,
    Source,
    lower,
    stored,
    summed,
)

__all__ = [
    "Affine",
    "Call",
    "Coefficient",
    "Draw",
    "Form",
    "Lowered",
    "PointSet",
    "Source",
    "agreed",
    "aligned",
    "combination",
    "is_plain",
    "is_readable",
    "is_sharded",
    "layouts",
    "lower",
    "memoized",
    "opaque_op",
    "run",
    "run_into",
    "runs_on_host",
    "stored",
    "summed",
]


def combination(
    lead: Tensor, *outputs: tuple[Form, torch.dtype, *tuple[torch.dtype, ...]]
) -> Lowered:
    """A pass that stores each form in its dtypes, with `lead`'s shape and memory format."""
    codes: list[int] = []
    for number, output in enumerate(outputs):
        for dtype in output[1:]:
            codes += stored(number, dtype)
    return lower("combine", lead, [output[0] for output in outputs], codes)


def run_into(call: Call, operands: list[Tensor]) -> Tensor:
    """Runs a combination that writes over its lead."""
    out = operands[0]
    if needs_gradient(operands):
        raise ValueError("out cannot be used while it or an input requires grad")
    if call.pinned or is_plain(operands):
        launch_into(call, operands, [out])
    elif is_transformed() or any(map(is_sharded, operands)):
        out.copy_(run(call, operands)[0])
    else:
        call_op_out(call, operands, [out])
    return out
