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

from fmkernels.backends.call import Call, Prepared
from fmkernels.backends.validation import check_call, check_no_partial_overlap

BACKENDS = ("cpu", "triton", "reference")
_MOST_PREPARED = 1024


class _Selection(threading.local):
    def __init__(self) -> None:
        self.name = ""


selection = _Selection()
_prepared: dict[tuple[Any, ...], Prepared] = {}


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


def runs_on_host(tensor: Tensor) -> bool:
    """Whether ops on `tensor` take the CPU's strategies; Triton's interpreter takes a GPU's."""
    return tensor.is_cpu and selection.name != "triton"


def launch(call: Call, operands: list[Tensor]) -> list[Tensor]:
    """Runs a call on plain tensors, below autograd."""
    run, allocators = call.prepared or _lookup(call, operands, None)
    outputs = []
    for allocate in allocators:
        outputs.append(allocate(operands[0]))
    run(call, operands, outputs, True)
    return outputs


def launch_into(call: Call, operands: list[Tensor], out: list[Tensor]) -> None:
    run, _ = call.prepared or _lookup(call, operands, out)
    for tensor in out:
        check_no_partial_overlap(tensor, operands + out)
    run(call, operands, out, False)
    torch.autograd.graph.increment_version(out)


def _lookup(call: Call, operands: list[Tensor], out: list[Tensor] | None) -> Prepared:
    key = (
        call.formula,
        call.backend,
        call.keep,
        (len(operands), len(call.scalars), len(call.first_indices)),
        tuple(call.terms),
        tuple(call.noise),
        tuple(call.outputs),
        *[(x.shape, x.stride(), x.dtype, x.device) for x in (operands + out if out else operands)],
    )
    prepared = _prepared.get(key)
    if prepared is None:
        check_call(call, operands, out)
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        outputs = out or call.allocate(torch.empty_like(operands[0], device="meta"))
        prepared = _prepared[key] = _prepare(call, operands, outputs), call.allocators(operands[0])
    if call.pinned:
        call.prepared = prepared
    return prepared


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
