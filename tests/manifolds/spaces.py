"""The manifolds under test, each with a field whose flow and divergence have closed forms."""

import math

import torch

import fmkernels as fm
from fmkernels.manifolds import SO3, Sphere, Torus


class Hyperboloid(fm.manifolds.Manifold):
    def inner(self, x, u, v):
        return (u * v).sum(-1) - 2 * u[..., 0] * v[..., 0]

    def project(self, x):
        return torch.cat([(1 + x[..., 1:].square().sum(-1, keepdim=True)).sqrt(), x[..., 1:]], -1)

    def project_tangent(self, x, u):
        return u + self.inner(x, x, u)[..., None] * x

    def exp(self, x, u):
        length = self.inner(x, u, u)[..., None].clamp_min(1e-24).sqrt()
        return length.cosh() * x + length.sinh() / length * u

    def log(self, x, y):
        u = self.project_tangent(x, y - x)
        length = self.inner(x, u, u)[..., None].clamp_min(1e-24).sqrt()
        return length.asinh() / length * u


SPACES = {"sphere": (Sphere(), [3]), "torus": (Torus(), [2]), "rotations": (SO3(), [3, 3])}
WITH_CUSTOM = SPACES | {"hyperboloid": (Hyperboloid(), [3])}


def points(name, *leading, dtype=torch.float64):
    manifold, shape = WITH_CUSTOM[name]
    x = torch.randn(*leading, *shape, dtype=torch.float64)
    return (manifold.project(0.5 * x) if name == "hyperboloid" else manifold.uniform_like(x)).to(
        dtype
    )


def gap(name, a, b):
    """The largest difference between entries, across a torus's seam too."""
    difference = a.double() - b.double()
    if name == "torus":
        difference = (difference + math.pi) % math.tau - math.pi
    return difference.abs().max()


def hat(u):
    return torch.linalg.cross(
        torch.eye(3, dtype=u.dtype).expand(*u.shape[:-1], 3, 3), u[..., None, :]
    )


_A, _B = torch.tensor([[0.9, -1.2, 0.4], [-0.5, 0.3, 1.4]], dtype=torch.float64)
_BOOST = torch.tensor([[0, 0.7, 0], [0.7, 0, 1.3], [0, -1.3, 0]], dtype=torch.float64)


def field(name):
    """Along the flow, and along the normal too where the manifold has to drop that."""

    def model(x, t):
        x, rate = x.double(), 1 + t.double()[:, None]
        if name == "torus":
            return rate * x.sin()
        if name == "rotations":  # R(t) = Exp(τ A) R0 Exp(τ B)
            return rate * (_A.to(x) @ x + _B.to(x))
        return rate * x @ (hat(_A) if name == "sphere" else _BOOST).to(x).T + 0.7 * x

    return model


def flow(name, x, t=1.0):
    x, tau = x.double(), t + t * t / 2
    if name == "torus":
        return 2 * torch.atan2((x / 2).sin() * math.exp(tau), (x / 2).cos())
    turn = torch.linalg.matrix_exp(tau * (_BOOST if name == "hyperboloid" else hat(_A))).to(x)
    if name == "rotations":
        return turn @ x @ torch.linalg.matrix_exp(tau * hat(_B)).to(x)
    return x @ turn.T
