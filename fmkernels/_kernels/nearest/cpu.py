"""Binds the search to the C++ in csrc/nearest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmkernels._kernels.rows import Walk, places_of
from fmkernels._runtime.kernel import Launch


def bind(program: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    queries, points = operands[:2]
    places = places_of([True, True, True, len(operands) == 4, True, True])
    walk = Walk(queries.shape[:1], operands, outputs, places, merges=False)
    return walk.on_cpu("nearest", points.numel(), points.shape)
