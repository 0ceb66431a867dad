"""Writes forms as lists of (coefficient, source) pairs, and lowers them to a `Call`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels.backends import selection
from fmkernels.backends.call import ABSENT, DTYPE_CODES, Call, aligned


class Draw:
    """Normal noise that a kernel draws from an int64 `seed`, by each element's logical index."""

    __slots__ = ("first_index", "seed", "strides")

    def __init__(self, seed: Tensor, first_index: int, strides: Sequence[int]) -> None:
        self.seed = seed
        self.first_index = first_index
        self.strides = strides


class Affine:
    """The coefficient `offset + slope * factor`, which kernels evaluate for free.

    Arithmetic with numbers, and sums over one factor, stay in this form. Anything else costs a
    torch op on the factor. So the linear path launches nothing for its coefficients.
    """

    __slots__ = ("factor", "offset", "slope")

    def __init__(self, factor: Any, slope: float = 1.0, offset: float = 0.0) -> None:
        self.factor = factor
        self.slope = slope
        self.offset = offset

    def tensor(self) -> Tensor:
        factor = _widened(self.factor)
        if self.slope == -1:
            return torch.rsub(factor, self.offset)
        value = factor if self.slope == 1 else factor * self.slope
        return value if self.offset == 0 else value + self.offset

    def __add__(self, other: Coefficient) -> Coefficient:
        if not isinstance(other, Affine):
            return Affine(self.factor, self.slope, self.offset + other)
        offset = self.offset + other.offset
        if other.factor is not self.factor:
            factor = torch.add(*_align(self.factor, other.factor), alpha=other.slope / self.slope)
            return Affine(factor, self.slope, offset)
        slope = self.slope + other.slope
        return Affine(self.factor, slope, offset) if slope != 0 else offset

    def __mul__(self, other: Coefficient) -> Coefficient:
        if not isinstance(other, Affine):
            return (
                Affine(self.factor, self.slope * other, self.offset * other) if other != 0 else 0.0
            )
        if self.offset == 0 and other.offset == 0:
            return Affine(torch.mul(*_align(self.factor, other.factor)), self.slope * other.slope)
        return Affine(torch.mul(*_align(self.tensor(), other.tensor())))

    def __radd__(self, other: float) -> Coefficient:
        return self + other

    def __rmul__(self, other: float) -> Coefficient:
        return self * other

    def __neg__(self) -> Affine:
        return Affine(self.factor, -self.slope, -self.offset)

    def __sub__(self, other: Coefficient) -> Coefficient:
        return self + -other

    def __rsub__(self, other: float) -> Affine:
        return Affine(self.factor, -self.slope, other - self.offset)


def _widened(factor: Tensor) -> Tensor:
    """Kernels read half precision in place, but no coefficient is computed in it."""
    return factor if factor.dtype.itemsize >= 4 else factor.float()


def _align(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a, b = _widened(a), _widened(b)
    if a.ndim == b.ndim or a.ndim == 0 or b.ndim == 0:
        return a, b
    rank = max(a.ndim, b.ndim)
    return aligned(a, rank), aligned(b, rank)


Coefficient: TypeAlias = float | Affine
Source: TypeAlias = Tensor | Draw
Form: TypeAlias = Sequence[tuple[Coefficient, Source | None]]
Lowered: TypeAlias = tuple[Call, list[Tensor]]


def stored(result: int, dtype: torch.dtype) -> list[int]:
    """An output of the lead's shape. Outputs are joined with `+`."""
    return [result, DTYPE_CODES[dtype], 0]


def summed(result: int, dtype: torch.dtype) -> list[int]:
    """An output that is summed over all but the first `keep` axes, and divided by `divisor`."""
    return [result, DTYPE_CODES[dtype], 1]


def lower(
    formula: str,
    lead: Tensor,
    forms: Sequence[Form],
    outputs: list[int],
    keep: int = 0,
    divisor: float = 1.0,
) -> Lowered:
    call = Call(formula, [], [], [], [], outputs, keep, divisor, selection.name)
    operands = [lead]
    values: list[Source] = [lead]

    def operand(value: Source) -> int:
        index = 0
        for known in values:
            if known is value:
                return index
            index += 1
        values.append(value)
        if isinstance(value, Draw):
            call.noise += (index, *value.strides)
            call.first_indices.append(value.first_index)
            operands.append(value.seed)
        else:
            operands.append(value)
        return index

    terms, scalars = call.terms, call.scalars
    for number, form in enumerate(forms):
        for coefficient, source in form:
            source_index = ABSENT if source is None else operand(source)
            if isinstance(coefficient, Affine):
                terms += (number, operand(coefficient.factor), source_index)
                scalars += (coefficient.offset, coefficient.slope)
            else:
                terms += (number, ABSENT, source_index)
                scalars += (coefficient, 0.0)
    return call, operands
