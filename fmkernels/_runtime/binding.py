"""Turns a call into a launch for tensors with its operands' layouts."""

import importlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._runtime.context import check_backend, default_backend
from fmkernels._runtime.kernel import Call, Launch
from fmkernels._runtime.torch_private import allocator


def bind(call: Call) -> tuple[Launch, list[Tensor]]:
    """The launch, which records no graph, and unwritten tensors like its outputs."""
    call.kernel.check(call)
    with torch.no_grad():
        outputs = call.kernel.allocate(call.program, call.operands)
    return _bind(call, outputs), outputs


def bind_in_place(call: Call) -> Launch:
    """A launch that writes over its first operand, and returns nothing."""
    call.kernel.check(call)
    out, *others = call.operands
    made = call.kernel.allocate(call.program, [torch.empty_like(out, device="meta"), *others])
    # A second output could read an operand that the first has overwritten.
    if [(x.shape, x.dtype) for x in made] != [(out.shape, out.dtype)]:
        raise ValueError("out must have the shape and the dtype of the one output")
    if _overlaps_itself(out):
        raise ValueError("out has elements that share one memory location")
    write = _bind(call, [out])

    def launch(numbers: tuple[Any, ...], out: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        _check_no_partial_overlap(out, others)
        write(numbers, out, *others)
        torch.autograd.graph.increment_version(out)
        return ()

    return launch


def _bind(call: Call, outputs: list[Tensor]) -> Launch:
    kernel, program, device = call.kernel, call.program, call.operands[0].device
    backend = call.backend or default_backend(device)
    check_backend(backend)
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end cannot run tensors on {device}")
    if backend in kernel.launchers and all(x.numel() for x in call.operands):
        launcher = importlib.import_module(kernel.launchers[backend])
        if launch := launcher.bind(program, call.operands, outputs):
            return launch
    in_place = outputs[0] is call.operands[0]

    def by_reference(numbers: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        targets = operands[:1] if in_place else kernel.allocate(program, operands)
        values = kernel.reference(Call(kernel, program, numbers, operands, backend))
        return tuple(target.copy_(value) for target, value in zip(targets, values))

    return by_reference


def buffers(
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    used: Container[int],
    spent: Mapping[int, int] = {},
) -> _C.Buffers:
    """For a launcher: bounds checks on the `used` operands, and allocators of new outputs.

    `spent` gives, by the place of an output, that of the operand that becomes it.
    """
    spans = [span_in_bytes(x) if k in used else 0 for k, x in enumerate(operands)]
    allocators = [
        (None, (spent[k],)) if k in spent else allocator(x)
        for k, x in enumerate(outputs)
        if x is not operands[0]
    ]
    return _C.Buffers(spans, allocators)


def span_in_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _check_no_partial_overlap(out: Tensor, others: Sequence[Tensor]) -> None:
    """A launch may write over an operand only element for element."""
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for other in others:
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
