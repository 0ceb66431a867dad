"""dopri5: its accuracy for each sample, and the model calls that it spends."""

import math

import pytest
import torch

import fmkernels as fm
from tests.helpers import assert_near


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *arguments, **options):
        self.calls += 1
        return self.function(*arguments, **options)


@pytest.mark.parametrize("first_step", [None, 0.05, 1.0])
def test_an_attempt_that_overflows_is_rejected(first_step):
    x0 = torch.tensor([15.0])
    result = fm.sample(lambda x, t: -(x**3), x0, method="dopri5", first_step=first_step)
    assert result.item() == pytest.approx(15 / math.sqrt(451), abs=3e-5)


@pytest.mark.parametrize("callback", [None, lambda *_: None, lambda step, t, x: x.clone()])
@pytest.mark.parametrize("inference", [False, True])
def test_output_times_and_an_idle_callback_cost_no_call(backend, callback, inference):
    model, options = Counted(lambda x, t: -x), {"method": "dopri5", "trajectory": True}
    with torch.inference_mode(inference):
        states = fm.sample(model, torch.ones(1), steps=99, callback=callback, **options)
    assert model.calls == 26
    assert_near(states[:, 0], torch.linspace(0, -1, 100).exp(), 2e-5)


def test_the_interpolant_is_of_fourth_order():
    errors = []
    for size in (0.2, 0.1):
        x0, options = torch.ones(1, dtype=torch.float64), {"atol": 1.0, "first_step": 1.0}
        times = [0, 0.3 * size, size]
        states = fm.sample(
            lambda x, t: x * x, x0, times=times, method="dopri5", trajectory=True, **options
        )
        errors.append(abs(states[1].item() - 1 / (1 - times[1])))
    assert math.log2(errors[0] / errors[1]) > 4.7


@pytest.mark.parametrize("inference", [False, True])
def test_an_edit_between_steps_restarts_from_the_output_time(inference):
    def triple(step, t, x):
        x.numpy()[:] *= 3 if step == 4 else 1

    with torch.inference_mode(inference):
        result = fm.sample(
            lambda x, t: x, torch.ones(2), steps=10, method="dopri5", callback=triple
        )
    assert_near(result, torch.full((2,), 3 * math.e), 3e-5)


def test_one_hard_sample_is_as_exact_as_alone():
    def solve(count):
        rate = torch.zeros(count, 1)
        rate[0] = 20
        return fm.sample(lambda x, t: (rate * t[:, None]).cos(), 0 * rate, method="dopri5")[0]

    assert torch.equal(solve(100_000), solve(1))
    assert solve(100_000).item() == pytest.approx(math.sin(20) / 20, abs=3e-5)


def test_gradients_reach_the_output_times():
    def run(x0, times):
        options = {"rtol": 1e-10, "atol": 1e-10, "differentiable": True, "trajectory": True}
        return fm.sample(
            lambda x, t: (x + t[:, None]).sin(), x0, times=times, method="dopri5", **options
        )

    inputs = torch.randn(2, 2), torch.tensor([0.1, 0.4, 0.9])
    assert torch.autograd.gradcheck(
        run, [x.double().requires_grad_() for x in inputs], fast_mode=True
    )


def test_a_relative_tolerance_alone():
    result = fm.sample(lambda x, t: -x, torch.tensor([[1e-9], [0.0]]), method="dopri5", atol=0)
    assert_near(result, torch.tensor([[1e-9 / math.e], [0.0]]), 3e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_drop_in_spends_no_more_calls_than_its_original(seed):
    theirs = pytest.importorskip("flow_matching.solver")
    from fmkernels.integrations import flow_matching as ours

    torch.manual_seed(seed)
    field = fm.MarginalField(2 * torch.randn(20, 2), bandwidth=(0.5, 0.2)[seed % 2])
    x0, grid = torch.randn(64, 2), torch.linspace(0, 1, 250)
    options = {"method": "dopri5", "time_grid": grid, "return_intermediates": True}

    def solve(library, **tolerances):
        model = Counted(lambda x, t: field(x, t))
        return library.ODESolver(model).sample(x0, None, **options, **tolerances), model.calls

    exact = fm.sample(field, x0.double(), times=grid, method="rk4", trajectory=True)
    (mine, my_calls), (original, its_calls) = (
        solve(library, atol=1e-6, rtol=(1e-3, 1e-5)[seed // 2]) for library in (ours, theirs)
    )
    assert my_calls <= 1.1 * its_calls
    assert (mine - exact).norm() < 2 * (original - exact).norm()
