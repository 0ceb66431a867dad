"""Transport between weighted points, for the cases that are no assignment. These are not tuned."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]

_TOLERANCE, _MOST_ITERATIONS = 1e-7, 100_000


def exact_plan(supply: Array, demand: Array, cost: Array) -> Array:
    """The cheapest plan with these marginals, by successive shortest paths."""
    supply, demand = supply.copy(), demand * (supply.sum() / demand.sum())
    plan, prices, dust = np.zeros(cost.shape), np.zeros(len(demand)), 1e-13 * supply.sum()
    for row in range(len(supply)):
        while supply[row] > dust and demand.max() > dust:
            path = _shortest_path(row, cost, plan, prices, demand > dust)
            (_, end), taken = path[0], [(r, c) for (r, _), (_, c) in zip(path, path[1:])]  # noqa: RUF007
            mass = min([supply[row], demand[end], *[plan[entry] for entry in taken]])
            for entry in path:
                plan[entry] += mass
            for entry in taken:
                plan[entry] -= mass
            supply[row] -= mass
            demand[end] -= mass
    return plan


def _shortest_path(
    start: int, cost: Array, plan: Array, prices: Array, wanting: NDArray[np.bool_]
) -> list[tuple[int, int]]:
    """Dijkstra's search, which updates the prices. Gives the entries to add to, last first."""
    distances, senders = cost[start] - prices, np.full(len(prices), start)
    open_columns, came_from = np.ones(len(prices), dtype=bool), {start: -1}
    while not wanting[column := int(np.where(open_columns, distances, np.inf).argmin())]:
        open_columns[column] = False
        for row in set(plan[:, column].nonzero()[0].tolist()) - came_from.keys():
            came_from[row] = column
            reduced = cost[row] - prices
            through = reduced + (distances[column] - reduced[column])
            shorter = open_columns & (through < distances)
            distances[shorter], senders[shorter] = through[shorter], row
    prices += np.where(open_columns, 0, distances - distances[column])
    path = []
    while column >= 0:
        path.append((int(senders[column]), column))
        column = came_from[path[-1][0]]
    return path


def scaled_plan(supply: Tensor, demand: Tensor, cost: Tensor, reg: float, slack: float) -> Tensor:
    """The least cost + reg KL(plan, supply ⊗ demand) + slack KL of each marginal from its own."""
    damping = 1 / (1 + reg / slack)
    log_supply, log_demand = supply.log()[:, None], demand.log()
    logits = log_supply + log_demand - cost / reg
    v = torch.zeros_like(demand)
    for _ in range(_MOST_ITERATIONS):
        u = damping * (log_supply - (logits + v).logsumexp(1, keepdim=True))
        before, v = v, damping * (log_demand - (logits + u).logsumexp(0))
        if not math.isfinite(change := (v - before).abs().max().item()):
            break
        if change < _TOLERANCE:
            return (logits + u + v).exp()
    raise RuntimeError("Sinkhorn's iteration did not converge; raise reg")
