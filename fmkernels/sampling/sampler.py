"""`sample`: the loop over a grid, for every solver."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels import ops
from fmkernels.checks import check_choice, check_data, check_data_like, check_number
from fmkernels.noise import noise_like
from fmkernels.ops import Affine, Coefficient
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling import multistep, replay
from fmkernels.sampling.adaptive import FIRST_STEP, Dopri5
from fmkernels.sampling.diffusion import Diffusion
from fmkernels.sampling.field import Field, Model, State, check_model, initial_state, restored
from fmkernels.sampling.grids import Grid, resolve_times
from fmkernels.sampling.guidance import CFGZeroStar, Guidance
from fmkernels.sampling.runge_kutta import ODE_METHODS, SDE_METHODS, RungeKutta

METHODS = (*ODE_METHODS, *multistep.METHODS, "dopri5")
DEFAULT_STEPS = 50

Callback: TypeAlias = Callable[[int, float | Tensor, Tensor], Tensor | None]


class Solver(Protocol):
    def step(
        self, state: State, start: Coefficient, end: Coefficient, first: bool, last: bool
    ) -> State:
        """The state at `end`. Only the first step can start, and only the last end, at a pole."""


def sample(
    model: Model,
    x0: Tensor,
    *,
    steps: int | None = None,
    times: Sequence[float] | Tensor | None = None,
    method: str = "euler",
    path: Path = LINEAR,
    predict: str = "velocity",
    guidance: Guidance | None = None,
    diffusion: Diffusion | None = None,
    differentiable: bool = False,
    grid: Grid | None = None,
    start: float | None = None,
    unguided: Model | None = None,
    denoise_last: bool = False,
    seed: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-5,
    max_steps: int = 1000,
    first_step: float = FIRST_STEP,
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
) -> Tensor:
    """Integrates `model(x, t)` from `x0`, and returns the last state in `x0`'s dtype.

    The model gets x in `x0`'s dtype and t of shape `[B]`. Between its calls the state is kept in
    float32 or float64.

    Args:
        steps, grid, start: 50 uniform steps from the path's noise end, unless given. `start` is
            the time at which `x0` lies. "dopri5" chooses its own steps between these times.
        times: Instead of those three, any strictly rising or falling grid.
        method: "euler", "midpoint", "heun", "heun3", "rk4", "rk38" (the 3/8 rule), "dpmpp_2m",
            "unipc" or "dopri5".
        guidance: A rule such as `CFG(3.0)`; the model then returns `Guided`.
        unguided: A model to call instead wherever guidance does not apply.
        diffusion: σ of the SDE, for "euler" and "heun": a number, a function of t, or a SiT form.
        denoise_last: Leave the noise out of the SDE's last step.
        seed, generator: For the SDE's noise, as in `noise_like`.
        differentiable: Record the graph, so that gradients flow through sampling.
        rtol, atol, max_steps, first_step: For "dopri5". Rejected steps count towards the limit.
        progress: Show a progress bar.
        callback: Called as `callback(step, t, x)` after each step. It may edit or replace x.
        trajectory: Return the states at all times, stacked along a new first axis.
    """
    check_model("model", model)
    check_data("x0", x0)
    check_choice("method", method, METHODS)
    kinds = multistep.KINDS if method in multistep.METHODS else ("velocity",)
    field = Field(x0, path, predict, kinds, guidance, diffusion, model, unguided)
    adaptive = method == "dopri5"
    grid_times = resolve_times(
        x0, path, steps, times, grid, start, 1 if adaptive else DEFAULT_STEPS
    )
    check_on_path(field, grid_times)
    idle_steps = guidance.zero_steps if isinstance(guidance, CFGZeroStar) else 0
    if adaptive and (idle_steps or getattr(guidance, "momentum", 0)):
        raise ValueError("guidance with zero_steps or momentum needs a fixed grid, not dopri5")

    noise = None
    if field.diffusion is not None:
        check_choice("with diffusion, method", method, tuple(SDE_METHODS))
        noise = noise_like(x0, seed=seed, generator=generator)

    def solve(field: Field, x0: Tensor) -> Tensor:
        solver: Solver
        if adaptive:
            solver = Dopri5(field, rtol, atol, max_steps, first_step)
        elif method in multistep.METHODS:
            solver = multistep.Multistep(field, method)
        else:
            solver = RungeKutta(field, method, noise, denoise_last)
        return integrate(solver, x0, grid_times, progress, callback, trajectory, idle_steps)

    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        if adaptive or progress or callback or trajectory or not _can_replay(field, x0, grid_times):
            return solve(field, x0)
        settings = method, denoise_last, field.settings(), *grid_times
        return replay.replay(settings, solve, field, x0, noise.seed if noise else None)


def _can_replay(field: Field, x0: Tensor, times: Sequence[Coefficient]) -> bool:
    return (
        ops.is_plain([x0])
        and field.settings() is not None
        and len(times) <= replay.MOST_STEPS
        and not isinstance(times[0], Affine)
    )


def check_on_path(field: Field, times: Sequence[Coefficient]) -> None:
    """Plain integration of a velocity takes any times; whatever reads the path needs [0, 1]."""
    if field.uses_schedule:
        for t in (times[0], times[-1]):
            if not isinstance(t, Affine):
                check_number("times", t, 0, 1)


def integrate(
    solver: Solver,
    x0: Tensor,
    times: Sequence[Coefficient],
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
    idle_steps: int = 0,
) -> Tensor:
    state = initial_state(x0)
    states = [x0]
    count = len(times) - 1
    for step in _with_progress_bar(count) if progress else range(count):
        if step >= idle_steps:
            state = solver.step(
                state, times[step], times[step + 1], step == idle_steps, step == count - 1
            )
        if callback is not None:
            edited = callback(step, cf.value_of(times[step + 1]), state.rounded)
            if edited is not None:
                check_data_like("the callback's result", edited, "x0", x0)
            state = restored(state.rounded if edited is None else edited.to(x0.dtype), state.exact)
        if trajectory:
            states.append(state.rounded.clone())
    return torch.stack(states) if trajectory else state.rounded


def _with_progress_bar(count: int) -> Sequence[int]:
    from tqdm.auto import trange  # slow to import, and seldom wanted

    return trange(count, desc="sampling", unit="step")
