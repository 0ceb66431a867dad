"""Distributions of training times. Each is defined on the noise level: 0 at data, 1 at noise."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels import ops
from fmkernels.checks import (
    check_choice,
    check_count,
    check_generator,
    check_interval,
    check_number,
    constant,
)
from fmkernels.ops import Affine, Coefficient
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.predictions import PREDICTIONS

# How far levels stay from 0 and 1 by default. A velocity on a smooth path has a pole only as a
# score, at the very end; every other choice has one that a loss can feel.
_SMOOTH_MARGIN = 1e-5
_POLE_MARGIN = 1e-3


def shift_level(level: Coefficient, shift: float) -> Coefficient:
    """shift · level / (1 + (shift − 1) level), which favours noise for a shift above 1."""
    if shift == 1:
        return level
    return shift * (level * cf.reciprocal(1.0 + (shift - 1.0) * level))


def resolution_shift(
    tokens: int,
    *,
    base_tokens: int = 256,
    max_tokens: int = 4096,
    base_mu: float = 0.5,
    max_mu: float = 1.15,
) -> float:
    """The shift exp(μ), with μ linear in the token count. The defaults are Flux's."""
    check_number("tokens", tokens, above=0)
    check_number("max_tokens", max_tokens, above=base_tokens)
    return math.exp(
        base_mu + (max_mu - base_mu) * (tokens - base_tokens) / (max_tokens - base_tokens)
    )


@dataclass(frozen=True, kw_only=True)
class TimeSampler(ABC):
    """Draws levels, shifts them, and scales them to `levels`.

    Args:
        shift: See `shift_level`.
        levels: The least and the greatest level. The default keeps clear of poles at the ends.
        axes: How many leading axes of the data get their own time: 2 gives one per token.
    """

    shift: float = 1.0
    levels: tuple[float, float] | None = None
    axes: int = 1

    def __post_init__(self) -> None:
        check_number("shift", self.shift, above=0)
        check_count("axes", self.axes, 0)
        check_number("axes", self.axes, 0, 2)
        if self.levels is not None:
            check_interval("levels", self.levels, 0, 1)

    def __call__(
        self,
        like: Tensor,
        *,
        path: Path = LINEAR,
        predict: str = "velocity",
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Float32 times on `path`, for the leading axes of `like` and on its device."""
        if not isinstance(like, Tensor):
            raise TypeError(f"like must be a tensor, got {type(like).__name__}")
        check_path(path)
        check_choice("predict", predict, PREDICTIONS)
        return self.draw(like, path, predict, generator)

    def draw(
        self, like: Tensor, path: Path, predict: str, generator: torch.Generator | None
    ) -> Tensor:
        if ops.is_sharded(like):
            whole = torch.empty((), device=like.device).expand(like.shape)
            return ops.agreed(self.draw(whole, path, predict, generator), like)
        margin = (
            _SMOOTH_MARGIN if predict == "velocity" and path.has_finite_velocity else _POLE_MARGIN
        )
        margin = constant(margin)
        low, high = map(constant, self.levels) if self.levels else (margin, 1 - margin)
        shape = like.shape[: self.axes]
        if generator is None:
            return self._fill_times(like.new_empty(shape, dtype=torch.float32), path, low, high, {})
        check_generator(generator)
        blank = torch.empty(shape, dtype=torch.float32, device=generator.device)
        return self._fill_times(blank, path, low, high, {"generator": generator}).to(like.device)

    def _fill_times(
        self, blank: Tensor, path: Path, low: float, high: float, source: dict[str, Any]
    ) -> Tensor:
        level = cf.evaluated(shift_level(Affine(self._levels(blank, source)), self.shift))
        t = cf.value_of(path.noise_level(low + (high - low) * level))
        return t.clamp_(0, 1) if isinstance(t, Tensor) else blank.fill_(t)

    @abstractmethod
    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        """Levels like `blank`, which may be overwritten. `source` holds the generator, if any."""


@dataclass(frozen=True)
class Uniform(TimeSampler):
    """Uniform levels."""

    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        return blank.uniform_(**source)

    def _fill_times(
        self, blank: Tensor, path: Path, low: float, high: float, source: dict[str, Any]
    ) -> Tensor:
        if self.shift != 1:
            return super()._fill_times(blank, path, low, high, source)
        # The default of every training step, so it is one launch.
        if path.noise_level(0.0):
            low, high = 1 - high, 1 - low
        return blank.uniform_(low, high, **source)


@dataclass(frozen=True)
class Stratified(TimeSampler):
    """One uniform level in each of n equal intervals, in random order."""

    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        count = blank.numel()
        strata = torch.randperm(count, device=blank.device, **source).view(blank.shape)
        return blank.uniform_(**source).add_(strata).div_(count)


@dataclass(frozen=True)
class LogitNormal(TimeSampler):
    """level = sigmoid(mean + std · n), for a standard normal n."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mean", self.mean)
        check_number("std", self.std, above=0)

    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        return blank.normal_(self.mean, self.std, **source).sigmoid_()


@dataclass(frozen=True)
class Mode(TimeSampler):
    """SD3's level = 1 − u − scale (cos²(πu/2) − 1 + u), for a uniform u."""

    scale: float = 1.29

    def __post_init__(self) -> None:
        super().__post_init__()
        # Outside these bounds the map is not monotonic.
        check_number("scale", self.scale, -1, 2 / (math.pi - 2))

    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        u = blank.uniform_(**source)
        wave = (math.pi * u).cos_().mul_(-0.5 * self.scale)
        return wave.sub_(u, alpha=1 + self.scale).add_(1 + 0.5 * self.scale)


@dataclass(frozen=True)
class Beta(TimeSampler):
    """Levels from Beta(a, b). The default is that of pi0."""

    a: float = 1.5
    b: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("a", self.a, above=0)
        check_number("b", self.b, above=0)

    def _levels(self, blank: Tensor, source: dict[str, Any]) -> Tensor:
        if self.b == 1:
            return blank.uniform_(**source).pow_(1 / self.a)

        def log_gamma(shape: float) -> Tensor:
            """As Gamma(shape + 1) · u^(1/shape), since a draw of a small shape underflows."""
            larger = torch._standard_gamma(torch.full_like(blank, shape + 1), **source)
            return larger.log_().sub_(blank.exponential_(**source), alpha=1 / shape)

        return torch.sigmoid(log_gamma(self.a) - log_gamma(self.b))
