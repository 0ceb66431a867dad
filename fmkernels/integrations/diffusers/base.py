"""What every scheduler shares: how it is saved, and how it finds its place in the grid."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import widest_dtype
from fmkernels.noise import Noise, noise_like

# A sigma this near to another counts as the same.
SAME_SIGMA = 1e-6
_SAME_TIMESTEP = 1e-3
_PACKAGE = __name__.rpartition(".")[0]


class FusedScheduler:
    """Goes ahead of a diffusers scheduler among a class's bases.

    A step finds its index with `_next_index`, runs a planned function that ends in `write_step`,
    and only then changes the scheduler, by `_finish_step`. So an error leaves it as it was.
    """

    config: Any
    sigmas: Tensor
    timesteps: Tensor
    _begin_index: int | None
    _step_index: int | None
    _exact: Tensor | None = None  # the last result in float32, if it was returned in half precision

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        scheduler = super().__new__(cls)
        if cls.__module__.startswith(_PACKAGE):
            # A pipeline saves the module that the instance names, and must load without ours
            # wherever diffusers has the class.
            original = getattr(diffusers, cls.__name__, None)
            scheduler.__module__ = _PACKAGE if original is None else original.__module__
        return scheduler

    def scale_model_input(self, sample: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """For pipelines that take any subclass for a scheduler that scales. A flow does not."""
        return sample

    def index_for_timestep(
        self, timestep: float | Tensor, schedule_timesteps: Tensor | None = None
    ) -> int:
        """The place of the nearest timestep.

        Of equal ones it is the second, as in the original, unless they begin the schedule.
        """
        table = self.timesteps if schedule_timesteps is None else schedule_timesteps
        wanted = torch.as_tensor(timestep, device=table.device).flatten()[0]
        distance = (table.float() - wanted).abs()
        rounding = torch.finfo(wanted.dtype).eps * wanted.abs() if wanted.is_floating_point() else 0
        if not distance.min() <= _SAME_TIMESTEP + rounding:
            raise ValueError(f"timestep {float(wanted)} is not one of scheduler.timesteps")
        places = (distance == distance.min()).nonzero().flatten()[:2].tolist()
        return places[0] and places[-1]

    def _check_settings(self) -> None:
        """Raises a ValueError that names a setting which the fused step does not cover."""

    def _next_index(self, timestep: float | Tensor) -> tuple[int, Tensor | None]:
        """The step's index and its float32 state. Only a run's first step may read `timestep`."""
        if self._step_index is not None:
            return self._step_index, self._exact
        begin = self._begin_index
        return self.index_for_timestep(timestep) if begin is None else begin, None

    def _sigmas_of_step(self, index: int, sample: Tensor, earlier: int = 0) -> Sequence[Any]:
        """Those of `earlier` steps, then this step's two: numbers, unless reading would wait."""
        self._check_unfinished(index)
        sigmas = self.sigmas
        if is_readable(sigmas, sample):
            return sigmas.float().numpy()[index - earlier : index + 2].tolist()
        if not earlier:
            return sigmas[index], sigmas[index + 1]
        # Extrapolation takes differences of their logarithms.
        return sigmas[index - earlier : index + 2].to(widest_dtype(sample)).unbind()

    def _check_unfinished(self, index: int) -> None:
        if index + 2 > self.sigmas.shape[0]:
            raise IndexError("the scheduler has taken all its steps; call set_timesteps first")

    def _finish_step(self, index: int, exact: Tensor | None) -> None:
        is_last = index + 2 == self.sigmas.shape[0]
        self._exact = None if exact is None or is_last else exact.detach()
        self._step_index = index + 1


def step_noise(sample: Tensor, generator: Any) -> Tensor | Noise:
    """A caller's generators give the very noise that they would give to the original."""
    if generator is None:
        return noise_like(sample)
    return randn_tensor(sample.shape, generator, sample.device, torch.float32)


def is_single_step(sigmas: Any) -> bool:
    """Whether a grid ends at 1, up to the rounding of its shift, where no stretch can move it."""
    return sigmas[-1] > 1 - SAME_SIGMA
