import io
from pathlib import Path

import pytest
import torch

import fmkernels as fm
from fmkernels.bench.timing import memory_use


def fitted(data, labels=None, **options):
    return fm.SemiDiscreteOT(data, labels).fit(progress=False, **options)


def chi_square(indices, count):
    hits, draws = torch.bincount(indices, minlength=count).double(), len(indices)
    return count * (hits * (hits - 1)).sum() / (draws * (draws - 1)) - 1


def circle(count):
    angles = 6.3 * torch.rand(count)
    return torch.stack([angles.cos(), angles.sin()], 1)


DATA = {
    "one point": lambda: torch.randn(1, 3),
    "a line": lambda: torch.randn(500),
    "clusters, far away": lambda: (
        1e3 + 3 * torch.randn(4, 2).repeat(100, 1) + 0.3 * torch.randn(400, 2)
    ),
    "tiny images": lambda: 1e-20 * torch.randn(300, 3, 4, 4),
    "heavy tails": lambda: (torch.randn(300, 3) / torch.randn(300, 1)).double(),
    "repeated": lambda: (torch.rand(400, 5) < 0.2).bfloat16(),
    "a circle": lambda: circle(200),
}


@pytest.mark.parametrize("name", DATA)
def test_each_datum_gets_its_share(name):
    data = DATA[name]()
    transport = fitted(data)
    found = chi_square(transport.assign(torch.randn(50_000, *data.shape[1:])), len(data))
    assert found - 0.003 <= transport.chi_square <= 0.05


@pytest.mark.parametrize("count", [2, 8, 20, 62])
def test_a_few_points_in_tight_clusters_are_balanced_without_blur(count):
    data = 3 * torch.randn(8, 2)[torch.randint(8, (count,))] + 0.3 * torch.randn(count, 2)
    transport = fitted(data, max_draws=500)
    assert transport.blur == 0
    assert chi_square(transport.assign(torch.randn(50_000, 2)), count) < 0.05


def test_a_tighter_tolerance_is_met():
    transport = fitted(torch.randn(100, 8), tolerance=0.005)
    assert chi_square(transport.assign(torch.randn(200_000, 8)), 100) < 0.005


def test_no_other_pairing_of_a_batch_is_cheaper(backend):
    data, x0 = torch.randn(300, 6) + 4, torch.randn(100, 6)
    with fm.use_backend("cpu" if data.is_cpu else backend):
        transport = fitted(data)
    x1 = data[transport.assign(x0)]
    assert (x0 * x1).sum() >= (x0[fm.ot_permutation(x0, x1)] * x1).sum() - 1e-3


def test_classes_have_their_own_transport():
    labels = torch.tensor([7, -1, 3]).repeat_interleave(torch.tensor([100, 1, 40]))[
        torch.randperm(141)
    ]
    transport = fitted(torch.randn(141, 4) + labels[:, None], labels.int())
    wanted = labels[torch.randint(141, (30_000,))]
    found = transport.assign(fm.noise_like(torch.empty(30_000, 4)), wanted)
    assert torch.equal(labels[found], wanted)
    assert chi_square(found, 141) < 0.05
    with pytest.raises(ValueError, match="labels holds 5"):
        transport.assign(torch.randn(1, 4), torch.tensor([5]))
    with pytest.raises(ValueError, match="labels must be given"):
        transport.assign(torch.randn(1, 4))


@pytest.mark.parametrize("blurred", [False, True])
def test_a_state_dict_restores_the_fit_of_the_same_data_alone(blurred, monkeypatch):
    if blurred:
        monkeypatch.setattr(fm.couplings.semi_discrete, "_PATIENCE", 0.01)
    data, x0, file = torch.randn(200, 2), torch.randn(500, 2), io.BytesIO()
    transport, restored = fitted(data), fm.SemiDiscreteOT(data)
    assert bool(transport.blur) == blurred
    torch.save(transport.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    restored.load_state_dict(state)
    assert torch.equal(restored.assign(x0), transport.assign(x0))
    for other in (data.flip(0), data[1:]):
        with pytest.raises(ValueError, match="other data"):
            fm.SemiDiscreteOT(other).load_state_dict(state)


def test_a_stored_state_dict_still_opens():
    data, state, x0, indices = torch.load(
        Path(__file__).parents[1] / "data" / "transport_format_1.pt"
    )
    transport = fm.SemiDiscreteOT(data)
    transport.load_state_dict(state)
    assert torch.equal(transport.assign(x0), indices)


def test_a_generator_repeats_a_fit_and_the_data_is_left_alone():
    data = torch.randn(50, 3)
    before, state = data.clone(), torch.get_rng_state()
    fits = [fitted(data, generator=torch.Generator().manual_seed(1)).state_dict() for _ in range(2)]
    torch.testing.assert_close(*fits, rtol=0, atol=0)
    assert torch.equal(data, before)
    assert torch.equal(state, torch.get_rng_state())


def test_assigning_holds_no_matrix_and_compiles():
    transport, x0 = fitted(torch.randn(1000, 8)), torch.randn(1000, 8)
    assert memory_use(lambda: transport.assign(x0), x0.device)[0] < 4 * x0.nbytes
    compiled = torch.compile(transport.assign, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x0), transport.assign(x0))
    assert transport.assign(x0[:0]).shape == (0,)


def test_what_is_refused():
    transport = fm.SemiDiscreteOT(torch.randn(300, 2))
    with pytest.raises(RuntimeError, match="χ² is still"):
        transport.fit(max_draws=2, progress=False)
    for call in (lambda: transport.assign(torch.randn(3, 2)), transport.state_dict):
        with pytest.raises(RuntimeError, match="not fitted"):
            call()
    transport.fit(progress=False)
    for call, message in (
        (lambda: transport.assign(torch.randn(3, 3)), "x0 has shape"),
        (lambda: transport.assign(torch.full((3, 2), torch.nan)), "x0 holds NaN"),
        (lambda: transport.fit(tolerance=0), "tolerance"),
        (lambda: fm.SemiDiscreteOT(torch.zeros(0, 2)), "not empty"),
        (lambda: fm.SemiDiscreteOT(torch.full((3, 2), torch.inf)), "data holds"),
        (lambda: fm.SemiDiscreteOT(torch.zeros(3, 2), torch.zeros(3)), "labels must be"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
