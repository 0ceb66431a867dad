"""The operations of reference.py. With one of COLUMNS, each coordinate is a tile of its own."""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.noise_jit import normal_at
from fmkernels._kernels.points import geometry_jit as g
from fmkernels._kernels.rows_jit import locate, step_of

FIRST, SECOND, THIRD, SHARE, RATE, POINT, TANGENT = map(tl.constexpr, range(7))


@triton.jit
def points(
    arrays,
    numbers,
    sizes,
    AXES: tl.constexpr,
    PRESENT: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MANIFOLD: tl.constexpr,
    OPERATION: tl.constexpr,
    SOURCE: tl.constexpr,
    WIDE: tl.constexpr,
):
    row, inside, offsets = locate(sizes, len(PRESENT), AXES, ROWS)
    DTYPE: tl.constexpr = tl.float64 if WIDE else tl.float32
    TANGENT_DIMS: tl.constexpr = 3 if MANIFOLD == "rotations" else DIMS
    column = tl.arange(0, COLUMNS)[None, :]
    at = arrays, sizes, offsets, column
    if SOURCE == "seed":
        seed, x = tl.load(arrays[FIRST]), ()
        for k in tl.static_range(4 if MANIFOLD == "rotations" else DIMS if COLUMNS == 1 else 1):
            drawn = normal_at(seed, numbers[4] + row * DIMS + k + column, DTYPE)
            x = x + (tl.where(column < DIMS, drawn, 0),)
    else:
        x = _load(at, FIRST, AXES, DIMS, DTYPE)

    if OPERATION != "project" and SOURCE == "given":
        x = _settled(x, MANIFOLD)
    elif MANIFOLD == "sphere":
        x = g.direction(x)
    elif MANIFOLD == "torus":
        x = x if OPERATION == "project" else g.torus_angles(x, "normal")
    elif OPERATION == "project":
        x = g.nearest_quaternion(x)
    else:
        x = g.direction((x[0], x[1], x[2], x[3]))

    if OPERATION == "exp" or OPERATION == "tangent":
        u = _load(at, SECOND, AXES, TANGENT_DIMS, DTYPE)
        u = g.sphere_tangent(x, u) if MANIFOLD == "sphere" else u
    elif PRESENT[SECOND]:
        y = _settled(_load(at, SECOND, AXES, DIMS, DTYPE), MANIFOLD)
        if MANIFOLD == "sphere":
            u = g.sphere_log(x, y)
        elif MANIFOLD == "torus":
            u = g.torus_angles(g.mix(1, y, -1, x), "centred")
        else:
            u = g.rotation_log(x, y)

    if OPERATION == "exp" or OPERATION == "path":
        share = _coefficient(at, numbers, SHARE, PRESENT[SHARE], DTYPE)
        if MANIFOLD == "sphere":
            x, u = g.sphere_move(x, u, share)
        else:
            x = g.mix(1, x, share, u) if MANIFOLD == "torus" else g.rotation_move(x, u, share)
    elif OPERATION == "pull_back":
        v = _load(at, THIRD, AXES, TANGENT_DIMS, DTYPE)
        if MANIFOLD == "sphere":
            u = g.sphere_pull_back(x, u, g.sphere_tangent(y, v))
        else:
            u = v if MANIFOLD == "torus" else g.rotation_pull_back(u, v)

    if PRESENT[POINT]:
        if MANIFOLD != "sphere":
            x = g.torus_angles(x, "stored") if MANIFOLD == "torus" else g.matrix_of(x)
        _store(at, POINT, DIMS, x, inside)
    if PRESENT[TANGENT]:
        rate = _coefficient(at, numbers, RATE, PRESENT[RATE], DTYPE)
        _store(at, TANGENT, TANGENT_DIMS, g.scaled(rate, u), inside)


@triton.jit
def _settled(x, MANIFOLD: tl.constexpr):
    if MANIFOLD == "sphere":
        x = g.unit(x)
    elif MANIFOLD == "rotations":
        x = g.quaternion_of(x)
    return x


@triton.jit
def _load(at, K: tl.constexpr, AXES: tl.constexpr, DIMS: tl.constexpr, DTYPE: tl.constexpr):
    arrays, sizes, offsets, column = at
    x = ()
    for k in tl.static_range(DIMS if column.shape[1] == 1 else 1):
        place = arrays[K] + offsets[K] + (k + column) * step_of(sizes, K, AXES)
        x = x + (tl.load(place, column < DIMS, 0).to(DTYPE),)
    return x


@triton.jit
def _store(at, K: tl.constexpr, DIMS: tl.constexpr, x, inside):
    arrays, _, offsets, column = at
    for k in tl.static_range(len(x)):
        tl.store(arrays[K] + offsets[K] + k + column, x[k], inside & (column < DIMS))


@triton.jit
def _coefficient(at, numbers, K: tl.constexpr, VARIES: tl.constexpr, DTYPE: tl.constexpr):
    value = tl.cast(numbers[2 * (K - SHARE)], tl.int64).to(tl.float64, bitcast=True).to(DTYPE)
    if VARIES:
        slope = tl.cast(numbers[2 * (K - SHARE) + 1], tl.int64).to(tl.float64, bitcast=True)
        value = value + slope.to(DTYPE) * tl.load(at[0][K] + at[2][K]).to(DTYPE)
    return value
