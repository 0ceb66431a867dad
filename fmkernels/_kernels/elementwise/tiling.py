"""Cuts a pass into a GPU's tiles by small rules, and says how a tile reaches each of its buffers.

What is compiled depends on the dtypes, the terms and the pattern of strides, but not on sizes.
"""

import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

from fmkernels._forms.values import row_major_strides
from fmkernels._kernels.elementwise.layout import Layout, Strides

_NARROWEST_SPLIT_ROW = 32
_WIDEST_ACCESS = 8  # elements: 16 bytes of half precision
_FEWEST_TRANSPOSED_ROWS = 16
_LONGEST_FLAT_ROW = 256

# A stride is a multiple of one of the kernel's sizes, or with no place a constant: (place, factor).
Stride: TypeAlias = tuple[int, int]
_NO_PLACE = -1

# Whether the first indices of a call's noises, modulo four, are all zero, all equal, or neither.
PHASES = ZERO, EQUAL, MIXED = range(3)


class Tiling:
    """A tile is rows by columns. Columns are the innermost axis, and rows the one outside it.

    Where that axis is short, rows run on through all the outer axes. Otherwise the tile is
    `planar`: it has one position along those, and so one time and one set of coefficients.
    Where rows are short and of an awkward length, the tile is `flat`: its rows are single
    elements or pairs.
    """

    def __init__(self, layout: Layout, tile: int, noises: Collection[int], phases: int) -> None:
        noise_strides = [layout.strides[k] for k in noises]
        self.noise_order = _noise_order(layout.sizes, noise_strides, phases)
        if self.noise_order in ("shifted", "scattered"):
            tile //= 2  # every element has an address, or even a Philox state, of its own
        in_order = row_major_strides(layout.sizes)
        self.flat = (
            len(layout.sizes) > 1
            and layout.sizes[-1] % 4 != 0
            and layout.sizes[-1] < _LONGEST_FLAT_ROW
            and not layout.kept
            and phases == ZERO
            and all(strides == in_order for strides in noise_strides)
        )
        if self.flat:
            self.noise_order, layout = "flat", _in_pieces(layout, 2 - layout.sizes[-1] % 2)
        elif self.noise_order == "aligned":
            layout = _without_idle_lanes(layout, tile)
        self.layout = layout
        *outer, columns = layout.sizes
        reach = columns + 3 * (self.noise_order == "shifted")
        transposed = self.noise_order == "transposed"
        widest = tile // _FEWEST_TRANSPOSED_ROWS if transposed else tile
        self.tile_columns = _tile_width(reach, widest) if outer else tile
        self.tile_rows = tile // self.tile_columns
        if transposed:
            self.tile_rows = _tile_width(outer[-1], self.tile_rows)
        self.planar = (
            len(outer) > 1 and not self.flat and (transposed or _fills(outer[-1], self.tile_rows))
        )

        rows = outer[-1] if self.planar else math.prod(outer)
        column_tiles, row_tiles = -(-reach // self.tile_columns), -(-rows // self.tile_rows)
        self.programs = math.prod(outer[:-1] if self.planar else ()) * row_tiles * column_tiles
        # A tile is added up whole if it lies within one sum, and otherwise row by row.
        self.sums_tiles = layout.kept <= (len(outer) - 1 if self.planar else 0)
        self.groups = math.prod(layout.sizes[: layout.kept])
        self.partials = self.programs if self.sums_tiles else math.prod(outer) * column_tiles

        dense = [s for k, s in layout.strides.items() if s[-1] == 1 and k not in noises]
        self.multiple = math.gcd(_WIDEST_ACCESS, columns, *[n for s in dense for n in s[:-1]])
        self.row_multiple = math.gcd(_WIDEST_ACCESS, rows) if self.flat and columns == 1 else 1
        self.sizes = [columns // self.multiple, rows // self.row_multiple]
        # Outer axes go innermost first, and nothing divides by the outermost.
        divisors = [column_tiles, row_tiles, *outer[-2:0:-1]] if self.planar else [column_tiles]
        for divisor in divisors if self.planar else [*divisors, *outer[:0:-1]]:
            self.sizes += _reciprocal(divisor)
        self.axes = max(len(outer), 1)
        # Buffers with the same strides share sizes, so that their offsets are computed once.
        kinds = {k: (s, s in dense) for k, s in layout.strides.items()}
        described = {kind: self._describe(*kind) for kind in dict.fromkeys(kinds.values())}
        self.strides = {buffer: described[kind] for buffer, kind in kinds.items()}

    def access(self, buffer: int) -> str:
        """Along which of a tile's axes a buffer varies."""
        *outer, step = self.layout.strides[buffer]
        if step:
            return "elements"
        return "rows" if any(outer[-1:] if self.planar else outer) else "scalar"

    def fits_int32(self) -> bool:
        tile = self.tile_rows * self.tile_columns
        spans = [
            sum(size * stride for size, stride in zip(self.layout.sizes, strides))
            for strides in self.layout.strides.values()
        ]
        return max([self.programs * tile, *spans]) < 2**31 - 2 * tile

    def _describe(self, strides: Strides, dense: bool) -> tuple[Stride, ...]:
        """Along the columns, the rows, each axis further out, and the rows' numbers among all."""
        if self.flat and strides == row_major_strides(self.layout.sizes):
            return (_NO_PLACE, 1), *[(_NO_PLACE, 0)] * self.axes, (_NO_PLACE, self.tile_columns)
        described = []
        for axis, stride in enumerate((*strides[::-1], 0)[: 1 + self.axes]):
            if stride <= 1:
                described.append((_NO_PLACE, stride))
            else:
                factor = self.multiple if dense and axis else 1
                described.append((len(self.sizes), factor))
                self.sizes.append(stride // factor)
        return (*described, (_NO_PLACE, 0))


def _noise_order(sizes: Sequence[int], strides: Sequence[Strides], phases: int) -> str:
    """How a tile can use all four values of each Philox counter."""

    def has_whole_counters(axis: int) -> bool:
        return phases == ZERO and all(
            own[axis] == 1 and sum(stride % 4 != 0 for stride in own) == 1 for own in strides
        )

    if not strides or (sizes[-1] >= 4 and has_whole_counters(-1)):
        return "aligned"
    if len(sizes) > 1 and sizes[-2] >= _FEWEST_TRANSPOSED_ROWS and has_whole_counters(-2):
        return "transposed"
    if phases != MIXED and sizes[-1] >= 4 and len({*strides}) == 1 == strides[0][-1]:
        return "shifted"
    return "scattered"


def _without_idle_lanes(layout: Layout, tile: int) -> Layout:
    """Cuts rows that would fill their tiles badly into pieces, which count as rows themselves."""
    *outer, columns = layout.sizes
    piece = columns & -columns
    # Sums over rows would get a partial sum for each piece.
    if not outer or layout.kept or piece < 4 or _fills(columns, _tile_width(columns, tile)):
        return layout
    return _in_pieces(layout, piece)


def _in_pieces(layout: Layout, piece: int) -> Layout:
    *outer, columns = layout.sizes
    strides = {k: (*s[:-1], piece * s[-1], s[-1]) for k, s in layout.strides.items()}
    return Layout((*outer, columns // piece, piece), 0, strides)


def _reciprocal(divisor: int) -> list[int]:
    """The divisor, and an m and s for which n // divisor = (n + (n m >> 32)) >> s, if n < 2³¹."""
    shift = (divisor - 1).bit_length()
    factor = -(-(1 << 32 + shift) // divisor) - (1 << 32)
    return [divisor, factor - (factor >> 31 << 32), shift]


def _fills(size: int, width: int) -> bool:
    """Whether the last tile along an axis idles at most a sixteenth of that axis's lanes."""
    return -size % width <= size // 16


def _tile_width(size: int, most: int) -> int:
    width = min(1 << (size - 1).bit_length(), most)
    while width > _NARROWEST_SPLIT_ROW and not _fills(size, width):
        width //= 2
    return width
