"""The training interface: one object binds path, time and noise for both passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine
from fmkernels._forms.lowering import Stored
from fmkernels._forms.program import aligned
from fmkernels._kernels.elementwise import combination, combine, evaluate, is_worth_storing
from fmkernels._runtime.context import is_recording, runs_on_host
from fmkernels._runtime.draws import before_torch_draws, first_of
from fmkernels._runtime.plans import planned
from fmkernels._runtime.sharding import is_sharded
from fmkernels._runtime.torch_private import count_edits
from fmkernels.checks import arithmetic_dtype, check_choice, check_data
from fmkernels.couplings import AnyCoupling, paired_source
from fmkernels.losses import PseudoHuber
from fmkernels.noise import Noise, check_source, draw_seed
from fmkernels.paths import LINEAR, Path, Schedule, check_path
from fmkernels.predictions import PREDICTIONS
from fmkernels.times import TimeSampler, Uniform, UniformOfSeeds
from fmkernels.training.losses import Scoring, path_loss
from fmkernels.training.path_point import PathInputs, PathPoint, compared_as, path_point
from fmkernels.weightings import Weighting

_UNIFORM, _UNIFORM_OF_SEEDS = Uniform(), UniformOfSeeds()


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
    _inputs: PathInputs
    _predict: str
    _coupled: bool
    _kept_target: Tensor | None
    _edits: list[tuple[Tensor, int]]

    @property
    def x0(self) -> Tensor | Noise:
        return self._inputs.x0

    @property
    def x1(self) -> Tensor:
        return self._inputs.x1

    @property
    def noise(self) -> Tensor | Noise | None:
        return self._inputs.noise

    def target(self) -> Tensor:
        """What the model should predict, in `x1`'s dtype. `loss` does not need it."""
        self._check_unchanged()
        return _target(self._inputs, self._predict)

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
        self._check_unchanged()
        if self._coupled:
            _refuse_score("space", space, self._inputs.path)
        scoring = Scoring(weight, mask, reduction, penalty, denominator, space, floor)
        return path_loss(pred, self._inputs, self._predict, scoring, self._kept_target)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> PathSample:
        """The same batch after `view`, for a model whose output is reshaped or scored in part.

        `view` may reshape, permute and slice. Drawn noise stays a seed unless `view` copies. `t` is
        left as the model needs it, while the loss follows each element to its time.
        """
        self._check_unchanged()
        x1 = view(self.x1)
        check_data("the result of view", x1)

        def moved(source: Tensor | Noise) -> Any:
            try:
                return source.rearranged(view) if isinstance(source, Noise) else view(source)
            except RuntimeError:  # `Tensor.view` may need the strides of x1
                if isinstance(source, Noise):
                    source = source.materialize(arithmetic_dtype(source.dtype))
                return view(torch.empty_like(self.x1, dtype=source.dtype).copy_(source))

        x0, _, time, path, noise, schedule = self._inputs
        if isinstance(time, Tensor) and time.ndim > 0:
            times = moved(aligned(time, self.x1.ndim).expand(self.x1.shape))
            time = times[tuple(slice(None if stride else 1) for stride in times.stride())]
            schedule = None
        inputs = PathInputs(
            moved(x0), x1, time, path, None if noise is None else moved(noise), schedule
        )
        target = None if self._kept_target is None else view(self._kept_target)
        return PathSample(
            view(self.x_t), self.t, inputs, self._predict, self._coupled, target, self._edits
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies of tensors count their edits afresh."""
        self._check_unchanged()
        state = self.x_t, self.t, self._inputs, self._predict, self._coupled, self._kept_target
        return _copied, state

    def _check_unchanged(self) -> None:
        if is_compiling():
            return
        for tensor, edits in self._edits:
            if count_edits(tensor) != edits:
                raise RuntimeError(
                    "x0, x1, t or noise was modified in place after sample_path, "
                    "so the target would not match x_t; modify a copy instead"
                )


def _copied(*state: Any) -> PathSample:
    return PathSample(*state, _edits(*state[2]))  # type: ignore[call-arg]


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
    """
    x_t, model_time, inputs, kept_target = _sample_path(
        (x0, x1, t, path, noise), predict, coupling, generator
    )
    edits = _edits(x1, x0, t, noise)
    return PathSample(x_t, model_time, inputs, predict, coupling is not None, kept_target, edits)


@planned
def _sample_path(
    given: Any, predict: str, coupling: AnyCoupling | None, generator: torch.Generator | None
) -> tuple[Tensor, Tensor, PathInputs, Tensor | None]:
    """x_t, the model's times, and the inputs and the kept target of the loss."""
    x0, x1, t, path, noise = given
    check_data("x1", x1)
    check_path(path)
    check_choice("predict", predict, PREDICTIONS)
    sampler: TimeSampler | None = None
    if t is None and x0 is None and generator is None and _counts_launches(x1):
        sampler = _UNIFORM_OF_SEEDS
        t = sampler.draw(x1, path, predict, None)
        x0 = Noise(first_of(t), x1.shape, x1.dtype)
    elif t is None or isinstance(t, TimeSampler):
        sampler = t or _UNIFORM
        t = sampler.draw(x1, path, predict, generator)
    elif isinstance(t, Tensor) and 1 < t.ndim == x1.ndim and t.numel() == t.shape[0] == x1.shape[0]:
        t = t.flatten()
    if x0 is None:
        x0 = Noise(draw_seed(x1, generator), x1.shape, x1.dtype)
    if coupling is not None:
        _refuse_score("predict", predict, path)
        before_torch_draws()
        check_source("x0", x0, "x1", x1)
        points = x0.materialize(arithmetic_dtype(x1.dtype)) if isinstance(x0, Noise) else x0
        x0 = paired_source(coupling, points, x1, generator)
    if noise is None and path.is_stochastic:
        noise = Noise(draw_seed(x1, generator), x1.shape, x1.dtype)

    inputs = PathInputs(x0, x1, t, path, noise)
    x_t, model_time, time, schedule, kept_target = _interpolate(inputs, sampler, predict)
    inputs = PathInputs(x0, x1, t if time is None else time, path, noise, schedule)
    return x_t, model_time, inputs, kept_target


def _counts_launches(x1: Tensor) -> bool:
    """Whether a draw costs a launch, so that the times and the seed had better share one."""
    return not (runs_on_host(x1) or is_sharded(x1)) and x1.ndim > 0 and x1.shape[0] > 0


@planned
def _interpolate(
    inputs: PathInputs, sampler: TimeSampler | None, predict: str
) -> tuple[Tensor, Tensor, Tensor | None, Schedule | None, Tensor | None]:
    """x_t, the model's times, and what the loss should reuse of the times, schedule and target.

    With a sampler, `inputs.t` holds its draws.
    """
    x1, path = inputs.x1, inputs.path
    t: Any = inputs.t
    drawn, time, stored = None, None, []
    if sampler is not None and is_recording():
        drawn = sampler.times(t, path, predict)
        stored = [] if cf.is_itself(drawn, t) else [Stored(drawn, torch.float32, t.shape)]
    elif sampler is not None:
        time = t = sampler.stored_times(t, path, predict)
    point = path_point(PathInputs(inputs.x0, x1, t, path, inputs.noise), drawn)

    outputs = [(point.state(), x1.dtype)]
    target = point.target(compared_as(predict))
    # A gradient that went back through a kept target would not see the loss's mask.
    keeps_target = is_worth_storing(target, x1) and not _is_learned(point)
    if keeps_target:
        outputs.append((target, torch.float32))
    stored.append(Stored(point.time, arithmetic_dtype(x1.dtype), _model_time_shape(t, x1)))
    x_t, *others, model_time = evaluate(combination(x1, outputs, stored))
    return (
        x_t,
        model_time,
        others[-1] if len(stored) == 2 else time,
        None if is_recording() or path.is_affine else point.schedule,
        others[0] if keeps_target else None,
    )


@planned
def _target(inputs: PathInputs, predict: str) -> Tensor:
    return combine(inputs.x1, (path_point(inputs).target(predict), inputs.x1.dtype))[0]


def _refuse_score(name: str, kind: str | None, path: Path) -> None:
    """A stochastic path's score comes from its own noise term, which no coupling touches."""
    if kind == "score" and not path.is_stochastic:
        raise ValueError(
            f'{name}="score" is wrong under a coupling: the score is −x0/β only while x0 is '
            "independent of x1"
        )


def _is_learned(point: PathPoint) -> bool:
    parts = [part for term in point.state() for part in term]
    values = [part.factor if isinstance(part, Affine) else part for part in parts]
    return any([isinstance(x, Tensor) and x.requires_grad for x in values])  # noqa: C419


def _model_time_shape(t: float | Tensor, x1: Tensor) -> Sequence[int]:
    if isinstance(t, Tensor) and (t.numel() != 1 or t.ndim == 2 < x1.ndim):
        return t.shape
    return x1.shape[:1]


def _edits(*given: Any) -> list[tuple[Tensor, int]]:
    """The target is computed after x_t, so edits to their inputs in between must be noticed."""
    edits = []
    if not is_compiling():
        for x in given:
            if x is not None and isinstance(x, Tensor) and not x.is_inference():
                edits.append((x, count_edits(x)))
    return edits
