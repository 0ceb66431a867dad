"""Remembers the backward passes of a pinned call, as `memo` does the call itself."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from fmkernels.backends import launch
from fmkernels.backends.call import Call
from fmkernels.ops.gradients import Run
from fmkernels.ops.memo import layouts

Gradients: TypeAlias = list[Tensor | None]
_MOST_REMEMBERED = 16


def remembered(
    call: Call,
    wanted: tuple[int, ...],
    inputs: Sequence[Tensor | None],
    derive: Callable[[Run], Gradients],
) -> Gradients | None:
    """`derive(launch)`, or None if the saved operands and upstream gradients are not plain.

    It is reused only if nothing but passes lies between `inputs` and the gradients.
    """
    tensors = [tensor for tensor in inputs if tensor is not None]
    described = layouts(tensors)
    if described is None or len(set(map(id, tensors))) < len(tensors):
        return None
    if call.backward_passes is None or len(call.backward_passes) >= _MOST_REMEMBERED:
        call.backward_passes = {}
    key = described, wanted, *[tensor is None for tensor in inputs]
    known = call.backward_passes.get(key)
    if known is not None:
        for backward, places in known[0]:
            tensors += launch(backward, [tensors[place] for place in places])
        return [None if place is None else tensors[place] for place in known[1]]

    passes: list[tuple[Call, list[Tensor]]] = []

    def record(backward: Call, operands: list[Tensor]) -> list[Tensor]:
        passes.append((backward, operands))
        outputs = launch(backward, operands)
        tensors.extend(outputs)
        return outputs

    gradients = derive(record)
    place_of = {id(tensor): place for place, tensor in enumerate(tensors)}
    used = [*gradients, *[operand for _, operands in passes for operand in operands]]
    if all(tensor is None or id(tensor) in place_of for tensor in used):
        for backward, _ in passes:
            backward.pinned = True
        call.backward_passes[key] = (
            [(backward, [place_of[id(x)] for x in operands]) for backward, operands in passes],
            [place_of.get(id(gradient)) for gradient in gradients],
        )
    return gradients
