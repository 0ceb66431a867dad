"""What training and sampling need of a manifold, in terms of a few methods in plain torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._forms.program import aligned
from fmkernels._runtime.context import is_readable
from fmkernels.checks import check_data
from fmkernels.noise import Noise

MANIFOLD_PREDICTIONS = ("velocity", "data")
# A point may be this far from its projection, relative to its size.
_FARTHEST = 0.1


class Manifold(ABC):
    """Points fill a tensor's last `point_axes` axes, and tangents have the same shape.

    A subclass gives `exp`, `log`, `project` and `project_tangent`. It overrides `inner` unless its
    metric is the dot product, and `uniform_like` and `log_volume` if it has a uniform law.
    """

    point_axes: ClassVar[int] = 1

    @abstractmethod
    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Where the geodesic from `x` with the velocity `u` is at time 1."""

    @abstractmethod
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The shortest `u` for which `exp(x, u)` is `y`."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """A point of the manifold near `x`."""

    @abstractmethod
    def project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        """The part of `u` that is tangent at `x`."""

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The metric on two tangents at `x`: one number for each point."""
        return (u * v).flatten(x.ndim - self.point_axes).sum(-1)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """The length of the shortest geodesic: one number for each point."""
        x, y = torch.broadcast_tensors(x, y)
        u = self.log(x, y)
        square = self.inner(x, u, u)
        return square.masked_fill(square <= 0, 1).sqrt().masked_fill(square <= 0, 0)

    def uniform_like(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Points from the uniform law, with the shape, dtype and device of `x`."""
        raise ValueError(f"x0 is needed, since {type(self).__name__} defines no uniform_like")

    def log_volume(self, x: Tensor) -> float:
        """The logarithm of the volume of the manifold that the points of `x` lie on."""
        raise ValueError(
            f"source_log_density is needed, since {type(self).__name__} defines no log_volume"
        )

    # The package's own interface, which the built-in manifolds serve with kernels.

    def _check_shape(self, name: str, x: Any) -> None:
        check_data(name, x)
        if x.ndim < self.point_axes:
            raise ValueError(f"{name} has shape {list(x.shape)}, which is too few axes for a point")

    def _tangent_like(self, x: Tensor) -> Tensor:
        return x

    def _embedded(self, x: Tensor, u: Tensor) -> Tensor:
        """A tangent as a change of the point's own entries."""
        return u

    def _tangent_of_change(self, x: Tensor, change: Tensor) -> Tensor:
        return self.project_tangent(x, change)

    def _uniform(self, noise: Noise) -> Tensor:
        raise TypeError(f"x0 must be points of {type(self).__name__}, and not noise")

    def _settled(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`x` in `dtype` and on the manifold, from which it must not be far."""
        x = x.to(dtype)
        settled = self.project(x)
        if is_readable(x.detach(), x) and x.numel():
            moved, size = [
                y.detach().flatten(-self.point_axes).norm(dim=-1) for y in (settled - x, x)
            ]
            if (moved > _FARTHEST * (1 + size)).any():
                raise ValueError(f"{name} has a point that is far from {type(self).__name__}")
        return settled

    def _geodesic(
        self, x0: Tensor | Noise, x1: Tensor, share: Coefficient, rate: Coefficient, dtype: Any
    ) -> Sequence[Tensor]:
        """The point at `share` of the way, and `rate` times the geodesic's velocity there."""
        x0 = self._uniform(x0) if isinstance(x0, Noise) else x0
        x0, x1 = self._settled("x0", x0, dtype), self._settled("x1", x1, dtype)
        x_t = self.exp(x0, _times(share, self.log(x0, x1)))
        return x_t, _times(rate, self.log(x_t, x1) - self.log(x_t, x0))

    def _stepped(self, x: Tensor, u: Tensor, share: Coefficient) -> Tensor:
        return self.project(self.exp(x, _times(share, self.project_tangent(x, u.to(x.dtype)))))

    def _toward(self, x: Tensor, end: Tensor, rate: Coefficient) -> Tensor:
        """`rate` times the logarithm of a model's end point, which may lie anywhere."""
        return _times(rate, self.log(x, self.project(end.to(x.dtype))))

    def _tangent_part(self, x: Tensor, u: Tensor) -> Tensor:
        return self.project_tangent(x, u.to(x.dtype))


def _times(coefficient: Coefficient, u: Tensor) -> Tensor:
    value = cf.value_of(coefficient)
    if not isinstance(value, Tensor):
        return value * u
    return aligned(value.reshape(value.shape[: u.ndim]), u.ndim).to(u.dtype) * u


def check_manifold(manifold: Any, name: str, x: Any) -> None:
    """`x` holds a batch of its points."""
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be such as fmkernels.manifolds.Sphere(), got {manifold!r}")
    manifold._check_shape(name, x)
    if x.ndim == manifold.point_axes:
        raise ValueError(f"{name} has shape {list(x.shape)}, which is one point; add a batch axis")
