"""What the adapters have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.noise import Noise
from fmkernels.paths import Path
from fmkernels.training.interpolation import interpolated
from fmkernels.training.path_point import PathInputs


def promoted(*values: Any) -> torch.dtype | None:
    """The dtype that plain torch arithmetic on these values has, which the originals return."""
    dtype = None
    for value in values:
        if isinstance(value, Tensor) and value.dtype is not dtype and (dtype is None or value.ndim):
            dtype = value.dtype if dtype is None else torch.promote_types(dtype, value.dtype)
    return dtype


def broadcast(a: Any, b: Any) -> tuple[Any, Any]:
    """Two tensors as torch's arithmetic would take them: of one shape, and floating."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a, b
    if a.shape == b.shape and a.is_floating_point() and b.is_floating_point():
        return a, b
    dtype = torch.result_type(a, b)
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    a, b = (x if x.is_floating_point() else x.to(dtype) for x in (a, b))
    try:
        return tuple(torch.broadcast_tensors(a, b))
    except RuntimeError:  # the op that gets them says which shapes clash
        return a, b


def point_and_velocity(
    x0: Tensor | Noise,
    x1: Tensor,
    t: float | Tensor,
    path: Path,
    noise: Tensor | Noise | None = None,
) -> Sequence[Tensor]:
    x0, x1 = broadcast(x0, x1)
    return interpolated(PathInputs(x0, x1, t, path, noise), "velocity", promoted(x1, x0, t))


def overrides(instance: object, names: Sequence[str], module: str) -> bool:
    """Whether any of these methods comes from outside `module`, by subclassing or assignment."""
    for name in names:  # noqa: SIM110  (this runs in every training step)
        if getattr(getattr(instance, name), "__module__", None) != module:
            return True
    return False
