"""Single sampler steps, for callers who own their loop."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels import ops
from fmkernels.checks import as_coefficient, check_data, check_data_like
from fmkernels.noise import Noise, check_source, noise_like
from fmkernels.paths import LINEAR, Path, as_time
from fmkernels.sampling.diffusion import Diffusion
from fmkernels.sampling.field import Field, Prediction
from fmkernels.sampling.guidance import Guidance, Guided, branches_of, check_guidance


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
    lowered = _lower_euler_step(x, v, dt, v_uncond, guidance, out)
    return ops.run(*lowered)[0] if out is None else ops.run_into(*lowered)


@ops.memoized
def _lower_euler_step(
    x: Tensor,
    v: Tensor,
    dt: float | Tensor,
    v_uncond: Tensor | None,
    guidance: float | Tensor,
    out: Tensor | None,
) -> ops.Lowered:
    check_data("x", x)
    check_data_like("v", v, "x", x)
    step = as_coefficient("dt", dt, x)
    if v_uncond is not None:
        check_data_like("v_uncond", v_uncond, "x", x)
        guided = step * as_coefficient("guidance", guidance, x)
        form: ops.Form = ((guided, v), (step - guided, v_uncond), (1.0, x))
    elif isinstance(guidance, Tensor) or guidance != 1:
        raise ValueError("guidance needs v_uncond")
    else:
        form = ((step, v), (1.0, x))
    if out is not None:
        check_data_like("out", out, "x", x)
        if out.dtype != x.dtype:
            raise TypeError(f"out is {out.dtype}, but x is {x.dtype}")
    return ops.combination(x if out is None else out, (form, x.dtype))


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
    """
    noise = noise_like(x) if noise is None else noise
    branches = _branches(pred, x, t, path, guidance)
    return ops.run(
        *_lower_sde_step(x, t, dt, diffusion, noise, path, predict, guidance, *branches)
    )[0]


@ops.memoized
def _lower_sde_step(
    x: Tensor,
    t: float | Tensor,
    dt: float | Tensor,
    diffusion: Diffusion,
    noise: Tensor | Noise,
    path: Path,
    predict: str,
    guidance: Guidance | None,
    *branches: Tensor,
) -> ops.Lowered:
    check_data("x", x)
    check_source("noise", noise, "x", x)
    field = Field(x, path, predict, ("velocity",), guidance, diffusion)
    time, step = as_time(path, t, x), as_coefficient("dt", dt, x)
    _refuse_pole(field, time)
    prediction = _interpret(field, branches, x, time)
    if field.diffusion is None:
        form = cf.plus([(1.0, x)], step, prediction.to("velocity"))
    else:
        variance = field.variance(time, prediction.schedule)
        start = [(1.0, x), (cf.floored_sqrt(variance * cf.absolute(step)), noise)]
        form = cf.plus(start, step, field.drift(prediction, variance, step))
    return ops.combination(x, (form, x.dtype))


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
    return ops.run(*_lower_guide(x, t, guidance, path, predict, *branches))[0]


@ops.memoized
def _lower_guide(
    x: Tensor, t: float | Tensor, guidance: Guidance, path: Path, predict: str, *branches: Tensor
) -> ops.Lowered:
    field = Field(x, path, predict, (predict,), guidance)
    time = as_time(path, t, x)
    if len(branches) == 2 and field.uses_schedule:
        _refuse_pole(field, time)
    prediction = _interpret(field, branches, x, time)
    return ops.combination(x, (prediction.to(predict), x.dtype))


def _refuse_pole(field: Field, time: ops.Coefficient) -> None:
    if not isinstance(time, ops.Affine) and field.pole(time):
        raise ValueError(
            f"t = {time} is a pole for a {field.predict} prediction here; call the model further in"
        )


def _branches(
    pred: Tensor | Guided, x: Tensor, t: float | Tensor, path: Path, guidance: Guidance | None
) -> list[Tensor]:
    if guidance is None:
        return branches_of(pred, None, 0.0)
    check_data("x", x)
    check_guidance(guidance)
    if getattr(guidance, "momentum", 0) or getattr(guidance, "zero_steps", 0):
        raise ValueError("guidance with momentum or zero_steps needs a whole run; use sample")
    return branches_of(pred, guidance, guidance.applies_at(as_time(path, t, x)))


def _interpret(
    field: Field, branches: Sequence[Tensor], x: Tensor, time: ops.Coefficient
) -> Prediction:
    guided = 0.0 if field.guidance is None else field.guidance.applies_at(time)
    return field.interpret(branches, x, field.schedule(time), guided)
