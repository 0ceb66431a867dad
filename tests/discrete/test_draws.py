"""Paths and categorical draws, against their exact laws."""

import math

import pytest
import torch

import fmkernels as fm
from fmkernels._kernels.categorical import Drawing, draw_tokens
from fmkernels.discrete import Masked, Projection, Uniform, categorical, sample_path
from tests.helpers import assert_counts_follow, assert_near


@pytest.mark.parametrize("path", [fm.Linear(), fm.Polynomial(2), fm.Linear().reversed()], ids=str)
@pytest.mark.parametrize("kind", ["masked", "uniform", "given"])
def test_each_token_is_the_datas_with_probability_kappa(backend, kind, path):
    x1, t = torch.ones(2, 3000, dtype=torch.int32), torch.tensor([0.25, 0.6])
    source = {"masked": Masked(3), "uniform": Uniform(4), "given": 3 * x1}[kind]
    mask = (torch.arange(3000) >= 500).expand(2, -1)
    batch = sample_path(x1, source, t=t, path=path, mask=mask)
    assert batch.x_t[:, :500].eq(1).all()
    assert torch.equal(batch.t, t)
    for row, time in zip(batch.x_t[:, 500:], t.tolist()):
        kappa = path.schedule(time).alpha
        law = torch.full((4,), 0.25) if kind == "uniform" else torch.eye(4)[3]
        assert_counts_follow(row, (1 - kappa) * law + kappa * torch.eye(4)[1])


def test_draws_follow_the_seed_on_every_back_end_and_in_any_batch(backend):
    x1, logits = torch.randint(90, (3, 40)), torch.randn(3, 40, 90)

    def draws(rows, seed):
        noised = sample_path(x1[rows].T.contiguous().T, Uniform(90), t=0.5, seed=seed).x_t
        return torch.stack([noised, categorical(logits[rows], seed=seed)])

    found = draws(slice(3), [4, 5, 2**63 + 6])
    assert torch.equal(found[:, 1:2], draws(slice(1, 2), 5))
    with fm.use_backend("reference"):
        assert torch.equal(found, draws(slice(3), [4, 5, 2**63 + 6]))


def test_the_stream_is_a_stored_format(backend):
    zeros = torch.zeros(1, 4, dtype=torch.int64)
    assert sample_path(zeros, Uniform(10**9), t=0.0, seed=7).x_t.tolist() == [
        [229635557, 136849134, 455265833, 708006132]
    ]


def test_a_batch_keeps_its_own_copies():
    x1, t, mask = torch.randint(5, (2, 9)), torch.rand(2), torch.rand(2, 9) < 0.7
    batch, logits = sample_path(x1, Masked(5), t=t, mask=mask), torch.randn(2, 9, 6)
    expected = fm.discrete.loss(logits, x1, batch.x_t, t, mask=mask)
    for tensor in (x1, t, mask, batch.x_t, batch.t):
        tensor.zero_()
    assert batch.loss(logits) == expected


CHANCES = torch.tensor([0.05, 0.4, 0.0, 0.25, 0.1, 0.1, 0.03, 0.07])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, CHANCES == 0.4),
        ({"temperature": 1e-45}, CHANCES == 0.4),
        ({"top_k": 2}, CHANCES * (CHANCES > 0.2)),
        ({"top_k": 3}, CHANCES * (CHANCES > 0.09)),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.6}, CHANCES * (CHANCES > 0.2)),
        ({"top_p": 0.9}, CHANCES * (CHANCES > 0.06)),
        ({"top_k": 2, "top_p": 0.6}, CHANCES == 0.4),
    ],
)
def test_the_law_of_a_draw(backend, options, weights):
    places, count = torch.arange(8), 128 if backend == "triton" else 10_000
    places = places if backend == "triton" else 97 * places
    logits = torch.full((int(places[-1]) + 1,), -torch.inf).index_put((places,), CHANCES.log())
    tokens = categorical(logits.expand(count, -1), **options)
    assert_counts_follow(
        tokens, torch.zeros_like(logits).index_put((places,), weights / weights.sum())
    )


@pytest.mark.parametrize("place", [3, 2999])
def test_a_rare_token_gets_its_share_of_the_uniforms(backend, place):
    """One in 10¹², beside a likely one: float32 uniforms and running sums would never reach it."""
    logits = torch.full((3000,), -torch.inf)
    logits[1], logits[place] = 0, math.log(1e-12)
    uniforms = 1 - torch.tensor([1.01e-12, 0.99e-12, 2**-53, 1.0], dtype=torch.float64)
    tokens = draw_tokens(logits.expand(4, -1), uniforms, Drawing())[0]
    assert tokens.tolist() == [1, place, place, 1]


@pytest.mark.parametrize("score", ["confidence", "margin", "entropy"])
def test_scores(backend, score):
    logits = (2 * torch.randn(5, 301)).index_fill(1, torch.tensor([9]), -torch.inf)
    tokens, found = draw_tokens(logits, torch.rand(5), Drawing("tempered", 0.7, 20, score=score))
    p = (logits.double() / 0.7).softmax(1)
    expected = {
        "confidence": p.gather(1, tokens[:, None])[:, 0],
        "margin": -p.topk(2).values.diff()[:, 0],
        "entropy": torch.xlogy(p, p).sum(1),
    }
    assert_near(found, expected[score], 1e-5)


def test_integer_settings_may_change_under_compile():
    def draws(logits, k):
        x_t = sample_path(logits.argmax(-1), Masked(logits.shape[-1]), t=0.5, seed=k).x_t
        return x_t + categorical(logits, top_k=k, seed=k)

    fast = torch.compile(draws, fullgraph=True, backend="aot_eager")
    for k in (3, 4, 5):
        logits = torch.randn(2, 6, 3 * k)
        assert torch.equal(fast(logits, k), draws(logits, k))


def test_a_projection_draws_what_its_logits_do(backend):
    head = Projection(torch.randn(2, 9, 8, requires_grad=True), torch.randn(70, 8), torch.randn(70))
    assert torch.equal(categorical(head, seed=1), categorical(head.materialize(), seed=1))
    assert categorical(torch.zeros(0, 5)).shape == (0,)
    assert categorical(torch.zeros(5)).shape == ()


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_row_that_cannot_be_drawn_from(backend, value):
    logits = torch.randn(3, 40)
    logits[1, : 40 if value < 0 else 1] = value
    if backend == "triton":
        assert (categorical(logits) < 0).tolist() == [False, True, False]
    else:
        with pytest.raises(ValueError, match=r"a row with NaN, \+inf or no finite value"):
            categorical(logits)


X = torch.ones(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: categorical(X), "logits must be float32"),
        (lambda: categorical(X.float(), temperature=-1), "temperature must lie in"),
        (lambda: categorical(X.float(), top_k=0), "top_k must be at least 1"),
        (lambda: categorical(X.float(), top_p=0), "top_p must lie in"),
        (lambda: sample_path(X, fm.Uniform()), "source must be"),
        (lambda: sample_path(X, X[:1]), "source has shape"),
        (lambda: sample_path(X, Uniform(1)), "x1 holds the token 1, which is outside"),
        (lambda: sample_path(-X, Masked(1)), "x1 holds the token -1"),
        (lambda: sample_path(X, Masked(0), path=fm.Linear(0.1)), "must be convex"),
        (lambda: Masked(-1), "token must be at least 0"),
        (lambda: Uniform(2.5), "vocabulary must be an integer"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
