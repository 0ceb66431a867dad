"""Refuses any call that would make a kernel leave its tensors.

The public functions give friendlier errors first. These checks also cover `torch.ops`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fmkernels.backends.call import ABSENT, DTYPES, MAX_FORMS, RESULT_COUNTS, Call, grouped


def check_call(call: Call, operands: Sequence[Tensor], out: Sequence[Tensor] | None) -> None:
    _require(len(operands) > 0, "operands is empty")
    lead = operands[0]
    _check_operands(call, operands)

    forms = call.terms[::3]
    _require(len(forms) > 0 and len(call.terms) % 3 == 0, "terms needs three entries per term")
    _require(len(call.scalars) == 2 * len(forms), "scalars needs two entries per term")
    _require(
        forms == sorted(forms) and forms[0] >= 0 and forms[-1] < MAX_FORMS,
        f"terms must be ordered by form, from 0 to {MAX_FORMS - 1}",
    )
    _require(
        all(ABSENT <= index < len(operands) for index in call.terms[1::3] + call.terms[2::3]),
        "terms names an operand that does not exist",
    )

    _require(
        len(call.outputs) > 0 and len(call.outputs) % 3 == 0, "outputs needs three entries each"
    )
    _require(0 <= call.keep <= lead.ndim, f"keep must be between 0 and {lead.ndim}")
    outputs = grouped(call.outputs, 3)
    results = RESULT_COUNTS.get(call.formula, forms[-1] + 1)
    for result, code, _ in outputs:
        _require(0 <= result < results, f"{call.formula} has no result {result} here")
        _require(0 <= code < DTYPES.index(torch.bool), f"{code} is no floating dtype's code")
    if out is None:
        return
    # A second output could read an operand that the first has overwritten.
    _require(len(out) == len(outputs) == 1, "out needs one tensor, for one output")
    for tensor, (_, code, summed) in zip(out, outputs):
        _require(
            not summed
            and (tensor.shape, tensor.dtype, tensor.device)
            == (lead.shape, DTYPES[code], lead.device),
            "out must match the first operand's shape and device, and the output's dtype",
        )
        _require(not _overlaps_itself(tensor), "out has elements that share one memory location")


def _check_operands(call: Call, operands: Sequence[Tensor]) -> None:
    lead = operands[0]
    _require(
        len(call.noise) == len(call.first_indices) * (lead.ndim + 1),
        "noise needs an operand and a stride per axis for each of first_indices",
    )
    seeds = call.noise[:: lead.ndim + 1]
    _require(
        seeds == sorted(set(seeds)) and all(0 < index < len(operands) for index in seeds),
        "noise must name operands after the first, in rising order",
    )
    _require(all(stride >= 0 for stride in call.noise), "noise strides must not be negative")
    for index, operand in enumerate(operands):
        _require(operand.device == lead.device, f"operand {index} is not on {lead.device}")
        if index in seeds:
            _require(
                operand.dtype == torch.int64 and operand.ndim == 0,
                f"operand {index} is a seed, so it must be an int64 scalar",
            )
            continue
        _require(operand.dtype in DTYPES, f"operand {index} has unsupported dtype {operand.dtype}")
        _require(
            operand.ndim <= lead.ndim
            and all(size in (1, full) for size, full in zip(operand.shape, lead.shape)),
            f"operand {index} of shape {list(operand.shape)} does not broadcast "
            f"along the leading axes of {list(lead.shape)}",
        )


def check_no_partial_overlap(out: Tensor, others: Sequence[Tensor]) -> None:
    """An elementwise pass may write over an operand only element for element."""
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for other in others:
        if other is out:
            continue
        storage = other.untyped_storage()
        if storage.data_ptr() >= end or storage.data_ptr() + storage.nbytes() <= start:
            continue
        mine, theirs = _Footprint(out), _Footprint(other)
        if mine.__array_interface__ != theirs.__array_interface__ and np.shares_memory(
            np.asarray(mine), np.asarray(theirs)
        ):
            raise ValueError("out partly overlaps an input; it must be that input or apart from it")


class _Footprint:
    """A tensor's addresses, for NumPy's exact overlap solver. Nothing reads through them."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(
                stride * size if length > 1 else 0
                for length, stride in zip(tensor.shape, tensor.stride())
            ),
        }


def _overlaps_itself(tensor: Tensor) -> bool:
    """True unless each axis steps past all that the smaller strides reach."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
