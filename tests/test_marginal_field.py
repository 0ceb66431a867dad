import math

import pytest
import torch

import fmkernels as fm
from fmkernels.bench.timing import memory_use
from tests.helpers import KINDS, PATHS, Mixture, assert_near


def exact_velocity(data, x, t):
    """On the linear path, from direct differences in float64."""
    data, x, t = data.double(), x.double(), t.double()[:, None]
    logits = -0.5 * (x[:, None] - t[:, None] * data).square().sum(2) / (1 - t) ** 2
    return (logits.softmax(1)[..., None] * (data - x[:, None])).sum(1) / (1 - t)


def queries(data, t):
    points = data[torch.randint(len(data), t.shape)]
    return torch.lerp(torch.randn_like(points), points, t[:, None].to(data.dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PATHS)
def test_a_mixtures_closed_form(backend, name, kind):
    mixture = Mixture(name)
    field = fm.MarginalField(mixture.means, path=mixture.path, predict=kind, bandwidth=mixture.std)
    x, t = (
        torch.randn(6, 2, dtype=torch.float64),
        torch.tensor([0, 0.1, 0.5, 0.7, 0.99, 1]).double(),
    )
    assert_near(field(x, t), mixture.field(x, t, kind), 1e-7)
    assert_near(field.log_density(x, t), mixture.log_density(x, t), 1e-10)


DATA = {
    "normal": lambda z: z,
    "far from the origin": lambda z: z + 1e4,
    "far clusters": lambda z: z + 300.0 * (torch.arange(len(z)) % 2)[:, None],
    "near duplicates": lambda z: z[torch.arange(len(z)) // 3] + 1e-3 * z,
    "one point": lambda z: z[:1],
}


def check_accuracy(name, dims, count=700):
    data = DATA[name](torch.randn(count, dims))
    field = fm.MarginalField(data)
    t = torch.tensor([0, 1e-3, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999]).repeat(2)
    x = queries(data, t)
    exact = exact_velocity(data, x, t)
    error = (field(x, t) - exact).norm(dim=1) / (exact.norm(dim=1) + 1)
    assert error.max() < (2e-5 if dims <= 8 else 2e-4)


@pytest.mark.parametrize("dims", [1, 2, 8, 9, 100])
@pytest.mark.parametrize("name", DATA)
def test_accuracy_at_both_ends_and_far_from_the_origin(backend, name, dims):
    check_accuracy(name, dims, 300)


@pytest.mark.parametrize("dims", range(1, 9))
def test_every_kernel(instruction_set, dims):
    check_accuracy("normal", dims, 1100 + dims)
    data = torch.randn(531, dims, dtype=torch.float64)
    t = torch.rand(300, dtype=torch.float64)
    x = queries(data, t)
    assert_near(fm.MarginalField(data)(x, t), exact_velocity(data, x, t), 1e-12)


@pytest.mark.parametrize("shape", [(2,), (3, 4)])
def test_sampling_lands_on_the_data(backend, shape):
    data = torch.randn(5, *shape)
    field = fm.MarginalField(data)
    samples = fm.sample(field, torch.randn(8, *shape), steps=12)
    assert (samples[:, None] - data).flatten(2).norm(dim=2).amin(1).max() < 1e-4
    assert_near(fm.MarginalField(data, predict="data")(data + 1e-3, 1.0), data)
    assert field(data[:0], 0.5).shape == (0, *shape)
    assert field(data.bfloat16(), torch.ones(5)).isfinite().all()


@pytest.mark.parametrize("dims", [2, 12])
def test_gradients_and_likelihood(dims):
    data, x = torch.randn(3000, dims), torch.randn(600, dims, requires_grad=True)
    score = fm.MarginalField(data, predict="score", bandwidth=0.5, path=fm.BrownianBridge(0.3))
    (gradient,) = torch.autograd.grad(score.log_density(x, 0.6).sum(), x)
    assert_near(score(x.detach(), 0.6), gradient, 2e-5)
    assert_near(torch.func.grad(lambda x: score.log_density(x, 0.6).sum())(x), gradient)

    field = fm.MarginalField(data[:20], bandwidth=0.7)
    integrated = fm.log_likelihood(field, x[:4], steps=12, method="rk4", exact=True)
    assert_near(integrated, field.log_density(x[:4], 1.0), 1e-3)


@pytest.mark.parametrize("dims", [2, 16])
@pytest.mark.parametrize("gradient", [False, True])
def test_no_matrix_of_queries_by_data_is_held(dims, gradient):
    field, x = (
        fm.MarginalField(torch.randn(20_000, dims)),
        torch.randn(1024, dims, requires_grad=gradient),
    )
    peak, _ = memory_use(lambda: field(x, 0.5), x.device)
    assert peak < 20_000 * 1024


@pytest.mark.parametrize("dims", [2, 16])
def test_it_compiles_and_ignores_autocast(dims):
    field, x, t = fm.MarginalField(torch.randn(50, dims)), torch.randn(7, dims), torch.rand(7)
    expected = field(x, t)
    assert_near(torch.compile(field, fullgraph=True, backend="aot_eager")(x, t), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(field(x, t), expected)


def test_the_conditional_and_the_marginal_loss_have_one_expected_gradient():
    data, count = torch.randn(6, 2) * 2, 400_000
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    batch = fm.sample_path(data[torch.randint(6, (count,))])
    pred = model(torch.cat([batch.x_t, batch.t[:, None]], 1))
    losses = [
        batch.loss(pred),
        fm.regression_loss(pred, fm.MarginalField(data)(batch.x_t, batch.t)),
        fm.regression_loss(pred, fm.MarginalField(data[:4])(batch.x_t, batch.t)),
    ]
    conditional, marginal, wrong = (
        torch.nn.utils.parameters_to_vector(
            torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        )
        for loss in losses
    )
    assert losses[0] > losses[1] + 0.5
    assert (conditional - marginal).norm() < 0.01 * marginal.norm()
    assert (conditional - wrong).norm() > 0.1 * marginal.norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fm.MarginalField(x[:0]), "at least one point"),
        (lambda x: fm.MarginalField(x * math.inf), "data holds NaN"),
        (lambda x: fm.MarginalField(x, bandwidth=-1), "bandwidth"),
        (lambda x: fm.MarginalField(x)(x[:, :1], 0.5), r"x has shape \[4, 1\]"),
        (lambda x: fm.MarginalField(x)(x, x), "one time per query"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(4, 2))


@pytest.mark.parametrize("dims", [2, 20])
@pytest.mark.parametrize("t", [0.99, 0.9999, 1 - 1e-6])
@pytest.mark.parametrize("layout", ["tight", "far"])
def test_the_density_of_tight_or_distant_points_near_the_data_end(backend, dims, t, layout):
    data = torch.randn(60, dims)
    if layout == "tight":
        data = 100 * data[:3].repeat(20, 1) + 1e-3 * data
    else:
        data[:10] = 1e5 + 0.02 * data[:10]
    x = t * data[:20] + (1 - t) * torch.randn(20, dims)
    normal = torch.distributions.Normal(t * data.double(), 1 - t)
    exact = normal.log_prob(x.double()[:, None]).sum(2).logsumexp(1) - math.log(60)
    field = fm.MarginalField(data)
    torch.testing.assert_close(field.log_density(x, t), exact.float(), rtol=1e-4, atol=1e-4)
    batched = torch.vmap(lambda x: field.log_density(x, t))(x[None])[0]
    torch.testing.assert_close(batched, exact.float(), rtol=1e-4, atol=1e-4)
