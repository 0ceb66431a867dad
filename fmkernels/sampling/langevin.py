"""Langevin dynamics, dx = (σ² s/2) dt + σ dW, whose stationary law has the score s."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.plans import planned
from fmkernels.checks import (
    as_coefficient,
    check_count,
    check_data,
    check_data_like,
    check_number,
)
from fmkernels.noise import Noise, Seed, check_source, noise_like
from fmkernels.paths import LINEAR
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.loop import Callback, grad_mode, integrate, steps_between, with_noise
from fmkernels.sampling.stages import Caller, Step


def langevin(
    score: Callable[[Tensor], Tensor],
    x0: Tensor,
    *,
    steps: int,
    dt: float,
    diffusion: float = math.sqrt(2),
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
    differentiable: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
) -> Tensor:
    """`steps` Euler-Maruyama steps of `dt` under `score(x)`. `sample` describes the rest."""
    check_data("x0", x0)
    check_count("steps", steps)
    check_number("dt", dt, above=0)
    check_number("diffusion", diffusion, 0)
    if not callable(score):
        raise TypeError(f"score must be callable as score(x), got {type(score).__name__}")
    stepper = _Langevin(score, x0, dt * diffusion**2)
    times = [step * dt for step in range(steps + 1)]
    run = with_noise(steps_between(times, None), noise_like(x0, seed=seed, generator=generator))
    with grad_mode(differentiable):
        return integrate(stepper, x0, run, progress, callback, trajectory)


def langevin_step(
    x: Tensor,
    score: Tensor,
    dt: float | Tensor,
    *,
    diffusion: float = math.sqrt(2),
    noise: Tensor | Noise | None = None,
) -> Tensor:
    """x + (σ² dt/2) score + σ √dt noise, in `x`'s dtype. `noise` is drawn unless given."""
    noise = noise_like(x) if noise is None else noise
    return _single_step(x, score, dt, diffusion, noise)


@planned
def _single_step(
    x: Tensor, score: Tensor, dt: float | Tensor, diffusion: float, noise: Tensor | Noise
) -> Tensor:
    check_data("x", x)
    check_data_like("score", score, "x", x)
    check_number("diffusion", diffusion, 0)
    if not isinstance(dt, Tensor):
        check_number("dt", dt, 0)
    check_source("noise", noise, "x", x)
    form = _step_form(x, ((1.0, score),), as_coefficient("dt", dt, x) * diffusion**2, noise)
    return combine(x, (form, x.dtype))[0]


def _step_form(x: Tensor, score: Form, variance: Coefficient, noise: Tensor | Noise) -> Form:
    return cf.plus([(1.0, x), (cf.sqrt(variance), noise)], 0.5 * variance, score)


class _Langevin:
    def __init__(self, score: Callable[[Tensor], Tensor], like: Tensor, variance: float) -> None:
        field = Field(like.dtype, LINEAR, "score", ("score",))
        self.caller, self.variance = Caller(field, like, lambda x, t: score(x), None), variance

    def step(self, state: State, step: Step, following: Step | None) -> State:
        x, branches = self.caller(state, None, False)
        return _step_of_run(self.caller.field, step, x, branches, self.variance)


@planned
def _step_of_run(
    field: Field, step: Step, x: Tensor, branches: Sequence[Tensor], variance: float
) -> State:
    assert step.noise is not None
    form = _step_form(x, field.interpret(branches, x, 0.0, []).form, variance, step.noise)
    return field.write(x, form, not step.last)[0]
