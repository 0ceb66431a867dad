"""diffusers' flow matching Euler scheduler with a fused step."""

from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import (
    FlowMatchEulerDiscreteSchedulerOutput,
)
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import as_coefficient, check_data, check_data_like
from fmkernels.integrations._shared import broadcast
from fmkernels.integrations.diffusers.base import (
    SAME_SIGMA,
    FusedScheduler,
    is_single_step,
    step_noise,
)
from fmkernels.integrations.diffusers.state import write_step
from fmkernels.noise import Noise

_OTHER_SOLVERS = {name for name in dir(diffusers) if name.endswith("Scheduler")} - {
    "FlowMatchEulerDiscreteScheduler"
}


class FlowMatchEulerDiscreteScheduler(FusedScheduler, diffusers.FlowMatchEulerDiscreteScheduler):
    """Swap it in with `fuse(pipe)`.

    In half precision it keeps the last result in float32 too, and steps from that wherever the
    pipeline hands the rounded value back unchanged.
    """

    @classmethod
    def from_config(
        cls, config: Any = None, return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Refuses another solver's settings, of which the original silently drops the most."""
        settings = config if isinstance(config, Mapping) else {}
        name = settings.get("_class_name", cls.__name__)
        is_multistep = "solver_order" in settings and "shift" not in settings
        if "shift" not in kwargs and (is_multistep or name in _OTHER_SOLVERS):
            raise ValueError(
                "config is that of another solver than Euler's, whose order and shift would be "
                "lost; fuse(pipe) keeps the pipeline's solver, and shift= changes to Euler steps"
            )
        return super().from_config(config, return_unused_kwargs, **kwargs)

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = float("inf"),
        s_noise: float = 1.0,
        generator: torch.Generator | None = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The original's step. As there, the four `s_` arguments have no effect."""
        if isinstance(timestep, int) or getattr(timestep, "dtype", None) in (
            torch.int32,
            torch.int64,
        ):
            raise ValueError("timestep must be one of scheduler.timesteps, not an index into them")
        sample, model_output = broadcast(sample, model_output)
        index, exact = self._next_index(timestep)
        sigmas: Sequence[Any]
        if per_token_timesteps is None:
            sigmas = self._sigmas_of_step(index, sample)
        else:
            sigmas = self._token_sigmas(per_token_timesteps)
        is_stochastic = self._internal_dict["stochastic_sampling"]
        noise = step_noise(sample, generator) if is_stochastic else None
        per_token = per_token_timesteps is not None
        result, exact, _ = _step(
            sample, model_output, exact, sigmas[0], sigmas[1], noise, per_token
        )
        self._finish_step(index, exact)
        return (
            FlowMatchEulerDiscreteSchedulerOutput(prev_sample=result) if return_dict else (result,)
        )

    def stretch_shift_to_terminal(self, t: Any) -> Any:
        return t.round() if is_single_step(t) else super().stretch_shift_to_terminal(t)

    def _token_sigmas(self, timesteps: Tensor) -> Any:
        """Each token's sigma, and the next lower one of the grid, or else 0."""
        sigma = timesteps[..., None].to(self.sigmas.dtype) / self.config.num_train_timesteps
        rising = self.sigmas.to(sigma.device).sort().values
        below = torch.searchsorted(rising, (sigma - SAME_SIGMA).contiguous())
        return sigma, torch.nn.functional.pad(rising, (1, 0))[below]


@planned
def _step(
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    sigma: float | Tensor,
    next_sigma: float | Tensor,
    noise: Tensor | Noise | None,
    per_token: bool,
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    check_data("sample", sample)
    check_data_like("model_output", model_output, "sample", sample)
    name = "per_token_timesteps" if per_token else "sigmas"
    now, then = as_coefficient(name, sigma, sample), as_coefficient(name, next_sigma, sample)
    gain: Coefficient = 1.0
    # With a time for each token, pipelines hand in the negated velocity.
    sign = -1.0 if per_token else 1.0
    rest: Form = [(sign * (then - now), model_output)]
    if noise is not None:
        gain = 1.0 - then
        rest = [(-sign * gain * now, model_output), (then, noise)]

    dtype = arithmetic_dtype(model_output.dtype) if per_token else model_output.dtype
    return write_step(cf.plus(rest, gain, [(1.0, sample)]), dtype, sample, model_output, exact)
