"""Each adapter beside its original, where that is installed."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmkernels.bench import solvers
from fmkernels.bench.workload import OURS, Case, Run, Workload, installed, per_sample


def _contestants(original: str, run_with: Callable[[Any], Run]) -> dict[str, Run]:
    library = original.partition(".")[0]
    modules = {OURS: f"fmkernels.integrations.{library}"}
    if installed(library):
        modules[library] = original
    return {name: run_with(importlib.import_module(module)) for name, module in modules.items()}


def _line(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    x0, x1 = x0.double(), x1.double()
    return torch.lerp(x0, x1, per_sample(t, x1)), x1 - x0


def matcher(case: Case) -> Workload:
    x0, x1 = case.tensor(), case.tensor()
    contestants = _contestants(
        "torchcfm",
        lambda module: partial(
            module.ConditionalFlowMatcher().sample_location_and_conditional_flow, x0, x1
        ),
    )

    def verify() -> tuple[Any, Any]:
        t, *ours = contestants[OURS]()
        return ours, _line(x0, x1, t)

    return Workload(contestants, verify, 4 * x1.nbytes)


def path_sample(case: Case) -> Workload:
    x0, x1 = case.tensor(), case.tensor()
    t = torch.rand(len(x1), device=x1.device).to(x1.dtype)
    contestants = _contestants(
        "flow_matching.path", lambda module: partial(module.CondOTProbPath().sample, x0, x1, t)
    )

    def verify() -> tuple[Any, Any]:
        sample = contestants[OURS]()
        return (sample.x_t, sample.dx_t), _line(x0, x1, t)

    return Workload(contestants, verify, 4 * x1.nbytes)


def conversion(case: Case) -> Workload:
    v, x_t = case.tensor(), case.tensor()
    t = per_sample(torch.rand(len(v), device=v.device), v)
    contestants = _contestants(
        "flow_matching.path",
        lambda module: partial(module.CondOTProbPath().velocity_to_target, v, x_t, t),
    )
    return Workload(
        contestants, lambda: (contestants[OURS](), x_t + (1 - t.double()) * v), 3 * v.nbytes
    )


def ode_solver(case: Case) -> Workload:
    x0, v = case.tensor(), case.tensor()
    contestants = _contestants(
        "flow_matching.solver", lambda module: solvers.ode_solver_loop(module.ODESolver, x0, v)
    )
    return Workload(contestants, lambda: (contestants[OURS](), x0.double() + v))


def scheduler(name: str, config: dict[str, Any], case: Case) -> Workload:
    x0, v = case.tensor(), case.tensor()
    contestants = _contestants(
        "diffusers",
        lambda module: solvers.scheduler_loop(getattr(module, name)(**config), x0, v),
    )

    def verify() -> tuple[Any, Any]:
        original = getattr(importlib.import_module("diffusers"), name)(**config)
        original.set_timesteps(solvers.CALLS)
        return contestants[OURS](), x0.double() - float(original.sigmas[0]) * v.double()

    return Workload(contestants, verify)


SINGLE_CALLS = {
    "torchcfm-matcher": matcher,
    "flow_matching-path": path_sample,
    "flow_matching-convert": conversion,
}
WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    **SINGLE_CALLS,
    "flow_matching-solver": ode_solver,
    "diffusers-scheduler": partial(scheduler, "FlowMatchEulerDiscreteScheduler", {}),
    "diffusers-unipc": partial(scheduler, "UniPCMultistepScheduler", solvers.FLOW),
    "diffusers-dpm": partial(scheduler, "DPMSolverMultistepScheduler", solvers.FLOW),
}
