import math

import pytest
import torch

import fmkernels as fm
from fmkernels.sampling.diffusion import SIT_FORMS
from tests.helpers import KINDS, PATHS, Mixture, assert_near, assert_same_distribution


def assert_marginal(x, mixture, t):
    for axis in range(2):
        assert_same_distribution(x[:, axis], mixture.draw(20_000, t)[:, axis])


@pytest.mark.parametrize("method", ["euler", "heun"])
@pytest.mark.parametrize("diffusion", [0.5, 1.5, lambda t: (2 - 2 * t).sqrt(), *SIT_FORMS])
def test_marginals_along_the_way(method, diffusion):
    mixture, steps = Mixture(), 120 if method == "euler" else 40
    options = {"steps": steps, "method": method, "diffusion": diffusion, "trajectory": True}
    states = fm.sample(mixture.model(), torch.randn(6000, 2), **options)
    for fraction in (0.5, 0.75, 1.0):
        assert_marginal(states[int(fraction * steps)], mixture, fraction)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.sampled(3)
def test_every_path_and_prediction_in_both_directions(name, predict):
    mixture = Mixture(name)
    times = fm.UniformGrid().times(40, path=mixture.path)
    for grid in (times, times[::-1]):
        options = {"method": "heun", "diffusion": 1.0, "path": mixture.path, "predict": predict}
        result = fm.sample(
            mixture.model(predict), mixture.draw(2000, grid[0]), times=grid, **options
        )
        assert_marginal(result, mixture, grid[-1])


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2)])
def test_weak_order(method, order):
    """The field is linear, so runs with one seed differ by the mean's response to the start."""
    gaussian, x0 = Mixture(means=((0.0, 0.0),)), torch.tensor([[1.0, 1.0]], dtype=torch.float64)

    def response(steps):
        times = torch.linspace(0, 0.9, steps + 1, dtype=torch.float64)
        options = {"times": times, "method": method, "diffusion": 1.0, "seed": 0}
        return (
            fm.sample(gaussian.model(), x0, **options)
            - fm.sample(gaussian.model(), 0 * x0, **options)
        )[0, 0]

    t = torch.linspace(0, 0.9, 100_001, dtype=torch.float64)
    exact = gaussian.variance(t[-1]).sqrt() * torch.trapezoid(-0.5 / gaussian.variance(t), t).exp()
    assert math.log2((response(40) - exact) / (response(80) - exact)) == pytest.approx(
        order, abs=0.2
    )


def test_seeds_repeat_and_every_step_has_its_own_noise(backend):
    def run(**options):
        zeros = torch.zeros(2, 200)
        return fm.langevin(
            torch.zeros_like, zeros, steps=3, dt=1, diffusion=1, trajectory=True, **options
        )

    stream = fm.noise_like(torch.zeros(3, 2, 200), seed=5).materialize()
    assert_near(run(seed=5).diff(dim=0), stream)
    assert torch.equal(*[run(generator=torch.Generator().manual_seed(1)) for _ in range(2)])
    assert not torch.equal(run(), run())


@pytest.mark.parametrize("dt", [0.1, -0.1])
def test_sde_step(backend, dt):
    x, u, t = torch.randn(3, 8), torch.randn(3, 8), torch.tensor([0.2, 0.5, 0.7])
    noise, s = fm.noise_like(x), t[:, None].double()
    score = (s * u - x) / (1 - s)
    exact = x + u * dt + 0.32 * score * abs(dt) + 0.8 * math.sqrt(abs(dt)) * noise.materialize()
    assert_near(fm.sde_step(x, u, t, dt, diffusion=0.8, noise=noise), exact)
    assert_near(
        fm.sde_step(x, score.float(), t, dt, diffusion=0, predict="score"), x + u * dt, 1e-5
    )


def test_the_sampler_takes_those_steps_and_can_leave_out_the_last_noise():
    x0, model, options = torch.randn(3, 2), Mixture().model(), {"diffusion": "sigma"}
    half = fm.sde_step(x0, model(x0, 0.0), 0.0, 0.5, noise=fm.noise_like(x0, seed=1), **options)
    end = fm.sde_step(half, model(half, 0.5), 0.5, 0.5, noise=torch.zeros(3, 2), **options)
    assert_near(fm.sample(model, x0, steps=2, seed=1, denoise_last=True, **options), end)


def test_a_diffusion_with_its_own_pole_gives_a_finite_first_step():
    result = fm.sample(
        Mixture().model(), torch.randn(3000, 2), diffusion=lambda t: ((1 - t) / t).sqrt()
    )
    assert_marginal(result, Mixture(), 1.0)


def test_langevin_reaches_its_stationary_law():
    gaussian = Mixture(means=((1.0, -2.0),))
    x = fm.langevin(
        lambda x: gaussian.field(x, 1.0, "score"), torch.zeros(5000, 2), steps=300, dt=0.01
    )
    assert_marginal(x, gaussian, 1.0)


def test_langevin_step(backend):
    x, score, noise = torch.randn(3, 4, 5)
    assert_near(fm.langevin_step(x, score, 0.02, noise=noise), x + 0.02 * score + 0.2 * noise)


def test_a_diffusion_that_starts_at_zero_gets_its_gradient():
    x0, gain = torch.randn(4, 3, dtype=torch.float64), torch.tensor(0.5, dtype=torch.float64)

    def run(gain):
        options = {"steps": 4, "seed": 0, "differentiable": True}
        return fm.sample(lambda x, t: x.sin(), x0, diffusion=lambda t: gain * t, **options)

    assert torch.autograd.gradcheck(run, gain.requires_grad_())
