"""Prints the errors of bfloat16 jobs against float64, for us and for the usual code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import fmkernels as fm
from fmkernels.bench.report import markdown
from fmkernels.bench.workload import installed, per_sample

_SHAPE = (64, 4, 32, 32)


def _error(found: Tensor, exact: Tensor) -> float:
    return ((found.double() - exact).norm() / exact.norm()).item()


def _velocity(x: Tensor, t: Tensor) -> Tensor:
    """The exact one for normal data of mean 1 and deviation 0.5, rounded as a network's is."""
    t = per_sample(t.double().expand(len(x)), x.double())
    variance = (0.5 * t) ** 2 + (1 - t) ** 2
    return (1 + (1.25 * t - 1) / variance * (x.double() - t)).to(x.dtype)


def sampling_errors(steps: int) -> dict[str, float]:
    x0 = torch.randn(_SHAPE).bfloat16()
    exact = x0.double()
    for step in range(steps):
        exact = exact + _velocity(exact, torch.tensor(step / steps)) / steps
    results = {"ours": fm.sample(_velocity, x0, steps=steps), "eager": x0}
    for step in range(steps):
        x = results["eager"]
        results["eager"] = x.add(_velocity(x, torch.tensor(step / steps)), alpha=1 / steps)
    if installed("diffusers"):
        from diffusers import FlowMatchEulerDiscreteScheduler

        scheduler, x = FlowMatchEulerDiscreteScheduler(), x0
        scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
        for level in scheduler.timesteps:
            x = scheduler.step(-_velocity(x, 1 - level / 1000), level, x).prev_sample
        results["diffusers"] = x
    return {name: _error(x, exact) for name, x in results.items()}


def gradient_errors() -> dict[str, float]:
    """Of the loss in a prediction that is 5% off its target, as a good model's may be."""
    (x0, x1), t = torch.randn(2, *_SHAPE).bfloat16(), torch.rand(_SHAPE[0])
    target = x1.double() - x0.double()
    pred = (target * (1 + 0.05 * torch.randn(_SHAPE))).bfloat16().requires_grad_()
    losses: dict[str, Callable[[], Any]] = {
        "ours": lambda: fm.cfm_loss(pred, x0, x1, t),
        "eager": lambda: mse_loss(pred, x1 - x0),
    }
    exact = 2 * (pred.detach() - target) / pred.numel()
    return {
        name: _error(torch.autograd.grad(loss(), pred)[0], exact) for name, loss in losses.items()
    }


def main() -> None:
    torch.manual_seed(0)
    found = {f"a sample after {n} Euler steps": sampling_errors(n) for n in (50, 250)}
    found["the gradient of the loss"] = gradient_errors()
    names = list(next(iter(found.values())))
    rows = [
        [job, *[f"{own[n]:.2%}" if n in own else "" for n in names]] for job, own in found.items()
    ]
    print(markdown([["relative error in bfloat16", *names], *rows]))


if __name__ == "__main__":
    main()
