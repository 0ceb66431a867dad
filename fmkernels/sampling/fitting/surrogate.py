"""Weights for any times, by least squares on the fine solution, without calling the model.

It takes the model's outputs to be those on the true trajectory, and so misses how an error grows.
But it is smooth in the times: a change of them carries the weights along, and the search on the
true error has only small corrections left to find.

Times are held as *progress*, 1 minus the noise level. The parameters are the progress at each
call, and then each step's correction, in coordinates in which a unit moves the state by one.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.sampling.fitting.batches import Batch, Candidate, Samples

# The first call is made on x0, but at a later time: at the noise end, a model can tell no more
# than the data's mean. The surrogate knows that call from these few, in steps of a uniform grid.
_PROBES, _FIRST_PROBE, _PROBE_SPACING = 4, 0.1, 0.4
_FIRST_CALL = 0.35  # of the first step
_RIDGE = 1e-10
_WIDEST_LOG_LENGTH = 2.5


class _Fit(NamedTuple):
    weights: list[Tensor]
    errors: Tensor  # after each step


class Surrogate:
    @staticmethod
    def size(calls: int, history: int) -> int:
        return calls + sum(_row_lengths(calls, history))

    @staticmethod
    def vectors(calls: int) -> int:
        return 2 * _fine_steps(calls) + 1 + _PROBES

    def __init__(self, samples: Samples, calls: int, history: int) -> None:
        self.path, self.calls = samples.field.path, calls
        self.lengths, self.steps = _row_lengths(calls, history), _fine_steps(calls)
        gram = torch.zeros((self.vectors(calls),) * 2, dtype=torch.float64, device="cpu")
        for batch in samples.batches:
            sketches = self._sketches(batch).double()
            gram += sketches @ sketches.T / len(batch.columns)
            del sketches
        gram /= sum(len(batch.sketched) for batch in samples.batches)
        # Short vectors with the inner products of the long ones.
        values, axes = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
        vectors = axes * values.clamp_min(0).sqrt()
        self.states, self.outputs, self.probes = vectors.split(
            [self.steps + 1, self.steps, _PROBES]
        )
        self.scale = max(self.states.norm(dim=1).max().item(), 1e-30)
        # Smaller errors are those of float32.
        self.floor = 1e-6 * self.scale

    def candidate(self, parameters: Tensor) -> Candidate:
        progress, corrections = parameters[: self.calls], parameters[self.calls :]
        weights = self._fit(progress, corrections).weights
        times = self._time(torch.cat([progress, progress.new_ones(1)]))
        if parameters.requires_grad:
            return Candidate(times.unbind(), [row.unbind() for row in weights])
        return Candidate(times.tolist(), [row.tolist() for row in weights])

    def start(self, emphasis: float) -> Tensor:
        """Parameters without corrections, for the least sum of the steps' squared errors.

        Those are weighed by the noise level to the power −`emphasis`, as an error grows in some
        models, and fades in others.
        """
        free = self.states.new_zeros(self.calls, requires_grad=True)
        optimizer = torch.optim.LBFGS([free], max_iter=15, line_search_fn="strong_wolfe")

        def progress() -> Tensor:
            lengths = (_WIDEST_LOG_LENGTH * (free / _WIDEST_LOG_LENGTH).tanh()).softmax(0)
            return torch.cat([_FIRST_CALL * lengths[:1], lengths.cumsum(0)[:-1]])

        def cost() -> Tensor:
            optimizer.zero_grad()
            own = progress()
            levels = 1.02 - torch.cat([own[1:], own.new_ones(1)])
            squares = self._fit(own, None).errors * levels ** (-2 * emphasis)
            value = (squares.sum() + self.floor**2).log()
            value.backward()
            return value

        optimizer.step(cost)
        return torch.cat([progress().detach(), free.new_zeros(sum(self.lengths))])

    def _fit(self, progress: Tensor, corrections: Tensor | None) -> _Fit:
        places = (1 - 2 * progress[1:]).acos() * (self.steps / math.pi)
        probe = (progress[:1] * (self.calls + 1) - _FIRST_PROBE) / _PROBE_SPACING
        outputs = torch.cat([_cubic(self.probes, probe), _cubic(self.outputs, places)])
        goals = torch.cat([_cubic(self.states, places), self.states[-1:]])
        x, weights, errors = self.states[0], [], []
        for k, length in enumerate(self.lengths):
            basis = torch.cat([x[None], outputs[k + 2 - length : k + 1].flip(0)])
            gram = basis @ basis.T
            ridge = gram.new_full((length,), _RIDGE * self.scale**2) + _RIDGE * gram.diagonal()
            lower = torch.linalg.cholesky(gram + ridge.diag())
            row = torch.cholesky_solve((basis @ goals[k])[:, None], lower)[:, 0]
            x = row @ basis
            errors.append((x - goals[k]).square().sum())
            if corrections is not None:
                own, corrections = corrections[:length, None], corrections[length:]
                row = row + torch.linalg.solve_triangular(lower.T, own, upper=True)[:, 0]
            weights.append(row)
        return _Fit(weights, torch.stack(errors))

    def _time(self, progress: Any) -> Any:
        return self.path.noise_level(1.0 - progress)

    def _sketches(self, batch: Batch) -> Tensor:
        """Of the states, the predictions of the data, and the probes.

        The fine grid is Chebyshev's, whose short steps at the ends suit paths that are steep there.
        """
        steps, shape = self.steps, (len(batch.sketched), len(batch.columns))
        found = torch.empty(self.vectors(self.calls), *shape, dtype=torch.float32, device="cpu")
        found[0] = batch.sketch(batch.rows(batch.x0))
        places = iter(range(1, steps + 1))

        def observe(data: Tensor, state: Tensor) -> None:
            place = next(places)
            found[place], found[steps + place] = batch.sketch(state), batch.sketch(data)

        grid = [0.5 - 0.5 * math.cos(math.pi * k / steps) for k in range(steps + 1)]
        batch.solve_finely([self._time(progress) for progress in grid], observe)
        for k in range(_PROBES if len(batch.sketched) else 0):
            t = self._time((_FIRST_PROBE + k * _PROBE_SPACING) / (self.calls + 1))
            data = batch.run(Candidate([t, t], [[0.0, 1.0]]), batch.start()).state[0]
            found[k - _PROBES] = batch.sketch(batch.rows(data))
        return found.flatten(1)


def _row_lengths(calls: int, history: int) -> list[int]:
    return [min(k, history) + 2 for k in range(calls)]


def _fine_steps(calls: int) -> int:
    """Enough that the fine solution's own error is about a tenth of the fitted solver's."""
    return max(8 * calls, 48)


def _cubic(table: Tensor, places: Tensor) -> Tensor:
    """The rows of `table` at fractional places."""
    first = (places.detach().long() - 1).clamp(0, len(table) - 4)
    a, b, c, d = [(places - first - k)[:, None] for k in range(4)]
    shares = -b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6
    return torch.stack([share * table[first + k] for k, share in enumerate(shares)]).sum(0)
