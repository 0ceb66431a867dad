"""States of several tensors, as audio with video. Solvers take their parts one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from torch import Tensor

from fmkernels._runtime.arithmetic import Number
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_data, check_data_like

Function = TypeVar("Function", bound=Callable[..., Any])
Structured: TypeAlias = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]

_SHARED = (bool, int, float, Number)


@record_type
class Parts(NamedTuple):
    """Stands where one tensor, noise or field would, and holds one for each part of the state."""

    items: tuple[Any, ...]


def parts_of(value: Any) -> tuple[Any, ...]:
    return value.items if isinstance(value, Parts) else (value,)


def first_part(value: Any) -> Any:
    return parts_of(value)[0]


def each_part(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` once, or if an argument is `Parts` once for each part.

    `Parts` may lie inside other arguments' tuples too, and come to lie inside the result's.
    """
    for argument in arguments:
        if isinstance(argument, Parts):
            return _zipped([function(*part(arguments, k)) for k in range(len(argument.items))])
    return function(*arguments)


def partwise(function: Function) -> Function:
    @wraps(function)
    def call(*arguments: Any) -> Any:
        return each_part(function, *arguments)

    return cast(Function, call)


def part(value: Any, index: int) -> Any:
    """`value` as one part sees it."""
    if isinstance(value, Parts):
        return value.items[index]
    if isinstance(value, (tuple, list)) and any([_holds_parts(x) for x in value]):  # noqa: C419
        return _like(value, [part(item, index) for item in value])
    return value


def _holds_parts(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return isinstance(value, Parts) or any([_holds_parts(x) for x in value])  # noqa: C419
    return False


def _zipped(results: Sequence[Any]) -> Any:
    """Numbers come from times and settings, which the parts share."""
    first = results[0]
    if isinstance(first, (tuple, list)):
        return tuple([_zipped([result[k] for result in results]) for k in range(len(first))])
    return first if first is None or isinstance(first, _SHARED) else Parts(tuple(results))


def _like(sequence: Any, items: list[Any]) -> Any:
    kind = type(sequence)
    return kind(items) if kind is tuple or kind is list else kind(*items)  # a named tuple


class Structure:
    """Converts between a caller's tensor, tuple or dict, and a tensor or `Parts`."""

    def __init__(self, name: str, example: Structured) -> None:
        self.name, self.example = name, example
        self.keys: list[Any] = []
        if not isinstance(example, (Mapping, tuple, list)):
            check_data(name, example)
            return
        self.keys = list(example) if isinstance(example, Mapping) else list(range(len(example)))
        if not self.keys:
            raise ValueError(f"{name} is empty; it needs at least one tensor")
        for key in self.keys:
            x, first = example[key], example[self.keys[0]]
            check_data(f"{name}[{key!r}]", x)
            if x.shape[:1] != first.shape[:1] or x.device != first.device:
                raise ValueError(
                    f"the parts of {name} must share their first axis and their device, but "
                    f"{name}[{key!r}] is {list(x.shape)} on {x.device}, and "
                    f"{name}[{self.keys[0]!r}] is {list(first.shape)} on {first.device}"
                )

    def split(self, name: str, value: Any) -> Any:
        """Checks that `value` is like the example."""
        example: Any = self.example
        if not self.keys:
            check_data_like(name, value, self.name, example)
            return value
        if isinstance(example, Mapping):
            fits = isinstance(value, Mapping) and all([k in value for k in self.keys])  # noqa: C419
            wanted = f"a dict with the keys {self.keys}"
        else:
            fits, wanted = isinstance(value, (tuple, list)), f"a tuple of {len(self.keys)} tensors"
        if not fits or len(value) != len(self.keys):
            raise TypeError(f"{name} must be {wanted}, as {self.name} is")
        for key in self.keys:
            check_data_like(f"{name}[{key!r}]", value[key], f"{self.name}[{key!r}]", example[key])
        return Parts(tuple([value[key] for key in self.keys]))

    def one_for_each(self, name: str, setting: Any) -> Any:
        """A setting that all parts share, or that has the example's structure."""
        if not self.keys or not isinstance(setting, (Mapping, tuple, list)):
            return setting
        keys = setting if isinstance(setting, Mapping) else range(len(setting))
        if set(keys) != set(self.keys):
            raise ValueError(f"{name} must have an entry for each part of {self.name}: {self.keys}")
        return Parts(tuple([setting[key] for key in self.keys]))

    def joined(self, value: Any) -> Any:
        if not self.keys:
            return value
        if isinstance(self.example, Mapping):
            return dict(zip(self.keys, value.items))
        return _like(self.example, list(value.items))
