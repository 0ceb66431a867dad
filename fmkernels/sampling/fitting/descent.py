"""Lowers the true error at the end of a run, with finite differences or by backpropagation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._runtime.precision import widest_dtype
from fmkernels.sampling.fitting.batches import Batch, Candidate, Samples
from fmkernels.sampling.fitting.surrogate import Surrogate

_EMPHASES = (-0.5, 0.0, 0.25, 0.5)
# A trial moves the state by this share of the error, which is still above a half-precision model's
# rounding; or it moves a time by this share of the shorter gap beside it.
_STATE_TRIAL, _TIME_TRIAL = 0.3, 0.05
_MOST_TIME_TRIALS = 8  # in one step, so that the times keep their order
_DAMPINGS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_REWEIGHTINGS = 5
_LEAST_GAIN = 0.01
_LEARNING_RATE = 0.01


class Point(NamedTuple):
    """`curvature` is that of the loss's logarithm, in units of `_trials`."""

    loss: float
    parameters: Tensor
    curvature: Tensor | None = None


def best_start(samples: Samples, surrogate: Surrogate) -> Point:
    return _best(samples, surrogate, [surrogate.start(emphasis) for emphasis in _EMPHASES])


def gauss_newton(
    samples: Samples, surrogate: Surrogate, point: Point, rounds: int, bar: Any
) -> Point:
    """Each round tries every parameter once, and ends the search if it gains next to nothing."""
    for done in range(rounds):
        products, trials = None, _trials(surrogate, point)
        if 2 * surrogate.floor < point.loss < math.inf:
            products = _products(samples, surrogate, point.parameters, trials)
        before = point
        if products is not None and len(products):
            steps = [_step(products, damping, surrogate.floor) for damping in _DAMPINGS]
            moved = [_moved(surrogate, point.parameters, trials, step) for step, _ in steps]
            best = _best(samples, surrogate, moved)
            point = (best if best.loss < point.loss else point)._replace(curvature=steps[2][1])
        bar.set_postfix_str(f"error {point.loss:.3g}", refresh=False)
        if not point.loss < (1 - _LEAST_GAIN) * before.loss:
            bar.update(rounds - done)
            break
        bar.update()
    return point


def refined(samples: Samples, surrogate: Surrogate, point: Point, steps: int, bar: Any) -> Point:
    """Adam, in coordinates in which the last Gauss-Newton matrix is the identity."""
    trials = _trials(surrogate, point)
    axes = torch.ones_like(trials).diag() * 10
    if point.curvature is not None:
        axes = torch.linalg.cholesky(point.curvature).inverse().T
    free = torch.zeros_like(trials).requires_grad_()
    optimizer = torch.optim.Adam([free], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        batch = samples.fitted_on[step % len(samples.fitted_on)]
        with torch.enable_grad():
            candidate = surrogate.candidate(
                _moved(surrogate, point.parameters, trials, axes @ free)
            )
            squares = batch.deviation(_on_device(candidate, batch.like)).square().mean(1).cpu()
            loss = (squares[~batch.held_out] + surrogate.floor**2).log().mean()
            (gradient,) = torch.autograd.grad(loss, free)
        free.grad = gradient.nan_to_num(0, 0, 0)
        optimizer.step()
        schedule.step()
        bar.update()
    best = _best(samples, surrogate, [_moved(surrogate, point.parameters, trials, axes @ free)])
    return best if best.loss < point.loss else point


def _on_device(candidate: Candidate, like: Tensor) -> Candidate:
    times, *weights = [
        torch.stack(list(row)).to(widest_dtype(like)).to(like.device).unbind()
        for row in (candidate.times, *candidate.weights)
    ]
    return Candidate(times, weights)


def _best(samples: Samples, surrogate: Surrogate, choices: Sequence[Tensor]) -> Point:
    points = [Point(samples.loss(surrogate.candidate(x), surrogate.floor), x) for x in choices]
    return min(points, key=lambda point: point.loss)


def _trials(surrogate: Surrogate, point: Point) -> Tensor:
    """How far to move each parameter, to see what it does."""
    progress = point.parameters[: surrogate.calls]
    gaps = progress.diff(prepend=progress.new_zeros(1), append=progress.new_ones(1))
    trials = torch.full_like(point.parameters, _STATE_TRIAL * min(point.loss, surrogate.scale))
    trials[: surrogate.calls] = _TIME_TRIAL * gaps[1:].minimum(gaps[:-1])
    return trials


def _moved(surrogate: Surrogate, parameters: Tensor, trials: Tensor, step: Tensor) -> Tensor:
    times = step[: surrogate.calls].clamp(-_MOST_TIME_TRIALS, _MOST_TIME_TRIALS)
    return parameters + trials * torch.cat([times, step[surrogate.calls :]])


def _products(samples: Samples, surrogate: Surrogate, parameters: Tensor, trials: Tensor) -> Tensor:
    """For each sample, the mean products of its error and of that error's change in each trial."""
    base = surrogate.candidate(parameters)
    tried = [surrogate.candidate(parameters + move) for move in trials.diag()]
    # The first step that each parameter changes. A time changes the step that leads to it.
    firsts = [*range(-1, surrogate.calls - 1)]
    firsts += [k for k, length in enumerate(surrogate.lengths) for _ in range(length)]
    counts = [len(batch.sketched) for batch in samples.sketched]
    products = parameters.new_empty(sum(counts), len(tried) + 1, len(tried) + 1)
    for batch, own in zip(samples.sketched, products.split(counts)):
        errors = _errors_in_trials(batch, base, tried, firsts).double()
        errors[:, 1:] -= errors[:, :1]
        torch.bmm(errors, errors.mT, out=own).div_(errors.shape[2])
        del errors
    # A sample that overflowed in a trial has no say.
    products[~products.diagonal(0, 1, 2).isfinite().all(1)] = 0
    return products


def _errors_in_trials(
    batch: Batch, base: Candidate, tried: Sequence[Candidate], firsts: Sequence[int]
) -> Tensor:
    """Sketches, the base's first. A trial shares the base's run up to its own first step."""
    shape = len(batch.sketched), len(tried) + 1, len(batch.columns)
    errors, position = torch.empty(shape, dtype=torch.float32, device="cpu"), batch.start()
    for step in range(-1, len(base.weights)):
        position = batch.called(base, position) if step >= 0 else position
        for place, (candidate, first) in enumerate(zip(tried, firsts), 1):
            if first == step:
                errors[:, place] = batch.sketch(batch.deviation(candidate, position))
        position = batch.run(base, position, step + 1)
    errors[:, 0] = batch.sketch(batch.deviation(base, position))
    return errors


def _step(products: Tensor, damping: float, floor: float) -> tuple[Tensor, Tensor]:
    """The step, in trials, that a linear model finds best; and its matrix.

    A sum of logarithms is a sum of squares, each over its own value, so those weights are iterated.
    """
    flat, step = products.flatten(1), products.new_zeros(products.shape[1] - 1)
    for _ in range(_REWEIGHTINGS):
        mix = torch.cat([step.new_ones(1), step])
        weights = 1 / ((flat @ mix.outer(mix).flatten()).clamp_min(0) + floor**2)
        total = (weights @ flat).view(products.shape[1:])
        total = total / total[0, 0].clamp_min(1e-300)
        matrix = total[1:, 1:] + (damping + 1e-12 * total.diagonal()[1:]).diag()
        step = -torch.linalg.solve(matrix, total[1:, 0])
    return step, matrix
