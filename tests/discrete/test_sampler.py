"""Sampled distributions against exact enumeration, on two positions and three tokens."""

import itertools

import numpy as np
import pytest
import torch

import fmkernels as fm
from fmkernels.discrete import Masked, Projection, Uniform, sample
from tests.helpers import assert_counts_follow

JOINT = torch.tensor([[0.3, 0.02, 0.05], [0.03, 0.25, 0.0], [0.1, 0.05, 0.2]], dtype=torch.float64)
MASK, SIZE, COUNT = 3, 4, 60_000
STATES = torch.tensor(list(itertools.product(range(SIZE), repeat=2)))
SOURCES = {"masked": (Masked(MASK), [0, 0, 0, 1.0]), "uniform": (Uniform(3), [1 / 3] * 3 + [0])}


def given_data(kappa, law):
    """[token of x1, token of x_t]."""
    return kappa * torch.eye(3, SIZE).double() + (1 - kappa) * law


def posterior(kappa, law, error=0.0):
    """[state, position, token]."""
    each = given_data(kappa, law) + 1e-12
    joint = JOINT * each.T[STATES[:, 0], :, None] * each.T[STATES[:, 1], None, :]
    table = torch.stack([joint.sum(2), joint.sum(1)], 1)
    table = table / table.sum(2, keepdim=True) + error
    return table / table.sum(2, keepdim=True)


def model_of(path, law, error=0.0):
    def model(x, t):
        table = posterior(path.schedule(t[0].item()).alpha, law, error)
        return table.log().float()[x[:, 0] * SIZE + x[:, 1]]

    return model


def enumerated(kind, kappas, corrector, error):
    law = torch.tensor(SOURCES[kind][1]).double()
    now, stay = law.outer(law).flatten(), torch.eye(SIZE).double()[STATES]
    for kappa, later in itertools.pairwise(kappas):
        back = min(corrector * (later - kappa) / max(kappa, 1e-30), 1 - later)
        jump = (later - kappa * (1 - back)) / (1 - kappa)
        drawn = torch.nn.functional.pad(posterior(kappa, law, error), (0, 1))
        drawn = drawn if kind == "uniform" else torch.where(STATES[..., None] == MASK, drawn, stay)
        moves = back * law + jump * drawn + (1 - back - jump) * stay
        now = now @ (moves[:, 0, :, None] * moves[:, 1, None, :]).flatten(1)
    return now


def start_of(kind, count=COUNT):
    return torch.randint(3, (count, 2)) if kind == "uniform" else torch.full((count, 2), MASK)


@pytest.mark.parametrize("error", [0.0, 0.05])
@pytest.mark.parametrize("corrector", [0.0, 1.5])
@pytest.mark.parametrize("path", [fm.Linear(), fm.Polynomial(2).reversed()], ids=str)
@pytest.mark.parametrize("kind", SOURCES)
def test_a_run_has_the_law_of_its_chain(kind, path, corrector, error):
    (source, law), grid = SOURCES[kind], fm.UniformGrid(shift=2)
    model = model_of(path, torch.tensor(law).double(), error)
    x = sample(model, start_of(kind), source, steps=4, path=path, grid=grid, corrector=corrector)
    kappas = [path.schedule(t).alpha for t in grid.times(4, path=path)]
    assert_counts_follow(x[:, 0] * SIZE + x[:, 1], enumerated(kind, kappas, corrector, error))


@pytest.mark.parametrize("corrector", [0.0, 2.0, lambda t: 4 - 4 * t], ids=["0", "2", "falling"])
@pytest.mark.parametrize("kind", SOURCES)
def test_many_steps_reach_the_data_and_keep_each_marginal(kind, corrector):
    source, law = SOURCES[kind][0], torch.tensor(SOURCES[kind][1]).double()
    model, x0 = model_of(fm.Linear(), law), start_of(kind, 5000)
    states = sample(model, x0, source, steps=200, corrector=corrector, trajectory=True)
    assert_counts_follow(states[60, :, 0], JOINT.sum(1) @ given_data(0.3, law))
    found = torch.bincount(states[-1] @ torch.tensor([3, 1]), minlength=9) / len(x0)
    assert (found - JOINT.flatten()).abs().sum() < 0.06


@pytest.mark.parametrize("options", [{}, {"corrector": 3.0}, {"order": "margin"}, {"block": 1}])
def test_infilling_leaves_the_prompt_alone_and_never_draws_the_mask(backend, options):
    logits = torch.tensor([0.0, 30.0, 0.0, 60.0]).expand(2, 3, 4)
    x0 = torch.tensor([[0, MASK, 2]] * 2)
    assert (
        sample(lambda x, t: logits, x0, Masked(MASK), steps=3, **options).tolist()
        == [[0, 1, 2]] * 2
    )
    assert x0[0, 1] == MASK


@pytest.mark.parametrize("kind", ["uniform", "given"])
def test_a_mask_selects_what_is_generated(backend, kind):
    x0, logits = torch.full((2, 4), 2), torch.tensor([0.0, 30.0, 0.0]).expand(2, 4, 3)
    mask, source = (
        torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]),
        Uniform(3) if kind == "uniform" else x0,
    )
    found = sample(lambda x, t: logits, x0, source, steps=3, mask=mask, corrector=1.0)
    assert torch.equal(found, 2 - mask)


ROWS = torch.tensor([[0.5, 0.49, 0.01, 0], [0.48, 0.2, 0.17, 0.15], [0.55, 0.35, 0.05, 0.05]])


@pytest.mark.parametrize(
    ("order", "expected"),
    [("confidence", [2, 0, 1]), ("margin", [1, 2, 0]), ("entropy", [0, 2, 1])],
)
def test_the_surest_position_is_unmasked_first_within_its_block(backend, order, expected):
    logits, x0, times = ROWS.log().repeat(2, 1)[None], torch.full((1, 6), 4), []
    options = {"order": order, "temperature": 0, "block": 3, "trajectory": True}
    states = sample(lambda x, t: times.append(t.item()) or logits, x0, Masked(4), **options)
    assert states.diff(dim=0).nonzero()[:, 2].tolist() == expected + [3 + k for k in expected]
    assert times == pytest.approx([k / 6 for k in range(6)])


@pytest.mark.parametrize("order", ["random", "confidence"])
def test_blocks_do_not_depend_on_the_batch(order):
    def run(x0, seed):
        model = lambda x, t: t[:, None, None] * torch.arange(5.0).expand(*x.shape, 5)  # noqa: E731
        return sample(
            model, x0, Masked(5), steps=np.int64(3), block=np.int64(4), order=order, seed=seed
        )

    x0 = torch.full((2, 11), 5)
    x0[0, :6] = 1
    assert torch.equal(run(x0, np.array([1, 2]))[:1], run(x0[:1], 1))


def test_a_head_may_be_wider_than_a_uniform_source(backend):
    logits = torch.tensor([0.0, 0, 0, 30]).expand(2, 9, 4)
    assert sample(lambda x, t: logits, torch.randint(3, (2, 9)), Uniform(3), steps=4).eq(3).all()


def test_as_many_are_unmasked_as_the_path_says_in_each_sample():
    x0, logits = torch.full((2, 4, 25), 9), torch.randn(2, 4, 25, 9)
    x0[1, :2] = 0
    options = {"steps": 5, "path": fm.Polynomial(2), "order": "confidence", "trajectory": True}
    left = sample(lambda x, t: logits, x0, Masked(9), **options).eq(9).sum((2, 3))
    assert left.T.tolist() == [[100, 96, 84, 64, 36, 0], [50, 48, 42, 32, 18, 0]]


@pytest.mark.parametrize(
    "scale",
    [2.5, torch.tensor([2.5] * 400), lambda t: 2.5 + t],
    ids=["number", "tensor", "function"],
)
def test_guidance_acts_on_the_logits(backend, scale):
    cond, uncond = torch.tensor([[0.5, 0.3, 0.2, 0, 0], [0.6, 0.2, 0.1, 0.1, 0]]).log()
    x0, scale = torch.full((400, 2), 5), scale.to(cond.device) if torch.is_tensor(scale) else scale

    def model(x, t):
        return fm.Guided(cond=cond.expand(400, 2, 5), uncond=lambda: uncond.expand(400, 2, 5))

    found = sample(model, x0, Masked(5), steps=1, guidance=fm.CFG(scale))
    law = (uncond + 2.5 * (cond - uncond))[:3].softmax(0)
    assert_counts_follow(found.flatten(), torch.nn.functional.pad(law, (0, 2)))


class Network(torch.nn.Embedding):
    def forward(self, x, t):
        hidden = super().forward(x)
        return Projection(hidden + hidden.roll(1, 1), self.weight[:-1])


@pytest.mark.parametrize(
    "options", [{"corrector": 1.0}, {"order": "entropy"}, {"guidance": fm.CFG(2.0)}]
)
def test_a_projection_samples_what_its_logits_do_and_compiles(backend, options):
    def run(x0, seed, finish=lambda head: head):
        def model(x, t):
            cond, uncond = finish(network(x, t)), finish(network(x.flip(1), t))
            return fm.Guided(cond=cond, uncond=uncond) if "guidance" in options else cond

        return sample(model, x0, Masked(20), steps=3, seed=seed, **options)

    network, inputs = Network(21, 4), (torch.full((2, 7), 20), torch.tensor([3, 4]))
    expected = run(*inputs, Projection.materialize)
    assert torch.equal(run(*inputs), expected)
    assert torch.equal(run(inputs[0][1:], 4), expected[1:])
    if backend == "cpu":
        fast = torch.compile(run, fullgraph=True, backend="aot_eager")
        assert torch.equal(fast(*inputs), expected)
        assert torch.equal(fast(*inputs, Projection.materialize), expected)


def test_only_rows_that_jump_are_projected(monkeypatch):
    rows, product = [], torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out: rows.append(len(a)) or product(a, b, out=out)
    )
    sample(Network(21, 4), torch.full((2, 50), 20), Masked(20), steps=10)
    assert sum(rows) == 100


X, Z = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (pytest.fail, {"order": "margin", "source": Uniform(4)}, "needs a Masked source"),
        (pytest.fail, {"order": "margin", "corrector": 1}, "corrector keeps the marginals"),
        (pytest.fail, {"corrector": -1}, "corrector must lie in"),
        (pytest.fail, {"order": "margin", "path": fm.Cosine()}, "must be convex"),
        (pytest.fail, {"corrector": lambda t: -1.0}, "corrector must lie in"),
        (pytest.fail, {"path": fm.Linear(1e-5)}, "must be convex"),
        (pytest.fail, {"times": [[0, 1]] * 2}, "one grid for all"),
        (pytest.fail, {"times": [1, 0]}, "from the source to the data"),
        (pytest.fail, {"guidance": fm.APG(2)}, "must be fmkernels.CFG"),
        (lambda x, t: Z, {"guidance": fm.CFG(2)}, "must return Guided"),
        (lambda x, t: Z[0], {}, "the model's output has shape"),
        (lambda x, t: fm.Guided(cond=Z, uncond=Z.zero_), {"guidance": fm.CFG(2)}, "wrote over"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        sample(model, X, **{"source": Masked(0)} | options)
