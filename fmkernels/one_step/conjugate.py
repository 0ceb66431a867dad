"""The maximisers of ⟨z, y⟩ − Ψ(z) for a batch, by L-BFGS with its own history for each sample."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

_HISTORY = 12
# A step is taken if the slope at its end is below this share of the descent at its start.
_MOST_OVERSHOOT = 0.5


def maximisers(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    y: Tensor,
    z: Tensor,
    tolerance: float,
    most_calls: int,
) -> Tensor:
    """Solves ∇Ψ(z) = y for rows `[B, d]`, from a first `z`.

    `evaluate(z)` gives Ψ `[B]` and its gradient. Each call tries one step for every row, and a row
    whose step fails shortens it while the others go on.
    Steps are judged by slopes, since near the solution the values differ by less than rounding.
    """

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return vecdot(a, b)[:, None]

    def objective(z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = evaluate(z)
        return value[:, None] - dot(z, y), gradient - y

    value, residual = objective(z)
    if not (value.isfinite().all() and residual.isfinite().all()):
        raise ValueError("potential or its gradient is not finite at x0")
    lengths, tiny = y.norm(dim=1, keepdim=True), torch.finfo(y.dtype).tiny
    allowed = tolerance * (lengths + (lengths.mean() if lengths.any() else 1))
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    scale, length = torch.ones_like(value), torch.ones_like(value)
    for calls in range(1, most_calls + 1):
        unsolved = ~(residual.norm(dim=1, keepdim=True) <= allowed)
        if not unsolved.any():
            return z
        if calls == most_calls:
            break
        step = -length * _inverse_hessian_times(residual, history, scale) * unsolved
        new_value, new_residual = objective(z + step)
        change = new_residual - residual
        descent, curvature = -dot(step, residual), dot(step, change)
        rounding = 1e-3 * (value.abs() + dot(z, y).abs())
        taken = (curvature < (1 + _MOST_OVERSHOOT) * descent) & (new_value <= value + rounding)
        # Along a convex function slopes rise. Rounding can hide that only in a short step.
        if (
            -curvature
            > step.norm(dim=1, keepdim=True) * (allowed + 0.1 * change.norm(dim=1, keepdim=True))
        ).any():
            raise ValueError("potential is not convex: its slope falls along a line")

        learns = taken & (curvature > 1e-6 * descent)
        history.append(
            (step.where(learns, 0), change.where(learns, 0), learns / curvature.where(learns, 1))
        )
        scale = torch.where(
            learns, curvature / (dot(change, change) + tiny), scale * (1 + 3 * taken)
        )
        length = torch.where(
            taken, 1, length * (descent / curvature).nan_to_num(0).clamp(0.05, 0.6)
        )
        z, value = torch.where(taken, z + step, z), torch.where(taken, new_value, value)
        residual = torch.where(taken, new_residual, residual)
    worst = (residual.norm(dim=1, keepdim=True) / allowed).max().item() * tolerance
    raise RuntimeError(
        f"the conjugate of potential has not converged for {unsolved.sum().item()} of {len(y)} "
        f"samples after {most_calls} calls, with a relative error of up to {worst:.2g}. It needs a "
        "smooth, strongly convex potential; or raise max_iterations or tolerance"
    )


def _inverse_hessian_times(
    x: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    """The two-loop recursion, over steps, their changes of the gradient, and 1 / their products."""
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * vecdot(step, x)[:, None])
        x = torch.addcmul(x, shares[-1], change, value=-1)
    x = scale * x
    for step, change, inverse in history:
        x = torch.addcmul(x, shares.pop() - inverse * vecdot(change, x)[:, None], step)
    return x
