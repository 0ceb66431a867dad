"""The loop over a run's steps, for every solver."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._runtime.torch_private import is_inside_func_grad
from fmkernels.noise import Noise
from fmkernels.sampling.field import restored
from fmkernels.sampling.grids import Times
from fmkernels.sampling.parts import Structure, each_part, parts_of
from fmkernels.sampling.per_sample import where_moving
from fmkernels.sampling.stages import Step, Stepper

Callback: TypeAlias = Callable[[int, float | Tensor, Any], Any]


def grad_mode(differentiable: bool) -> AbstractContextManager[None]:
    """Under `torch.func.grad`, a result without a graph would have a gradient of zero."""
    return nullcontext() if differentiable or is_inside_func_grad() else torch.no_grad()


def steps_between(times: Times, poles: Sequence[Sequence[Any]] | None) -> list[Step]:
    last = len(times) - 2
    flags = poles or [(False, False)] * (last + 1)
    return [Step(times[k], times[k + 1], a, b, k == last) for k, (a, b) in enumerate(flags)]


def with_noise(
    steps: Sequence[Step], noise: Any, idle_steps: int = 0, denoise_last: bool = False
) -> list[Step]:
    """Each step that is taken gets the next noise of the stream."""
    extent, result = sum([part.extent for part in parts_of(noise)]), []
    for index, step in enumerate(steps):
        own, noisy = each_part(Noise.following, noise, max(index - idle_steps, 0) * extent), None
        if denoise_last:
            own, noisy = (None, None) if step.last else (own, steps[index + 1].moving)
        result.append(Step(*step[:5], own, step.moving, noisy))
    return result


def integrate(
    stepper: Stepper,
    x0: Any,
    steps: Sequence[Step],
    progress: bool = False,
    callback: Callback | None = None,
    trajectory: bool = False,
    idle_steps: int = 0,
    structure: Structure | None = None,
    exact: Any = None,
) -> Any:
    """`x0` and the result are tensors or `Parts`. The callback sees them in `structure`.

    `exact`, if given, is the first state before its rounding to `x0`.
    """
    state = (each_part(Tensor.clone, x0),) * 2  # a copy, since the model may keep what it is given
    if exact is not None:
        state = exact, state[1]
    states, following = [x0], [*steps[1:], None]
    for index in with_progress_bar(len(steps)) if progress else range(len(steps)):
        step = steps[index]
        if index >= idle_steps:
            before = None if step.moving is None else state[0]
            state = stepper.step(state, step, following[index])
            if step.moving is not None:
                state = where_moving(step.moving, before, *state)
        if callback is not None:
            structure = structure or Structure("x0", x0)
            shown = structure.joined(state[1])
            edited = callback(index, step.end, shown)
            edited = structure.split("the callback's result", shown if edited is None else edited)
            state = restored(each_part(Tensor.type_as, edited, x0), state[0])
        if trajectory:
            states.append(each_part(Tensor.clone, state[1]))
    return each_part(_stacked, *states) if trajectory else state[1]


def _stacked(*states: Tensor) -> Tensor:
    return torch.stack(states)


def with_progress_bar(count: int) -> Sequence[int]:
    from tqdm.auto import trange  # slow to import, and seldom wanted

    return trange(count, desc="sampling", unit="step")
