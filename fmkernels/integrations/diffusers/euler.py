"""diffusers' flow matching Euler scheduler with a fused step. Grids and settings are inherited."""

from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import (
    FlowMatchEulerDiscreteSchedulerOutput,
)
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import combine, evaluate
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.plans import planned
from fmkernels.checks import arithmetic_dtype, as_coefficient, check_data, check_data_like
from fmkernels.integrations._shared import broadcast
from fmkernels.noise import Noise, noise_like

# A token's sigma this near to one of the grid's counts as on it.
_SAME_SIGMA = 1e-6
_SAME_TIMESTEP = 1e-3
_OTHER_SOLVERS = {name for name in dir(diffusers) if name.endswith("Scheduler")} - {
    "FlowMatchEulerDiscreteScheduler"
}


class FlowMatchEulerDiscreteScheduler(diffusers.FlowMatchEulerDiscreteScheduler):
    """Swap it in with `pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_config(config)`.

    In half precision it keeps the last result in float32 too, and steps from that wherever the
    pipeline hands the rounded value back unchanged.
    """

    _exact: Tensor | None = None
    config: Any
    sigmas: Tensor
    timesteps: Tensor
    _step_index: Any

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        scheduler = super().__new__(cls)
        if cls is FlowMatchEulerDiscreteScheduler:
            # A pipeline saves the module that the instance names, and must load without ours.
            scheduler.__module__ = diffusers.FlowMatchEulerDiscreteScheduler.__module__
        return scheduler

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
                "lost; keep that scheduler, or pass shift= to change to Euler steps"
            )
        return super().from_config(config, return_unused_kwargs, **kwargs)

    def scale_model_input(self, sample: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """For pipelines that take any subclass for a scheduler that scales. A flow does not."""
        return sample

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
        if self._step_index is None:
            self._init_step_index(timestep)
            self._exact = None
        index, sigmas, exact, noise = self._step_index, self.sigmas, self._exact, None
        remaining = sigmas.shape[0] - 2 - index
        levels: Sequence[Any]
        if per_token_timesteps is not None:
            levels = self._token_sigmas(per_token_timesteps)
        elif remaining < 0:
            raise IndexError("the scheduler has taken all its steps; call set_timesteps first")
        elif is_readable(sigmas, sample):
            levels = sigmas.float().numpy()[index : index + 2].tolist()
        else:
            levels = sigmas[index], sigmas[index + 1]
        if self._internal_dict["stochastic_sampling"]:
            noise = _noise(sample, generator)
        per_token = per_token_timesteps is not None
        result, *kept = _step(sample, model_output, exact, levels[0], levels[1], noise, per_token)
        self._exact = kept[0].detach() if kept and remaining else None
        self._step_index = index + 1
        return (
            FlowMatchEulerDiscreteSchedulerOutput(prev_sample=result) if return_dict else (result,)
        )

    def index_for_timestep(
        self, timestep: float | Tensor, schedule_timesteps: Tensor | None = None
    ) -> int:
        """The place of the nearest timestep.

        Of equal ones it is the second, as in the original, unless they begin the schedule.
        """
        table = self.timesteps if schedule_timesteps is None else schedule_timesteps
        wanted = torch.as_tensor(timestep, device=table.device).flatten()[0]
        distance = (table - wanted).abs()
        rounding = torch.finfo(wanted.dtype).eps * wanted.abs() if wanted.is_floating_point() else 0
        if not distance.min() <= _SAME_TIMESTEP + rounding:
            raise ValueError(f"timestep {float(wanted)} is not one of scheduler.timesteps")
        places = (distance == distance.min()).nonzero().flatten()[:2].tolist()
        return places[0] and places[-1]

    def stretch_shift_to_terminal(self, t: Any) -> Any:
        """A single step starts at 1, up to the rounding of its shift, which no stretch can move."""
        return t.round() if t[-1] > 1 - _SAME_SIGMA else super().stretch_shift_to_terminal(t)

    def _token_sigmas(self, timesteps: Tensor) -> Any:
        """Each token's sigma, and the next lower one of the grid, or else 0."""
        sigma = timesteps[..., None].to(self.sigmas.dtype) / self.config.num_train_timesteps
        rising = self.sigmas.to(sigma.device).sort().values
        below = torch.searchsorted(rising, (sigma - _SAME_SIGMA).contiguous())
        return sigma, torch.nn.functional.pad(rising, (1, 0))[below]


def _noise(sample: Tensor, generator: Any) -> Tensor | Noise:
    """A caller's generators give the very noise that they would give to the original."""
    if generator is None:
        return noise_like(sample)
    return randn_tensor(sample.shape, generator, sample.device, torch.float32)


@planned
def _step(
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    sigma: float | Tensor,
    next_sigma: float | Tensor,
    noise: Tensor | Noise | None,
    per_token: bool,
) -> Sequence[Tensor]:
    """The result, and after a half-precision one the same in float32."""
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

    exact_dtype = arithmetic_dtype(model_output.dtype)
    dtype = exact_dtype if per_token else model_output.dtype
    dtypes = [dtype] if dtype is exact_dtype else [dtype, exact_dtype]
    if exact is None or (exact.shape, exact.device) != (sample.shape, sample.device):
        form = cf.plus(rest, gain, [(1.0, sample)])
        return combine(sample, *[(form, dtype) for dtype in dtypes])
    # The lead's dtype is the one that the state was rounded to.
    lead = sample if sample.dtype is dtype else model_output
    forms: list[Form] = [[(1.0, sample)], [(1.0, exact)], [(gain, None)], rest]
    return evaluate(Pass("carry", lead, forms, [Output(0, dtype) for dtype in dtypes]))
