"""The original's manifolds, and any object with their four methods as one of ours."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fmkernels import manifolds

_METHODS = ("expmap", "logmap", "projx", "proju")


class Manifold(nn.Module, ABC):
    @abstractmethod
    def expmap(self, x: Tensor, u: Tensor) -> Tensor: ...

    @abstractmethod
    def logmap(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def projx(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor: ...


class Euclidean(Manifold):
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u


class _OfOurs(Manifold):
    _ours: manifolds.Manifold

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._ours.exp(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._ours.log(x, y)

    def projx(self, x: Tensor) -> Tensor:
        return self._ours.project(x)


class Sphere(_OfOurs):
    _ours = manifolds.Sphere()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Also for the states of a solver that does not project them."""
        return u - (x * u).sum(-1, keepdim=True) * x

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        distance = self._ours.distance(x, y)
        return distance[..., None] if keepdim else distance


class FlatTorus(_OfOurs):
    _ours = manifolds.Torus()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u


def geodesic(manifold: Any, start_point: Tensor, end_point: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from times `[T]` to the points `[..., T, d]` on the way."""
    velocity = manifold.logmap(start_point, end_point)[..., None, :]
    return lambda t: manifold.expmap(start_point[..., None, :], t[:, None] * velocity)


@dataclass(frozen=True, eq=False)
class Adapted(manifolds.Manifold):
    """The flags say which of the two projections are applied."""

    theirs: Any
    projects_points: bool = True
    projects_tangents: bool = True

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        return self.theirs.expmap(x, u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.theirs.logmap(x, y)

    def project(self, x: Tensor) -> Tensor:
        return self.theirs.projx(x) if self.projects_points else x

    def project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return self.theirs.proju(x, u) if self.projects_tangents else u


def as_ours(manifold: Any) -> manifolds.Manifold:
    """The original's own sphere and torus get the kernels too."""
    if not all(callable(getattr(manifold, name, None)) for name in _METHODS):
        raise TypeError(f"manifold needs the methods {', '.join(_METHODS)}; got {manifold!r}")
    kind = type(manifold)
    known = kind.__module__ == __name__ or kind.__module__.startswith("flow_matching.")
    if (
        known
        and kind.__name__ in ("Sphere", "FlatTorus")
        and vars(manifold).keys().isdisjoint(_METHODS)
    ):
        return Sphere._ours if kind.__name__ == "Sphere" else FlatTorus._ours
    return Adapted(manifold)
