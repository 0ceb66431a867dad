"""The spaces on which a flow can live. Pass one as `manifold`."""

from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.spaces import SO3, Sphere, Torus

__all__ = ["SO3", "Manifold", "Sphere", "Torus"]
