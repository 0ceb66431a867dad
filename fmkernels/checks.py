"""Argument checks for the public functions. Only `check_finite` waits for a device."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._runtime.arithmetic import as_float
from fmkernels._runtime.context import is_readable, is_recording
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import read_number
from fmkernels._runtime.torch_private import is_in_backward_pass

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def constant(value: float) -> float:
    """Keeps a setting from becoming a symbol under `torch.compile(dynamic=True)`."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def check_data(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_matches(name: str, value: Any, like_name: str, like: Tensor) -> None:
    """`value`, a tensor or noise, has the shape and the device of `like`."""
    if value.shape != like.shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but {like_name} has shape {list(like.shape)}"
        )
    if value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but {like_name} is on {like.device}")


def check_data_like(name: str, tensor: Any, like_name: str, like: Tensor) -> None:
    check_data(name, tensor)
    check_matches(name, tensor, like_name, like)


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")


def check_values(name: str, tensor: Tensor, low: float, exclusive: bool = False) -> None:
    """Each value is at least `low`, wherever finding out waits for no device."""
    values = tensor.detach()
    if is_readable(values, values) and not (values > low if exclusive else values >= low).all():
        bound = f"({low:g}" if exclusive else f"[{low:g}"
        raise ValueError(f"{name} must lie in {bound}, inf], but holds {values.min().item()}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: float = -math.inf,
) -> None:
    """`value` is a finite number in [low, high] and greater than `above`."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number: Any = value
    if not (low <= number <= high and above < number < math.inf):
        lower = f"({above:g}" if above >= low else f"[{low:g}"
        upper = "inf)" if high == math.inf else f"{high:g}]"
        raise ValueError(f"{name} must lie in {lower}, {upper}, got {value}")


def check_count(name: str, value: Any, low: int = 1) -> None:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")


def check_generator(generator: Any) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if is_in_backward_pass():
        raise RuntimeError(
            "generator is being drawn from again in a backward pass, as checkpointing does, and "
            "would give other numbers; there, use torch's default generator or a seed"
        )


def check_interval(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (low, high), got {value!r}")
    check_number(f"{name}[0]", value[0], low, high)
    check_number(f"{name}[1]", value[1], value[0], high)


def leading_tensor(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` on `like`'s device, if it aligns with `like`'s leading axes."""
    shape, full = tensor.shape, like.shape
    if len(shape) == len(full):
        fits = all(size == 1 or size == length for size, length in zip(shape, full))
    else:
        fits = len(shape) <= 2 and shape == full[: len(shape)]
    if not fits:
        raise ValueError(
            f"{name} has shape {list(shape)}, which does not align with the leading axes of "
            f"{list(full)}: give a scalar, [B], [B, L], or the full rank with ones"
        )
    if tensor.device == like.device:
        return tensor
    if shape or not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}, but the data is on {like.device}")
    # Torch passes a host scalar by value, where a copy would wait and break graph capture.
    return like.new_ones((), dtype=tensor.dtype) * tensor


def is_host_scalar(tensor: Tensor, like: Tensor) -> bool:
    """Whether it is a scalar that kernels on `like`'s device take by value."""
    return tensor.ndim == 0 and not like.is_cpu and is_readable(tensor, like)


def as_coefficient(name: str, value: Any, like: Tensor) -> Coefficient:
    """A number, or a floating tensor along `like`'s leading axes, never rounded to half."""
    if isinstance(value, Tensor):
        check_data(name, value)
        if is_host_scalar(value, like):
            return read_number(value)
        tensor = leading_tensor(name, value, like)
        # A kernel widens what it reads, and torch's ops do not.
        return Affine(
            tensor.double() if like.dtype is torch.float64 and not is_recording() else tensor
        )
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    if torch.compiler.is_compiling():
        # As an op's argument, each new value would compile again; a product stays symbolic.
        return Affine(like.new_ones((), dtype=arithmetic_dtype(like.dtype)) * value)
    return as_float(value)


def as_mask(mask: Any, like: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    return as_operand("mask", mask, like)


def as_operand(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """Boolean, int64 and floating tensors are read in place; other integers are converted."""
    if tensor.is_floating_point() or tensor.is_complex():
        check_data(name, tensor)
    elif tensor.dtype not in (torch.bool, torch.int64):
        tensor = tensor.float()
    return leading_tensor(name, tensor, like)
