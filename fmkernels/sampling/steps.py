"""Single sampler steps, for callers who own their loop."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import combine, combine_into, evaluate
from fmkernels._runtime.context import is_recording, needs_gradient
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype, widest_dtype
from fmkernels.checks import as_coefficient, check_choice, check_data, check_data_like
from fmkernels.noise import Noise, check_source, noise_like
from fmkernels.paths import LINEAR, Path, as_time
from fmkernels.sampling.diffusion import Diffusion
from fmkernels.sampling.field import Field
from fmkernels.sampling.guidance import Guidance, Guided, branches_of, check_guidance
from fmkernels.sampling.poles import POLE, gain, may_have_poles
from fmkernels.sampling.transitions import scoring_pass, step_law


def euler_step(
    x: Tensor,
    v: Tensor,
    dt: float | Tensor,
    *,
    v_uncond: Tensor | None = None,
    guidance: float | Tensor = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """x + dt (v_uncond + guidance (v − v_uncond)), or x + dt v, in `x`'s dtype and memory format.

    `dt` and `guidance` are numbers, or tensors along `x`'s leading axes. `out` has `x`'s shape and
    dtype. It may be one of the inputs, but must not partly overlap any.
    """
    return _euler_step(x, v, dt, v_uncond, guidance, out)


@planned
def _euler_step(
    x: Tensor,
    v: Tensor,
    dt: float | Tensor,
    v_uncond: Tensor | None,
    guidance: float | Tensor,
    out: Tensor | None,
) -> Tensor:
    check_data("x", x)
    check_data_like("v", v, "x", x)
    step = as_coefficient("dt", dt, x)
    if v_uncond is not None:
        check_data_like("v_uncond", v_uncond, "x", x)
        guided = step * as_coefficient("guidance", guidance, x)
        form: Form = ((guided, v), (step - guided, v_uncond), (1.0, x))
    elif isinstance(guidance, Tensor) or guidance != 1:
        raise ValueError("guidance needs v_uncond")
    else:
        form = ((step, v), (1.0, x))
    if out is None:
        return combine(x, (form, x.dtype))[0]
    check_data_like("out", out, "x", x)
    if out.dtype != x.dtype:
        raise TypeError(f"out is {out.dtype}, but x is {x.dtype}")
    combine_into(out, form)
    return out


def sde_step(
    x: Tensor,
    pred: Tensor | Guided,
    t: float | Tensor,
    dt: float | Tensor,
    *,
    diffusion: Diffusion,
    noise: Tensor | Noise | None = None,
    path: Path = LINEAR,
    predict: str = "velocity",
    guidance: Guidance | None = None,
) -> Tensor:
    """One Euler-Maruyama step, x + u dt + (σ² s/2) |dt| + σ √|dt| noise, in `x`'s dtype.

    The velocity u and the score s both come from `pred`, the model's output at `t`. `noise` is
    drawn unless given. With a `diffusion` of 0 this is an Euler step for any prediction type.
    `t`, `dt` and `diffusion` may be tensors along `x`'s leading axes.
    """
    noise = noise_like(x) if noise is None else noise
    branches = _branches(pred, x, t, path, guidance)
    return _sde_step(x, branches, t, dt, diffusion, noise, path, predict, guidance)


@planned
def _sde_step(
    x: Tensor,
    branches: Sequence[Tensor],
    t: float | Tensor,
    dt: float | Tensor,
    diffusion: Diffusion,
    noise: Tensor | Noise,
    path: Path,
    predict: str,
    guidance: Guidance | None,
) -> Tensor:
    check_data("x", x)
    check_source("noise", noise, "x", x)
    field = Field(x.dtype, path, predict, ("velocity",), guidance, diffusion)
    mean, std = _law(field, x, branches, t, dt, None)
    return combine(x, (cf.plus(mean, std, [(1.0, noise)]), x.dtype))[0]


def _law(
    field: Field,
    x: Tensor,
    branches: Sequence[Tensor],
    t: float | Tensor,
    dt: float | Tensor,
    precise: Tensor | None,
) -> tuple[Form, Coefficient]:
    """`Field.interpret` describes `precise`."""
    like = x if precise is None else precise
    time, step = as_time(field.path, t, like), as_coefficient("dt", dt, like)
    _refuse_pole(field, time, x)
    return step_law(field, field.interpret(branches, x, time, [], precise), like, time, step)


class Transition(NamedTuple):
    """A normal step.

    Attributes:
        x_next: The state after it, in `x`'s dtype.
        mean: In float32 or float64, as the others are.
        std: `[B]`, or the shape of the times and σ where those vary within a sample.
        log_prob: `[B]`: the log-density of `x_next` as it is stored. Where std is 0, it is 0.
    """

    x_next: Tensor
    mean: Tensor
    std: Tensor
    log_prob: Tensor


def sde_transition(
    x: Tensor,
    pred: Tensor | Guided,
    t: float | Tensor,
    dt: float | Tensor,
    *,
    diffusion: Diffusion,
    x_next: Tensor | None = None,
    noise: Tensor | Noise | None = None,
    path: Path = LINEAR,
    predict: str = "velocity",
    guidance: Guidance | None = None,
    reduction: str = "sum",
) -> Transition:
    """Draws `sde_step`'s step, or scores the stored `x_next`, in one pass.

    `log_prob` has gradients through the mean and the std, and none through `x_next`. It is the sum
    over each sample's elements, or with `reduction="mean"` their mean, as in Flow-GRPO.
    """
    check_data("x", x)
    branches = _branches(pred, x, t, path, guidance)
    if x_next is None:
        noise = noise_like(x) if noise is None else noise
        if needs_gradient([x, *[y for y in branches if isinstance(y, Tensor)]]):
            # The fused gradient is that of a given step.
            x_next = _sde_step(x, branches, t, dt, diffusion, noise, path, predict, guidance)
    elif noise is not None:
        raise ValueError("give x_next or noise, not both")
    given = x_next.detach() if isinstance(x_next, Tensor) and x_next.requires_grad else x_next
    mean, log_prob, *drawn, std = _transition(
        x, branches, t, dt, diffusion, given, noise, path, predict, guidance, reduction
    )
    return Transition(drawn[0] if x_next is None else x_next, mean, std, log_prob)


@planned
def _transition(
    x: Tensor,
    branches: Sequence[Tensor],
    t: float | Tensor,
    dt: float | Tensor,
    diffusion: Diffusion,
    given: Tensor | None,
    noise: Any,
    path: Path,
    predict: str,
    guidance: Guidance | None,
    reduction: str,
) -> Sequence[Tensor]:
    if x.ndim == 0:
        raise ValueError("x needs a batch axis")
    check_choice("reduction", reduction, ("sum", "mean"))
    if given is None:
        check_source("noise", noise, "x", x)
    else:
        check_data_like("x_next", given, "x", x)
    field = Field(x.dtype, path, predict, ("velocity",), guidance, diffusion)
    # A plan's coefficients are float64 on a CPU. Torch's must be too, to give the same bits.
    like = x if is_recording() else x.new_empty((), dtype=widest_dtype(x)).expand(x.shape)
    mean, std = _law(field, x, branches, t, dt, like)
    divisor = max(math.prod(x.shape[1:]), 1) if reduction == "mean" else 1
    work, std = scoring_pass(x, mean, std, noise, given, divisor)
    within = std.factor.shape[1:] if isinstance(std, Affine) else ()
    shape = x.shape[:1] if math.prod(within) == 1 else (x.shape[0], *within)
    return evaluate(work._replace(stored=[Stored(std, arithmetic_dtype(x.dtype), shape)]))


def guide(
    pred: Guided,
    x: Tensor,
    t: float | Tensor,
    guidance: Guidance,
    *,
    path: Path = LINEAR,
    predict: str = "velocity",
) -> Tensor:
    """The guided prediction at (`x`, `t`), of type `predict` and in `x`'s dtype."""
    branches = _branches(pred, x, t, path, guidance)
    return _guide(x, branches, t, guidance, path, predict)


@planned
def _guide(
    x: Tensor,
    branches: Sequence[Tensor],
    t: float | Tensor,
    guidance: Guidance,
    path: Path,
    predict: str,
) -> Tensor:
    field = Field(x.dtype, path, predict, (predict,), guidance)
    time = as_time(path, t, x)
    if len(branches) == 2 and field.uses_schedule:
        _refuse_pole(field, time, x)
    prediction = field.interpret(branches, x, time, [])
    return combine(x, (prediction.to(predict), x.dtype))[0]


def _refuse_pole(field: Field, time: Coefficient, x: Tensor) -> None:
    size = gain(field, time, x) if may_have_poles(field) and not isinstance(time, Affine) else 0.0
    if not isinstance(size, Affine) and not size < POLE:
        raise ValueError(
            f"t = {time} is a pole for a {field.predict} prediction here; call the model further in"
        )


def _branches(
    pred: Tensor | Guided, x: Tensor, t: float | Tensor, path: Path, guidance: Guidance | None
) -> list[Tensor]:
    if guidance is None:
        return branches_of(pred, None, False)
    check_data("x", x)
    check_guidance(guidance)
    if getattr(guidance, "momentum", 0) or getattr(guidance, "zero_steps", 0):
        raise ValueError("guidance with momentum or zero_steps needs a whole run; use sample")
    guided = not guidance.is_off
    # Whether guidance applies at a time that is a tensor is for the kernel to find.
    if (guidance.interval or callable(guidance.scale)) and not isinstance(t, Tensor):
        guided = not cf.is_zero(guidance.strength(as_time(path, t, x), x).applies)
    return branches_of(pred, guidance, guided)
