"""The operations that coefficients are made of, and numbers that remember how they were made.

Each operation is defined here on numbers and on tensors. csrc/runtime/arithmetic.h and
_kernels/elementwise/coefficients_jit.py have the same list.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operation(NamedTuple):
    arity: int
    on_numbers: Callable[..., float]
    on_tensors: Callable[..., Tensor]  # an argument may be a number, if another is a tensor


def _divide(a: float, b: float) -> float:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def _power(x: float, exponent: float) -> float:
    if x < 0 and exponent % 1:
        return math.nan
    return math.inf if x == 0 and exponent < 0 else x**exponent


def _comparison(holds: Callable[[Any, Any], Any]) -> Operation:
    def on_tensors(a: Any, b: Any) -> Tensor:
        return holds(a, b).to((a if isinstance(a, Tensor) else b).dtype)

    return Operation(2, lambda a, b: 1.0 if holds(a, b) else 0.0, on_tensors)


def _bound(on_numbers: Callable[..., float], clamp: Callable[..., Tensor]) -> Operation:
    return Operation(
        2, on_numbers, lambda a, b: clamp(a, b) if isinstance(a, Tensor) else clamp(b, a)
    )


def _select(flag: Tensor, a: Any, b: Any) -> Tensor:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        a = flag.new_full((), a)
    return torch.where(flag != 0, a, b)


OPERATIONS = {
    "add": Operation(2, operator.add, operator.add),
    "subtract": Operation(2, operator.sub, operator.sub),
    "multiply": Operation(2, operator.mul, operator.mul),
    "divide": Operation(2, _divide, operator.truediv),
    "at_least": _bound(max, torch.clamp_min),
    "at_most": _bound(min, torch.clamp_max),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "equal": _comparison(operator.eq),
    "select": Operation(3, lambda flag, a, b: a if flag else b, _select),
    "sign": Operation(1, lambda x: 1.0 if x > 0 else -1.0 if x < 0 else 0.0, torch.sign),
    "absolute": Operation(1, abs, torch.abs),
    # The nearest float32, which is what a time becomes when it is stored.
    "single": Operation(
        1, lambda x: struct.unpack("f", struct.pack("f", x))[0], lambda x: x.float().to(x.dtype)
    ),
    "sqrt": Operation(1, lambda x: math.sqrt(x) if x >= 0 else math.nan, torch.sqrt),
    "exp": Operation(1, math.exp, torch.exp),
    "expm1": Operation(1, math.expm1, torch.expm1),
    "log": Operation(1, math.log, torch.log),
    "power": Operation(2, _power, torch.pow),
    # sin(πx), whose argument a kernel reduces exactly and with no slow path.
    "sin_pi": Operation(1, lambda x: math.sin(math.pi * x), lambda x: (math.pi * x).sin()),
}


def on_numbers(name: str, *arguments: Any) -> Any:
    """The operation's result: a `Number` if any argument is one."""
    for argument in arguments:
        if isinstance(argument, Number):
            values = [x.value if isinstance(x, Number) else x for x in arguments]
            return Number(OPERATIONS[name].on_numbers(*values), argument.guards, name, arguments)
    return OPERATIONS[name].on_numbers(*arguments)


def _method(name: str, reflected: bool = False, decides: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, (Number, float, int)):
            return NotImplemented
        result = on_numbers(name, other, self) if reflected else on_numbers(name, self, other)
        return bool(result) if decides else result

    return method


class Number:
    """Stands for a call's number, or one computed from it, while the call is recorded.

    Whatever Python learns of its value becomes a guard of the plan: the outcome of a comparison,
    or the value itself if it is converted. It is no subclass of float, so nothing reads it unseen.
    """

    __slots__ = ("arguments", "guards", "operation", "value")

    def __init__(
        self,
        value: float,
        guards: list[tuple[Number, bool]],
        operation: str = "",
        arguments: tuple[Any, ...] = (),
    ) -> None:
        self.value, self.guards = value, guards
        self.operation, self.arguments = operation, arguments

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __pow__ = _method("power")
    __lt__, __gt__ = _method("less", False, True), _method("less", True, True)
    __le__, __ge__ = _method("less_equal", False, True), _method("less_equal", True, True)
    __eq__ = _method("equal", False, True)

    def __neg__(self) -> Number:
        return on_numbers("multiply", -1.0, self)

    def __abs__(self) -> Number:
        return on_numbers("absolute", self)

    def __bool__(self) -> bool:
        self.guards.append((self, self.value != 0))
        return self.value != 0

    def __float__(self) -> float:
        return float(self._pinned())

    def __index__(self) -> int:
        return operator.index(self._pinned())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self._pinned())

    def _pinned(self) -> float:
        self.guards.append((on_numbers("equal", self, self.value), True))
        return self.value


Real.register(Number)


def as_float(value: Any) -> Any:
    """`float(value)`, which does not tie a plan to the value."""
    return value if isinstance(value, Number) else float(value)


def is_integer(value: Any) -> bool:
    return isinstance(value.value if isinstance(value, Number) else value, (int, torch.SymInt))
