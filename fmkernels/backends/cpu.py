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
    plan = _C.Plan(
        FORMULAS.index(call.formula),
        layout.wide,
        layout.sizes,
        layout.kept,
        list(zip(layout.dtype_codes, layout.strides)),
        grouped(call.terms, 3),
        call.outputs[::3],
    )

    def run(call: Call, operands: list[Tensor], outputs: list[Tensor], fresh: bool) -> None:
        threads = torch.get_num_threads()
        _C.run(
            plan, operands, outputs, call.scalars, call.first_indices, call.divisor, fresh, threads
        )

    return run
