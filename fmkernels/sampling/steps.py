"""Single sampler steps, for callers who own their loop."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._kernels.elementwise import combine, combine_into
from fmkernels._runtime.plans import planned
from fmkernels.checks import as_coefficient, check_data, check_data_like
from fmkernels.noise import Noise, check_source, noise_like
from fmkernels.paths import LINEAR, Path, as_time
from fmkernels.sampling.diffusion import Diffusion
from fmkernels.sampling.field import Field
from fmkernels.sampling.guidance import Guidance, Guided, branches_of, check_guidance
from fmkernels.sampling.poles import POLE, gain, may_have_poles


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
    time, step = as_time(path, t, x), as_coefficient("dt", dt, x)
    _refuse_pole(field, time, x)
    prediction = field.interpret(branches, x, time, [])
    if field.diffusion is None:
        form = cf.plus([(1.0, x)], step, prediction.to("velocity"))
    else:
        variance = field.variance(time, x, prediction.schedule)
        start = [(1.0, x), (cf.floored_sqrt(variance * cf.absolute(step)), noise)]
        form = cf.plus(start, step, field.drift(prediction, variance, step))
    return combine(x, (form, x.dtype))[0]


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
    # Whether a time that is a tensor lies inside the interval is for the kernel to find.
    time = as_time(path, t, x) if guidance.interval and not isinstance(t, Tensor) else None
    guided = guidance.scale != 1 if time is None else not cf.is_zero(guidance.applies_at(time))
    return branches_of(pred, guidance, guided)
