"""TorchCFM's matchers and plan sampler under their own names. Neither it nor POT is needed."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fmkernels as fm
from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._forms.program import aligned
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_choice, check_data, check_number
from fmkernels.couplings import draw_from_rows
from fmkernels.couplings.distances import squared_distances
from fmkernels.integrations._shared import overrides, point_and_velocity
from fmkernels.paths import Schedule, as_time

__all__ = [
    "ConditionalFlowMatcher",
    "ExactOptimalTransportConditionalFlowMatcher",
    "OTPlanSampler",
    "SchrodingerBridgeConditionalFlowMatcher",
    "TargetConditionalFlowMatcher",
    "VariancePreservingConditionalFlowMatcher",
    "pad_t_like_x",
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


class OTPlanSampler:
    """Pairs two batches by exact or entropic optimal transport.

    `reg_m`, `num_threads` and `warn` are taken for TorchCFM's sake, and have nothing to act on.
    """

    def __init__(
        self,
        method: str,
        reg: float = 0.05,
        reg_m: float = 1.0,
        normalize_cost: bool = False,
        num_threads: int | str = 1,
        warn: bool = True,
    ) -> None:
        if method in ("unbalanced", "partial"):
            raise NotImplementedError(
                f'method {method!r} is not supported; use "sinkhorn", or torchcfm.OTPlanSampler'
            )
        check_choice("method", method, ("exact", "sinkhorn"))
        self.method, self.reg, self.reg_m = method, reg, reg_m
        self.normalize_cost, self.warn = normalize_cost, warn

    def get_map(self, x0: Tensor, x1: Tensor) -> NDArray[np.float64]:
        """The `[n, m]` plan, whose entries sum to 1."""
        self._refuse_ot_fn()
        if self.method == "exact":
            plan = np.zeros((len(x0), len(x1)))
            plan[self._permutation(x0, x1).cpu().numpy(), np.arange(len(x1))] = 1 / max(len(x1), 1)
            return plan
        reg = self.reg
        if self.normalize_cost:
            a, b = (x.detach().reshape(len(x), -1) for x in (x0, x1))
            cost, unit = squared_distances(a, b, ("x0", "x1"))
            reg *= cost.max().item() * unit**2 or 1
        return fm.sinkhorn_plan(x0, x1, reg).double().cpu().numpy()

    def sample_map(
        self, pi: NDArray[Any], batch_size: int, replace: bool = True
    ) -> tuple[Any, ...]:
        """The rows and the columns of `batch_size` entries, drawn by NumPy's global generator."""
        entries = np.random.choice(pi.size, batch_size, replace, pi.ravel() / pi.sum())
        return np.unravel_index(entries, pi.shape)

    def sample_plan(self, x0: Tensor, x1: Tensor, replace: bool = True) -> tuple[Tensor, ...]:
        return self._reordered(x0, x1, None, None, replace)[:2]

    def sample_plan_with_labels(
        self,
        x0: Tensor,
        x1: Tensor,
        y0: Tensor | None = None,
        y1: Tensor | None = None,
        replace: bool = True,
    ) -> tuple[Any, ...]:
        return self._reordered(x0, x1, y0, y1, replace)

    def sample_trajectory(self, X: Tensor) -> NDArray[Any]:
        """Follows each point of `[B, times, ...]` through the plans between neighbouring times."""
        populations = X.unbind(1)
        track, places = [populations[0]], torch.arange(len(X))
        for before, after in zip(populations, populations[1:]):  # noqa: RUF007
            places = draw_from_rows(torch.as_tensor(self.get_map(before, after))[places])
            track.append(after[places])
        return torch.stack(track, 1).numpy(force=True)

    def _reordered(
        self, x0: Tensor, x1: Tensor, y0: Any, y1: Any, replace: bool
    ) -> tuple[Any, ...]:
        self._refuse_ot_fn()
        if self.method == "exact" and not overrides(self, ("get_map", "sample_map"), __name__):
            rows = self._permutation(x0, x1)
            return x0.index_select(0, rows), x1, y0 if y0 is None else y0[rows.to(y0.device)], y1
        rows, columns = self.sample_map(self.get_map(x0, x1), len(x0), replace=replace)
        return (
            x0[rows],
            x1[columns],
            y0 if y0 is None else y0[rows],
            y1 if y1 is None else y1[columns],
        )

    def _permutation(self, x0: Tensor, x1: Tensor) -> Tensor:
        if len(x0) != len(x1):
            raise ValueError(
                f'method "exact" needs batches of one size, but x0 has {len(x0)} samples and x1 '
                f'has {len(x1)}; use "sinkhorn"'
            )
        return fm.ot_permutation(x0, x1)

    def _refuse_ot_fn(self) -> None:
        if hasattr(self, "ot_fn"):
            raise NotImplementedError("ot_fn is not supported; override get_map instead")


class ConditionalFlowMatcher:
    """x_t = t x1 + (1 − t) x0 + σ ε. One pass, unless a subclass overrides a step of it."""

    def __init__(self, sigma: float = 0.0) -> None:
        self.sigma = sigma

    @property
    def sigma(self) -> float:
        return self._sigma

    @sigma.setter
    def sigma(self, sigma: float) -> None:
        check_number("sigma", sigma, 0)
        self._sigma, self._path = sigma, self._make_path(float(sigma))

    def _make_path(self, sigma: float) -> fm.Path:
        return fm.ConstantNoise(sigma)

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
        if noise is None and self._sigma:
            noise = fm.noise_like(x0)
        return point_and_velocity(x0, x1, t, self._path, noise)


class VariancePreservingConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = sin(πt/2) x1 + cos(πt/2) x0 + σ ε."""

    def _make_path(self, sigma: float) -> fm.Path:
        return fm.ConstantNoise(sigma, fm.Cosine())


class TargetConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = t x1 + (1 − (1 − σ) t) ε. `x0` gives only the shape."""

    def _make_path(self, sigma: float) -> fm.Path:
        check_number("sigma", sigma, 0, 1)
        return fm.Linear(sigma)

    def compute_mu_t(self, x0: Tensor, x1: Tensor, t: Any) -> Tensor:
        return pad_t_like_x(t, x1) * x1

    def compute_sigma_t(self, t: Any) -> Any:
        return cf.value_of(self._schedule(t).beta)

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Any, xt: Tensor) -> Tensor:
        # Where σ = 0 and t = 1, x_t says nothing of ε; the floor then gives 0 in place of NaN.
        time = _per_sample(t, x1)
        return fm.convert(x1, xt, time, source="data", to="velocity", path=self._path, floor=2**-60)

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


@record_type
class _PinnedBridge(fm.BrownianBridge):
    """At the two ends, which half-precision times reach, the noise has no part in the velocity."""

    def schedule(self, t: Coefficient) -> Schedule:
        s = super().schedule(t)
        return replace(s, gamma_dot=s.gamma_dot * cf.positive(s.gamma - 1e-17 * self.sigma))


class SchrodingerBridgeConditionalFlowMatcher(_PairedFlowMatcher):
    """x_t = t x1 + (1 − t) x0 + σ √(t (1 − t)) ε, on pairs from optimal transport."""

    def __init__(self, sigma: float = 1.0, ot_method: str = "exact") -> None:
        check_number("sigma", sigma, above=0)
        super().__init__(sigma)
        self.ot_method = ot_method
        self.ot_sampler = OTPlanSampler(ot_method, reg=2 * sigma**2)

    def _make_path(self, sigma: float) -> fm.Path:
        return _PinnedBridge(sigma)

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Any, xt: Tensor) -> Tensor:
        s, mean = self._schedule(_per_sample(t, x1)), self.compute_mu_t(x0, x1, t)
        rate = cf.value_of(s.gamma_dot * cf.reciprocal(s.gamma))
        return fm.euler_step(super().compute_conditional_flow(x0, x1, t, xt), xt - mean, rate)
