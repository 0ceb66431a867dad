"""What a thread is doing: which back end it chose, and whether anything watches its ops."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._runtime.torch_private import is_intercepted

BACKENDS = ("cpu", "triton", "reference")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Context(threading.local):
    def __init__(self) -> None:
        self.backend = ""  # empty to follow the device
        self.recorder: Any = None  # while a plan is being made


context = _Context()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `"cpu"`, `"triton"` or `"reference"`, whatever their device.

    A backward pass uses the back end of its forward pass.
    """
    check_backend(name)
    previous, context.backend = context.backend, name
    try:
        yield
    finally:
        context.backend = previous


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")


def default_backend(device: torch.device) -> str:
    return {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")


def runs_on_host(tensor: Tensor) -> bool:
    """Whether ops on `tensor` take the CPU's strategies; Triton takes a GPU's on any device."""
    return tensor.is_cpu and context.backend != "triton"


def is_recording() -> bool:
    return context.recorder is not None


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing for these tensors but call the kernel."""
    return not (is_compiling() or is_intercepted()) and have_plain_types(tensors)


def have_plain_types(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator triples the cost of this hot loop)
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
            return False
    return True


def is_readable(tensor: Tensor, like: Tensor) -> bool:
    """Whether an op on `like` may read `tensor`: no device to wait for, and no graph to cut."""
    on_host = runs_on_host(tensor) or (tensor.is_cpu and not like.is_cpu)
    return on_host and not tensor.requires_grad and is_plain((tensor,))


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False
