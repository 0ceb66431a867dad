"""Whole training steps and sampling runs of real networks, on images and on vectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss, silu

import fmkernels as fm
from fmkernels.bench.couplings import data_points
from fmkernels.bench.solvers import CALLS
from fmkernels.bench.training import matcher_loss
from fmkernels.bench.workload import OURS, Case, Run, Workload, installed, per_sample, stepping
from fmkernels.sampling.fitting.stock import settings

TRAINING_STEPS, FITTED_CALLS = 1500, 8


class UNet(nn.Module):
    """Two levels, of 32 and 64 channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.time = nn.Linear(1, 64)
        self.first, self.last = nn.Conv2d(channels, 32, 3, 1, 1), nn.Conv2d(32, channels, 3, 1, 1)
        self.down, self.up = nn.Conv2d(32, 64, 3, 2, 1), nn.Conv2d(64, 32, 3, 1, 1)
        self.middle = nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, 1, 1))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        fine = silu(self.first(x))
        coarse = self.down(fine) + self.time(t.reshape(-1, 1).to(x.dtype))[..., None, None]
        coarse = self.up(coarse + self.middle(coarse))
        return self.last(silu(fine + interpolate(coarse, size=x.shape[2:])))


class MLP(nn.Module):
    """Three hidden layers of width 256."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        hidden = [x for size in (dims + 1, 256, 256) for x in (nn.Linear(size, 256), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(256, dims))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t.expand(len(x))[:, None].to(x.dtype)], 1))


def _images(case: Case) -> tuple[Tensor, UNet]:
    x = data_points(case, case.shape[0]).view(case.shape)
    x = x.view(*x.shape, 1, 1).flatten(3)
    return x, UNet(x.shape[1]).to(x)


def training_step(coupling: str | None, case: Case) -> Workload:
    x1, model = _images(case)

    def ours(**given: Any) -> Tensor:
        batch = fm.sample_path(x1, **given)
        return batch.loss(model(batch.x_t, batch.t))

    def eager(x0: Tensor, t: Tensor) -> Tensor:
        return mse_loss(model(torch.lerp(x0, x1, per_sample(t, x1)), t), x1 - x0)

    def draws() -> dict[str, Tensor]:
        return {"x0": torch.randn_like(x1), "t": torch.rand(len(x1), device=x1.device)}

    losses: dict[str, Any] = {OURS: partial(ours, coupling=coupling)}
    if coupling is None:
        losses["eager"] = lambda: eager(**draws())
    if installed("torchcfm") and x1.itemsize >= 4:
        import torchcfm

        kind = "ExactOptimalTransport" if coupling else ""
        matcher = getattr(torchcfm, f"{kind}ConditionalFlowMatcher")()
        losses["torchcfm"] = lambda: matcher_loss(matcher, model, x1, torch.randn_like(x1))
    given = draws()
    return Workload(stepping(model, losses), lambda: (ours(**given), eager(**given).double()))


def euler_sampling(case: Case) -> Workload:
    x0, model = _images(case)

    @torch.no_grad()
    def eager() -> Tensor:
        x = x0.float()
        for t in torch.arange(CALLS, device=x0.device) / CALLS:
            x = x.add(model(x.to(x0.dtype), t), alpha=1 / CALLS)
        return x

    contestants: dict[str, Run] = {OURS: partial(fm.sample, model, x0, steps=CALLS), "eager": eager}
    if installed("flow_matching"):
        from flow_matching.solver import ODESolver

        contestants["flow_matching"] = partial(ODESolver(model).sample, x0, 1 / CALLS)
    return Workload(contestants, lambda: (contestants[OURS](), eager()))


def fitted_sampling(case: Case) -> Workload:
    """A trained MLP, beside the stock solver and grid that need the fewest calls for our error."""
    data = data_points(case, 4096).float() / 3
    model = MLP(data.shape[1]).to(data)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for _ in range(TRAINING_STEPS):
        batch = fm.sample_path(data[torch.randint(len(data), (256,))])
        batch.loss(model(batch.x_t, batch.t)).backward()
        optimizer.step()
        optimizer.zero_grad()
    solver = fm.fit_solver(model, torch.randn_like(data[:256]), calls=FITTED_CALLS, progress=False)
    x0 = torch.randn(case.shape[0], data.shape[1], device=data.device)
    exact = fm.sample(model, x0[:256], steps=64, method="rk4")

    def error(**options: Any) -> float:
        return (fm.sample(model, x0[:256], **options) - exact).norm(dim=1).median().item()

    candidates: Any = (
        {"method": method, "steps": steps, "grid": grid}
        for calls in range(FITTED_CALLS, 257)
        for method, steps, grid in settings(calls)
    )
    reached = error(method=solver)
    stock = next(options for options in candidates if error(**options) <= max(reached, 1e-5))
    ours = partial(fm.sample, model, x0, method=solver)
    return Workload(
        {OURS: ours, "stock solver": partial(fm.sample, model, x0, **stock)},
        lambda: (ours()[:256].mean(0) + 1, exact.mean(0) + 1),
        tolerance=0.05,
    )


def sphere_sampling(case: Case) -> Workload:
    sphere, dims = fm.manifolds.Sphere(), math.prod(case.shape[1:])
    x0 = sphere.uniform_like(case.tensor().reshape(-1, dims))
    model = MLP(dims).to(x0)
    ours = partial(fm.sample, model, x0, steps=CALLS, manifold=sphere)
    contestants: dict[str, Run] = {OURS: ours}
    if installed("flow_matching") and x0.itemsize >= 4:
        from flow_matching.solver import RiemannianODESolver
        from flow_matching.utils.manifolds import Sphere

        contestants["flow_matching"] = partial(
            RiemannianODESolver(Sphere(), model).sample, x0, 1 / CALLS
        )
    return Workload(contestants, lambda: (ours(), ours(method="dopri5")), tolerance=0.01)


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "unet-step": partial(training_step, None),
    "unet-ot-step": partial(training_step, "ot"),
    "unet-sample": euler_sampling,
    "fitted-sample": fitted_sampling,
    "sphere-sample": sphere_sampling,
}
# The preset of whole jobs, from this module and from others. Charts show these names.
JOBS = {
    Case("tokens-sample", (2, 128, 50257)): "discrete sampling, transformer",
    Case("tokens-train-kl", (8, 128, 50257)): "discrete training, transformer",
    Case("mean-flow-step", (4, 1024, 16)): "MeanFlow training, transformer, 1024 tokens",
    Case("mean-flow-step", (16, 256, 16)): "MeanFlow training, transformer, 256 tokens",
    Case("fitted-sample", (1024, 16)): "fitted sampling, MLP",
    Case("ot-step", (1024, 2)): "OT training, small MLP, batch of 1024",
    Case("ot-step", (256, 2)): "OT training, small MLP, batch of 256",
    Case("unet-ot-step", (128, 3, 32, 32)): "OT training, UNet",
    Case("sphere-step", (4096, 3)): "training on the sphere, small MLP",
    Case("sphere-sample", (4096, 3)): "sampling on the sphere, MLP",
    Case("unet-step", (128, 3, 32, 32)): "plain training, UNet",
    Case("unet-sample", (16, 3, 32, 32)): "Euler sampling, UNet",
}
