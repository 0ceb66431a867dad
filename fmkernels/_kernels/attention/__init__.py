"""Attention and its tangent from one pass; reference.py defines them."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fmkernels._kernels import rows
from fmkernels._kernels.attention.reference import AttentionProgram, attend
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run_without_tangents
from fmkernels._runtime.examples import random_layout
from fmkernels._runtime.kernel import Call, Kernel, Origin, require
from fmkernels._runtime.library import declare
from fmkernels._runtime.recorder import before_torch_ops
from fmkernels._runtime.torch_private import is_transformed


def attend_with_tangent(
    inputs: Sequence[Tensor | None], causal: bool, scale: float
) -> Sequence[Tensor]:
    return run_without_tangents(_call(inputs, causal, scale))


def _call(inputs: Sequence[Tensor | None], causal: bool, scale: float) -> Call:
    program = AttentionProgram(tuple([x is not None for x in inputs]), causal)
    operands = [x for x in inputs if x is not None]
    return Call(ATTENTION, program, (scale,), operands, context.backend)


def _check(call: Call) -> None:
    present = call.program.present
    require(len(present) == 8 and all(present[:3]), "there must be a query, a key and a value")
    require(len(call.numbers) == 1, "numbers must be the scale")
    inputs = rows.with_absent(call.operands, present)
    query, key, value, mask = inputs[:4]
    require(
        all(x.ndim == 4 and x.device == query.device for x in call.operands),
        "each operand must have four axes, on one device",
    )
    batch, heads, length, width = query.shape
    require(
        query.dtype == key.dtype == value.dtype in rows.FLOATS
        and len(key) == len(value) == batch
        and key.shape[2:] == (value.shape[2], width)
        and all(
            x.shape[1] == heads or (x.shape[1] and heads % x.shape[1] == 0) for x in (key, value)
        ),
        "the key and the value do not go with the query",
    )
    scores = batch, heads, length, key.shape[2]
    rows.check_array("the mask", mask, [torch.bool, *rows.FLOATS], query, scores)
    for x, tangent in zip(inputs[:4], inputs[4:]):
        fits = tangent is None or (
            x is not None and (x.shape, x.dtype) == (tangent.shape, tangent.dtype)
        )
        require(fits, "a tangent must be like its input")


def _allocate(program: AttentionProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    """With heads inside positions if the query has them so, as torch's fused attention does."""
    query, value = operands[0], operands[2]
    batch, heads, length, width = *query.shape[:3], value.shape[3]
    if query.stride(1) >= query.stride(2):
        return [query.new_empty(batch, heads, length, width) for _ in range(2)]
    strides = length * heads * width, width, heads * width, 1
    return [query.new_empty_strided((batch, heads, length, width), strides) for _ in range(2)]


def _gradients(
    origin: Origin, numbers: Sequence[Any], operands: Sequence[Tensor], upstream: Sequence[Any]
) -> dict[int, Tensor] | None:
    """Of the output alone they come from torch's fused attention, which has no higher ones."""
    before_torch_ops()
    has_mask, causal = origin.program.present[3], origin.program.causal
    if upstream[1] is not None or torch.is_grad_enabled() or is_transformed():
        return None
    if (has_mask and causal) or operands[1].shape[1] != operands[2].shape[1]:
        return None
    wanted = [k for k in origin.wanted if k < 3 + has_mask]
    if not wanted:
        return {}
    inputs: Any = [
        x.detach().requires_grad_(k in wanted) for k, x in enumerate(operands[: 3 + has_mask])
    ]
    options: Any = {"is_causal": causal, "scale": numbers[0]}
    options["enable_gqa"] = inputs[0].shape[1] != inputs[1].shape[1]
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        output = scaled_dot_product_attention(*inputs, **options)
    found = torch.autograd.grad(output, [inputs[k] for k in wanted], upstream[0], allow_unused=True)
    return dict(zip(wanted, found))


def _example(rng: random.Random, size: int) -> Call:
    while True:
        batch, key_heads, group = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 3])
        length, keys = rng.choices([1, 5, 16, 33, 48, 97, 300], k=2)
        width, value_width = rng.choices([1, 3, 8, 20, 64, 72], k=2)
        if batch * key_heads * group * max(length, keys) * max(width, value_width) <= size:
            break
    dtype, heads = rng.choice(rows.FLOATS), key_heads * group
    shapes = (heads, length, width), (key_heads, keys, width), (key_heads, keys, value_width)
    inputs: list[Any] = [torch.randn(batch, *shape).to(dtype) for shape in shapes]
    mask = torch.rand([rng.choice([1, n]) for n in (batch, heads, length, keys)]) < 0.7
    bias = torch.randn(mask.shape).where(mask, -math.inf).to(dtype)
    inputs.append(rng.choice([None, None, mask, bias]))
    moves = [x is not None and x.is_floating_point() and rng.random() < 0.8 for x in inputs]
    inputs += [torch.randn_like(x) if moving else None for x, moving in zip(inputs, moves)]
    inputs = [None if x is None else random_layout(rng, x) for x in inputs]
    return _call(inputs, rng.random() < 0.3, rng.uniform(0.5, 2) / math.sqrt(width))


ATTENTION: Kernel = declare(
    Kernel(
        name="attention",
        program=AttentionProgram,
        allocate=_allocate,
        check=_check,
        reference=attend,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
        gradients=_gradients,
        rounds_midway=True,
    )
)
