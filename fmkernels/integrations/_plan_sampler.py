"""TorchCFM's sampler of transport plans."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fmkernels as fm
from fmkernels.checks import check_choice, check_data
from fmkernels.couplings import draw_from_rows
from fmkernels.couplings.distances import squared_distances
from fmkernels.couplings.sinkhorn import entropic_plan
from fmkernels.couplings.weighted import exact_plan, scaled_plan
from fmkernels.integrations._shared import overrides


class OTPlanSampler:
    """Pairs two batches by exact, entropic or unbalanced optimal transport.

    `num_threads` and `warn` are taken for TorchCFM's sake, and have nothing to act on.
    """

    def __init__(
        self,
        method: str,
        reg: float = 0.05,
        reg_m: float = 1.0,
        normalize_cost: bool = False,
        num_threads: int | str = 1,
        warn: bool = True,
    ) -> None:
        check_choice("method", method, ("exact", "sinkhorn", "unbalanced", "partial"))
        self.method, self.reg, self.reg_m = method, reg, reg_m
        self.normalize_cost, self.warn = normalize_cost, warn

    def ot_fn(self, a: NDArray[Any], b: NDArray[Any], M: NDArray[Any]) -> NDArray[np.float64]:
        """The plan between the weights `a` and `b` under the costs `M`."""
        a, b, M = (np.asarray(x, dtype=np.float64) for x in (a, b, M))
        if self.method == "exact":
            return exact_plan(a, b, M)
        slack = self.reg_m if self.method == "unbalanced" else math.inf
        supply, demand, cost = map(torch.from_numpy, (a, b, M))
        return scaled_plan(supply, demand, cost, self.reg, slack).numpy()

    def get_map(self, x0: Tensor, x1: Tensor) -> NDArray[np.float64]:
        """The `[n, m]` plan. Its entries sum to 1, unless it is unbalanced."""
        a, b = _points(x0), _points(x1)
        if self._is_assignment(x0, x1):
            plan = np.zeros((len(a), len(b)))
            plan[fm.ot_permutation(a, b).cpu().numpy(), np.arange(len(b))] = 1 / max(len(b), 1)
            return plan
        # The original's partial transport moves all the mass, so it is the balanced one.
        balanced = self.method in ("sinkhorn", "partial") and not overrides(
            self, ["ot_fn"], __name__
        )
        largest = 1.0
        if self.normalize_cost or not balanced:
            cost, unit = squared_distances(a.detach(), b.detach(), ("x0", "x1"))
            cost = cost * unit**2
            largest = cost.max().item() or 1.0 if self.normalize_cost else 1.0
        if balanced:
            return fm.sinkhorn_plan(a, b, self.reg * largest).double().cpu().numpy()
        weights = [np.full(len(x), 1 / len(x)) for x in (a, b)]
        return self.ot_fn(weights[0], weights[1], (cost / largest).cpu().numpy())

    def sample_map(
        self, pi: NDArray[Any], batch_size: int, replace: bool = True
    ) -> tuple[Any, ...]:
        """The rows and the columns of `batch_size` entries, drawn by NumPy's global generator."""
        entries = np.random.choice(pi.size, batch_size, replace, pi.ravel() / pi.sum())
        return np.unravel_index(entries, pi.shape)

    def sample_plan(self, x0: Tensor, x1: Tensor, replace: bool = True) -> tuple[Tensor, ...]:
        return self._reordered(x0, x1, None, None, replace)[:2]

    def sample_plan_with_labels(
        self,
        x0: Tensor,
        x1: Tensor,
        y0: Tensor | None = None,
        y1: Tensor | None = None,
        replace: bool = True,
    ) -> tuple[Any, ...]:
        return self._reordered(x0, x1, y0, y1, replace)

    def sample_trajectory(self, X: Tensor) -> NDArray[Any]:
        """Follows each point of `[B, times, ...]` through the plans between neighbouring times."""
        populations = X.unbind(1)
        track, places = [populations[0]], torch.arange(len(X))
        for before, after in zip(populations, populations[1:]):  # noqa: RUF007
            places = draw_from_rows(torch.as_tensor(self.get_map(before, after))[places])
            track.append(after[places])
        return torch.stack(track, 1).numpy(force=True)

    def _reordered(
        self, x0: Tensor, x1: Tensor, y0: Any, y1: Any, replace: bool
    ) -> tuple[Any, ...]:
        if self._is_assignment(x0, x1) and not overrides(self, ("get_map", "sample_map"), __name__):
            rows = fm.ot_permutation(_points(x0), _points(x1))
            return x0.index_select(0, rows), x1, _taken(y0, rows), y1
        rows, columns = self.sample_map(self.get_map(x0, x1), len(x0), replace=replace)
        return x0[rows], x1[columns], _taken(y0, rows), _taken(y1, columns)

    def _is_assignment(self, x0: Tensor, x1: Tensor) -> bool:
        return (
            self.method == "exact"
            and len(x0) == len(x1)
            and not overrides(self, ["ot_fn"], __name__)
        )


def wasserstein(
    x0: Tensor, x1: Tensor, method: str | None = None, reg: float = 0.05, power: int = 2, **_: Any
) -> float:
    """The Wasserstein distance of order 1 or 2, or with "sinkhorn" the entropic plan's cost."""
    check_choice("method", method or "exact", ("exact", "sinkhorn"))
    if power not in (1, 2):
        raise ValueError(f"power must be 1 or 2, got {power}")
    squares, unit = squared_distances(_points(x0).detach(), _points(x1).detach(), ("x0", "x1"))
    cost = (squares.clamp_min(0).sqrt().cpu() * unit) ** power
    if method == "sinkhorn":
        total = (entropic_plan(cost.clone(), reg) * cost).sum()
    elif len(x0) == len(x1):
        total = cost.gather(1, fm.linear_assignment(cost)[:, None]).mean()
    else:
        weights = [np.full(len(x), 1 / len(x)) for x in (x0, x1)]
        total = (torch.from_numpy(exact_plan(weights[0], weights[1], cost.numpy())) * cost).sum()
    return total.item() ** (1 / power)


def _points(x: Tensor) -> Tensor:
    check_data("a batch of points", x)
    return x if x.ndim == 2 else x.reshape(len(x), math.prod(x.shape[1:]))


def _taken(labels: Any, places: Any) -> Any:
    """Labels at these places. A list or a tuple holds several kinds of labels, or one by one."""
    if isinstance(labels, Tensor):
        return labels[torch.as_tensor(places, device=labels.device)]
    if isinstance(labels, (list, tuple)):
        if all(getattr(part, "ndim", 0) > 0 for part in labels):
            return type(labels)(_taken(part, places) for part in labels)
        return type(labels)(labels[place] for place in places.tolist())
    return None if labels is None else labels[np.asarray(places.tolist())]
