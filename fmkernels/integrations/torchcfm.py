"""TorchCFM's matchers and plan sampler under their own names. Neither it nor POT is needed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import fmkernels as fm
from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._forms.program import aligned
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_data, check_number
from fmkernels.integrations._plan_sampler import OTPlanSampler, wasserstein
from fmkernels.integrations._shared import broadcast, overrides, point_and_velocity
from fmkernels.paths import LINEAR, Schedule, as_time

__all__ = [
    "ConditionalFlowMatcher",
    "ExactOptimalTransportConditionalFlowMatcher",
    "OTPlanSampler",
    "SchrodingerBridgeConditionalFlowMatcher",
    "TargetConditionalFlowMatcher",
    "VariancePreservingConditionalFlowMatcher",
    "pad_t_like_x",
    "wasserstein",
]

_HOOKS = (
    "compute_mu_t",
    "compute_sigma_t",
    "sample_xt",
    "compute_conditional_flow",
    "sample_noise_like",
)


def pad_t_like_x(t: Any, x: Tensor) -> Any:
    """`t` with axes of size 1 added, so that it broadcasts over the samples of `x`."""
    return aligned(t.flatten(), x.ndim) if isinstance(t, Tensor) else t


def _per_sample(t: Any, x: Tensor) -> Any:
    if not isinstance(t, Tensor) or t.ndim == 0 or t.shape == x.shape[:1]:
        return t
    return t.flatten().expand(len(x))


@record_type
class _Blurred(fm.ConstantNoise):
    """TorchCFM's σ may have either sign, and may be a tensor that is learned."""

    def __post_init__(self) -> None:
        pass

    @property
    def is_stochastic(self) -> bool:
        return isinstance(self.sigma, Tensor) or self.sigma != 0

    def schedule(self, t: Coefficient) -> Schedule:
        return replace(self.path.schedule(t), gamma=cf.coefficient_of(self.sigma))


@record_type
@dataclass(frozen=True)
class _Narrowing(fm.Path):
    """`Linear(sigma)`, for any such σ."""

    sigma: Any

    def schedule(self, t: Coefficient) -> Schedule:
        beta_dot = cf.coefficient_of(self.sigma) - 1.0
        return Schedule(t, 1.0 + beta_dot * t, 1.0, beta_dot)


class ConditionalFlowMatcher:
    """x_t = t x1 + (1 − t) x0 + σ ε. One pass, unless a subclass overrides a step of it."""

    def __init__(self, sigma: float = 0.0) -> None:
        self.sigma = sigma

    @property
    def sigma(self) -> Any:
        return self._sigma

    @sigma.setter
    def sigma(self, sigma: Any) -> None:
        if not isinstance(sigma, Tensor):
            check_number("sigma", sigma)
        self._sigma = sigma
        self._path = self._make_path(sigma.squeeze() if isinstance(sigma, Tensor) else float(sigma))

    def _make_path(self, sigma: Any) -> fm.Path:
        return _Blurred(sigma, LINEAR)

    def _schedule(self, t: Any) -> Schedule:
        like = t if isinstance(t, Tensor) else torch.empty(())
        return self._path.schedule(as_time(self._path, t, like))

    def compute_mu_t(self, x0: Tensor, x1: Tensor, t: Any) -> Tensor:
        return point_and_velocity(x0, x1, _per_sample(t, x1), self._path.path)[0]  # type: ignore[attr-defined]

    def compute_sigma_t(self, t: Any) -> Any:
        return cf.value_of(self._schedule(t).gamma)

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Any, xt: Tensor) -> Tensor:
        return point_and_velocity(x0, x1, _per_sample(t, x1), self._path.path)[1]  # type: ignore[attr-defined]

    def compute_lambda(self, t: Any) -> Any:
        """The weight of the score loss."""
        return self.compute_sigma_t(t) * (2 / (1e-8 + self.sigma**2))

    def sample_noise_like(self, x: Tensor) -> Tensor:
        return fm.noise_like(x).materialize()

    def sample_xt(self, x0: Tensor, x1: Tensor, t: Any, epsilon: Tensor) -> Tensor:
        mean = self.compute_mu_t(x0, x1, t)
        return fm.euler_step(mean, epsilon, _per_sample(self.compute_sigma_t(t), x1))

    def sample_location_and_conditional_flow(
        self, x0: Tensor, x1: Tensor, t: Tensor | None = None, return_noise: bool = False
    ) -> tuple[Tensor, ...]:
        """t, x_t and the velocity, and then ε if asked for."""
        x0, x1 = broadcast(x0, x1)
        check_data("x0", x0)
        if t is None:
            t = torch.rand(x0.shape[0], dtype=x0.dtype, device=x0.device)
        elif not isinstance(t, Tensor) or t.shape[:1] != x0.shape[:1]:
            raise ValueError(f"t must be a tensor with a time for each of the {len(x0)} samples")
        noise: Any = None
        if overrides(self, _HOOKS, __name__):
            noise = self.sample_noise_like(x0)
            xt = self.sample_xt(x0, x1, t, noise)
            ut = self.compute_conditional_flow(x0, x1, t, xt)
        else:
            if return_noise:
                noise = self.sample_noise_like(x0)
            xt, ut = self._fused(x0, x1, _per_sample(t, x0), noise)
        return (t, xt, ut, noise) if return_noise else (t, xt, ut)

    def _fused(self, x0: Tensor, x1: Tensor, t: Tensor, noise: Any) -> Any:
        if noise is None and self._path.is_stochastic:
            noise = fm.noise_like(x0)
        return point_and_velocity(x0, x1, t, self._path, noise)


class VariancePreservingConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = sin(πt/2) x1 + cos(πt/2) x0 + σ ε."""

    def _make_path(self, sigma: Any) -> fm.Path:
        return _Blurred(sigma, fm.Cosine())


class TargetConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = t x1 + (1 − (1 − σ) t) ε. `x0` gives only the shape."""

    def _make_path(self, sigma: Any) -> fm.Path:
        return _Narrowing(sigma)

    def compute_mu_t(self, x0: Tensor, x1: Tensor, t: Any) -> Tensor:
        return pad_t_like_x(t, x1) * x1

    def compute_sigma_t(self, t: Any) -> Any:
        return cf.value_of(self._schedule(t).beta)

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Any, xt: Tensor) -> Tensor:
        # Where σ = 0 and t = 1, x_t says nothing of ε; the floor then gives 0 in place of NaN.
        time = _per_sample(t, x1)
        floor = 2**-60 if not isinstance(self.sigma, Tensor) and self.sigma == 0 else 0.0
        return fm.convert(x1, xt, time, source="data", to="velocity", path=self._path, floor=floor)

    def _fused(self, x0: Tensor, x1: Tensor, t: Tensor, noise: Any) -> Any:
        return point_and_velocity(fm.noise_like(x0) if noise is None else noise, x1, t, self._path)


class _PairedFlowMatcher(ConditionalFlowMatcher):
    ot_sampler: OTPlanSampler

    def sample_location_and_conditional_flow(
        self, x0: Tensor, x1: Tensor, t: Tensor | None = None, return_noise: bool = False
    ) -> tuple[Tensor, ...]:
        x0, x1 = self.ot_sampler.sample_plan(x0, x1)
        return super().sample_location_and_conditional_flow(x0, x1, t, return_noise)

    def guided_sample_location_and_conditional_flow(
        self,
        x0: Tensor,
        x1: Tensor,
        y0: Tensor | None = None,
        y1: Tensor | None = None,
        t: Tensor | None = None,
        return_noise: bool = False,
    ) -> tuple[Any, ...]:
        """t, x_t, the velocity and both labels in their paired order, and then ε if asked for."""
        x0, x1, *labels = self.ot_sampler.sample_plan_with_labels(x0, x1, y0, y1)
        drawn = super().sample_location_and_conditional_flow(x0, x1, t, return_noise)
        return *drawn[:3], *labels, *drawn[3:]


class ExactOptimalTransportConditionalFlowMatcher(_PairedFlowMatcher):
    """`ConditionalFlowMatcher` after `x0` is reordered by `ot_permutation`."""

    def __init__(self, sigma: float = 0.0) -> None:
        super().__init__(sigma)
        self.ot_sampler = OTPlanSampler("exact")


_UNIT_BRIDGE = fm.BrownianBridge(1.0)


@record_type
class _PinnedBridge(fm.BrownianBridge):
    """At the two ends, which half-precision times reach, the noise has no part in the velocity."""

    def __post_init__(self) -> None:
        pass

    @property
    def is_stochastic(self) -> bool:
        return True

    def schedule(self, t: Coefficient) -> Schedule:
        s, sigma = _UNIT_BRIDGE.schedule(t), cf.coefficient_of(self.sigma)
        rate = s.gamma_dot * cf.positive(s.gamma - 1e-17)
        return replace(s, gamma=sigma * s.gamma, gamma_dot=sigma * rate)


class SchrodingerBridgeConditionalFlowMatcher(_PairedFlowMatcher):
    """x_t = t x1 + (1 − t) x0 + σ √(t (1 − t)) ε, on pairs from optimal transport."""

    def __init__(self, sigma: float = 1.0, ot_method: str = "exact") -> None:
        check_number("sigma", sigma.item() if isinstance(sigma, Tensor) else sigma, above=0)
        super().__init__(sigma)
        self.ot_method = ot_method
        self.ot_sampler = OTPlanSampler(ot_method, reg=2 * float(sigma) ** 2)

    def _make_path(self, sigma: Any) -> fm.Path:
        return _PinnedBridge(sigma)

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Any, xt: Tensor) -> Tensor:
        s, mean = self._schedule(_per_sample(t, x1)), self.compute_mu_t(x0, x1, t)
        rate = cf.value_of(s.gamma_dot * cf.reciprocal(s.gamma))
        return fm.euler_step(super().compute_conditional_flow(x0, x1, t, xt), xt - mean, rate)
