"""Exact optimal transport between two batches, under the squared distance.

Shifting or scaling either batch leaves the best pairing as it is, so the cost is just −x1 · x0ᵀ of
centred points. Three ways to that matrix are tried in turn, each slower and more exact, until the
rounding of one is small beside the total that it gave.
"""

import math
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fmkernels._kernels.assignment import MOST_POINT_DIMS
from fmkernels._runtime.library import host_routine
from fmkernels.checks import check_data, check_data_like, check_finite
from fmkernels.couplings.assignment import SOLVER_TOLERANCE, check_size, linear_assignment, solve
from fmkernels.couplings.distances import (
    geodesic_costs,
    has_exact_float32_products,
    squared_distances,
)
from fmkernels.manifolds import Manifold

_ROUNDING_TOLERANCE = 1e-6 - SOLVER_TOLERANCE
# Below this, a float64 product costs little, and totals are often too small for a float32 one.
_FEWEST_DIMS_IN_FLOAT32 = 17
_MOST_DIMS_ALWAYS_CENTRED = 256
_FEWEST_WITHOUT_MATRIX = 1500
_OTHER_CLASSES = "source_labels must hold each class as often as labels does"

# Columns, and whether each problem's can be trusted.
Attempt: TypeAlias = tuple[NDArray[np.int64], NDArray[np.bool_]]


def ot_permutation(
    x0: Tensor,
    x1: Tensor,
    *,
    labels: Tensor | None = None,
    source_labels: Tensor | None = None,
    batched: bool = False,
    manifold: Manifold | None = None,
) -> Tensor:
    """The int64 permutation `p` that minimises Σ ‖x0[p[i]] − x1[i]‖², within 1e-6 of the total.

    The inputs are `[n, ...]`, with n up to 16384. The result is on their device.

    Args:
        labels: The `[n]` classes of `x1`. Points are then paired only within a class.
        source_labels: The classes of `x0`, each as frequent as in `labels`; by default `labels`.
        batched: The inputs are `[B, n, ...]`, and hold B independent problems.
        manifold: Measure by its geodesic distance, summed in squares over a sample's points.
    """
    check_data("x1", x1)
    check_data_like("x0", x0, "x1", x1)
    axes = 2 if batched else 1
    if x1.ndim < axes:
        raise ValueError(f"x1 needs {axes} leading axes, but has shape {list(x1.shape)}")
    if labels is None:
        if source_labels is not None:
            raise ValueError("source_labels needs labels")
        check_size("x1", x1.shape[axes - 1])
    elif batched:
        raise ValueError("labels cannot be used with batched")
    else:
        _check_labels("labels", labels, x1)
        _check_labels("source_labels", labels if source_labels is None else source_labels, x0)
    if manifold is not None:
        costs = geodesic_costs(manifold, x0.detach(), x1.detach(), axes)
        return linear_assignment(costs if labels is None else _within(costs, source_labels, labels))
    return _ot_permutation(x0.detach(), x1.detach(), labels, source_labels, axes)


def _within(costs: Tensor, labels0: Tensor | None, labels1: Tensor) -> Tensor:
    """One pair across classes costs more than all the others together."""
    labels0, labels1 = [
        x.to(costs.device) for x in (labels1 if labels0 is None else labels0, labels1)
    ]
    if not torch.equal(labels0.sort().values.long(), labels1.sort().values.long()):
        raise ValueError(_OTHER_CLASSES)
    return costs.where(labels1[:, None] == labels0, 1 + 2 * costs.sum())


def _check_labels(name: str, labels: Tensor, x: Tensor) -> None:
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"{name} must be a tensor of integers")
    if labels.shape != x.shape[:1]:
        raise ValueError(f"{name} must have shape [{len(x)}], got {list(labels.shape)}")


@host_routine(
    "ot_permutation",
    lambda x0, x1, labels, source_labels, axes: x1.new_empty(x1.shape[:axes], dtype=torch.int64),
)
def _ot_permutation(
    x0: Tensor, x1: Tensor, labels: Tensor | None, source_labels: Tensor | None, axes: int
) -> Tensor:
    leading, device = x1.shape[:axes], x1.device
    shape = math.prod(leading[:-1]), leading[-1], math.prod(x1.shape[axes:])
    x0, x1 = x0.reshape(shape), x1.reshape(shape)
    if device.type == "mps":  # which has no float64
        x0, x1 = x0.cpu(), x1.cpu()
    with torch.autocast(x1.device.type, enabled=False):
        if labels is None:
            columns = _pair(x0, x1)
        else:
            columns = _pair_classes(
                x0[0], x1[0], labels if source_labels is None else source_labels, labels
            )
    return torch.from_numpy(columns.reshape(leading)).to(device)


def _pair_classes(x0: Tensor, x1: Tensor, labels0: Tensor, labels1: Tensor) -> NDArray[np.int64]:
    """Classes of one size make one batch."""
    classes0, classes1 = labels0.numpy(force=True), labels1.numpy(force=True)
    order0, order1 = classes0.argsort(kind="stable"), classes1.argsort(kind="stable")
    if not np.array_equal(classes0[order0], classes1[order1]):
        raise ValueError(_OTHER_CLASSES)
    _, starts, sizes = np.unique(classes1[order1], return_index=True, return_counts=True)
    check_size("a class in labels", sizes.max(initial=0))
    columns = np.empty(len(x1), dtype=np.int64)
    for size in np.unique(sizes):
        places = starts[sizes == size, None] + np.arange(size)
        sources, targets = order0[places], order1[places]
        pairs = _pair(x0[torch.from_numpy(sources)], x1[torch.from_numpy(targets)])
        columns[targets] = np.take_along_axis(sources, pairs, 1)
    return columns


def _pair(x0: Tensor, x1: Tensor) -> NDArray[np.int64]:
    count, size, dims = x1.shape
    if size < 2 or x1.numel() == 0:
        check_finite("x0", x0)
        check_finite("x1", x1)
        return np.tile(np.arange(size), (count, 1))
    dtypes = [torch.float64]
    if (
        dims >= _FEWEST_DIMS_IN_FLOAT32
        and x0.dtype != torch.float64 != x1.dtype
        and has_exact_float32_products(x1.device)
    ):
        dtypes.insert(0, torch.float32)

    columns, left = np.empty((count, size), dtype=np.int64), np.arange(count)
    for dtype in dtypes:
        columns[left], trusted = _by_product(x0.to(dtype), x1.to(dtype))
        if trusted.all():
            return columns
        doubtful = torch.from_numpy(~trusted)
        x0, x1, left = x0[doubtful], x1[doubtful], left[~trusted]
    for index, source, target in zip(left, x0, x1):
        columns[index] = solve(
            squared_distances(target, source, ("x1", "x0"))[0][None], np.zeros(1)
        )[0]
    return columns


def _by_product(x0: Tensor, x1: Tensor) -> Attempt:
    x0, x1 = _centred(x0), _centred(x1)
    norms, info = torch.stack([_norms(x0), _norms(x1)]).numpy(force=True), torch.finfo(x1.dtype)
    # Outside this range, squares and products may have overflowed or lost digits. NaN is outside.
    in_range = ((norms > info.tiny**0.25) & (norms < info.max**0.25)).all(0)
    if not in_range.any():
        return np.zeros(x1.shape[:2], dtype=np.int64), in_range
    # Half the total squared distance, were the two batches equally wide, is this plus the total.
    offsets = norms.prod(0, dtype=np.float64, where=in_range)
    if x1.shape[2] <= MOST_POINT_DIMS and x1.shape[1] >= _FEWEST_WITHOUT_MATRIX:
        columns, totals = solve(x1, offsets, x0)
    else:
        costs = x1.new_empty(*x1.shape[:2], x1.shape[1]).baddbmm_(x1, x0.mT, beta=0, alpha=-1)
        columns, totals = solve(costs, offsets)
    # Roundings add up at random, in units of the norms and of the products' partial sums.
    error = info.eps * (offsets + 0.25 * math.sqrt(x1.shape[2]) * abs(totals))
    return columns, in_range & (error <= _ROUNDING_TOLERANCE * (offsets + totals))


def _centred(x: Tensor) -> Tensor:
    """Large points are spared the copy where a sample of them shows that their mean is small."""
    if x.shape[2] > _MOST_DIMS_ALWAYS_CENTRED:
        sample = x[:, :: max(x.shape[1] // 32, 1)]
        if (
            _norms(sample.sum(1, keepdim=True))
            <= math.sqrt(0.15 * sample.shape[1]) * _norms(sample)
        ).all():
            return x
    return x - x.mean(1, keepdim=True)


def _norms(x: Tensor) -> Tensor:
    """Of each problem. Rows come first where they are long, as torch shares those among threads."""
    if x.shape[2] > _MOST_DIMS_ALWAYS_CENTRED:
        x = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    return torch.linalg.vector_norm(x, dim=(1, 2))
