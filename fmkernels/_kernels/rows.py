"""What the kernels over rows share. A *row* is a token's logits, a query, or a point.

A kernel names its arrays in a fixed order, with None for one that is absent. They align with the
leading axes of the walked shape and broadcast. Those that hold rows have one more axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._kernels.elementwise.layout import Layout, broadcast_strides, small_layout
from fmkernels._runtime.binding import buffers
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.kernel import Launch, require
from fmkernels._runtime.library import DTYPE_CODES, DTYPES

FLOATS, REALS = DTYPES[:4], (torch.float32, torch.float64)
# Numbers reach C++ as doubles.
LARGEST_TOKEN = 2**53


def with_absent(operands: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """The operands in a kernel's order."""
    require(len(operands) == sum(present), "operands does not match the program")
    given = iter(operands)
    return [next(given) if flag else None for flag in present]


def check_array(
    name: str, x: Tensor | None, dtypes: Sequence[torch.dtype], like: Tensor, shape: Sequence[int]
) -> None:
    if x is not None:
        fits = x.ndim <= len(shape) and all(n in (1, size) for n, size in zip(x.shape, shape))
        require(
            fits and x.dtype in dtypes and x.device == like.device,
            f"{name} must be {' or '.join(map(str, dtypes))} on {like.device}, "
            f"and broadcast along the leading axes of {list(shape)}",
        )


def check_logits(logits: Tensor) -> None:
    require(
        logits.dtype in FLOATS and logits.ndim > 0 and logits.shape[-1] > 0,
        "logits must be floating, with a last axis that is not empty",
    )


def refuse_tokens(name: str, tokens: Tensor, wrong: Tensor, vocabulary: Any) -> None:
    """For a reference: raises as the CPU's kernels do, wherever finding out waits for nothing."""
    if is_readable(wrong, wrong) and wrong.any():
        token = tokens.expand(wrong.shape)[wrong][0].item()
        cause = "negative" if token < 0 else f"outside the vocabulary of {vocabulary}"
        raise ValueError(f"{name} holds the token {token}, which is {cause}")


def refuse_rows(wrong: Tensor, problem: str) -> None:
    if is_readable(wrong, wrong) and wrong.any():
        raise ValueError(f"logits has a row {problem}")


class Array(NamedTuple):
    buffer: int  # its place among the operands and the new outputs, or -1
    dtype: torch.dtype
    strides: tuple[int, ...]
    step: int  # within a row


class Walk:
    """A call's arrays over the fewest axes, or over the shape's own unless it `merges`.

    `places` gives each array's place among the operands and then the outputs, or None.
    """

    def __init__(
        self,
        shape: Sequence[int],
        operands: Sequence[Tensor],
        outputs: Sequence[Tensor],
        places: Sequence[int | None],
        merges: bool = True,
    ) -> None:
        self.operands, self.outputs = operands, outputs
        tensors, rank = [*operands, *outputs], len(shape)
        strides = {
            k: broadcast_strides(x.shape[:rank], x.stride()[:rank], rank)
            for k, x in enumerate(tensors)
        }
        layout = small_layout([shape], strides) if merges else Layout(tuple(shape), 0, strides)
        self.sizes, self.arrays = layout.sizes, []
        for k in places:
            if k is None:
                self.arrays.append(Array(-1, torch.bool, (0,) * len(self.sizes), 0))
            else:
                x = tensors[k]
                buffer = 0 if k == len(operands) and x is operands[0] else k
                step = x.stride(-1) if x.ndim > rank and x.shape[-1] > 1 else 0
                self.arrays.append(Array(buffer, x.dtype, layout.strides[k], step))

    def on_cpu(self, kernel: str, width: int, options: Sequence[int]) -> Launch:
        return _C.row_launcher(
            kernel,
            buffers(self.operands, self.outputs, range(len(self.operands))),
            self.sizes,
            width,
            [(x.buffer, DTYPE_CODES[x.dtype], x.strides, x.step) for x in self.arrays],
            options,
            torch.get_num_threads,
        )

    def on_triton(
        self, kernel: Any, tile_rows: int, length: int, formats: str, *constants: Any
    ) -> Launch:
        """For a kernel that begins as rows_jit.py describes. `length` is the kernel's own size."""
        from fmkernels._runtime.triton_launch import Grid, triton_launch

        rows, sizes = torch.Size(self.sizes).numel(), [*self.sizes]
        for array in self.arrays:
            sizes += [*array.strides, array.step]
        places = [max(array.buffer, 0) for array in self.arrays]
        grid = Grid(
            kernel,
            -(-rows // tile_rows),
            places,
            (rows, length, *sizes),
            (len(self.sizes), tuple(x.buffer >= 0 for x in self.arrays), tile_rows, *constants),
            vectorized={array.buffer for array in self.arrays if array.step == 1},
            numbers=range(len(formats)),
            formats=formats,
            wide_sizes=True,
        )
        used = range(len(self.operands))
        return triton_launch(self.operands, self.outputs, (), used, lambda _: [grid])


def places_of(present: Sequence[bool]) -> list[int | None]:
    """Of arrays that are the operands and then the outputs, in that order."""
    return [sum(present[:k]) if flag else None for k, flag in enumerate(present)]


def tile_of(vocabulary: int, most: int) -> tuple[int, int]:
    """The rows and the columns of a GPU's tile."""
    columns = min(max(1 << (vocabulary - 1).bit_length(), 16), most)
    return max(most // 4 // columns, 1), columns
