"""The exact marginal field of a finite data set, which a perfectly trained model would give."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._kernels.posterior import PointSet
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_choice, check_data, check_finite, check_number
from fmkernels.paths import LINEAR, Path, Schedule, as_time, check_path
from fmkernels.predictions import PREDICTIONS, noise_scale


@dataclass
class _Posterior:
    """What queries x say about the point z that they came from. Rows are queries, in float64."""

    schedule: Schedule
    mean: Tensor  # of z
    score: Tensor
    log_density: Tensor | None


class MarginalField:
    """A model `(x, t)`: the exact `predict` of `data` on `path`, for a standard normal source.

    With weights w = softmax(−‖x − α z‖² / 2s²) over the points z of `data`, and s² the variance of
    x_t given z, the score is (α Σ w z − x) / s². The other types follow from it.

    Args:
        data: `[N, ...]`. It is copied, and gets no gradient.
        bandwidth: The standard deviation of a Gaussian around each point.
    """

    def __init__(
        self,
        data: Tensor,
        *,
        path: Path = LINEAR,
        predict: str = "velocity",
        bandwidth: float = 0.0,
    ) -> None:
        check_data("data", data)
        check_path(path)
        check_choice("predict", predict, PREDICTIONS)
        check_number("bandwidth", bandwidth, 0)
        if data.ndim == 0 or data.numel() == 0:
            raise ValueError(f"data must hold at least one point, got shape {list(data.shape)}")
        check_finite("data", data)
        self.path, self.predict, self.bandwidth = path, predict, float(bandwidth)
        self._shape, self._count = data.shape[1:], len(data)

        points = data.detach().reshape(len(data), -1).to(arithmetic_dtype(data.dtype))
        # Coordinates far from zero get a new origin, wherever that subtraction is exact.
        low, high = points.aminmax(dim=0)
        origin = low.where((low - high).abs() <= torch.minimum(low.abs(), high.abs()), 0)
        points = points - origin
        variance, centre = torch.var_mean(points, 0, correction=0)
        self._origin, self._centre = origin.double(), centre.double()
        self._spread = variance.double().mean().item()
        # At the data end the weights go to the nearest point. This floor keeps their logits finite.
        self._least_variance = max(
            min(torch.finfo(points.dtype).eps ** 3, 1e-28) * self._spread, 1e-30
        )
        self._points = PointSet(points)

    def __call__(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The prediction in `x`'s shape and dtype. `t` is a number, or has one time per query."""
        posterior = self._posterior(x, t, False)
        s, blur = posterior.schedule, self.bandwidth**2
        mean_gain, score_gain = {
            "score": (0.0, 1.0),
            "noise": (0.0, -noise_scale(s)),
            "data": (1.0, -blur * s.alpha),
            "velocity": (
                s.alpha_dot,
                -blur * s.alpha * s.alpha_dot - s.beta * s.beta_dot - s.gamma * s.gamma_dot,
            ),
        }[self.predict]
        value = _column(mean_gain) * posterior.mean + _column(score_gain) * posterior.score
        return value.reshape(x.shape).to(x.dtype)

    def log_density(self, x: Tensor, t: float | Tensor) -> Tensor:
        """log p_t(x) in nats: `[B]`, float32 or float64."""
        log_density = self._posterior(x, t, True).log_density
        assert log_density is not None
        return log_density.flatten().to(arithmetic_dtype(x.dtype))

    def _posterior(self, x: Tensor, t: float | Tensor, with_density: bool) -> _Posterior:
        check_data("x", x)
        if x.ndim == 0 or x.shape[1:] != self._shape:
            raise ValueError(
                f"x has shape {list(x.shape)}, but a point of data has shape {list(self._shape)}"
            )
        if x.device != self._origin.device:
            raise ValueError(f"x is on {x.device}, but data is on {self._origin.device}")
        dims = len(self._origin)
        rows = x.reshape(len(x), dims).double()
        s = self.path.schedule(self._time(t, x))
        alpha = _column(s.alpha)
        spread = s.beta * s.beta + s.gamma * s.gamma + self.bandwidth**2 * s.alpha * s.alpha
        variance = rows.new_zeros(len(rows), 1) + _column(cf.at_least(spread, self._least_variance))

        # The anchor is the posterior mean that one Gaussian with the data's moments would have.
        rows = rows - alpha * self._origin
        gain = alpha * self._spread / (alpha * alpha * self._spread + variance)
        anchor = (self._centre + gain * (rows - alpha * self._centre)).detach()
        anchor = anchor.to(self._points.stored.dtype).double()
        miss, rate = rows - alpha * anchor, alpha / (variance * math.log(2))
        queries = torch.cat([anchor, rate * miss, -0.5 * alpha * rate], 1)

        result = self._points.posterior(queries, with_density)
        offset, log_density = result[:, :dims], None
        if with_density:
            exponent = (
                miss.square().sum(1, keepdim=True) / variance
                + dims * (2 * math.pi * variance).log()
            )
            log_density = math.log(2) * result[:, dims:] - 0.5 * exponent - math.log(self._count)
        return _Posterior(
            s, self._origin + anchor + offset, (alpha * offset - miss) / variance, log_density
        )

    def _time(self, t: float | Tensor, x: Tensor) -> Coefficient:
        time = as_time(self.path, t, x)
        if not isinstance(time, Affine):
            return time
        if time.factor.shape[1:].numel() != 1:
            raise ValueError(f"t must hold one time per query, got shape {list(time.factor.shape)}")
        # A caller's own schedule may have float32 parameters.
        return Affine(time.factor.double() if self.path.takes_numbers else time.value())


def _column(coefficient: Coefficient) -> Tensor | float:
    value = cf.value_of(coefficient)
    return value.reshape(-1, 1).double() if isinstance(value, Tensor) else value
