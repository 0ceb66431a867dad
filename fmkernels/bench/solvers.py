"""Whole sampling loops around a model that costs nothing, which leaves the solver's own time."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import fmkernels as fm
from fmkernels.bench.workload import OURS, Case, Run, Workload, compiled, installed

CALLS = 48
_JUMPS = 4
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


def _constant_field(
    case: Case, method: str, steps: int, **options: Any
) -> tuple[Workload, Tensor, Tensor]:
    x0, velocity = case.tensor(), case.tensor()

    def ours() -> Tensor:
        return fm.sample(lambda x, *times: velocity, x0, steps=steps, method=method, **options)

    return Workload({OURS: ours}, lambda: (ours(), x0.double() + velocity)), x0, velocity


def scheduler_loop(scheduler: Any, x0: Tensor, velocity: Tensor) -> Run:
    @torch.no_grad()
    def run() -> Tensor:
        scheduler.set_timesteps(CALLS, device=x0.device)
        scheduler.set_begin_index(0)
        x = x0
        for t in scheduler.timesteps:
            x = scheduler.step(velocity, t, x, return_dict=False)[0]
        return x

    return run


def ode_solver_loop(solver_class: Any, x0: Tensor, velocity: Tensor) -> Run:
    solver = solver_class(lambda x, t: velocity)
    return partial(solver.sample, x0, 1 / CALLS, method="euler")


def _odeint(x0: Tensor, velocity: Tensor, method: str, **options: Any) -> Run:
    from torchdiffeq import odeint

    ends = torch.tensor([0.0, 1.0], device=x0.device)
    return torch.no_grad()(
        lambda: odeint(lambda t, x: velocity, x0, ends, method=method, options=options)
    )


def euler(case: Case) -> Workload:
    workload, x0, velocity = _constant_field(case, "euler", CALLS)
    if installed("diffusers"):
        from diffusers import FlowMatchEulerDiscreteScheduler

        workload.contestants["diffusers"] = scheduler_loop(
            FlowMatchEulerDiscreteScheduler(), x0, velocity
        )
    if installed("flow_matching"):
        from flow_matching.solver import ODESolver

        workload.contestants["flow_matching"] = ode_solver_loop(ODESolver, x0, velocity)
    return workload


def runge_kutta(method: str, theirs: str, stages: int, case: Case) -> Workload:
    workload, x0, velocity = _constant_field(case, method, CALLS // stages)
    if installed("torchdiffeq"):
        workload.contestants["torchdiffeq"] = _odeint(
            x0, velocity, theirs, step_size=stages / CALLS
        )
    return workload


def dopri5(case: Case) -> Workload:
    """A constant field has no error to control, so each of eight steps is ten times the last."""
    steps = CALLS // 6
    first_step = 10.0 ** (1 - steps)
    workload, x0, velocity = _constant_field(case, "dopri5", 1, first_step=first_step, atol=1.0)
    if installed("torchdiffeq"):
        # Held to eight: in half precision it takes its own rounding for error, and never arrives.
        size = dict.fromkeys(("first_step", "min_step", "max_step"), 1 / steps)
        workload.contestants["torchdiffeq"] = _odeint(x0, velocity, "dopri5", **size)
    return workload


def multistep(method: str, scheduler: str, case: Case) -> Workload:
    workload, x0, velocity = _constant_field(case, method, CALLS)
    if installed("diffusers"):
        import diffusers

        workload.contestants["diffusers"] = scheduler_loop(
            getattr(diffusers, scheduler)(**FLOW), x0, velocity
        )
    return workload


def _euler_maruyama(x: Tensor, v: Tensor, t: Tensor) -> Tensor:
    dt, gain = 1 / CALLS, 0.5 / CALLS / (1 - t)
    return (x * (1 - gain)).addcmul_(v, dt + gain * t).add_(torch.randn_like(x), alpha=dt**0.5)


def sde(case: Case) -> Workload:
    workload, x0, velocity = _constant_field(case, "euler", CALLS, diffusion=1.0, seed=0)
    times = (torch.arange(CALLS, device=case.device) / CALLS).unbind()

    def eager() -> Tensor:
        x, dt = x0, 1 / CALLS
        for step in range(CALLS):
            gain = 0.5 * dt / (1 - step * dt)
            x = (x * (1 - gain)).add_(velocity, alpha=dt + gain * step * dt)
            x.add_(torch.randn_like(x), alpha=dt**0.5)
        return x

    def stepped(step: Callable[..., Tensor]) -> Tensor:
        x = x0
        for t in times:
            x = step(x, velocity, t)
        return x

    def verify() -> tuple[Tensor, Tensor]:
        x, noise = x0.double(), fm.noise_like(x0, seed=0)
        for step in range(CALLS):
            score = (step / CALLS * velocity.double() - x) / (1 - step / CALLS)
            x = x + (velocity + score / 2) / CALLS + noise.materialize(torch.float64) / CALLS**0.5
            noise = noise.following()
        return workload.contestants[OURS](), x

    workload.verify = verify
    workload.contestants |= {
        "eager": eager,
        "compiled": partial(stepped, compiled(_euler_maruyama, case)),
    }
    return workload


def flow_map(case: Case) -> Workload:
    workload, x0, velocity = _constant_field(case, "flow_map", _JUMPS)

    def model(x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        return velocity

    def eager() -> Tensor:
        x, times = x0, torch.linspace(0, 1, _JUMPS + 1, device=x0.device)
        for t, s in pairwise(times[:, None].expand(-1, len(x0))):
            x = x.add(model(x, t, s), alpha=1 / _JUMPS)
        return x

    workload.contestants["eager"] = eager
    return workload


def langevin(case: Case) -> Workload:
    x0, score = case.tensor(), case.tensor()
    ours = partial(fm.langevin, lambda x: score, x0, steps=CALLS, dt=1 / CALLS)

    def eager() -> Tensor:
        x = x0
        for _ in range(CALLS):
            x = x.add(score, alpha=1 / CALLS).add_(torch.randn_like(x), alpha=(2 / CALLS) ** 0.5)
        return x

    def verify() -> tuple[Tensor, Tensor]:
        noise = fm.noise_like(x0, seed=0)
        draws = [noise.following(k * noise.extent).materialize(torch.float64) for k in range(CALLS)]
        return ours(seed=0), x0.double() + score + (2 / CALLS) ** 0.5 * sum(draws)

    return Workload({OURS: ours, "eager": eager}, verify)


def likelihood(case: Case) -> Workload:
    """Of the field x/2, whose divergence Hutchinson's estimate gets exactly."""
    x1, steps = case.tensor(), CALLS // 2

    def model(x: Tensor, t: Tensor) -> Tensor:
        return 0.5 * x

    def source(x: Tensor) -> Tensor:
        return -0.5 * (x.square() + math.log(2 * math.pi)).flatten(1).sum(1)

    contestants: dict[str, Run] = {OURS: partial(fm.log_likelihood, model, x1, steps=steps)}
    if installed("flow_matching") and case.dtype != "float64":  # which it does not take
        from flow_matching.solver import ODESolver

        solve = ODESolver(model).compute_likelihood
        contestants["flow_matching"] = partial(solve, x1, source, 1 / steps, "midpoint")
    exact = source(x1.double() * math.exp(-0.5)) - 0.5 * x1[0].numel()
    return Workload(contestants, lambda: (contestants[OURS](), exact))


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "sample-euler": euler,
    "sample-heun": partial(runge_kutta, "heun", "heun2", 2),
    "sample-rk4": partial(runge_kutta, "rk4", "rk4", 4),
    "sample-dopri5": dopri5,
    "sample-dpmpp": partial(multistep, "dpmpp_2m", "DPMSolverMultistepScheduler"),
    "sample-unipc": partial(multistep, "unipc", "UniPCMultistepScheduler"),
    "sample-sde": sde,
    "sample-flow-map": flow_map,
    "langevin": langevin,
    "likelihood": likelihood,
}
