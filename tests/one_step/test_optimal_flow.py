import pytest
import torch
from torch.linalg import vecdot

import fmkernels as fm
from tests.helpers import assert_near


def quadratic(dims, condition):
    basis = torch.linalg.qr(torch.randn(dims, dims).double())[0]
    return (basis * condition ** torch.linspace(-0.5, 0.5, dims) @ basis.T).requires_grad_()


@pytest.mark.parametrize(
    ("dims", "condition", "scale"), [(1, 9, 1), (3, 1e3, 1e-3), (40, 100, 1e3)]
)
def test_the_closed_form_of_a_quadratic_with_its_gradients(dims, condition, scale):
    matrix = quadratic(dims, condition)
    x0, x1 = (scale * torch.randn(2, 30, dims).double()).requires_grad_()
    loss = fm.optimal_flow_loss(lambda x: 0.5 * vecdot(x @ matrix, x), x0, x1, tolerance=1e-8)
    exact = (
        vecdot(x0 @ matrix, x0) + vecdot(x1 @ matrix.inverse(), x1) - 2 * vecdot(x0, x1)
    ).mean()
    assert_near(loss, exact, 1e-9)
    for found, expected in zip(*[torch.autograd.grad(x, [matrix, x0, x1]) for x in (loss, exact)]):
        assert_near(found, expected, 1e-5)


def test_it_is_the_flow_matching_loss_over_all_times():
    matrix, (x0, x1) = quadratic(3, 10).detach(), torch.randn(2, 5, 3).double()
    t = (torch.arange(2000).double()[:, None, None] + 0.5) / 2000
    start = torch.linalg.solve(
        (1 - t) * torch.eye(3) + t * matrix, torch.lerp(x0, x1, t), left=False
    )
    exact = (start @ matrix - start - (x1 - x0)).square().sum(2).mean(0)
    found = fm.optimal_flow_loss(lambda x: 0.5 * vecdot(x @ matrix, x), x0, x1, reduction="sample")
    assert_near(found, exact, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_steep_potential_on_images_under_any_mode(dtype):
    x1 = (20 * torch.randn(8, 2, 3, 3)).to(dtype)
    x0, y = fm.noise_like(x1), x1.double()
    x = x0.materialize(torch.float64)
    exact = 2 * (x.cosh() + y * y.asinh() - y.asinh().cosh() - x * y).sum()
    with torch.inference_mode(), torch.autocast("cpu"):
        found = fm.optimal_flow_loss(lambda x: x.cosh().sum((1, 2, 3)), x0, x1, reduction="sum")
    assert_near(found, exact, 1e-4)
    assert fm.optimal_flow_loss(lambda x: x.square().sum((1, 2, 3)), x1[:0], x1[:0]) == 0


@pytest.mark.parametrize(
    ("potential", "error", "message"),
    [
        (lambda x: -x.square().sum(1), ValueError, "not convex"),
        (lambda x: torch.nn.functional.softplus(x).sum(1), RuntimeError, "has not converged"),
        (lambda x: x.square(), ValueError, r"must return \[9\]"),
        (lambda x: x.log().sum(1), ValueError, "not finite"),
        (lambda x: x.detach().sum(1), ValueError, "differentiable"),
    ],
)
def test_a_potential_without_a_conjugate_raises(potential, error, message):
    with pytest.raises(error, match=message):
        fm.optimal_flow_loss(potential, *torch.randn(2, 9, 3))
