import pytest
import torch

import fmkernels as fm
from fmkernels.integrations import flow_matching as ours
from fmkernels.integrations.flow_matching.schedulers import path_of
from tests.helpers import Mixture, assert_near

their_paths = pytest.importorskip("flow_matching.path")
their_schedulers = pytest.importorskip("flow_matching.path.scheduler")
their_solvers = pytest.importorskip("flow_matching.solver")

SCHEDULERS = {
    "CondOTScheduler": (),
    "PolynomialConvexScheduler": (2.5,),
    "VPScheduler": (0.2, 15.0),
    "LinearVPScheduler": (),
    "CosineScheduler": (),
}
KINDS = ("target", "epsilon", "velocity")


def schedulers(name):
    return [getattr(library, name)(*SCHEDULERS[name]) for library in (ours, their_schedulers)]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    mine, original = schedulers(name)
    t = torch.linspace(0.05, 0.95, 6, dtype=torch.float64).view(2, 3)
    torch.testing.assert_close(vars(mine(t)), vars(original(t)))
    assert_near(mine.snr_inverse(mine(t).alpha_t / mine(t).sigma_t), t, 1e-12)
    assert mine.snr_inverse(torch.tensor(torch.inf)) == 1


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_paths_and_conversions(backend, name, foreign):
    mine, original = schedulers(name)
    mine, original = (
        ours.AffineProbPath(original if foreign else mine),
        their_paths.AffineProbPath(original),
    )
    x_0, x_1 = torch.randn(2, 4, 3, dtype=torch.float64)
    t = torch.tensor([0.1, 0.4, 0.6, 0.9], dtype=torch.float64)
    torch.testing.assert_close(vars(mine.sample(x_0, x_1, t)), vars(original.sample(x_0, x_1, t)))
    for method in (f"{a}_to_{b}" for a in KINDS for b in KINDS if a != b):
        for time in (t[:, None], t[1], t[1:2]):
            assert_near(
                *(getattr(path, method)(x_0, x_1, time) for path in (mine, original)), 1e-10
            )


def test_half_precision_data_gives_the_originals_dtypes():
    x, t = torch.randn(4, 3).bfloat16(), torch.rand(4)
    for time in (t, t.bfloat16()):
        a, b = (library.CondOTProbPath().sample(x, x, time) for library in (ours, their_paths))
        assert (a.x_t.dtype, a.dx_t.dtype) == (b.x_t.dtype, b.dx_t.dtype)


def test_a_subclass_of_a_scheduler_is_honoured():
    class Slower(ours.CondOTScheduler):
        def __call__(self, t):
            return super().__call__(t / 2)

    sample = ours.AffineProbPath(Slower()).sample(
        torch.zeros(2, 1), torch.ones(2, 1), torch.ones(2)
    )
    assert sample.x_t.tolist() == [[0.5], [0.5]]


def wavy(x, t, gain=1.0):
    assert t.ndim == 0
    return gain * torch.sin(x + 3 * t) + 0.1 * x.flip(1)


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4", "dopri5"])
@pytest.mark.parametrize(
    ("step_size", "grid"),
    [(0.1, [0, 1]), (0.3, [0, 0.45, 0.5, 1]), (None, [0.1, 0.2, 0.7]), (0.25, [1, 0.6, 0])],
)
def test_sampling(method, step_size, grid):
    x = torch.randn(4, 3, dtype=torch.float64)
    options = {
        "method": method,
        "time_grid": torch.tensor(grid, dtype=x.dtype),
        "gain": 0.7,
        "atol": 1e-9,
        "rtol": 1e-9,
    }
    step_size = None if method == "dopri5" else step_size
    for intermediates in (False, True):
        mine, original = (
            library.ODESolver(ours.ModelWrapper(wavy)).sample(
                x, step_size, return_intermediates=intermediates, **options
            )
            for library in (ours, their_solvers)
        )
        assert_near(mine, original, 1e-7)


@pytest.mark.parametrize("intermediates", [False, True])
def test_likelihood(intermediates):
    x, grid = (
        torch.randn(4, 3, dtype=torch.float64),
        torch.tensor([1, 0.45, 0], dtype=torch.float64),
    )
    options = {
        "method": "midpoint",
        "time_grid": grid,
        "exact_divergence": True,
        "return_intermediates": intermediates,
    }
    results = (
        library.ODESolver(wavy).compute_likelihood(
            x, lambda x: -x.square().sum(1), 0.125, gain=0.5, **options
        )
        for library in (ours, their_solvers)
    )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("enable_grad", [False, True])
def test_gradients_flow_only_on_request(enable_grad):
    solver, x, gain = ours.ODESolver(wavy), torch.randn(2, 3), torch.tensor(0.5, requires_grad=True)
    options = {"step_size": 0.25, "enable_grad": enable_grad, "gain": gain}
    results = (
        solver.sample(x, **options),
        solver.compute_likelihood(x, lambda x: x.sum(1), **options)[1],
    )
    assert [result.requires_grad for result in results] == [enable_grad] * 2
    if enable_grad:
        original = their_solvers.ODESolver(wavy).sample(x, **options)
        assert_near(
            *(torch.autograd.grad(result.sum(), gain)[0] for result in (results[0], original))
        )


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_change_of_schedule(name):
    x, t = torch.randn(4, 3, dtype=torch.float64), torch.tensor(0.6, dtype=torch.float64)
    for old, new in ((name, "CosineScheduler"), ("CondOTScheduler", name)):
        models = (
            library.ScheduleTransformedModel(wavy, *pair)
            for library, *pair in zip((ours, their_schedulers), schedulers(old), schedulers(new))
        )
        assert_near(*(model(x, t, gain=0.3) for model in models), 1e-9)


@pytest.mark.parametrize("t", [0.0, 1.0])
def test_a_change_of_schedule_is_right_at_the_ends(t):
    x, t = torch.randn(4, 2), torch.tensor(t)
    model = ours.ScheduleTransformedModel(
        Mixture().model(), ours.CondOTScheduler(), ours.CosineScheduler()
    )
    torch.testing.assert_close(model(x, t), Mixture("cosine").field(x, t).float())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "method", ["bosh3", "dopri8", "adaptive_heun", "implicit_adams", "explicit_adams"]
)
def test_torchdiffeqs_other_methods_give_the_same_solution(method):
    x, step_size = torch.randn(4, 3, dtype=torch.float64), 0.01 if "adams" in method else None
    exact = their_solvers.ODESolver(wavy).sample(x, None, "dopri8", 1e-10, 1e-10)
    assert_near(ours.ODESolver(wavy).sample(x, step_size, method, 1e-7, 1e-7), exact, 1e-6)
    with pytest.raises(ValueError, match="dopri5"):
        ours.ODESolver(wavy).sample(x, None, method="rk45")


@pytest.mark.parametrize(("method", "step_size"), [("midpoint", 0.07), ("dopri5", None)])
def test_gradients_reach_the_time_grid(method, step_size):
    x, grid = torch.randn(4, 3).double(), torch.tensor([0.1, 0.45, 0.9]).double().requires_grad_()
    options = {"return_intermediates": True, "enable_grad": True, "atol": 1e-9, "rtol": 1e-9}
    gradients = (
        torch.autograd.grad(
            library.ODESolver(wavy).sample(x, step_size, method, time_grid=grid, **options).sum(),
            grid,
        )[0]
        for library in (ours, their_solvers)
    )
    assert_near(*gradients, 1e-5)


def test_what_else_the_original_takes():
    x, t, spread = torch.randn(4, 3, 2), torch.rand(4), torch.tensor(2.0, requires_grad=True)

    def results(paths, solvers):
        path, solver = paths.CondOTProbPath(), solvers.ODESolver(lambda x, t: t * torch.ones(2))
        linear = solvers.ODESolver(lambda x, t: 0.1 * x)
        log_p = linear.compute_likelihood(x, lambda x: -(x / spread).square().sum((1, 2)), 0.5)[1]
        return [
            path.sample(x[:, :1], (3 * x).long(), t).x_t,
            path.velocity_to_target(x[0], x, t[:3, None]),
            path.velocity_to_target(x, x, t[:2]),
            solver.sample(x, 0.25),
            solver.sample(x, None, time_grid=t[:1], return_intermediates=True),
            linear.sample(x, None, "dopri5", atol=0),
            *torch.autograd.grad(log_p.sum(), spread),
        ]

    torch.testing.assert_close(
        results(ours, ours), results(their_paths, their_solvers), rtol=1e-4, atol=1e-4
    )


def test_our_schedulers_serve_the_originals_classes():
    path = their_paths.MixtureDiscreteProbPath(ours.PolynomialConvexScheduler(2))
    tokens = torch.zeros(1, 20_000, dtype=torch.int64)
    x_t = path.sample(tokens, tokens + 1, torch.tensor([0.5])).x_t
    assert x_t.float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert isinstance(ours.VPScheduler(), their_schedulers.Scheduler)
    assert not isinstance(ours.VPScheduler(), their_schedulers.ConvexScheduler)


@pytest.mark.parametrize("end", [0.0, 1.0])
@pytest.mark.parametrize("new", ["CondOTScheduler", "LinearVPScheduler", "CosineScheduler"])
@pytest.mark.parametrize("old", ["CondOTScheduler", "PolynomialConvexScheduler"])
def test_a_transformed_model_takes_its_limit_at_the_ends(old, new, end):
    data, x = torch.randn(2, 5, 2, dtype=torch.float64)
    old, new = schedulers(old)[0], schedulers(new)[0]
    trained, exact = (fm.MarginalField(data, path=path_of(s), bandwidth=0.7) for s in (old, new))
    velocity = ours.ScheduleTransformedModel(trained, old, new)(x, x.new_tensor(end))
    torch.testing.assert_close(velocity, exact(x, abs(end - 1e-9)), rtol=0, atol=1e-3)


def test_integer_times_and_torchdiffeqs_looser_arguments():
    mine, original = schedulers("CosineScheduler")
    torch.testing.assert_close(
        vars(mine(torch.tensor([0, 1]))), vars(original(torch.tensor([0, 1])))
    )
    for arguments in [(torch.tensor(0.25),), (None, None)]:
        results = [
            library.ODESolver(lambda x, t: -x).sample(torch.ones(3), *arguments)
            for library in (ours, their_solvers)
        ]
        assert_near(*results, 1e-4)
