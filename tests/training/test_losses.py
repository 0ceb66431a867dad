import random

import pytest
import torch

import fmkernels as fm
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_shape
from tests.helpers import (
    DTYPES,
    assert_near,
    assert_rounded_once,
    lead,
)


def exact_loss(difference, weight=None, mask=None, reduction="mean", penalty="squared"):
    if isinstance(penalty, fm.PseudoHuber):
        c = lead(penalty.c, difference)
        values = 2 * c * ((difference**2 + c**2).sqrt() - c)
    else:
        values = difference**2 if penalty == "squared" else difference.abs()
    selected = lead(1 if mask is None else mask, values).expand(values.shape)
    values = values * selected * lead(1 if weight is None else weight, values)
    if reduction in ("none", "sum"):
        return values if reduction == "none" else values.sum()
    rows = (len(values), -1) if reduction == "sample" else (-1,)
    count = selected.reshape(rows).sum(-1)
    return values.reshape(rows).sum(-1) / count.where(count != 0, 1)


def check_random_case(seed, most):
    rng = random.Random(seed)
    shape = random_shape(rng, most)

    def tensor(shape, draw=torch.randn, dtypes=DTYPES):
        return random_layout(rng, draw(shape).to(rng.choice(dtypes)))

    def leading(dtypes):
        return tensor(random_leading_shape(rng, shape), torch.rand, dtypes)

    pred, x1, t = tensor(shape).requires_grad_(), tensor(shape), leading([torch.float32])
    x0 = rng.choice([tensor(shape), fm.noise_like(x1)])
    options = {
        "weight": rng.choice([None, 0.3, leading(DTYPES)]),
        "mask": rng.choice([None, leading(DTYPES) > 0.4, leading([torch.float32])]),
        "reduction": rng.choice(["mean", "sum", "none", "sample" if shape else "mean"]),
        "penalty": rng.choice(
            ["squared", "absolute", fm.PseudoHuber(leading([torch.float32]) + 0.1)]
        ),
    }
    loss = fm.cfm_loss(pred, x0, x1, t, **options)
    source = x0.materialize(torch.float64) if isinstance(x0, fm.Noise) else x0.double()
    exact_pred = pred.detach().double().requires_grad_()
    exact = exact_loss(exact_pred - x1.double() + source, **options)
    wide = torch.float64 in (pred.dtype, x1.dtype)
    assert loss.dtype == (torch.float64 if wide else torch.float32)
    tolerance = 1e-12 if wide else 5e-6
    torch.testing.assert_close(loss.double(), exact, rtol=tolerance, atol=tolerance)

    upstream = torch.rand_like(loss)
    (gradient,) = torch.autograd.grad(loss, pred, upstream)
    (exact_gradient,) = torch.autograd.grad(exact, exact_pred, upstream.double())
    assert_rounded_once(gradient, exact_gradient, 100 * exact_gradient.abs().max().item())


def test_random_options_and_layouts(backend):
    for seed in range(25):
        check_random_case(seed, 3000)


def test_random_options_and_layouts_on_every_instruction_set(instruction_set, set_threads):
    set_threads(3)
    for seed in range(150):
        check_random_case(seed, 70_000)


@pytest.mark.parametrize("reduction", ["mean", "sum", "sample", "none"])
@pytest.mark.parametrize("shape", [(700, 2), (3, 5000), (2, 3, 4, 5)])
def test_regression_loss(backend, reduction, shape):
    pred, target = torch.randn(shape).bfloat16(), torch.randn(shape)
    loss = fm.regression_loss(pred, target, reduction=reduction)
    assert_near(loss, exact_loss(pred.double() - target, reduction=reduction))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_input_gives_zero(backend, shape):
    pred = torch.zeros(shape, requires_grad=True)
    batch = fm.sample_path(torch.zeros(shape))
    loss = batch.loss(pred)
    loss.backward()
    assert loss == 0
    assert pred.grad.shape == shape
    assert batch.loss(pred, reduction="sample").tolist() == [0] * shape[0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16, torch.int64])
def test_a_mask_selects(backend, dtype):
    mask = (torch.arange(6) % 2).expand(4, 6)[..., None].to(dtype)
    pred = torch.ones(4, 6, 5)
    pred[:, ::2] = torch.nan
    pred.requires_grad_()
    loss = fm.regression_loss(pred, torch.zeros(4, 6, 5), mask=mask)
    assert loss == 1
    assert_near(torch.autograd.grad(loss, pred)[0], (mask * 2.0 / 60).expand(4, 6, 5), 4e-3)

    for reduction in ("mean", "sample"):
        nothing = fm.regression_loss(
            pred, pred + 1, mask=torch.zeros_like(mask), reduction=reduction
        )
        assert not nothing.any()
        assert not torch.autograd.grad(nothing.sum(), pred)[0].any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_masked_nan_reaches_no_gradient(backend, create_graph):
    mask = torch.tensor([[True, False, True]] * 2)
    pred, x0, x1 = (torch.randn(2, 3, 4).where(mask[..., None], torch.nan) for _ in range(3))
    inputs = [x.requires_grad_() for x in (pred, x0, x1, torch.rand(2), torch.rand(2))]
    loss = fm.cfm_loss(*inputs[:4], path=fm.Cosine(), weight=inputs[4], mask=mask)
    for gradient in torch.autograd.grad(loss, inputs, create_graph=create_graph):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_a_zero_weight_does_not_hide_nan(backend):
    pred = torch.full((2, 3), torch.nan)
    assert fm.regression_loss(pred, pred, weight=torch.zeros(2)).isnan()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_denominator_replaces_the_count(backend, as_tensor):
    pred, target, mask = (
        torch.randn(4, 6, requires_grad=True),
        torch.randn(4, 6),
        torch.rand(4, 6) > 0.5,
    )
    loss = fm.regression_loss(
        pred, target, mask=mask, denominator=torch.tensor(77) if as_tensor else 77
    )
    difference = (pred.double() - target) * mask
    assert_near(loss, difference.square().sum() / 77)
    assert_near(torch.autograd.grad(loss, pred)[0], 2 * difference / 77)


def test_pseudo_huber_keeps_its_accuracy_for_small_errors(backend):
    pred = torch.tensor([1e-6, 1e-3, 0.0, 1e6])
    loss = fm.regression_loss(pred, torch.zeros(4), penalty=fm.PseudoHuber(1.0), reduction="none")
    assert loss.tolist() == pytest.approx([1e-12, 1e-6, 0, 2e6 - 2], rel=1e-6, abs=0)


def test_the_target_is_never_rounded(backend):
    x1 = torch.randn(4, 17_000 if backend == "cpu" else 100).bfloat16()
    batch = fm.sample_path(x1)
    target = x1.double() - batch.x0.materialize(torch.float64)
    pred = (target + 0.01 * torch.randn_like(target)).float().requires_grad_()
    batch.loss(pred, reduction="sum").backward()
    assert_near(pred.grad, 2 * (pred - target), 1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sample"])
def test_losses_repeat_bit_for_bit_across_threads(set_threads, reduction):
    pred, x1, t = torch.randn(3, 200_003), torch.randn(3, 200_003), torch.rand(3)
    options = {"mask": torch.rand(3, 200_003), "reduction": reduction}
    losses = []
    for threads in (1, 2, 2, 3, 7):
        set_threads(threads)
        losses.append(fm.cfm_loss(pred, fm.noise_like(x1, seed=1), x1, t, **options))
    assert all(torch.equal(loss, losses[0]) for loss in losses)


@pytest.mark.parametrize("constant", [False, True])
def test_accuracy_over_a_hundred_million_elements(instruction_set, constant):
    row = torch.full((10**5,), 1.1) if constant else torch.randn(10**5)
    pred = row.expand(1000, -1)
    loss = fm.regression_loss(pred, torch.zeros(()).expand_as(pred))
    assert_near(loss, row.double().square().mean(), 1e-6)


def test_more_than_two_to_the_31_elements():
    """Views of little memory, so that indices pass 2^31 quickly. `make stress` uses real memory."""
    rows = torch.arange(2**15 + 1.0)
    pred = rows[:, None].expand(-1, 2**16)
    loss = fm.regression_loss(pred, torch.zeros(()).expand_as(pred), reduction="sample")
    assert_near(loss, rows.double() ** 2)


def test_offsets_beyond_two_to_the_31(backend):
    # The pages in between are never touched.
    pred = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1))
    pred.copy_(torch.randn(3, 64))
    loss = fm.regression_loss(pred, torch.zeros(3, 64), reduction="sample")
    assert_near(loss, pred.double().square().mean(1))


@pytest.mark.parametrize("c", [torch.tensor([torch.inf, 1e30]), 1e30])
def test_a_huge_huber_constant_gives_the_squared_error(backend, c):
    pred, target = torch.randn(2, 5, requires_grad=True), torch.randn(2, 5)
    c = c.to(pred.device) if isinstance(c, torch.Tensor) else c
    loss = fm.regression_loss(pred, target, penalty=fm.PseudoHuber(c))
    assert_near(loss, (pred - target).square().mean())
    assert_near(torch.autograd.grad(loss, pred)[0], (pred - target) / 5)
