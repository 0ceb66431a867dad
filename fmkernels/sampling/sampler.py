"""`sample`: the loop over a grid, for every solver."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._runtime.torch_private import is_inside_func_grad
from fmkernels.checks import check_choice, check_data, check_data_like, check_number
from fmkernels.noise import Noise, noise_like
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.adaptive import Control
from fmkernels.sampling.diffusion import Diffusion
from fmkernels.sampling.field import Field, restored
from fmkernels.sampling.grids import Grid, Times, resolve_times
from fmkernels.sampling.guidance import CFGZeroStar, Guidance
from fmkernels.sampling.methods import METHODS
from fmkernels.sampling.poles import pole_flags
from fmkernels.sampling.stages import Caller, Model, Stages, Step, Stepper, check_model

Callback: TypeAlias = Callable[[int, float | Tensor, Tensor], Tensor | None]

_NAMES = tuple(METHODS)
_SDE_NAMES = tuple(name for name, method in METHODS.items() if method.sde)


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
    first_step: float | None = None,
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
) -> Tensor:
    """Integrates `model(x, t)` from `x0`, and returns the last state in `x0`'s dtype.

    The model gets x in `x0`'s dtype and t of shape `[B]`. Between its calls the state is kept in
    float32 or float64.

    Args:
        steps, grid, start: 50 uniform steps from the path's noise end, unless given. `start` is
            the time at which `x0` lies. "dopri5" chooses its own steps, and interpolates to these.
        times: Instead of those three, any strictly rising or falling grid.
        method: "euler", "midpoint", "heun", "heun3", "rk4", "rk38" (the 3/8 rule), "dpmpp_2m",
            "unipc" or "dopri5".
        guidance: A rule such as `CFG(3.0)`; the model then returns `Guided`.
        unguided: A model to call instead wherever guidance does not apply.
        diffusion: σ of the SDE, for "euler" and "heun": a number, a function of t, or a SiT form.
        denoise_last: Leave the noise out of the SDE's last step.
        seed, generator: For the SDE's noise, as in `noise_like`.
        differentiable: Record the graph, so that gradients flow through sampling.
        rtol, atol, max_steps, first_step: For "dopri5", which holds each sample to the tolerance.
            Rejected steps count towards the limit. The first step is chosen unless given.
        progress: Show a progress bar.
        callback: Called as `callback(step, t, x)` after each step. It may edit or replace x.
        trajectory: Return the states at all times, stacked along a new first axis.
    """
    check_model("model", model)
    check_data("x0", x0)
    check_choice("method", method, _NAMES)
    chosen = METHODS[method]
    field = Field(x0.dtype, path, predict, chosen.kinds, guidance, diffusion)
    caller = Caller(field, x0, model, unguided)
    grid_times = resolve_times(x0, path, steps, times, grid, start, chosen.default_steps)
    check_on_path(field, grid_times)
    idle_steps = guidance.zero_steps if isinstance(guidance, CFGZeroStar) else 0
    if chosen.is_adaptive and (idle_steps or getattr(guidance, "momentum", 0)):
        raise ValueError(f"guidance with zero_steps or momentum needs a fixed grid, not {method}")

    stepper: Stepper
    if field.diffusion is None:
        control = Control(rtol, atol, max_steps, first_step, grid_times[-1], callback is not None)
        noise, stepper = None, chosen.stepper(caller, control, x0)
    else:
        check_choice("with diffusion, method", method, _SDE_NAMES)
        assert chosen.sde is not None
        noise, stepper = noise_like(x0, seed=seed, generator=generator), Stages(caller, chosen.sde)
    poles = None if chosen.is_adaptive else pole_flags(field, grid_times, x0)
    run = steps_between(grid_times, poles, noise, idle_steps, denoise_last)
    if not differentiable and torch.compiler.is_exporting():
        # A saved program does not load again if it changes the grad mode.
        x0, caller.detaches, differentiable = x0.detach(), True, True
    with grad_mode(differentiable):
        return integrate(stepper, x0, run, progress, callback, trajectory, idle_steps)


def grad_mode(differentiable: bool) -> AbstractContextManager[None]:
    """Under `torch.func.grad`, a result without a graph would have a gradient of zero."""
    return nullcontext() if differentiable or is_inside_func_grad() else torch.no_grad()


def check_on_path(field: Field, times: Times) -> None:
    """Plain integration of a velocity takes any times; whatever reads the path needs [0, 1]."""
    if field.uses_schedule and not isinstance(times[0], Tensor):
        check_number("times", times[0], 0, 1)
        check_number("times", times[-1], 0, 1)


def steps_between(
    times: Times,
    poles: Sequence[Sequence[Any]] | None,
    noise: Noise | None = None,
    idle_steps: int = 0,
    denoise_last: bool = False,
) -> list[Step]:
    """Each step that is taken gets the next noise of the stream."""
    steps, last = [], len(times) - 2
    for index in range(last + 1):
        own = None if index == last and denoise_last else noise
        starts, ends = poles[index] if poles else (False, False)
        steps.append(Step(times[index], times[index + 1], starts, ends, index == last, own))
        if noise is not None and index >= idle_steps:
            noise = noise.following()
    return steps


def integrate(
    stepper: Stepper,
    x0: Tensor,
    steps: Sequence[Step],
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
    idle_steps: int = 0,
) -> Tensor:
    state = (x0.clone(),) * 2  # a copy, since the model may keep what it is given
    states, following = [x0], [*steps[1:], None]
    for index in _with_progress_bar(len(steps)) if progress else range(len(steps)):
        if index >= idle_steps:
            state = stepper.step(state, steps[index], following[index])
        if callback is not None:
            edited = callback(index, steps[index].end, state[1])
            if edited is not None:
                check_data_like("the callback's result", edited, "x0", x0)
            state = restored(state[1] if edited is None else edited.to(x0.dtype), state[0])
        if trajectory:
            states.append(state[1].clone())
    return torch.stack(states) if trajectory else state[1]


def _with_progress_bar(count: int) -> Sequence[int]:
    from tqdm.auto import trange  # slow to import, and seldom wanted

    return trange(count, desc="sampling", unit="step")
