"""Logits, as a tensor or as a `Projection`."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fmkernels._runtime.sharding import is_sharded
from fmkernels.checks import check_data

# A GPU's kernels count a row's columns in 32 bits. The number of rows has no such limit.
_LARGEST_VOCABULARY = 2**30


class Projection(NamedTuple):
    """The logits `hidden @ weight.T + bias`, which are never stored.

    Under autocast the product takes autocast's dtype, and otherwise the wider of its factors'.

    Attributes:
        hidden: `[..., D]`.
        weight: `[V, D]`, as in `nn.Linear` and `nn.Embedding`.
        bias: `[V]`, or None.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        dtype = torch.promote_types(self.hidden.dtype, self.weight.dtype)
        if dtype is not torch.float64 and torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return dtype

    def materialize(self) -> Tensor:
        dtype = self.dtype
        return torch.nn.functional.linear(*[x if x is None else x.to(dtype) for x in self])  # type: ignore[arg-type]


Logits: TypeAlias = Tensor | Projection


def checked_logits(name: str, logits: Any, tokens: Tensor | None = None) -> Any:
    """With a row for each of `tokens`, if given. A sharded weight is gathered."""
    if isinstance(logits, Projection):
        logits = _checked_projection(logits)
    else:
        check_data(name, logits)
    shape = logits.shape
    if not shape or not 0 < shape[-1] <= _LARGEST_VOCABULARY:
        raise ValueError(
            f"{name} must be [..., V] with V from 1 to 2³⁰, but has shape {list(shape)}"
        )
    if tokens is not None and shape[:-1] != tokens.shape:
        raise ValueError(
            f"{name} has shape {list(shape)}, but the tokens have shape {list(tokens.shape)}; "
            "it needs theirs, and then the vocabulary"
        )
    if tokens is not None and logits.device != tokens.device:
        raise ValueError(f"{name} is on {logits.device}, but the tokens are on {tokens.device}")
    return logits


def _checked_projection(projection: Projection) -> Projection:
    hidden, weight, bias = projection
    check_data("hidden", hidden)
    check_data("weight", weight)
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"weight must be [V, D] for hidden of [..., D], but they have shapes "
            f"{list(weight.shape)} and {list(hidden.shape)}"
        )
    if bias is not None:
        check_data("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must be [{weight.shape[0]}], but has shape {list(bias.shape)}")
    for name, x in (("weight", weight), ("bias", bias)):
        if x is not None and x.device != hidden.device:
            raise ValueError(f"{name} is on {x.device}, but hidden is on {hidden.device}")
    if is_sharded(hidden):
        raise TypeError("hidden must be this rank's own tensor, and not a DTensor; use to_local()")
    return Projection(hidden, _gathered(weight), None if bias is None else _gathered(bias))


def _gathered(parameter: Any) -> Tensor:
    """Its gradient is the mean over the ranks, as FSDP's are."""
    if not is_sharded(parameter):
        return parameter
    from torch.distributed.tensor import Partial

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)
