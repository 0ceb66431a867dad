import importlib
import pkgutil

import pytest
import torch

from fmkernels.integrations import flow_matching as ours

flow_matching = pytest.importorskip("flow_matching")
their_paths = pytest.importorskip("flow_matching.path")
their_solvers = pytest.importorskip("flow_matching.solver")
manifolds = pytest.importorskip("flow_matching.utils.manifolds")


def bigger(base):
    class Subclass(base):
        def expmap(self, x, u):
            return super().expmap(x, 0.5 * u)

    return Subclass()


def pairs(name):
    if name == "subclass":
        return bigger(ours.Sphere), bigger(manifolds.Sphere)
    if name == "the original's":
        return manifolds.Sphere(), manifolds.Sphere()
    return getattr(ours, name)(), getattr(manifolds, name)()


NAMES = ["Sphere", "FlatTorus", "Euclidean", "subclass", "the original's"]


def test_every_public_name_has_a_drop_in():
    modules = [m.name for m in pkgutil.walk_packages(flow_matching.__path__, "flow_matching.")]
    names = {n for m in modules for n in getattr(importlib.import_module(m), "__all__", ())}
    assert len(names) > 30
    assert names == set(ours.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_maps_geodesics_and_paths(name):
    mine, theirs = pairs(name)
    raw, t = 3 * torch.randn(3, 7, 4, dtype=torch.float64), torch.rand(7, dtype=torch.float64)
    x, y = theirs.projx(raw[:2])
    u = theirs.proju(x, raw[2])
    for method, other in (("expmap", u), ("logmap", y), ("proju", raw[2])):
        torch.testing.assert_close(
            getattr(mine, method)(x, other), getattr(theirs, method)(x, other)
        )
    torch.testing.assert_close(mine.projx(raw), theirs.projx(raw))
    torch.testing.assert_close(ours.geodesic(mine, x, y)(t), manifolds.geodesic(theirs, x, y)(t))
    found = ours.GeodesicProbPath(ours.PolynomialConvexScheduler(2), mine).sample(x, y, t)
    expected = their_paths.GeodesicProbPath(
        their_paths.scheduler.PolynomialConvexScheduler(2), theirs
    ).sample(x, y, t)
    torch.testing.assert_close(vars(found), vars(expected))


def test_the_distance_of_a_point_from_itself():
    x, y = ours.Sphere().projx(torch.randn(2, 500, 3))
    assert not ours.Sphere().dist(x, x).any()
    found, expected = [m.dist(x.double(), y.double(), keepdim=True) for m in pairs("Sphere")]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
@pytest.mark.parametrize("name", NAMES)
def test_the_solver(name, method):
    def model(x, t, gain):
        assert t.ndim == 0
        return gain * (x.roll(1, -1) + t).sin()

    spaces, grid = pairs(name), torch.tensor([0, 0.3125, 0.5, 1])
    x0 = spaces[1].projx(torch.randn(5, 3, dtype=torch.float64))
    variants = [
        {"step_size": 0.125},
        {"step_size": None, "time_grid": grid.flip(0)},
        {"step_size": 0.125, "projx": False},
        {"step_size": 0.125, "proju": False},
        {"step_size": 0.125, "time_grid": grid, "return_intermediates": True},
    ]
    for options in variants[: -1 if name == "subclass" else None]:
        found, expected = [
            solver(space, model).sample(x0, method=method, gain=2, **options)
            for solver, space in zip(
                (ours.RiemannianODESolver, their_solvers.RiemannianODESolver), spaces
            )
        ]
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


def test_a_grid_that_starts_late_and_gradients():
    solver, gain = ours.RiemannianODESolver(ours.FlatTorus(), lambda x, t: gain * t), torch.ones(1)
    options = {"method": "midpoint", "time_grid": torch.tensor([0.5, 1]), "enable_grad": True}
    gain.requires_grad_()
    found = solver.sample(torch.zeros(1, 1), 0.1, **options)
    assert [found.item(), torch.autograd.grad(found, gain)[0].item()] == pytest.approx([0.375] * 2)
