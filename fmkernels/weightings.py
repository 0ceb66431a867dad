"""Loss weights that are functions of time. Pass one as `weight`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_number
from fmkernels.paths import Schedule
from fmkernels.predictions import conversion


class Weighting(ABC):
    @abstractmethod
    def weight(self, level: Coefficient, schedule: Schedule, space: str) -> Coefficient:
        """The weight at these noise levels, for an error measured in `space`."""


@record_type
@dataclass(frozen=True)
class SD3Weighting(Weighting):
    """level⁻², with the level held above `floor`, the least in SD3's own table."""

    floor: float = 1e-3

    def __post_init__(self) -> None:
        check_number("floor", self.floor, 0, 1)

    def weight(self, level: Coefficient, schedule: Schedule, space: str) -> Coefficient:
        inverse = cf.reciprocal(cf.at_least(level, self.floor))
        return inverse * inverse


@record_type
@dataclass(frozen=True)
class CosMapWeighting(Weighting):
    """2 / (π (1 − 2 level + 2 level²))."""

    def weight(self, level: Coefficient, schedule: Schedule, space: str) -> Coefficient:
        return cf.reciprocal(0.5 - level * (1.0 - level)) * (1 / math.pi)


@record_type
@dataclass(frozen=True)
class MinSNRWeighting(Weighting):
    """min(SNR, gamma) on the squared error in data space, expressed in the loss's own space."""

    gamma: float = 5.0

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, above=0)

    def weight(self, level: Coefficient, schedule: Schedule, space: str) -> Coefficient:
        s = schedule
        signal, noise = s.alpha * s.alpha, s.beta * s.beta + s.gamma * s.gamma
        if space in ("data", "velocity"):
            gain = conversion(space, "data", s)[0]
            return cf.at_most(signal * cf.reciprocal(noise), self.gamma) * (gain * gain)
        # The gain from noise to data has a pole where the SNR is zero; this is their product.
        capped = cf.at_most(self.gamma * noise * cf.reciprocal(signal), 1.0)
        if space == "score":
            return capped * noise
        return capped if cf.is_zero(s.gamma) else capped * noise * cf.reciprocal(s.gamma * s.gamma)
