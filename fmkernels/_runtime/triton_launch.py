"""Launches stored Triton kernels, past the lookup that Triton repeats at every call.

A kernel takes three tuples (pointers, numbers and sizes) and then its compile-time constants. It is
compiled on stand-ins that Triton specialises on for nothing but a pointer's alignment, so a stored
kernel is right for any values, and alignment is its only guard.
"""

import struct
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels._runtime.binding import buffers, span_in_bytes
from fmkernels._runtime.kernel import Launch

# Each thread gets whole 16-byte accesses in half precision, in warps of 32 lanes or of 64.
WARPS = 4
_ODD_INT32, _ODD_INT64 = 3, 2**40 + 1


@dataclass(frozen=True)
class Grid:
    """One launch of a Triton kernel.

    Args:
        buffers: Its pointers, as places among the call's operands, outputs and scratch tensors.
        vectorized: Those of `buffers` whose alignment it gains from.
        numbers: Places among the call's numbers.
        formats: For each of those: "f" for a float32, "q" for an int64, or "d" for a float64,
            which arrives as its bits, since Triton would round it.
    """

    kernel: Any
    programs: int
    buffers: Sequence[int]
    sizes: tuple[int, ...]
    constants: tuple[Any, ...]
    vectorized: Container[int] = ()
    numbers: Sequence[int] = ()
    formats: str = ""
    wide_sizes: bool = False
    warps: int = WARPS
    stages: int | None = None  # of a loop's loads in flight; by default the target's own


def triton_launch(
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    scratch: Sequence[Tensor],
    used: Container[int],
    grids: Callable[[Any], Sequence[Grid]],
    variant: Callable[[tuple[Any, ...]], Hashable] | None = None,
) -> Launch:
    """Launches `grids(variant(numbers))` in turn. The tensors show their layouts alone."""
    device = operands[0].device
    made = [tensor for tensor in (*outputs, *scratch) if tensor is not operands[0]]
    count = len(made) - len(scratch)
    open_buffers = buffers(operands, made, used).opener()
    if triton.knobs.runtime.interpret:

        def interpret(numbers: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
            tensors = open_buffers(*operands)[0]
            for grid in grids(variant and variant(numbers)):
                interpret_grid(grid, (*operands, *tensors), numbers)
            return tensors[:count]

        return interpret

    driver, index = _driver_of(device), device.index or 0
    current_device, current_stream = driver.get_current_device, driver.get_current_stream
    pointers = [Pointer(x.dtype, span_in_bytes(x)) for x in (*operands, *made)]
    stored: dict[Hashable, list[tuple[Any, ...]]] = {}

    def launch(numbers: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        if current_device() != index:  # Triton launches there, wherever the tensors are
            with torch.accelerator.device_index(index):
                return launch(numbers, *operands)
        tensors, addresses, misaligned = open_buffers(*operands)
        key = misaligned, variant and variant(numbers)
        kernels = stored.get(key)
        if kernels is None:
            kernels = stored[key] = [_store(grid, pointers, misaligned) for grid in grids(key[1])]
        stream = current_stream(index)
        for run, programs, function, metadata, pick, encode, rest, _ in kernels:
            # fmt: off
            run(programs, 1, 1, stream, function, metadata, None, None, None,
                pick(addresses), encode(numbers), *rest)
            # fmt: on
        return tensors[:count]

    return launch


def interpret_grid(grid: Grid, tensors: Sequence[Tensor], numbers: tuple[Any, ...]) -> None:
    pointers, values = _picker(grid.buffers)(tensors), _encoder(grid)(numbers)
    grid.kernel[(grid.programs,)](pointers, values, grid.sizes, *grid.constants)


def _driver_of(device: torch.device) -> Any:
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:  # there is no GPU
        driver = None
    if driver is None or driver.get_active_torch_device().type != device.type:
        raise ValueError(
            f"the triton back end cannot run tensors on {device}, except in its interpreter: "
            "set TRITON_INTERPRET=1 before Triton is imported"
        )
    return driver


@dataclass(frozen=True)
class Pointer:
    """What Triton asks of a tensor when it compiles."""

    dtype: torch.dtype
    span: int
    aligned: bool = False

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return self.span


def compile_grid(grid: Grid, pointers: Sequence[Pointer], misaligned: int) -> Any:
    stand_ins = tuple(
        Pointer(
            pointers[k].dtype, pointers[k].span, k in grid.vectorized and not misaligned >> k & 1
        )
        for k in grid.buffers
    )
    numbers = tuple(0.5 if kind == "f" else _ODD_INT64 for kind in grid.formats)
    sizes = (_ODD_INT64 if grid.wide_sizes else _ODD_INT32,) * len(grid.sizes)
    return grid.kernel.warmup(
        stand_ins,
        numbers,
        sizes,
        *map(_nested, grid.constants),
        grid=(1,),
        num_warps=grid.warps,
        **({} if grid.stages is None else {"num_stages": grid.stages}),
        enable_fp_fusion=True,
    )


def _nested(constant: Any) -> Any:
    """Triton 3.6 hands on a tuple or a string within a tuple only if it is a constant itself."""
    if not isinstance(constant, tuple):
        return constant
    return tuple(tl.constexpr(_nested(x)) for x in constant)


def _store(grid: Grid, pointers: Sequence[Pointer], misaligned: int) -> tuple[Any, ...]:
    compiled = compile_grid(grid, pointers, misaligned)
    run = compiled.run  # which loads it; the last item below keeps it loaded
    return (
        *(run, grid.programs, compiled.function, compiled.packed_metadata),
        *(_picker(grid.buffers), _encoder(grid), (grid.sizes, *grid.constants), compiled),
    )


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Gives a tuple's items at these places, as a tuple."""
    first = places[0] if places else 0
    if list(places) == list(range(first, first + len(places))):
        return itemgetter(slice(first, first + len(places)))
    return itemgetter(*places)


def _encoder(grid: Grid) -> Callable[[Sequence[Any]], Any]:
    pick = _picker(grid.numbers)
    if "d" not in grid.formats:
        return pick
    pack = struct.Struct(f"={grid.formats}").pack
    unpack = struct.Struct(f"={grid.formats.replace('d', 'q')}").unpack
    return lambda numbers: unpack(pack(*pick(numbers)))
