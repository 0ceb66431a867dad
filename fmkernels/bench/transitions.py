"""Flow-GRPO's step with a time for each sample: drawn in a rollout, and scored with a gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fmkernels as fm
from fmkernels.bench.workload import Case, Workload, four_ways, in_float64, per_sample

_LEVEL = 0.7
_RULE = fm.FlowGRPO(_LEVEL)


def _law(v: Tensor, x: Tensor, t: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
    """In float32 at least, without which half precision does not give a usable ratio."""
    gain = 0.5 * _LEVEL**2 * dt / t
    mean = x * gain.neg().add_(1).view(-1, *[1] * (x.ndim - 1))
    return mean.addcmul_(v, per_sample(dt + gain * t, mean)), (2 * gain * (1 - t)).sqrt()


def _log_prob(x_next: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    squares = (x_next - mean).square().flatten(1).mean(1)
    return -0.5 * squares / std.square() - std.log() - 0.5 * math.log(2 * math.pi)


def _plain_draw(v: Tensor, x: Tensor, t: Tensor, dt: Tensor, noise: Tensor | None = None) -> Any:
    mean, std = _law(v, x, t, dt)
    noise = torch.randn_like(mean) if noise is None else noise
    x_next = torch.addcmul(mean, noise, per_sample(std, mean)).to(x.dtype)
    return x_next, mean, _log_prob(x_next, mean, std)


def _plain_score(v: Tensor, x: Tensor, t: Tensor, dt: Tensor, x_next: Tensor) -> Any:
    mean, std = _law(v, x, t, dt)
    return mean, _log_prob(x_next, mean, std)


def _draw(v: Tensor, x: Tensor, t: Tensor, dt: Tensor, noise: fm.Noise | None = None) -> Any:
    step = fm.sde_transition(x, v, t, dt, diffusion=_RULE, noise=noise, reduction="mean")
    return step.x_next, step.mean, step.log_prob


def _score(v: Tensor, x: Tensor, t: Tensor, dt: Tensor, x_next: Tensor) -> Any:
    step = fm.sde_transition(x, v, t, dt, diffusion=_RULE, x_next=x_next, reduction="mean")
    return step.mean, step.log_prob


def _inputs(case: Case) -> list[Tensor]:
    t = 0.1 + 0.7 * torch.rand(case.shape[:1], device=case.device)
    return [case.tensor(), case.tensor(), t, torch.full_like(t, 0.1)]


def drawn(case: Case) -> Workload:
    inputs = _inputs(case)
    x, noise = inputs[1], fm.noise_like(inputs[1], seed=1)
    return Workload(
        four_ways(case, _draw, _plain_draw, lambda step: partial(step, *inputs)),
        lambda: (
            _draw(*inputs, noise),  # type: ignore[call-arg, arg-type]
            _plain_draw(*in_float64([*inputs, noise.materialize(torch.float64)])),
        ),
        3 * x.nbytes + max(x.nbytes, 4 * x.numel()),
    )


def scored(case: Case) -> Workload:
    inputs = _inputs(case)
    inputs.append(_draw(*inputs)[0])  # type: ignore[arg-type]
    v, upstream = inputs[0].requires_grad_(), torch.rand_like(inputs[2])

    def with_gradient(step: Callable[..., Any], inputs: list[Tensor] = inputs) -> Any:
        mean, log_prob = step(*inputs)
        return mean, log_prob, torch.autograd.grad(log_prob, v, upstream.to(log_prob.dtype))

    return Workload(
        four_ways(case, _score, _plain_score, lambda step: partial(with_gradient, step)),
        lambda: (with_gradient(_score), with_gradient(_plain_score, in_float64(inputs))),
        7 * v.nbytes + max(v.nbytes, 4 * v.numel()),
    )


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "sde-transition": drawn,
    "sde-score+backward": scored,
}
