"""One step of a mixture path. Coins are tossed first, so only the rows that jump need logits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import store
from fmkernels._kernels.mixture import Origins, toss
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_number
from fmkernels.discrete.path_sample import stored_chance
from fmkernels.discrete.sources import mixing
from fmkernels.paths import Path, as_time
from fmkernels.sampling.settings import setting_at


@record_type
class Process(NamedTuple):
    """What holds for a whole run."""

    path: Path
    origins: Origins
    corrector: Any
    seed: Tensor


@record_type
class Step(NamedTuple):
    """`start` and `end` are times within a block. The other two are those of the whole run."""

    number: int
    start: float | Tensor
    end: float | Tensor
    model_start: float | Tensor
    model_end: float | Tensor


def _source_shares(path: Path, step: Step, x: Tensor) -> tuple[Coefficient, Coefficient]:
    """1 − κ, before and after the step."""
    before, after = [mixing(path, as_time(path, t, x)).source for t in (step.start, step.end)]
    return before, after


@planned
def tossed(
    process: Process, step: Step, x: Tensor, mask: Tensor | None, marks_all: bool
) -> Sequence[Tensor]:
    """The tokens after any returns to the source, the uniforms of those to draw, and the model's t.

    A token returns with the chance r, and jumps with q. Then κ′ = κ (1 − r − q) + q holds for any
    r, so the marginals are kept at any step size; and r ≤ 1 − κ′ keeps r + q within 1.
    """
    to_source: Coefficient = 0.0
    to_data: Coefficient = 1.0
    if not marks_all:
        before, after = _source_shares(process.path, step, x)
        strength = setting_at(
            "corrector", process.corrector, as_time(process.path, step.start, x), x
        )
        if not isinstance(strength, Affine):
            check_number("corrector", strength, 0)
        data, share = 1.0 - before, cf.at_least(before, 1e-30)
        to_source = cf.at_most(
            cf.divide(strength * (before - after), cf.at_least(data, 1e-30)), after
        )
        to_data = 1.0 - cf.divide(after - data * to_source, share)
    model_time = Stored(cf.coefficient_of(step.model_start), torch.float32, x.shape[:1])
    *chances, t = store(x, stored_chance(to_source), stored_chance(to_data), model_time)
    return *toss(x, process.seed, step.number, process.origins, chances, mask), t


def still_masked(path: Path, first: Step, step: Step, masked: Tensor) -> Tensor:
    """How many of the positions that were `masked` before `first` still are after `step`."""
    initial, after = _source_shares(path, first, masked)[0], _source_shares(path, step, masked)[1]
    share = cf.value_of(cf.divide(after, cf.at_least(initial, 1e-30)))
    return (_as_rows(masked).sum(1) * share).round()


def surest(scores: Tensor, waiting: Tensor, staying: Tensor) -> Tensor:
    """Each sample's waiting positions, but for the `staying` ones that score lowest or lie last."""
    order = _as_rows(scores).argsort(dim=1, descending=True, stable=True)
    count = _as_rows(waiting).sum(1) - staying
    chosen = torch.arange(order.shape[1], device=order.device) < count[:, None]
    return torch.zeros_like(chosen).scatter(1, order, chosen).view(waiting.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))
