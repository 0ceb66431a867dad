"""Binds a pass to the Triton kernels: one launch, and a second if a sum spans several tiles."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fmkernels._forms.program import Program
from fmkernels._kernels.elementwise.kernels_jit import finish_sums, fused_pass
from fmkernels._kernels.elementwise.layout import buffer_strides, pass_layout, seed_of
from fmkernels._kernels.elementwise.tiling import EQUAL, MIXED, PHASES, ZERO, Tiling
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.triton_launch import Grid, triton_launch

_TILE, _TILE_OF_COEFFICIENTS = 2048, 128
_PARTIAL_SUMS_PER_STEP = 2048


def bind(program: Program, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    binding = _Binding(program, operands, outputs)
    first, count = program.divisor_place + 1, len(program.noises)

    def phases_of(numbers: tuple[Any, ...]) -> int:
        if count == 1:
            return EQUAL if numbers[first] % 4 else ZERO
        phases = {index % 4 for index in numbers[first : first + count]}
        return MIXED if len(phases) > 1 else ZERO if phases == {0} else EQUAL

    dtype = torch.float64 if binding.wide_sums else torch.float32
    scratch = [operands[0].new_empty(binding.partials, dtype=dtype) for _ in binding.scratch]
    return triton_launch(
        operands, outputs, scratch, binding.used, binding.grids, phases_of if count else None
    )


class _Binding:
    """Buffers are the operands, the new outputs, and partial sums. It holds no tensor."""

    def __init__(
        self, program: Program, operands: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.program, self.count = program, len(operands)
        self.wide = program.is_wide(operands)
        self.wide_sums = self.wide or program.has_wide_sums
        self.wide_instructions = program.has_wide_instructions(operands)
        in_place = outputs[0] is operands[0]
        tensors = [*operands] if in_place else [*operands, *outputs]
        self.outputs = [0] if in_place else [*range(self.count, len(tensors))]
        self.summed = [k for k, output in zip(self.outputs, program.outputs) if output.summed]
        self.read = {
            k for k in program.term_values() | program.coefficient_inputs() if k < self.count
        }
        self.used = self.read | set(self.outputs).difference(self.summed)

        self.has_halves = any(tensors[k].element_size() == 2 for k in self.used)
        strides = buffer_strides(program, tensors)
        layout = pass_layout(program, operands, outputs, {k: strides[k] for k in sorted(self.used)})
        self.noises = [noise.operand for noise in program.noises if noise.operand in self.read]
        tile = _TILE // 4 if self.wide else _TILE  # float64 needs more registers
        tile = tile if program.outputs else _TILE_OF_COEFFICIENTS
        self.tilings = [
            Tiling(layout, tile, self.noises, phases)
            for phases in PHASES[: len(program.noises) + 1]
        ]
        self.partials = max(tiling.partials for tiling in self.tilings)
        spans_tiles = self.partials > self.tilings[0].groups
        self.scratch = range(len(tensors), len(tensors) + len(self.summed) * spans_tiles)

    def grids(self, phases: int | None) -> list[Grid]:
        tiling = self.tilings[phases or ZERO]
        if not self.scratch:
            return [self._pass(tiling, self.outputs)]
        partials = dict(zip(self.summed, self.scratch))
        return [
            self._pass(tiling, [partials.get(k, k) for k in self.outputs]),
            self._finish(tiling),
        ]

    def _pass(self, tiling: Tiling, targets: Sequence[int]) -> Grid:
        program = self.program

        def access(buffer: int, is_output: bool) -> str:
            if buffer in self.summed:
                return "tile sum" if tiling.sums_tiles else "row sums"
            if not is_output and buffer not in self.read:
                return "unused"
            if buffer in self.noises:
                return "noise by rows" if tiling.access(seed_of(buffer)) == "rows" else "noise"
            return tiling.access(buffer)

        accesses = [access(k, False) for k in range(self.count)]
        accesses += [access(k, True) for k in self.outputs]
        buffers = [*range(self.count), *targets]
        # For noise, the place of its first index among the numbers.
        firsts = {
            noise.operand: k for k, noise in enumerate(program.noises, program.divisor_place + 1)
        }
        real, fits_int32 = "d" if self.wide_instructions else "f", tiling.fits_int32()
        return Grid(
            fused_pass,
            tiling.programs,
            buffers,
            tuple(tiling.sizes),
            (
                program.formula,
                tuple(map(tuple, program.terms)),
                program.constants,
                tuple(instruction.operation for instruction in program.instructions),
                tuple(instruction.arguments for instruction in program.instructions),
                tuple(output.result for output in program.outputs),
                tuple(output.value for output in program.value_outputs),
                tuple(accesses),
                tuple(tiling.strides.get(k, ()) for k in buffers),
                tuple(firsts.get(k, 0) for k in buffers),
                tuple(tiling.strides.get(seed_of(k), ()) for k in buffers),
                (
                    tiling.tile_rows,
                    tiling.tile_columns,
                    tiling.multiple,
                    tiling.axes,
                    tiling.planar,
                    tiling.row_multiple,
                    8 if self.has_halves and max(tiling.multiple, tiling.row_multiple) == 8 else 4,
                ),
                tiling.noise_order if self.noises else "aligned",
                self.noises[0] if self.noises else 0,
                bool(self.summed) and not self.scratch,
                tl.float64 if self.wide else tl.float32,
                tl.float64 if self.wide_sums else tl.float32,
                tl.float64 if self.wide_instructions else tl.float32,
                tl.int32 if fits_int32 else tl.int64,
            ),
            vectorized={k for k, kind in zip(buffers, accesses) if kind == "elements"},
            numbers=range(program.number_count),
            formats=real * (program.divisor_place + 1)
            + "q" * len(program.noises)
            + real * program.constants,
            wide_sizes=not fits_int32,
        )

    def _finish(self, tiling: Tiling) -> Grid:
        count = tiling.partials // tiling.groups
        step = (
            _PARTIAL_SUMS_PER_STEP if tiling.groups == 1 or count > 256 else 16 if count > 2 else 2
        )
        groups = _PARTIAL_SUMS_PER_STEP // step
        return Grid(
            finish_sums,
            -(-tiling.groups // groups),
            [*self.scratch, *self.summed],
            (tiling.groups, count),
            (groups, step),
            numbers=[self.program.divisor_place],
            formats="d",
            wide_sizes=tiling.partials >= 2**31,
        )
