"""A loss is that of the batch as drawn, or an error, however the batch is edited and run."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fmkernels as fm
from tests.helpers import assert_near

MODES = {
    "eager": lambda function: function,
    "inference": lambda function: torch.inference_mode()(function),
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("given", [True, False])
def test_the_models_time_is_its_own_to_edit(backend, mode, given):
    def step(x1, t):
        batch = fm.sample_path(x1, t=t if given else fm.Uniform(levels=(0.5, 0.5)), predict="data")
        times = batch.t
        times *= 1000
        return batch.loss(x1 + 1, space="velocity")

    t = torch.full((3,), 0.5)
    assert MODES[mode](step)(torch.randn(3, 4), t).item() == pytest.approx(4, rel=1e-5)
    assert t.tolist() == [0.5] * 3


def assert_as_drawn_or_refused(loss, expected):
    try:
        found = loss()
    except Exception as error:  # the compiler wraps it in its own
        if "modified in place after sample_path" not in str(error):
            raise
    else:
        assert_near(found, expected, 1e-5)


@pytest.mark.parametrize("edited", ["x0", "x1", "t"])
@pytest.mark.parametrize("edited_in", ["between", "with the loss"])
@pytest.mark.parametrize("scoring", MODES)
@pytest.mark.parametrize("drawing", MODES)
@pytest.mark.sampled(5)
def test_an_edit_between_the_passes(drawing, scoring, edited_in, edited):
    def draw(x0, x1, t):
        return fm.sample_path(x1, x0=x0, t=t, path=fm.LinearVP())

    def score(batch, pred, victim):
        if victim is not None:
            victim *= 0.5
        return batch.loss(pred) + batch.rearranged(lambda x: x[:, 1:]).loss(pred[:, 1:])

    with torch.inference_mode(drawing == "inference"):
        inputs = {"x0": torch.randn(3, 4), "x1": torch.randn(3, 4), "t": torch.rand(3)}
    pred, fast = torch.randn(3, 4), MODES[scoring](score)
    batch = MODES[drawing](draw)(**inputs)
    expected = fast(batch, pred, None)
    assert_near(expected, score(draw(**inputs), pred, None), 1e-5)
    with torch.inference_mode(drawing == "inference"):
        if edited_in == "between":
            inputs[edited] *= 0.5
            assert_as_drawn_or_refused(lambda: fast(batch, pred, None), expected)
        else:
            assert_as_drawn_or_refused(lambda: fast(batch, pred, inputs[edited]), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("name", ["x0", "x1"])
def test_an_edit_through_the_batch_itself(mode, size, name):
    def draw(x1):
        return fm.sample_path(x1, coupling="ot" if name == "x0" else None)

    batch = MODES[mode](draw)(torch.randn(2, size))
    expected = batch.loss(batch.x_t), batch.target()
    with torch.inference_mode(mode == "inference"):
        getattr(batch, name).add_(5)
    assert_as_drawn_or_refused(lambda: batch.loss(batch.x_t), expected[0])
    assert_as_drawn_or_refused(batch.target, expected[1])


@pytest.mark.parametrize("shape", [(8, 8), (2, 40_000)])
def test_data_from_inference_mode_trains(backend, shape):
    shape = (2, 100) if backend == "triton" else shape
    with torch.inference_mode():
        x0, x1, t = torch.randn(shape), torch.randn(shape), torch.rand(shape[0])
        mask, weight = torch.ones(shape[0], dtype=torch.bool), torch.ones(shape[0])
    pred = torch.randn(shape, requires_grad=True)
    batch = fm.sample_path(x1)
    for loss, target in (
        (batch.loss(pred), batch.target()),
        (fm.cfm_loss(pred, x0, x1, t, mask=mask, weight=weight), x1 - x0),
        (fm.regression_loss(fm.interpolate(pred, pred, t), x1), x1),
    ):
        assert_near(torch.autograd.grad(loss, pred)[0], 2 * (pred - target) / pred.numel(), 1e-5)


def test_editing_a_coefficient_before_the_backward_pass_is_an_error(backend):
    x, t = torch.randn(3, 4, requires_grad=True), torch.rand(3)
    x_t = fm.interpolate(torch.randn(3, 4), x, t)
    t *= 0.5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x_t.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_generator_under_checkpointing_is_refused(reentrant):
    def loss(gain):
        batch = fm.sample_path(torch.ones(3, 4), generator=generator)
        return batch.loss(gain * batch.x_t)

    generator, gain = torch.Generator(), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="default generator or a seed"):
        checkpoint(loss, gain, use_reentrant=reentrant).backward()


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_checkpointing_may_recompute_by_another_route(backend, watched):
    def loss(pred):
        velocity = fm.convert(pred, x, t, source="data", to="velocity")
        return fm.cfm_loss(velocity, x, -x, t, path=fm.Cosine(), weight=fm.MinSNRWeighting())

    def mode(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    x, t, pred = torch.randn(3, 4), 0.9 * torch.rand(3), torch.randn(3, 4, requires_grad=True)
    with mode("forward"):
        result = checkpoint(loss, pred, use_reentrant=False)
    with mode("backward"):
        result.backward()
    assert_near(pred.grad, torch.autograd.grad(loss(pred), pred)[0], 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lazily", [False, True])
def test_a_model_that_edits_the_samplers_state(mode, lazily):
    def model(x, t):
        cond = torch.ones_like(x)
        return fm.Guided(cond=cond, uncond=(lambda: x.fill_(1)) if lazily else x.fill_(1))

    def run(x0):
        return fm.sample(model, x0, steps=2, guidance=fm.CFG(2.0))

    x0 = torch.randn(2, 3)
    if mode == "eager":
        with pytest.raises(RuntimeError, match="modified x in place"):
            run(x0)
    else:
        assert_near(MODES[mode](run)(x0), x0 + 1)


@pytest.mark.parametrize("learned", ["t", "path"])
@pytest.mark.parametrize("mask_shape", [(2,), (2, 3)])
def test_a_mask_hides_a_pole_from_every_gradient(backend, learned, mask_shape):
    x0, x1, pred = torch.randn(3, 2, 3).unbind()
    power, t = torch.tensor(1.5, requires_grad=True), torch.tensor([0.5, 1.0], requires_grad=True)
    path = fm.CustomPath(lambda t: t**power, lambda t: 1 - t**power)
    leaf, path, t = (t, fm.Linear(), t) if learned == "t" else (power, path, t.detach())

    def gradient(rows, mask):
        batch = fm.sample_path(x1[rows], x0=x0[rows], t=t[rows], path=path, predict="data")
        loss = batch.loss(pred[rows] + batch.x_t, space="velocity", mask=mask)
        return torch.autograd.grad(loss, leaf)[0]

    mask = (t < 1).view(2, *[1] * (len(mask_shape) - 1)).expand(mask_shape)
    assert_near(gradient(slice(2), mask), gradient(slice(1), None), 1e-5)
