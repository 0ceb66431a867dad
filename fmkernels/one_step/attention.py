"""`scaled_dot_product_attention` with a fused forward-mode rule."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fmkernels._kernels.attention import attend_with_tangent
from fmkernels._runtime.context import have_plain_types, needs_gradient
from fmkernels._runtime.torch_private import has_other_transforms, is_forward_mode, is_func_active
from fmkernels._runtime.transforms import unpacked
from fmkernels.checks import check_data, check_number


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's `scaled_dot_product_attention`, which it calls unless an input has a tangent.

    Under `torch.func.jvp` or `forward_ad`, one pass gives the output and its tangent, in memory
    linear in the length. With dropout, or inside a second transform, torch's unfused form runs.
    """
    if (
        getattr(query, "dtype", None) is torch.float64
        and getattr(attn_mask, "dtype", None) is torch.float32
    ):
        attn_mask = cast(Tensor, attn_mask).double()  # torch's fused kernel would misread it
    inputs: Any = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    options: Any = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    options["dropout_p"] = dropout_p
    if not is_forward_mode():
        return scaled_dot_product_attention(*inputs, **options)
    for name, x in zip(("query", "key", "value"), inputs):
        check_data(name, x)
    if has_other_transforms() or not (torch.compiler.is_compiling() or have_plain_types(inputs)):
        return _unfused(*inputs, **options)
    if all([tangent is None for tangent in unpacked(inputs)[1]]):  # noqa: C419
        return scaled_dot_product_attention(*inputs, **options)
    if dropout_p:
        return _unfused(*inputs, **options)

    inputs = _as_autocast(inputs)
    leading = _leading_shape(inputs, enable_gqa)
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    elif not torch.compiler.is_compiling():
        scale = scale.item() if isinstance(scale, Tensor) else scale
        check_number("scale", scale)
    inputs = _with_four_axes(inputs, leading)
    primals, tangents = unpacked(inputs)
    absent = [None] * (attn_mask is None)
    output, tangent = attend_with_tangent([*primals, *absent, *tangents, *absent], is_causal, scale)
    if needs_gradient(inputs) and not (is_func_active() or torch.compiler.is_compiling()):
        dual = _DualOutput.apply((tangent, is_causal, scale), output, *inputs)
    else:
        dual = make_dual(output, tangent)
    return dual if len(leading) == 2 else dual.reshape(*leading, *dual.shape[2:])


def fused_attention() -> AbstractContextManager[Any]:
    """Within it, this thread's `scaled_dot_product_attention` is `attention`, in any model."""
    return FusedAttention()


class FusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            func = attention
        elif func is functional.multi_head_attention_forward:
            func = _multi_head_attention
        elif func is functional.group_norm and is_forward_mode():
            args = args[0].contiguous(), *args[1:]  # torch's rule takes no other layout
        return func(*args, **kwargs or {})


# A mode does not see the calls inside a function that it was shown. So this is torch's own
# function, in a namespace that has our attention.
_multi_head_attention = FunctionType(
    functional.multi_head_attention_forward.__code__,
    {**vars(functional), "__name__": __name__, "scaled_dot_product_attention": attention},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)
# It names itself to any other mode that is active.
_multi_head_attention.__globals__["multi_head_attention_forward"] = _multi_head_attention


def _unfused(*inputs: Any, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*inputs, **options)


def _as_autocast(inputs: list[Tensor]) -> list[Tensor]:
    device = inputs[0].device.type
    if not torch.is_autocast_enabled(device):
        return inputs
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in inputs]


def _leading_shape(inputs: Sequence[Tensor], enable_gqa: bool) -> Sequence[int]:
    """Checks the inputs, and gives the axes of the output that come before its positions."""
    query, key, value, *masks = inputs
    shapes = f"query is {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    for name, x in zip(("key", "value", "attn_mask"), inputs[1:]):
        allowed = [query.dtype, *[torch.bool, torch.float32] * (name == "attn_mask")]
        if x.dtype not in allowed:
            raise TypeError(f"{name} is {x.dtype}, but query is {query.dtype}")
        if x.device != query.device:
            raise ValueError(f"{name} is on {x.device}, but query is on {query.device}")
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        raise ValueError(f"attention needs at least {2 + enable_gqa} axes, but {shapes}")
    if key.shape[-2:] != (value.shape[-2], query.shape[-1]):
        raise ValueError(f"key must have value's length and query's last axis, but {shapes}")
    others = [x.shape[:-2] for x in (key, value)]
    if enable_gqa:
        if any([not shape[-1] or query.shape[-3] % shape[-1] for shape in others]):  # noqa: C419
            raise ValueError(f"the heads of key and value must divide query's, but {shapes}")
        others = [shape[:-1] + torch.Size([1]) for shape in others]
    try:
        leading = torch.broadcast_shapes(query.shape[:-2], *others)
    except RuntimeError:
        raise ValueError(
            f"leading axes must broadcast, or be heads for enable_gqa: {shapes}"
        ) from None
    scores = [*leading, query.shape[-2], key.shape[-2]]
    for mask in masks:
        sizes = zip(mask.shape[::-1], scores[::-1])
        if mask.ndim > len(scores) or any([own not in (1, size) for own, size in sizes]):  # noqa: C419
            raise ValueError(f"attn_mask is {list(mask.shape)}, and must broadcast to {scores}")
    return leading


def _with_four_axes(inputs: Sequence[Tensor], leading: Sequence[int]) -> list[Tensor]:
    """Batch, heads, positions and a row. The mask, and the key's and value's heads, broadcast."""
    *batch, heads = [*[1] * (2 - len(leading)), *leading]
    result = []
    for place, x in enumerate(inputs):
        if x.ndim < len(batch) + 3:
            x = x[(None,) * (len(batch) + 3 - x.ndim)]
        shape = (*batch, x.shape[-3] if place else heads, *x.shape[-2:])
        if x.shape != shape and (place < 3 or math.prod(x.shape[:-3]) != 1):
            x = x.expand(shape)
        result.append(x.flatten(0, -4))
    return result


class _DualOutput(torch.autograd.Function):
    """`make_dual`, for a backward pass that may begin while the inputs still have their tangents.

    Their gradients then have tangents too, of which the fused backward pass knows nothing.
    """

    @staticmethod
    def forward(ctx: Any, known: tuple[Any, ...], output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.tangent, ctx.causal, ctx.scale = known
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return vars(ctx).pop("tangent")

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not is_forward_mode():
            return None, upstream, *[None for _ in ctx.needs_input_grad[2:]]
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            output = _unfused(*inputs, is_causal=ctx.causal, scale=ctx.scale, enable_gqa=True)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=create_graph))
        return None, None, *[next(found) if x.requires_grad else None for x in inputs]
