"""The plan cache: that it hits, that it is bounded, and that no plan serves the wrong call."""

import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import fmkernels as fm
from fmkernels._runtime import plans
from fmkernels._runtime.arithmetic import OPERATIONS, on_numbers
from fmkernels.sampling.methods import METHODS
from tests.helpers import KINDS, assert_near


@contextmanager
def only_plans():
    """Fails if a plan is recorded, or if a call is checked and lowered by Python instead."""
    lowerings = []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name in ("lower", "record"):
            lowerings.append(frame.f_back.f_back.f_code.co_name)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not lowerings


def train(k, dtype=torch.float32, loss=None, **options):
    x1 = torch.randn(4, 6, 2).to(dtype)
    pred = torch.randn_like(x1).requires_grad_()
    (k * fm.sample_path(x1, **options).loss(pred, **loss or {})).sum().backward()


def two():
    return torch.randn(2, 4, 6).unbind()


def guided(x, t):
    return fm.Guided(cond=x.cos(), uncond=x.sin())


def backward(function):
    x, v = two()
    function(x, v.requires_grad_()).backward(torch.ones_like(x))


# Each takes a number between 0 and 1, which differs from call to call.
CALLS = {
    "default step": train,
    "generator": lambda k: train(k, generator=torch.Generator()),
    "stratified": lambda k: train(k, t=fm.Stratified(shift=1 + k)),
    "number t": lambda k: train(k, t=k, path=fm.VariancePreserving(k)),
    "float64": lambda k: train(k, torch.float64, t=torch.rand(4), path=fm.Cosine()),
    "cosine": lambda k: train(
        k, path=fm.Cosine(), t=fm.LogitNormal(k), loss={"weight": fm.MinSNRWeighting(5 + k)}
    ),
    "bridge": lambda k: train(
        k, path=fm.BrownianBridge(k), t=fm.Mode(k), loss={"penalty": fm.PseudoHuber(k)}
    ),
    "mask": lambda k: train(
        k, loss={"mask": torch.randint(2, (4, 6)), "weight": k, "reduction": "sample"}
    ),
    "denominator": lambda k: train(k, loss={"denominator": k}),
    "tensor denominator": lambda k: train(k, loss={"denominator": torch.tensor(k)}),
    "shard": lambda k: fm.noise_like(
        torch.empty(4, 6), full_shape=(400, 6), offset=(int(300 * k), 0)
    ).materialize(),
    "euler": lambda k: fm.euler_step(*two(), k, v_uncond=two()[0], guidance=2 + k),
    "euler out": lambda k: fm.euler_step(*two(), k, out=two()[0]),
    "euler backward": lambda k: backward(lambda x, v: fm.euler_step(x, v, k)),
    "convert": lambda k: backward(
        lambda x, v: fm.convert(v, x, torch.rand(4), source="data", to="score", floor=k)
    ),
    "sde step": lambda k: fm.sde_step(*two(), k, k / 9, diffusion=k, predict="noise"),
    "langevin": lambda k: fm.langevin(torch.neg, two()[0], steps=3, dt=k),
    "rescale": lambda k: fm.guide(guided(*two()), two()[0], k, fm.CFG(2 + k, rescale=k)),
    "apg": lambda k: fm.sample(guided, two()[0], steps=3, guidance=fm.APG(2 + k, momentum=-k)),
    "sde": lambda k: fm.sample(guided, two()[0], steps=3, diffusion=k, guidance=fm.CFG(2 + k)),
    "callback": lambda k: fm.sample(
        lambda x, t: x, two()[0].bfloat16(), steps=3, start=k, callback=lambda *_: None
    ),
    "tensor times": lambda k: fm.sample(
        lambda x, t: x, two()[0], times=torch.linspace(k, 1, 5), method="unipc"
    ),
    **{
        name: lambda k, name=name: fm.sample(
            lambda x, t: x, two()[0], steps=4 + int(9 * k), start=k / 9, method=name
        )
        for name in METHODS
    },
}


# A solver's plans are the same on every back end, and the interpreter is slow.
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (backend, name)
        for backend in ("cpu", "triton", "reference")
        for name in CALLS
        if backend != "triton" or name == "unipc" or name not in METHODS
    ],
    indirect=["backend"],
)
@pytest.mark.sampled(3, "triton")
def test_new_numbers_and_tensors_hit_the_same_plans(backend, name):
    for k in (0.31, 0.72, 0.72):
        CALLS[name](k)
    with only_plans():
        for k in (0.43, 0.58):
            CALLS[name](k)


def test_the_watcher_sees_a_cache_that_is_off(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 0)
    plans.cache.clear()
    train(0.5)
    with pytest.raises(AssertionError), only_plans():
        train(0.5)


def test_the_cache_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 8)
    plans.cache.clear()
    gc.disable()
    try:
        for size in range(1, 30):
            x = torch.randn(size, 3, requires_grad=True)
            fm.sample_path(x, path=fm.Cosine()).loss(x, mask=x.detach() > 0).backward()
            alive = weakref.ref(x)
            del x
            assert alive() is None
    finally:
        gc.enable()
    assert len(plans.cache) == 8


def test_a_number_that_takes_another_branch_gets_another_plan(backend):
    """Each value is special to some branch, and follows every other."""
    rng = random.Random(0)
    x, v, u = torch.randn(3, 2, 3).unbind()
    special = [0, 0.0, 1, 1.0, -1.0, 0.5, 2.0]
    for _ in range(150):
        dt, scale = rng.choice(special), rng.choice(special)
        exact = x.double() + dt * (u + scale * (v - u).double())
        assert_near(fm.euler_step(x, v, dt, v_uncond=u, guidance=scale), exact)


def test_plans_give_what_the_functions_themselves_give(backend):
    rng = random.Random(1)
    x1, x0, pred = torch.randn(3, 4, 5).unbind()
    for _ in range(60):
        n = rng.choice([1, 2, 3, 0.5, 1.0, 2.5])
        paths = [fm.Linear(rng.choice([0.0, 0.1])), fm.Polynomial(n), fm.VariancePreserving(n)]
        arguments = pred, x0, x1, rng.choice([rng.uniform(0.1, 0.9), 0.1 + 0.8 * torch.rand(4)])
        options = {
            "path": rng.choice([*paths, *[path.reversed() for path in paths]]),
            "predict": rng.choice(KINDS),
            "space": rng.choice(KINDS),
            "weight": rng.choice([None, 1.0, 0.0, 3.0, fm.SD3Weighting(n / 9)]),
            "floor": rng.choice([0.0, 0.3]),
        }
        planned = fm.cfm_loss(*arguments, **options)
        with torch.autograd.forward_ad.dual_level():  # under which no plan is used
            torch.testing.assert_close(
                planned, fm.cfm_loss(*arguments, **options), rtol=2e-5, atol=0
            )


def test_a_plan_checks_its_numbers_again():
    x = torch.ones(3)
    fm.interpolate(x, 3 * x, 0.5)
    for t in (500.0, -0.1, float("nan"), 10**400):
        with pytest.raises((ValueError, OverflowError), match=r"t must lie|too large"):
            fm.interpolate(x, 3 * x, t)
    with only_plans():
        assert_near(fm.interpolate(x, 3 * x, 0.25), 1.5 * x)


def test_every_operation_is_replayed_as_python_computes_it():
    @plans.planned
    def compute(name, *numbers):
        return on_numbers(name, *numbers)

    rng = random.Random(2)
    for name, operation in OPERATIONS.items():
        for _ in range(20):
            choices = [rng.uniform(0, 3), 2.0, *[0.0, rng.uniform(-3, 0)] * (name != "log")]
            numbers = [rng.choice(choices) for _ in range(operation.arity)]
            assert repr(compute(name, *numbers) + 0.0) == repr(operation.on_numbers(*numbers) + 0.0)


def test_one_tensor_given_twice_is_not_mistaken_for_two():
    x, v = two()
    assert_near(fm.euler_step(x, x, 0.5), 1.5 * x)
    assert_near(fm.euler_step(x, v, 0.5), x + 0.5 * v)
    assert_near(fm.euler_step(v, v, 0.5), 1.5 * v)
    assert_near(fm.euler_step(x, v._neg_view(), 0.5), x - 0.5 * v)


def test_a_subclass_may_depend_on_anything():
    outside = [1.0]

    @dataclass(frozen=True)
    class Scaled(fm.BrownianBridge):
        gain: float = 1.0

        def schedule(self, t):
            schedule = super().schedule(t)
            schedule.gamma = schedule.gamma * (self.gain * outside[0])
            return schedule

    zeros, ones = torch.zeros(3), torch.ones(3)
    for gain, outside[0] in ((1.0, 1.0), (2.0, 1.0), (2.0, 3.0)):
        x_t = fm.interpolate(zeros, zeros, 0.5, path=Scaled(1.0, gain=gain), noise=ones)
        assert_near(x_t, 0.5 * gain * outside[0] * ones)


def test_recording_draws_no_random_number():
    for options in ({}, {"t": fm.Stratified()}, {"t": fm.Beta(2, 2)}, {"coupling": "ot"}):
        plans.cache.clear()
        draws = []
        for _ in range(2):
            torch.manual_seed(0)
            draws.append((fm.sample_path(torch.ones(5, 3), **options).x_t, torch.rand(1)))
        torch.testing.assert_close(*draws, rtol=0, atol=0)


def test_threads_share_a_cache_that_keeps_turning_over(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 4)
    plans.cache.clear()

    def work(seed):
        rng = random.Random(seed)
        for _ in range(100):
            x, dt = torch.ones(rng.randint(1, 8), 9000), rng.random()
            assert_near(fm.euler_step(x, 2 * x, dt), (1 + 2 * dt) * x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
