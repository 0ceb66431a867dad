"""Random shapes and layouts, for the examples that kernels declare."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

_SIZES = (1, 2, 3, 4, 7, 16, 20, 33, 64, 130, 601, 2500)


def random_shape(rng: random.Random, most: int = 6000) -> list[int]:
    while True:
        shape = [rng.choice(_SIZES) for _ in range(rng.randint(0, 5))]
        if math.prod(shape) <= most:
            return shape


def random_layout(rng: random.Random, values: Tensor) -> Tensor:
    """The same values with permuted, padded or skipping strides. NaN fills the gaps."""
    if rng.random() < 0.4 or values.ndim == 0:
        return values
    order = list(range(values.ndim))
    if rng.random() < 0.5:
        rng.shuffle(order)
    ordered = values.permute(order)
    cuts = [(rng.choice([0, 0, 1, 5]), rng.choice([1, 1, 1, 2])) for _ in order]
    sizes = [start + step * size for size, (start, step) in zip(ordered.shape, cuts)]
    room = values.new_full(sizes, math.nan if values.is_floating_point() else 1)
    view = room[tuple(slice(start, None, step) for start, step in cuts)].copy_(ordered)
    return view.permute([order.index(axis) for axis in range(values.ndim)])


def random_leading_shape(rng: random.Random, shape: Sequence[int]) -> Sequence[int]:
    return rng.choice([[], shape[:1], shape[:2], [rng.choice([1, size]) for size in shape]])


def random_logits(rng: random.Random, most: int) -> Tensor:
    """In any float dtype and layout. Some are −∞, but never the first of a row."""
    size = rng.choice([size for size in _SIZES if size <= most])
    logits = torch.randn(*random_shape(rng, min(most // size, 70)), size) * rng.choice([0.1, 3, 12])
    logits[..., 1:].masked_fill_(torch.rand_like(logits[..., 1:]) < rng.choice([0, 0.3]), -math.inf)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    return random_layout(rng, logits.to(dtype))
