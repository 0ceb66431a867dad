"""The training interface: one object binds path, time and noise for both passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._forms.program import aligned
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.edits import EditWatch
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data
from fmkernels.couplings import AnyCoupling
from fmkernels.losses import PseudoHuber
from fmkernels.manifolds import Manifold
from fmkernels.noise import Noise
from fmkernels.paths import LINEAR, Path
from fmkernels.times import TimeSampler
from fmkernels.training.drawing import draw_batch, refuse_score
from fmkernels.training.geodesics import GeodesicSample, draw_geodesics
from fmkernels.training.losses import Scoring, path_loss
from fmkernels.training.path_point import PathInputs, path_point
from fmkernels.weightings import Weighting

_EDITED = (
    "x0, x1, t or noise was modified in place after sample_path, "
    "so the target would not match x_t; modify a copy instead"
)


@dataclass(slots=True, eq=False, repr=False)
class PathSample:
    """A batch on its way from noise to data. Make one with `sample_path`.

    Attributes:
        x_t: The model's input, in `x1`'s dtype and memory format.
        t: Its times: `[B]`, or as given where they vary within a sample.
        x0: The source, a tensor or a `Noise`, in the order in which it is paired with `x1`.
        x1: The data.
        noise: The noise term of a stochastic path, or None.
    """

    x_t: Tensor
    t: Tensor
    _shown: PathInputs
    _inputs: PathInputs  # the same, but for copies of tensors whose edits would go unnoticed
    _predict: str
    _coupled: bool
    _kept_target: Tensor | None
    _watch: EditWatch

    @property
    def x0(self) -> Tensor | Noise:
        return self._shown.x0

    @property
    def x1(self) -> Tensor:
        return self._shown.x1

    @property
    def noise(self) -> Tensor | Noise | None:
        return self._shown.noise

    def target(self) -> Tensor:
        """What the model should predict, in `x1`'s dtype. `loss` does not need it."""
        self._watch.check(_EDITED)
        return _target(self._inputs, self._predict, self._kept_target)

    def loss(
        self,
        pred: Tensor,
        *,
        space: str | None = None,
        weight: float | Tensor | Weighting | None = None,
        mask: Tensor | None = None,
        reduction: str = "mean",
        penalty: str | PseudoHuber = "squared",
        denominator: float | Tensor | None = None,
        floor: float = 0.0,
    ) -> Tensor:
        """The loss of `pred` against the unrounded target; `cfm_loss` describes the arguments."""
        self._watch.check(_EDITED)
        if self._coupled:
            refuse_score("space", space, self._inputs.path)
        scoring = Scoring(weight, mask, reduction, penalty, denominator, space, floor)
        return path_loss(pred, self._inputs, self._predict, scoring, self._kept_target)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> PathSample:
        """The same batch after `view`, for a model whose output is reshaped or scored in part.

        `view` may reshape, permute and slice. Drawn noise stays a seed unless `view` copies. `t` is
        left as the model needs it, while the loss follows each element to its time.
        """
        self._watch.check(_EDITED)
        shown = _rearranged(self._shown, view)
        safe = shown if self._inputs is self._shown else _rearranged(self._inputs, view)
        target = None if self._kept_target is None else view(self._kept_target)
        watch = EditWatch(*shown)
        if watch.blind and safe is shown:
            safe = _with_copies(shown, watch.blind, target)
        watch.counts += self._watch.counts if not is_compiling() else []
        return PathSample(
            view(self.x_t), self.t, shown, safe, self._predict, self._coupled, target, watch
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies of tensors count their edits afresh."""
        self._watch.check(_EDITED)
        state = self.x_t, self.t, self._inputs, self._predict, self._coupled, self._kept_target
        return _copied, state


def _copied(
    x_t: Tensor, t: Tensor, inputs: PathInputs, predict: str, coupled: bool, target: Tensor | None
) -> PathSample:
    watch = EditWatch(*inputs)
    safe = _with_copies(inputs, watch.blind, target) if watch.blind else inputs
    return PathSample(x_t, t, inputs, safe, predict, coupled, target, watch)


def _rearranged(inputs: PathInputs, view: Callable[[Tensor], Tensor]) -> PathInputs:
    x0, x1, time, path, noise, schedule = inputs
    viewed = view(x1)
    check_data("the result of view", viewed)

    def moved(source: Tensor | Noise) -> Any:
        try:
            return source.rearranged(view) if isinstance(source, Noise) else view(source)
        except RuntimeError:  # `Tensor.view` may need the strides of x1
            if isinstance(source, Noise):
                source = source.materialize(arithmetic_dtype(source.dtype))
            return view(torch.empty_like(x1, dtype=source.dtype).copy_(source))

    if isinstance(time, Tensor) and time.ndim > 0:
        times = moved(aligned(time, x1.ndim).expand(x1.shape))
        time = times[tuple(slice(None if stride else 1) for stride in times.stride())]
        schedule = None
    return PathInputs(
        moved(x0), viewed, time, path, None if noise is None else moved(noise), schedule
    )


def sample_path(
    x1: Tensor,
    *,
    x0: Tensor | Noise | None = None,
    t: float | Tensor | TimeSampler | None = None,
    path: Path = LINEAR,
    predict: str = "velocity",
    coupling: AnyCoupling | None = None,
    noise: Tensor | Noise | None = None,
    generator: torch.Generator | None = None,
    manifold: Manifold | None = None,
) -> PathSample:
    """Draws times and noise, and interpolates the data `x1`, in one pass.

    Args:
        x0: The source; by default fresh standard normal noise, held as a seed.
        t: Times along the leading axes, or a time sampler; by default `Uniform()`.
        predict: What the model predicts: "velocity", "data", "noise" or "score".
        coupling: Reorders `x0` to go with `x1`, which keeps its order: "ot", `ExactOT`,
            `EntropicOT`, or a function of the two that returns indices into `x0`.
        noise: The noise term of a stochastic path; by default drawn as `x0` is.
        generator: For whatever is drawn; by default torch's own.
        manifold: Follow its geodesics, from a source that is uniform by default.
    """
    if manifold is not None:
        drawn = draw_geodesics(manifold, (x0, x1, t, path, noise), predict, coupling, generator)
        return cast(PathSample, GeodesicSample(manifold, predict, drawn))
    x_t, model_time, inputs, kept_target = draw_batch(
        (x0, x1, t, path, noise), predict, coupling, generator
    )
    coupled = coupling is not None
    watch = EditWatch(x1, inputs.x0 if coupled else x0, None if t is None else inputs.t, noise)
    safe = _with_copies(inputs, watch.blind, kept_target) if watch.blind else inputs
    return PathSample(x_t, model_time, inputs, safe, predict, coupled, kept_target, watch)


def _with_copies(inputs: PathInputs, blind: list[Tensor], kept_target: Tensor | None) -> PathInputs:
    """The target is computed after x_t. Where it is kept, only the times are read again."""

    def safe(x: Any) -> Any:
        return x.clone() if any([x is tensor for tensor in blind]) else x  # noqa: C419

    x0, x1, t, path, noise, schedule = inputs
    time = safe(t)
    if kept_target is None:
        x0, x1, noise = safe(x0), safe(x1), safe(noise)
    return PathInputs(x0, x1, time, path, noise, schedule if time is t else None)


@planned
def _target(inputs: PathInputs, predict: str, kept: Tensor | None) -> Tensor:
    return combine(inputs.x1, (path_point(inputs).target(predict, 1.0, kept), inputs.x1.dtype))[0]
