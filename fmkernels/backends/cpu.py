"""The C++ kernels of `csrc`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels.backends.call import FORMULAS, Call, grouped
from fmkernels.backends.layout import plan_layout


def prepare(call: Call, operands: list[Tensor], outputs: list[Tensor]) -> Callable[..., None]:
    if not operands[0].is_cpu:
        raise ValueError(f"the cpu back end cannot run tensors on {operands[0].device}")
    layout = plan_layout(call, operands, outputs)
    return _C.prepare(
        torch.get_num_threads,
        FORMULAS.index(call.formula),
        layout.wide,
        layout.sizes,
        layout.kept,
        list(zip(layout.dtype_codes, layout.strides)),
        grouped(call.terms, 3),
        call.outputs[::3],
    )
