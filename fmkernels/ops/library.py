"""The `torch.library` ops: one for each formula, and `combine_out`. They share one schema."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends import launch, launch_into
from fmkernels.backends.call import FORMULAS, Call

_ARGUMENTS = (
    "Tensor[] operands, int[] terms, float[] scalars, SymInt[] noise, SymInt[] first_indices, "
    "int[] outputs, int keep, Scalar divisor, str backend"
)
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("fmkernels", "DEF")


def call_op(call: Call, operands: list[Tensor]) -> list[Tensor]:
    return getattr(torch.ops.fmkernels, call.formula).default(operands, *call.op_arguments())


def call_op_out(call: Call, operands: list[Tensor], out: list[Tensor]) -> None:
    torch.ops.fmkernels.combine_out.default(out, operands, *call.op_arguments())


def _kernel(formula: str, operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    return launch(Call(formula, *arguments), operands)


def _kernel_out(out: list[Tensor], operands: list[Tensor], *arguments: Any) -> None:
    launch_into(Call("combine", *arguments), operands, out)


def _fake(formula: str, operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    return Call(formula, *arguments).allocate(operands[0])


for _name in FORMULAS:
    library.define(f"{_name}({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
    library.impl(_name, partial(_kernel, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fmkernels::{_name}", partial(_fake, _name), lib=library)

library.define(f"combine_out(Tensor(a!)[] out, {_ARGUMENTS}) -> ()", tags=_TAGS)
library.impl("combine_out", _kernel_out, "CompositeExplicitAutograd")
torch.library.register_fake("fmkernels::combine_out", lambda *arguments: None, lib=library)
