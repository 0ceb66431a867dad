"""Remembers lowered calls by the metadata of their arguments.

Checks, coefficient arithmetic and lowering take several times as long as a small kernel, and a
training loop repeats them with the same outcome at every step.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends import selection
from fmkernels.backends.call import Call
from fmkernels.ops.routing import PLAIN_TYPES, is_eager
from fmkernels.ops.terms import Draw, Lowered

_MOST_REMEMBERED = 1024
_VALUE_TYPES = frozenset((type(None), str, bool, int, float, torch.dtype))


def memoized(build: Callable[..., Lowered]) -> Callable[..., Lowered]:
    """Decorates a function that lowers its positional arguments without reading tensors' values.

    A call is reused only if all its operands were arguments. An argument that is no tensor, noise
    or plain value must have a `memo_key`, or else nothing is remembered.
    """
    known: dict[tuple[Any, ...], tuple[Call, list[int]]] = {}

    @wraps(build)
    def lookup(*arguments: Any) -> Lowered:
        if not is_eager():
            return build(*arguments)
        parts: list[Any] = [selection.name]
        tensors: list[Tensor] = []
        for argument in arguments:
            kind = type(argument)
            if kind in _VALUE_TYPES:
                parts.append(argument)
            elif kind in PLAIN_TYPES and not argument.is_neg():
                try:
                    parts.append(
                        (argument.shape, argument.stride(), argument.dtype, argument.device)
                    )
                except RuntimeError:  # sparse or nested, which `build` explains
                    return build(*arguments)
                tensors.append(argument)
            else:
                part = getattr(argument, "memo_key", None)
                if part is None:
                    return build(*arguments)
                parts.append(part)
                if isinstance(argument, Draw):
                    tensors.append(argument.seed)
        if len(set(map(id, tensors))) < len(tensors):
            identities = [id(tensor) for tensor in tensors]
            parts.append(tuple(map(identities.index, identities)))
        key = tuple(parts)
        entry = known.get(key)
        if entry is not None:
            return entry[0], [tensors[position] for position in entry[1]]

        call, operands = build(*arguments)
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if all(id(operand) in positions for operand in operands):
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            call.pinned = True
            known[key] = call, [positions[id(operand)] for operand in operands]
        return call, operands

    return lookup


def layouts(tensors: Sequence[Tensor]) -> Hashable:
    """All that a pinned call assumes of these operands, or None if they cannot be pinned."""
    parts: list[Any] = [selection.name]
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.is_neg() or x.layout is not torch.strided or x.is_nested:
            return None
        parts += x.shape, x.stride(), x.dtype, x.device
    return tuple(parts)
