"""diffusers' multistep DPM-Solver++ for flows, with and without noise, with a fused step."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._runtime.plans import planned
from fmkernels.checks import check_choice, check_data
from fmkernels.integrations._shared import broadcast
from fmkernels.integrations.diffusers.base import step_noise
from fmkernels.integrations.diffusers.multistep import (
    MultistepScheduler,
    as_forms,
    check_step,
    held_dtype,
    length_and_places,
    levels_of,
    predicted_data,
)
from fmkernels.integrations.diffusers.state import write_step
from fmkernels.noise import Noise, check_source
from fmkernels.sampling import extrapolation

# Under `lower_order_final`, the original lowers the order only in a run shorter than this.
_FEW_STEPS = 15
_UNSCALED_GRIDS = (
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "use_lu_lambdas",
)


class DPMSolverMultistepScheduler(MultistepScheduler, diffusers.DPMSolverMultistepScheduler):
    """Swap it in with `fuse(pipe)`. It needs `use_flow_sigmas=True`.

    In half precision it keeps the last result in float32 too, and steps from that wherever the
    pipeline hands the rounded value back unchanged.
    """

    # `from_config` reads the signature.
    @wraps(diffusers.DPMSolverMultistepScheduler.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        config = self.config
        check_choice("algorithm_type", config.algorithm_type, ("dpmsolver++", "sde-dpmsolver++"))
        if config.prediction_type == "epsilon" and config.variance_type in (
            "learned",
            "learned_range",
        ):
            raise ValueError(f"variance_type must be None for a flow, got {config.variance_type!r}")
        self._check_unscaled_grids(_UNSCALED_GRIDS)

    @wraps(diffusers.DPMSolverMultistepScheduler.set_timesteps)  # pipelines read the signature
    def set_timesteps(self, *arguments: Any, **options: Any) -> None:
        self._check_settings()
        super().set_timesteps(*arguments, **options)

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The original's step."""
        index, exact = self._begin_step(timestep)
        sample, model_output = broadcast(sample, model_output)
        config, history = self.config, self._history(self._order(index) - 1)
        sigmas = self._sigmas_of_step(index, sample, len(history))
        noise = None
        if config.algorithm_type == "sde-dpmsolver++":
            check_step(sample, model_output, history)  # before a generator moves on
            noise = _noise(sample, generator, variance_noise)
        settings = config.prediction_type, config.solver_type, bool(config.solver_order > 1)
        result, exact, held = _step(sample, model_output, exact, history, sigmas, noise, settings)
        self._hold(held[0] if held else None)
        self.model_outputs[0] = None  # no step reads the oldest, and the next can use its memory
        self._finish_step(index, exact)
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)

    def _order(self, index: int) -> int:
        config, steps = self.config, self.timesteps.shape[0]
        order, remaining = self._highest_order(index), steps - index
        if remaining == 1 and (config.euler_at_final or config.final_sigmas_type == "zero"):
            return 1
        if config.lower_order_final and steps < _FEW_STEPS:
            return max(1, min(order, remaining))
        return order


def _noise(sample: Tensor, generator: Any, given: Tensor | None) -> Tensor | Noise:
    if given is None:
        return step_noise(sample, generator)
    check_data("variance_noise", given)
    return broadcast(sample, given.to(sample.device))[1]


@planned
def _step(
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    history: Sequence[Tensor],
    sigmas: Sequence[Any],
    noise: Tensor | Noise | None,
    settings: tuple[str, str, bool],
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    check_step(sample, model_output, history)
    kind, solver_type, holds_prediction = settings
    levels = levels_of(sigmas, sample)
    then, now = levels[:2]
    data = predicted_data(kind, sample, model_output, now)
    decay, gain = extrapolation.decay_and_gain(now, then)
    form: Form = []
    if noise is not None:
        check_source("variance_noise", noise, "sample", sample)
        # exp(−h) of the state's noise stays. A step that adds noise has no SDE, and keeps it all.
        kept = cf.divide(now.alpha * decay, cf.at_least(then.alpha, extrapolation.FLOOR))
        kept = cf.at_most(kept, 1.0)
        form = [(then.beta * cf.floored_sqrt(1.0 - kept * kept), noise)]
        decay = decay * kept
        gain = then.alpha - now.alpha * decay
    form = cf.plus(cf.plus(form, decay, [(1.0, sample)]), gain, data)
    if history:
        length, places = length_and_places(levels)
        means = _moments(length, len(history), solver_type, noise is not None)
        weights = extrapolation.weights(means, places)
        form = extrapolation.plus_differences(form, gain, weights, as_forms(history), data)

    promoted = held_dtype(sample, model_output)
    held = [(data, promoted)] if holds_prediction else []
    dtype = model_output.dtype if kind == "sample" else promoted
    return write_step(form, dtype, sample, model_output, exact, held)


def _moments(
    length: Coefficient, count: int, solver_type: str, is_stochastic: bool
) -> list[Coefficient]:
    """The means of u and u² as the original takes them. With noise, D's density is exp(2 h u)."""
    if count == 1 and solver_type == "midpoint":
        return [0.5]
    length = 2.0 * length if is_stochastic else length
    means = extrapolation.moments(length, count)
    if count == 2:
        # Neither is the polynomial's own mean, but they are what gives the original's results.
        means[1] = 0.5 * means[1]
        if is_stochastic:
            means[1] = means[1] + cf.reciprocal(cf.expm1(-length))
    return means
