"""The helpers of the original's `utils`."""

import torch
from torch import Tensor

from fmkernels._kernels.categorical import Drawing
from fmkernels.checks import check_choice
from fmkernels.discrete.draws import draw_rows
from fmkernels.discrete.logits import checked_logits

BY_WEIGHTS = Drawing("weights")


def categorical(probs: Tensor) -> Tensor:
    """An index for each row of weights, which need not add up to 1."""
    return draw_rows(checked_logits("probs", probs), BY_WEIGHTS, None, None)


def unsqueeze_to_match(source: Tensor, target: Tensor, how: str = "suffix") -> Tensor:
    """`source` with new axes of size 1, after or before its own, up to `target`'s rank."""
    check_choice("how", how, ("suffix", "prefix"))
    new = [None] * (target.ndim - source.ndim)
    return source[(..., *new) if how == "suffix" else (*new, ...)]


def expand_tensor_like(input_tensor: Tensor, expand_to: Tensor) -> Tensor:
    """A copy of one value for each sample, expanded to `expand_to`'s shape."""
    if input_tensor.ndim != 1 or input_tensor.shape != expand_to.shape[:1]:
        raise ValueError(
            f"input_tensor must have one value for each sample of expand_to, but they have shapes "
            f"{list(input_tensor.shape)} and {list(expand_to.shape)}"
        )
    return unsqueeze_to_match(input_tensor.clone(), expand_to).expand_as(expand_to)


def gradient(
    output: Tensor, x: Tensor, grad_outputs: Tensor | None = None, create_graph: bool = False
) -> Tensor:
    """Of the sum of `output` times `grad_outputs`, with respect to `x`."""
    weights = torch.ones_like(output) if grad_outputs is None else grad_outputs
    return torch.autograd.grad(output, x, weights, create_graph=create_graph)[0]
