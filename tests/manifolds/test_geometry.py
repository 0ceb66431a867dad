import math

import pytest
import torch

import fmkernels as fm
from fmkernels.manifolds import SO3, Sphere, Torus
from tests.helpers import DTYPES, assert_near, assert_same_distribution
from tests.manifolds.spaces import SPACES, WITH_CUSTOM, gap, hat, points

ANGLES = [0, 1e-7, 1e-4, 0.19, 0.21, 1.0, 2.0, math.pi - 1e-3, math.pi - 1e-6, math.pi]


def directions(name, x):
    if name == "torus":
        return torch.eye(2).to(x)[torch.randint(2, x.shape[:1])]
    u = torch.randn_like(x[..., 0] if name == "rotations" else x)
    u = SPACES[name][0].project_tangent(x, u)
    return u / u.norm(dim=-1, keepdim=True)


def exact_exp(name, x, u):
    if name == "sphere":
        angle = u.norm(dim=-1, keepdim=True)
        return angle.cos() * x + torch.sinc(angle / math.pi) * u
    return x + u if name == "torus" else x @ torch.linalg.matrix_exp(hat(u))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPACES)
def test_exp_log_and_distance_at_every_angle(backend, name, dtype):
    manifold, angles = SPACES[name][0], torch.tensor(ANGLES, dtype=torch.float64).repeat(6)
    x = points(name, len(angles))
    u = angles[:, None] * directions(name, x)
    y, error = exact_exp(name, x, u), torch.finfo(dtype).eps * (8 if dtype.itemsize == 2 else 25)
    x_, y_ = x.to(dtype), y.to(dtype)
    assert gap(name, manifold.exp(x_, u.to(dtype)), y) < error
    assert (manifold.distance(x_, y_) - angles).abs().max() < error
    found = manifold.log(x_, y_)
    assert found.dtype == dtype
    assert (found - u)[angles < 3].abs().max() < 2 * error
    assert gap(name, exact_exp(name, x, found.double()), y) < 2 * error
    assert not manifold.distance(x_, x_).any()


@pytest.mark.parametrize("dims", [2, 3, 4, 17, 300])
def test_antipodes_of_any_sphere(backend, dims):
    x = torch.cat(
        [torch.eye(dims)[:3], -torch.eye(dims)[:2], Sphere().project(torch.randn(9, dims))]
    )
    u = Sphere().log(x, -x)
    assert_near(u.norm(dim=1), torch.full((len(x),), math.pi))
    assert (u * x).sum(1).abs().max() < 2e-6
    assert_near(Sphere().exp(x, u), -x)


def test_rotations_agree_with_scipy(instruction_set):
    rotation = pytest.importorskip("scipy.spatial.transform").Rotation
    x, y = points("rotations", 2, 200)
    y[:3] = x[:3] @ (2 * torch.eye(3).diag_embed() - torch.eye(3)).double()
    turn = rotation.from_matrix((x.mT @ y).numpy())
    assert_near(SO3().distance(x, y), torch.tensor(turn.magnitude()), 1e-14)
    assert_near(SO3().log(x, y)[3:], torch.tensor(turn.as_rotvec())[3:], 1e-13)
    assert_near(SO3().log(x.float().mT.contiguous().mT, y.float())[3:], SO3().log(x, y)[3:])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_projections_of_anything(backend, scale):
    m = torch.randn(40, 3, 3)
    left, values, right = torch.linalg.svd(m.double())
    sign = torch.det(left @ right)
    left[:, :, 2] *= sign[:, None]
    clear = values[:, 1] + sign * values[:, 2] > 0.05
    assert_near(SO3().project(scale * m)[clear], (left @ right)[clear], 5e-5)
    assert_near(Sphere().project(scale * m), m / m.norm(dim=-1, keepdim=True))
    assert_near(SO3().project(0 * m), torch.eye(3).expand(40, 3, 3))
    assert_near(Sphere().project(0 * m).norm(dim=-1), torch.ones(40, 3))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_seam_of_the_torus(backend, dtype):
    x = torch.tensor(
        [-1e-9, -1e-7, 0, math.tau, math.tau - 1e-7, -math.tau, 20], dtype=torch.float64
    )
    found = Torus().project(x.to(dtype)).double()
    assert ((found >= 0) & (found < math.tau)).all()
    assert gap("torus", found, x.to(dtype)) < 16 * torch.finfo(dtype).eps
    ends = torch.tensor([[0.125], [6.25]], dtype=dtype)
    assert Torus().log(*ends).item() == pytest.approx(
        6.125 - math.tau, rel=5 * torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("name", WITH_CUSTOM)
def test_gradients_are_right_and_finite_at_the_hard_points(name):
    manifold, (x, y) = WITH_CUSTOM[name][0], points(name, 2, 3).requires_grad_()
    t = torch.rand(3).double().requires_grad_()

    def everything(x, y, t):
        x, y = manifold.project(x), manifold.project(y)
        return *fm.interpolate_with_target(x, y, t, manifold=manifold), manifold.distance(x, y)

    assert torch.autograd.gradcheck(everything, (x, y, t), fast_mode=True, check_forward_ad=True)
    if name in SPACES:
        assert torch.autograd.gradcheck(
            lambda *inputs: everything(*inputs)[:2],
            (x, x.detach().clone().requires_grad_(), t),
            fast_mode=True,
        )
        opposite = exact_exp(name, x, math.pi * directions(name, x)).detach()
        for dtype in (torch.float32, torch.float64):
            for other in (x.detach(), opposite, -x.detach() if name == "sphere" else opposite):
                inputs = [z.detach().to(dtype).requires_grad_() for z in (x, other, t)]
                total = sum(z.sin().sum() for z in everything(*inputs))
                assert all(g.isfinite().all() for g in torch.autograd.grad(total, inputs))


def test_uniform_laws():
    count, uniform = 20_000, torch.rand(20_000)
    assert_same_distribution(points("sphere", count)[:, 2], 2 * uniform - 1)
    assert_same_distribution(points("torus", count)[:, 1], math.tau * uniform)
    rotations = points("rotations", count)
    angle = SO3().distance(rotations, rotations[0])
    assert_same_distribution((angle - angle.sin()) / math.pi, uniform)
    assert_same_distribution(rotations[:, 0, 1], 2 * uniform - 1)


def test_shapes_broadcast_or_are_refused(backend):
    x = points("rotations", 4, dtype=torch.float32)
    assert SO3().distance(x[:, None], x).shape == (4, 4)
    assert SO3().exp(x[0], torch.ones(0, 3)).shape == (0, 3, 3)
    for call, message in (
        (lambda: SO3().exp(x, x[:2]), "u has shape"),
        (lambda: SO3().log(x[:, 0], x), r"x must be \[..., 3, 3\]"),
        (lambda: Sphere().project(x[..., :1]), "last axis of 2 or more"),
        (lambda: Sphere().log(x, x[..., :2]), "y has shape"),
        (lambda: Torus().exp(x, None), "u must be a tensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("name", "factor"), [("sphere", 1.5), ("sphere", 0), ("rotations", -1), ("hyperboloid", -1)]
)
def test_a_point_far_off_the_manifold_is_named(back_end, name, factor):
    manifold, good = WITH_CUSTOM[name][0], points(name, 70, dtype=torch.float32)
    bad = good.clone()
    bad[69] *= factor
    options = {"manifold": manifold}
    calls = [
        ("x1", lambda: fm.sample_path(bad, x0=good, **options)),
        ("x0", lambda: fm.interpolate(bad, good, 0.5, **options)),
        ("x0", lambda: fm.sample(lambda x, t: pytest.fail("called"), bad, **options)),
        ("x1", lambda: fm.ot_permutation(good, bad, **options)),
    ]
    for argument, call in calls:
        with fm.use_backend(back_end), pytest.raises(ValueError, match=f"^{argument} has a point"):
            call()


def test_the_gradient_of_the_nearest_rotation_keeps_its_digits():
    m, weights = points("rotations", 50) + 0.1 * torch.randn(50, 3, 3), torch.randn(50, 3, 3)
    left, _, right = torch.linalg.svd(m.requires_grad_())
    found, exact = [
        torch.autograd.grad((x * weights).sum(), m)[0]
        for x in (SO3().project(m.float()), left @ right)
    ]
    assert_near(found, exact, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_tiles_of_strided_tangents(instruction_set, dtype):
    """Long rows of a whole tile are read where they lie."""
    sphere, rotations = fm.manifolds.Sphere(), fm.manifolds.SO3()
    for manifold, shape in [(rotations, (3, 3)), *[(sphere, (n,)) for n in (2, 3, 5, 16, 37)]]:
        x = manifold.uniform_like(torch.empty(32, *shape, dtype=dtype))
        sliced = torch.randn(32, 2 * shape[-1], dtype=dtype)[:, shape[-1] :]
        for u in (sliced, sliced[0].clone().expand_as(sliced)):
            assert torch.equal(manifold.exp(x, u), manifold.exp(x, u.contiguous()))
