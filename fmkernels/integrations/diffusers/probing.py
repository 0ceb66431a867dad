"""Makes `model(x, t)` of a pipeline, with its own guidance and packing.

A call runs the pipeline from `latents=x` under a scheduler whose one step is at t, and which stops
the pipeline as soon as it is handed the model's output.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fmkernels.checks import check_count
from fmkernels.integrations.diffusers.euler import FlowMatchEulerDiscreteScheduler
from fmkernels.sampling.stages import Model

_OURS_TO_SET = ("latents", "generator", "num_inference_steps", "sigmas", "timesteps")


def set_sigmas(scheduler: Any, sigmas: Sequence[float], device: Any) -> None:
    """Begins a run on just these sigmas. They stay on the host."""
    grid = torch.tensor(sigmas, dtype=torch.float64, device="cpu")
    scheduler.sigmas, scheduler.num_inference_steps = grid.float(), len(sigmas) - 1
    scheduler.timesteps = (grid[:-1] * scheduler.config.num_train_timesteps).float().to(device)
    scheduler._step_index = scheduler._begin_index = None


class _Answered(Exception):
    """Carries the sample and the model's output out of a pipeline."""


class _Probe(FlowMatchEulerDiscreteScheduler):
    sigma = 1.0

    def set_timesteps(
        self,
        num_inference_steps: Any = None,
        device: Any = None,
        sigmas: Any = None,
        mu: Any = None,
        timesteps: Any = None,
    ) -> None:
        set_sigmas(self, [self.sigma, 0.0], device)

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, *others: Any, **options: Any
    ) -> Any:
        if options.get("per_token_timesteps") is not None:
            raise ValueError("pipe gives each token its own time, which a fitted solver cannot")
        raise _Answered(sample, model_output)


@contextmanager
def pipeline_as_models(
    pipe: Any, prompts: Any, seed: int, options: Mapping[str, Any]
) -> Iterator[list[tuple[Model, Tensor]]]:
    """A model and the pipeline's own starting noise, for each entry of `prompts`."""
    _check_pipeline(pipe)
    check_count("seed", seed, 0)
    if isinstance(prompts, (str, Mapping)) or not isinstance(prompts, Sequence) or not prompts:
        raise TypeError(
            "prompts must be a list of prompts, or of dicts of the pipeline's arguments"
        )
    calls = [{**options, **(p if isinstance(p, Mapping) else {"prompt": p})} for p in prompts]
    for name in _OURS_TO_SET:
        if any(name in arguments for arguments in calls):
            raise ValueError(f"{name} cannot be given: the fit chooses the noise and the steps")
    own = pipe.scheduler
    pipe.scheduler = _Probe(num_train_timesteps=own.config.num_train_timesteps)
    try:
        with patch.object(pipe, "_progress_bar_config", {"disable": True}, create=True):
            models = [_PipelineModel(pipe, call, seed + k) for k, call in enumerate(calls)]
            yield [(model, model.first_step(1.0, None)[0]) for model in models]
    finally:
        pipe.scheduler = own
        pipe.maybe_free_model_hooks()


def _check_pipeline(pipe: Any) -> None:
    if not callable(pipe) or not hasattr(getattr(pipe, "scheduler", None), "config"):
        raise TypeError(f"pipe must be a pipeline with a scheduler, got {type(pipe).__name__}")
    config, name = pipe.scheduler.config, type(pipe.scheduler).__name__
    is_flow = config.get("use_flow_sigmas") and config.get("prediction_type") == "flow_prediction"
    if not is_flow and not any(
        kind.__name__.startswith("FlowMatch") for kind in type(pipe.scheduler).__mro__
    ):
        raise ValueError(f"pipe's {name} is not set up for a flow model that predicts a velocity")
    if config.get("invert_sigmas"):
        raise ValueError("pipe's scheduler has invert_sigmas=True, which a fitted one cannot")
    if "latents" not in inspect.signature(pipe.__call__).parameters:
        raise ValueError(f"{type(pipe).__name__} takes no latents, so it cannot be fitted to")


class _PipelineModel:
    def __init__(self, pipe: Any, arguments: Mapping[str, Any], seed: int) -> None:
        self.pipe, self.arguments, self.seed = pipe, arguments, seed
        self.embeddings: list[Any] = []  # from each call of `encode_prompt` in a run

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        sample, output = self.first_step(t[0].item(), x.clone())
        if sample.shape != x.shape or not (sample.eq(x) | x.isnan()).all():
            raise ValueError(
                f"{type(self.pipe).__name__} changes the latents that it is given before its "
                "first step, so it cannot be fitted to"
            )
        return output

    def first_step(self, sigma: float, latents: Tensor | None) -> tuple[Tensor, Tensor]:
        """The sample and the model's output. The seed is also for whatever else a run draws."""
        pipe, generator = self.pipe, torch.Generator().manual_seed(self.seed)
        pipe.scheduler.sigma = sigma
        encode = self._encoding_once(getattr(pipe, "encode_prompt", None))
        try:
            with patch.object(pipe, "encode_prompt", encode, create=True):
                pipe(**self.arguments, latents=latents, generator=generator, num_inference_steps=1)
        except _Answered as answer:
            return answer.args
        raise ValueError(f"{type(pipe).__name__} never called its scheduler's step")

    def _encoding_once(self, encode: Any) -> Callable[..., Any]:
        known = iter(list(self.embeddings))

        def encode_prompt(*arguments: Any, **options: Any) -> Any:
            if (found := next(known, None)) is None:
                self.embeddings.append(found := encode(*arguments, **options))
            return found

        return encode_prompt
