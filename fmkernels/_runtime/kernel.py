"""What a kernel declares, and a call of one."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

# launch(numbers, *operands) gives the outputs. It trusts the layouts that it was bound to.
Launch: TypeAlias = Callable[..., tuple[Tensor, ...]]
Tangents: TypeAlias = Sequence[Tensor | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """All that the runtime and the conformance tests know of a kernel. `library.declare` adds one.

    Args:
        program: A named tuple of integers, strings, dtypes and tuples: what a call is to compute.
        allocate: Empty outputs for a program and its operands. It also serves fake tensors.
        check: Raises ValueError for a call that could make a launcher leave its tensors.
        reference: The specification, in plain torch.
        launchers: By back end, a module whose `bind(program, operands, outputs)` gives a `Launch`.
            Where that gives None, and on any other back end, the reference runs.
        example: A random call of up to about so many elements, for the conformance tests.
        gradients: From (origin, numbers, saved operands, upstream gradients), the gradients by
            operand, or None to differentiate the reference.
        saves: Of a call and the operands that want gradients, the operands that those read.
        coefficients: The values of a program that depend on whether a plan or torch derived them.
        constant_outputs: How many of a program's last outputs have no derivative.
        saves_constant_outputs: `gradients` gets those too, after the operands.
        own_autograd: May give a cheaper differentiable launch for (origin, operands).
        tangents: From a call and its operands' tangents, its outputs and theirs, or None.
        prepare_reference: Does with kernels whatever part of a call no transform touches.
        on_shards: Runs a call on DTensors.
        writes_in_place: A call may write its one output over its first operand.
        rounds_midway: On a GPU, it rounds intermediate results to a half-precision operand's dtype.
        waits_for_host: It cannot be captured in a graph, nor traced through its reference.
    """

    name: str
    program: type
    allocate: Callable[[Any, Sequence[Tensor]], list[Tensor]]
    check: Callable[[Call], None]
    reference: Callable[[Call], Sequence[Tensor]]
    launchers: Mapping[str, str]
    example: Callable[[random.Random, int], Call]
    gradients: Callable[..., Mapping[int, Tensor] | None] | None = None
    saves: Callable[[Call, Sequence[int]], Sequence[int] | None] = lambda call, wanted: None
    coefficients: Callable[[Any], Iterable[int]] = lambda program: ()
    constant_outputs: Callable[[Any], int] = lambda program: 0
    saves_constant_outputs: bool = False
    own_autograd: Callable[[Origin, Sequence[Tensor]], Launch | None] | None = None
    tangents: Callable[[Call, Tangents], tuple[Sequence[Tensor], Tangents] | None] | None = None
    prepare_reference: Callable[[Call], Call] = lambda call: call
    on_shards: Callable[[Call], Sequence[Tensor]] | None = None
    writes_in_place: bool = False
    rounds_midway: bool = False
    waits_for_host: bool = False


class Call(NamedTuple):
    kernel: Kernel
    program: Any
    numbers: tuple[Any, ...]  # their values are no part of any key
    operands: Sequence[Tensor]
    backend: str  # empty to follow the device

    def on(self, operands: Sequence[Tensor]) -> Call:
        return Call(self.kernel, self.program, self.numbers, operands, self.backend)


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """What a backward pass knows of its call, besides the numbers and the saved operands."""

    kernel: Kernel
    program: Any
    backend: str
    shapes: Sequence[torch.Size]
    dtypes: Sequence[torch.dtype]
    wanted: Sequence[int]  # the operands that need gradients
    saved: Sequence[int]  # those that autograd saves
    held: Sequence[int]  # and the other ones that the backward pass reads
    lasting: bool  # it is part of a plan, so backward passes are worth planning too


def require(condition: bool, message: str) -> None:
    """For a kernel's `check`."""
    if not condition:
        raise ValueError(message)
