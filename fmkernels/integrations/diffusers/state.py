"""Writes a step's result, with a float32 state behind a half-precision one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import evaluate
from fmkernels._runtime.precision import arithmetic_dtype


def write_step(
    form: Form,
    dtype: torch.dtype,
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    held: Sequence[tuple[Form, torch.dtype]] = (),
    keeps_exact: bool = True,
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    """`form` in `dtype`; the next `exact`, if that is half precision; and `held`, for later steps.

    `exact` is the last result before its rounding. In `form` it stands in for each element of
    `sample` that the pipeline handed back unchanged.
    """
    outputs = [Output(0, dtype)]
    keeps_exact = keeps_exact and dtype is not arithmetic_dtype(dtype)
    if keeps_exact:
        outputs.append(Output(0, arithmetic_dtype(dtype)))
    count, forms = len(outputs), [held_form for held_form, _ in held]
    outputs += [Output(1 + place, item[1]) for place, item in enumerate(held)]
    work = Pass("combine", sample, [form, *forms], outputs)
    if exact is not None and (exact.shape, exact.device) == (sample.shape, sample.device):
        # The lead's dtype is the one that the state was rounded to.
        lead = sample if sample.dtype is dtype else model_output
        # To a kernel, a form without terms is 1.
        zero: Form = [(0.0, None)]
        gain = [(c, None) for c, source in form if source is sample] or zero
        rest = [(c, source) for c, source in form if source is not sample] or zero
        work = Pass("carry", lead, [[(1.0, sample)], [(1.0, exact)], gain, rest, *forms], outputs)
    written = evaluate(work)
    return written[0], written[1] if keeps_exact else None, tuple(written[count:])
