"""ODE solvers and the sampling loop."""

import math

import pytest
import torch

import fmkernels as fm
from fmkernels.bench.timing import memory_use
from tests.helpers import KINDS, PATHS, Mixture, assert_near, assert_rounded_once

ORDERS = {"euler": 1, "midpoint": 2, "heun": 2, "heun3": 3, "rk4": 4, "rk38": 4}
ORDERS |= {"dpmpp_2m": 2, "unipc": 3}
METHODS = [*ORDERS, "dopri5"]
ONE_MEAN = ((1.0, -0.5),)


def wavy(x, t):
    return (2 * x).sin() * (1 + t[:, None]) - 0.5 * x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_euler_step(backend, dtype):
    x, v, u = (torch.randn(3, 4, 9).to(dtype) for _ in range(3))
    dt = torch.rand(3, 4)
    assert_rounded_once(fm.euler_step(x, v.float(), -0.3), x.double() - 0.3 * v.double())
    guided = u.double() + 4.5 * (v.double() - u.double())
    result = fm.euler_step(x, v, dt, v_uncond=u, guidance=4.5)
    assert_rounded_once(result, x.double() + dt[..., None] * guided, 32)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("span", [(0.1, 0.9), (0.9, 0.1)])
def test_order_of_convergence(method, span):
    gaussian, x = Mixture(means=ONE_MEAN), torch.randn(8, 2, dtype=torch.float64)
    errors = []
    for steps in (64, 128):
        # Uneven steps, which multistep coefficients must account for.
        times = span[0] + (span[1] - span[0]) * torch.linspace(
            0, 1, steps + 1, dtype=torch.float64
        ).expm1() / math.expm1(1)
        result = fm.sample(gaussian.model(), x, times=times, method=method)
        errors.append((result - gaussian.flow(x, *span)).norm())
    assert math.log2(errors[0] / errors[1]) >= ORDERS[method] - 0.2
    assert math.log2(errors[0] / errors[1]) <= ORDERS[method] + 1.2


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.sampled(3)
def test_every_path_prediction_and_method_from_end_to_end_and_back(name, predict):
    gaussian, x = Mixture(name, ONE_MEAN), torch.randn(4, 2, dtype=torch.float64)
    options = {"path": gaussian.path, "predict": predict}

    def error(method, steps, direction):
        times = fm.UniformGrid().times(steps, path=gaussian.path)[::direction]
        result = fm.sample(gaussian.model(predict), x, times=times, method=method, **options)
        return (result - gaussian.flow(x, times[0], times[-1])).abs().max()

    for direction in (1, -1):
        assert error("dopri5", 1, direction) < 5e-3
        for method in ORDERS:
            # An error may change its sign near one of the coarse grids.
            coarse = max(error(method, steps, direction) for steps in (4, 8))
            assert error(method, 64, direction) < coarse / 3, method


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.sampled(2, "triton")
def test_back_ends_agree_with_float64(backend, method, dtype):
    x0 = torch.randn(3, 5).to(dtype)
    options = {
        "method": method,
        "predict": "data",
        "times": [0, 0.2, 0.5, 0.7],
        "rtol": 1e-3,
        "atol": 1e-3,
    }
    result = fm.sample(wavy, x0, **options)
    with fm.use_backend("reference"):
        assert_near(
            result,
            fm.sample(wavy, x0.double(), **options),
            1e-5 if dtype == torch.float32 else 5e-3,
        )
    assert result.dtype == dtype


def test_half_precision_does_not_drift(backend):
    x0, velocity = torch.randn(2, 64).bfloat16(), torch.randn(2, 64).bfloat16()

    def model(x, t):
        assert (x.dtype, t.dtype, t.shape) == (torch.bfloat16, torch.float32, (2,))
        return velocity

    result = fm.sample(model, x0, steps=250, grid=fm.UniformGrid(shift=3))
    assert_rounded_once(result, x0.double() + velocity, 100)


@pytest.mark.parametrize("method", ["euler", "dpmpp_2m", "unipc"])
def test_the_last_step_lands_on_a_data_prediction(method):
    data = torch.randn(3, 2)
    assert_near(
        fm.sample(lambda x, t: data, torch.randn(3, 2), predict="data", method=method), data
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_models_that_return_keep_or_reuse_tensors(method, dtype):
    x0 = torch.randn(3, 2).to(dtype)
    before, buffer, kept = x0.clone(), torch.empty_like(x0), []

    def keeps(x, t):
        kept.append((x, x.clone()))
        return x

    options = {"steps": 5, "method": method, "rtol": 1e-2}
    expected = fm.sample(lambda x, t: x.clone(), x0, **options)
    assert_near(fm.sample(keeps, x0, **options), expected, 1e-5 if dtype == torch.float32 else 1e-2)
    assert torch.equal(fm.sample(lambda x, t: buffer.copy_(x), x0, **options), expected)
    assert all(torch.equal(*pair) for pair in kept)
    assert torch.equal(x0, before)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4, 5)])
def test_any_shape_and_a_model_that_returns_zeros(method, shape):
    x0 = torch.randn(shape)
    x0 = x0.to(memory_format=torch.channels_last) if x0.ndim == 4 else x0
    result = fm.sample(lambda x, t: torch.zeros_like(x), x0, method=method, steps=1)
    torch.testing.assert_close(result, x0, check_stride=x0.numel() > 0)


@pytest.mark.parametrize("method", METHODS)
def test_memory_does_not_grow_with_the_steps(method):
    x0 = torch.randn(4, 1000, requires_grad=True)
    few, many = (
        memory_use(lambda steps=steps: fm.sample(wavy, x0, steps=steps, method=method), x0.device)[
            0
        ]
        for steps in (6, 40)
    )
    assert many <= few + x0.nbytes


@pytest.mark.parametrize("method", METHODS)
def test_gradients_flow_on_request(method):
    def run(x0, gain, differentiable=True):
        options = {"method": method, "rtol": 1e-9, "atol": 1e-9, "differentiable": differentiable}
        return fm.sample(lambda x, t: gain * wavy(x, t), x0, steps=3, **options)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2), ())]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert not run(*inputs, False).requires_grad


def test_gradients_reach_the_times():
    x0, times = (
        torch.randn(2, 2).double(),
        torch.tensor([0.1, 0.4, 0.6, 0.9]).double().requires_grad_(),
    )
    for method in ("heun", "unipc"):
        assert torch.autograd.gradcheck(
            lambda times, method=method: fm.sample(
                wavy, x0, times=times, method=method, differentiable=True
            ),
            times,
        )


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.parametrize("times", [[0, 0.3, 0.6, 1], [1, 0.7, 0.2, 0]])
def test_times_that_the_host_cannot_read_give_the_same_result(method, predict, times):
    x0, options = torch.randn(3, 2).double(), {"method": method, "predict": predict}
    unreadable = torch.tensor(times, dtype=torch.float64, requires_grad=True)
    assert_near(
        fm.sample(wavy, x0, times=unreadable, **options),
        fm.sample(wavy, x0, times=times, **options),
        1e-10,
    )


def test_trajectory_callback_and_progress(capsys):
    x0, seen = torch.randn(3, 2), []
    states = fm.sample(
        wavy,
        x0,
        steps=4,
        trajectory=True,
        progress=True,
        callback=lambda step, t, x: seen.append((step, t, x)),
    )
    assert [(step, t) for step, t, _ in seen] == [(0, 0.25), (1, 0.5), (2, 0.75), (3, 1.0)]
    assert torch.equal(states, torch.stack([x0, *[x for _, _, x in seen]]))
    assert torch.equal(states[2], fm.sample(wavy, x0, times=[0, 0.25, 0.5]))
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["euler", "dopri5"])
def test_a_callback_may_edit_part_of_a_half_precision_state(backend, method):
    def pin_first_column(step, t, x):
        x[:, 0] = 0

    def model(x, t):
        return torch.stack([torch.ones_like(t) / 4, 1 / 8 + x[:, 0].float() * 0], 1)

    x0 = torch.full((2, 2), 2.0, dtype=torch.bfloat16)
    steps = 40 if method == "euler" else 2
    result = fm.sample(model, x0, steps=steps, method=method, callback=pin_first_column)
    assert_rounded_once(result, torch.tensor([[0, 2.125]] * 2, dtype=torch.float64))


def test_dopri5_meets_its_tolerance_and_restarts_after_an_edit():
    gaussian, x = Mixture(means=ONE_MEAN, std=0.05), torch.randn(8, 2, dtype=torch.float64)
    for tolerance in (1e-4, 1e-8):
        result = fm.sample(gaussian.model(), x, method="dopri5", rtol=tolerance, atol=tolerance)
        assert (result - gaussian.flow(x, 0.0, 1.0)).abs().max() < 20 * tolerance
    result = fm.sample(
        lambda x, t: x, x, steps=2, method="dopri5", callback=lambda step, t, x: x.mul_(3)
    )
    assert_near(result, 9 * math.e * x, 1e-5)


def test_dopri5_stops_on_nan_and_at_its_step_limit():
    with pytest.raises(RuntimeError, match="dopri5 met NaN"):
        fm.sample(lambda x, t: (0.5 - t[:, None]).sqrt() * x, torch.ones(2, 2), method="dopri5")
    with pytest.raises(RuntimeError, match="max_steps=20"):
        fm.sample(lambda x, t: -1e4 * x, torch.ones(2, 2), method="dopri5", max_steps=20)


def test_grids():
    reverse = fm.Linear().reversed()
    assert fm.UniformGrid(shift=3).times(2, path=reverse) == [1, 0.75, 0]
    assert fm.UniformGrid().times(2, start=0.6) == pytest.approx([0.6, 0.8, 1])
    assert fm.CosineGrid().times(3) == pytest.approx([0, 1 - math.sqrt(0.75), 0.5, 1])
    assert fm.SwayGrid(-0.5).times(3)[2] == pytest.approx(2 / 3 - 0.5 * (0.5 - 1 + 2 / 3))
    levels = fm.KarrasGrid(2, 1, 9).times(3, path=reverse)
    assert levels == pytest.approx([1, 4 / 5, 1 / 2, 0])
    assert fm.KarrasGrid().times(1) == [0, 1]


@pytest.mark.parametrize(
    ("method", "theirs"), [("euler", "euler"), ("midpoint", "midpoint"), ("heun", "heun2")]
)
def test_fixed_grids_against_torchdiffeq(method, theirs):
    odeint = pytest.importorskip("torchdiffeq").odeint
    x0, times = torch.randn(4, 3).double(), torch.tensor([0, 0.1, 0.5, 0.6, 1], dtype=torch.float64)
    expected = odeint(lambda t, x: wavy(x, t.expand(4)), x0, times, method=theirs)
    assert_near(fm.sample(wavy, x0, times=times, method=method, trajectory=True), expected, 1e-13)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_accurate_solvers_against_torchdiffeq(method):
    odeint = pytest.importorskip("torchdiffeq").odeint
    x0, ends = torch.randn(4, 3).double(), torch.tensor([0.0, 1.0], dtype=torch.float64)
    expected = odeint(lambda t, x: wavy(x, t.expand(4)), x0, ends, rtol=1e-11, atol=1e-11)[-1]
    assert_near(fm.sample(wavy, x0, method=method, rtol=1e-8, atol=1e-8), expected, 1e-6)


@pytest.mark.parametrize("method", ["euler", "dpmpp_2m", "unipc"])
def test_against_diffusers_schedulers(method):
    diffusers = pytest.importorskip("diffusers")
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
    scheduler = {
        "euler": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        "dpmpp_2m": lambda: diffusers.DPMSolverMultistepScheduler(**flow),
        "unipc": lambda: diffusers.UniPCMultistepScheduler(**flow),
    }[method]()
    scheduler.set_timesteps(8)
    x = x0 = torch.randn(4, 3)
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas):
        x = scheduler.step(wavy(x, sigma.expand(4)), timestep, x).prev_sample
    result = fm.sample(wavy, x0, times=scheduler.sigmas, method=method, path=fm.Linear().reversed())
    assert_near(result, x, 2e-5)


def test_a_velocity_with_a_pole_of_its_own_is_not_asked_for_there():
    path, x0 = fm.Polynomial(0.5), torch.randn(8, 2)
    field = fm.MarginalField(torch.ones(1, 2), path=path, bandwidth=0.5)
    assert_near(fm.sample(field, x0, path=path, steps=400), 1 + 0.5 * x0, 0.05)


def test_a_callback_may_return_an_inference_tensor():
    halve = torch.inference_mode()(lambda step, t, x: x / 2)
    assert fm.sample(lambda x, t: 0 * x, torch.ones(1), steps=3, callback=halve) == 0.125
