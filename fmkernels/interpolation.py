"""Points on a path, and their regression targets."""

from torch import Tensor

from fmkernels import ops
from fmkernels.checks import check_choice, check_data
from fmkernels.noise import Noise, check_source
from fmkernels.paths import LINEAR, Path, Schedule, as_time
from fmkernels.predictions import PREDICTIONS, state_form, target_form


def interpolate(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    noise: Tensor | Noise | None = None,
) -> Tensor:
    """x_t = α x1 + β x0 + γ noise, in `x1`'s dtype and memory format.

    `t` is a number or a tensor along the leading axes. Only a stochastic path takes `noise`.
    """
    schedule, z = checked_schedule(x0, x1, t, path, noise)
    return ops.combine(x1, state_form(schedule, x0, x1, z))


def interpolate_with_target(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    *,
    path: Path = LINEAR,
    predict: str = "velocity",
    noise: Tensor | Noise | None = None,
) -> tuple[Tensor, Tensor]:
    """x_t and the target of a model that predicts `predict`, from one pass."""
    check_choice("predict", predict, PREDICTIONS)
    schedule, z = checked_schedule(x0, x1, t, path, noise)
    forms = (state_form(schedule, x0, x1, z), target_form(predict, schedule, x0, x1, z))
    x_t, target = ops.evaluate("combine", x1, forms, ops.stored(0, x1.dtype) + ops.stored(1, x1.dtype))
    return x_t, target


def checked_schedule(
    x0: Tensor | Noise, x1: Tensor, t: float | Tensor, path: Path, noise: Tensor | Noise | None
) -> tuple[Schedule, Tensor | Noise | None]:
    """The schedule at `t` and the path's own noise, after the checks that the stateless ops share."""
    check_data("x1", x1)
    check_source("x0", x0, "x1", x1)
    time = as_time(path, t, x1)
    z = path_noise(path, noise, x1)
    if z is None and path.is_stochastic:
        raise ValueError(f"{path} has a noise term: pass noise=noise_like(x1), the same to each op")
    return path.schedule(time), z


def path_noise(path: Path, noise: Tensor | Noise | None, x1: Tensor) -> Tensor | Noise | None:
    if noise is None:
        return None
    if not path.takes_noise:
        raise ValueError(f"noise is for a path with a noise term, which {path} lacks; use x0")
    check_source("noise", noise, "x1", x1)
    return noise if path.is_stochastic else None
