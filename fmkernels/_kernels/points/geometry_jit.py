"""That of geometry.py. A vector is a tuple of tiles: one for each coordinate, or one in all."""

import triton
import triton.language as tl

from fmkernels._kernels.elementwise.series_jit import arctangent, cosine, taylor

PI = tl.constexpr(3.141592653589793)


@triton.jit
def dot(a, b):
    total = a[0] * b[0]
    for k in tl.static_range(1, len(a)):
        total += a[k] * b[k]
    return total if total.shape[1] == 1 else tl.sum(total, 1, keep_dims=True)


@triton.jit
def mix(gain, a, other_gain, b):
    result = ()
    for k in tl.static_range(len(a)):
        result = result + (gain * a[k] + other_gain * b[k],)
    return result


@triton.jit
def scaled(gain, a):
    result = ()
    for k in tl.static_range(len(a)):
        result = result + (gain * a[k],)
    return result


@triton.jit
def _choose(condition, a, b):
    result = ()
    for k in tl.static_range(len(a)):
        result = result + (tl.where(condition, a[k], b[k]),)
    return result


@triton.jit
def _axis(like, AXIS: tl.constexpr):
    result = ()
    for k in tl.static_range(len(like)):
        flag = (k + tl.arange(0, like[0].shape[1]) == AXIS)[None, :]
        result = result + (tl.zeros_like(like[0]) + flag.to(like[0].dtype),)
    return result


@triton.jit
def _cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def unit(x):
    return scaled(1 / tl.sqrt(dot(x, x)), x)


@triton.jit
def direction(x):
    """`unit` for any length. Zero gives the first axis."""
    largest = tl.abs(x[0])
    for k in tl.static_range(1, len(x)):
        largest = tl.maximum(largest, tl.abs(x[k]))
    largest, shrunk = tl.max(largest, 1, keep_dims=True), ()
    for k in tl.static_range(len(x)):
        shrunk = shrunk + (x[k] / tl.where(largest == 0, 1, largest),)
    return unit(_choose(largest == 0, _axis(x, 0), shrunk))


@triton.jit
def _less_half_turns(x, count):
    return (x - count * 3.140625) - count * 9.676535897932385e-4


@triton.jit
def _cos_and_sinc(square):
    angle = tl.sqrt(square)
    count = tl.floor(angle * (1 / PI) + 0.5)
    rest, sign = _less_half_turns(angle, count), 1 - 2 * (count - 2 * tl.floor(0.5 * count))
    ratio = tl.where(count == 0, 1, rest / tl.where(count == 0, 1, angle))
    sinc = taylor(rest * rest, 11 if angle.dtype == tl.float64 else 7, 1, 2)
    return sign * cosine(rest), sign * ratio * sinc


@triton.jit
def _bend(square):
    cos, sinc = _cos_and_sinc(square)
    small = square < (1e-6 if square.dtype == tl.float64 else 1e-2)
    return tl.where(
        small, 1 / 3 + square * (1 / 45), (sinc - cos) / tl.where(small, 1, sinc * square)
    )


@triton.jit
def _with_length(length, x):
    own = tl.sqrt(dot(x, x))
    return scaled(length / tl.where(own == 0, 1, own), x)


@triton.jit
def sphere_tangent(x, u):
    return mix(1, u, -dot(x, u), x)


@triton.jit
def sphere_log(x, y):
    beyond = dot(x, y) < 0
    side = _choose(beyond, mix(1, y, 1, x), mix(1, y, -1, x))
    square = dot(side, side)
    chord, other = tl.sqrt(square), tl.sqrt(4 - square)
    angle = 2 * arctangent(tl.where(beyond, other, chord), tl.where(beyond, chord, other))
    opposite = beyond & (chord < (2.0**-49 if chord.dtype == tl.float64 else 2.0**-20))
    anywhere = _choose(tl.abs(dot(x, _axis(x, 0))) < 0.7, _axis(x, 0), _axis(x, 1))
    return _with_length(angle, sphere_tangent(x, _choose(opposite, anywhere, side)))


@triton.jit
def sphere_move(x, u, share):
    square = dot(u, u)
    cos, sinc = _cos_and_sinc(share * share * square)
    return mix(cos, x, share * sinc, u), mix(cos, u, -share * sinc * square, x)


@triton.jit
def sphere_pull_back(x, u, v):
    square = dot(u, u)
    return scaled(1 / _cos_and_sinc(square)[1], mix(1, v, -dot(v, x), mix(1, x, _bend(square), u)))


@triton.jit
def torus_angles(x, FORM: tl.constexpr):
    """Normal noise as angles, angles within a half turn of 0, or angles as they are stored."""
    result = ()
    for k in tl.static_range(len(x)):
        if FORM == "normal":
            angle = (x[k] - tl.floor(x[k] + 0.5)) * (2 * PI)
        else:
            angle = _less_half_turns(x[k], 2 * tl.floor(x[k] * (0.5 / PI) + 0.5))
        if FORM == "stored":
            angle = tl.where(angle < 0, angle + 2 * PI, angle)
            angle = tl.where(angle - 2 * PI >= 0, 0, angle)
            angle = tl.where((x[k] >= 0) & (x[k] - 2 * PI < 0), x[k], angle)
        result = result + (angle,)
    return result


@triton.jit
def _outer_square(m, SHIFT: tl.constexpr):
    xx, xy, xz, yx, yy, yz, zx, zy, zz = m
    return (
        (SHIFT + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, SHIFT + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, SHIFT - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, SHIFT - xx - yy + zz),
    )


@triton.jit
def _largest_row(outer):
    row, pivot = outer[0], outer[0][0]
    for k in tl.static_range(1, 4):
        row, pivot = _choose(outer[k][k] > pivot, outer[k], row), tl.maximum(outer[k][k], pivot)
    return unit(row)


@triton.jit
def quaternion_of(matrix):
    return _largest_row(_outer_square(matrix, 1.0))


@triton.jit
def nearest_quaternion(matrix):
    largest, filled = tl.abs(matrix[0]), ()
    for k in tl.static_range(1, 9):
        largest = tl.maximum(largest, tl.abs(matrix[k]))
    for k in tl.static_range(9):
        filled = filled + (tl.where(largest == 0, 1, matrix[k]) if k % 4 == 0 else matrix[k],)
    outer = _outer_square(direction(filled), 1.75)
    for _ in range(24 if matrix[0].dtype == tl.float64 else 16):
        shrink, rows = 1 / (outer[0][0] + outer[1][1] + outer[2][2] + outer[3][3]), ()
        for i in tl.static_range(4):
            row = ()
            for j in tl.static_range(4):
                row = row + (dot(outer[i], outer[j]) * (shrink * shrink),)
            rows = rows + (row,)
        outer = rows
    return _largest_row(outer)


@triton.jit
def matrix_of(quaternion):
    w, x, y, z = quaternion
    first = 0.5 - y * y - z * z, x * y - w * z, x * z + w * y
    second = x * y + w * z, 0.5 - x * x - z * z, y * z - w * x
    third = x * z - w * y, y * z + w * x, 0.5 - x * x - y * y
    return scaled(2, first + second + third)


@triton.jit
def _vector_part(q):
    return q[1], q[2], q[3]


@triton.jit
def rotation_log(x, y):
    real = dot(x, y)
    change = mix(tl.where(real < 0, -1, 1), y, -1, x)
    own, changed = _vector_part(x), _vector_part(change)
    vector = mix(1, mix(x[0], changed, -change[0], own), -1, _cross(own, changed))
    return _with_length(2 * arctangent(tl.sqrt(dot(vector, vector)), tl.abs(real)), vector)


@triton.jit
def rotation_move(x, u, share):
    half, vector = scaled(0.5 * share, u), _vector_part(x)
    cos, sinc = _cos_and_sinc(dot(half, half))
    return mix(cos, x, sinc, (-dot(vector, half),) + mix(x[0], half, 1, _cross(vector, half)))


@triton.jit
def rotation_pull_back(u, v):
    once = _cross(u, v)
    return mix(1, mix(1, v, 0.5, once), 0.25 * _bend(0.25 * dot(u, u)), _cross(u, once))
