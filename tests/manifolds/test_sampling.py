import math

import pytest
import torch

import fmkernels as fm
from tests.helpers import assert_near, lead
from tests.manifolds.spaces import SPACES, WITH_CUSTOM, field, flow, gap, points

ORDERS = {"euler": 1, "midpoint": 2, "heun": 2, "heun3": 3, "rk4": 4, "rk38": 4}


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_each_method_has_its_order(name, method):
    x0, options = points(name, 8), {"method": method, "manifold": WITH_CUSTOM[name][0]}
    coarse, fine = [
        gap(name, fm.sample(field(name), x0, steps=n, **options), flow(name, x0)) for n in (24, 48)
    ]
    assert math.log2(coarse / fine) == pytest.approx(ORDERS[method], abs=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SPACES)
def test_each_back_end_and_dtype(backend, name, dtype):
    x0, seen = points(name, 5, dtype=dtype), set()

    def model(x, t):
        seen.add(x.dtype)
        return field(name)(x, t).to(dtype)

    found = fm.sample(model, x0, times=[0, 0.1, 0.2], method="rk4", manifold=SPACES[name][0])
    assert seen == {found.dtype} == {dtype}
    assert gap(name, found, flow(name, x0, 0.2)) < (2e-5 if dtype is torch.float32 else 0.04)


@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_the_adaptive_method_interpolates_on_the_manifold(name):
    manifold, x0 = WITH_CUSTOM[name][0], points(name, 20)

    def model(x, t):
        assert gap(name, manifold.project(x), x) < 1e-12
        return field(name)(x, t)

    options = {"method": "dopri5", "rtol": 1e-8, "atol": 1e-8, "trajectory": True}
    states = fm.sample(model, x0, steps=7, manifold=manifold, **options)
    assert max(gap(name, x, flow(name, x0, k / 7)) for k, x in enumerate(states)) < 2e-6
    assert gap(name, manifold.project(states), states) < 1e-12


def test_the_adaptive_method_crosses_the_seam():
    x0, torus = points("torus", 20), SPACES["torus"][0]
    states = fm.sample(
        lambda x, t: 0 * x + 9, x0, steps=10, method="dopri5", manifold=torus, trajectory=True
    )
    assert gap("torus", states, x0 + 0.9 * torch.arange(11).double()[:, None, None]) < 1e-9
    assert states.max() < math.tau


@pytest.mark.parametrize("name", SPACES)
def test_ten_thousand_steps_stay_on_the_manifold(name):
    x0 = points(name, 4, dtype=torch.float32)
    velocity = 20 * torch.randn_like(x0[..., 0] if name == "rotations" else x0)
    x = fm.sample(lambda x, t: velocity, x0, steps=10_000, manifold=SPACES[name][0]).double()
    if name == "torus":
        assert ((x >= 0) & (x < math.tau)).all()
    else:
        rows = x if name == "rotations" else x[:, None]
        assert (rows @ rows.mT - torch.eye(rows.shape[1])).abs().max() < 1e-6


@pytest.mark.parametrize("path", [fm.Linear(), fm.Polynomial(2).reversed()])
@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_a_predicted_end_point_is_reached(name, path):
    manifold, (x0, x1) = WITH_CUSTOM[name][0], points(name, 2, 6)
    options = {"manifold": manifold, "predict": "data", "path": path}
    off = x1 + 1e-3 * torch.randn_like(x1)
    end = manifold.project(off)
    for method, steps in ("euler", 30), ("heun", 20), ("rk4", 8), ("dopri5", 1):
        solver = {"method": method, "steps": steps}
        left = fm.sample(lambda x, t: 0 * x, x0.new_ones(1), predict="data", path=path, **solver)
        found = fm.sample(lambda x, t: off, x0, **solver, **options)
        exact = name in SPACES and method != "dopri5"  # along a geodesic, as on a line
        assert gap(name, found, manifold.exp(end, left * manifold.log(end, x0))) < (
            1e-9 if exact else 0.03
        )
        assert gap(name, found, x1) < 0.05
    if path.is_affine:
        assert gap(name, fm.sample(lambda x, t: x1, x0, steps=1, **options), x1) < 1e-9


@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5"])
def test_rigid_frames_are_a_rotation_and_a_position(method):
    rotation, position, so3 = (
        points("rotations", 4),
        torch.randn(4, 3).double(),
        SPACES["rotations"][0],
    )
    turn = torch.tensor([0, 0, 2.0]).double().expand(4, 3)

    def model(state, t):
        return turn, state[0][..., 0]

    steps = 2000 if method == "euler" else 20
    found = fm.sample(model, (rotation, position), steps=steps, method=method, manifold=(so3, None))
    arc = torch.tensor([math.sin(2), 1 - math.cos(2), 0]).double() / 2
    assert_near(found[0], so3.exp(rotation, turn), 1e-4)
    assert_near(found[1], position + rotation @ arc, 5e-4)


def test_guidance_own_grids_callbacks_and_gradients():
    sphere, x0, model = SPACES["sphere"][0], points("sphere", 2), field("sphere")
    options = {"manifold": sphere, "method": "heun"}
    plain = fm.sample(model, x0, steps=4, **options)

    def guided(x, t):
        return fm.Guided(cond=0.75 * model(x, t), uncond=0.5 * model(x, t))

    assert_near(fm.sample(guided, x0, steps=4, guidance=fm.CFG(2.0), **options), plain, 1e-12)
    each = fm.sample(model, x0, times=[[0, 0.25, 0.5, 0.75, 1], [0, 0.5]], **options)
    assert_near(
        each, torch.stack([plain[0], fm.sample(model, x0, times=[0, 0.5], **options)[1]]), 1e-12
    )
    flipped = fm.sample(model, x0, steps=4, callback=lambda k, t, x: -x if k == 1 else x, **options)
    assert_near(flipped, -plain, 1e-12)
    assert torch.autograd.gradcheck(
        lambda x: fm.sample(model, x, steps=2, differentiable=True, **options), x0.requires_grad_()
    )


def contraction(name):
    """A flow towards one point, and the log-density that it makes of the uniform law."""
    if name == "torus":
        return field(
            name
        ), lambda x: -(math.tau * (math.cosh(1.5) + math.sinh(1.5) * x.cos())).log().sum(1)
    if name == "sphere":
        pole = torch.tensor([0, 0, 1.0])
        return (
            lambda x, t: pole.to(x) + 0 * x,
            lambda x: -2 * (math.cosh(1) - math.sinh(1) * x[:, 2]).log() - math.log(4 * math.pi),
        )

    def log_density(x):
        """The angle θ obeys dθ/dt = −sin θ, and the uniform law's density in it is sin²(θ/2)."""
        cosine = (x.diagonal(0, 1, 2).sum(1) - 1) / 2
        stretch = math.cosh(1) - math.sinh(1) * cosine
        return 1 - 2 * stretch.log() - math.log(8 * math.pi**2)

    return lambda x, t: 0.5 * (x - x.mT)[:, [1, 2, 0], [2, 0, 1]], log_density


@pytest.mark.parametrize("options", [{"rtol": 1e-7, "atol": 1e-7}, {"steps": 20, "method": "rk4"}])
@pytest.mark.parametrize("name", SPACES)
def test_the_likelihood_has_its_closed_form(name, options):
    (model, exact), x1 = contraction(name), points(name, 10)
    found = fm.log_likelihood(model, x1, exact=True, manifold=SPACES[name][0], **options)
    assert (found - exact(x1)).abs().max() < 2e-4


def test_the_likelihood_from_probes_from_end_points_and_with_gradients():
    sphere, (model, exact), x1 = SPACES["sphere"][0], contraction("sphere"), points("sphere", 3)
    options = {"manifold": sphere, "steps": 6, "method": "rk4"}
    found = fm.log_likelihood(model, x1.repeat(500, 1).float(), **options)
    assert (found.view(500, 3).mean(0) - exact(x1)).abs().max() < 0.08

    def end_point(x, t):
        return sphere.exp(x, lead(1 - t, x) * model(x, t))

    found = fm.log_likelihood(end_point, x1, predict="data", exact=True, manifold=sphere, steps=60)
    assert (found - exact(x1)).abs().max() < 5e-3
    found = fm.log_likelihood(
        model, x1.requires_grad_(), exact=True, differentiable=True, **options
    )
    expected = torch.autograd.grad(exact(sphere.project(x1)).sum(), x1)[0]
    assert_near(torch.autograd.grad(found.sum(), x1)[0], expected, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "unipc"}, "Runge-Kutta"),
        ({"method": "flow_map"}, "Runge-Kutta"),
        ({"diffusion": 0.5}, "diffusion"),
        ({"predict": "score"}, "predict"),
        ({"path": fm.Cosine()}, "convex"),
        ({"guidance": fm.APG(2.0)}, "CFG without rescale"),
        ({"manifold": (None, None)}, "manifold must be"),
        ({}, "a tangent has shape"),
    ],
)
def test_what_a_manifold_does_not_take(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fm.sample(
            lambda x, t: x, points("rotations", 2), **{"manifold": SPACES["rotations"][0]} | options
        )
