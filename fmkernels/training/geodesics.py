"""Training on a manifold: x_t = exp(x0, α log(x0, x1)), whose target is its velocity."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import combine, store
from fmkernels._runtime.edits import EditWatch
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import before_torch_ops
from fmkernels.checks import as_mask, check_choice, check_data_like, check_number
from fmkernels.couplings import AnyCoupling, paired_source
from fmkernels.losses import PseudoHuber
from fmkernels.manifolds.base import MANIFOLD_PREDICTIONS, Manifold, check_manifold
from fmkernels.manifolds.spaces import Fused
from fmkernels.noise import Noise, check_source, draw_seed
from fmkernels.paths import Schedule, as_time, check_path, convex_schedule
from fmkernels.times import TimeSampler
from fmkernels.training.drawing import UNIFORM, as_batch_times, model_time_shape
from fmkernels.training.losses import Scoring, reduced, weight_at
from fmkernels.training.path_point import PathInputs
from fmkernels.weightings import Weighting

_EDITED = "x_t, x1 or t was modified in place after sample_path; modify a copy instead"


class GeodesicSample:
    """What `sample_path` returns on a manifold. It is used as a `PathSample` is."""

    noise = None

    def __init__(
        self, manifold: Manifold, predict: str, drawn: tuple[PathInputs, Tensor, Tensor, Any, Any]
    ) -> None:
        self.manifold, self._predict = manifold, predict
        self._inputs, self.x_t, self.t, self._point, self._velocity = drawn
        self.x1, self._watch = self._inputs.x1, EditWatch(self._point, *self._inputs[1:3])
        if self._watch.blind:
            x0, x1, t, path, noise, _ = self._inputs
            self._point, t = self._point.clone(), t.clone() if isinstance(t, Tensor) else t
            self._inputs = PathInputs(x0, x1.clone() if predict == "data" else x1, t, path, noise)

    @property
    def x0(self) -> Tensor:
        """The source's points, in the order in which they are paired with `x1`."""
        return _points_of(self.manifold, self._inputs.x0)

    def target(self) -> Tensor:
        """The geodesic's velocity or its end, in `x1`'s dtype."""
        self._watch.check(_EDITED)
        target = self._velocity if self._predict == "velocity" else self._inputs.x1
        return target.to(self.x1.dtype, copy=True)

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
        """The loss in the tangent space at x_t, as a mean over a tangent's entries.

        A velocity is projected there. An end point is projected to the manifold, and compared with
        x1 by their logarithms at x_t. `cfm_loss` describes the arguments.
        """
        self._watch.check(_EDITED)
        scoring = Scoring(weight, mask, reduction, penalty, denominator, space, floor)
        like = self.manifold._tangent_like(self._point) if self._predict == "velocity" else self.x1
        check_data_like("pred", pred, "its target", like)
        return _loss(
            self.manifold, pred, self._inputs, self._point, self._velocity, self._predict, scoring
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies of tensors count their edits afresh."""
        self._watch.check(_EDITED)
        drawn = self._inputs, self.x_t, self.t, self._point, self._velocity
        return GeodesicSample, (self.manifold, self._predict, drawn)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> Any:
        raise TypeError("rearranged is not for a manifold; give pred the shape of the target")


@planned
def draw_geodesics(
    manifold: Manifold,
    given: Any,
    predict: str,
    coupling: AnyCoupling | None,
    generator: torch.Generator | None,
) -> tuple[PathInputs, Tensor, Tensor, Tensor, Tensor]:
    """The inputs with their draws, x_t, the model's times, and x_t and its velocity unrounded."""
    x0, x1, t, path, noise = given
    check_manifold(manifold, "x1", x1)
    check_path(path)
    check_choice("on a manifold, predict", predict, MANIFOLD_PREDICTIONS)
    if t is None or isinstance(t, TimeSampler):
        t = (t or UNIFORM)(x1, path=path, predict=predict, generator=generator)
    else:
        t = as_batch_times(t, x1)
    if x0 is None and isinstance(manifold, Fused):
        x0 = Noise(draw_seed(x1, generator), x1.shape, x1.dtype)
    elif x0 is None:
        options: Any = {} if generator is None else {"generator": generator}
        x0 = manifold.uniform_like(x1, **options)
    if coupling is not None:
        before_torch_ops()
        check_source("x0", x0, "x1", x1)
        x0 = paired_source(coupling, _points_of(manifold, x0), x1, generator, manifold)

    inputs, dtype = PathInputs(x0, x1, t, path, noise), arithmetic_dtype(x1.dtype)
    point, velocity = on_geodesic(manifold, inputs, dtype)
    x_t = point if dtype is x1.dtype else combine(point, ([(1.0, point)], x1.dtype))[0]
    model_time = Stored(as_time(path, t, x1), dtype, model_time_shape(t, x1))
    return inputs, x_t, store(x1, model_time)[0], point, velocity


@planned
def on_geodesic(
    manifold: Manifold, inputs: PathInputs, dtype: torch.dtype | None, any_path: bool = False
) -> Sequence[Tensor]:
    """x_t and its velocity; by default in `x1`'s dtype. With `any_path`, β is not looked at."""
    x0, x1, t, path, noise, _ = inputs
    check_manifold(manifold, "x1", x1)
    check_source("x0", x0, "x1", x1)
    if noise is not None:
        raise ValueError("noise is for a path with a noise term, which no path on a manifold has")
    time, dtype = as_time(path, t, x1), dtype or x1.dtype
    _check_time_per_point(time, manifold, x1)
    s = path.schedule(time) if any_path else convex_schedule(path, time)
    if isinstance(manifold, Fused):
        return manifold._geodesic(x0, x1, s.alpha, s.alpha_dot, dtype)
    found = manifold._geodesic(x0, x1, s.alpha, s.alpha_dot, arithmetic_dtype(dtype))
    return [x.to(dtype) for x in found]


def _points_of(manifold: Manifold, source: Tensor | Noise) -> Tensor:
    return manifold._uniform(source) if isinstance(source, Noise) else source


def _check_time_per_point(time: Coefficient, manifold: Manifold, x: Tensor) -> None:
    if isinstance(time, Affine):
        shape = time.factor.shape
        if math.prod(shape[x.ndim - manifold.point_axes :]) != 1:
            raise ValueError(f"t has shape {list(shape)}, and so varies within a point")


@planned
def _loss(
    manifold: Manifold,
    pred: Tensor,
    inputs: PathInputs,
    point: Tensor,
    velocity: Tensor,
    predict: str,
    scoring: Scoring,
) -> Tensor:
    space = predict if scoring.space is None else scoring.space
    check_choice("on a manifold, space", space, MANIFOLD_PREDICTIONS)
    check_number("floor", scoring.floor, 0)
    path, time = inputs.path, as_time(inputs.path, inputs.t, inputs.x1)
    if isinstance(time, Affine) and time.factor.ndim > velocity.ndim:
        time = Affine(time.factor[..., 0])
    schedule = path.schedule(time)
    weight = weight_at(scoring.weight, path, time, schedule, space, velocity)
    gain = 1.0 if space == predict else _gain(schedule, space, scoring.floor)

    if scoring.mask is not None and (predict == "data" or not isinstance(manifold, Fused)):
        pred = _without_hidden(manifold, pred, point, as_mask(scoring.mask, velocity))
    if predict == "velocity":
        pred, target = manifold._tangent_part(point, pred), velocity
    else:
        pred, target = [manifold._toward(point, end, 1.0) for end in (pred, inputs.x1)]
    residual = [(gain, pred), (-gain, target)]
    if type(manifold).inner is not Manifold.inner:
        pred = _with_metric_length(manifold, point, pred - target)
        residual = [(gain, pred)]
    return reduced(pred, residual, weight, scoring, point.dtype, False)


def _gain(s: Schedule, space: str, floor: float) -> Coefficient:
    """To `space` from the other one: the velocity is α̇/β times the logarithm of the end point."""
    top, bottom = cf.absolute(s.alpha_dot), s.beta
    if space == "data":
        top, bottom = bottom, top
    return cf.divide(top, cf.at_least(bottom, floor))


def _without_hidden(manifold: Manifold, pred: Tensor, point: Tensor, mask: Tensor) -> Tensor:
    """NaN in a point that the mask hides would reach the gradient through a projection."""
    before_torch_ops()
    rank = point.ndim - manifold.point_axes
    selected = (mask != 0).flatten(rank).any(-1) if mask.ndim > rank else mask != 0
    return pred.where(selected[(..., *[None] * (pred.ndim - selected.ndim))], point.to(pred.dtype))


def _with_metric_length(manifold: Manifold, point: Tensor, error: Tensor) -> Tensor:
    """`error`, scaled so that its entries' squares add up to its square in the metric."""
    plain, square = (
        Manifold.inner(manifold, point, error, error),
        manifold.inner(point, error, error),
    )
    usable = (plain > 0) & (square > 0)
    ratio = (square.where(usable, 1) / plain.where(usable, 1)).sqrt()
    return error * ratio[(..., *[None] * manifold.point_axes)]
