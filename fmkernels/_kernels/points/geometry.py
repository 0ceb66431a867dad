"""Each manifold's geometry in plain torch, with finite gradients where formulas divide 0 by 0.

A stored point is a flat row. `settle` gives the form that the other methods take, and the distance
of the row from the manifold; `store` turns that form back into a row.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cross

TURN = 2 * math.pi


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _is_small(square: Tensor) -> Tensor:
    """Below this, five terms of the series here are exact to rounding."""
    return square < (1e-3 if square.dtype is torch.float64 else 4e-2)


def _series(square: Tensor, *coefficients: float) -> Tensor:
    total = torch.full_like(square, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * square + coefficient
    return total


def _cos_and_sinc(square: Tensor) -> tuple[Tensor, Tensor]:
    small = _is_small(square)
    near, angle = square.where(small, 0), square.where(~small, 1).sqrt()
    cos = _series(near, 1, -1 / 2, 1 / 24, -1 / 720, 1 / 40320)
    sinc = _series(near, 1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880)
    return cos.where(small, angle.cos()), sinc.where(small, angle.sin() / angle)


def _bend(square: Tensor) -> Tensor:
    """(1 − θ cot θ) / θ²."""
    small = _is_small(square)
    near, far = square.where(small, 0), square.where(~small, 1)
    series = _series(near, 1 / 3, 1 / 45, 2 / 945, 1 / 4725, 2 / 93555)
    return series.where(small, (1 - far.sqrt() / far.sqrt().tan()) / far)


def _with_angle_as_length(sine_part: Tensor, cosine: Tensor) -> Tensor:
    """A vector whose length is sin θ, stretched to θ."""
    square = dot(sine_part, sine_part)
    small = _is_small(square) & (cosine > 0)
    series = _series(square.where(small, 0), 1, 1 / 6, 3 / 40, 5 / 112, 35 / 1152)
    sine = square.where(~small, 1).sqrt()
    return sine_part * series.where(small, torch.atan2(sine, cosine) / sine)


def _first_axis(like: Tensor, axis: int = 0) -> Tensor:
    return (torch.arange(like.shape[-1], device=like.device) == axis).to(like.dtype)


class Sphere:
    def settle(self, x: Tensor) -> tuple[Tensor, Tensor]:
        length = dot(x, x).sqrt()
        return x / length, (length - 1).abs()

    def project(self, x: Tensor) -> Tensor:
        largest = x.detach().abs().amax(-1, keepdim=True)
        # Zero keeps a gradient, so that a head that starts there learns.
        x = x / largest.where(largest != 0, 1) + (largest == 0) * _first_axis(x)
        return x / dot(x, x).sqrt()

    from_normal = project

    def store(self, x: Tensor) -> Tensor:
        return x

    def tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return u - dot(x, u) * x

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        cosine = dot(x, y)
        # The shorter of y − x and y + x has y's tangent part, to more digits.
        chord = torch.where(cosine < 0, y + x, y - x)
        opposite = (cosine < 0) & (dot(chord, chord) < (8 * torch.finfo(x.dtype).eps) ** 2)
        anywhere = torch.where(x[..., :1].abs() < 0.7, _first_axis(x), _first_axis(x, 1))
        side = self.tangent(x, torch.where(opposite, anywhere, chord))
        to_antipode = math.pi * side / dot(side, side).where(opposite, 1).sqrt()
        return torch.where(opposite, to_antipode, _with_angle_as_length(side, cosine))

    def move(self, x: Tensor, u: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
        """Follows u for the time `share`: the point, and the velocity there."""
        square = dot(u, u)
        cos, sinc = _cos_and_sinc(share * share * square)
        return cos * x + share * sinc * u, cos * u - share * sinc * square * x

    def pull_back(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """For a tangent v at exp(x, u), the rate of u."""
        square = dot(u, u)
        return (v - dot(v, x) * (x + _bend(square) * u)) / _cos_and_sinc(square)[1]


class Torus:
    def settle(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def project(self, x: Tensor) -> Tensor:
        return x

    def from_normal(self, x: Tensor) -> Tensor:
        """The fractional part of a standard normal is uniform to 5e-9."""
        return (x - x.round()) * TURN

    def store(self, x: Tensor) -> Tensor:
        centred = self.log(torch.zeros_like(x), x)
        turned = torch.where(centred < 0, centred + TURN, centred)
        turned = torch.where(turned >= TURN, turned - TURN, turned)
        return x.where((x >= 0) & (x < TURN), turned)

    def tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        turns = ((y - x) / TURN + 0.5).floor()
        return (y - x - 6.28125 * turns) - (TURN - 6.28125) * turns

    def move(self, x: Tensor, u: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
        return x + share * u, u

    def pull_back(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return v


class Rotations:
    """A settled point is a unit quaternion, with its real part first."""

    def settle(self, x: Tensor) -> tuple[Tensor, Tensor]:
        quaternion = _largest_row(_outer_square(x, 1.0))
        return quaternion, (self.store(quaternion.detach()) - x.detach()).norm(dim=-1)

    def project(self, x: Tensor) -> Tensor:
        """The nearest rotation's quaternion is the first eigenvector of `_outer_square`.

        Squaring finds it. The gradient of an SVD would be infinite at a rotation itself.
        """
        is_zero = (x == 0).all(-1, keepdim=True)
        identity = torch.arange(9, device=x.device) % 4 == 0
        outer = _outer_square(Sphere().project(x + (is_zero & identity)), 1.75)
        for _ in range(24 if x.dtype is torch.float64 else 16):
            outer = outer / outer.diagonal(0, -1, -2).sum(-1)[..., None, None]
            outer = (outer[..., None] * outer[..., None, :, :]).sum(-2)
        return _largest_row(outer)

    def from_normal(self, x: Tensor) -> Tensor:
        return Sphere().project(x[..., :4])

    def store(self, quaternion: Tensor) -> Tensor:
        w, x, y, z = quaternion.split(1, -1)
        halves = [
            *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
            *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
            *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
        ]
        return 2 * torch.cat(halves, -1)

    def tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        # The vector part of conj(x) y, from y − x so that it is zero where they are equal.
        real = dot(x, y)
        change = torch.where(real < 0, -y, y) - x
        vector = x[..., :1] * change[..., 1:] - change[..., :1] * x[..., 1:]
        vector = vector - cross(x[..., 1:], change[..., 1:])
        return 2 * _with_angle_as_length(vector, torch.where(real < 0, -real, real))

    def move(self, x: Tensor, u: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
        half, real, vector = 0.5 * share * u, x[..., :1], x[..., 1:]
        cos, sinc = _cos_and_sinc(dot(half, half))
        turned = torch.cat([-dot(vector, half), real * half + cross(vector, half)], -1)
        return cos * x + sinc * turned, u

    def pull_back(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        once = cross(u, v)
        return v + 0.5 * once + 0.25 * _bend(0.25 * dot(u, u)) * cross(u, once)


def _outer_square(matrix: Tensor, shift: float) -> Tensor:
    """For the rotation of a unit quaternion q, and a `shift` of 1, this is 4 q qᵀ."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix.split(1, -1)
    entries = [
        *(shift + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        *(zy - yz, shift + xx - yy - zz, xy + yx, xz + zx),
        *(xz - zx, xy + yx, shift - xx + yy - zz, yz + zy),
        *(yx - xy, xz + zx, yz + zy, shift - xx - yy + zz),
    ]
    return torch.cat(entries, -1).unflatten(-1, (4, 4))


def _largest_row(outer: Tensor) -> Tensor:
    pivot = outer.diagonal(0, -1, -2).argmax(-1)[..., None, None]
    row = outer.gather(-2, pivot.expand(*outer.shape[:-2], 1, 4))[..., 0, :]
    return row / dot(row, row).sqrt()
