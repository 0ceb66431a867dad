"""Binds a pass to the C++ in csrc/elementwise. Its instructions run first, into scratch buffers."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._forms.program import ABSENT, FORMULAS, Program
from fmkernels._forms.values import row_major_strides
from fmkernels._kernels.elementwise import layout
from fmkernels._runtime.binding import buffers
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.library import DTYPE_CODES

_NOISE_CODE = len(DTYPE_CODES)


def bind(program: Program, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    return _Binding(program, operands, outputs).launch()


class _Binding:
    """Buffers are the operands, the new outputs, and scratch for each derived value of a term."""

    def __init__(
        self, program: Program, operands: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.program, self.operands, self.outputs = program, operands, outputs
        self.wide = program.is_wide(operands)
        in_place = outputs[0] is operands[0]
        tensors = [*operands] if in_place else [*operands, *outputs]
        self.output_buffers = [0] if in_place else range(len(operands), len(tensors))
        self.strides = layout.buffer_strides(program, tensors)
        self.codes = [DTYPE_CODES[tensor.dtype] for tensor in tensors]
        for noise in program.noises:
            self.codes[noise.operand] = _NOISE_CODE

        self.shapes = layout.value_shapes(program, operands)
        derived = sorted(value for value in program.term_values() if value >= len(operands))
        self.scratch = {value: len(tensors) + k for k, value in enumerate(derived)}
        for shape in (self.shapes[value] for value in derived):
            strides = layout.broadcast_strides(shape, row_major_strides(shape), operands[0].ndim)
            self.strides.append(strides)
            self.codes.append(DTYPE_CODES[torch.float64 if self.wide else torch.float32])

    def launch(self) -> Launch:
        program = self.program
        used = program.term_values() | program.coefficient_inputs() | {*self.output_buffers[:1]}
        sizes = [math.prod(self.shapes[value]) for value in self.scratch]
        return _C.elementwise_launcher(
            buffers(self.operands, self.outputs, used, self._spent()),
            list(accumulate(size * (8 if self.wide else 4) for size in sizes)),
            self._prelude() if self.scratch or program.value_outputs else None,
            self._pass() if program.outputs else None,
            program.number_count,
            torch.get_num_threads,
        )

    def _spent(self) -> dict[int, int]:
        """An output that overwrites an operand finds its memory in the cache."""
        spent, last = self.program.spent, len(self.program.outputs) - 1
        if spent not in self.program.term_values():
            return {}
        old, new = [
            (x.shape, x.stride(), x.dtype) for x in (self.operands[spent], self.outputs[last])
        ]
        return {last: spent} if old == new else {}

    def _prelude(self) -> _C.Prelude:
        program, count = self.program, len(self.operands)
        loads = sorted(value for value in program.coefficient_inputs() if value < count)
        stores = [(buffer, value) for value, buffer in self.scratch.items()]
        later = self.output_buffers[len(program.outputs) :]
        stores += [(buffer, output.value) for buffer, output in zip(later, program.value_outputs)]
        shapes = [self.shapes[value] for value in (*loads, *self.scratch)]
        walk = layout.small_layout(
            shapes + [output.shape for output in program.value_outputs],
            {buffer: self.strides[buffer] for buffer in (*loads, *dict(stores))},
        )

        def place(value: int) -> int:
            return loads.index(value) if value < count else value - count + len(loads)

        def port(buffer: int, value: int) -> tuple[int, int, Sequence[int], int]:
            return buffer, self.codes[buffer], walk.strides[buffer], place(value)

        return _C.Prelude(
            walk.sizes,
            [port(value, value) for value in loads],
            [port(*store) for store in stores],
            program.constants,
            [(name, [*map(place, arguments)]) for name, arguments in program.instructions],
        )

    def _pass(self) -> tuple[_C.Pass, list[int]]:
        program, count = self.program, len(self.operands)
        inputs = [*range(count), *self.scratch.values()]
        outputs = list(zip(self.output_buffers, program.outputs))
        walked = [self.scratch.get(value, value) for value in program.term_values()]
        walked += [buffer for buffer, output in outputs if not output.summed]
        strides = {buffer: self.strides[buffer] for buffer in walked}
        walk = layout.pass_layout(program, self.operands, self.outputs, strides)

        def array(value: int) -> int:
            return ABSENT if value == ABSENT else inputs.index(self.scratch.get(value, value))

        unused = (0,) * len(walk.sizes)
        arrays = [
            (
                self.codes[k],
                walk.strides.get(k, unused),
                walk.strides.get(layout.seed_of(k), unused)[0],
            )
            for k in inputs
        ]
        arrays += [(self.codes[k], walk.strides.get(k, ()), 0) for k, _ in outputs]
        return _C.Pass(
            FORMULAS.index(program.formula),
            self.wide,
            walk.sizes,
            walk.kept,
            arrays,
            [(form, array(factor), array(source)) for form, factor, source in program.terms],
            [output.result for output in program.outputs],
        ), inputs + [buffer for buffer, _ in outputs]
