"""Fits the potential of semi-discrete transport from standard normal noise to weighted points.

Stochastic ascent moves mass between neighbours quickly, and over long distances slowly. So it runs
on random subsets that double in size, each starting from the one before. Newton's method solves the
first, which for a small set is all of it.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fmkernels._kernels.nearest import nearest
from fmkernels._runtime.precision import widest_dtype
from fmkernels.couplings.balancing import balanced
from fmkernels.noise import noise_like

_NOISE_AT_ONCE = 2**24
# In draws for each point.
_DRAWS_IN_STEP, _DRAWS_ON_SUBSET, _DRAWS_ON_ALL = 0.5, 20, 40
_FEWEST_IN_STEP = 64
_MOST_BALANCED, _FIRST_SUBSET, _MOST_SCORES = 200, 64, 2**24
# A cell that is narrower than this, in the noise's units, has many others between it and the edge.
_WIDE_CELL = 0.08
# A point's spacing is its distance to the second nearest of every eighth point.
_THINNING = 8
_MOST_EXCESS = 8.0  # that one step answers to, in draws
_STANDARD_ERRORS = 3
_LEAST_LEAD_IN_FLOAT32 = 2e-5


class PotentialFit:
    """`points` are distinct and centred, with coordinates of about unit size.

    `on_work` is told of each number of scores computed.
    """

    def __init__(
        self,
        points: Tensor,
        weights: Tensor,
        generator: torch.Generator | None,
        on_work: Callable[[int], object],
    ) -> None:
        self.generator, self.on_work = generator, on_work
        device = points.device if generator is None else generator.device
        self.order = torch.randperm(len(points), generator=generator, device=device).to(
            points.device
        )
        self.points, self.wide = points[self.order], widest_dtype(points)
        self.weights = weights[self.order].to(self.wide)
        self.potential = self.weights[:0]  # of the first so many points

    def solve(self, tolerance: float, most_draws: float) -> tuple[Tensor, float]:
        """The potential, and a bound on its χ², which is above `tolerance` if the draws ran out.

        It is float64 if float32 scores cannot tell neighbours apart.
        """
        count = len(self.points)
        if count == 1 or self.points.shape[1] == 1:
            return self._on_a_line()[self.order.argsort()], 0.0
        if count <= _MOST_BALANCED:
            # On fresh draws, χ² is higher by the number of points over that of these draws.
            self._balance(count, min((2.5 + 30 / count) / tolerance, most_draws), tolerance / 4)
            if (bound := self._chi_square_bound(tolerance)) <= tolerance:
                return self._solution(), bound
            self._measure_cells()
        else:
            halvings = ((count - 1) // _FIRST_SUBSET).bit_length()
            self._balance(-(-count // 2**halvings), _DRAWS_ON_SUBSET, 0.05)
            while halvings := halvings - 1:
                self._grow(-(-count // 2**halvings))
                self._ascend(_DRAWS_ON_SUBSET * self.slowness)
            self._grow(count)
        draws = min(_DRAWS_ON_ALL * math.sqrt(self.slowness), most_draws)
        self._ascend(draws)
        bound, spent, restarts = self._chi_square_bound(tolerance), draws, 0
        averaged, improves = draws, True
        while bound > tolerance and spent < most_draws:
            # While noise is what remains, averaging for longer removes it.
            if improves:
                earlier, more = self.potential, averaged * min(max(bound / tolerance - 0.9, 0.4), 2)
                self._ascend(more := min(more, most_draws - spent), restarts, heats=False)
                averaged += more
                self.potential = earlier.lerp(self.potential, more / averaged)
            else:
                restarts += 1
                self._ascend(more := min(spent, most_draws - spent), restarts, heats=True)
                averaged = 0.4 * more
            before, bound, spent = bound, self._chi_square_bound(tolerance), spent + more
            improves = not improves or bound < before * (1 - 0.5 * more / averaged)
        return self._solution(), bound

    def _solution(self) -> Tensor:
        return self.potential[self.order.argsort()].to(self.points.dtype)

    def _balance(self, count: int, draws: float, goal: float) -> None:
        self.potential, weights = self.weights.new_zeros(count), self.weights[:count]
        noises = self._noise(min(math.ceil(draws * count), _MOST_SCORES // count))
        scores = torch.cat([self.points[:count] @ x.T for x in noises], 1)
        self.potential = balanced(scores, weights / weights.sum(), goal)

    def _noise(self, count: int) -> Iterator[Tensor]:
        dims = self.points.shape[1]
        most = max(_NOISE_AT_ONCE // dims, 1)
        for first in range(0, count, most):
            like = self.points[:1].expand(min(most, count - first), dims)
            self.on_work(len(like) * len(self.potential))
            yield noise_like(like, generator=self.generator).materialize()

    def _nearest(self, x: Tensor, potential: Tensor) -> tuple[Tensor, ...]:
        return tuple(nearest(x, self.points[: len(potential)], potential.to(x.dtype), None))

    def _counts(self, draws: int, potential: Tensor) -> Tensor:
        counts = torch.zeros_like(potential)
        for x in self._noise(draws):
            counts.index_add_(0, self._nearest(x, potential)[0], counts.new_ones(1).expand(len(x)))
        return counts

    def _grow(self, count: int) -> None:
        """Each new point gets the least potential at which it would win one of the draws."""
        new = self.points[len(self.potential) : count]
        least = self.potential.new_full([len(new)], math.inf)
        for x in self._noise(max(count, 256)):
            winners = self._nearest(x, self.potential)[0]
            best = self.potential[winners] + torch.linalg.vecdot(x, self.points[winners])
            own = nearest(new, x, -best.to(x.dtype), None)[0]
            least = least.minimum(best[own] - torch.linalg.vecdot(x[own], new))
        self.potential = torch.cat([self.potential, least])
        self._measure_cells()

    def _measure_cells(self) -> None:
        count = len(self.potential)
        points, few = self.points[:count], self.points[: max(count // _THINNING, 2)]
        first, lead = self._nearest(points, -0.5 * few.square().sum(1))
        squares = (points - points[first]).square().sum(1) + 2 * lead
        self.spacing = squares.to(self.wide).clamp_min(torch.finfo(points.dtype).eps).sqrt()
        # A draw's lead is the spacing of the points times its distance from the edge of its cell.
        winners, leads = self._nearest(next(self._noise(1024)), self.potential)
        self.cell = min(max((leads / self.spacing[winners]).median().item(), 1e-6), 0.5)
        self.slowness = max(min(_WIDE_CELL / self.cell, count / 8, 64), 1)
        if leads.median() < _LEAST_LEAD_IN_FLOAT32 * math.sqrt(points.shape[1]):
            self.points = self.points.to(self.wide)

    def _on_a_line(self) -> Tensor:
        """Neighbours' scores are equal at the normal quantile of the weight before them."""
        line, order = self.points[:, 0].to(self.wide).sort()
        edges = torch.special.ndtri(self.weights[order].cumsum(0)[:-1] / self.weights.sum())
        return torch.cat([line.new_zeros(1), -(edges * line.diff()).cumsum(0)])[order.argsort()]

    def _ascend(self, draws: float, restarts: int = 0, heats: bool = False) -> None:
        """Nesterov's ascent, averaged. A restart `heats`: it starts with longer steps, to move
        mass further, and ends with shorter ones, to part points that lie close together.
        """
        count = len(self.potential)
        batch = max(int(_DRAWS_IN_STEP * count), _FEWEST_IN_STEP)
        steps = math.ceil(draws / _DRAWS_IN_STEP)
        expected = batch * self.weights[:count] / self.weights[:count].sum()
        momentum = min(1 - 1 / self.slowness**1.5, 0.99)
        rate = (1 - momentum) ** 0.6 * self.cell * self.spacing / expected.clamp_min(1)
        hot, cold = 0.2 * min(restarts, 4), -0.35 * restarts
        rate *= math.exp(hot if heats else cold)
        cooling, most = math.exp((cold - hot) / (0.7 * steps)), _MOST_EXCESS * expected.clamp_min(1)
        burn_in = int(steps * (0.6 if heats else 0.1))
        potential = self.potential.clone()
        velocity, total = torch.zeros_like(potential), torch.zeros_like(potential)
        for step in range(steps):
            excess = self._counts(batch, potential.add(velocity, alpha=momentum)).sub_(expected)
            potential += velocity.mul_(momentum).addcmul_(rate, excess.clamp_max_(most), value=-1)
            if heats and step < 0.7 * steps:
                rate *= cooling
            if step >= burn_in:
                total += potential
        self.potential = (total - total.mean()) / (steps - burn_in)

    def _chi_square_bound(self, tolerance: float) -> float:
        """An unbiased estimate from fresh draws, plus three of its standard errors."""
        count, shares = len(self.points), self.weights / self.weights.sum()
        draws = math.ceil(max(12 * math.sqrt(2 * count), 1000) / min(tolerance, 10))
        hits = self._counts(draws, self.potential)
        pairs = hits * (hits - 1) / shares / (draws * (draws - 1))
        second = pairs.sum().item()
        third = (pairs * (hits - 2) / shares).sum().item() / (draws - 2)
        variance = 2 * count * second / draws**2 + 4 * max(third - second**2, 0) / draws
        return max(second - 1, 0) + _STANDARD_ERRORS * math.sqrt(variance)
