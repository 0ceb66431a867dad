"""Bad input: clear errors from the public functions, and no way past the kernels' bounds."""

import pytest
import torch

import fmkernels as fm
from tests.helpers import assert_near

X, T = torch.ones(4, 3, 5), torch.full((4,), 0.5)


def identity(x, t):
    return x


def pair(x, t):
    return fm.Guided(cond=x, uncond=x)


# fmt: off
MISTAKES = [
    (lambda: fm.interpolate(X, X.long(), T), TypeError, "x1 must be float32.*int64"),
    (lambda: fm.interpolate(X.numpy(), X, T), TypeError, "x0 must be a tensor, got ndarray"),
    (lambda: fm.interpolate(X.to_sparse(), X, T), TypeError, "x0 must be a dense"),
    (lambda: fm.interpolate(X[:1], X, T), ValueError, r"x0 has shape \[1, 3, 5\].*\[4, 3, 5\]"),
    (lambda: fm.interpolate(X.to("meta"), X, T), ValueError, "x0 is on meta, but x1 is on cpu"),
    (lambda: fm.interpolate(fm.noise_like(X[0]), X, T), ValueError, r"x0 has shape \[3, 5\]"),
    (lambda: fm.interpolate(X, X, torch.rand(5)), ValueError, r"t has shape \[5\]"),
    (lambda: fm.interpolate(X, X, T[:, None]), ValueError, r"t has shape \[4, 1\]"),
    (lambda: fm.interpolate(X, X, T.long()), TypeError, "t must be float32"),
    (lambda: fm.interpolate(X, X, T.to("meta")), ValueError, "t is on meta"),
    (lambda: fm.interpolate(X, X, "0.5"), TypeError, "t must be a number or a tensor"),
    (lambda: fm.interpolate(X, X, 500), ValueError, r"t must lie in \[0, 1\]"),
    (lambda: fm.interpolate(X, X, T, path="linear"), TypeError, "path must be a path"),
    (lambda: fm.interpolate(X, X, T, path=fm.Linear), TypeError, "path must be a path"),
    (lambda: fm.interpolate(X, X, T, noise=X), ValueError, "noise is for a path with a noise term"),
    (lambda: fm.interpolate(X, X, T, path=fm.ConstantNoise(0.1)), ValueError, "pass noise="),
    (lambda: fm.interpolate(X, X, T, path=fm.CustomPath(sum, sum)), ValueError, r"alpha\(t\) must"),
    (lambda: fm.interpolate_with_target(X, X, T, predict=None), ValueError, "predict must be"),
    (lambda: fm.sample_path(X, predict="v"), ValueError, "predict must be one of.*'v'"),
    (lambda: fm.sample_path(X).loss(X, space="x0"), ValueError, "space must be one of"),
    (lambda: fm.sample_path(X).loss(X[:, :2]), ValueError, r"pred has shape \[4, 2, 5\]"),
    (lambda: fm.sample_path(X).loss(X, floor=-1), ValueError, "floor must lie"),
    (lambda: fm.sample_path(X).rearranged(len), TypeError, "the result of view"),
    (lambda: fm.regression_loss(X[:1], X[:1], weight=T[:2]), ValueError, r"\[2\].*\[1, 3, 5\]"),
    (lambda: fm.regression_loss(X, X, mask=X[:, 0]), ValueError, r"mask has shape \[4, 5\]"),
    (lambda: fm.regression_loss(X, X, mask=1), TypeError, "mask must be a tensor"),
    (lambda: fm.regression_loss(X, X, reduction="avg"), ValueError, "reduction must be one of"),
    (lambda: fm.regression_loss(X, X, penalty="l1"), ValueError, "penalty must be"),
    (lambda: fm.regression_loss(X, X, weight=fm.SD3Weighting()), TypeError, "there is no t"),
    (lambda: fm.regression_loss(X, X, denominator=2, reduction="sum"), ValueError, "denominator"),
    (lambda: fm.regression_loss(X, X, denominator=T), ValueError, "denominator must be one number"),
    (lambda: fm.regression_loss(T[0], T[0], reduction="sample"), ValueError, "batch axis"),
    (lambda: fm.convert(X, X, T, source="eps", to="data"), ValueError, "source must be one of"),
    (lambda: fm.noise_like(X, seed=1.5), TypeError, "seed must be an integer"),
    (lambda: fm.noise_like(X, seed=2**64), ValueError, "seed must fit in 64 bits"),
    (lambda: fm.noise_like(X, seed=T), TypeError, "seed must be one int64"),
    (lambda: fm.noise_like(X, seed=1, generator=torch.Generator()), ValueError, "not both"),
    (lambda: fm.sample_path(X, generator=3), TypeError, "generator must be a torch.Generator"),
    (lambda: fm.noise_like(T, full_shape=[9], offset=[1.5]), TypeError, "offset must be an int"),
    (lambda: fm.guide(pair(X, T), X, 1.0, fm.APG(3.0)), ValueError, "t = 1.0 is a pole"),
    (lambda: fm.log_likelihood(identity, X, times=[0, 1]), ValueError, "times must run from the"),
    (lambda: fm.noise_like(T, full_shape=[5], offset=[2]), ValueError, "does not fit"),
    (lambda: fm.Linear(sigma_min=-0.1), ValueError, "sigma_min must lie"),
    (lambda: fm.Polynomial(0), ValueError, r"n must lie in \(0, inf\)"),
    (lambda: fm.BrownianBridge(float("nan")), ValueError, "sigma must lie"),
    (lambda: fm.PseudoHuber(0), ValueError, "c must lie"),
    (lambda: fm.LogitNormal(std=0), ValueError, "std must lie"),
    (lambda: fm.Mode(5), ValueError, "scale must lie"),
    (lambda: fm.Uniform(levels=(0.9, 0.1)), ValueError, r"levels\[1\] must lie"),
    (lambda: fm.use_backend("cuda").__enter__(), ValueError, "backend must be one of"),
    (lambda: fm.euler_step(X, X, 0.1, guidance=2), ValueError, "guidance needs v_uncond"),
    (lambda: fm.euler_step(X, X, 0.1, out=X.half()), TypeError, "out is torch.float16"),
    (lambda: fm.euler_step(X, X, 0.1, out=X[0].expand(4, 3, 5)), ValueError, "share one memory"),
    (lambda: fm.euler_step(X, X.clone().requires_grad_(), 1, out=X), ValueError, "requires grad"),
    (lambda: fm.sample(None, X), TypeError, "model must be callable"),
    (lambda: fm.sample(identity, X, steps=0), ValueError, "steps must be at least 1"),
    (lambda: fm.sample(identity, X, steps=2.5), TypeError, "steps must be an integer"),
    (lambda: fm.sample(identity, X, steps=2, times=[0, 1]), ValueError, "times is the whole grid"),
    (lambda: fm.sample(identity, X, times=[0.5]), ValueError, "at least two times"),
    (lambda: fm.sample(identity, X, times=[0, 0.5, 0.5, 1]), ValueError, "0.5 follows 0.5"),
    (lambda: fm.sample(identity, X, times=[0, float("nan")]), ValueError, "must be finite"),
    (lambda: fm.sample(identity, X, times=[0, 999], predict="data"), ValueError, "times must lie"),
    (lambda: fm.sample(identity, X, start=1.0), ValueError, "no step is left"),
    (lambda: fm.sample(identity, X, method="rk45"), ValueError, "method must be one of"),
    (lambda: fm.sample(identity, X, method="rk4", diffusion=1), ValueError, "with diffusion"),
    (lambda: fm.sample(identity, X, diffusion="cosine"), ValueError, "diffusion must be one of"),
    (lambda: fm.sample(identity, X, diffusion=-1), ValueError, "diffusion must lie"),
    (lambda: fm.sample(identity, X, method="dopri5", atol=-1), ValueError, "atol must lie"),
    (lambda: fm.sample(identity, X, method="dopri5", atol=0, rtol=0), ValueError, "both be 0"),
    (lambda: fm.CFG(3, interval=(100, 800)), ValueError, r"interval\[0\] must lie in \[0, 1\]"),
    (lambda: fm.regression_loss(X, X, denominator=-T[0]), ValueError, r"denominator must lie in"),
    (lambda: fm.regression_loss(X, X, denominator=(-T[:1]).requires_grad_()),
     ValueError, "denominator must lie in"),
    (lambda: fm.PseudoHuber(-T), ValueError, r"c must lie in \(0, inf\]"),
    (lambda: torch.compile(fm.interpolate, backend="eager")(X, X, 500), ValueError, "t must lie"),
    (lambda: fm.sample(identity, X, guidance=3.0), TypeError, "guidance must be a rule"),
    (lambda: fm.sample(identity, X, guidance=fm.CFG(3)), TypeError, "must return Guided"),
    (lambda: fm.sample(pair, X), TypeError, "the model returned Guided"),
    (lambda: fm.sample(pair, X, method="dopri5", guidance=fm.APG(2, momentum=-1)),
     ValueError, "fixed"),
    (lambda: fm.sample(lambda x, t: x[0], X), ValueError, "the model's output has shape"),
    (lambda: fm.sample(lambda x, t: (x, x), X), TypeError, "the model's output must be a tensor"),
    (lambda: fm.sample(lambda x, t: x.neg_(), X), RuntimeError, "modified x in place"),
    (lambda: fm.sde_step(X, X, 1.0, -0.1, diffusion=1), ValueError, "is a pole"),
    (lambda: fm.Guided(X, X), TypeError, "positional"),
    (lambda: fm.log_likelihood(identity, X, method="unipc"), ValueError, "method must be one of"),
    (lambda: fm.log_likelihood(lambda x, t: x.detach(), X), RuntimeError, "has no gradient"),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named_and_change_nothing(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
    assert (X == 1).all()


def test_out_may_be_an_input_or_lie_between_its_rows(backend):
    x, v = torch.randn(4, 6).chunk(2, dim=1)
    expected = x + 0.5 * v
    assert fm.euler_step(x, v, 0.5, out=x) is x
    assert_near(x, expected)
    expected = x + 0.5 * v
    assert_near(fm.euler_step(x, v, 0.5, out=v[:]), expected)


def test_out_must_not_partly_overlap_an_input(backend):
    memory = torch.arange(37.0)
    square, apart = memory[:36].view(6, 6), torch.ones(6, 6)
    fm.euler_step(apart.clone(), apart, 0.5, out=apart.clone())
    for x, dt in ((memory[1:].view(6, 6), 0.5), (square.T, 0.5), (apart, square[0])):
        with pytest.raises(ValueError, match="out partly overlaps"):
            fm.euler_step(x, apart, dt, out=square)
    assert memory.tolist() == list(range(37))


def test_editing_the_data_between_the_passes_is_an_error():
    batch = fm.sample_path(torch.randn(4, 3))
    batch.x1.mul_(1000)
    with pytest.raises(RuntimeError, match="modified in place after sample_path"):
        batch.loss(batch.x_t)


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = torch.ones(4, 100)
    view = x[2:]
    fm.euler_step(view, view, 0.1)
    x.untyped_storage().resize_(0)
    try:
        with pytest.raises(ValueError, match="past the end of its memory"):
            fm.euler_step(view, view, 0.1)
    finally:
        x.untyped_storage().resize_(1600)  # so that a failure can print it
