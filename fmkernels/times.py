"""Distributions of training times. Each is defined on the noise level: 0 at data, 1 at noise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import store
from fmkernels._runtime.draws import random_seeds, random_tensor
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import before_torch_ops, record_type
from fmkernels._runtime.sharding import from_first_rank, is_sharded
from fmkernels._runtime.torch_private import standard_gamma
from fmkernels.checks import (
    check_choice,
    check_count,
    check_generator,
    check_interval,
    check_number,
    constant,
)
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
    return shift * cf.divide(level, 1.0 + (shift - 1.0) * level)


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


class _Fill:
    """Makes random tensors of one shape, on the generator's device if there is one."""

    def __init__(
        self, shape: torch.Size, device: torch.device, generator: torch.Generator | None
    ) -> None:
        self.shape, self.generator = shape, generator
        self.device = device if generator is None else generator.device
        self.options: dict[str, Any] = {} if generator is None else {"generator": generator}

    def __call__(self, method: str, *numbers: float) -> Tensor:
        return random_tensor(method, numbers, self.shape, self.device, self.generator)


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
        return self.stored_times(self.draw(like, path, predict, generator), path, predict)

    def draw(
        self, like: Tensor, path: Path, predict: str, generator: torch.Generator | None
    ) -> Tensor:
        """The random numbers that `times` turns into times."""
        if is_sharded(like):
            whole = torch.empty((), device=like.device).expand(like.shape)
            return from_first_rank(self.draw(whole, path, predict, generator), like)
        if generator is not None:
            check_generator(generator)
        fill = _Fill(like.shape[: self.axes], like.device, generator)
        draws = self._draw(fill, path, predict)
        if generator is None:
            return draws
        if draws.is_cpu and like.is_cuda:  # only a copy from pinned memory does not wait
            return draws.pin_memory().to(like.device, non_blocking=True)
        return draws.to(like.device)

    def times(self, draws: Tensor, path: Path, predict: str) -> Coefficient:
        low, high = self._bounds(path, predict)
        level = cf.evaluated(shift_level(self._level(Affine(draws)), self.shift))
        t = path.noise_level(low + (high - low) * level)
        return cf.single(cf.at_most(cf.at_least(t, 0.0), 1.0))

    @planned
    def stored_times(self, draws: Tensor, path: Path, predict: str) -> Tensor:
        times = self.times(draws, path, predict)
        if cf.is_itself(times, draws):
            return draws
        return store(draws, Stored(times, torch.float32, draws.shape))[0]

    def _bounds(self, path: Path, predict: str) -> Sequence[float]:
        if self.levels:
            return [constant(level) for level in self.levels]
        smooth = predict == "velocity" and path.has_finite_velocity
        margin = constant(_SMOOTH_MARGIN if smooth else _POLE_MARGIN)
        return margin, 1 - margin

    @abstractmethod
    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        """What `draw` gives."""

    def _level(self, draws: Coefficient) -> Coefficient:
        return draws


@record_type
@dataclass(frozen=True)
class Uniform(TimeSampler):
    """Uniform levels."""

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        if self.shift != 1:
            return fill("uniform_")
        low, high = self._bounds(path, predict)
        if path.noise_level(0.0):
            low, high = 1 - high, 1 - low
        return fill("uniform_", low, high)

    def times(self, draws: Tensor, path: Path, predict: str) -> Coefficient:
        return Affine(draws) if self.shift == 1 else super().times(draws, path, predict)


@record_type
@dataclass(frozen=True)
class UniformOfSeeds(TimeSampler):
    """Uniform levels from random int64s, one of which can also seed the noise."""

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        return random_seeds(fill.shape, fill.device, fill.generator)

    def _level(self, draws: Coefficient) -> Coefficient:
        return 0.5 + 2.0**-64 * draws


@record_type
@dataclass(frozen=True)
class Stratified(TimeSampler):
    """One uniform level in each of n equal intervals, in random order."""

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        before_torch_ops()
        count = math.prod(fill.shape)
        strata = torch.randperm(count, device=fill.device, **fill.options).view(fill.shape)
        return fill("uniform_").add_(strata).div_(count)


@record_type
@dataclass(frozen=True)
class LogitNormal(TimeSampler):
    """level = sigmoid(mean + std · n), for a standard normal n."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mean", self.mean)
        check_number("std", self.std, above=0)

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        return fill("normal_", self.mean, self.std)

    def _level(self, draws: Coefficient) -> Coefficient:
        return cf.reciprocal(1.0 + cf.exp(-draws))


@record_type
@dataclass(frozen=True)
class Mode(TimeSampler):
    """SD3's level = 1 − u − scale (cos²(πu/2) − 1 + u), for a uniform u."""

    scale: float = 1.29

    def __post_init__(self) -> None:
        super().__post_init__()
        # Outside these bounds the map is not monotonic.
        check_number("scale", self.scale, -1, 2 / (math.pi - 2))

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        return fill("uniform_")

    def _level(self, draws: Coefficient) -> Coefficient:
        wave = 0.5 * self.scale * (1.0 - cf.sin_pi(0.5 - draws))
        return 1.0 - (1.0 + self.scale) * draws + wave


@record_type
@dataclass(frozen=True)
class Beta(TimeSampler):
    """Levels from Beta(a, b). The default is that of pi0."""

    a: float = 1.5
    b: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("a", self.a, above=0)
        check_number("b", self.b, above=0)

    def _draw(self, fill: _Fill, path: Path, predict: str) -> Tensor:
        if self.b == 1:
            return fill("uniform_")

        def log_gamma(shape: float) -> Tensor:
            """As Gamma(shape + 1) · u^(1/shape), since a draw of a small shape underflows."""
            shapes = torch.full(fill.shape, shape + 1, dtype=torch.float32, device=fill.device)
            larger = standard_gamma(shapes, **fill.options)
            return larger.log_().sub_(fill("exponential_"), alpha=1 / shape)

        before_torch_ops()
        return torch.sigmoid(log_gamma(self.a) - log_gamma(self.b))

    def _level(self, draws: Coefficient) -> Coefficient:
        return cf.power(draws, 1 / self.a) if self.b == 1 else draws
