"""Every private torch API that the package uses. A new torch can break only this file."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
below_autograd = torch._C._AutoDispatchBelowAutograd
standard_gamma = torch._standard_gamma
count_edits: Callable[[Tensor], int] = attrgetter("_version")
# The derivative of `sign` is such a tensor of zeros, which has no memory.
is_symbolic_zero = Tensor._is_zerotensor
# Gradients under `is_grads_batched` look plain, but have no memory of their own.
is_batched_gradient = _functorch.is_legacy_batchedtensor
is_func_active = torch._C._are_functorch_transforms_active
is_func_wrapper = _functorch.is_functorch_wrapped_tensor


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


# If any of these is true, a dispatch mode, the JIT tracer or a transform needs to see ops.
WATCHERS = (count_dispatch_modes, is_jit_tracing, is_forward_mode, is_func_active)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is on."""
    return is_forward_mode() or is_func_active()


def is_inside_func_grad() -> bool:
    """Whether any active transform is `torch.func.grad`, `vjp` or one built on them."""
    if not is_func_active():
        return False
    if torch.compiler.is_dynamo_compiling():  # which cannot list them, and prunes an unused graph
        return True
    stack = _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Grad for transform in stack)


def has_other_transforms() -> bool:
    """Whether `torch.func` is doing anything but one `jvp`."""
    if not is_func_active() or torch.compiler.is_dynamo_compiling():
        return False
    stack = _functorch.get_interpreter_stack()
    return [transform.key() for transform in stack] != [_functorch.TransformType.Jvp]


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_intercepted() -> bool:
    return bool(count_dispatch_modes() or is_jit_tracing() or is_transformed())


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """For torch ops whose graph is thrown away, and which checkpointing must not count."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def is_checkpointing() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def refuse_edit_in_graph(tensor: Tensor, message: str) -> None:
    """Under Dynamo, fails if the code that is being compiled has edited this input in place."""
    torch._dynamo.comptime.comptime(_refuse_edit)


def _refuse_edit(frame: Any) -> None:
    if frame.get_local("tensor").as_fake()._version:
        raise RuntimeError(frame.get_local("message").as_python_constant())


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its handling of `torch.func`, which costs more than a kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def allocator(like: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """A function and its arguments that make such a tensor. On a GPU, that must be current."""
    layout, guards = (tuple(like.shape), like.stride()), torch._C._dynamo.guards
    if like.device.type in ("cpu", "cuda"):  # as compiled graphs allocate, past the dispatcher
        return getattr(guards, f"_empty_strided_{like.device.type}"), (*layout, like.dtype)
    return partial(torch.empty_strided, dtype=like.dtype, device=like.device), layout


class Transform:
    """The innermost active `torch.func` transform."""

    def __init__(self) -> None:
        self._interpreter = retrieve_current_functorch_interpreter()
        self._level = self._interpreter.level()
        kind = self._interpreter.key()
        self.differentiates = kind in (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
        self.suspended = self._interpreter.lower

    def wraps(self, tensor: Tensor) -> bool:
        return _functorch.maybe_get_level(tensor) == self._level

    def unwrapped(self, tensor: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(tensor, self._level)

    def wrapped(self, tensor: Tensor) -> Tensor:
        return _functorch._wrap_for_grad(tensor, self._level)


def outside_dead_transforms(tensor: Tensor) -> Tensor:
    """The plain tensor inside one that has outlived its `torch.func` transform."""
    return _functorch.unwrap_if_dead(tensor)


def shard_offset(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Sequence[int]:
    """Where this rank's shard of a DTensor begins."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tuple(shape), mesh, placements)[1]
