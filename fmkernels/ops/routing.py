"""Tells plain eager execution from everything that needs to see or transform an op."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode autograd, a custom op would give zero tangents."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_eager() -> bool:
    return not (is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or is_transformed())


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing for these tensors but call the kernel."""
    if not is_eager():
        return False
    for tensor in tensors:  # noqa: SIM110  (a generator triples the cost of this hot loop)
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
            return False
    return True


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may read the values: no device to wait for, and no graph to cut."""
    return tensor.is_cpu and not tensor.requires_grad and is_plain((tensor,))


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False
