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
