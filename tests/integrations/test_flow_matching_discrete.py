"""The discrete drop-ins against the installed original."""

import pytest
import torch

from fmkernels.integrations import flow_matching as ours
from tests.helpers import assert_counts_follow, assert_near, assert_same_counts

pytest.importorskip("flow_matching")

from flow_matching import loss, path, solver, utils
from flow_matching.path import scheduler

THEIRS = path.MixtureDiscreteProbPath(scheduler.PolynomialConvexScheduler(2.0))
OURS = ours.MixtureDiscreteProbPath(ours.PolynomialConvexScheduler(2.0))
PATHS = {"our scheduler": OURS, "theirs": ours.MixtureDiscreteProbPath(THEIRS.scheduler)}
TABLE = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", PATHS)
def test_the_loss_and_the_velocity(backend, name, reduction):
    (x_0, x_1), t = torch.randint(9, (2, 3, 4, 5)), 0.9 * torch.rand(3)
    x_t, logits = PATHS[name].sample(x_0=x_0, x_1=x_1, t=t).x_t, torch.randn(3, 4, 5, 9)
    inputs = {"logits": logits.requires_grad_(), "x_1": x_1, "x_t": x_t, "t": t}
    found = ours.MixturePathGeneralizedKL(PATHS[name], reduction)(**inputs)
    expected = loss.MixturePathGeneralizedKL(THEIRS, reduction)(**inputs)
    assert_near(found, expected, 1e-5)
    weights = torch.randn_like(found)
    assert_near(
        ours.gradient(found, logits, weights), utils.gradient(expected, logits, weights), 1e-5
    )
    assert_near(*[p.posterior_to_velocity(logits, x_t, t) for p in (PATHS[name], THEIRS)], 1e-5)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_the_path(dtype):
    x_0, x_1 = torch.zeros(1, 5000, dtype=dtype), torch.ones(1, 5000, dtype=dtype)
    x_t = OURS.sample(x_0, x_1, torch.tensor([0.5])).x_t
    assert x_t.dtype is dtype
    assert_counts_follow(x_t.long().flatten(), torch.tensor([0.75, 0.25]))


def model(x, t, gain):
    return (gain * TABLE[x.flip(1)] * (1 + t[:, None, None])).softmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 0.3},
        {"step_size": None, "time_grid": torch.tensor([0.1, 0.5, 0.6, 0.9])},
        {"step_size": 0.25, "time_grid": torch.tensor([0.25, 0.5, 1.0]), "div_free": 1.5},
        {
            "step_size": 0.25,
            "time_grid": torch.tensor([0.0, 0.8, 1.0]),
            "div_free": lambda t: 4 * t,
        },
    ],
)
def test_the_solver_has_the_originals_law_at_each_time(options):
    x_init, law = torch.randint(2, (30_000, 2)), torch.tensor([0.5, 0.1, 0.0, 0.4])
    found, expected = (
        kind(model, own, 4, law).sample(x_init, return_intermediates=True, gain=1.5, **options)
        for kind, own in (
            (ours.MixtureDiscreteEulerSolver, OURS),
            (solver.MixtureDiscreteEulerSolver, THEIRS),
        )
    )
    assert found.shape == expected.shape
    for a, b in zip(found, expected):
        assert_same_counts(a @ torch.tensor([4, 1]), b @ torch.tensor([4, 1]))


def test_a_constant_div_free_has_finite_rates_from_the_start():
    law, linear = (
        torch.tensor([0.5, 0.5, 0.0]),
        ours.MixtureDiscreteProbPath(ours.CondOTScheduler()),
    )
    sure = lambda x, t: torch.eye(3)[2].expand(*x.shape, 3)  # noqa: E731
    options = {"time_grid": torch.tensor([0, 0.5, 1]), "return_intermediates": True}
    own = ours.MixtureDiscreteEulerSolver(sure, linear, 3, law)
    states = own.sample(torch.randint(2, (500, 2)), 0.1, div_free=1.0, **options)
    assert 0.4 < states[1].eq(2).float().mean() < 0.6
    assert states[2].eq(2).all()


def test_the_helpers():
    assert set(utils.__all__) <= set(ours.__all__)
    short, full = torch.rand(2), torch.rand(2, 3, 2)
    for how in ("suffix", "prefix"):
        assert torch.equal(*[m.unsqueeze_to_match(short, full, how) for m in (ours, utils)])
    assert torch.equal(*[m.expand_tensor_like(short, full) for m in (ours, utils)])
    weights = torch.tensor([2.0, 0, 5, 1])
    assert_counts_follow(ours.categorical(weights.expand(50, 100, 4)).flatten(), weights / 8)


def test_mistakes_are_named():
    x, own = (
        torch.zeros(2, 2, dtype=torch.int64),
        ours.MixtureDiscreteEulerSolver(pytest.fail, OURS, 4),
    )
    for call, message in (
        (lambda: ours.MixtureDiscreteProbPath(ours.CosineScheduler()), "must be convex"),
        (lambda: own.sample(x, 0.1, div_free=1.0), "needs source_distribution_p"),
        (lambda: own.sample(x + 4, 0.1), "token 4, which is outside"),
        (lambda: ours.categorical(-torch.ones(2, 3)), "probabilities that are negative"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
