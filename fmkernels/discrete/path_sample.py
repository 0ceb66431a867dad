"""The training interface: one object binds the path, the times and the tokens for both passes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import store
from fmkernels._kernels.mixture import Origins, toss
from fmkernels._kernels.token_loss import Targets
from fmkernels._runtime.plans import planned
from fmkernels.discrete.logits import Logits, checked_logits
from fmkernels.discrete.losses import scored
from fmkernels.discrete.sources import Source, as_selection, as_tokens, mixing, origins_of
from fmkernels.noise import Seed, make_seed
from fmkernels.paths import LINEAR, Path, as_time
from fmkernels.times import TimeSampler, Uniform
from fmkernels.training.drawing import model_time_shape
from fmkernels.training.losses import Scoring
from fmkernels.weightings import Weighting

_UNIFORM = Uniform()


@dataclass(slots=True, eq=False, repr=False)
class PathSample:
    """Tokens on their way from the source to the data. Make one with `sample_path`.

    Attributes:
        x_t: The model's input, in int64.
        t: Its times: `[B]`, or as given where they vary within a sample.
    """

    x_t: Tensor
    t: Tensor
    _targets: Targets  # copies, as is the next, so that the caller may edit any of theirs
    _time: float | Tensor
    _path: Path

    def loss(
        self,
        logits: Logits,
        *,
        objective: str = "kl",
        weight: float | Tensor | Weighting | None = None,
        reduction: str = "mean",
        denominator: float | Tensor | None = None,
    ) -> Tensor:
        """`fmkernels.discrete.loss` of the model's logits, within the batch's mask."""
        x1, x_t, mask, _, spare = self._targets
        scoring = Scoring(weight, mask, reduction, "absolute", denominator)
        targets = Targets(x1, x_t, mask, objective, spare)
        return scored(
            checked_logits("logits", logits, x1), targets, self._time, self._path, scoring
        )


def sample_path(
    x1: Tensor,
    source: Source,
    *,
    t: float | Tensor | TimeSampler | None = None,
    path: Path = LINEAR,
    mask: Tensor | None = None,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
) -> PathSample:
    """Keeps each token of the data `x1` with probability κ(t), and else takes the source's.

    Args:
        source: `Masked(token)`, `Uniform(vocabulary)`, or tokens of `x1`'s shape.
        t: Times along the leading axes, or a time sampler; by default `fmkernels.Uniform()`.
        path: A convex path, whose α is κ.
        mask: Selects the tokens that are noised and scored; prompts and padding lie outside it.
        seed, generator: For the tokens, as in `noise_like`. Times follow `generator` too.
    """
    x1 = as_tokens("x1", x1)
    origins, mask = origins_of(source, "x1", x1), as_selection(mask, x1)
    if t is None or isinstance(t, TimeSampler):
        t = (t or _UNIFORM)(x1, path=path, predict="data", generator=generator)
    elif isinstance(t, Tensor):
        t = t.clone()
    x_t, model_time = noised(x1, origins, t, path, mask, make_seed(x1, seed, generator))
    spare = origins.setting if origins.kind == "masked" else -1
    targets = Targets(x1.clone(), x_t.clone(), None if mask is None else mask.clone(), "", spare)
    return PathSample(x_t, model_time, targets, t, path)


@planned
def noised(
    x1: Tensor, origins: Origins, t: float | Tensor, path: Path, mask: Tensor | None, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """x_t, and the model's times."""
    time = as_time(path, t, x1)
    told = Stored(time, torch.float32, model_time_shape(t, x1))
    chance, model_time = store(x1, stored_chance(mixing(path, time).source), told)
    if chance.requires_grad:
        chance = chance.detach()
    return toss(x1, seed, 0, origins, [chance], mask)[0], model_time


def stored_chance(chance: cf.Coefficient) -> Stored:
    shape: Any = chance.factor.shape if isinstance(chance, Affine) else ()
    return Stored(chance, torch.float32, shape)
