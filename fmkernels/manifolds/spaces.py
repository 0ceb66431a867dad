"""The manifolds that have kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Coefficient
from fmkernels._kernels.points import on_points
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_data
from fmkernels.manifolds.base import Manifold
from fmkernels.noise import Noise, noise_like


class Fused(Manifold):
    """Leading axes broadcast. A point that is off the manifold by rounding is taken as on it."""

    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "_kind" not in vars(cls) and vars(cls).keys() & {*Manifold.__abstractmethods__, "inner"}:
            raise TypeError("kernels would bypass these methods; subclass Manifold itself")

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        return _applied(self, "exp", x, u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return _applied(self, "log", x, y)

    def project(self, x: Tensor) -> Tensor:
        return _applied(self, "project", x, None)

    def project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return _applied(self, "tangent", x, u)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        u = _applied(self, "log", x, y, True)
        return torch.linalg.vector_norm(u, dim=-1).to(torch.promote_types(x.dtype, y.dtype))

    def uniform_like(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        self._check_shape("x", x)
        return self._uniform(noise_like(x, generator=generator))

    def _uniform(self, noise: Noise) -> Tensor:
        normal = noise.materialize(arithmetic_dtype(noise.dtype))
        return on_points(self._kind, "settle", [normal], noise.dtype, is_normal=True)[0]

    def _settled(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        return on_points(self._kind, "settle", [x], dtype, names=name)[0]

    def _geodesic(
        self, x0: Tensor | Noise, x1: Tensor, share: Coefficient, rate: Coefficient, dtype: Any
    ) -> Sequence[Tensor]:
        options: Any = {"share": share, "rate": rate, "names": "x0 x1"}
        if isinstance(x0, Noise) and (x0.strides is not None or x0.seed.ndim):
            x0, options["is_normal"] = x0.materialize(arithmetic_dtype(dtype)), True
        return on_points(self._kind, "path", [x0, x1], dtype, **options)

    def _stepped(self, x: Tensor, u: Tensor, share: Coefficient) -> Tensor:
        return on_points(self._kind, "exp", [x, u], x.dtype, share=share)[0]

    def _toward(self, x: Tensor, end: Tensor, rate: Coefficient) -> Tensor:
        (end,) = on_points(self._kind, "project", [end], x.dtype)
        return on_points(self._kind, "log", [x, end], x.dtype, rate=rate)[0]

    def _tangent_part(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def _pulled_back(self, start: Tensor, x: Tensor, u: Tensor) -> Tensor:
        """The rate of `log(start, x)` while x moves along the tangent part of `u`."""
        return on_points(self._kind, "pull_back", [start, x, u], x.dtype)[0]


@record_type
@dataclass(frozen=True)
class Sphere(Fused):
    """Unit vectors along the last axis, of any length from 2."""

    _kind = "sphere"

    def log_volume(self, x: Tensor) -> float:
        half = x.shape[-1] / 2
        return math.log(2) + half * math.log(math.pi) - math.lgamma(half)

    def _check_shape(self, name: str, x: Any) -> None:
        super()._check_shape(name, x)
        if x.shape[-1] < 2:
            raise ValueError(
                f"{name} needs a last axis of 2 or more, but has shape {list(x.shape)}"
            )

    def _tangent_part(self, x: Tensor, u: Tensor) -> Tensor:
        return on_points(self._kind, "tangent", [x, u], x.dtype)[0]


@record_type
@dataclass(frozen=True)
class Torus(Fused):
    """Angles along the last axis. Any number is taken as an angle, and results lie in [0, 2π)."""

    _kind = "torus"

    def log_volume(self, x: Tensor) -> float:
        return x.shape[-1] * math.log(2 * math.pi)

    def _pulled_back(self, start: Tensor, x: Tensor, u: Tensor) -> Tensor:
        return u


@record_type
@dataclass(frozen=True)
class SO3(Fused):
    """Rotation matrices `[..., 3, 3]`. A tangent is a rotation vector `[..., 3]` in the body frame.

    So exp(R, ω) is R Exp(ω), and a distance is an angle of rotation.
    """

    _kind = "rotations"
    point_axes = 2

    def log_volume(self, x: Tensor) -> float:
        return math.log(8 * math.pi**2)

    def _check_shape(self, name: str, x: Any) -> None:
        check_data(name, x)
        if x.shape[-2:] != (3, 3):
            raise ValueError(f"{name} must be [..., 3, 3], but has shape {list(x.shape)}")

    def _tangent_like(self, x: Tensor) -> Tensor:
        return x[..., 0]

    def _embedded(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.linalg.cross(x, u.to(x.dtype)[..., None, :])

    def _tangent_of_change(self, x: Tensor, change: Tensor) -> Tensor:
        return 0.5 * torch.linalg.cross(change, x).sum(-2)


@planned
def _applied(manifold: Fused, operation: str, x: Tensor, other: Any, wide: bool = False) -> Tensor:
    manifold._check_shape("x", x)
    if other is None and operation == "project":
        return on_points(manifold._kind, operation, [x], x.dtype)[0]
    name, ends = "y", x.shape[-manifold.point_axes :]
    if operation != "log":
        name, ends = "u", x.shape[-1:]
    check_data(name, other)
    if other.device != x.device:
        raise ValueError(f"{name} is on {other.device}, but x is on {x.device}")
    own, others = x.shape[: -manifold.point_axes], other.shape[: -len(ends)]
    clashes = any([a != b and a != 1 != b for a, b in zip(own[::-1], others[::-1])])  # noqa: C419
    if clashes or other.shape[-len(ends) :] != ends:
        raise ValueError(
            f"{name} has shape {list(other.shape)}, which does not go with x's {list(x.shape)}"
        )
    if own != others:
        leading = torch.broadcast_shapes(own, others)
        x, other = x.expand(*leading, *x.shape[len(own) :]), other.expand(*leading, *ends)
    dtype = torch.promote_types(x.dtype, other.dtype)
    dtype = arithmetic_dtype(dtype) if wide else dtype
    return on_points(manifold._kind, operation, [x, other], dtype)[0]
