"""Geodesic paths and solvers. Shapes are of the points; for rotations, of their tangents."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fmkernels as fm
from fmkernels.bench.workload import (
    OURS,
    Case,
    Run,
    Workload,
    four_ways,
    in_float64,
    installed,
    per_sample,
    stepping,
)
from fmkernels.integrations import flow_matching as drop_in

_CALLS = 48


def _on_sphere(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    cosine = (x0 * x1).sum(-1, keepdim=True)
    side = x1 - cosine * x0
    sine = side.norm(dim=-1, keepdim=True)
    angle, side = torch.atan2(sine, cosine), side / sine.clamp_min(1e-12)
    cos, sin = (per_sample(t, x0) * angle).cos(), (per_sample(t, x0) * angle).sin()
    return cos * x0 + sin * side, angle * (cos * side - sin * x0)


def _on_torus(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    change = (x1 - x0 + math.pi) % math.tau - math.pi
    return (x0 + per_sample(t, x0) * change) % math.tau, change


def _on_rotations(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The usual logarithm, which loses its digits near a half turn, and Rodrigues's formula."""
    turn = (x0[..., None] * x1[..., None, :]).sum(-3)
    skew = torch.stack([turn[..., k, j] - turn[..., j, k] for j, k in ((1, 2), (2, 0), (0, 1))], -1)
    sine = skew.norm(dim=-1, keepdim=True)
    angle = torch.atan2(sine, turn.diagonal(0, -1, -2).sum(-1, keepdim=True) - 1)
    axis, part = (
        (skew / sine.clamp_min(1e-12))[..., None, :],
        (per_sample(t, angle) * angle)[..., None],
    )
    once = torch.linalg.cross(x0, axis)
    x_t = x0 + part.sin() * once + (1 - part.cos()) * torch.linalg.cross(once, axis)
    return x_t, angle * axis[..., 0, :]


_SPACES: dict[str, tuple[fm.manifolds.Manifold, Any, str]] = {
    "sphere": (fm.manifolds.Sphere(), _on_sphere, "Sphere"),
    "torus": (fm.manifolds.Torus(), _on_torus, "FlatTorus"),
    "rotations": (fm.manifolds.SO3(), _on_rotations, ""),
}


def _points(name: str, case: Case) -> Tensor:
    like = case.tensor()
    if name == "rotations":
        like = like.new_empty(*like.shape[:-1], 3, 3)
    return like.copy_(_SPACES[name][0].uniform_like(like))


def _metas(name: str, case: Case) -> Any:
    """Meta's manifold, where it has one that takes the dtype."""
    if not (
        _SPACES[name][2] and installed("flow_matching") and case.dtype in ("float32", "float64")
    ):
        return None
    from flow_matching.utils import manifolds

    return getattr(manifolds, _SPACES[name][2])()


def _metas_path(manifold: Any) -> Any:
    from flow_matching.path import GeodesicProbPath
    from flow_matching.path.scheduler import CondOTScheduler

    return GeodesicProbPath(CondOTScheduler(), manifold)


def path(name: str, case: Case) -> Workload:
    """x_t and the target, from a given source."""
    manifold, plain, _ = _SPACES[name]
    inputs = (
        _points(name, case),
        _points(name, case),
        torch.rand(case.shape[:1], device=case.device),
    )
    ours = partial(fm.interpolate_with_target, manifold=manifold)
    contestants = four_ways(case, ours, plain, lambda function: partial(function, *inputs))
    # Its path takes one point for each sample, and its own examples flatten a batch so.
    if (theirs := _metas(name, case)) is not None:
        times = per_sample(inputs[2], inputs[0]).expand(inputs[0].shape)[..., 0].flatten()
        flat = [x.flatten(0, -2) for x in inputs[:2]]
        contestants["flow_matching"] = partial(_metas_path(theirs).sample, *flat, times)

    def verify() -> tuple[Tensor, Tensor]:
        """Away from a half turn, where rounding decides the way round."""
        found, exact = ours(*inputs)[1], plain(*in_float64(inputs))[1]
        ends = in_float64(inputs[:2])
        angles = exact.abs().amax(-1) if name == "torus" else manifold.distance(*ends)
        return found * (angles < 2.5)[..., None], exact * (angles < 2.5)[..., None]

    moved = 3 * inputs[0].nbytes + ours(*inputs)[1].nbytes + inputs[2].nbytes
    return Workload(contestants, verify, moved)


def loss(name: str, case: Case) -> Workload:
    """The path from a given source, the loss and its gradient, around a free model."""
    manifold, along, _ = _SPACES[name]
    x1, t = _points(name, case), torch.rand(case.shape[:1], device=case.device)
    tangent = manifold._tangent_like(x1)
    x0 = manifold.exp(x1, torch.randn_like(tangent) * 0.4 / tangent.shape[-1] ** 0.5)
    pred = torch.randn_like(tangent).requires_grad_()

    def ours(x0: Tensor, x1: Tensor) -> Tensor:
        return fm.sample_path(x1, x0=x0, t=t, manifold=manifold).loss(pred)

    def eager(x0: Tensor, x1: Tensor) -> Tensor:
        x_t, target = along(x0, x1, t)
        radial = (pred * x_t).sum(-1, keepdim=True) * x_t if name == "sphere" else 0
        return (pred - radial - target).square().mean()

    def runner(loss_of: Callable[..., Tensor]) -> Run:
        return lambda: torch.autograd.grad(loss_of(x0, x1), pred)

    return Workload(
        four_ways(case, ours, eager, runner), lambda: (ours(x0, x1), eager(*in_float64([x0, x1])))
    )


def solver(name: str, method: str, case: Case) -> Workload:
    """The solver's own work over _CALLS calls of a model that costs nothing."""
    manifold, x0, velocity = _SPACES[name][0], _points(name, case), 0.3 * case.tensor()
    steps = _CALLS // (4 if method == "rk4" else 1)

    def ours(x0: Tensor = x0) -> Tensor:
        return fm.sample(lambda x, t: velocity, x0, steps=steps, method=method, manifold=manifold)

    def by(solver_type: Any, space: Any) -> Run:
        return partial(
            solver_type(space, lambda x, t: velocity).sample, x0, 1 / steps, method=method
        )

    contestants: dict[str, Run] = {OURS: ours}
    if (theirs := _metas(name, case)) is not None:
        from flow_matching.solver import RiemannianODESolver

        contestants["flow_matching"] = by(RiemannianODESolver, theirs)
        if case.op.endswith("drop-in"):
            contestants[OURS] = by(drop_in.RiemannianODESolver, theirs)

    def verify() -> tuple[Tensor, Tensor]:
        with fm.use_backend("reference"):
            exact = ours(x0.double())
        return ours().cos(), exact.cos()

    return Workload(contestants, verify)


def training_step(case: Case) -> Workload:
    """A whole step, of an MLP of width 64, as in the example on the sphere."""
    x1, sphere, dims = _points("sphere", case).flatten(0, -2), fm.manifolds.Sphere(), case.shape[-1]
    layers = [layer for size in (dims + 1, 64, 64) for layer in (nn.Linear(size, 64), nn.SiLU())]
    network = nn.Sequential(*layers, nn.Linear(64, dims)).to(x1)

    def model(x: Tensor, t: Tensor) -> Tensor:
        return network(torch.cat([x, t[:, None].to(x)], 1))

    def ours(**given: Any) -> Tensor:
        batch = fm.sample_path(x1, manifold=sphere, **given)
        return batch.loss(model(batch.x_t, batch.t))

    def draws() -> tuple[Tensor, Tensor, Tensor]:
        x0 = nn.functional.normalize(torch.randn_like(x1), dim=-1)
        return x0, x1, torch.rand(len(x1), device=x1.device)

    def plain(along: Callable[..., Any], x0: Tensor, x1: Tensor, t: Tensor) -> Tensor:
        x_t, target = along(x0, x1, t)
        pred = model(x_t, t)
        return (pred - (pred * x_t).sum(-1, keepdim=True) * x_t - target).square().mean()

    losses: dict[str, Any] = {OURS: ours, "eager": lambda: plain(_on_sphere, *draws())}
    if (theirs := _metas("sphere", case)) is not None:
        sample = _metas_path(theirs).sample
        losses["flow_matching"] = lambda: plain(
            lambda *inputs: ((own := sample(*inputs)).x_t, own.dx_t), *draws()
        )
    x0, _, t = draws()
    return Workload(
        stepping(network, losses),
        lambda: (ours(x0=x0, t=t), plain(_on_sphere, x0, x1, t).double()),
    )


PATHS: dict[str, Callable[[Case], Workload]] = {
    f"{name}-path": partial(path, name) for name in _SPACES
}
LOSSES: dict[str, Callable[[Case], Workload]] = {
    f"{name}-loss+backward": partial(loss, name) for name in _SPACES
}
SOLVERS: dict[str, Callable[[Case], Workload]] = {
    f"{name}-{method}{suffix}": partial(solver, name, method)
    for name in ("sphere", "torus")
    for method, suffix in (("euler", ""), ("rk4", ""), ("rk4", "-drop-in"))
}
WORKLOADS = PATHS | LOSSES | SOLVERS | {"sphere-step": training_step}
