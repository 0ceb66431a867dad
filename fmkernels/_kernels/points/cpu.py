"""Binds the operations on points to the C++ in csrc/points."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from fmkernels._kernels.points.reference import MANIFOLDS, OPERATIONS, SOURCES, PointProgram
from fmkernels._kernels.rows import Walk, places_of
from fmkernels._runtime.kernel import Launch

_MOST_DIMS = 2**16


def bind_walk(
    program: PointProgram,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    most_dims: int,
    launch_of: Callable[[Walk, int], Launch],
) -> Launch | None:
    """A walk takes a matrix as one row, so those with other strides are copied first."""
    leading, kinds = program.leading_shape(operands), OPERATIONS[program.operation][1]
    dims = math.prod(program.point_shape(operands)[len(leading) :])
    if program.manifold == "torus" and (dims >= 16 or not (program.has_share or program.has_rate)):
        leading, dims = program.point_shape(operands), 1  # each angle is a circle's own point
    if dims > most_dims:
        return None
    crooked = [
        x.shape[len(leading) :] == (3, 3) and x.stride(-2) != 3 * x.stride(-1) for x in operands
    ]

    def straight(operands: Sequence[Tensor]) -> list[Tensor]:
        return [x.contiguous() if own else x for x, own in zip(operands, crooked)]

    places = places_of([*program.present(), "p" in kinds, "t" in kinds])
    launch = launch_of(Walk(leading, straight(operands), outputs, places), dims)
    return (lambda numbers, *given: launch(numbers, *straight(given))) if any(crooked) else launch


def bind(
    program: PointProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Launch | None:
    options = [
        list(MANIFOLDS).index(program.manifold),
        list(OPERATIONS).index(program.operation),
        SOURCES.index(program.source),
        *program.names.encode(),
    ]
    return bind_walk(
        program, operands, outputs, _MOST_DIMS, lambda walk, n: walk.on_cpu("points", n, options)
    )
