"""diffusers' UniPC scheduler for flows. One pass corrects the last step and predicts the next."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data_like
from fmkernels.integrations._shared import broadcast
from fmkernels.integrations.diffusers.base import is_single_step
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
from fmkernels.sampling import extrapolation
from fmkernels.sampling.extrapolation import Level


class UniPCMultistepScheduler(MultistepScheduler, diffusers.UniPCMultistepScheduler):
    """Swap it in with `fuse(pipe)`. It needs `use_flow_sigmas=True`.

    Each step starts again from `last_sample`, the corrected state, which is never half precision.
    """

    last_sample: Tensor | None
    this_order: int  # of the last step's predictor, and so of the next corrector
    timestep_list: list[Any]

    # `from_config` reads the signature.
    @wraps(diffusers.UniPCMultistepScheduler.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        config = self.config
        if self.solver_p is not None:
            raise ValueError("solver_p must be None: another scheduler's step cannot be fused")
        if not self.predict_x0 and config.prediction_type == "flow_prediction":
            raise ValueError(
                "predict_x0=False does not go with prediction_type='flow_prediction', here or in "
                "diffusers"
            )
        highest = config.get("sigma_max")
        self._check_unscaled_grids(("use_exponential_sigmas", "use_beta_sigmas"), highest)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
    ) -> None:
        """The original's grid. `sigmas` may be a list or a tensor, as well as an array."""
        self._check_settings()
        if sigmas is None:
            super().set_timesteps(num_inference_steps, device, mu=mu)
            return
        grid = np.asarray(sigmas.tolist() if isinstance(sigmas, Tensor) else sigmas)
        # A Karras grid takes them as ratios of noise to data, which have no bound.
        highest = np.inf if self.config.use_karras_sigmas else 1
        if grid.ndim != 1 or not grid.size or not ((grid >= 0) & (grid <= highest)).all():
            raise ValueError(f"sigmas must be one or more numbers in [0, {highest}], got {sigmas}")
        super().set_timesteps(num_inference_steps, device, grid, mu)

    def stretch_shift_to_terminal(self, t: Any) -> Any:
        return t.round() if is_single_step(t) else super().stretch_shift_to_terminal(t)

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        return_dict: bool = True,
    ) -> Any:
        """The original's step."""
        index, exact = self._begin_step(timestep)
        sample, model_output = broadcast(sample, model_output)
        config, disabled = self.config, self.disable_corrector
        order = self._highest_order(index)
        if config.lower_order_final:
            order = max(1, min(order, self.timesteps.shape[0] - index))
        corrects = index > 0 and index - 1 not in disabled and self.last_sample is not None
        corrector_order = self.this_order if corrects else 0

        result, exact, (prediction, *corrected) = _step(
            sample,
            model_output,
            exact,
            self.last_sample if corrects else None,
            self._history(corrector_order),
            self._history(order - 1),
            self._sigmas_of_step(index, sample, max(corrector_order, order - 1)),
            (config.prediction_type, bool(self.predict_x0), config.solver_type),
            index not in disabled,
        )
        self._hold(prediction)
        self.timestep_list = [*self.timestep_list[1:], timestep]
        self.last_sample, self.this_order = corrected[0] if corrected else None, order
        self._finish_step(index, exact)
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)


@planned
def _step(
    sample: Tensor,
    model_output: Tensor,
    exact: Tensor | None,
    last_sample: Tensor | None,
    corrector_history: Sequence[Tensor],
    predictor_history: Sequence[Tensor],
    sigmas: Sequence[Any],
    settings: tuple[str, bool, str],
    will_be_corrected: bool,
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    """It holds the prediction and, for the next step's corrector, the state it started from."""
    check_step(sample, model_output, [*corrector_history, *predictor_history])
    kind, predicts_data, solver_type = settings
    levels = levels_of(sigmas, sample)
    if predicts_data:
        prediction = predicted_data(kind, sample, model_output, levels[1])
    else:
        prediction = _predicted_noise(kind, sample, model_output, levels[1])
        # The method is the same, with the roles of data and noise exchanged.
        levels = [Level(level.beta, level.alpha) for level in levels]

    state: Form = [(1.0, sample)]
    if last_sample is not None:
        check_data_like("last_sample", last_sample, "sample", sample)
        history = as_forms(corrector_history)
        state = _update([(1.0, last_sample)], history, levels[1:], solver_type, prediction)
    form = _update(state, [prediction, *as_forms(predictor_history)], levels, solver_type)

    held = [(prediction, held_dtype(sample, model_output))]
    if will_be_corrected:
        held.append((state, arithmetic_dtype(sample.dtype)))
    return write_step(form, sample.dtype, sample, model_output, exact, held, not will_be_corrected)


def _predicted_noise(kind: str, sample: Tensor, output: Tensor, level: Level) -> Form:
    if kind == "v_prediction":
        return cf.plus([(level.beta, sample)], level.alpha, [(1.0, output)])
    exchanged = "sample" if kind == "epsilon" else "epsilon"
    return predicted_data(exchanged, sample, output, Level(level.beta, level.alpha))


def _update(
    state: Form,
    predictions: Sequence[Form],
    levels: Sequence[Level],
    solver_type: str,
    at_end: Form | None = None,
) -> Form:
    """The step from `levels[1]` to `levels[0]`: the predictor, or given `at_end` the corrector."""
    latest, *others = predictions
    decay, gain = extrapolation.decay_and_gain(levels[1], levels[0])
    form = cf.plus(cf.plus((), decay, state), gain, latest)
    if not others and at_end is None:
        return form
    length, places = length_and_places(levels[: len(predictions) + 1])
    if at_end is not None:
        others, places = [*others, at_end], [*places, 1.0]
    if len(others) == 1:
        means = [_first_moment(length, solver_type)]
    else:
        means = extrapolation.moments(length, len(others))
    weights = extrapolation.weights(means, places)
    return extrapolation.plus_differences(form, gain, weights, others, latest)


def _first_moment(length: Coefficient, solver_type: str) -> Coefficient:
    """What UniPC takes for the mean of u with one difference, the only place where B(h) counts."""
    if solver_type == "bh2":
        return 0.5
    # B(h) = h has no limit at an end of the path, so there the other one stands in.
    ratio = cf.divide(-length, cf.expm1(-length))
    return 0.5 * cf.select(extrapolation.is_finite(length), ratio, 1.0)
