"""The dtypes in which things are computed."""

import torch
from torch import Tensor


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def widest_dtype(like: Tensor) -> torch.dtype:
    """On `like`'s device: for uniforms, and for times, as steps take differences of near ones."""
    return torch.float32 if like.device.type == "mps" else torch.float64
