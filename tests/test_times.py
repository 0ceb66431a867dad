import math

import pytest
import torch

import fmkernels as fm
from tests.helpers import KINDS, PATHS, assert_same_distribution

SAMPLERS = [fm.Uniform, fm.Stratified, fm.LogitNormal, fm.Mode, fm.Beta]
MANY = torch.zeros(50_000, 1, dtype=torch.bfloat16)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_shift_means_more_noise_on_a_path_and_on_its_reverse(sampler):
    level = sampler(levels=(0, 1))(MANY, path=fm.Linear().reversed())
    shifted = 3 * level / (1 + 2 * level)
    assert level.dtype == torch.float32
    assert_same_distribution(sampler(shift=3)(MANY, path=fm.Linear().reversed()), shifted)
    assert_same_distribution(sampler(shift=3)(MANY), 1 - shifted)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_generators_ranges_and_axes(sampler):
    draw = sampler(levels=(0.1, 0.4), axes=2)
    first, second = (
        draw(torch.zeros(30, 7, 2), generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert first.shape == (30, 7)
    assert 0.6 <= first.min() < first.max() <= 0.9
    assert draw(torch.zeros(0, 3)).shape == (0, 3)


def test_a_beta_whose_gamma_draws_would_underflow():
    t = fm.Beta(0.01, 0.01)(MANY)
    # The density in the middle is 0.02, so the middle tenth holds 0.2%.
    assert 0.001 < ((t - 0.5).abs() < 0.05).float().mean() < 0.003


def test_general_beta():
    expected = torch.distributions.Beta(0.7, 2.5).sample((50_000,))
    assert_same_distribution(1 - fm.Beta(0.7, 2.5, levels=(0, 1))(MANY), expected)


def test_stratified_times_fill_every_interval():
    t = fm.Stratified(levels=(0, 1))(torch.zeros(64))
    assert (t * 64).long().sort().values.tolist() == list(range(64))


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("predict", KINDS)
def test_default_times_stay_clear_of_poles(name, predict):
    x1 = torch.ones(1000, 2)
    # Most of these draws saturate the sigmoid.
    batch = fm.sample_path(x1, t=fm.LogitNormal(std=1e3), path=PATHS[name][0], predict=predict)
    assert 0 < batch.t.min() < batch.t.max() < 1
    for space in KINDS:
        assert batch.loss(x1, space=space, weight=fm.SD3Weighting()).isfinite()


def test_resolution_shift():
    assert fm.resolution_shift(256) == pytest.approx(math.exp(0.5))
    assert fm.resolution_shift(4096) == pytest.approx(math.exp(1.15))
