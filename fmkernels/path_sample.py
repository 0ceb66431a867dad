"""The training interface: one object binds path, time and noise for both passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.checks import arithmetic_dtype, check_choice, check_data
from fmkernels.couplings import AnyCoupling, paired_source
from fmkernels.interpolation import lower_interpolation
from fmkernels.losses import PseudoHuber, lower_cfm_loss, run_loss
from fmkernels.noise import Noise, check_source, make_seed
from fmkernels.path_point import compared_as, path_point
from fmkernels.paths import LINEAR, Path, Schedule, as_time, check_path
from fmkernels.predictions import PREDICTIONS
from fmkernels.times import TimeSampler, Uniform
from fmkernels.weightings import Weighting

_UNIFORM = Uniform()
# From this size up, a CPU reads a float32 target sooner than it draws the noise again.
_FEWEST_ELEMENTS_TO_KEEP_TARGET = 2**16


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
    x0: Tensor | Noise
    x1: Tensor
    noise: Tensor | Noise | None
    _time: float | Tensor
    _path: Path
    _predict: str
    _coupled: bool
    _schedule: Schedule | None
    _kept_target: Tensor | None
    _versions: list[tuple[Tensor, int]]

    def target(self) -> Tensor:
        """What the model should predict, in `x1`'s dtype. `loss` does not need it."""
        self._check_unchanged()
        point = path_point(self.x0, self.x1, self._time, self._path, self.noise, self._schedule)
        return ops.run(*ops.combination(self.x1, (point.target(self._predict), self.x1.dtype)))[0]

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
            _refuse_score("space", space, self._path)
        lowered = lower_cfm_loss(
            pred,
            self.x0,
            self.x1,
            self._time,
            self._path,
            self.noise,
            self._schedule,
            self._kept_target,
            self._predict,
            space,
            floor,
            weight,
            mask,
            reduction,
            penalty,
        )
        return run_loss(lowered, mask, reduction, denominator)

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

        time, schedule = self._time, self._schedule
        if isinstance(time, Tensor) and time.ndim > 0:
            times = moved(ops.aligned(time, self.x1.ndim).expand(self.x1.shape))
            time = times[tuple(slice(None if stride else 1) for stride in times.stride())]
            schedule = None
        return PathSample(
            view(self.x_t),
            self.t,
            moved(self.x0),
            x1,
            None if self.noise is None else moved(self.noise),
            time,
            self._path,
            self._predict,
            self._coupled,
            schedule,
            None if self._kept_target is None else view(self._kept_target),
            self._versions,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies of tensors count their edits afresh."""
        self._check_unchanged()
        return _copied, (*[getattr(self, field.name) for field in fields(self)[:-1]], [])

    def _check_unchanged(self) -> None:
        if torch.compiler.is_compiling():
            return
        for tensor, version in self._versions:
            if tensor._version != version:
                raise RuntimeError(
                    "x0, x1, t or noise was modified in place after sample_path, "
                    "so the target would not match x_t; modify a copy instead"
                )


def _copied(*state: Any) -> PathSample:
    batch = PathSample(*state)
    batch._versions = _versions(batch.x0, batch.x1, batch.noise, batch._time)
    return batch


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
    check_data("x1", x1)
    check_path(path)
    check_choice("predict", predict, PREDICTIONS)
    if t is None:
        t = _UNIFORM.draw(x1, path, predict, generator)
    elif isinstance(t, TimeSampler):
        t = t.draw(x1, path, predict, generator)
    elif isinstance(t, Tensor) and 1 < t.ndim == x1.ndim and t.numel() == t.shape[0] == x1.shape[0]:
        t = t.flatten()
    if x0 is None:
        x0 = Noise(make_seed(x1, None, generator), x1.shape, x1.dtype)
    if coupling is not None:
        _refuse_score("predict", predict, path)
        check_source("x0", x0, "x1", x1)
        points = x0.materialize(arithmetic_dtype(x1.dtype)) if isinstance(x0, Noise) else x0
        x0 = paired_source(coupling, points, x1, generator)
    if noise is None and path.is_stochastic:
        noise = Noise(make_seed(x1, None, generator), x1.shape, x1.dtype)

    # Coefficients that take torch ops are computed once for both passes.
    schedule = None if path.is_affine else path.schedule(as_time(path, t, x1))
    kind = compared_as(predict) if _keeps_target(x0, x1, noise, predict) else None
    call, operands = lower_interpolation(x0, x1, t, path, noise, schedule, kind, torch.float32)
    if kind and any(operand.requires_grad for operand in operands):
        # A gradient that went back through a kept target would not see the loss's mask.
        call, operands = lower_interpolation(x0, x1, t, path, noise, schedule, None, None)
    outputs = ops.run(call, operands)
    kept_target = outputs[1] if len(outputs) == 2 else None
    versions = _versions(x0, x1, noise, t)
    return PathSample(
        outputs[0],
        _model_time(t, x1),
        x0,
        x1,
        noise,
        t,
        path,
        predict,
        coupling is not None,
        schedule,
        kept_target,
        versions,
    )


def _refuse_score(name: str, kind: str | None, path: Path) -> None:
    """A stochastic path's score comes from its own noise term, which no coupling touches."""
    if kind == "score" and not path.is_stochastic:
        raise ValueError(
            f'{name}="score" is wrong under a coupling: the score is −x0/β only while x0 is '
            "independent of x1"
        )


def _keeps_target(
    x0: Tensor | Noise, x1: Tensor, noise: Tensor | Noise | None, predict: str
) -> bool:
    return (
        (torch.compiler.is_compiling() or x1.numel() >= _FEWEST_ELEMENTS_TO_KEEP_TARGET)
        and (isinstance(x0, Noise) or isinstance(noise, Noise))
        and predict != "data"
        and x1.dtype is not torch.float64
        and ops.runs_on_host(x1)
    )


def _model_time(t: float | Tensor, x1: Tensor) -> Tensor:
    dtype = arithmetic_dtype(x1.dtype)
    if not isinstance(t, Tensor):
        return x1.new_full(x1.shape[:1], t, dtype=dtype)
    if t.numel() == 1 and not (t.ndim == 2 < x1.ndim):
        return t.to(x1.device, dtype).reshape(()).expand(x1.shape[:1]).contiguous()
    return t if t.dtype is dtype else t.to(dtype)


def _versions(*inputs: object) -> list[tuple[Tensor, int]]:
    """The target is computed after x_t, so edits to their inputs in between must be noticed."""
    if torch.compiler.is_compiling():
        return []
    return [(x, x._version) for x in inputs if isinstance(x, Tensor) and not x.is_inference()]
