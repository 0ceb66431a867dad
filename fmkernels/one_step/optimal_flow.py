"""Optimal flow matching (Kornilov et al., 2024): a convex potential whose gradient is the map."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_choice, check_count, check_data, check_finite, check_number
from fmkernels.noise import Noise, check_source
from fmkernels.one_step.conjugate import maximisers
from fmkernels.training.losses import SAMPLE_REDUCTIONS, over_samples


def optimal_flow_loss(
    potential: Callable[[Tensor], Tensor],
    x0: Tensor | Noise,
    x1: Tensor,
    *,
    reduction: str = "mean",
    tolerance: float = 1e-3,
    max_iterations: int = 200,
) -> Tensor:
    """2 (Ψ(x0) + Ψ*(x1) − ⟨x0, x1⟩): the flow matching loss of Ψ's straight flow, over all t.

    However `x0` and `x1` are paired, ∇Ψ at the minimum is the optimal transport map between them.

    Args:
        potential: Ψ, from a batch to `[B]`: smooth, strongly convex, and of each sample alone. It
            is called in float32 or float64, without autocast.
        reduction: Over samples: "mean", "sum", or "sample" for none.
        tolerance, max_iterations: Ψ* needs the z with ∇Ψ(z) = x1, to this relative error. If so
            many calls of `potential` do not find it, RuntimeError is raised.
    """
    if not callable(potential):
        raise TypeError(f"potential must be callable, got {type(potential).__name__}")
    check_data("x1", x1)
    if x1.ndim == 0:
        raise ValueError("x1 needs a batch axis")
    check_source("x0", x0, "x1", x1)
    check_choice("reduction", reduction, SAMPLE_REDUCTIONS)
    check_number("tolerance", tolerance, above=0)
    check_count("max_iterations", max_iterations)
    dtype, shape = arithmetic_dtype(x1.dtype), (len(x1), math.prod(x1.shape[1:]))
    source = (x0.materialize(dtype) if isinstance(x0, Noise) else x0.to(dtype)).reshape(shape)
    data = x1.to(dtype).reshape(shape)

    def values(z: Tensor) -> Tensor:
        value = potential(z.reshape(x1.shape))
        check_data("the result of potential", value)
        if value.shape != shape[:1]:
            raise ValueError(f"potential must return [{shape[0]}], got {list(value.shape)}")
        return value

    with torch.autocast(x1.device.type, enabled=False):
        # The maximiser needs no gradient of its own, as the maximum is flat in it.
        z = _solved(values, data.detach(), source.detach(), tolerance, max_iterations)
        each = 2 * (values(source) - values(z) + vecdot(z - source, data))
    return over_samples(each, reduction)


@torch.compiler.disable
def _solved(
    values: Callable[[Tensor], Tensor], y: Tensor, start: Tensor, tolerance: float, calls: int
) -> Tensor:
    def with_gradient(z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            value = values(z)
            if not value.requires_grad:
                raise ValueError("potential must be differentiable in its input")
            return value.detach(), torch.autograd.grad(value.sum(), z, materialize_grads=True)[0]

    check_finite("x1", y)
    with torch.inference_mode(False), torch.no_grad():
        return maximisers(with_gradient, y.clone(), start.clone(), tolerance, calls)
