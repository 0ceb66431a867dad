"""Couplings and the marginal field: the jobs that compare every point with every other."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import fmkernels as fm
from fmkernels.bench.training import matcher_loss
from fmkernels.bench.workload import OURS, Case, Workload, installed, stepping

DATA_POINTS = 50_000
_MOST_CLUSTERED_DIMS = 64
_MOST_FOR_SLOW_PEERS = 1024  # they take up to a minute for 4096 points


def data_points(case: Case, count: int) -> Tensor:
    """Eight clusters in a few dimensions, and in many the 1/f spectrum and bounds of images."""
    dims = math.prod(case.shape[1:])
    if dims <= _MOST_CLUSTERED_DIMS:
        points = 3 * torch.randn(8, dims)[torch.randint(8, (count,))] + 0.3 * torch.randn(
            count, dims
        )
    else:
        points = (
            0.4 * torch.randn(count, 256) / torch.arange(1, 257) @ torch.randn(256, dims)
        ).clamp(-1, 1)
    return points.to(case.device, getattr(torch, case.dtype))


def _batches(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Noise, data, and the float64 cost of each datum with each noise."""
    x1 = data_points(case, case.shape[0])
    x0 = torch.randn_like(x1)
    return x0, x1, torch.cdist(x1.double(), x0.double()).square()


def _total_and_least(cost: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Bellman-Ford on the exchanges gives prices, and any prices bound the least total."""
    chosen = cost.gather(1, columns[:, None])
    exchange, prices = cost - chosen, cost.new_zeros(len(cost))
    for _ in range(len(cost)):
        raised = (prices[columns, None] - exchange).amax(0)
        bound = (cost + raised).amin(1).sum() - raised.sum()
        if bound >= (1 - 5e-7) * chosen.sum():
            break
        prices = raised
    return chosen.sum(), bound


def assignment(case: Case) -> Workload:
    exact = _batches(case)[2]
    cost, matrix = exact.float(), exact.cpu().numpy()
    contestants: dict[str, Any] = {OURS: lambda: fm.linear_assignment(cost)}
    if installed("ot"):
        from ot import emd

        contestants["POT"] = lambda: emd([], [], matrix, numItermax=10**9)
    if installed("scipy") and len(cost) <= _MOST_FOR_SLOW_PEERS:
        from scipy.optimize import linear_sum_assignment

        contestants["SciPy"] = lambda: linear_sum_assignment(matrix)
    if installed("lap") and len(cost) <= _MOST_FOR_SLOW_PEERS:
        from lap import lapjv

        contestants["lap"] = lambda: lapjv(matrix)
    return Workload(
        contestants, lambda: _total_and_least(exact, contestants[OURS]()), tolerance=1e-6
    )


def pairing(case: Case) -> Workload:
    x0, x1, cost = _batches(case)
    contestants: dict[str, Any] = {OURS: lambda: x0.index_select(0, fm.ot_permutation(x0, x1))}
    if installed("torchcfm"):
        from torchcfm import OTPlanSampler

        sampler = OTPlanSampler("exact")
        contestants["torchcfm"] = lambda: sampler.sample_plan(x0.float(), x1.float())
    return Workload(
        contestants, lambda: _total_and_least(cost, fm.ot_permutation(x0, x1)), tolerance=1e-6
    )


def training_step(case: Case) -> Workload:
    """A whole OT-CFM step of a small MLP."""
    x0, x1, cost = _batches(case)
    dims, width = x1.shape[1], 64 if x1.shape[1] <= _MOST_CLUSTERED_DIMS else 512
    hidden = [
        layer for size in (dims + 1, width, width) for layer in (nn.Linear(size, width), nn.SELU())
    ]
    network = nn.Sequential(*hidden, nn.Linear(width, dims)).to(x1)

    def model(x: Tensor, t: Tensor) -> Tensor:
        return network(torch.cat([x, t[:, None].to(x)], 1))

    def ours() -> Tensor:
        batch = fm.sample_path(x1, coupling="ot")
        return batch.loss(model(batch.x_t, batch.t))

    losses: dict[str, Any] = {OURS: ours}
    if installed("torchcfm") and x1.itemsize >= 4:  # it has no distances in half precision
        from torchcfm import ExactOptimalTransportConditionalFlowMatcher

        matcher = ExactOptimalTransportConditionalFlowMatcher()
        losses["torchcfm"] = lambda: matcher_loss(matcher, model, x1, torch.randn_like(x1))
    return Workload(
        stepping(network, losses),
        lambda: _total_and_least(cost, fm.ot_permutation(x0, x1)),
        tolerance=1e-6,
    )


def sinkhorn(case: Case) -> Workload:
    """At reg = 0.5, a bridge of σ = 0.5. POT stops at the same misplaced mass."""
    x0, x1, cost = _batches(case)
    contestants: dict[str, Any] = {OURS: lambda: fm.sinkhorn_plan(x1, x0, 0.5)}
    if installed("ot"):
        import ot

        weights = cost.new_full(cost.shape[:1], 1 / len(cost))
        options = {"numItermax": 10_000, "stopThr": 1e-4 / len(cost) ** 0.5}
        contestants["POT"] = lambda: ot.sinkhorn(
            weights, weights, cost, 0.5, "sinkhorn_log", **options
        )

    def verify() -> tuple[Tensor, Tensor]:
        """Against the plain iteration in the log domain."""
        log_plan, log_share = -cost / 0.5, -math.log(len(cost))
        while (log_plan.logsumexp(1) - log_share).abs().mean() > 1e-4:
            log_plan = log_plan.log_softmax(1).log_softmax(0) + log_share
        return (contestants[OURS]() * cost).sum(), (log_plan.exp() * cost).sum()

    return Workload(contestants, verify, tolerance=1e-3)


def semi_discrete_fit(case: Case) -> Workload:
    """To χ² ≤ 0.05. POT has no stopping test, so it gets a set number of draws.

    Its settings are the best of a search on 2000 points. On more it stays above 0.05 after those
    draws, so its time is a lower bound.
    """
    data = data_points(case, case.shape[0])
    count, dims = data.shape

    def ours() -> fm.SemiDiscreteOT:
        return fm.SemiDiscreteOT(data).fit(progress=False)

    def verify() -> tuple[Tensor, Tensor]:
        x0 = torch.randn(30 * count + 10_000, dims, device=data.device)
        hits = torch.bincount(ours().assign(x0)).double()
        return count * (hits * (hits - 1)).sum() / len(x0) ** 2, hits.new_ones(())

    contestants: dict[str, Any] = {OURS: ours}
    if installed("ot"):
        from ot.semidiscrete import solve_semidiscrete

        points, batch = data.float() - data.float().mean(0), 64
        points /= points.std()
        draws, rate, curvature = (100, 0.03, 0.5) if dims <= 2 else (50, 0.5, 0)
        contestants["POT"] = lambda: solve_semidiscrete(
            points,
            lambda size: torch.randn(size, dims, device=data.device),
            metric=lambda x, y: -x @ y.T,
            max_iter=draws * count // batch,
            batch_size=batch,
            lr0=rate * math.sqrt(count * batch),
            init_potential=-curvature * points.square().sum(1),
            decreasing_reg=False,
        )
    return Workload(contestants, verify, tolerance=0.05)


def semi_discrete_assignment(case: Case) -> Workload:
    """Of as many noises as there are data, by any potential."""
    data = data_points(case, case.shape[0]).float()
    transport, x0 = (
        fm.SemiDiscreteOT(data).fit(tolerance=1.0, progress=False),
        torch.randn_like(data),
    )
    points, potential = transport._fitted()

    def scores() -> Tensor:
        return torch.addmm(potential, x0.to(points), points.T)

    def verify() -> tuple[Tensor, Tensor]:
        return data[transport.assign(x0)], data[transport._members[scores().argmax(1)]].double()

    return Workload(
        {OURS: partial(transport.assign, x0), "eager": lambda: scores().argmax(1)}, verify
    )


def _attended_velocity(keys: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """`keys` holds the data and then −‖z‖²/2, which lets each query have its own t."""
    t = t[:, None].to(x.dtype)
    queries = torch.cat([x, t], 1) * (t / (1 - t) ** 2)
    heads = keys[None, None]
    denoised = scaled_dot_product_attention(queries[None, None], heads, heads, scale=1.0)
    return (denoised[0, 0, :, :-1] - x) / (1 - t)


def marginal_field(case: Case) -> Workload:
    data = data_points(case, DATA_POINTS)
    batch = fm.sample_path(data[torch.randint(DATA_POINTS, case.shape[:1])])
    x, t, field = batch.x_t, batch.t, fm.MarginalField(data)

    def keys(points: Tensor) -> Tensor:
        return torch.cat([points, -0.5 * points.square().sum(1, keepdim=True)], 1)

    stored = keys(data)
    return Workload(
        {OURS: lambda: field(x, t), "attention": lambda: _attended_velocity(stored, x, t)},
        lambda: (
            field(x[:64], t[:64]),
            _attended_velocity(keys(data.double()), x[:64].double(), t[:64]),
        ),
        tolerance=1e-3,
    )


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "assignment": assignment,
    "ot-pairing": pairing,
    "ot-step": training_step,
    "semi-discrete-fit": semi_discrete_fit,
    "semi-discrete-assign": semi_discrete_assignment,
    "sinkhorn": sinkhorn,
    "marginal-field": marginal_field,
}
