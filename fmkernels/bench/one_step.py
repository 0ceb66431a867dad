"""Attention with tangents, and the losses of one-step flows. Shapes are [B, L, width]."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, softplus

import fmkernels as fm
from fmkernels.bench.workload import (
    OURS,
    Case,
    Run,
    Workload,
    compiled,
    in_float64,
    per_sample,
    stepping,
)

_HEADS, _WIDTH, _LAYERS = 6, 256, 4


def attention(causal: bool, case: Case) -> Workload:
    """Torch's fused forward pass, which gives no tangent, is the yardstick on a GPU."""
    heads = math.gcd(case.shape[2], _HEADS)
    inputs = [case.tensor().unflatten(2, (heads, -1)).transpose(1, 2) for _ in range(6)]

    def with_tangent(attend: Callable[..., Tensor], *inputs: Tensor) -> Any:
        return torch.func.jvp(partial(attend, is_causal=causal), inputs[:3], inputs[3:])

    def unfused(*inputs: Tensor) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return with_tangent(scaled_dot_product_attention, *inputs)

    first = [x[:1, :1] for x in inputs]
    contestants: dict[str, Run] = {
        OURS: partial(with_tangent, fm.attention, *inputs),
        "math": partial(unfused, *inputs),
        "compiled": partial(compiled(unfused, case), *[x.contiguous() for x in inputs]),
    }
    if case.device != "cpu":
        fused: Any = scaled_dot_product_attention
        contestants["forward alone"] = partial(fused, *inputs[:3], is_causal=causal)
    return Workload(
        contestants, lambda: (with_tangent(fm.attention, *first), unfused(*in_float64(first)))
    )


class Transformer(nn.Module):
    def __init__(self, length: int, channels: int) -> None:
        super().__init__()
        self.first, self.times = nn.Linear(channels, _WIDTH), nn.Linear(2, _WIDTH)
        self.places, self.last = nn.Embedding(length, _WIDTH), nn.Linear(_WIDTH, channels)
        options: Any = {"batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *[
                nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0, "gelu", **options)
                for _ in range(_LAYERS)
            ]
        )

    def forward(self, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        times = self.times(torch.stack([t, s], 1).to(x.dtype)).sin()
        return self.last(self.layers(self.first(x) + self.places.weight + times[:, None]))


def _plain_loss(model: nn.Module, x0: Tensor, x1: Tensor, t: Tensor, s: Tensor) -> Tensor:
    """As the paper has it: one `torch.func.jvp` on the whole batch."""
    v = x1 - x0
    with sdpa_kernel(SDPBackend.MATH):
        u, slope = torch.func.jvp(
            lambda x, t: model(x, t, s), (x0 + per_sample(t, v) * v, t), (v, torch.ones_like(t))
        )[:2]
    errors = (u - (v + per_sample(s - t, v) * slope).detach()).square().flatten(1).mean(1)
    return (errors / (errors.detach() + 1e-3)).mean()


def mean_flow_step(case: Case) -> Workload:
    """From the draws to the optimiser's step, with s = t in three rows of four."""
    x1 = case.tensor()
    model = Transformer(*case.shape[1:]).to(x1)

    def draws() -> list[Tensor]:
        t, s = torch.randn(2, len(x1), device=x1.device).add_(0.4).sigmoid_().aminmax(dim=0)
        return [torch.randn_like(x1), x1, t, s.where(torch.arange(len(s)).to(s) % 4 == 0, t)]

    def verify() -> Any:
        x0, own, t, s = [x[:2] for x in draws()]
        losses = fm.mean_flow_loss(model, own, x0=x0, t=t, s=s), _plain_loss(model, x0, own, t, s)
        return [torch.autograd.grad(loss, model.last.weight)[0] for loss in losses]

    losses: dict[str, Any] = {
        OURS: partial(fm.mean_flow_loss, model, x1),
        "eager": lambda: _plain_loss(model, *draws()),
    }
    return Workload(stepping(model, losses), verify)


def optimal_flow(case: Case) -> Workload:
    """The loss and its gradient. Eager finds the conjugate by torch's L-BFGS, about as closely."""
    x0, x1 = case.tensor(), case.tensor()
    dims = x1[0].numel()
    weight = (torch.randn(dims, _WIDTH, device=x1.device) / dims**0.5).requires_grad_()

    def potential(x: Tensor) -> Tensor:
        x = x.flatten(1)
        return 0.5 * x.square().sum(1) + softplus(x @ weight.to(x.dtype)).sum(1)

    def eager(dtype: torch.dtype, tolerance: float) -> Tensor:
        source, data = x0.to(dtype).flatten(1), x1.to(dtype).flatten(1)
        z = source.clone(memory_format=torch.contiguous_format).requires_grad_()

        def objective() -> Tensor:
            value = potential(z).sum() - (z * data).sum()
            (z.grad,) = torch.autograd.grad(value, z)
            return value

        options: Any = {"history_size": 12, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS([z], max_iter=200, tolerance_grad=tolerance, **options).step(objective)
        best = z.detach()
        return 2 * (potential(source) - potential(best) + ((best - source) * data).sum(1)).mean()

    ours = partial(fm.optimal_flow_loss, potential, x0, x1)
    dtype = torch.promote_types(x1.dtype, torch.float32)
    contestants: dict[str, Run] = {
        OURS: lambda: torch.autograd.grad(ours(), weight),
        "eager": lambda: torch.autograd.grad(eager(dtype, 5e-3), weight),
    }
    return Workload(contestants, lambda: (ours(), eager(torch.float64, 1e-6)))


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "attention-jvp": partial(attention, False),
    "attention-jvp-causal": partial(attention, True),
    "mean-flow-step": mean_flow_step,
    "optimal-flow-loss": optimal_flow,
}
