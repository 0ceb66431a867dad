"""Settings such as σ or a guidance scale: a number, a leading tensor, or a function of t."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._runtime.arithmetic import as_float
from fmkernels._runtime.context import is_readable
from fmkernels.checks import as_coefficient, check_data, check_number

FunctionOfTime: TypeAlias = Callable[[Tensor], Tensor | float]


def check_setting(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """A number, or a tensor whose values are checked wherever that waits for no device."""
    if not isinstance(value, Tensor):
        check_number(name, value, low, high)
        return
    check_data(name, value)
    if value.numel() and is_readable(value.detach(), value):
        for extreme in value.detach().aminmax():
            check_number(name, extreme.item(), low, high)


def as_setting(name: str, value: float | Tensor, like: Tensor) -> Coefficient:
    return as_coefficient(name, value, like) if isinstance(value, Tensor) else as_float(value)


def setting_at(
    name: str, setting: float | Tensor | FunctionOfTime, t: Coefficient, like: Tensor
) -> Coefficient:
    """A function is given `t` as a tensor, which is a CPU scalar where the times are numbers."""
    if not callable(setting):
        return as_setting(name, setting, like)
    value = setting(
        t.value() if isinstance(t, Affine) else torch.full((), t, dtype=torch.float64, device="cpu")
    )
    if isinstance(value, Tensor) and value.ndim == 0 and is_readable(value, like):
        value = value.item()
    return as_coefficient(f"{name}(t)", value, like)
