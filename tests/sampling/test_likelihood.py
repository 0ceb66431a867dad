import pytest
import torch

import fmkernels as fm
from tests.helpers import KINDS, Mixture, assert_near


@pytest.mark.parametrize("name", ["linear", "cosine", "reversed", "linear_vp"])
@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_mixtures_likelihood(name, predict, method):
    mixture = Mixture(name)
    data_end = fm.UniformGrid().times(1, path=mixture.path)[-1]
    x1 = mixture.draw(5, data_end)
    options = {"method": method, "exact": True, "path": mixture.path, "predict": predict}
    result = fm.log_likelihood(
        mixture.model(predict), x1, steps=30 if method == "rk4" else None, **options
    )
    assert not result.requires_grad
    assert (result - mixture.log_density(x1, data_end)).abs().max() < (
        1e-3 if predict == "velocity" else 2e-2
    )


def test_hutchinsons_estimate_is_unbiased():
    mixture = Mixture()
    x1 = torch.tensor([[0.3, 0.1]]).expand(4000, 2)
    estimates = fm.log_likelihood(mixture.model(), x1, steps=20, method="rk4", probes=2)
    assert estimates.std() > 0.1
    assert (
        abs(estimates.mean() - mixture.log_density(x1[:1], 1.0)) < 4 * estimates.std() / 4000**0.5
    )


@pytest.mark.parametrize("shape", [(3,), (3, 2, 4, 5), (0, 2)])
@pytest.mark.parametrize("exact", [False, True])
def test_any_shape_in_inference_mode(backend, shape, exact):
    """dx/dt = 0.3 x scales a standard normal by exp(0.3), and its Jacobian is diagonal."""
    with torch.inference_mode():
        x1 = torch.randn(shape)
        result = fm.log_likelihood(lambda x, t: 0.3 * x, x1, steps=2, method="rk4", exact=exact)
    expected = torch.distributions.Normal(0, torch.tensor(0.3).exp(), validate_args=False).log_prob(
        x1
    )
    torch.testing.assert_close(result, expected[..., None].flatten(1).sum(1), rtol=1e-5, atol=1e-4)


def test_a_constant_field_and_the_callers_source():
    x1 = torch.randn(4, 2).bfloat16()
    result = fm.log_likelihood(
        lambda x, t: torch.ones_like(x), x1, source_log_density=lambda x: -x.abs().sum(1)
    )
    assert_near(result, -(x1.double() - 1).abs().sum(1), 1e-5)


@pytest.mark.parametrize("exact", [False, True])
def test_gradients_on_request(exact):
    def run(x1, matrix):
        options = {"steps": 2, "exact": exact, "seed": 0, "differentiable": True}
        return fm.log_likelihood(lambda x, t: (x @ matrix).tanh(), x1, **options)

    inputs = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(run, inputs)


@pytest.mark.parametrize(("scale", "allowed"), [(0.02, 0.046), (0.002, 0.1), (3.0, 0.046)])
def test_the_default_holds_the_log_density_of_sharp_data_in_many_dimensions(scale, allowed):
    def model(x, t):
        return x * ((t * scale**2 - (1 - t)) / ((t * scale) ** 2 + (1 - t) ** 2))[:, None]

    x1 = scale * torch.randn(4, 3072)
    exact = torch.distributions.Normal(0, scale).log_prob(x1.double()).sum(1)
    assert (fm.log_likelihood(model, x1) - exact).abs().max() < allowed


@pytest.mark.parametrize(
    "path", [fm.ConstantNoise(1.0), fm.ConstantNoise(0.5).reversed(), fm.BrownianBridge(1.0)]
)
def test_the_source_is_the_paths_own(path):
    field, x1 = fm.MarginalField(torch.ones(1, 2), bandwidth=0.5, path=path), torch.randn(3, 2)
    exact = field.log_density(x1, path.noise_level(0.0))
    assert (fm.log_likelihood(field, x1, path=path, exact=True) - exact).abs().max() < 1e-3


@pytest.mark.parametrize("steps", [None, 20])
def test_func_grad_gives_the_score(steps):
    def log_density(x1):
        return fm.log_likelihood(lambda x, t: 0.3 * x, x1, steps=steps).sum()

    x1 = torch.randn(3, 2)
    assert_near(torch.func.grad(log_density)(x1), -x1 * torch.tensor(-0.6).exp(), 1e-3)
