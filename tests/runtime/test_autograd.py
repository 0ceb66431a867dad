import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from tests.helpers import assert_near, assert_rounded_once


def leaves(*shapes):
    return [
        (0.2 + 0.6 * torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes
    ]


def fixed_noise(x):
    return fm.noise_like(x, seed=4)


FULL = (2, 3, 2)
CASES = {
    "interpolate": (fm.interpolate, FULL, FULL, (2,)),
    "drawn": (lambda x1, t: fm.interpolate(fixed_noise(x1), x1, t), FULL, (2, 1, 2)),
    "with target": (
        lambda x0, x1, t: fm.interpolate_with_target(x0, x1, t, path=fm.Cosine()),
        *(FULL, FULL, (2, 3)),
    ),
    "same tensor twice": (lambda x: fm.cfm_loss(x, x, x, x, path=fm.Cosine()), FULL),
    "euler": (
        lambda x, v, u, dt, g: fm.euler_step(x, v, dt, v_uncond=u, guidance=g),
        *(FULL, FULL, FULL, (), (2,)),
    ),
    "convert": (
        lambda y, x, t: fm.convert(y, x, t, source="score", to="velocity"),
        *(FULL, FULL, (2,)),
    ),
    "loss": (
        lambda p, x0, x1, t, w: fm.cfm_loss(p, x0, x1, t, predict="data", space="noise", weight=w),
        *(FULL, FULL, FULL, (2,), (1, 3, 1)),
    ),
    "weighting": (
        lambda p, x1, t: fm.cfm_loss(
            p,
            fixed_noise(x1),
            x1,
            t,
            path=fm.LinearVP(),
            weight=fm.CosMapWeighting(),
            reduction="sample",
        ),
        *(FULL, FULL, (2,)),
    ),
    "soft mask and huber": (
        lambda p, y, m, c: fm.regression_loss(p, y, mask=m, penalty=fm.PseudoHuber(c)),
        *(FULL, FULL, (2, 3), (2,)),
    ),
    "absolute": (
        lambda p, y: fm.regression_loss(p, y, penalty="absolute", reduction="none"),
        FULL,
        FULL,
    ),
    "prediction alone": (lambda p: fm.regression_loss(p, torch.ones_like(p)), FULL),
    "denominator": (
        lambda p, d: fm.regression_loss(p, torch.ones_like(p), denominator=d),
        FULL,
        (),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3, "triton")
def test_first_and_second_derivatives(backend, name):
    function, *shapes = CASES[name]
    inputs, thorough = leaves(*shapes), backend == "cpu"
    assert torch.autograd.gradcheck(
        function,
        inputs,
        fast_mode=not thorough,
        check_forward_ad=thorough,
        check_batched_grad=thorough,
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=not thorough)


def test_second_derivative_where_pred_depends_on_t(backend):
    def loss(x1, t):
        batch = fm.sample_path(x1, x0=fixed_noise(x1), t=t, path=fm.Cosine())
        return batch.loss(batch.x_t.sin() * batch.t[:, None])

    inputs = leaves((2, 3), (2,))
    first = torch.autograd.grad(loss(*inputs), inputs)
    torch.testing.assert_close(torch.autograd.grad(loss(*inputs), inputs, create_graph=True), first)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(4, 8), (2, 40_000)])
def test_retained_graph_and_changing_upstream(shape):
    pred, batch = torch.randn(shape, requires_grad=True), fm.sample_path(torch.randn(shape))
    exact = 2 * (pred.double() - batch.x1 + batch.x0.materialize()) / pred.numel()
    seen = {}
    for scale in (1.0, 0.3, 0.3, 1.0, 1.0):
        loss = batch.loss(pred)
        for _ in range(2):
            (gradient,) = torch.autograd.grad(loss * scale, pred, retain_graph=True)
            assert_near(gradient, scale * exact)
            assert torch.equal(gradient, seen.setdefault(scale, gradient.clone()))
            gradient.zero_()


def test_a_repeated_backward_pass_follows_new_values_layouts_and_needs(backend):
    upstreams = [
        lambda: torch.randn(2, 4, 6).unbind(),
        lambda: torch.randn(2, 6, 4).mT.unbind(),
        lambda: [torch.randn(4, 6)] * 2,
        lambda: [torch.randn(()).expand(4, 6), None],
        lambda: [None, torch.randn(4, 6)],
    ]
    for needs in [(0,), (1,), (0, 1), (0, 1, 2)]:
        for make_upstream in upstreams * 2:
            x0, x1, t = inputs = torch.randn(4, 6), torch.randn(4, 6), torch.rand(4)
            wanted = [inputs[index].requires_grad_() for index in needs]
            upstream = make_upstream()
            used = [index for index, grad in enumerate(upstream) if grad is not None]
            gradients = [
                torch.autograd.grad(
                    [outputs[index] for index in used],
                    wanted,
                    [upstream[index] for index in used],
                    materialize_grads=True,
                )
                for outputs in (
                    fm.interpolate_with_target(x0, x1, t),
                    (x0.lerp(x1, t[:, None]), x1 - x0),
                )
            ]
            torch.testing.assert_close(*gradients)


def test_editing_a_saved_input_is_an_error(backend):
    pred, target = torch.randn(4, requires_grad=True), torch.randn(4)
    loss = fm.regression_loss(pred, target)
    fm.euler_step(target, target, 1.0, out=target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inputs_that_backward_does_not_need_are_not_saved(backend):
    x, v = torch.randn(4), torch.randn(4, requires_grad=True)
    result = fm.euler_step(x, v, 0.5)
    x.zero_()
    result.mul_(3).sum().backward()
    assert v.grad.tolist() == [1.5] * 4


def test_jvp_gives_the_right_tangent(backend):
    x1, t = torch.randn(3, 5), torch.rand(3)
    noise = fm.noise_like(x1)
    velocity = x1 - noise.materialize()
    _, tangent = torch.func.jvp(lambda t: fm.interpolate(noise, x1, t), (t,), (torch.ones(3),))
    assert_near(tangent, velocity)
    with forward_ad.dual_level():
        x_t = fm.interpolate(noise, x1, forward_ad.make_dual(t, torch.ones(3)))
        assert_near(forward_ad.unpack_dual(x_t).tangent, velocity)


def test_vmap_and_per_sample_gradients(backend):
    pred, x0, x1, t = *torch.randn(3, 4, 2, 5), torch.rand(4, 2)
    assert_near(torch.vmap(torch.func.grad(fm.cfm_loss))(pred, x0, x1, t), 0.2 * (pred - x1 + x0))
    drawn = torch.vmap(lambda x: fm.sample_path(x).x_t, randomness="different")(
        torch.zeros(2, 3, 5)
    )
    assert not torch.equal(drawn[0], drawn[1])


def test_autocast(backend):
    model, batch = torch.nn.Linear(6, 6), fm.sample_path(torch.randn(5, 6))
    with torch.autocast(batch.x_t.device.type, torch.bfloat16):
        pred = model(batch.x_t)
        loss = batch.loss(pred)
    assert (pred.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    assert_near(loss, (pred.double() - batch.target()).square().mean())


def test_float16_gradients_are_scaled_before_they_are_rounded(backend):
    pred = torch.randn(4, 64).half().requires_grad_()
    scaler = torch.amp.GradScaler(pred.device.type, init_scale=2.0**20)
    # The unscaled gradient, about 2e-9, is below the least float16.
    loss = fm.regression_loss(pred, torch.zeros(4, 64), denominator=1e9)
    scaler.scale(loss).backward()
    assert_rounded_once(pred.grad, 2 * pred.detach().double() * 2**20 / 1e9, 0.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_noise(backend, reentrant):
    def loss(gain, x1):
        batch = fm.sample_path(x1)
        return batch.loss(gain * batch.x_t)

    x1, gradients = torch.randn(4, 9), []
    for run in (loss, lambda *inputs: checkpoint(loss, *inputs, use_reentrant=reentrant)):
        torch.manual_seed(1)
        gain = torch.ones(9, requires_grad=True)
        run(gain, x1).backward()
        gradients.append(gain.grad)
    torch.testing.assert_close(*gradients)


def test_inference_mode(backend):
    with torch.inference_mode():
        x1 = torch.randn(3, 4)
        batch = fm.sample_path(x1)
        assert batch.loss(batch.target()) < 1e-12
        assert_near(fm.euler_step(x1.clone(), x1, 1.0, out=batch.x_t), 2 * x1)
        assert_near(fm.sample(lambda x, t: x, x1, steps=1), 2 * x1)


def test_gradient_penalty_on_an_absolute_loss(backend):
    """The derivative of sign arrives as a tensor of zeros that has no memory."""
    x1 = torch.randn(3, 4, requires_grad=True)
    x_t = fm.interpolate(torch.randn(3, 4), x1, torch.rand(3))
    assert not torch.autograd.grad(x_t.sgn().sum() + 0 * x1.sum(), x1)[0].any()
