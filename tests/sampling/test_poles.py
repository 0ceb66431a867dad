"""Near a pole is as bad as on it. The models here are exact, plus a small error."""

import random

import pytest
import torch

import fmkernels as fm
from tests.helpers import KINDS

CALLS = {"euler": 1, "midpoint": 2, "heun": 2, "heun3": 3, "rk4": 4, "rk38": 4}
CALLS |= {"dpmpp_2m": 1, "unipc": 1}
ERROR = 0.01
ZERO = torch.zeros(1, 1)


def normal(path, predict, error=0.0):
    """The model of N(2, 0.5²)."""
    field = fm.MarginalField(torch.tensor([[2.0]]), bandwidth=0.5, path=path, predict=predict)
    return lambda x, t: field(x, t) + error


def run(path, predict, error, x0=ZERO, **options):
    return fm.sample(normal(path, predict, error), x0, path=path, predict=predict, **options)


@pytest.mark.parametrize("method", [*CALLS, "dopri5"])
def test_a_path_that_stops_short_of_its_pole(method):
    near, on = (run(path, "data", ERROR, method=method) for path in (fm.Linear(1e-5), fm.Linear()))
    assert near == pytest.approx(on, abs=ERROR)
    assert near == pytest.approx(2.06, abs=0.025)


@pytest.mark.parametrize("steps", [50, 500])
@pytest.mark.parametrize("method", ["euler", "heun"])
def test_diffusion_does_not_magnify_the_error_of_a_data_prediction(method, steps):
    options = {"method": method, "steps": steps, "diffusion": 1.0, "seed": 0}
    off, exact = (run(fm.Linear(1e-5), "data", error, **options) for error in (ERROR, 0))
    assert 0 < off - exact < 25 * ERROR


@pytest.mark.parametrize("steps", [50, None])
def test_the_likelihood_near_a_pole(steps):
    path = fm.Linear(1e-5)
    found = fm.log_likelihood(
        normal(path, "data", ERROR), ZERO + 2, path=path, predict="data", steps=steps
    )
    assert found == pytest.approx(-0.2258, abs=0.02)


def test_a_start_just_off_a_pole():
    for start in (0.0, 1e-5):
        assert run(fm.Linear(), "noise", ERROR, start=start) == pytest.approx(1.961, abs=1e-3)


@pytest.mark.parametrize(
    "path", [fm.Polynomial(0.8), fm.CustomPath(lambda t: t**0.8, lambda t: 1 - t**0.8)]
)
def test_a_weak_pole_of_the_velocity_itself(path):
    assert run(path, "velocity", 0) == pytest.approx(2, abs=0.02)
    assert run(path, "velocity", 0, method="dopri5") == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("method", ["dpmpp_2m", "unipc"])
@pytest.mark.parametrize("steps", [20, 50, 200])
def test_multistep_methods_beat_euler_on_linear_vp(method, steps):
    x0 = torch.tensor([[-1.0], [1.0]])
    errors = [
        (run(fm.LinearVP(), "velocity", 0, x0, method=name, steps=steps) - 2 - 0.5 * x0).norm()
        for name in (method, "euler")
    ]
    assert errors[0] < errors[1]


def test_a_custom_path_without_poles_is_solved_as_the_built_in_one():
    own = fm.CustomPath(lambda t: t, lambda t: 1 - t)
    for predict in KINDS:
        results = [run(path, predict, ERROR, method="rk4", steps=5) for path in (own, fm.Linear())]
        torch.testing.assert_close(*results)


def random_run(rng):
    tiny = 10 ** rng.uniform(-7, -1)
    path = rng.choice(
        [
            *[fm.Linear(), fm.Linear(tiny), fm.Cosine(), fm.LinearVP()],
            fm.ConstantNoise(rng.uniform(0.3, 1)),
            fm.VariancePreserving(rng.uniform(0.05, 0.5), rng.uniform(10, 20)),
            fm.Polynomial(rng.uniform(0.6, 2)),
        ]
    )
    path = path.reversed() if rng.random() < 0.3 else path
    grid = rng.choice([fm.UniformGrid, fm.UniformGrid, fm.CosineGrid, fm.SwayGrid, fm.KarrasGrid])
    level = 1 - rng.choice([0, 0, 10 ** rng.uniform(-7, -0.5)])
    diffusion = rng.choice([None, None, None, rng.uniform(0.2, 1), "sigma", "linear", "sbdm"])
    options = {"grid": grid(shift=rng.choice([1, 1, 3])), "start": path.noise_level(level)}
    options |= {"diffusion": diffusion, "seed": 0} if diffusion else {}
    method = rng.choice(["euler", "heun"] if diffusion else list(CALLS))
    return path, rng.choice(KINDS), method, rng.choice([24, 48, 96]), options


def scales(path, t):
    s = path.schedule(t)
    return 2 * s.alpha, (0.25 * s.alpha**2 + s.beta**2 + s.gamma**2) ** 0.5


def errors_of(path, predict, method, calls, options):
    """How much the model's error is magnified; and the solver's and Euler's own errors."""
    z = torch.tensor([[-1.0], [0.0], [1.0]], dtype=torch.float64)
    if "diffusion" in options:
        z = torch.randn(2000, 1, dtype=torch.float64)
    (mean, spread), end = scales(path, options["start"]), scales(path, path.noise_level(0.0))

    def result(method, error):
        steps = calls // CALLS[method]
        return run(path, predict, error, mean + spread * z, method=method, steps=steps, **options)

    def distance(x):
        return (x.mean() - end[0]).abs().item() + (x.std() - end[1] * z.std()).abs().item()

    exact = result(method, 0)
    magnified = (result(method, ERROR) - exact).abs().max().item() / ERROR
    return magnified, distance(exact), distance(result("euler", 0))


@pytest.mark.parametrize("seed", range(6))
def test_any_run_keeps_a_small_error_small(seed):
    rng = random.Random(seed)
    for _ in range(25):
        case = random_run(rng)
        magnified, error, eulers = errors_of(*case)
        assert magnified < 20, case
        assert error < 3 * eulers + 0.06, case
