"""What the two multistep schedulers share: their settings, held predictions and extrapolation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels.checks import as_coefficient, check_choice, check_data, check_data_like
from fmkernels.integrations.diffusers.base import FusedScheduler
from fmkernels.sampling import extrapolation
from fmkernels.sampling.extrapolation import Level

_PREDICTION_TYPES = ("flow_prediction", "sample", "epsilon", "v_prediction")


class MultistepScheduler(FusedScheduler):
    """Its state is in the originals' attributes, which some pipelines edit between steps."""

    alphas_cumprod: Tensor
    model_outputs: list[Any]  # converted predictions, the newest last
    lower_order_nums: int  # how many of those are from this run
    num_inference_steps: int | None

    def _check_settings(self) -> None:
        config = self.config
        if not config.use_flow_sigmas:
            raise ValueError(
                "use_flow_sigmas is False: this scheduler is for a diffusion model, and only "
                "those for flows are fused"
            )
        check_choice("prediction_type", config.prediction_type, _PREDICTION_TYPES)
        if config.solver_order not in (1, 2, 3):
            raise ValueError(f"solver_order must be 1, 2 or 3, got {config.solver_order!r}")
        if config.thresholding:
            raise ValueError("thresholding must be False: its quantile cannot be fused")

    def _check_unscaled_grids(self, names: Sequence[str], highest: float | None = None) -> None:
        """These grids are a diffusion model's, which the original does not map to a flow's."""
        chosen = [name for name in names if getattr(self.config, name)]
        if not chosen:
            return
        if highest is None:
            highest = float((1 / self.alphas_cumprod[-1] - 1).sqrt())
        if highest > 1:
            raise ValueError(
                f"{chosen[0]} gives sigmas up to {highest:.4g}, but those of a flow end at 1; "
                "diffusers' own scheduler returns NaN there"
            )

    def _begin_step(self, timestep: float | Tensor) -> tuple[int, Tensor | None]:
        if self.num_inference_steps is None:
            raise ValueError("the scheduler has no grid yet; call set_timesteps first")
        return self._next_index(timestep)

    def _highest_order(self, index: int) -> int:
        return min(self.config.solver_order, self.lower_order_nums + 1, index + 1)

    def _history(self, count: int) -> list[Tensor]:
        """The latest predictions, newest first."""
        return self.model_outputs[::-1][:count]

    def _hold(self, prediction: Tensor | None) -> None:
        self.model_outputs = [*self.model_outputs[1:], prediction]
        self.lower_order_nums = min(self.lower_order_nums + 1, len(self.model_outputs))


def check_step(sample: Tensor, model_output: Tensor, history: Sequence[Tensor]) -> None:
    check_data("sample", sample)
    check_data_like("model_output", model_output, "sample", sample)
    for prediction in history:
        check_data_like("an earlier step's prediction", prediction, "sample", sample)


def held_dtype(sample: Tensor, model_output: Tensor) -> torch.dtype:
    """Of a held prediction. Its rounding enters a step times the gain, so it does not add up."""
    return torch.promote_types(sample.dtype, model_output.dtype)


def levels_of(sigmas: Sequence[Any], sample: Tensor) -> list[Level]:
    """Newest first: the step's end, its start, and the starts of earlier steps."""
    betas = [as_coefficient("sigmas", sigma, sample) for sigma in sigmas[::-1]]
    return [Level(1.0 - beta, beta) for beta in betas]


def predicted_data(kind: str, sample: Tensor, output: Tensor, level: Level) -> Form:
    if kind == "sample":
        return [(1.0, output)]
    gain = level.alpha if kind == "v_prediction" else 1.0
    form = cf.plus([(gain, sample)], -level.beta, [(1.0, output)])
    if kind == "epsilon":
        return cf.plus((), cf.reciprocal(cf.at_least(level.alpha, extrapolation.FLOOR)), form)
    return form


def length_and_places(levels: Sequence[Level]) -> tuple[Coefficient, list[Coefficient]]:
    """For `extrapolation`: the length of the step to `levels[0]`, and where the earlier ones lie.

    A prediction is left out if it is at the same sigma as the next one, or if it or the step
    touches an end of the path. Either would divide by zero.
    """
    end, start, *earlier = [level.log_ratio() for level in levels]
    length = end - start
    reach = extrapolation.is_finite(length) * length
    places = []
    for ratio, following in zip(earlier, [start, *earlier]):
        distance = ratio - start
        usable = extrapolation.is_finite(distance) * cf.positive(cf.absolute(ratio - following))
        places.append(usable * reach * cf.reciprocal(cf.nonzero(distance)))
    # A step of no length has no gain either, so any finite moments serve it.
    return cf.nonzero(length), places


def as_forms(tensors: Sequence[Tensor]) -> list[Form]:
    return [[(1.0, tensor)] for tensor in tensors]
