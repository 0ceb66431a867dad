"""Probability paths x_t = α(t) x1 + β(t) x0 + γ(t) z, from the source x0 to the data x1."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._runtime.arithmetic import as_float
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import as_coefficient, check_number


@dataclass(slots=True)
class Schedule:
    """A path's scales and their time derivatives at some times."""

    alpha: Coefficient
    beta: Coefficient
    alpha_dot: Coefficient
    beta_dot: Coefficient
    gamma: Coefficient = 0.0
    gamma_dot: Coefficient = 0.0
    direction: float = 1.0  # -1 where time runs from data to noise


class Path(ABC):
    """A path from noise at t = 0 to data at t = 1, unless it is `reversed()`."""

    @abstractmethod
    def schedule(self, t: Coefficient) -> Schedule: ...

    def reversed(self) -> Path:
        """The same path with noise at t = 1, as SD3, Flux and pi0 have it."""
        return _Reversed(self)

    def noise_level(self, t: Coefficient) -> Coefficient:
        """0 at the data and 1 at the noise. The map is its own inverse."""
        return 1.0 - t

    @property
    def is_stochastic(self) -> bool:
        """Whether the path has a noise term γ z of its own."""
        return False

    @property
    def takes_noise(self) -> bool:
        """As `is_stochastic`, but also where γ is zero, so that sigma = 0 needs no other code."""
        return False

    @property
    def has_finite_velocity(self) -> bool:
        return True

    @property
    def takes_numbers(self) -> bool:
        """Whether `schedule` takes Python numbers as well as tensors."""
        return True

    @property
    def is_affine(self) -> bool:
        """Whether the coefficients are affine in t, so that they never take a torch op."""
        return False


@record_type
@dataclass(frozen=True)
class Linear(Path):
    """α = t, β = 1 − (1 − sigma_min) t."""

    sigma_min: float = 0.0

    def __post_init__(self) -> None:
        check_number("sigma_min", self.sigma_min, 0, 1)

    def schedule(self, t: Coefficient) -> Schedule:
        beta_dot = self.sigma_min - 1.0
        return Schedule(t, 1.0 + beta_dot * t if self.sigma_min else 1.0 - t, 1.0, beta_dot)

    @property
    def is_affine(self) -> bool:
        return True


@record_type
@dataclass(frozen=True)
class Cosine(Path):
    """α = sin(πt/2), β = cos(πt/2)."""

    def schedule(self, t: Coefficient) -> Schedule:
        rate = math.pi / 2
        # A sine, because the cosine of a rounded π/2 is not zero.
        alpha, beta = cf.sin_pi(0.5 * t), cf.sin_pi(0.5 - 0.5 * t)
        return Schedule(alpha, beta, rate * beta, -rate * alpha)


@record_type
@dataclass(frozen=True)
class VariancePreserving(Path):
    """α = exp(−T/2), β = √(1 − α²), T = beta_min s + (beta_max − beta_min) s²/2, s = 1 − t."""

    beta_min: float = 0.1
    beta_max: float = 20.0

    def __post_init__(self) -> None:
        check_number("beta_min", self.beta_min, above=0)
        check_number("beta_max", self.beta_max, self.beta_min)

    def schedule(self, t: Coefficient) -> Schedule:
        level = cf.evaluated(1.0 - t)
        spread = self.beta_max - self.beta_min
        log_alpha = level * (-0.5 * self.beta_min - 0.25 * spread * level)
        alpha = cf.exp(log_alpha)
        beta = cf.floored_sqrt(-cf.expm1(2.0 * log_alpha))
        alpha_dot = alpha * (0.5 * self.beta_min + 0.5 * spread * level)
        return Schedule(alpha, beta, alpha_dot, -alpha * alpha_dot * cf.reciprocal(beta))

    @property
    def has_finite_velocity(self) -> bool:
        return False


@record_type
@dataclass(frozen=True)
class LinearVP(Path):
    """α = t, β = √(1 − t²)."""

    def schedule(self, t: Coefficient) -> Schedule:
        beta = cf.floored_sqrt((1.0 - t) * (1.0 + t))
        return Schedule(t, beta, 1.0, -t * cf.reciprocal(beta))

    @property
    def has_finite_velocity(self) -> bool:
        return False


@record_type
@dataclass(frozen=True)
class Polynomial(Path):
    """α = tⁿ, β = 1 − tⁿ."""

    n: float

    def __post_init__(self) -> None:
        check_number("n", self.n, above=0)

    def schedule(self, t: Coefficient) -> Schedule:
        alpha = cf.power(t, self.n)
        rate = self.n * cf.power(t if self.n >= 1 else cf.at_least(t, cf.TINY), self.n - 1)
        return Schedule(alpha, 1.0 - alpha, rate, -rate)

    @property
    def has_finite_velocity(self) -> bool:
        return self.n >= 1


@dataclass(frozen=True)
class CustomPath(Path):
    """The caller's α(t) and β(t): elementwise functions of a tensor, which may have parameters.

    Their derivatives come from autograd, and gradients reach the parameters. Noise is at t = 0.
    """

    alpha: Callable[[Tensor], Tensor]
    beta: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.alpha) or not callable(self.beta):
            raise TypeError("alpha and beta must be functions of t")

    def schedule(self, t: Coefficient) -> Schedule:
        assert isinstance(t, Affine)
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # There, torch 2.11 gives zero tangents.
            with torch.inference_mode(False), torch.no_grad():
                return self.schedule(t)
        time = t.value().clone(memory_format=torch.contiguous_format)
        # Coefficients stay in t's precision, also where they come from a network under autocast.
        with torch.autocast(time.device.type, enabled=False):
            scales, rates = torch.func.jvp(self._scales, (time,), (torch.ones_like(time),))[:2]
        return Schedule(Affine(scales[0]), Affine(scales[1]), Affine(rates[0]), Affine(rates[1]))

    def _scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = self.alpha(t), self.beta(t)
        for name, value in (("alpha", alpha), ("beta", beta)):
            if not isinstance(value, Tensor) or value.shape != t.shape:
                raise ValueError(f"{name}(t) must return a tensor of t's shape, {list(t.shape)}")
        return alpha, beta

    @property
    def has_finite_velocity(self) -> bool:
        return False

    @property
    def takes_numbers(self) -> bool:
        return False


class _Derived(Path):
    """A path that is another, `path`, with one thing changed."""

    path: Path

    def noise_level(self, t: Coefficient) -> Coefficient:
        return self.path.noise_level(t)

    @property
    def is_stochastic(self) -> bool:
        return self.path.is_stochastic

    @property
    def takes_noise(self) -> bool:
        return self.path.takes_noise

    @property
    def has_finite_velocity(self) -> bool:
        return self.path.has_finite_velocity

    @property
    def takes_numbers(self) -> bool:
        return self.path.takes_numbers

    @property
    def is_affine(self) -> bool:
        return self.path.is_affine


@record_type
@dataclass(frozen=True)
class _Reversed(_Derived):
    path: Path

    def schedule(self, t: Coefficient) -> Schedule:
        s = self.path.schedule(1.0 - t)
        return Schedule(
            s.alpha, s.beta, -s.alpha_dot, -s.beta_dot, s.gamma, -s.gamma_dot, -s.direction
        )

    def reversed(self) -> Path:
        return self.path

    def noise_level(self, t: Coefficient) -> Coefficient:
        return self.path.noise_level(1.0 - t)

    def __repr__(self) -> str:
        return f"{self.path!r}.reversed()"


LINEAR = Linear()


@dataclass(frozen=True)
class _Stochastic(_Derived):
    sigma: float
    path: Path = field(default_factory=lambda: LINEAR)  # a plain default would not compile

    def __post_init__(self) -> None:
        check_number("sigma", self.sigma, 0)
        check_path(self.path)
        if self.path.is_stochastic:
            raise ValueError("path already has a noise term")

    @property
    def is_stochastic(self) -> bool:
        return self.sigma > 0

    @property
    def takes_noise(self) -> bool:
        return True


@record_type
class ConstantNoise(_Stochastic):
    """`path` plus the noise term γ = sigma."""

    def schedule(self, t: Coefficient) -> Schedule:
        schedule = self.path.schedule(t)
        schedule.gamma = as_float(self.sigma)
        return schedule


@record_type
class BrownianBridge(_Stochastic):
    """`path` plus the noise term γ = sigma √(t (1 − t))."""

    def schedule(self, t: Coefficient) -> Schedule:
        schedule = self.path.schedule(t)
        root = cf.floored_sqrt(t * (1.0 - t))
        schedule.gamma = self.sigma * root
        schedule.gamma_dot = self.sigma * ((0.5 - t) * cf.reciprocal(root))
        return schedule

    @property
    def has_finite_velocity(self) -> bool:
        return self.sigma == 0 and self.path.has_finite_velocity

    @property
    def is_affine(self) -> bool:
        return False


def check_path(path: Any) -> None:
    if not isinstance(path, Path):
        raise TypeError(f"path must be a path such as fmkernels.Linear(), got {path!r}")


def convex_schedule(path: Path, t: Coefficient) -> Schedule:
    """`path.schedule(t)`, which must have α + β = 1."""
    check_path(path)
    s = path.schedule(t)
    probe = path.schedule(0.375) if path.takes_numbers else s
    excess = cf.value_of(probe.alpha + probe.beta - 1.0)
    if isinstance(excess, Tensor):
        excess = excess.detach()
        excess = excess.abs().max() if excess.numel() and is_readable(excess, excess) else 0.0
    if path.is_stochastic or abs(excess) > (1e-12 if path.takes_numbers else 1e-6):
        raise ValueError(
            f"path must be convex, with α + β = 1, such as Linear() or Polynomial(2); got {path}"
        )
    return s


def as_time(path: Path, t: float | Tensor, like: Tensor) -> Coefficient:
    """Checks `path` and `t`, and returns `t` as `path.schedule` takes it."""
    check_path(path)
    time = as_coefficient("t", t, like)
    if not isinstance(t, Tensor):
        check_number("t", t, 0, 1)
    if path.takes_numbers or isinstance(time, Affine):
        return time
    return Affine(like.new_full((), time, dtype=arithmetic_dtype(like.dtype)))
