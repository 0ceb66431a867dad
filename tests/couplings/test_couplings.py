import math

import pytest
import torch

import fmkernels as fm
from tests.couplings.test_assignment import assert_optimal
from tests.helpers import assert_near

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def distances(a, b):
    scale = max(a.abs().max().item(), b.abs().max().item(), 1e-300)
    a, b = (x.double().flatten(1) * 2.0 ** -math.frexp(scale)[1] for x in (a, b))
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square()


def with_outlier(x, value):
    x[0] = value
    return x


def in_clusters(x, distance):
    x[::2] += distance
    return x


POINTS = {
    "normal": lambda a, b: (a, b),
    "half": lambda a, b: (a.bfloat16(), (200 * b).half()),
    "ties": lambda a, b: (a.round(), b.round()),
    "duplicates": lambda a, b: (a, b[torch.arange(len(b)) % 2]),
    "identical": lambda a, b: (a * 0 + 0.1, b * 0 + 0.1),
    "shuffled": lambda a, b: (a, a[torch.randperm(len(a))]),
    "nearly shuffled": lambda a, b: (
        a[torch.arange(len(a)) // 2] + 1e-6 * b,
        a[torch.arange(len(a)) // 2] + 1e-6 * b.flip(0),
    ),
    "outlier": lambda a, b: (with_outlier(a, 1e3), with_outlier(b, 1e3)),
    "far outlier": lambda a, b: (with_outlier(a, 1e12), with_outlier(b, 1e12)),
    "clusters": lambda a, b: (in_clusters(a, 1e3), in_clusters(b, 1e3)),
    "far clusters": lambda a, b: (in_clusters(a, 1e6), in_clusters(b, 1e6)),
    "far from the origin": lambda a, b: (a + 1e5, b + 1e5),
    "flat images": lambda a, b: (a[:, :1].expand_as(a), b[:, :1].expand_as(b) ** 3),
    "tiny": lambda a, b: (a * 1e-30, b * 1e-30),
    "huge": lambda a, b: (a * 1e37, b * 1e37),
    "tiny float64": lambda a, b: (a.double() * 1e-200, b.double() * 1e-200),
    "huge float64": lambda a, b: (a.double() * 1e300, b.double() * 1e300),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", POINTS)
def test_the_pairing_is_optimal(name, device):
    for size, dims in ((2, 1), (5, 3), (300, 1), (300, 2), (130, 20), (100, 700)):
        x0, x1 = POINTS[name](*torch.randn(2, size, dims, device=device))
        permutation = fm.ot_permutation(x0, x1)
        assert permutation.device == x1.device
        assert_optimal(distances(x1, x0), permutation)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_fast_matrix_products_change_nothing(device):
    x0, x1 = torch.randn(2, 400, 4, 4, 4, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_optimal(distances(x1, x0), fm.ot_permutation(x0, x1))
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.autocast(device, torch.bfloat16):
        assert_optimal(distances(x1, x0), fm.ot_permutation(x0, x1))


def test_a_problem_that_is_too_large_for_pots_default_limit():
    x0, x1 = torch.randn(2, 2048, 64)
    assert_optimal(distances(x1, x0), fm.ot_permutation(x0, x1))


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 0), (1,)])
def test_trivial_sizes(shape):
    assert fm.ot_permutation(torch.randn(shape), torch.randn(shape)).tolist() == [*range(shape[0])]


def test_each_problem_of_a_batch_gets_the_precision_that_it_needs():
    problems = [
        POINTS[name](*torch.randn(2, 60, 24))
        for name in ("normal", "clusters", "huge", "far outlier")
    ]
    x0, x1 = (torch.stack(side) for side in zip(*problems))
    for a, b, permutation in zip(x0, x1, fm.ot_permutation(x0, x1, batched=True), strict=True):
        assert_optimal(distances(b, a), permutation)


@pytest.mark.parametrize("own_labels", [False, True])
def test_pairing_within_classes(own_labels):
    x0, x1 = torch.randn(2, 90, 3)
    labels = torch.randn(90).mul(4).long()
    source_labels = labels[torch.randperm(90)] if own_labels else labels
    permutation = fm.ot_permutation(
        x0, x1, labels=labels, source_labels=source_labels if own_labels else None
    )
    assert torch.equal(source_labels[permutation], labels)
    assert_optimal(distances(x1, x0) + 1e3 * (labels[:, None] != source_labels), permutation)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fm.ot_permutation(x[:4], x), r"x0 has shape \[4, 20\]"),
        (lambda x: fm.ot_permutation(x, with_outlier(x.clone(), math.nan)), "x1 holds NaN"),
        (lambda x: fm.ot_permutation(with_outlier(x.clone(), math.inf), x), "x0 holds NaN or inf"),
        (lambda x: fm.ot_permutation(*x[0, 0].expand(2, 16385, 9999)), "limit of 16384"),
        (
            lambda x: fm.ot_permutation(x, x, labels=torch.arange(4)),
            r"labels must have shape \[5\]",
        ),
        (
            lambda x: fm.ot_permutation(
                x, x, labels=torch.arange(5), source_labels=torch.arange(5) + 1
            ),
            "each class",
        ),
        (lambda x: fm.sample_path(x, coupling="ot", predict="score"), "wrong under a coupling"),
        (
            lambda x: fm.sample_path(x, coupling="ot").loss(x, space="score"),
            "wrong under a coupling",
        ),
        (lambda x: fm.sample_path(x, coupling="best"), "coupling must be"),
        (lambda x: fm.sample_path(x, coupling=lambda a, b: a), "5 int64 indices"),
        (lambda x: fm.sinkhorn_plan(x, x, 0), "reg must"),
        (lambda x: fm.sinkhorn_plan(x, x / 0, 1), "x1 holds NaN"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(5, 20))


@pytest.mark.parametrize("coupling", ["ot", fm.ot_permutation, fm.ExactOT()])
def test_sample_path_reorders_only_the_source(backend, coupling):
    x0, x1, pred = (torch.randn(20, 3, 2, requires_grad=True) for _ in range(3))
    batch = fm.sample_path(x1, x0=x0, t=0.25, coupling=coupling)
    paired = x0[fm.ot_permutation(x0, x1)]
    assert batch.x1 is x1
    assert_near(batch.x_t, 0.25 * x1 + 0.75 * paired)
    losses = batch.loss(pred), (pred - x1 + paired).square().mean()
    assert_near(*(torch.autograd.grad(loss, x0)[0] for loss in losses))


@pytest.mark.parametrize("coupling", ["ot", fm.ExactOT(torch.arange(30) % 3), fm.EntropicOT(0.5)])
def test_a_coupled_step_compiles(coupling):
    def step(x1):
        batch = fm.sample_path(x1, coupling=coupling)
        return batch.loss(batch.x_t)

    x1, losses = torch.randn(30, 2), []
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        losses.append(run(x1))
    assert_near(*losses)


def assert_uniform_marginals(plan):
    assert (plan >= 0).all()
    for axis in (0, 1):
        assert_near(plan.sum(axis), torch.full_like(plan.sum(axis), 1 / plan.shape[1 - axis]), 1e-5)


@pytest.mark.parametrize("reg", [0.05, 1.0, 100.0])
def test_sinkhorn_agrees_with_pot(reg):
    ot = pytest.importorskip("ot")
    x0, x1 = torch.randn(40, 2, dtype=torch.float64), torch.randn(25, 2, dtype=torch.float64)
    weights = (torch.full((n,), 1 / n, dtype=torch.float64).numpy() for n in (40, 25))
    cost = torch.cdist(x0, x1).square().numpy()
    exact = torch.from_numpy(ot.sinkhorn(*weights, cost, reg, "sinkhorn_log", 20_000, 1e-11))
    assert (fm.sinkhorn_plan(x0, x1, reg) - exact).abs().sum() < 2e-3
    assert_near(fm.sinkhorn_plan(x0, x1, reg, tolerance=1e-11), exact, 1e-6)


@pytest.mark.parametrize(("dims", "reg"), [(2, 1e-4), (3072, 0.02), (3072, 1e-30)])
def test_sinkhorn_nears_the_exact_plan_at_small_regularisation(dims, reg):
    x0, x1 = torch.randn(2, 64, dims)
    plan, cost = fm.sinkhorn_plan(x0, x1, reg), torch.cdist(x0.double(), x1.double()).square()
    assert_uniform_marginals(plan)
    least = cost[fm.ot_permutation(x0, x1), torch.arange(64)].mean()
    assert (plan * (cost - least)).sum() < reg * math.log(64) + 1e-3 * (cost.mean() - least)


@pytest.mark.parametrize("name", POINTS)
def test_sinkhorn_gives_a_coupling_for_any_points(name):
    assert_uniform_marginals(fm.sinkhorn_plan(*POINTS[name](*torch.randn(2, 12, 3)), 0.1))


def test_entropic_pairs_follow_the_plan():
    x0, x1 = torch.randn(2, 4, 2)
    coupling, generator = fm.EntropicOT(2.0), torch.Generator().manual_seed(0)
    draws = torch.stack([coupling(x0, x1.repeat(2000, 1), generator) for _ in range(2)]).view(-1, 4)
    shares = torch.nn.functional.one_hot(draws, 4).float().mean(0).T
    assert (shares - 4 * fm.sinkhorn_plan(x0, x1, 2.0)).abs().max() < 0.03


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("far", [(0,), (1,), (0, 1)])
def test_sinkhorn_balances_an_outlier(seed, far):
    torch.manual_seed(seed)
    points = torch.randn(2, 256, 2, dtype=torch.float64)
    for side in far:
        points[side, 0] = 1000 * (-1) ** (side + seed)
    plan, exact = (fm.sinkhorn_plan(*points, 0.02, tolerance=goal) for goal in (1e-4, 1e-7))
    assert (plan - exact).abs().sum() < 1e-3
    # No mass is spread at random, so the plan costs what the best pairing does, but for entropy.
    cost = torch.cdist(*points).square()
    least = cost[fm.ot_permutation(*points), torch.arange(256)].mean()
    assert (exact * (cost - least)).sum() < 0.02 * math.log(256) + 0.1


def test_sinkhorn_raises_where_it_has_not_converged():
    with pytest.raises(RuntimeError, match="misplaced after max_iterations=16"):
        fm.sinkhorn_plan(*torch.randn(2, 200, 2), 0.002, max_iterations=16)


@pytest.mark.parametrize("kind", ["clusters", "ties", "nearly the same", "an outlier"])
@pytest.mark.parametrize("dims", [1, 3, 7])
def test_pairing_without_a_matrix_is_the_optimum(instruction_set, kind, dims, monkeypatch):
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment
    monkeypatch.setattr(fm.couplings.exact, "_FEWEST_WITHOUT_MATRIX", 2)
    x0, x1 = torch.randn(2, 300, dims, dtype=torch.float64)
    x1 = {
        "clusters": x1.sign() + 0.05 * x1,
        "ties": x1.round(),
        "nearly the same": x0.flip(0) + 1e-7 * x1,
        "an outlier": torch.cat([x1[1:], 1e7 * x1[:1]]),
    }[kind]
    cost = (x1[:, None] - x0).square().sum(2)
    found = fm.ot_permutation(x0, x1)
    assert sorted(found.tolist()) == [*range(300)]
    assert cost[range(300), found].sum() <= (1 + 1e-6) * cost[solve(cost)].sum()
