"""Random shapes and layouts, for the examples that kernels declare."""

import math
import random
from collections.abc import Sequence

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
