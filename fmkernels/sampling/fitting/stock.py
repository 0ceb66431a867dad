"""The built-in solvers on several grids, written as weights, for a fit to be compared with."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fmkernels._runtime.precision import widest_dtype
from fmkernels.predictions import convert
from fmkernels.sampling.field import Field
from fmkernels.sampling.fitting.batches import Candidate, Samples
from fmkernels.sampling.grids import CosineGrid, Grid, KarrasGrid, SwayGrid, UniformGrid
from fmkernels.sampling.methods import METHODS
from fmkernels.sampling.sampler import sample

GRIDS = (
    *[UniformGrid(shift=shift) for shift in (1.0, 0.3, 0.5, 2.0, 3.0)],
    CosineGrid(shift=0.5),
    SwayGrid(),
    KarrasGrid(),
)
_LARGEST_WEIGHT = 1e4


def settings(calls: int) -> Iterator[tuple[str, int, Grid]]:
    """Each method that can take just so many calls, with its steps, on each grid."""
    for name, method in METHODS.items():
        if not method.is_adaptive and calls % method.calls == 0:
            yield from [(name, calls // method.calls, grid) for grid in GRIDS]


def best(samples: Samples, calls: int, history: int) -> tuple[str, Candidate, float]:
    """Of those that hold at most `history` outputs: a name, the weights, and the held-out error."""
    field, like, found = samples.field, samples.batches[0].like, []
    for method, steps, grid in settings(calls):
        for space in dict.fromkeys(("velocity", "data", field.predict)):
            candidate = _as_weights(field, like, calls, space, method, steps, grid)
            if candidate is not None and max(map(len, candidate.weights)) <= history + 2:
                found.append((f"{method} on {grid}", candidate, samples.held_out_error(candidate)))
                break
    return min(found, key=lambda entry: entry[2])


def _as_weights(
    field: Field, like: Tensor, calls: int, space: str, method: str, steps: int, grid: Grid
) -> Candidate | None:
    """Runs the solver on unit vectors that stand for x0 and each output. It is linear in those."""
    units = torch.eye(calls + 1, dtype=widest_dtype(like), device=like.device)[:, None]
    path, times, states = field.path, [], []

    def model(x: Tensor, t: Tensor) -> Tensor:
        times.append(t.item())
        states.append(x.clone())
        return convert(units[len(times)], x, t, source=space, to=field.predict, path=path)

    options = {"steps": steps, "grid": grid, "path": path, "predict": field.predict}
    states.append(sample(model, units[0], method=method, **options))  # type: ignore[arg-type]
    table = torch.cat(states)
    gains = table[1:, :1] / table[:-1, :1]
    rest = table[1:, 1:] - gains * table[:-1, 1:]
    # Weights are huge, or no numbers, where `space` has a pole at a call.
    if len(times) != calls or not torch.cat([gains, rest], 1).abs().max() < _LARGEST_WEIGHT:
        return None
    negligible = 1e3 * torch.finfo(table.dtype).eps * table.abs().max().item()
    weights: list[list[float]] = []
    for k in reversed(range(calls)):
        row = [gains[k].item(), *rest[k, : k + 1].flip(0).tolist()]
        # An output that a later step reads is held until then.
        while (
            len(row) > max(len(weights[0]) - 1 if weights else 0, 2) and abs(row[-1]) < negligible
        ):
            row.pop()
        weights.insert(0, row)
    return Candidate([*times, path.noise_level(0.0)], weights, space)
