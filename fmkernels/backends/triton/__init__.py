"""The Triton back end: chooses tiles by small rules, and launches the kernels.

A pass is one launch, and a second if it has sums. What is compiled depends on the dtypes, the terms
and the pattern of strides, but not on the batch size or on any number's value.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels.backends.call import NOISE_CODE, Call
from fmkernels.backends.layout import Layout, plan_layout
from fmkernels.backends.triton.kernels_jit import finish_sums, fused_pass
from fmkernels.backends.triton.posterior_jit import posterior

# Each thread gets whole 16-byte accesses in half precision, in warps of 32 lanes or of 64.
WARPS = 4
_TILE = 2048
_NARROWEST_SPLIT_ROW = 128
_PARTIAL_SUMS_PER_STEP = 2048
_POSTERIOR_TILE = (4, 64, 2)  # queries, lanes for each, and points that a lane takes at a time


Launch: TypeAlias = tuple[Any, int, tuple[Any, ...]]  # a kernel, its programs and its arguments


def prepare(call: Call, operands: list[Tensor], outputs: list[Tensor]) -> Callable[..., None]:
    device, launcher = operands[0].device, Launcher(call, operands, outputs)

    def run(call: Call, operands: list[Tensor], outputs: list[Tensor], fresh: bool) -> None:
        launch_all(device, launcher.launches(call, operands, outputs))

    return run


def launch_posterior(points: Tensor, queries: Tensor) -> Tensor:
    (point_count, dims), query_count = points.shape, len(queries)
    results = queries.new_empty(query_count, dims + 1, dtype=torch.float64)
    tile = _POSTERIOR_TILE
    arguments = (points, queries, results, point_count, query_count, dims, *tile)
    launch_all(points.device, [(posterior, triton.cdiv(query_count, tile[0]), arguments)])
    return results


def launch_all(device: torch.device, launches: Sequence[Launch]) -> None:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError(
            f"the triton back end cannot run tensors on {device}, except in its interpreter: "
            "set TRITON_INTERPRET=1 before Triton is imported"
        )
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        for kernel, programs, arguments in launches:
            kernel[(programs,)](*arguments, num_warps=WARPS)


class Launcher:
    def __init__(self, call: Call, operands: list[Tensor], outputs: list[Tensor]) -> None:
        layout = plan_layout(call, operands, outputs)
        *outer, columns = layout.sizes
        rows = math.prod(outer)
        tile = _TILE // 4 if layout.wide else _TILE  # float64 needs more registers
        tile_columns = _tile_columns(columns, tile) if outer else tile
        tile_rows = tile // tile_columns
        column_tiles = triton.cdiv(columns, tile_columns)
        self.programs = triton.cdiv(rows, tile_rows) * column_tiles

        self.wide = layout.wide
        self.operand_count = len(operands)
        self.noise = [k for k, code in enumerate(layout.dtype_codes) if code == NOISE_CODE]
        self.summed = [k for k, strides in enumerate(layout.strides) if not strides]
        self.groups = math.prod(layout.sizes[: layout.kept])
        self.partials = rows * column_tiles if layout.kept else self.programs

        used = {*call.terms[1::3], *call.terms[2::3]}
        self.access = tuple(
            _access(layout, k) if k in used or k >= len(operands) else "unused"
            for k in range(len(layout.strides))
        )
        self.unaligned_access = tuple(kind.removeprefix("aligned ") for kind in self.access)
        # Outer axes go innermost first, and a single row is an outer axis of size 1.
        self.strides = tuple(
            (*(strides[-2::-1] or (0,)), strides[-1]) if strides else ()
            for strides in layout.strides
        )
        self.sizes = (tuple(outer[:0:-1]), rows, columns)
        self.program = (call.formula, tuple(call.terms), tuple(call.outputs[::3]))
        self.types_and_tile = (
            tl.float64 if layout.wide else tl.float32,
            tl.int32 if _fits_int32(layout, self.programs) else tl.int64,
            tile_rows,
            tile_columns,
        )

    def launches(self, call: Call, operands: list[Tensor], outputs: list[Tensor]) -> list[Launch]:
        arrays = operands + outputs
        totals = tuple(arrays[k] for k in self.summed)
        for k in self.summed:
            dtype = torch.float64 if self.wide else torch.float32
            arrays[k] = arrays[k].new_empty(self.partials, dtype=dtype)
        first_indices, access = [0] * self.operand_count, self.access
        for k, first_index in zip(self.noise, call.first_indices):
            first_indices[k] = first_index
            if first_index % 4:
                access = self.unaligned_access
        scalars = _tagged_words(call.scalars) if self.wide else tuple(map(float, call.scalars))
        arguments = (tuple(arrays), self.strides, tuple(first_indices), scalars, *self.sizes)
        launches: list[Launch] = [
            (fused_pass, self.programs, (*arguments, *self.program, access, *self.types_and_tile))
        ]
        if totals:
            count = self.partials // self.groups
            step = (
                _PARTIAL_SUMS_PER_STEP
                if self.groups == 1 or count > 256
                else 16
                if count > 2
                else 2
            )
            groups = _PARTIAL_SUMS_PER_STEP // step
            partials = tuple(arrays[k] for k in self.summed)
            scale = _tagged_words([1 / call.divisor])
            finish = (partials, totals, scale, self.groups, count, groups, step)
            launches.append((finish_sums, triton.cdiv(self.groups, groups), finish))
        return launches


def _tile_columns(columns: int, tile: int) -> int:
    """The widest tile whose last one in a row idles at most an eighth of the row's lanes."""
    width = min(triton.next_power_of_2(columns), tile)
    while width > _NARROWEST_SPLIT_ROW and -columns % width > columns // 8:
        width //= 2
    return width


def _access(layout: Layout, index: int) -> str:
    strides = layout.strides[index]
    if not strides:
        return "row sums" if layout.kept else "tile sum"
    *outer, step = strides
    if layout.dtype_codes[index] == NOISE_CODE:
        whole_counters = step == 1 and layout.sizes[-1] >= 4 and all(s % 4 == 0 for s in outer)
        return "aligned noise" if whole_counters else "noise"
    if step == 0:
        return "per row" if any(outer) else "scalar"
    return "elements"


def _fits_int32(layout: Layout, programs: int) -> bool:
    spans = [
        sum(size * stride for size, stride in zip(layout.sizes, strides))
        for strides in layout.strides
    ]
    return max(programs * _TILE, *spans) < 2**31 - _TILE


def _tagged_words(values: Sequence[float]) -> tuple[int, ...]:
    """The two words of each double, made large and odd so that Triton specialises on neither."""
    count = len(values)
    words = struct.unpack(f">{2 * count}I", struct.pack(f">{count}d", *values))
    return tuple(1 << 40 | word << 1 | 1 for word in words)
