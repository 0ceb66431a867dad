"""`sample`: from its arguments to a solver and the steps that it takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.checks import check_choice
from fmkernels.noise import Seed, noise_like, noise_of_seed
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.adaptive import Control
from fmkernels.sampling.diffusion import STEPWISE, Diffusion
from fmkernels.sampling.field import Field
from fmkernels.sampling.fitted import Fitted, FittedSolver, fitted_steps
from fmkernels.sampling.grids import Grid, check_on_path, refuse_beside, resolve_times
from fmkernels.sampling.guidance import CFGZeroStar, Guidance
from fmkernels.sampling.loop import Callback, grad_mode, integrate, steps_between, with_noise
from fmkernels.sampling.methods import FLOW_MAP, METHODS, Method, fixed
from fmkernels.sampling.on_manifold import on_manifold
from fmkernels.sampling.parts import Parts, Structure, Structured, each_part, first_part
from fmkernels.sampling.per_sample import is_per_sample, steps_of_each
from fmkernels.sampling.poles import pole_flags
from fmkernels.sampling.settings import check_setting
from fmkernels.sampling.stages import Model, Stages, Stepper, caller_for
from fmkernels.sampling.transitions import TRANSITIONS

_NAMES = (*METHODS, "flow_map")
_SDE_NAMES = tuple(name for name, method in METHODS.items() if method.sde)


def sample(
    model: Model,
    x0: Structured,
    *,
    steps: int | None = None,
    times: Sequence[float] | Sequence[Sequence[float]] | Tensor | None = None,
    method: str | FittedSolver = "euler",
    path: Path = LINEAR,
    predict: str = "velocity",
    guidance: Guidance | None = None,
    diffusion: Diffusion | None = None,
    differentiable: bool = False,
    grid: Grid | None = None,
    start: float | None = None,
    unguided: Model | None = None,
    denoise_last: bool = False,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-5,
    max_steps: int = 1000,
    first_step: float | None = None,
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
    manifold: Any = None,
) -> Any:
    """Integrates `model(x, t)` from `x0`, and returns the last state in `x0`'s dtype.

    The model gets x in `x0`'s dtype and t of shape `[B]`. Between its calls the state is kept in
    float32 or float64. If `x0` is a tuple or a dict of tensors, so are x and the model's output.

    Args:
        steps, grid, start: 50 uniform steps from the path's noise end, unless given. `start` is
            the time at which `x0` lies. "dopri5" chooses its own steps, and interpolates to these.
        times: Instead of those three, any strictly rising or falling grid; or one for each
            sample, as a list of grids or `[B, steps + 1]`. Those that are shorter end early.
        method: "euler", "midpoint", "heun", "heun3", "rk4", "rk38" (the 3/8 rule), "dpmpp_2m",
            "unipc", "dopri5", or a `FittedSolver`, which has its own times. "flow_map" takes x +
            (s − t) `model(x, t, s)` from each time t to the next s, by default in one step.
        guidance: A rule such as `CFG(3.0)`; the model then returns `Guided`.
        unguided: A model to call instead wherever guidance does not apply.
        diffusion: σ of the SDE, for "euler" and "heun": a number, `[B]`, a function of t, or a
            SiT form; for "euler" also `FlowGRPO` or `CPS`.
        denoise_last: Leave the noise out of the SDE's last step.
        seed, generator: For the SDE's noise, as in `noise_like`.
        differentiable: Record the graph, so that gradients flow through sampling.
        rtol, atol, max_steps, first_step: For "dopri5", which holds each sample to the tolerance.
            Rejected steps count towards the limit. The first step is chosen unless given.
        progress: Show a progress bar.
        callback: Called as `callback(step, t, x)` after each step. It may edit or replace x.
        trajectory: Return the states at all times, stacked along a new first axis.
        manifold: Where the state lies, for a Runge-Kutta method without diffusion. For a tuple or
            a dict, one in that structure, with None for a Euclidean part.
    """
    structure = Structure("x0", x0)
    state, chosen = structure.split("x0", x0), _method(method)
    like = first_part(state)
    fields = each_part(
        lambda x: Field(x.dtype, path, predict, chosen.kinds, guidance, diffusion), state
    )
    outputs, exact = structure, None
    if manifold is not None:
        if isinstance(method, FittedSolver) or first_part(fields).diffusion is not None:
            raise ValueError("on a manifold, there is neither diffusion nor a fitted method")
        manifolds = structure.one_for_each("manifold", manifold)
        fields, exact, shapes = each_part(on_manifold, fields, manifolds, state, chosen)
        outputs = Structure("the state's tangent", structure.joined(shapes))
    field, caller = first_part(fields), caller_for(fields, outputs, like, model, unguided)
    idle_steps = guidance.zero_steps if isinstance(guidance, CFGZeroStar) else 0
    if chosen.is_adaptive and (idle_steps or getattr(guidance, "momentum", 0)):
        raise ValueError(f"guidance with zero_steps or momentum needs a fixed grid, not {method}")
    if isinstance(diffusion, Tensor):
        check_setting("diffusion", diffusion, 0)
        if diffusion.ndim > 1:
            raise ValueError(f"diffusion must be a scalar or [B], got {list(diffusion.shape)}")

    if isinstance(method, FittedSolver):
        refuse_beside("a fitted method", steps=steps, times=times, grid=grid, start=start)
        if field.diffusion is not None or idle_steps:
            raise ValueError("a fitted method takes neither diffusion nor guidance with zero_steps")
        method.check_use(path, predict, like)
        run = fitted_steps(method.times, method.weights)
    elif is_per_sample(times):
        refuse_beside("times", steps=steps, grid=grid, start=start)
        if chosen.is_adaptive:
            raise ValueError(f"times for each sample need a fixed grid, not {method}")
        run = steps_of_each(field, times, like)
    else:
        grid_times = resolve_times(like, path, steps, times, grid, start, chosen.default_steps)
        check_on_path(field, grid_times)
        poles = None if chosen.is_adaptive else pole_flags(field, grid_times, like)
        run = steps_between(grid_times, poles)

    stepper: Stepper
    if field.diffusion is None:
        control = Control(rtol, atol, max_steps, first_step, run[-1].end, callback is not None)
        stepper = chosen.stepper(caller, control, like)
    else:
        stepwise = isinstance(field.diffusion, STEPWISE)
        check_choice("with diffusion, method", method, ("euler",) if stepwise else _SDE_NAMES)
        assert chosen.sde is not None
        stepper = Stages(caller, TRANSITIONS if stepwise else chosen.sde)
        run = with_noise(run, _noise(state, seed, generator), idle_steps, denoise_last)
    if not differentiable and torch.compiler.is_exporting():
        # A saved program does not load again if it changes the grad mode.
        exact = None if exact is None else each_part(Tensor.detach, exact)
        state, caller.detaches, differentiable = each_part(Tensor.detach, state), True, True
    with grad_mode(differentiable):
        result = integrate(
            stepper, state, run, progress, callback, trajectory, idle_steps, structure, exact
        )
    return structure.joined(result)


def _method(method: str | FittedSolver) -> Method:
    if isinstance(method, FittedSolver):
        return Method(fixed(Fitted(method.space)), kinds=(method.space,))
    check_choice("method", method, _NAMES)
    return METHODS.get(method, FLOW_MAP)


def _noise(state: Any, seed: Seed | None, generator: torch.Generator | None) -> Any:
    """The parts of a state follow each other in one stream."""
    noises = [noise_like(first_part(state), seed=seed, generator=generator)]
    if not isinstance(state, Parts):
        return noises[0]
    for x in state.items[1:]:
        noises.append(noise_of_seed(noises[0].seed, x, noises[-1].first_index + noises[-1].extent))
    return Parts(tuple(noises))
