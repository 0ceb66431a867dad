"""Affine probability paths, and the conversions between their prediction types."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels.integrations._shared import broadcast, point_and_velocity, promoted
from fmkernels.integrations.flow_matching.schedulers import CondOTScheduler, Scheduler, path_of
from fmkernels.predictions import converted


@dataclass
class PathSample:
    x_1: Tensor
    x_0: Tensor
    t: Tensor
    x_t: Tensor
    dx_t: Tensor


class ProbPath(ABC):
    @abstractmethod
    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> Any: ...

    def assert_sample_shape(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> None:
        if t.ndim != 1 or not t.shape[0] == x_0.shape[0] == x_1.shape[0]:
            raise ValueError(
                f"t must have one time per sample, but t, x_0 and x_1 have shapes {list(t.shape)}, "
                f"{list(x_0.shape)} and {list(x_1.shape)}"
            )


class AffineProbPath(ProbPath):
    """x_t = α x_1 + σ x_0. In the conversions, "target" is the data and "epsilon" the noise."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> PathSample:
        self.assert_sample_shape(x_0, x_1, t)
        x_t, dx_t = point_and_velocity(x_0, x_1, t, path_of(self.scheduler))
        return PathSample(x_1, x_0, t, x_t, dx_t)

    def target_to_velocity(self, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(x_1, x_t, t, "data", "velocity")

    def target_to_epsilon(self, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(x_1, x_t, t, "data", "noise")

    def epsilon_to_velocity(self, epsilon: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(epsilon, x_t, t, "noise", "velocity")

    def epsilon_to_target(self, epsilon: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(epsilon, x_t, t, "noise", "data")

    def velocity_to_target(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(velocity, x_t, t, "velocity", "data")

    def velocity_to_epsilon(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(velocity, x_t, t, "velocity", "noise")

    def _convert(self, y: Tensor, x_t: Tensor, t: Tensor, source: str, to: str) -> Tensor:
        y, x_t = broadcast(y, x_t)
        dtype = promoted(x_t, y, t)
        if isinstance(t, Tensor) and t.ndim and t.numel() == 1:
            t = t.reshape(())
        elif isinstance(t, Tensor) and (t.ndim > 2 or t.shape != x_t.shape[: t.ndim]):
            # It is not one time for each sample or token, so it broadcasts by torch's rules.
            shape = torch.broadcast_shapes(t.shape, x_t.shape) if t.ndim != x_t.ndim else ()
            if shape:
                y, x_t, t = y.expand(shape), x_t.expand(shape), t[(None,) * (len(shape) - t.ndim)]
        return converted(y, x_t, t, source, to, path_of(self.scheduler), 0.0, dtype)


class CondOTProbPath(AffineProbPath):
    """x_t = t x_1 + (1 − t) x_0."""

    def __init__(self) -> None:
        super().__init__(CondOTScheduler())
