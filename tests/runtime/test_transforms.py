"""Forward mode is fused wherever a real tangent is, and right under any nesting of transforms."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap

import fmkernels as fm
from tests.helpers import assert_near


def torch_ops(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function()
    return {event.name for event in profiler.events()}


def dual(function, primal, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, tangent)))


@pytest.mark.parametrize("forward", [dual, lambda f, x, dx: jvp(f, (x,), (dx,))])
@pytest.mark.parametrize("learned", [False, True])
def test_tangents_take_the_kernels(forward, learned):
    x1, pred, t = torch.randn(3, 5), torch.randn(3, 5), torch.rand(3)
    noise, gain = fm.noise_like(x1), torch.ones((), requires_grad=learned)
    for function in (
        lambda t: fm.interpolate(noise, x1, t),
        lambda t: fm.interpolate(fm.noise_like(x1), x1, t, path=fm.Cosine()),
        lambda t: t * fm.interpolate(noise, x1 * gain, 0.5)[:, 0],
        lambda t: fm.euler_step(x1 * t[:, None], pred * gain, 0.5),
        lambda t: fm.cfm_loss(pred * t[:, None], noise, x1, t, weight=t),
    ):
        # The reference draws noise with these, and sums with the last.
        used = torch_ops(lambda function=function: forward(function, t, torch.ones(3)))
        assert not used & {"aten::log", "aten::arange", "aten::sum"}


def both_forms():
    """A loss through drawn noise, and the same in plain torch."""
    x1 = torch.randn(3, 4, dtype=torch.float64)
    noise = fm.noise_like(x1)
    x0 = noise.materialize()

    def ours(t):
        x_t = fm.interpolate(noise, x1, t, path=fm.Polynomial(2))
        return fm.cfm_loss(x_t.sin(), noise, x1, t, weight=t)

    def plain(t):
        x_t = torch.lerp(x0, x1, t[:, None] ** 2)
        return (t[:, None] * (x_t.sin() - x1 + x0).square()).mean()

    return ours, plain


def hessian_product_by_duals(function):
    def product(t):
        leaf = t.clone().requires_grad_()
        return dual(lambda x: torch.autograd.grad(function(x), x)[0], leaf, t.cos()).tangent

    return product


def gradient_of_tangent(function):
    def gradient(t):
        leaf = t.clone().requires_grad_()
        return torch.autograd.grad(jvp(function, (leaf,), (t.cos(),))[1], leaf)[0]

    return gradient


TRANSFORMS = {
    "jvp of jvp": lambda f: lambda t: jvp(lambda t: jvp(f, (t,), (t,))[1], (t,), (t.cos(),))[1],
    "grad of jvp": lambda f: grad(lambda t: jvp(f, (t,), (t,))[1]),
    "jvp of grad": lambda f: lambda t: jvp(grad(f), (t,), (t.cos(),))[1],
    "jacfwd of jacfwd": lambda f: jacfwd(jacfwd(f)),
    "hessian": hessian,
    "vmap of jvp": lambda f: lambda t: vmap(lambda t: jvp(f, (t,), (t,))[1])(t.expand(2, 3)),
    "forward over reverse": hessian_product_by_duals,
    "reverse over forward": gradient_of_tangent,
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_nested_transforms(backend, name):
    t = torch.rand(3, dtype=torch.float64)
    ours, plain = (TRANSFORMS[name](function)(t) for function in both_forms())
    assert_near(ours, plain, 1e-12)


def test_a_tensor_that_outlives_its_transform(backend):
    escaped = []
    grad(lambda x: escaped.append(2 * x) or x.sum())(torch.ones(3))
    assert_near(fm.euler_step(escaped[0], escaped[0], 0.5), torch.full((3,), 3.0))


@pytest.mark.parametrize("transform", [grad, jacfwd, torch.func.jacrev, lambda f: vmap(grad(f))])
def test_a_sampler_has_its_gradient_under_any_transform(backend, transform):
    for run, exact in (
        (lambda x: fm.sample(lambda x, t: x, x, steps=5).sum(), 1.2**5),
        (lambda x: fm.langevin(torch.neg, x, steps=3, dt=0.1, seed=0).sum(), 0.9**3),
    ):
        assert_near(transform(run)(torch.ones(2, 3)), torch.full((2, 3), exact))


@pytest.mark.parametrize("t", [None, fm.LogitNormal(), fm.Stratified(), fm.Beta(2, 3)])
def test_vmap_draws_anew_for_data_that_it_does_not_batch(backend, t):
    def draw(unused):
        batch = fm.sample_path(torch.zeros(3, 5), t=t)
        return batch.t, batch.x_t / (1 - batch.t[:, None])

    for drawn in vmap(draw, randomness="different")(torch.zeros(2)):
        assert not torch.allclose(drawn[0], drawn[1])


@pytest.mark.filterwarnings("ignore")
def test_jit_tracing():
    def step(x1):
        batch = fm.sample_path(x1)
        return batch.loss(fm.euler_step(batch.x_t, x1, 0.5))

    traced, x1 = torch.jit.trace(step, torch.randn(4, 6), check_trace=False), torch.randn(5, 6)
    losses = [(torch.manual_seed(1), function(x1))[1] for function in (traced, step)]
    assert_near(*losses, 1e-5)


def test_float64_gradients_keep_their_precision_where_torch_takes_over():
    x0, x1, pred = torch.randn(3, 4, 8, dtype=torch.float64).unbind()
    leaves = pred.requires_grad_(), torch.rand(1, 8, dtype=torch.float64, requires_grad=True)
    t, options = torch.rand(4), {"path": fm.Cosine(), "weight": leaves[1]}
    found = [
        torch.autograd.grad(fm.cfm_loss(pred, x0, x1, time, **options), leaves)[0]
        for time in (t, t.double())
    ]
    assert_near(*found, 1e-14)
