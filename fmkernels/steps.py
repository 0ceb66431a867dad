"""Single sampler steps, for callers who own their loop."""

from torch import Tensor

from fmkernels import ops
from fmkernels.checks import as_coefficient, check_data, check_data_like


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
