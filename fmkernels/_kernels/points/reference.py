"""One operation of a manifold on each point, in plain torch: the specification.

| operation | inputs | outputs |
|---|---|---|
| settle | x | x, moved onto the manifold from within rounding of it |
| project | anything | the nearest point |
| exp | x, u | exp(x, share · u), with u projected to the tangent space |
| log | x, y | rate · log(x, y) |
| tangent | x, u | rate · u, projected to the tangent space |
| path | x, y | the point at `share` of the geodesic, and rate times its velocity |
| pull_back | x, y, v | rate times the derivative of log(x, ·) at y, along v's tangent part |

Share and rate are each offset + slope · factor, where the factor is an operand or absent. The
numbers are those four, and the index in its stream of the noise's first element. The first input
may instead be standard normal noise of a point's shape, or its seed, which gives a uniform point.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.program import aligned
from fmkernels._forms.values import row_major_strides
from fmkernels._kernels.elementwise.reference_noise import draw
from fmkernels._kernels.points import geometry
from fmkernels._kernels.rows import with_absent
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.precision import arithmetic_dtype

# The orders of these three match csrc/points/kernel.cpp.
MANIFOLDS: dict[str, Any] = {
    "sphere": geometry.Sphere(),
    "torus": geometry.Torus(),
    "rotations": geometry.Rotations(),
}
# Each one's inputs and outputs: "p" for a point, and "t" for a tangent.
OPERATIONS = {
    "settle": ("p", "p"),
    "project": ("p", "p"),
    "exp": ("pt", "p"),
    "log": ("pp", "t"),
    "tangent": ("pt", "t"),
    "path": ("pp", "pt"),
    "pull_back": ("ppt", "t"),
}
SOURCES = ("given", "normal", "seed")
FARTHEST = 0.1


class PointProgram(NamedTuple):
    manifold: str
    operation: str
    source: str
    has_share: bool
    has_rate: bool
    dtype: torch.dtype  # of the outputs
    names: str  # of the first two inputs, for an error

    def present(self) -> list[bool]:
        inputs = len(OPERATIONS[self.operation][0])
        return [True, inputs > 1, inputs > 2, self.has_share, self.has_rate]

    def point_shape(self, operands: Any) -> torch.Size:
        return operands[1 if self.source == "seed" else 0].shape

    def leading_shape(self, operands: Any) -> torch.Size:
        return self.point_shape(operands)[: -2 if self.manifold == "rotations" else -1]

    def tangent_shape(self, operands: Any) -> torch.Size:
        shape = self.point_shape(operands)
        return shape[:-1] if self.manifold == "rotations" else shape


def evaluate(call: Call) -> list[Tensor]:
    program, space = call.program, MANIFOLDS[call.program.manifold]
    operation, dtype = program.operation, arithmetic_dtype(program.dtype)
    shape, rank = program.point_shape(call.operands), len(program.leading_shape(call.operands))
    arrays = with_absent(call.operands, program.present())
    if program.source == "seed":
        arrays[0] = draw(arrays[0], call.numbers[4], shape, row_major_strides(shape), dtype)
    first, second, third = [x if x is None else x.flatten(rank).to(dtype) for x in arrays[:3]]

    def coefficient(k: int) -> Any:
        offset, slope, factor = *call.numbers[2 * k : 2 * k + 2], arrays[3 + k]
        if factor is None:
            return offset
        return offset + slope * aligned(factor.reshape(factor.shape[:rank]), rank + 1).to(dtype)

    def settled(x: Any, k: int) -> Tensor:
        x, distance = space.settle(x)
        if (
            distance is not None
            and is_readable(distance.detach(), x)
            and (distance > FARTHEST).any()
        ):
            raise ValueError(
                f"{program.names.split(' ', 1)[-k]} has a point that is far from "
                f"{'the unit sphere' if program.manifold == 'sphere' else 'any rotation'}; "
                "the manifold's project gives the nearest one on it"
            )
        return x

    if operation == "project":
        x = space.project(first)
    else:
        x = settled(first, 0) if program.source == "given" else space.from_normal(first)
    if operation in ("exp", "tangent"):
        u = space.tangent(x, second)
    elif second is not None:
        y = settled(second, 1)
        u = space.log(x, y)
    if operation in ("exp", "path"):
        x, u = space.move(x, u, coefficient(0))
    elif operation == "pull_back":
        u = space.pull_back(x, u, space.tangent(y, third))
    outputs = [
        space.store(x).reshape(shape) if kind == "p" else coefficient(1) * u
        for kind in OPERATIONS[operation][1]
    ]
    return [output.to(program.dtype) for output in outputs]
