"""MeanFlow (Geng et al., 2025): training a model of the mean velocity between two times."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine
from fmkernels._forms.program import aligned
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.torch_private import tree_map
from fmkernels.checks import as_mask, check_choice, check_data, check_interval, check_number
from fmkernels.noise import Noise, noise_like
from fmkernels.one_step import passes
from fmkernels.one_step.passes import predict, rows_of
from fmkernels.one_step.time_pairs import TimePair, drawn_pair, given_pair, uniform
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.times import TimeSampler
from fmkernels.training.losses import SAMPLE_REDUCTIONS, over_samples, regression_loss
from fmkernels.training.path_point import PathInputs, path_point


@dataclass(frozen=True, eq=False)
class TrainingGuidance:
    """Guidance that is trained in, so that sampling needs one call and no second branch.

    The velocity v becomes scale v + mix u_cond + (1 − scale − mix) u_uncond, from the model's own
    outputs at s = t. That acts as classifier-free guidance at scale / (1 − mix).

    Args:
        unconditional: What replaces these of the `conditions`: numbers, or tensors that broadcast.
        interval: The times (low, high) at which guidance applies; by default all.
        dropout: The share of samples that train the unconditional model, without guidance.
    """

    scale: float
    unconditional: Mapping[str, Any]
    _: KW_ONLY
    mix: float = 0.0
    interval: tuple[float, float] | None = None
    dropout: float = 0.1

    def __post_init__(self) -> None:
        check_number("scale", self.scale, above=0)
        check_number("mix", self.mix, 0, 0.999)
        check_number("dropout", self.dropout, 0, 1)
        if not isinstance(self.unconditional, Mapping) or not self.unconditional:
            raise TypeError('unconditional must be a dict such as {"labels": 10}')
        if self.interval is not None:
            check_interval("interval", self.interval, 0, 1)


def mean_flow_loss(
    model: Callable[..., Tensor],
    x1: Tensor,
    *,
    x0: Tensor | Noise | None = None,
    t: float | Tensor | TimeSampler | None = None,
    s: float | Tensor | None = None,
    path: Path = LINEAR,
    power: float = 1.0,
    offset: float = 1e-3,
    improved: bool = False,
    instant: float | None = None,
    conditions: Mapping[str, Any] | None = None,
    guidance: TrainingGuidance | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    single_pass: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The loss of `model(x, t, s, **conditions)` as the mean velocity u from t to s.

    u is regressed on the detached v + (s − t) du/dt. The derivative is taken without a graph, and
    only where s ≠ t. An ordinary call of the model on the whole batch then carries the gradient.

    Args:
        x0: The source; by default fresh standard normal noise.
        t, s: Both as numbers or `[B]`; or for `t` a time sampler, by default `LogitNormal(-0.4)`.
            Of two draws, t is the one nearer the noise.
        instant: The share of drawn pairs with s = t: by default 0.75, or 0.5 if `improved`.
        power, offset: A sample's mean squared error L is divided by a detached (L + offset)^power.
        improved: Take the derivative along the model's own velocity u(x, t, t), and not along v.
        conditions: The model's other inputs. Each tensor in it has a row for each sample.
        mask: Selects elements along the leading axes, as in `regression_loss`.
        reduction: Over samples: "mean", "sum", or "sample" for none.
        single_pass: Take u and its derivative from one call on the whole batch. That is slower, and
            is what a model with dropout or batch statistics needs.
    """
    if not callable(model):
        raise TypeError(f"model must be callable as model(x, t, s), got {type(model).__name__}")
    check_data("x1", x1)
    if x1.ndim == 0:
        raise ValueError("x1 needs a batch axis")
    check_path(path)
    check_number("power", power, 0)
    check_number("offset", offset, above=0)
    check_choice("reduction", reduction, SAMPLE_REDUCTIONS)
    conditions = {} if conditions is None else conditions
    passes.check_conditions(conditions, x1)
    mask = None if mask is None else as_mask(mask, x1)
    unconditional = _unconditional(guidance, conditions)

    times = _times(t, s, x1, path, instant, improved, generator)
    x0 = noise_like(x1, generator=generator) if x0 is None else x0
    noise = noise_like(x1, generator=generator) if path.is_stochastic else None
    x_t, velocity = _state_and_velocity(PathInputs(x0, x1, times.t, path, noise))
    velocity, own = velocity.detach(), None
    if guidance is not None:
        dropped = uniform(len(x1), x1, generator) < guidance.dropout
        conditions = tree_map(lambda a, b: _where(dropped, a, b), unconditional, dict(conditions))
        own = _instantaneous(model, x_t, times.t, conditions) if guidance.mix else None
        uncond = _instantaneous(model, x_t, times.t, unconditional)
        velocity = _guided(guidance, velocity, own, uncond, times.t, dropped)

    rows = None if single_pass else times.rows
    inputs, direction = rows_of((x_t, times.t, times.s, conditions), rows), rows_of(velocity, rows)
    target = direction
    if improved and own is None:
        direction = _instantaneous(model, inputs[0], inputs[1], inputs[3])
    elif improved:
        direction = rows_of(own, rows)
    u, derivative = passes.with_derivative(model, inputs, direction, single_pass)
    target = _target(target, derivative, inputs[1], inputs[2])
    if not single_pass:
        alone = u.to(target.dtype, copy=True)  # the next call may write into the same buffer
        u = predict(model, x_t, times.t.clone(), times.s.clone(), conditions)
        passes.check_agreement(alone, u, rows, target)
    target = target if rows is None else velocity.index_copy_(0, rows, target)

    each = regression_loss(u, target, mask=mask, reduction="sample")
    each = each * (each.detach() + offset) ** -power if power else each
    return over_samples(each, reduction)


def _times(
    t: Any,
    s: Any,
    x1: Tensor,
    path: Path,
    instant: float | None,
    improved: bool,
    generator: torch.Generator | None,
) -> TimePair:
    if (t is None or isinstance(t, TimeSampler)) != (s is None):
        raise ValueError("give both t and s as times, or leave out s to have both drawn")
    if s is not None:
        if instant is not None:
            raise ValueError("instant is for drawn times, but t and s are given")
        return given_pair(t, s, x1)
    instant = (0.5 if improved else 0.75) if instant is None else instant
    check_number("instant", instant, 0, 1)
    return drawn_pair(t, x1, path, instant, generator)


@planned
def _state_and_velocity(inputs: PathInputs) -> Any:
    point, dtype = path_point(inputs), inputs.x1.dtype
    return combine(
        point.x1, (point.state(), dtype), (point.target("velocity"), arithmetic_dtype(dtype))
    )


@planned
def _target(velocity: Tensor, derivative: Tensor, t: Tensor, s: Tensor) -> Tensor:
    form: Any = [(Affine(s) - Affine(t), derivative), (1.0, velocity)]
    return combine(velocity, (form, velocity.dtype))[0]


@torch.no_grad()
def _instantaneous(
    model: Callable[..., Tensor], x: Tensor, t: Tensor, conditions: Mapping[str, Any]
) -> Tensor:
    """A copy, since the next call may write into the same buffer."""
    return predict(model, x.clone(), t.clone(), t.clone(), conditions).clone()


def _guided(
    guidance: TrainingGuidance,
    velocity: Tensor,
    cond: Tensor | None,
    uncond: Tensor,
    t: Tensor,
    dropped: Tensor,
) -> Tensor:
    low, high = guidance.interval or (0, 1)
    applies = Affine((low <= t) & (t <= high) & ~dropped)
    scale, mix = guidance.scale, guidance.mix
    form = [(1.0 + (scale - 1.0) * applies, velocity), ((1.0 - scale - mix) * applies, uncond)]
    form += [] if cond is None else [(mix * applies, cond)]
    return combine(velocity, (form, velocity.dtype))[0]


def _unconditional(guidance: Any, conditions: Mapping[str, Any]) -> dict[str, Any]:
    """The conditions, with the replacements of `guidance` in their shapes."""
    result = dict(conditions)
    if guidance is None:
        return result
    if not isinstance(guidance, TrainingGuidance):
        raise TypeError(f"guidance must be a fmkernels.TrainingGuidance, got {guidance!r}")
    for key, value in guidance.unconditional.items():
        given, name = conditions.get(key), f"unconditional[{key!r}]"
        if not isinstance(given, Tensor):
            raise ValueError(f"{name} needs a tensor of that name in conditions")
        try:
            result[key] = torch.empty_like(given)
            result[key][...] = value
        except (RuntimeError, TypeError):
            raise ValueError(
                f"{name} must be a number, or broadcast to {list(given.shape)}"
            ) from None
    return result


def _where(dropped: Tensor, unconditional: Any, given: Any) -> Any:
    if unconditional is given:
        return given
    return torch.where(aligned(dropped.to(given.device), given.ndim), unconditional, given)
