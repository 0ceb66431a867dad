"""Entropic optimal transport by Sinkhorn's iteration.

The potentials live in the log domain, in float64. Between two updates of them, a few iterations run
on the plan that they give, whose entries are all of ordinary size, at two matrix-vector products
each. The regularisation falls to its target in stages. Where the iteration crawls, as it does
between groups of points that share little mass, Newton's method takes a step.
"""

import math

import torch
from torch import Tensor

from fmkernels._runtime.library import host_routine
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_count, check_data, check_number
from fmkernels.couplings.assignment import check_size
from fmkernels.couplings.distances import squared_distances

_STAGE_RATIO = 4.0
# A stage that left even one point unbalanced would leave the later ones far too long a way to go.
_STAGE_TOLERANCE = 1e-4
_ITERATIONS_PER_CHECK = 8
# Scalings go into the potentials once they pass e^±20, before an entry cut off at e^-150 matters.
_MOST_LOG_SCALING, _LEAST_LOG_ENTRY = 20.0, -150.0
_LONGEST_NEWTON_STEP = 8.0  # in the logarithm of a scaling
# Float64 resolves the exponents no further.
_LEAST_RELATIVE_REG = 1e-14


def sinkhorn_plan(
    x0: Tensor, x1: Tensor, reg: float, *, tolerance: float = 1e-4, max_iterations: int = 10_000
) -> Tensor:
    """The `[n, m]` plan P with uniform marginals that minimises Σ P (‖x0 − x1‖² + reg log P).

    It is float32, or float64 for float64 points, and has no gradient.

    Args:
        tolerance: The mass that may be misplaced when the iteration ends. That mass is then
            spread over the rows and columns that lack it, so the marginals are always exact.
        max_iterations: If more mass than that is still misplaced after these, the call raises.
    """
    check_data("x0", x0)
    check_data("x1", x1)
    if x0.ndim == 0 or x1.ndim == 0 or x0.shape[1:] != x1.shape[1:] or x0.device != x1.device:
        raise ValueError(
            f"x0 and x1 must be batches of points of one shape on one device, got "
            f"{list(x0.shape)} on {x0.device} and {list(x1.shape)} on {x1.device}"
        )
    check_size("x0", len(x0))
    check_size("x1", len(x1))
    check_number("reg", reg, above=0)
    check_number("tolerance", tolerance, above=0)
    check_count("max_iterations", max_iterations)
    return _sinkhorn_plan(x0.detach(), x1.detach(), float(reg), float(tolerance), max_iterations)


def _blank_plan(x0: Tensor, x1: Tensor, *options: float) -> Tensor:
    dtype = arithmetic_dtype(torch.promote_types(x0.dtype, x1.dtype))
    return x0.new_empty(x0.shape[0], x1.shape[0], dtype=dtype)


@host_routine("sinkhorn_plan", _blank_plan)
def _sinkhorn_plan(
    x0: Tensor, x1: Tensor, reg: float, tolerance: float, max_iterations: int
) -> Tensor:
    plan = _blank_plan(x0, x1)
    if x0.numel() == 0 or x1.numel() == 0:
        return plan.fill_(1 / max(plan.numel(), 1))
    cost, unit = squared_distances(x0.reshape(len(x0), -1), x1.reshape(len(x1), -1), ("x0", "x1"))
    return plan.copy_(entropic_plan(cost, reg / unit / unit, tolerance, max_iterations))


def entropic_plan(
    cost: Tensor, reg: float, tolerance: float = 1e-4, max_iterations: int = 10_000
) -> Tensor:
    """Overwrites the float64 `cost`, from which the potentials are subtracted as they are found."""
    cost -= cost.amin(1, keepdim=True)
    cost -= cost.amin(0)
    spread = cost.max().item()
    reg = min(max(reg, _LEAST_RELATIVE_REG * spread, 1e-300), 1e300)
    stages = max(0, math.ceil(math.log(max(spread, reg) / reg, _STAGE_RATIO)) - 2)
    plan = torch.empty_like(cost)
    left = max_iterations
    for stage in range(stages, -1, -1):
        goal = max(tolerance, _STAGE_TOLERANCE) if stage else tolerance
        allowance = max(left // min(stage + 1, 3), 1)
        steps, misplaced = _balance(cost, plan, reg * _STAGE_RATIO**stage, goal, allowance)
        left -= steps
    if not misplaced <= tolerance:
        raise RuntimeError(
            f"Sinkhorn's iteration left {misplaced:.2g} of the mass misplaced after "
            f"max_iterations={max_iterations}; raise that, reg or tolerance, or use exact transport"
        )
    return _with_exact_marginals(plan)


def _balance(
    cost: Tensor, plan: Tensor, reg: float, goal: float, allowance: int
) -> tuple[int, float]:
    """Leaves in `plan` a scaling of exp(−cost / reg) whose rows sum to 1.

    Returns the number of steps, and the share of the mass that is misplaced.
    """
    rows, columns = cost.shape
    share, steps, relaxation, error = rows / columns, 0, 1.0, math.inf
    # A Newton step costs about as much as this many of the others.
    newton_cost = 32 + min(rows, columns) // 16
    next_newton = 4 * newton_cost
    while True:
        torch.mul(cost, -1 / reg, out=plan).clamp_min_(_LEAST_LOG_ENTRY).exp_()
        u, v = cost.new_ones(rows), cost.new_ones(columns)
        drift = 0.0
        while drift < _MOST_LOG_SCALING:
            for _ in range(_ITERATIONS_PER_CHECK):
                row_sums = u * torch.mv(plan, v)
                u = u * _correction(row_sums, relaxation)
                column_sums = v * torch.mv(plan.T, u) / share
                v = v * _correction(column_sums, relaxation)
            steps += _ITERATIONS_PER_CHECK
            log_u, log_v = u.log(), v.log()
            before = error
            misplaced = ((row_sums - 1).abs().mean() + (column_sums - 1).abs().mean()) / 2
            error, drift = torch.stack([misplaced, torch.cat([log_u, log_v]).abs().max()]).tolist()
            if error <= goal or steps >= allowance:
                break
            relaxation = _relaxed(relaxation, (error / before) ** (1 / _ITERATIONS_PER_CHECK))
            if steps >= next_newton and drift < _MOST_LOG_SCALING:
                row_gain, column_gain = _newton(u[:, None] * plan * v, 1.0, share, error)
                u, v, next_newton = u * row_gain, v * column_gain, steps + newton_cost
        cost.sub_(log_u[:, None], alpha=reg).sub_(log_v, alpha=reg)
        if error <= goal or steps >= allowance:
            plan.mul_(u[:, None]).mul_(v)
            return steps, error


def _newton(plan: Tensor, row_sum: float, column_sum: float, error: float) -> tuple[Tensor, Tensor]:
    """Factors on rows and columns from one damped step up the dual, or ones if none rises."""
    if plan.shape[1] > plan.shape[0]:
        return _newton(plan.T, column_sum, row_sum, error)[::-1]
    rows, columns = plan.sum(1), plan.sum(0)
    shares = plan / rows[:, None]
    # Products of subnormal numbers are slow, and these entries do not count.
    shares.masked_fill_(shares < 1e-30, 0)
    hessian = torch.diag(columns * (1 + 0.01 * error)) - plan.T @ shares
    b = torch.linalg.solve(hessian, column_sum - columns - shares.T @ (row_sum - rows))
    a = (row_sum - rows - plan @ b) / rows
    length = min(1.0, _LONGEST_NEWTON_STEP / max(b.abs().max().item(), 1e-300))
    for _ in range(6):
        u, v = (length * a).exp(), (length * b).exp()
        if length * (row_sum * a.sum() + column_sum * b.sum()) > u @ plan @ v - rows.sum():
            return u, v
        length /= 3
    return torch.ones_like(a), torch.ones_like(b)


def _correction(sums: Tensor, relaxation: float) -> Tensor:
    """1 / sums, overshot. The overshoot is bounded, because only a small one surely helps."""
    bound = math.exp(2 - relaxation)
    return sums.clamp(1 / bound, bound).pow_(1 - relaxation).div_(sums)


def _relaxed(relaxation: float, rate: float) -> float:
    """Young's best over-relaxation, from the rate of convergence seen under the present one."""
    if not relaxation - 1 < rate < 1:
        return relaxation
    plain_rate = (rate + relaxation - 1) ** 2 / (rate * relaxation**2)
    return min(2 / (1 + math.sqrt(max(1 - plain_rate, 0))), relaxation / 2 + 0.98)


def _with_exact_marginals(plan: Tensor) -> Tensor:
    """The rounding of Altschuler, Weed and Rigollet."""
    rows, columns = plan.shape
    plan /= rows * plan.sum(1, keepdim=True).clamp_min(1)
    plan /= (columns * plan.sum(0)).clamp_min(1)
    row_lack = (1 / rows - plan.sum(1)).clamp_min(0)
    column_lack = (1 / columns - plan.sum(0)).clamp_min(0)
    return plan.addr_(row_lack / row_lack.sum().clamp_min(1e-300), column_lack)
