import subprocess
import sys

import numpy as np
import pytest
import torch

from fmkernels.integrations import torchcfm as ours
from tests.helpers import assert_near, assert_same_distribution

theirs = pytest.importorskip("torchcfm")

MATCHERS = [name for name in ours.__all__ if name.endswith("Matcher")]
PAIRED = [name for name in MATCHERS if name.startswith(("Exact", "Schrodinger"))]


def both(name, *arguments):
    return getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments)


@pytest.mark.parametrize("sigma", [0.0, 0.3])
@pytest.mark.parametrize("name", MATCHERS)
def test_the_same_inputs_give_the_same_values(backend, name, sigma):
    mine, original = both(name, sigma or (0.01 if "Bridge" in name else 0))
    x0, x1 = torch.randn(2, 6, 3, 4, dtype=torch.float64)
    if name in PAIRED:
        x0 = mine.ot_sampler.sample_plan(x0, x1)[0]
    t = torch.tensor([0, 0.1, 0.5, 0.7, 0.9, 0.99 if "Target" in name else 1], dtype=torch.float64)
    same_t, xt, ut, eps = mine.sample_location_and_conditional_flow(x0, x1, t, return_noise=True)
    assert same_t is t
    assert_near(xt, original.sample_xt(x0, x1, t, eps), 1e-12)
    assert_near(ut, original.compute_conditional_flow(x0, x1, t, xt))
    for hook, arguments in {
        "compute_mu_t": (x0, x1, t),
        "compute_sigma_t": (t,),
        "compute_lambda": (t,),
        "sample_xt": (x0, x1, t, eps),
        "compute_conditional_flow": (x0, x1, t, xt),
    }.items():
        results = (
            torch.as_tensor(getattr(m, hook)(*arguments), dtype=torch.float64)
            for m in (mine, original)
        )
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", MATCHERS)
def test_draws_have_the_same_distribution(name):
    x0, x1 = torch.randn(2, 400, 1) * torch.tensor([1.0, 3.0]).view(2, 1, 1)
    mine, original = (
        [
            torch.cat(part)
            for part in zip(*[m.sample_location_and_conditional_flow(x0, x1) for _ in range(8)])
        ]
        for m in both(name, 0.5)
    )
    for a, b in zip(mine, original, strict=True):
        assert_same_distribution(a, b)


@pytest.mark.parametrize("t_dtype", [None, torch.float32])
@pytest.mark.parametrize("batch", [1, 5])
def test_dtypes_and_shapes_are_the_originals(batch, t_dtype):
    x, t = torch.randn(batch, 3).bfloat16(), t_dtype and torch.rand(batch, 1)
    results = [
        m.sample_location_and_conditional_flow(x, x, t, True) for m in both(MATCHERS[0], 0.1)
    ]
    t, xt, ut, eps = results[1]
    expected = t, xt, ut.to(xt.dtype), eps
    assert [(a.shape, a.dtype) for a in results[0]] == [(b.shape, b.dtype) for b in expected]


def test_the_target_matcher_is_finite_at_the_data_end():
    x1, matcher = torch.randn(4, 3), ours.TargetConditionalFlowMatcher()
    _, xt, ut, eps = matcher.sample_location_and_conditional_flow(x1, x1, torch.ones(4), True)
    assert torch.equal(xt, x1)
    assert_near(ut, x1 - eps)
    assert matcher.compute_conditional_flow(x1, x1, torch.ones(4), xt).isfinite().all()


@pytest.mark.parametrize("name", PAIRED)
def test_labels_stay_with_their_points(name):
    x0, x1, labels = *torch.randn(2, 30, 2), torch.arange(30)
    matcher = getattr(ours, name)(1e-4)
    _, xt, ut, y0, y1, eps = matcher.guided_sample_location_and_conditional_flow(
        x0, x1, labels, labels, torch.full((30,), 0.5), return_noise=True
    )
    assert sorted(y0.tolist()) == y1.tolist()
    assert_near(ut, x1[y1] - x0[y0])
    assert eps.shape == xt.shape


@pytest.mark.parametrize("options", [("exact",), ("sinkhorn", 0.5), ("sinkhorn", 0.05, 1.0, True)])
def test_plans(options):
    mine, original = both("OTPlanSampler", *options)
    x = torch.randn(20, 3, 2, dtype=torch.float64)
    plan = mine.get_map(x[:, 0], x[:, 1])
    assert np.abs(plan - original.get_map(x[:, 0], x[:, 1])).sum() < 1e-3
    counts = np.zeros_like(plan)
    np.random.seed(0)
    np.add.at(counts, mine.sample_map(plan, 200_000), 1 / 200_000)
    assert np.abs(counts - plan).max() < 0.003
    a, b, y0, y1 = mine.sample_plan_with_labels(
        x[:, 0], x[:, 1], torch.arange(20), torch.arange(20)
    )
    assert torch.equal(torch.stack([a, b]), torch.stack([x[y0, 0], x[y1, 1]]))
    if options == ("exact",):
        assert np.array_equal(mine.sample_trajectory(x), original.sample_trajectory(x))


HOOKS = {
    "compute_mu_t": lambda self, x0, x1, t: 2 * x1,
    "compute_sigma_t": lambda self, t: 3 * t,
    "sample_xt": lambda self, x0, x1, t, epsilon: x0 - epsilon,
    "compute_conditional_flow": lambda self, x0, x1, t, xt: xt * x1,
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", MATCHERS)
def test_overridden_hooks_are_honoured(name, hook):
    x0, x1, eps = torch.randn(3, 1, 4)
    methods = {hook: HOOKS[hook], "sample_noise_like": lambda self, x: eps}
    matchers = (type("Own", (getattr(library, name),), methods)(0.3) for library in (ours, theirs))
    results = (
        m.sample_location_and_conditional_flow(x0, x1, torch.tensor([0.3])) for m in matchers
    )
    torch.testing.assert_close(*results)


def test_a_plan_samplers_hooks_are_honoured():
    sampler, x = ours.OTPlanSampler("exact"), torch.arange(4.0)[:, None]
    sampler.get_map = lambda x0, x1: np.eye(4)[::-1]
    assert (sum(sampler.sample_plan(x, x)) == 3).all()
    sampler = ours.OTPlanSampler("exact")
    cheapest = sampler.ot_fn
    sampler.ot_fn = lambda a, b, M: cheapest(a, b, -M)
    assert (sum(sampler.sample_plan(x, x)) == 3).all()


@pytest.mark.parametrize("sizes", [(7, 12), (30, 29), (1, 5), (20, 5)])
@pytest.mark.parametrize("method", ["exact", "unbalanced", "partial"])
def test_the_other_plans(method, sizes):
    x0, x1 = (torch.randn(size, 2, dtype=torch.float64) for size in sizes)
    mine, original = (
        sampler.get_map(x0, x1) for sampler in both("OTPlanSampler", method, 1.0, 0.7)
    )
    assert np.abs(mine - original).sum() < 1e-3


@pytest.mark.parametrize("options", [{}, {"power": 1}, {"method": "sinkhorn", "reg": 1.0}])
@pytest.mark.parametrize("size", [9, 14])
def test_wasserstein(options, size):
    from torchcfm.optimal_transport import wasserstein

    x0, x1 = torch.randn(9, 2, 2).double(), torch.randn(size, 4).double()
    assert ours.wasserstein(x0, x1, **options) == pytest.approx(
        wasserstein(x0, x1, **options), 1e-3
    )


@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
def test_labels_of_any_kind_stay_paired(method):
    x0, x1, index = *torch.randn(2, 9, 2), torch.arange(9)
    matcher = ours.SchrodingerBridgeConditionalFlowMatcher(0.5, method)
    a, b, y0, y1 = matcher.ot_sampler.sample_plan_with_labels(x0, x1, [index, x0], (index, x1))
    assert torch.equal(torch.stack([y0[1], x0[y0[0]], y1[1], x1[y1[0]]]), torch.stack([a, a, b, b]))
    a, b, y0, y1 = matcher.ot_sampler.sample_plan_with_labels(x0, x1, index.numpy(), [*range(9)])
    assert torch.equal(torch.stack([x0[y0], x1[y1]]), torch.stack([a, b]))


@pytest.mark.parametrize("sigma", [-0.3, 1.5, torch.tensor(0.4, requires_grad=True)])
@pytest.mark.parametrize("name", MATCHERS)
def test_any_sigma_and_points_that_broadcast(name, sigma):
    if "Bridge" in name and sigma < 0:
        pytest.skip("the original refuses it too")
    x0, x1, t = torch.randn(1, 3, 4), torch.randint(5, (1, 1, 4)), torch.tensor([0.3])
    x1 = x1.float().expand_as(x0) if name in PAIRED else x1
    mine, original = both(name, sigma)
    _, xt, ut, eps = mine.sample_location_and_conditional_flow(x0, x1, t, return_noise=True)
    expected = original.sample_xt(x0, x1, t, eps)
    assert_near(xt, expected)
    assert_near(ut, original.compute_conditional_flow(x0, x1, t, expected).expand_as(ut), 1e-5)
    if isinstance(sigma, torch.Tensor):
        assert_near(*(torch.autograd.grad(x.sum(), sigma)[0] for x in (xt, expected)), 1e-5)


def test_the_adapters_import_no_peer():
    program = (
        "import sys, fmkernels.integrations.torchcfm, fmkernels.integrations.flow_matching;"
        "assert not {'torchcfm', 'ot', 'flow_matching', 'diffusers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
