import itertools
from copy import deepcopy

import pytest
import torch

import fmkernels as fm
from tests.helpers import PATHS, assert_near, lead
from tests.manifolds.spaces import SPACES, WITH_CUSTOM, gap, points


def exact_point(name, x0, x1, t, path="linear"):
    """x_t, and its velocity from central differences."""
    manifold, alpha = WITH_CUSTOM[name][0], PATHS[path][1]
    x0, x1 = manifold.project(x0.double()), manifold.project(x1.double())
    u = manifold.log(x0, x1)
    x_t, ahead, behind = [
        manifold.exp(x0, lead(alpha(t.double() + h), u) * u) for h in (0, 1e-6, -1e-6)
    ]
    return x_t, (manifold.log(x_t, ahead) - manifold.log(x_t, behind)) / 2e-6


@pytest.mark.parametrize("path", ["linear", "reversed", "polynomial"])
@pytest.mark.parametrize("name", WITH_CUSTOM)
@pytest.mark.sampled(2, "triton")
def test_the_target_is_the_velocity_of_the_point(backend, name, path):
    x0, x1 = points(name, 2, 5, 4, dtype=torch.float32)
    options = {"manifold": WITH_CUSTOM[name][0], "path": PATHS[path][0]}
    for t in (torch.rand(5), torch.rand(5, 4), 0.3):
        exact = exact_point(name, x0, x1, torch.as_tensor(t), path)
        batch = fm.sample_path(x1, x0=x0, t=t, **options)
        for found in (
            fm.interpolate_with_target(x0, x1, t, **options),
            (batch.x_t, batch.target()),
        ):
            assert gap(name, found[0], exact[0]) < 3e-5
            assert_near(found[1], exact[1], 3e-5)
        assert batch.t.shape == (t.shape if torch.is_tensor(t) else (5,))


@pytest.mark.parametrize("name", SPACES)
def test_a_learned_schedule_gets_its_gradient(name):
    x0, x1 = points(name, 2, 4)

    def targets(power):
        path = fm.CustomPath(lambda t: t**power, lambda t: 1 - t**power)
        return fm.interpolate_with_target(x0, x1, 0.4, path=path, manifold=SPACES[name][0])

    assert torch.autograd.gradcheck(targets, torch.tensor(1.5).double().requires_grad_())


@pytest.mark.parametrize("name", SPACES)
def test_the_drawn_source_is_the_one_shown_and_shards_agree(backend, name):
    manifold, x1 = SPACES[name][0], points(name, 6, 7, dtype=torch.float32)
    batch = fm.sample_path(x1, manifold=manifold)
    assert gap(name, batch.x_t, exact_point(name, batch.x0, x1, batch.t)[0]) < 2e-5
    assert not torch.equal(batch.x0, fm.sample_path(x1, manifold=manifold).x0)
    whole = fm.interpolate(fm.noise_like(x1, seed=3), x1, 0.0, manifold=manifold)
    offset = (2, *[0] * (x1.ndim - 1))
    part = fm.noise_like(x1[2:], seed=3, full_shape=x1.shape, offset=offset)
    assert gap(name, fm.interpolate(part, x1[2:], 0.0, manifold=manifold), whole[2:]) < 1e-5


@pytest.mark.parametrize("predict", ["velocity", "data"])
@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_losses_with_weights_masks_and_their_gradients(name, predict):
    manifold, (x0, x1), t = WITH_CUSTOM[name][0], points(name, 2, 5, 4), torch.rand(5).double()
    x_t, velocity = exact_point(name, x0, x1, t, "polynomial")
    batch = fm.sample_path(
        x1, x0=x0, t=t, path=fm.Polynomial(2), predict=predict, manifold=manifold
    )
    assert_near(batch.target(), velocity if predict == "velocity" else x1, 1e-6)
    pred = (batch.target() + 0.3 * torch.randn_like(batch.target())).requires_grad_()
    weight, mask, rate = torch.rand(5), torch.rand(5, 4) < 0.7, lead(2 * t / (1 - t * t), velocity)
    if predict == "velocity":
        error = manifold.project_tangent(x_t, pred) - velocity
    else:
        error = rate * manifold.log(x_t, manifold.project(pred)) - velocity
    hidden = pred.where(lead(mask, pred).bool(), torch.nan)
    for space, gain in (("velocity", 1), ("data", 1 / rate)):
        each = manifold.inner(x_t, gain * error, gain * error) * weight[:, None] * mask
        exact = each.sum() / (mask.sum() * error.shape[-1])
        found = batch.loss(hidden, space=space, weight=weight, mask=mask)
        assert_near(found, exact, 1e-6)
        assert_near(
            *[torch.autograd.grad(x, pred, retain_graph=True)[0] for x in (found, exact)], 1e-5
        )
    assert batch.loss(pred, reduction="sample", weight=fm.CosMapWeighting()).shape == (5,)
    assert batch.loss(batch.target()) < 1e-20


@pytest.mark.parametrize("name", SPACES)
def test_half_precision_keeps_the_target_unrounded(backend, name):
    manifold, (x0, x1), t = (
        SPACES[name][0],
        points(name, 2, 30, dtype=torch.bfloat16),
        torch.rand(30),
    )
    batch = fm.sample_path(x1, x0=x0, t=t, manifold=manifold)
    x_t, velocity = fm.interpolate_with_target(x0.double(), x1.double(), t, manifold=manifold)
    assert batch.x_t.dtype == torch.bfloat16
    assert gap(name, batch.x_t, x_t) < 0.04
    pred = velocity.bfloat16().requires_grad_()
    exact = (manifold.project_tangent(x_t, pred.double()) - velocity).square().mean()
    assert_near(batch.loss(pred), exact, 2e-3)
    assert torch.autograd.grad(batch.loss(pred), pred)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_exact_transport_is_by_geodesic_distance(name):
    manifold, (x0, x1) = WITH_CUSTOM[name][0], points(name, 2, 5, 2)
    labels, orders = (
        torch.tensor([0, 1, 0, 1, 0]),
        torch.tensor([*itertools.permutations(range(5))]),
    )
    totals = manifold.distance(x0[orders], x1).square().sum((1, 2))
    assert torch.equal(
        fm.sample_path(x1, x0=x0, coupling="ot", manifold=manifold).x0, x0[orders[totals.argmin()]]
    )
    within = orders[totals.where((labels[orders] == labels).all(1), torch.inf).argmin()]
    assert torch.equal(
        fm.sample_path(x1, x0=x0, coupling=fm.ExactOT(labels), manifold=manifold).x0, x0[within]
    )
    both = fm.ot_permutation(
        torch.stack([x0, x1]), torch.stack([x1, x1]), batched=True, manifold=manifold
    )
    assert both.tolist() == [orders[totals.argmin()].tolist(), [*range(5)]]


@pytest.mark.parametrize("name", ["sphere", "rotations"])
def test_a_step_compiles_whole(name):
    manifold, (x0, x1), t = SPACES[name][0], points(name, 2, 6), torch.rand(6)
    weight = torch.randn(3).double().requires_grad_()

    def step(x0):
        batch = fm.sample_path(x1, x0=x0, t=t, manifold=manifold)
        return batch.loss(batch.x_t.flatten(1)[:, :3] * weight)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*[torch.autograd.grad(f(x0), weight) for f in (step, compiled)])
    assert compiled(None) != compiled(None)


def test_bad_input_and_edits():
    sphere, x = SPACES["sphere"][0], points("sphere", 3)
    for options, message in (
        ({"path": fm.Cosine()}, "convex"),
        ({"path": fm.ConstantNoise(0.1)}, "convex"),
        ({"predict": "noise"}, "on a manifold, predict"),
        ({"t": torch.rand(3, 3)}, "varies within a point"),
        ({"coupling": fm.EntropicOT(0.1)}, "Euclidean"),
        ({"manifold": "sphere"}, "manifold must be"),
        ({"manifold": SPACES["rotations"][0]}, "add a batch axis"),
        ({"manifold": WITH_CUSTOM["hyperboloid"][0]}, "x0 is needed"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            fm.sample_path(x, **{"manifold": sphere} | options)
    batch = fm.sample_path(x, manifold=sphere)
    with pytest.raises(ValueError, match="pred has shape"):
        batch.loss(x[:2])
    batch.x_t.neg_()
    with pytest.raises(RuntimeError, match="modified in place"):
        batch.loss(x)


@pytest.mark.parametrize("name", SPACES)
def test_an_end_point_is_learned_from_zero_and_by_a_copy(name):
    manifold, x1 = SPACES[name][0], points(name, 8, dtype=torch.float32)
    batch = deepcopy(fm.sample_path(x1, x0=x1, predict="data", manifold=manifold))
    pred = torch.zeros_like(x1, requires_grad=True)
    optimizer = torch.optim.Adam([pred], 0.1)
    for _ in range(80):
        optimizer.zero_grad()
        batch.loss(pred).backward()
        optimizer.step()
    assert batch.loss(pred) < 0.02
