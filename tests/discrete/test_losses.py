"""The losses on logits and on a `Projection`, against the formulas in float64."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from fmkernels._kernels import projection
from fmkernels._runtime.examples import random_layout
from fmkernels.bench.timing import memory_use
from fmkernels.discrete import Masked, Projection, loss, sample_path
from tests.helpers import DTYPES, PATHS, assert_near, derivative, lead

OBJECTIVES = ["kl", "masked", "cross_entropy"]
REDUCTIONS = ["mean", "sum", "sample", "none"]
COSINE = fm.CustomPath(lambda t: (t * torch.pi / 2).sin(), lambda t: 1 - (t * torch.pi / 2).sin())
CONVEX = {name: PATHS[name][:2] for name in ("linear", "polynomial", "reversed")}
CONVEX["custom"] = COSINE, COSINE.alpha


def exact_loss(logits, x1, x_t, t, objective, path="linear", mask=None, weight=1, reduction="mean"):
    kappa, t = CONVEX[path][1], lead(t, x1)
    rate = derivative(kappa, t.contiguous()).abs() / (1 - kappa(t))
    mask = lead(True if mask is None else mask, x1).expand(x1.shape) != 0
    log_p = logits.double().where(mask[..., None], 0).log_softmax(-1)
    of_data, of_state = (log_p.gather(-1, (x * mask)[..., None])[..., 0] for x in (x1, x_t))
    moved = x1 != x_t
    each = {
        "kl": rate * torch.where(moved, -of_state.exp() - of_data, -of_state.expm1()),
        "masked": -rate * of_data * moved,
        "cross_entropy": -of_data,
    }[objective]
    each = (each * lead(weight, x1)).where(mask, 0)
    if reduction == "sample":
        return each.flatten(1).sum(1) / mask.flatten(1).sum(1).clamp_min(1)
    return {"none": each, "sum": each.sum(), "mean": each.sum() / mask.sum()}[reduction]


def random_tokens(shape, size):
    x1 = torch.randint(size, shape)
    return x1, torch.where(torch.rand(shape) < 0.4, x1, torch.randint(size, shape))


def assert_same_gradients(found, expected, leaves, tolerance):
    upstream = torch.randn_like(expected)
    ours = torch.autograd.grad(found, leaves, upstream.to(found.dtype))
    for own, exact in zip(ours, torch.autograd.grad(expected, leaves, upstream)):
        assert_near(own, exact, tolerance)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(2, "triton")
def test_values_and_gradients_on_logits(backend, seed):
    rng = random.Random(seed)
    shape, size = rng.choice([(3, 5), (2, 3, 2)]), rng.choice([2, 7, 33, 130, 2500])
    dtype, name = rng.choice(DTYPES), rng.choice(list(CONVEX))
    (x1, x_t), t = random_tokens(shape, size), 0.1 + 0.8 * torch.rand(shape[: rng.randint(1, 2)])
    logits = 3 * torch.randn(*shape, size)
    logits[(torch.rand_like(logits) < 0.3).scatter(-1, x1[..., None], False)] = -torch.inf
    options = {"objective": OBJECTIVES[seed % 3], "reduction": REDUCTIONS[seed % 4]}
    if rng.random() < 0.5:
        options["mask"] = mask = (torch.rand(shape) < 0.7).to(rng.choice([torch.bool, torch.int64]))
        x1, logits = x1.masked_fill(mask == 0, -100), logits.where(mask[..., None] != 0, torch.nan)
    if rng.random() < 0.5:
        options["weight"] = torch.randn(shape[: rng.randint(0, 2)])
    logits = random_layout(rng, logits.to(dtype)).requires_grad_()
    found = loss(logits, x1.int(), x_t, t, path=CONVEX[name][0], **options)
    expected = exact_loss(logits, x1, x_t, t, path=name, **options)
    assert found.dtype is torch.promote_types(dtype, torch.float32)
    assert_near(found, expected, 1e-11 if dtype is torch.float64 else 1e-5)
    assert_same_gradients(found, expected, [logits], max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("objective", ["kl", "cross_entropy"])
def test_a_sure_model_keeps_its_small_loss_and_gradient(backend, objective):
    logits, x1 = torch.randn(1, 3, 300) + 1000, torch.tensor([[0, 17, 299]])
    logits = logits.scatter(-1, x1[..., None], 1025.0).requires_grad_()
    found = loss(logits, x1, x1, 0.5, objective=objective, reduction="none")
    assert found.max() < 1e-7
    expected = exact_loss(logits, x1, x1, 0.5, objective, reduction="none")
    assert_near(found, expected, 1e-4)
    assert_same_gradients(found, expected, [logits], 1e-4)


def test_times_weights_and_second_derivatives():
    def of(logits, t, weight):
        return loss(logits, x1, x_t, t, weight=weight, path=fm.Polynomial(2), denominator=3)

    (x1, x_t), logits = random_tokens((2, 3), 4), torch.randn(2, 3, 4)
    leaves = [
        x.double().requires_grad_() for x in (logits, 0.2 + 0.5 * torch.rand(2), torch.rand(2))
    ]
    assert torch.autograd.gradcheck(of, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(of, leaves)
    assert_near(
        of(*leaves) * 3,
        exact_loss(leaves[0], x1, x_t, leaves[1], "kl", "polynomial", None, leaves[2], "sum"),
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_projection_gives_the_loss_of_its_logits(backend, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(projection, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(projection, "_MOST_LOGITS", rng.choice([200, 10**6]))
    (x1, x_t), t, dtype = random_tokens((3, 5), 40), 0.1 + 0.8 * torch.rand(3), rng.choice(DTYPES)
    head = [torch.randn(3, 6, 8)[:, 1:], torch.randn(40, 8) / 3, torch.randn(40)][
        : rng.randint(2, 3)
    ]
    head = [
        x.to(dtype).requires_grad_(k == seed % 2 or rng.random() < 0.7) for k, x in enumerate(head)
    ]
    options = {"objective": OBJECTIVES[seed % 3], "reduction": REDUCTIONS[seed % 4]}
    options |= {"mask": rng.choice([None, torch.rand(3, 5) < 0.7]), "weight": torch.randn(3, 5)}
    leaves = [x for x in (*head, t.requires_grad_(seed % 6 == 0)) if x.requires_grad]
    logits = torch.nn.functional.linear(*[x.double() for x in head])
    found, expected = (
        loss(Projection(*head), x1, x_t, t, **options),
        exact_loss(logits, x1, x_t, t, **options),
    )
    tolerance = max(8 * torch.finfo(dtype).eps, 2e-5)
    assert_near(found, expected, tolerance)
    assert_same_gradients(found, expected, leaves, tolerance)


class Tied(torch.nn.Embedding):
    def forward(self, x):
        return Projection(super().forward(x).tanh(), self.weight)


def tied_case():
    model, (data, x_t) = Tied(50, 16), random_tokens((4, 9), 50)
    expected = exact_loss(model(x_t).materialize(), data, x_t, 0.3, "masked")
    with torch.inference_mode():
        x1 = data.clone()
    ours = lambda x_t: loss(model(x_t), x1, x_t, 0.3, objective="masked")  # noqa: E731
    return model.weight, ours, x_t, expected


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed", "twice", "autocast", "func"])
def test_tied_weights(how):
    weight, ours, x_t, expected = tied_case()
    if how == "func":
        head = lambda w: Projection(w[x_t].tanh(), w)  # noqa: E731
        found = torch.func.grad(lambda w: loss(head(w), x_t.roll(1), x_t, 0.3))(weight.detach())
        assert_near(
            found, torch.autograd.grad(loss(head(weight), x_t.roll(1), x_t, 0.3), weight)[0], 1e-5
        )
        return
    with torch.autocast("cpu", enabled=how == "autocast"):
        if how == "checkpointed":
            found = checkpoint(ours, x_t, use_reentrant=False)
        else:
            found = (
                torch.compile(ours, fullgraph=True, backend="aot_eager")
                if how == "compiled"
                else ours
            )(x_t)
    if how == "twice":
        torch.autograd.grad(5 * found, weight, retain_graph=True)[0].zero_()
    assert_same_gradients(found, expected, [weight], 0.03 if how == "autocast" else 1e-5)


@pytest.mark.parametrize("stored", [False, True])
def test_a_loss_scale_keeps_float16_gradients_from_underflowing(stored):
    hidden, weight = (
        torch.randn(2, 8, 16, requires_grad=True),
        torch.randn(3000, 16).requires_grad_(),
    )
    (x1, x_t), scaler = random_tokens((2, 8), 3000), torch.amp.GradScaler("cpu", 2.0**30)
    with torch.autocast("cpu", torch.float16):
        head = Projection(hidden / 8, weight)
        found = loss(head.materialize() if stored else head, x1, x_t, 0.3, denominator=1e8)
    scaler.scale(found).backward()
    exact = exact_loss(hidden.double() / 8 @ weight.double().T, x1, x_t, 0.3, "kl", reduction="sum")
    rare = torch.ones(3000, dtype=torch.bool).index_fill(0, torch.cat([x1, x_t]).flatten(), False)
    assert_near(
        weight.grad[rare] / 2.0**30, torch.autograd.grad(exact / 1e8, weight)[0][rare], 0.01
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_step_compiles(dynamic):
    def step(logits, x1, t, seed):
        return sample_path(x1, Masked(9), t=t, mask=x1 > 0, seed=seed).loss(logits)

    fast = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (3, 5):
        logits = torch.randn(rows, 6, 9, requires_grad=True)
        inputs = logits, torch.randint(9, (rows, 6)), torch.rand(rows), torch.tensor(rows)
        assert_same_gradients(fast(*inputs), step(*inputs), [logits], 1e-5)


def test_nothing_of_the_logits_size_is_made_but_their_gradient(monkeypatch):
    monkeypatch.setattr(projection, "_MOST_LOGITS", 1)
    hidden, weight = (
        torch.randn(8, 512, 4, requires_grad=True),
        torch.randn(999, 4).requires_grad_(),
    )
    (x1, x_t), logits = random_tokens((8, 512), 999), (hidden @ weight.T).detach().requires_grad_()
    for given, share in ((logits[:, ::1], 1.03), (Projection(hidden, weight), 0.06)):
        leaf = hidden if isinstance(given, Projection) else given
        run = lambda: torch.autograd.grad(loss(given, x1, x_t, 0.5), leaf)  # noqa: B023, E731
        assert memory_use(run, torch.device("cpu"))[0] < share * logits.nbytes


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("case", ["empty", "nothing selected", "at the data"])
def test_where_nothing_counts_the_loss_and_its_gradient_are_zero(backend, case, stored):
    x1 = torch.ones(0 if case == "empty" else 2, 3, dtype=torch.int64)
    weight = torch.randn(5, 4, requires_grad=True)
    head = Projection(torch.randn(*x1.shape, 4), weight)
    t, mask = (1.0, None) if case == "at the data" else (0.0, x1 == 0)
    batch = sample_path(x1, Masked(7), t=t, mask=mask)
    found = batch.loss(head.materialize() if stored else head, objective="masked")
    assert found == 0
    assert not torch.autograd.grad(found, weight)[0].any()


def test_a_mask_token_needs_no_logit(backend):
    x1, logits = torch.randint(5, (2, 30)), torch.randn(2, 30, 5)
    batch = sample_path(x1, Masked(9), t=0.5)
    padded = torch.nn.functional.pad(logits, (0, 5), value=-torch.inf)
    assert_near(batch.loss(logits), exact_loss(padded, x1, batch.x_t, 0.5, "kl"), 1e-5)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("token", [-1, 6, 2**40, -(2**62)])
@pytest.mark.parametrize("name", ["x1", "x_t"])
def test_a_token_out_of_range_is_an_error_on_the_cpu_and_nan_elsewhere(
    backend, name, token, stored
):
    head = Projection(torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4))
    tokens = dict(zip(("x1", "x_t"), random_tokens((2, 3), 5)))
    tokens[name][1, 2] = token
    for objective in OBJECTIVES:
        arguments = {"t": 0.5, "objective": objective, "reduction": "none"} | tokens
        if backend == "triton":
            found = loss(head.materialize() if stored else head, **arguments)
            assert found.isnan().flatten().tolist() == [False] * 5 + [True]
            found.sum().backward()
        else:
            with pytest.raises(ValueError, match=f"{name} holds the token {token}, which is"):
                loss(head.materialize() if stored else head, **arguments)


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
def test_a_row_without_a_finite_logit_is_an_error_and_an_overflow_is_nan(backend, value):
    logits, x1 = torch.randn(2, 3, 70), torch.zeros(2, 3, dtype=torch.int64)
    logits[1, 1, 40] = value if value != value else torch.inf
    assert not loss(logits, x1, x1, 0.5).isfinite()
    logits[1, 1] = value
    if backend == "triton":
        assert not loss(logits, x1, x1, 0.5).isfinite()
    else:
        with pytest.raises(ValueError, match="a row with no finite value"):
            loss(logits, x1, x1, 0.5)


X, Z = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: loss(Z, X.float(), X, 0.5), "x1 must be a tensor of integer tokens"),
        (lambda: loss(Z, X, X[:1], 0.5), "x_t has shape"),
        (lambda: loss(Z[0], X, X, 0.5), "logits has shape"),
        (lambda: loss(Z[..., :0], X, X, 0.5), "V from 1"),
        (lambda: loss(Z, X, X, 2.0), "t must lie in"),
        (lambda: loss(Z, X, X, 0.5, objective="elbo"), "objective must be one of"),
        (lambda: loss(Z, X, X, 0.5, path=fm.Cosine()), "path must be convex"),
        (lambda: loss(Z, X, X, 0.5, path=PATHS["custom"][0]), "path must be convex"),
        (lambda: loss(Z, X, X, 0.5, mask=X[0]), "mask has shape"),
        (lambda: loss(Projection(Z, Z[0, :, :2]), X, X, 0.5), r"weight must be \[V, D\]"),
        (lambda: loss(Projection(Z, Z[0], Z[0, 0]), X, X, 0.5), r"bias must be \[3\]"),
        (lambda: loss(Projection(Z, Z[0]), X, X, 0.5, reduction="all"), "reduction must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.stress
def test_more_than_2_to_the_31_logits():
    size, rows = 50257, 2**31 // 50257 + 9
    logits = torch.zeros(1, rows, size, dtype=torch.bfloat16)
    logits[0, -2:] = torch.randn(2, size)
    x1, x_t = random_tokens((1, rows), size)
    found = loss(logits.requires_grad_(), x1, x_t, 0.5, reduction="none")
    tail = logits[:, -2:].detach().requires_grad_()
    expected = exact_loss(tail, x1[:, -2:], x_t[:, -2:], 0.5, "kl", reduction="none")
    assert_near(found[:, -2:], expected, 1e-5)
    gradient = torch.autograd.grad(found.sum(), logits)[0][:, -2:]
    assert_near(gradient, torch.autograd.grad(expected.sum(), tail)[0], 2**-7)
    assert torch.equal(fm.discrete.categorical(logits, temperature=0)[:, -2:], tail.argmax(-1))
