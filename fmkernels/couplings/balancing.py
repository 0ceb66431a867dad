"""Balances a few points on one set of draws, by Newton's method on a softened assignment.

Stochastic ascent is slow to move mass between tight clusters, as it must where each has few points.
"""

import torch
from torch import Tensor

_FIRST_SOFTNESS, _LAST_SOFTNESS, _HARDENING = 0.3, 1e-5, 0.3
_MOST_STEPS, _SHORTEST_STEP = 12, 0.01  # at one softness
_ROUGH_BALANCE = 0.02  # the χ² at which the assignment may harden further
# Weights below e to this power do not count, and their products would be slow subnormals.
_LEAST_EXPONENT = -30.0


def balanced(scores: Tensor, shares: Tensor, goal: float) -> Tensor:
    """A potential under which each row of `scores`, `[points, draws]`, wins its share of columns.

    It stops once their χ² is below `goal`, or when rounding allows no better.
    """

    def imbalance(won: Tensor) -> float:
        return ((won - shares).square() / shares).sum().item()

    def soft_assignment(potential: Tensor) -> tuple[Tensor, Tensor, float]:
        shifted = scores + potential.to(scores.dtype)[:, None]
        weights = shifted.sub_(shifted.amax(0)).div_(softness).clamp_min_(_LEAST_EXPONENT).exp_()
        won = weights.div_(weights.sum(0)).mean(1).to(shares.dtype)
        return weights, won, imbalance(won)

    softness = _FIRST_SOFTNESS * scores.std().item()
    last = _LAST_SOFTNESS * softness
    # That gives equal shares to points on a sphere, and roughly to any.
    potential = -scores.amax(1).to(shares.dtype) / 2
    while True:
        weights, won, error = soft_assignment(potential)
        for _ in range(_MOST_STEPS):
            if error < min(_ROUGH_BALANCE, goal / 2):
                break
            exchange = (weights @ weights.T).to(shares.dtype) / scores.shape[1]
            curvature = torch.diag(exchange.sum(1) + 1e-6 * shares) - exchange
            # In the logarithm of its mass, a point that wins next to nothing moves at a fair pace.
            wanted = won * (shares / won).log()
            step = softness * torch.linalg.solve(curvature, wanted - won * wanted.sum())
            length = 1.0
            while (trial := soft_assignment(potential + length * step))[2] > error:
                if (length := length / 3) < _SHORTEST_STEP:
                    length, step = 1.0, softness * (shares / won).log()  # Sinkhorn's step is safe
                    trial = soft_assignment(potential + step)
                    break
            potential, (weights, won, error) = potential + length * step, trial
        winners = (weights == weights.amax(0)).sum(1).to(shares.dtype) / scores.shape[1]
        if imbalance(winners) < goal or softness < last:
            return potential - potential.mean()
        softness *= _HARDENING
