"""`fit_solver`: the times and weights of a solver, fitted to a frozen model from noise alone.

1. A fine solution gives each sample's goal, and the geometry of its trajectory (batches.py).
2. Least squares on that geometry gives weights for any times, without the model (surrogate.py).
3. Gauss-Newton steps on the true final error correct both (descent.py).
4. The result must beat every built-in solver on held-out samples (stock.py).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.checks import check_count
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.fitted import MOST_CALLS, MOST_HISTORY, FittedSolver, marks_of, name_of
from fmkernels.sampling.fitting import descent, stock
from fmkernels.sampling.fitting.batches import Batch, Candidate, Samples
from fmkernels.sampling.fitting.surrogate import Surrogate
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.parts import Structured
from fmkernels.sampling.stages import Model

_LEAST_MEMORY = 2**24


def fit_solver(
    model: Model | Sequence[Model] | Sequence[tuple[Model, Structured]],
    x0: Structured | Sequence[Structured] | None = None,
    *,
    calls: int,
    path: Path = LINEAR,
    predict: str = "velocity",
    guidance: Guidance | None = None,
    refine: int = 0,
    rounds: int = 8,
    history: int = MOST_HISTORY,
    memory: int = 2**29,
    progress: bool = True,
) -> FittedSolver:
    """A solver of `calls` model calls, for `sample(model, x0, method=solver)`.

    A quarter of the samples is held out. On those the solver is compared with each built-in method
    on several grids, and if one of them is better, that is what the result holds.

    Args:
        model, x0: As for `sample`. For several batches, as with a model's conditions bound in,
            pass a list of starting points and a model or a list of them, or one list of (model, x0)
            pairs. A state in parts is a tuple or a dict.
        refine: Steps of an optimiser that backpropagates through the model, each on one batch.
        rounds: The most Gauss-Newton steps, which take no gradient and most of the time.
        history: The most past outputs that the solver may hold.
        memory: A bound, in bytes, on what the fit keeps on the host. Within it, fewer of a sample's
            elements, and then fewer samples, steer the steps.
    """
    check_count("calls", calls)
    check_count("refine", refine, 0)
    check_count("rounds", rounds, 0)
    check_count("history", history, 0)
    check_count("memory", memory, _LEAST_MEMORY)
    if calls > MOST_CALLS:
        raise ValueError(f"calls must be at most {MOST_CALLS}, got {calls}")
    if getattr(guidance, "zero_steps", 0):
        raise ValueError("guidance with zero_steps depends on the grid, so it cannot be fitted")
    calls, history = int(calls), int(min(history, calls - 1, MOST_HISTORY))
    batches = [Batch(*pair, path, predict, guidance) for pair in _pairs(model, x0)]
    like = batches[0].like

    from tqdm.auto import tqdm  # slow to import

    stages = tqdm(total=rounds + refine + 2, desc="fitting", unit="step", disable=not progress)
    with stages as bar, torch.inference_mode(False), torch.no_grad():
        samples = Samples(batches, Surrogate.size(calls, history), Surrogate.vectors(calls), memory)
        surrogate = Surrogate(samples, calls, history)
        point = descent.best_start(samples, surrogate)
        bar.update()
        point = descent.gauss_newton(samples, surrogate, point, rounds, bar)
        if refine:
            point = descent.refined(samples, surrogate, point, refine, bar)
        found: Candidate = surrogate.candidate(point.parameters)
        error = samples.held_out_error(found)
        name, best, stock_error = stock.best(samples, calls, history)
        if not error < stock_error:
            found, error = best, stock_error
        bar.set_postfix_str(f"held-out error {error:.3g}, stock {stock_error:.3g}", refresh=False)
        bar.update()
    return FittedSolver(
        times=tuple(found.times),
        weights=tuple(map(tuple, found.weights)),
        space=found.space,
        predict=predict,
        path_name=name_of(path),
        path_marks=marks_of(path, like),
        error=error,
        stock_error=stock_error,
        stock=name,
    )


def _pairs(model: Any, x0: Any) -> list[tuple[Model, Structured]]:
    if not isinstance(model, (list, tuple)):
        if x0 is None:
            raise TypeError("x0 is missing; without it, model must be a list of (model, x0) pairs")
        return [(model, start) for start in x0] if isinstance(x0, list) and x0 else [(model, x0)]
    if x0 is None:
        if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in model):
            raise TypeError("without x0, model must be a list of (model, x0) pairs")
        pairs = [(own, start) for own, start in model]
    elif isinstance(x0, Tensor) or not isinstance(x0, Sequence) or len(x0) != len(model):
        raise ValueError(
            f"model is a list of {len(model)}, so x0 must be a list of as many batches"
        )
    else:
        pairs = list(zip(model, x0))
    if not pairs:
        raise ValueError("model is an empty list")
    return pairs
