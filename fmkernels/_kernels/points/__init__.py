"""The operations of spheres, tori and rotations, a point at a time; reference.py defines them."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._forms.values import Derived, Draw
from fmkernels._kernels import rows
from fmkernels._kernels.elementwise import store
from fmkernels._kernels.points import reference
from fmkernels._kernels.points.reference import MANIFOLDS, OPERATIONS, SOURCES, PointProgram
from fmkernels._runtime.arithmetic import is_integer
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_shape
from fmkernels._runtime.kernel import Call, Kernel, Origin, require
from fmkernels._runtime.library import declare
from fmkernels._runtime.precision import arithmetic_dtype


def on_points(
    manifold: str,
    operation: str,
    inputs: Sequence[Any],
    dtype: torch.dtype,
    *,
    share: Coefficient = 1.0,
    rate: Coefficient = 1.0,
    is_normal: bool = False,
    names: str = "x y",
) -> Sequence[Tensor]:
    """The first input may be a row-major `Draw` of one seed, or a tensor that `is_normal`."""
    first, *others = inputs
    source, first_index = "normal" if is_normal else "given", 0
    if isinstance(first, Draw):
        source, first_index, first = "seed", first.first_index, first.seed
    numbers: list[Any] = []
    factors = []
    for c in (share, rate):
        if isinstance(c, Affine) and isinstance(c.factor, Derived):
            c = Affine(store(inputs[-1], Stored(c, arithmetic_dtype(dtype), c.factor.shape))[0])
        numbers += [c.offset, c.slope] if isinstance(c, Affine) else [c, 0.0]
        factors += [c.factor] if isinstance(c, Affine) else []
    varies = isinstance(share, Affine), isinstance(rate, Affine)
    program = PointProgram(manifold, operation, source, *varies, dtype, names)
    operands = [first, *others, *factors]
    return run(Call(POINTS, program, (*numbers, first_index), operands, context.backend))


def _check(call: Call) -> None:
    program = call.program
    require(
        program.manifold in MANIFOLDS
        and program.operation in OPERATIONS
        and program.source in (SOURCES if program.operation == "path" else SOURCES[:2])
        and program.dtype in rows.FLOATS,
        "there is no such operation",
    )
    require(len(call.numbers) == 5 and is_integer(call.numbers[4]), "numbers must be five")
    arrays = rows.with_absent(call.operands, program.present())
    shape, like = program.point_shape(call.operands), call.operands[0]
    ends = {"sphere": shape[-1:] > (1,), "torus": len(shape) > 0, "rotations": shape[-2:] == (3, 3)}
    require(ends[program.manifold], f"these are no points of the {program.manifold}")
    for k, (x, kind) in enumerate(zip(arrays, OPERATIONS[program.operation][0])):
        own = shape if kind == "p" else program.tangent_shape(call.operands)
        if k == 0 and program.source == "seed":
            require((x.shape, x.dtype) == ((), torch.int64), "the seed must be one int64")
        else:
            fits = x.shape == own and x.dtype in rows.FLOATS and x.device == like.device
            require(fits, f"input {k} must be floating, of shape {list(own)}, on {like.device}")
    leading = program.leading_shape(call.operands)
    for x in arrays[3:]:
        rows.check_array("a factor", x, rows.FLOATS, like, (*leading, 1, 1))


def _allocate(program: PointProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    shapes = {"p": program.point_shape(operands), "t": program.tangent_shape(operands)}
    kinds = OPERATIONS[program.operation][1]
    return [operands[0].new_empty(shapes[kind], dtype=program.dtype) for kind in kinds]


def _gradients(
    origin: Origin, numbers: Sequence[Any], operands: Sequence[Tensor], upstream: Sequence[Any]
) -> dict[int, Tensor] | None:
    """A loss needs the projection, which is its own transpose. The reference gives the rest."""
    if origin.program.operation != "tangent" or list(origin.wanted) != [1]:
        return None
    program = origin.program._replace(dtype=origin.dtypes[1])
    arrays = [operands[0], upstream[0], *operands[2:]]
    return {1: run(Call(POINTS, program, tuple(numbers), arrays, origin.backend))[0]}


def _example(rng: random.Random, size: int) -> Call:
    """Points lie apart by less than a quarter turn, since past that rounding can turn a result."""
    manifold, operation = rng.choice(list(MANIFOLDS)), rng.choice(list(OPERATIONS))
    space, dims = (
        MANIFOLDS[manifold],
        9 if manifold == "rotations" else rng.choice([2, 3, 5, 16, 37]),
    )
    leading, dtype = random_shape(rng, max(size // 4 // dims, 1)), rng.choice(rows.FLOATS)
    start, seed = torch.randn(*leading, dims).double(), torch.tensor(rng.getrandbits(63))
    source = rng.choice({"path": SOURCES, "settle": SOURCES[:2]}.get(operation, SOURCES[:1]))
    first_index = rng.choice([0, 7, 2**40])
    if source == "seed":
        strides = start.contiguous().stride()
        start = reference.draw(seed, first_index, start.shape, strides, start.dtype)
    x = space.from_normal(start)
    tangents = torch.randn(2, *leading, 3 if manifold == "rotations" else dims).double()
    y = space.move(x, space.tangent(x, tangents[0]), rng.choice([0, 1e-3, 0.4]) / dims**0.5)[0]
    points = [space.store(x) if source == "given" else start, space.store(y)]
    points[0] = points[0] + (operation == "project") * 0.1 * start
    points = [p.unflatten(-1, (3, 3)) if manifold == "rotations" else p for p in points]
    kinds = OPERATIONS[operation][0]
    inputs = [points[k] if kind == "p" else tangents[1] for k, kind in enumerate(kinds)]
    inputs = [random_layout(rng, array.to(dtype)) for array in inputs]
    varies = rng.random() < 0.6, rng.random() < 0.4
    factors = [torch.rand(random_leading_shape(rng, leading)) for own in varies if own]
    program = PointProgram(manifold, operation, source, *varies, dtype, "x y")
    operands = [seed if source == "seed" else inputs[0], *inputs[1:], *factors]
    return Call(POINTS, program, (0.25, 0.5, 1.5, -2.0, first_index), operands, context.backend)


POINTS: Kernel = declare(
    Kernel(
        name="points",
        program=PointProgram,
        allocate=_allocate,
        check=_check,
        reference=reference.evaluate,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
        gradients=_gradients,
    )
)
