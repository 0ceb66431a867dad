"""The exact assignment in plain torch, a row at a time by shortest augmenting paths."""

import math

import torch
from torch import Tensor


def by_augmenting_paths(costs: Tensor) -> list[Tensor]:
    columns = torch.stack([_solve(cost.detach().double()) for cost in costs])
    totals = costs.gather(2, columns[..., None]).sum((1, 2), dtype=torch.float64)
    return [columns, totals.where(costs.isfinite().all((1, 2)), math.nan)]


def _solve(cost: Tensor) -> Tensor:
    size = len(cost)
    cost, prices = cost.nan_to_num(0, 0, 0), cost.new_zeros(size)
    owners = torch.full((size,), -1, device=cost.device)  # the row of each column
    for row in range(size):
        # Dijkstra's search over columns, by costs less prices, until it reaches a free one.
        distances, before = cost[row] - prices, torch.full_like(owners, -1)
        reached = torch.zeros_like(owners, dtype=torch.bool)
        while (owner := owners[column := distances.where(~reached, math.inf).argmin()]) >= 0:
            reached[column] = True
            reduced = cost[owner] - prices
            through = distances[column] + reduced - reduced[column]
            shorter = (through < distances) & ~reached
            distances, before = through.where(shorter, distances), column.where(shorter, before)
        prices = prices + (distances - distances[column]).where(reached, 0)
        while before[column] >= 0:
            owners[column], column = owners[before[column]], before[column]
        owners[column] = row
    return owners.argsort()
