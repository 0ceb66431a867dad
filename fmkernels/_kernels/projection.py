"""The kernels over logits, for logits that are hidden @ weight.T + bias and are never stored.

Torch's matrix product makes a chunk of rows at a time, and only rows that can count. Finding those
reads the device. Compilers see each sweep as one op.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from fmkernels import _C
from fmkernels._forms.program import aligned
from fmkernels._kernels.categorical import Drawing, draw_tokens
from fmkernels._kernels.token_loss import Targets, overwrite_with_gradient, token_losses
from fmkernels._runtime.context import context, use_backend
from fmkernels._runtime.library import host_routine
from fmkernels._runtime.precision import arithmetic_dtype

# Of a chunk on a CPU, which pays for new pages. Each chunk reads the weight three times and adds
# to its gradient, so a GPU takes four times as many.
_MOST_LOGITS = 2**24
_FEWEST_ROWS = 128


def _fresh(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor. On a CPU, small pages would cost as much as the product that fills them."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu:
        _C.advise_fresh_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


@contextmanager
def _sweeping(device: torch.device, backend: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if backend:
            stack.enter_context(use_backend(backend))
        yield


class _Chunks:
    """The rows of the tokens' `shape` that are `wanted`, or all of them, in chunks."""

    def __init__(self, shape: Sequence[int], wanted: Tensor | None, weight: Tensor) -> None:
        self.shape, self.count = shape, torch.Size(shape).numel()
        found = None if wanted is None else self.flat(wanted).nonzero()[:, 0]
        total = self.count if found is None else len(found)
        most = _MOST_LOGITS if weight.is_cpu else 4 * _MOST_LOGITS
        chunks = -(-total // max(most // len(weight), _FEWEST_ROWS))
        self.length = -(-total // max(chunks, 1))
        self.rows: list[Any] = [
            slice(k * self.length, (k + 1) * self.length) for k in range(chunks)
        ]
        if found is not None and total < self.count:
            self.rows = [found[rows] for rows in self.rows]

    def flat(self, x: Tensor) -> Tensor:
        return aligned(x, len(self.shape)).expand(self.shape).reshape(self.count)


class _Head:
    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        chunks: _Chunks,
    ) -> None:
        # A storage can shrink under its tensors, and a matrix product would not notice.
        if weight.numel() and not weight.untyped_storage().nbytes():
            raise ValueError(
                "weight has no memory, as after FSDP has resharded it; compute the loss inside the "
                "module's forward, or pass reshard_after_forward=False"
            )
        self.hidden, self.weight = hidden.reshape(chunks.count, hidden.shape[-1]), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.buffer = _fresh(hidden, (chunks.length, len(weight)), dtype)

    def logits(self, rows: Any) -> tuple[Tensor, Tensor]:
        """The rows' hidden states, and their logits, which the next call overwrites."""
        hidden = self.hidden[rows].to(self.weight.dtype)
        out = self.buffer[: len(hidden)]
        if self.bias is None:
            return hidden, torch.mm(hidden, self.weight.T, out=out)
        return hidden, torch.addmm(self.bias, hidden, self.weight.T, out=out)


def _loss_outputs(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Sequence[int]]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    return [hidden.shape[:-1], *[shape if flag else (0,) for shape, flag in zip(shapes, wanted)]]


def _fake_losses(
    hidden: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, wanted: list[bool], *_: Any
) -> list[Tensor]:
    shapes = _loss_outputs(hidden, weight, wanted)
    return [hidden.new_empty(shape, dtype=arithmetic_dtype(dtype)) for shape in shapes]


@host_routine("projected_losses", _fake_losses)
def _losses_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    upstream: Tensor | None,
    x1: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    objective: str,
    spare: int,
    backend: str,
) -> list[Tensor]:
    """Each row's loss, and the `wanted` gradients for this upstream gradient of those."""
    counts = None if mask is None else aligned(mask, x1.ndim)
    if objective == "masked":
        # A token out of range stays in, for the kernel to refuse.
        moved = (x1 != x_t) | (x1 < 0) | (x1 >= len(weight))
        counts = moved if counts is None else moved & counts
    with _sweeping(hidden.device, backend):
        chunks = _Chunks(x1.shape, counts, weight)
        head, x1, x_t = (
            _Head(hidden, weight, bias, dtype, chunks),
            chunks.flat(x1),
            chunks.flat(x_t),
        )
        shapes = _loss_outputs(hidden, weight, wanted)
        losses, of_hidden, of_weight, of_bias = [
            _fresh(hidden, s, arithmetic_dtype(dtype)) for s in shapes
        ]
        for x in (losses, of_hidden, of_bias, *([] if chunks.rows else [of_weight])):
            x.zero_()
        upstream = None if upstream is None else chunks.flat(upstream)
        for index, rows in enumerate(chunks.rows):
            own, logits = head.logits(rows)
            targets = Targets(x1[rows], x_t[rows], None, objective, spare)
            losses.view(-1)[rows], *statistics = token_losses(logits, targets)
            if upstream is None:
                continue
            overwrite_with_gradient(logits, targets, upstream[rows], statistics)
            if wanted[0]:
                of_hidden.view(head.hidden.shape)[rows] = (logits @ head.weight).to(losses.dtype)
            if wanted[1]:
                _add_product(of_weight, logits.T, own, index == 0)
            if wanted[2]:
                of_bias += logits.new_ones(len(logits)) @ logits
    return [losses, of_hidden, of_weight, of_bias]


def _add_product(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    if a.dtype is total.dtype:
        total.addmm_(a, b, beta=0 if is_first else 1)
    else:
        (total.copy_ if is_first else total.add_)(a @ b)


def projected_losses(
    head: Sequence[Any], dtype: torch.dtype, targets: Targets, shares: Tensor | None
) -> Tensor:
    """Each row's loss, differentiably, for the hidden states, the weight and the bias in `head`.

    If the upstream gradient is known to be a multiple of `shares`, the gradients are made in the
    same sweep, which saves a matrix product of four.
    """
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in head]
    # A float16 gradient needs the loss scale before it is rounded.
    early = shares if any(wanted) and dtype is not torch.float16 else None
    return _ProjectedLosses.apply(*head, early, *targets[:3], (dtype, wanted, *targets[3:]))


class _ProjectedLosses(torch.autograd.Function):
    @staticmethod
    def forward(  # Dynamo does not take a variable number of arguments here
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shares: Tensor | None,
        x1: Tensor,
        x_t: Tensor,
        mask: Tensor | None,
        settings: tuple[Any, ...],
    ) -> Tensor:
        dtype, wanted, objective, spare = settings
        now = [flag and shares is not None for flag in wanted]
        ctx.settings, ctx.backend = settings, context.backend
        losses, *gradients = _losses_and_gradients(
            hidden, weight, bias, dtype, now, shares, x1, x_t, mask, objective, spare, ctx.backend
        )
        ctx.early = None
        if shares is not None:
            # Where a loss is 0, so may be its upstream gradient, whatever its share.
            ctx.early = [shares * (losses > 0), *gradients]
        # As copies, the tokens may come from inference mode, and may be edited.
        tokens = [x if x is None else x.clone() for x in (x1, x_t, mask)]
        ctx.save_for_backward(hidden, weight, bias, *tokens)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dtype, wanted, objective, spare = ctx.settings
        hidden, weight, bias, x1, x_t, mask = ctx.saved_tensors
        if ctx.early is None:
            gradients = _losses_and_gradients(
                hidden,
                weight,
                bias,
                dtype,
                wanted,
                upstream,
                x1,
                x_t,
                mask,
                objective,
                spare,
                ctx.backend,
            )[1:]
        else:
            shares, *gradients = ctx.early
            scale = (upstream * shares.sign()).sum() / shares.abs().sum().clamp_min(1e-37)
            if is_compiling():
                gradients = [x * scale for x in gradients]
            else:  # they are handed over once: whoever receives a gradient may write into it
                ctx.early, gradients = None, [x.mul_(scale) for x in gradients]
        return *[x if flag else None for x, flag in zip(gradients, wanted)], *[None] * 5


def _fake_draws(state: Tensor, uniforms: Tensor, dtype: torch.dtype, *_: Any) -> list[Tensor]:
    return [
        state.new_empty(state.shape),
        state.new_empty(state.shape, dtype=arithmetic_dtype(dtype)),
    ]


@host_routine("projected_draws", _fake_draws)
def _draws(
    state: Tensor,
    uniforms: Tensor,
    dtype: torch.dtype,
    skips: bool,
    hiddens: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor | None],
    scale: Tensor | None,
    reading: str,
    temperature: float,
    top_k: int,
    top_p: float,
    barred: int,
    score: str,
    backend: str,
) -> list[Tensor]:
    drawing = Drawing(reading, temperature, top_k, top_p, barred, score)
    with _sweeping(state.device, backend):
        chunks = _Chunks(state.shape, uniforms >= 0 if skips else None, weights[0])
        heads = [_Head(h, w, b, dtype, chunks) for h, w, b in zip(hiddens, weights, biases)]
        tokens = state.clone(memory_format=torch.contiguous_format)
        scores = state.new_full(state.shape, -torch.inf, dtype=arithmetic_dtype(dtype))
        uniforms, flat = chunks.flat(uniforms), tokens.view(-1)
        scales = [] if scale is None else [chunks.flat(scale)]
        for rows in chunks.rows:
            logits, *others = [head.logits(rows)[1] for head in heads]
            guidance = [*others, *[x[rows] for x in scales]]
            found = draw_tokens(logits, uniforms[rows], drawing, flat[rows], guidance)
            flat[rows], scores.view(-1)[rows] = found
    return [tokens, scores]


def projected_draws(
    heads: Sequence[Sequence[Any]],
    dtype: torch.dtype,
    uniforms: Tensor,
    drawing: Drawing,
    state: Tensor | None,
    scale: Tensor | None,
) -> Sequence[Tensor]:
    """As `draw_tokens`, for one head or under guidance two. Without a state, no row is skipped."""
    hiddens, weights = [[head[k].detach() for head in heads] for k in range(2)]
    biases = [None if head[2] is None else head[2].detach() for head in heads]
    start = uniforms.new_full(uniforms.shape, -1, dtype=torch.int64) if state is None else state
    skips = state is not None
    return _draws(
        start, uniforms, dtype, skips, hiddens, weights, biases, scale, *drawing, context.backend
    )
