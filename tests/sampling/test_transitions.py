"""`sde_transition` against the formulas in float64, and a ratio of exactly 1."""

import math
import random

import pytest
import torch

import fmkernels as fm
from tests.helpers import (
    DTYPES,
    KINDS,
    Mixture,
    assert_near,
    assert_rounded_once,
    assert_same_distribution,
    lead,
)

REVERSED = fm.Linear().reversed()
GUIDANCE = [fm.CFG(4.5), fm.CFG(3.0, rescale=0.7), fm.CFGZeroStar(3.0), fm.APG(3.0)]
RULES = {"dance": lambda x: x, "flow": fm.FlowGRPO, "cps": fm.CPS}


def law(rule, setting, x, v, sigma, following):
    """As the papers write it: in the noise level, for a model of noise minus data."""
    x, v = x.double(), v.double()
    setting, sigma, following = (lead(value, x) for value in (setting, sigma, following))
    data, noise, dt = x - sigma * v, x + (1 - sigma) * v, following - sigma
    if rule == "cps":
        angle = setting * math.pi / 2
        return (1 - following) * data + following * angle.cos() * noise, following * angle.sin()
    if rule == "flow":
        setting = setting * (sigma / (1 - torch.where(sigma == 1, following, sigma))).sqrt()
    return x + dt * (v + setting**2 / 2 * noise / sigma), setting * (-dt).sqrt()


def log_density(x_next, mean, std):
    return torch.distributions.Normal(mean, std).log_prob(x_next.double()).flatten(1)


@pytest.mark.parametrize(("rule", "dtype"), [*zip([*RULES, *RULES], DTYPES + DTYPES[::3])])
@pytest.mark.sampled(3, "triton")
def test_a_draw_and_its_gradients_match_the_formulas(backend, rule, dtype):
    x, v = torch.randn(2, 3, 5, 41).to(dtype)
    sigma, following = torch.tensor([1.0, 0.625, 0.25]), torch.tensor([0.875, 0.5, 0.125])
    setting, noise = torch.tensor([0.7, 0.3, 0.9]), fm.noise_like(x, seed=3)
    options = {"diffusion": RULES[rule](setting), "path": REVERSED}
    step = fm.sde_transition(x, v, sigma, following - sigma, noise=noise, **options)
    mean, std = law(rule, setting, x, v.requires_grad_(), sigma, following)
    tolerance = 1e-12 if dtype is torch.float64 else 3e-6
    assert_near(step.mean, mean, tolerance)
    assert_near(step.std, std.flatten(), tolerance)
    assert_rounded_once(step.x_next, mean.detach() + std * noise.materialize(torch.float64), 40)
    assert_near(step.log_prob, log_density(step.x_next, mean, std).sum(1), 10 * tolerance)
    stepped = fm.sde_step(x, v, sigma, following - sigma, noise=noise, **options)
    assert_near(stepped, step.x_next, 4 * torch.finfo(dtype).eps)

    upstream, of_mean = torch.randn(3).to(mean.dtype), torch.randn_like(mean)
    for given in ({"x_next": step.x_next.clone().requires_grad_()}, {"noise": noise}):
        scored = fm.sde_transition(
            x, v, sigma, following - sigma, reduction="mean", **given, **options
        )
        exact = mean, log_density(scored.x_next.detach(), mean, std).mean(1)
        for weight in (0, 0.01):
            found, expected = (
                torch.autograd.grad(
                    (b * upstream).sum() + (weight and weight * (a * of_mean).sum()),
                    v,
                    retain_graph=True,
                )[0]
                for a, b in ((scored.mean, scored.log_prob), exact)
            )
            assert_near(found, expected, max(20 * tolerance, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *[("cpu", seed) for seed in range(40)],
        *[(name, k) for name in ("triton", "reference") for k in (0, 1)],
    ],
    indirect=["backend"],
)
def test_scoring_a_rollout_gives_a_ratio_of_exactly_one(backend, seed):
    """In another batch, in another layout, with gradients, and with a number as a tensor."""
    rng = random.Random(seed)
    dtype, rule = DTYPES[seed % 3], rng.choice(list(RULES.values()))(rng.uniform(0.2, 0.9))
    shape = rng.choice([(2, 1, 1), (3, 5, 7), (4, 16, 16), (3, 41, 43)])
    x, cond, uncond = (
        torch.randn(5, *shape).to(dtype, memory_format=torch.channels_last) for _ in range(3)
    )
    t, dt = torch.rand(5) * 0.8, torch.rand(5) * 0.1 + 0.01
    options = {
        "diffusion": rule,
        "guidance": GUIDANCE[seed % 4],
        "reduction": rng.choice(["sum", "mean"]),
    }
    rollout = fm.sde_transition(x, fm.Guided(cond=cond, uncond=uncond), t, dt, **options)
    for rows in ([3, 0, 4], [2]):
        own = [y[rows].contiguous() for y in (x, cond, uncond, rollout.x_next)]
        pred, times = fm.Guided(cond=own[1].requires_grad_(), uncond=own[2]), [t[rows], dt[rows]]
        if len(rows) == 1 and backend == "cpu":
            times = [time.item() for time in times]
        scored = fm.sde_transition(own[0], pred, *times, x_next=own[3], **options)
        assert torch.equal(scored.log_prob, rollout.log_prob[rows])
        assert torch.equal(scored.mean, rollout.mean[rows])


def test_a_compiled_score_has_the_bits_of_an_eager_rollout():
    def score(v, t):
        return fm.sde_transition(x, v, t, 0.1, diffusion=fm.FlowGRPO(0.7), x_next=step.x_next)

    (x, v), t = torch.randn(2, 4, 700).bfloat16(), 0.8 * torch.rand(4)
    step = fm.sde_transition(x, v, t, 0.1, diffusion=fm.FlowGRPO(0.7))
    scored = torch.compile(score, fullgraph=True, backend="aot_eager")(v.requires_grad_(), t)
    assert torch.equal(scored.log_prob, step.log_prob)
    found, expected = (torch.autograd.grad(s.log_prob.sum(), v)[0] for s in (scored, score(v, t)))
    assert_near(found, expected, 2**-7)


@pytest.mark.parametrize("level", [1.0, 0.9999])
def test_flow_grpo_from_the_noise_end(backend, level):
    x = torch.randn(2, 3)
    step = fm.sde_transition(x, x, level, 0.9 - level, diffusion=fm.FlowGRPO(0.7), path=REVERSED)
    assert step.std.tolist() == pytest.approx([0.7, 0.7], rel=1e-3)


@pytest.mark.parametrize(
    ("diffusion", "t", "dt"),
    [
        (0.0, 0.5, 0.1),
        (fm.FlowGRPO(0.0), 0.0, 0.1),
        (fm.CPS(0.0), 0.5, 0.1),
        (fm.CPS(0.8), [0.9, 0.7], [0.1, 0.3]),
        ([0.0, 0.0], [1.0, 0.3], [-0.1, 0.1]),
        (fm.FlowGRPO(0.7), [0.0, 1.0], [0.0, 0.0]),
    ],
)
def test_a_step_without_noise_has_a_log_probability_of_zero(backend, diffusion, t, dt):
    diffusion, t, dt = (torch.tensor(y) if isinstance(y, list) else y for y in (diffusion, t, dt))
    x, v = torch.randn(2, 9).bfloat16(), torch.randn(2, 9, requires_grad=True)
    step = fm.sde_transition(x, v, t, dt, diffusion=diffusion)
    assert step.std.tolist() == step.log_prob.tolist() == [0, 0]
    assert_near(step.mean, x + lead(dt, x) * v, 1e-5)
    assert not torch.autograd.grad(step.log_prob.sum(), v)[0].any()


def test_gradients_reach_the_state_the_times_and_sigma():
    def score(x, v, t, dt, sigma):
        step = fm.sde_transition(x, v, t, dt, diffusion=sigma, x_next=x_next, path=fm.Cosine())
        return step.log_prob, step.mean, step.std

    x, v, x_next = torch.randn(3, 2, 3, 2).double()
    inputs = [x, v, *(0.2 + 0.5 * torch.rand(3, 2, 3).double())]
    assert score(*inputs)[2].shape == (2, 3)
    assert torch.autograd.gradcheck(score, [y.clone().requires_grad_() for y in inputs])
    given = lambda x, v: score(x, v, 0.3, 0.1, 0.5)[:2]  # noqa: E731
    leaves = [y.clone().requires_grad_() for y in (x, v)]
    assert torch.autograd.gradcheck(given, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(given, leaves)


@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.parametrize("rule", [fm.FlowGRPO(0.7), fm.CPS(0.1)], ids=["flow", "cps"])
def test_sample_takes_the_same_rules(rule, predict):
    mixture, x0 = Mixture("cosine"), torch.randn(4000, 2)
    model, options = mixture.model(predict), {"path": mixture.path, "predict": predict}
    found = fm.sample(model, x0, steps=100, diffusion=rule, seed=1, **options)
    assert_same_distribution(found[:, 0], mixture.draw(4000, 1.0)[:, 0])

    noise = fm.noise_like(x0, seed=1)
    expected = fm.sde_step(x0, model(x0, 0.3), 0.3, 0.2, diffusion=rule, noise=noise, **options)
    assert_near(fm.sample(model, x0, times=[0.3, 0.5], diffusion=rule, seed=1, **options), expected)


X = torch.ones(2, 3)


def test_an_empty_batch(backend):
    step = fm.sde_transition(X[:0], X[:0], 0.5, 0.1, diffusion=1.0)
    assert [tuple(part.shape) for part in step] == [(0, 3), (0, 3), (0,), (0,)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fm.sde_transition(X, X, 0.5, 0.1, diffusion=1, x_next=X, noise=X), "not both"),
        (lambda: fm.sde_transition(X, X, 0.5, 0.1, diffusion=1, x_next=X[:1]), "x_next has shape"),
        (lambda: fm.sde_transition(X, X, 0.5, 0.1, diffusion=1, reduction="none"), "reduction"),
        (lambda: fm.sde_transition(X, X, 0.5, 0.1, diffusion=X[0]), "diffusion has shape"),
        (lambda: fm.sde_transition(X, X, 500.0, 0.1, diffusion=1), "t must lie in"),
        (lambda: fm.sde_transition(X[0, 0], X[0, 0], 0.5, 0.1, diffusion=1), "batch axis"),
        (lambda: fm.sde_step(X, X, 0.5, 0.7, diffusion=fm.CPS(0.5)), r"t \+ dt must lie"),
        (lambda: fm.sample(torch.add, X, method="heun", diffusion=fm.CPS(0.5)), "one of euler;"),
        (lambda: fm.FlowGRPO(-1), "level must lie in"),
        (lambda: fm.CPS(2 * X[0]), "eta must lie in"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
