import itertools
from copy import deepcopy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from tests.helpers import (
    PATHS,
    Attending,
    Mixture,
    assert_near,
    assert_same_distribution,
    exact_predictions,
    lead,
)


def batch(dtype=torch.float32):
    t = torch.rand(6) * 0.8 + 0.1
    s = torch.where(torch.arange(6) % 3 == 1, torch.rand(6), t)
    return *torch.randn(2, 6, 5, 8).to(dtype), t, s


def papers_loss(
    model, x0, x1, t, s, name="linear", power=1.0, improved=False, labels=None, guide=None
):
    """In float64, with the derivative from central differences."""
    x_t, targets = exact_predictions(name, x0, x1, t)
    v, t, s = targets["velocity"], t.double(), s.double()
    own = model(x_t, t, t, labels).detach()
    if guide:
        scale, mix, applies = guide
        uncond = model(x_t, t, t, 0 * labels - 1).detach()
        v = torch.where(
            applies[:, None, None], scale * v + mix * own + (1 - scale - mix) * uncond, v
        )
    along = own if improved else v
    with sdpa_kernel(SDPBackend.MATH):
        u, ahead, behind = [model(x_t + h * along, t + h, s, labels) for h in (0, 1e-5, -1e-5)]
    slope = (ahead - behind) / 2e-5
    errors = (u - (v + lead(s - t, v) * slope).detach()).square().mean((1, 2))
    return (errors / (errors.detach() + 1e-3) ** power).mean()


def assert_same_training(model, loss, exact_model, exact, tolerance=2e-5):
    assert_near(loss, exact, tolerance)
    found, expected = [
        torch.cat([x.flatten() for x in torch.autograd.grad(value, [*own.parameters()])])
        for value, own in ((loss, model), (exact, exact_model))
    ]
    assert_near(found, expected, tolerance)


@pytest.mark.parametrize("name", ["linear", "reversed", "cosine", "custom"])
def test_the_papers_loss_and_gradients(name):
    model, (x0, x1, t, s) = Attending(), batch()
    wide, labels = deepcopy(model).double(), torch.arange(6)
    for power, improved, single_pass in itertools.product([0, 0.75], *[[False, True]] * 2):
        loss = fm.mean_flow_loss(
            *(model, x1),
            **{"x0": x0, "t": t, "s": s, "path": PATHS[name][0], "conditions": {"labels": labels}},
            **{"power": power, "improved": improved, "single_pass": single_pass},
        )
        exact = papers_loss(wide, x0, x1, t, s, name, power, improved, labels)
        assert_same_training(model, loss, wide, exact)


@pytest.mark.parametrize(("mix", "improved"), [(0, False), (0.4, False), (0.4, True), (0, True)])
@pytest.mark.parametrize("dropout", [0, 1])
def test_guidance_in_training(backend, mix, improved, dropout):
    model, (x0, x1, t, s) = Attending(), batch()
    wide, labels = deepcopy(model).double(), torch.arange(6)
    guidance = fm.TrainingGuidance(2.0, {"labels": -1}, mix=mix, interval=(0.3, 1), dropout=dropout)
    options = {"conditions": {"labels": labels}, "guidance": guidance, "improved": improved}
    loss = fm.mean_flow_loss(model, x1, x0=x0, t=t, s=s, **options)
    own, guide = (0 * labels - 1, None) if dropout else (labels, (2.0, mix, t >= 0.3))
    exact = papers_loss(wide, x0, x1, t, s, "linear", 1, improved, own, guide)
    assert_same_training(model, loss, wide, exact)


@pytest.mark.parametrize("name", ["linear", "reversed", "cosine"])
def test_the_exact_mean_velocity_has_no_loss_and_samples_in_any_steps(name):
    """For one datum the conditional flow is the marginal one."""
    path, alpha, beta = PATHS[name]
    x1 = torch.tensor([[1.0, -2.0]]).double().expand(64, 2)

    def model(x, t, s, error=0.0):
        t, s = t[:, None], s[:, None]
        return (alpha(s) * x1 + beta(s) / beta(t) * (x - alpha(t) * x1) - x) / (s - t) + error

    options = {"path": path, "instant": 0, "power": 0}
    assert fm.mean_flow_loss(model, x1, **options) < 1e-16
    assert fm.mean_flow_loss(lambda *inputs: model(*inputs, 0.1), x1, **options) == pytest.approx(
        0.01
    )
    for steps in (None, 3):
        assert_near(
            fm.sample(model, torch.randn_like(x1), method="flow_map", path=path, steps=steps), x1
        )


def test_flow_map_steps(backend):
    mixture, x0, calls = Mixture(means=[[1.0, -1.0]]), torch.randn(3, 2), []

    def model(x, t, s):
        calls.append((t.tolist(), s.tolist()))
        rows = [mixture.flow(*own) for own in zip(x, t.tolist(), s.tolist())]
        return ((torch.stack(rows) - x) / (s - t)[:, None]).to(x.dtype)

    exact = mixture.flow(x0, 0.0, 1.0)
    assert_near(fm.sample(model, x0, method="flow_map"), exact)
    assert calls == [([0] * 3, [1] * 3)]
    assert_near(
        fm.sample(model, x0, method="flow_map", times=[[0, 1], [0, 0.2, 1], [0, 0.5, 1]]), exact
    )
    pair = fm.sample(
        lambda x, t, s: [model(y, t, s) for y in x], [x0, x0.bfloat16()], method="flow_map", steps=2
    )
    assert_near(pair[0], exact)
    assert_near(pair[1], exact, 2e-2)
    for options in ({"predict": "data"}, {"diffusion": 0.5}):
        with pytest.raises(ValueError, match="flow_map"):
            fm.sample(model, x0, method="flow_map", **options)


@pytest.mark.parametrize("path", [fm.Linear(), fm.Linear().reversed()])
@pytest.mark.parametrize(("size", "runs"), [(4000, 1), (1, 400), (3, 200)])
def test_the_law_of_drawn_times(path, size, runs):
    calls = []

    def model(x, t, s):
        calls.append(torch.stack([t, s]).detach())
        return x * t[:, None]

    for _ in range(runs):
        fm.mean_flow_loss(model, torch.zeros(size, 1), path=path)
    assert {x.shape[1] for x in calls[::2]} == {-(-size // 4)}
    t, s = path.noise_level(torch.cat(calls[1::2], 1))
    assert (s <= t).all()
    assert (s < t).float().mean() == pytest.approx(0.25, abs=1e-6 if size > 3 else 0.07)
    low, high = (torch.randn(2, 4000) - 0.4).sigmoid().aminmax(dim=0)
    assert_same_distribution(t, high)
    assert_same_distribution(s[s < t], low)


def test_only_the_gradient_pass_has_a_graph_and_it_is_fused_and_compiled():
    model, (x0, x1, t, s) = Attending(), batch()
    graphs, wide = [], deepcopy(model).double()
    model.compile(backend=lambda graph, inputs: graphs.append(inputs) or graph, fullgraph=True)
    with profile() as profiler:
        loss = fm.mean_flow_loss(model, x1, x0=x0, t=t, s=s)
    assert len(graphs) == 1
    assert not any("softmax" in event.name for event in profiler.events())
    assert_same_training(model, loss, wide, papers_loss(wide, x0, x1, t, s))


def test_inside_a_compiled_step():
    model, (x0, x1, t, s) = Attending(), batch()
    wide = deepcopy(model).double()
    loss = torch.compile(fm.mean_flow_loss, backend="aot_eager")(model, x1, x0=x0, t=t, s=s)
    assert_same_training(model, loss, wide, papers_loss(wide, x0, x1, t, s))


def test_half_precision_masks_and_modes():
    model, (x0, x1, t, s) = Attending(), batch(torch.bfloat16)
    exact = papers_loss(deepcopy(model).double(), x0, x1, t, s, power=0)
    options = {"x0": x0, "t": t, "s": s, "power": 0}
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(fm.mean_flow_loss(model, x1, **options), exact, 2e-2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(fm.mean_flow_loss(model.eval(), x1.float(), **options), exact, 1e-5)
    each = fm.mean_flow_loss(
        model, x1.float(), reduction="sample", mask=torch.arange(6) > 1, **options
    )
    assert (each > 0).tolist() == [False] * 2 + [True] * 4
    assert fm.mean_flow_loss(lambda x, t, s: 2 * x, x1[:0]) == 0


def test_a_generator_gives_all_the_draws():
    model, x1, state = Attending(), batch()[1], torch.get_rng_state()
    losses = [
        fm.mean_flow_loss(model, x1, power=0, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    ]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(state, torch.get_rng_state())


class Normalised(Attending):
    def __init__(self, by_hand):
        super().__init__()
        self.norm = (
            (lambda x: x - x.mean(0))
            if by_hand
            else torch.nn.BatchNorm1d(5, track_running_stats=False)
        )

    def forward(self, x, t, s, labels=None):
        return super().forward(self.norm(x), t, s)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Attending(0.01), "random numbers"),
        (lambda: Normalised(False), "statistics of its batch"),
        (lambda: Normalised(True), "rows alone"),
    ],
)
def test_dropout_and_batch_statistics_need_a_single_pass(build, cause):
    model, (x0, x1, t, s) = build().double(), batch(torch.float64)
    options = {"x0": x0, "t": t, "s": s}
    with pytest.raises(RuntimeError, match=f"{cause}.*single_pass=True"):
        fm.mean_flow_loss(model, x1, **options)
    torch.manual_seed(1)
    loss = fm.mean_flow_loss(model, x1, single_pass=True, **options)

    def seeded(*inputs):
        torch.manual_seed(1)
        return model(*inputs)

    assert_same_training(model, loss, model, papers_loss(seeded, x0, x1, t, s), 1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_statistics_by_hand_are_found_on_every_route(backend, compiled):
    x0, x1, t, s = batch()
    loss = torch.compile(fm.mean_flow_loss, backend="eager") if compiled else fm.mean_flow_loss
    with pytest.raises(RuntimeError, match="rows alone"):
        loss(lambda x, t, s: x - x.mean(0), x1, x0=x0, t=t, s=s)


@torch.no_grad()
def test_statistics_by_hand_are_found_in_a_reused_output():
    x0, x1, *_ = batch()
    buffer = torch.empty_like(x1)
    with pytest.raises(RuntimeError, match="rows alone"):
        fm.mean_flow_loss(
            lambda x, t, s: buffer[: len(x)].copy_(x - x.mean(0)),
            x1,
            x0=x0,
            t=0.2,
            s=torch.tensor([0.5, 0.5, 0.2, 0.2, 0.2, 0.2]),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": 0.5}, "both t and s"),
        ({"s": 0.5}, "both t and s"),
        ({"t": 0.5, "s": 2}, "s must lie"),
        ({"t": torch.rand(6, 5), "s": 1}, "one time for each sample"),
        ({"t": fm.Uniform(axes=2)}, "axes=2"),
        ({"t": 0, "s": 1, "instant": 0.5}, "instant"),
        ({"power": -1}, "power"),
        ({"reduction": "none"}, "reduction"),
        ({"conditions": {"labels": torch.zeros(5)}}, r"conditions\['labels'\]"),
        ({"guidance": fm.CFG(2.0)}, "TrainingGuidance"),
        ({"guidance": fm.TrainingGuidance(2.0, {"text": 0})}, r"unconditional\['text'\]"),
        ({"x0": torch.zeros(6)}, "x0 has shape"),
    ],
)
def test_bad_input_is_named_before_the_model_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fm.mean_flow_loss(lambda *_: pytest.fail("called"), batch()[1], **options)


def test_a_model_without_a_derivative_or_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        fm.mean_flow_loss(lambda x, t, s: x.detach(), batch()[1])
    with pytest.raises(ValueError, match="the model's output has shape"):
        fm.mean_flow_loss(lambda x, t, s: x[:, 0], batch()[1])


def test_group_norm_takes_channels_last():
    network = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.GroupNorm(2, 4))
    x0, x1 = torch.randn(2, 3, 4, 5, 5)
    options = {"x0": x0, "t": 0.2, "s": 0.7, "power": 0}
    plain = fm.mean_flow_loss(lambda x, t, s: network(x), x1, **options)
    x1 = x1.to(memory_format=torch.channels_last)
    assert_near(fm.mean_flow_loss(lambda x, t, s: network(x), x1, **options), plain, 1e-5)


def test_checkpointing_gives_the_same_gradients_but_for_a_single_pass():
    model, (x0, x1, t, s) = Attending(), batch()

    def recomputed(*inputs):
        if not torch.is_grad_enabled():
            return model(*inputs)
        return checkpoint(model, *inputs, use_reentrant=False)

    losses = [fm.mean_flow_loss(own, x1, x0=x0, t=t, s=s) for own in (recomputed, model)]
    assert_same_training(model, losses[0], model, losses[1])
    with pytest.raises(RuntimeError, match="checkpointing"):
        fm.mean_flow_loss(recomputed, x1, single_pass=True)
