"""Makes a plan by running a function once on symbols, with launches that are only noted down."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from fmkernels import _C
from fmkernels._runtime.arithmetic import Number
from fmkernels._runtime.context import PLAIN_TYPES, context
from fmkernels._runtime.kernel import Launch
from fmkernels._runtime.torch_private import without_saved_tensor_hooks

Class = TypeVar("Class", bound=type)


class Role(IntEnum):
    """How arguments of a type count in a key. Matches csrc/runtime/signature.h."""

    TENSOR, RECORD, CONSTANT, SIZES = range(4)


# Besides these, a key can hold None, booleans, strings, numbers, tuples and lists. Types match
# exactly, since a subclass may read anything.
ROLES: dict[type, Role] = {
    **dict.fromkeys(PLAIN_TYPES, Role.TENSOR),
    torch.dtype: Role.CONSTANT,
    torch.device: Role.CONSTANT,
    torch.Size: Role.SIZES,
}


_CONSTANT_RESULTS = (bool, int, float, torch.dtype, torch.Size)


def record_type(cls: Class) -> Class:
    """Declares that an instance depends on its attributes alone, which count as arguments."""
    ROLES[cls] = Role.RECORD
    return cls


def constant_type(cls: Class) -> Class:
    """Declares that instances never change, and are compared as they are."""
    ROLES[cls] = Role.CONSTANT
    return cls


class Unplannable(TypeError):
    """The function needs torch ops between its launches, so it must itself run at every call."""


def before_torch_ops() -> None:
    """Ends a recording. It must precede ops that draw random numbers or whose values are read."""
    if context.recorder is not None:
        raise Unplannable("the function needs torch ops")


def read_number(tensor: Tensor) -> Any:
    """The value of a readable tensor of one element, which a plan reads anew at each call."""
    return float(tensor) if context.recorder is None else context.recorder.read(tensor)


class Recorder:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)  # held, so that their ids stay their own
        self._tensor_places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._argument_count = len(tensors)
        self._record_places: dict[int, int] = {}  # of the copies of arguments that are objects
        self._inputs: list[Number] = []
        self._reads: list[int] = []
        self._guards: list[tuple[Number, bool]] = []
        self._launches: list[tuple[Launch, Sequence[Any], list[int]]] = []

    def record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The function's plan. It may raise `Unplannable`, or whatever the function raises."""
        context.recorder = self
        try:
            symbols = self._with_symbols(arguments)
            with without_saved_tensor_hooks():
                return self._plan(self._launches, function(*symbols))
        finally:
            context.recorder = None
            self._tensors.clear()  # now, and not when the garbage collector gets here

    def fallback(self) -> Any:
        """A plan that leaves calls to the function, if they pass the guards met so far."""
        return self._plan([], NotImplemented)

    def add_launch(
        self,
        launch: Launch,
        numbers: Sequence[Any],
        operands: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self._launches.append((launch, numbers, [self._place(x) for x in operands]))
        for output in outputs:
            self._tensor_places[id(output)] = len(self._tensors)
            self._tensors.append(output)

    def read(self, tensor: Tensor) -> Number:
        if self._place(tensor) >= self._argument_count:
            raise Unplannable("a launch's output was read")
        self._reads.append(self._place(tensor))
        return self._input(float(tensor))

    def _place(self, tensor: Tensor) -> int:
        if id(tensor) not in self._tensor_places:
            raise Unplannable("a tensor was made by a torch op")
        return self._tensor_places[id(tensor)]

    def _input(self, value: float) -> Number:
        self._inputs.append(Number(value, self._guards))
        return self._inputs[-1]

    def _with_symbols(self, argument: Any) -> Any:
        kind = type(argument)
        if isinstance(argument, float) or kind is int:
            return self._input(argument if kind is int else float(argument))
        if kind in (tuple, list):
            return kind([self._with_symbols(item) for item in argument])
        if ROLES.get(kind) is not Role.RECORD:
            return argument
        if isinstance(argument, tuple):
            return kind(*[self._with_symbols(item) for item in argument])
        copy = object.__new__(kind)
        self._record_places[id(copy)] = len(self._record_places)
        vars(copy).update({name: self._with_symbols(x) for name, x in vars(argument).items()})
        return copy

    def _plan(
        self, launches: Sequence[tuple[Launch, Sequence[Any], list[int]]], result: Any
    ) -> Any:
        roots = [number for number, _ in self._guards]
        roots += [number for _, numbers, _ in launches for number in numbers]
        tape = _Tape(self._inputs, roots + _numbers_in(result))

        def describe(value: Any) -> tuple[str, Any]:
            if isinstance(value, Tensor):
                return "tensor", self._place(value)
            if isinstance(value, Number):
                return "number", tape.place(value)
            if id(value) in self._record_places:
                return "record", self._record_places[id(value)]
            if value is None or value is NotImplemented or isinstance(value, _CONSTANT_RESULTS):
                return "constant", value
            kind = type(value) if ROLES.get(type(value)) is Role.RECORD else tuple
            if isinstance(value, (tuple, list)):
                return "tuple", (kind, [describe(item) for item in value])
            if kind is not tuple:
                return "object", (kind, {name: describe(x) for name, x in vars(value).items()})
            raise Unplannable(f"a plan cannot return {type(value).__name__}")

        return _C.Plan(
            self._reads,
            tape.constants,
            tape.instructions,
            list({(tape.place(number), holds) for number, holds in self._guards}),
            [(launch, [*map(tape.place, numbers)], places) for launch, numbers, places in launches],
            describe(result),
        )


def _numbers_in(result: Any) -> list[Number]:
    if ROLES.get(type(result)) is Role.RECORD and not isinstance(result, tuple):
        result = list(vars(result).values())
    if isinstance(result, (tuple, list)):
        return [number for item in result for number in _numbers_in(item)]
    return [result] if isinstance(result, Number) else []


class _Tape:
    """The inputs, the constants and the distinct instructions that give some numbers."""

    def __init__(self, inputs: Sequence[Number], roots: Sequence[Any]) -> None:
        self.constants: list[Any] = []
        self.instructions: list[tuple[str, tuple[int, ...]]] = []
        self._places: dict[Any, int] = {id(x): place for place, x in enumerate(inputs)}
        computed: dict[int, Number] = {}

        def visit(value: Any) -> None:
            if not isinstance(value, Number):
                if repr(value) not in self._places:
                    self._places[repr(value)] = len(inputs) + len(self.constants)
                    self.constants.append(value)
            elif value.operation and id(value) not in computed:
                for argument in value.arguments:
                    visit(argument)
                computed[id(value)] = value

        for root in roots:
            visit(root)
        for identity, number in computed.items():
            instruction = number.operation, tuple(map(self.place, number.arguments))
            if instruction not in self._places:
                first = len(inputs) + len(self.constants)
                self._places[instruction] = first + len(self.instructions)
                self.instructions.append(instruction)
            self._places[identity] = self._places[instruction]

    def place(self, value: Any) -> int:
        return self._places[id(value) if isinstance(value, Number) else repr(value)]
