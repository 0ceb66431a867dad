"""A scheduler that runs a `FittedSolver` in an unmodified pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.integrations._shared import broadcast
from fmkernels.integrations.diffusers.euler import FlowMatchEulerDiscreteScheduler
from fmkernels.integrations.diffusers.multistep import check_step
from fmkernels.integrations.diffusers.probing import pipeline_as_models, set_sigmas
from fmkernels.integrations.diffusers.state import write_step
from fmkernels.paths import LINEAR
from fmkernels.sampling.field import Prediction
from fmkernels.sampling.fitted import FittedSolver, fitted_steps, next_state
from fmkernels.sampling.fitting import fit_solver
from fmkernels.sampling.stages import Step

# In a pipeline, the time is sigma and the model predicts dx/dσ.
_PATH = LINEAR.reversed()
_FIT_OPTIONS = ("rounds", "history", "memory", "progress")


class FittedScheduler(FlowMatchEulerDiscreteScheduler):
    """Takes the solver's steps, whatever `num_inference_steps` and grid the pipeline asks for.

    Args:
        solver: From `FittedScheduler.fit`, or from `fit_solver` with `path=Linear().reversed()`.
    """

    def __init__(
        self, solver: FittedSolver | dict[str, Any], num_train_timesteps: int = 1000
    ) -> None:
        if isinstance(solver, dict):  # as a saved pipeline has it
            solver = FittedSolver.from_dict(solver, "solver")
        if not isinstance(solver, FittedSolver):
            raise TypeError(f"solver must be a FittedSolver, got {type(solver).__name__}")
        try:
            solver.check_use(_PATH, "velocity", torch.empty(0))
        except ValueError as error:
            raise ValueError(f"in a pipeline, {error}") from None
        # Pipelines read the Euler scheduler's settings, though none of them has an effect here.
        super().__init__(num_train_timesteps=num_train_timesteps)
        self.register_to_config(solver=solver.as_dict())
        self.solver, self._steps = solver, fitted_steps(solver.times, solver.weights)
        self.set_timesteps()

    @classmethod
    def fit(
        cls,
        pipe: Any,
        prompts: Sequence[str | Sequence[str] | Mapping[str, Any]],
        *,
        calls: int = 8,
        seed: int = 0,
        **options: Any,
    ) -> FittedScheduler:
        """A scheduler of `calls` steps for `pipe`, which is left as it was.

        Args:
            prompts: For each batch a prompt, a list of prompts, or the arguments of a call of
                `pipe`. Together they must make at least four samples.
            seed: Of the first batch's noise; the others get the next ones.
            options: `fit_solver`'s `rounds`, `history`, `memory` and `progress`. All others go to
                each call of `pipe`: give the size and guidance that you will sample with.
        """
        own = {name: options.pop(name) for name in _FIT_OPTIONS if name in options}
        with pipeline_as_models(pipe, prompts, seed, options) as pairs:
            solver = fit_solver(pairs, calls=calls, path=_PATH, **own)
        return cls(solver, pipe.scheduler.config.num_train_timesteps)

    @classmethod
    def from_config(
        cls, config: Any = None, return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        settings = {**config, **kwargs}
        if "solver" not in settings:
            raise ValueError("config has no solver; use FittedScheduler.fit(pipe, prompts)")
        scheduler = cls(settings["solver"], settings.get("num_train_timesteps", 1000))
        return (scheduler, {}) if return_unused_kwargs else scheduler

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: Any = None,
        mu: float | None = None,
        timesteps: Any = None,
    ) -> None:
        """Begins a run."""
        set_sigmas(self, self.solver.times, device)
        self._held: Sequence[Tensor] = ()

    def set_begin_index(self, begin_index: int = 0) -> None:
        _check_start(begin_index)
        super().set_begin_index(begin_index)

    def step(  # type: ignore[override]
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The next step. It draws nothing, so `generator` is not used."""
        sample, model_output = broadcast(sample, model_output)
        index, exact = self._next_index(timestep)
        if self._step_index is None:
            _check_start(index)
        self._check_unfinished(index)
        step = self._steps[index]
        result, exact, held = _step(
            sample, model_output, exact, self._held, step, self.solver.space
        )
        self._held = (*held, *self._held)[: step.held]
        self._finish_step(index, exact)
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)


def _check_start(index: int) -> None:
    if index:
        raise ValueError(
            f"a fitted solver starts from pure noise, and cannot begin at step {index}; "
            "for image to image, use the pipeline's own scheduler"
        )


@planned
def _step(
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    earlier: Sequence[Tensor],
    step: Step,
    space: str,
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    check_step(sample, model_output, earlier)
    schedule = _PATH.schedule(step.times()[0])
    newest = Prediction("velocity", [(1.0, model_output)], sample, schedule).to(space)
    form = next_state(step.weights, sample, newest, earlier)
    held = [(newest, arithmetic_dtype(sample.dtype))] if step.held else []
    return write_step(form, sample.dtype, sample, model_output, exact, held)
