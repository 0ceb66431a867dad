"""Chooses a back end, and runs a call on it.

Each back end has a `prepare(call, operands, outputs)` that returns a function to run that call.
Checking and preparing depend on no data, so both are cached by the tensors' metadata.
"""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends.call import Call
from fmkernels.backends.validation import check_call, check_no_partial_overlap

BACKENDS = ("cpu", "triton", "reference")
_MOST_PREPARED = 1024


class _Selection(threading.local):
    def __init__(self) -> None:
        self.name = ""


selection = _Selection()
_prepared: dict[tuple[Any, ...], Callable[..., None]] = {}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `"cpu"`, `"triton"` or `"reference"`, whatever their device.

    A backward pass uses the back end of its forward pass.
    """
    _check_name(name)
    previous, selection.name = selection.name, name
    try:
        yield
    finally:
        selection.name = previous


def default_backend(device: torch.device) -> str:
    return {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")


def launch(call: Call, operands: list[Tensor], out: list[Tensor] | None = None) -> list[Tensor]:
    """Runs a call on plain tensors, below autograd."""
    tensors = operands if out is None else operands + out
    key = (
        call.formula,
        call.backend,
        call.keep,
        len(operands),
        tuple(call.terms),
        tuple(call.noise),
        tuple(call.outputs),
        *[(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors],
    )
    run = _prepared.get(key)
    if run is None:
        check_call(call, operands, out)
    outputs = call.allocate(operands[0]) if out is None else out
    if run is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        run = _prepared[key] = _prepare(call, operands, outputs)
    for tensor in out or ():
        check_no_partial_overlap(tensor, tensors)
    run(call, operands, outputs, out is None)
    return outputs


def _prepare(call: Call, operands: list[Tensor], outputs: list[Tensor]) -> Callable[..., None]:
    name = call.backend or default_backend(operands[0].device)
    _check_name(name)
    if operands[0].numel() == 0:
        return _run_empty
    return importlib.import_module(f"{__name__}.{name}").prepare(call, operands, outputs)


def _run_empty(call: Call, operands: list[Tensor], outputs: list[Tensor], fresh: bool) -> None:
    for output in outputs:
        output.zero_()


def _check_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
