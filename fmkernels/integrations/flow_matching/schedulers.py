"""Schedulers as paths, and paths as schedulers. Their σ is our β."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fmkernels as fm
from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.paths import LINEAR, Schedule


@dataclass
class SchedulerOutput:
    alpha_t: Tensor
    sigma_t: Tensor
    d_alpha_t: Tensor
    d_sigma_t: Tensor


class Scheduler(ABC):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this first, so the original's classes know ours whenever they ask."""
        if original := sys.modules.get("flow_matching.path.scheduler.scheduler"):
            original.Scheduler.register(Scheduler)
            original.ConvexScheduler.register(ConvexScheduler)
        return type(self)

    @abstractmethod
    def __call__(self, t: Tensor) -> SchedulerOutput:
        """α, σ and their derivatives, each of `t`'s shape."""

    @abstractmethod
    def snr_inverse(self, snr: Tensor) -> Tensor:
        """The time at which α/σ is `snr`."""


class ConvexScheduler(Scheduler):
    """α = κ and σ = 1 − κ."""

    @abstractmethod
    def kappa_inverse(self, kappa: Tensor) -> Tensor:
        """The time at which κ is `kappa`."""

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return self.kappa_inverse(1 / (1 + 1 / snr))


class _OfPath(Scheduler):
    @abstractmethod
    def _path(self) -> fm.Path: ...

    def __call__(self, t: Tensor) -> SchedulerOutput:
        t = t if t.is_floating_point() else t.float()
        s = self._path().schedule(Affine(t.to(arithmetic_dtype(t.dtype))))
        values = map(cf.value_of, (s.alpha, s.beta, s.alpha_dot, s.beta_dot))
        return SchedulerOutput(
            *[v.to(t.dtype) if isinstance(v, Tensor) else torch.full_like(t, v) for v in values]
        )


class CondOTScheduler(_OfPath, ConvexScheduler):
    def _path(self) -> fm.Path:
        return LINEAR

    def kappa_inverse(self, kappa: Tensor) -> Tensor:
        return kappa


class PolynomialConvexScheduler(_OfPath, ConvexScheduler):
    def __init__(self, n: float) -> None:
        self.n = fm.Polynomial(n).n

    def _path(self) -> fm.Path:
        return fm.Polynomial(self.n)

    def kappa_inverse(self, kappa: Tensor) -> Tensor:
        return kappa ** (1 / self.n)


class VPScheduler(_OfPath):
    def __init__(self, beta_min: float = 0.1, beta_max: float = 20.0) -> None:
        self.beta_min, self.beta_max = beta_min, beta_max
        self._path()

    def _path(self) -> fm.Path:
        return fm.VariancePreserving(self.beta_min, self.beta_max)

    def snr_inverse(self, snr: Tensor) -> Tensor:
        """Solves the quadratic T = log(1 + snr⁻²) in the form that does not cancel."""
        total = snr.clamp_min(1e-18).pow(-2).log1p()
        root = (self.beta_min**2 + 2 * (self.beta_max - self.beta_min) * total).sqrt()
        return 1 - 2 * total / (self.beta_min + root)


class LinearVPScheduler(_OfPath):
    def _path(self) -> fm.Path:
        return fm.LinearVP()

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return snr.atan().sin()


class CosineScheduler(_OfPath):
    def _path(self) -> fm.Path:
        return fm.Cosine()

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return snr.atan() / (math.pi / 2)


@dataclass(frozen=True, eq=False)
class _OfScheduler(fm.Path):
    scheduler: Any

    def schedule(self, t: Coefficient) -> Schedule:
        assert isinstance(t, Affine)
        s = self.scheduler(t.value())
        values = (s.alpha_t, s.sigma_t, s.d_alpha_t, s.d_sigma_t)
        return Schedule(*[Affine(v) if isinstance(v, Tensor) else float(v) for v in values])  # type: ignore[arg-type]

    @property
    def takes_numbers(self) -> bool:
        return False


def path_of(scheduler: Any) -> fm.Path:
    """Any object that is called as a scheduler is, the original library's among them."""
    if not callable(scheduler):
        raise TypeError(f"scheduler must be callable on a tensor of times, got {scheduler!r}")
    if type(scheduler).__call__ is _OfPath.__call__:
        return scheduler._path()
    return _OfScheduler(scheduler)
