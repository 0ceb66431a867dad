import pickle
from copy import deepcopy

import pytest
import torch

import fmkernels as fm
from fmkernels.bench.recipes import pack, patches
from fmkernels.bench.timing import memory_use
from tests.helpers import DTYPES, KINDS, Mixture, assert_near


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "t", [None, 0.25, torch.tensor(0.25), torch.full((4, 1, 1), 0.25).half(), fm.Uniform(axes=0)]
)
def test_the_model_gets_one_time_per_sample_at_full_precision(dtype, t):
    batch = fm.sample_path(torch.zeros(4, 3, 2, dtype=dtype), t=t)
    assert batch.t.shape == (4,)
    assert batch.t.dtype == (dtype if dtype == torch.float64 else torch.float32)
    assert batch.x_t.dtype == batch.target().dtype == dtype


def test_a_generator_repeats_the_whole_batch():
    x1, path = torch.randn(4, 3), fm.ConstantNoise(1.0)
    state = torch.get_rng_state()
    a, b = (
        fm.sample_path(x1, path=path, generator=torch.Generator().manual_seed(3)) for _ in range(2)
    )
    assert torch.equal(a.x_t, b.x_t)
    assert torch.equal(state, torch.get_rng_state())


VIEWS = {
    "slice": (lambda x: x[:, 1:, :, :3], True),
    "patches": (patches, True),
    "swap": (lambda x: x.transpose(0, 1), True),
    "flatten": (torch.flatten, True),
    "pack": (pack, False),
    "flip": (lambda x: x.flip(0), False),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("time_shape", [(3,), (3, 1, 4, 6)])
def test_a_rearranged_batch_follows_each_element(backend, name, time_shape):
    view, stays_a_seed = VIEWS[name]
    x1 = torch.randn(3, 3, 4, 6)
    batch = fm.sample_path(x1, t=torch.rand(time_shape), path=fm.BrownianBridge(0.5, fm.Cosine()))
    moved = batch.rearranged(view)
    assert isinstance(moved.x0, fm.Noise) == stays_a_seed
    assert torch.equal(moved.x_t, view(batch.x_t))
    assert_near(
        moved.loss(view(x1), reduction="none"), view(batch.loss(x1, reduction="none")), 1e-5
    )


@pytest.mark.parametrize("shape", [(8, 1000), (8, 20_000)])
def test_memory_held_for_backward(backend, shape):
    x1, pred = torch.randn(shape).bfloat16(), torch.randn(shape).bfloat16().requires_grad_()
    if backend == "triton" and x1.is_cpu and x1.numel() > 10_000:
        pytest.skip("the interpreter is slow, and Triton has no threshold of size")

    def forward():
        batch = fm.sample_path(x1)
        return batch, batch.loss(pred)

    _, held = memory_use(forward, x1.device)
    assert held - x1.nbytes <= 4096 + (0 if backend == "triton" else 4 * x1.numel())


def train(loss_of, steps, rate=1e-2):
    """An MLP of (x, t), and its losses."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 64), torch.nn.SiLU(), torch.nn.Linear(64, 64), torch.nn.SiLU()]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(net.parameters(), rate, fused=True)

    def model(x, t):
        return net(torch.cat([x, 4 * t[:, None] - 2], 1))

    losses = []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        loss = loss_of(model, Mixture().draw(512, 1.0).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, torch.tensor(losses)


def test_fused_and_plain_training_follow_the_same_curve():
    def fused(model, x1):
        batch = fm.sample_path(x1, t=torch.rand(len(x1)))
        return batch.loss(model(batch.x_t, batch.t))

    def plain(model, x1):
        t, x0 = torch.rand(len(x1)), fm.noise_like(x1).materialize()
        return (model(t[:, None] * x1 + (1 - t[:, None]) * x0, t) - (x1 - x0)).square().mean()

    curve = train(fused, 200)[1]
    assert_near(curve, train(plain, 200)[1], 1e-4)
    assert curve[-20:].mean() < 0.75 * curve[0]


@pytest.mark.parametrize("predict", KINDS)
def test_training_recovers_the_mixtures_field(predict):
    def loss_of(model, x1):
        batch = fm.sample_path(x1, predict=predict)
        return batch.loss(model(batch.x_t, batch.t), space="noise" if predict == "score" else None)

    model, mixture = train(loss_of, 1500)[0], Mixture()
    for t in (0.3, 0.5, 0.7):
        x = mixture.draw(2000, t).float()
        exact = mixture.field(x, t, predict)
        assert (model(x, torch.full((2000,), t)) - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("size", [8, 2**14])
def test_masked_nan_does_not_reach_a_learned_schedule(size):
    x1, mask = torch.randn(4, 2, size), torch.tensor([[True, False]] * 4)
    power = torch.tensor(1.5, requires_grad=True)
    path, gradients = fm.CustomPath(lambda t: t**power, lambda t: 1 - t**power), []
    for hidden in (0.0, torch.nan):
        x1[:, 1] = hidden
        torch.manual_seed(0)
        loss = fm.sample_path(x1, path=path).loss(torch.zeros_like(x1), mask=mask)
        gradients += torch.autograd.grad(loss, power)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_any_view_of_the_data_rearranges_the_batch(axes, memory_format):
    x1, pred = (torch.randn(4, 6, 3, 2).contiguous(memory_format=memory_format) for _ in range(2))
    order = x1.dim_order()
    batch = fm.sample_path(x1, t=fm.Uniform(axes=axes), path=fm.Cosine())
    for shape in [(-1,), (4, -1), (-1, 6)]:

        def view(x, shape=shape):
            return x.permute(order).view(shape)

        losses = batch.rearranged(view).loss(view(pred), reduction="none")
        torch.testing.assert_close(losses, view(batch.loss(pred, reduction="none")))


def test_a_rearranged_batch_under_torch_func():
    x1, pred = torch.randn(2, 4, 6)

    def loss(pred):
        batch = fm.sample_path(x1, x0=fm.noise_like(x1, seed=1))
        return batch.rearranged(lambda x: x[:, :3]).loss(pred[:, :3])

    expected = torch.autograd.grad(loss(pred.requires_grad_()), pred)[0]
    torch.testing.assert_close(torch.func.grad(loss)(pred), expected)


@pytest.mark.parametrize("copied", [deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copied_batch_gives_the_same_loss_and_still_notices_edits(copied):
    batch, pred = fm.sample_path(torch.randn(4, 6)), torch.randn(4, 6)
    twin = copied(batch)
    assert twin.loss(pred) == batch.loss(pred)
    twin.x1.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        twin.loss(pred)


def test_one_token_keeps_its_axis_of_times():
    assert fm.sample_path(torch.randn(1, 1, 3), t=fm.Uniform(axes=2)).t.shape == (1, 1)
