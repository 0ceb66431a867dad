"""Records a fixed-grid run once, on placeholders, and replays it on tensors.

A solver's coefficient arithmetic takes several times as long as a small pass, and on a grid of
numbers it gives the same passes in every run. A replay is left with the model and the kernels.
"""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels import ops
from fmkernels.ops import Call, Coefficient
from fmkernels.sampling.field import Field
from fmkernels.sampling.guidance import Guided, branches_of

# These bound the memory of recordings; a longer run is not recorded.
MOST_STEPS = 1024
_MOST_RECORDINGS = 16


@dataclass(slots=True)
class _Stage:
    """A model call and the pass after it. Tensors are named by their places in one list."""

    time: Coefficient
    guided: Coefficient
    exact: int
    rounded: int
    call: Call
    operands: list[int]
    released: list[int] = field(default_factory=list)
    pinned: dict[Hashable, Call] = field(
        default_factory=dict
    )  # by the layout of the model's output


Recording: TypeAlias = tuple[list[_Stage], int]  # and the place of the result
Solve: TypeAlias = Callable[[Field, Tensor], Tensor]

_recordings: dict[Hashable, Recording] = {}


def replay(
    settings: Hashable, solve: Solve, flow: Field, x0: Tensor, seed: Tensor | None
) -> Tensor:
    """What `solve(flow, x0)` gives. `settings` identifies all that its coefficients depend on."""
    key = settings, ops.layouts([x0])
    recording = _recordings.get(key)
    if recording is None:
        if len(_recordings) >= _MOST_RECORDINGS:
            _recordings.clear()
        recording = _recordings[key] = _Recorder(flow, seed).record(solve)

    stages, result = recording
    tensors: list[Any] = [seed, x0.clone()]
    layouts: Hashable = ()
    for stage in stages:
        x = tensors[stage.exact]
        output = flow.call_model(stage.guided, x, tensors[stage.rounded], stage.time)
        branches = branches_of(output, flow.guidance, stage.guided)
        # After a tensor subclass, the states may be of that class too.
        layouts = None if layouts is None else ops.layouts(branches)
        call = stage.pinned.get(layouts)
        if call is None:
            flow.check_branches(branches, x)
            call = copy(stage.call)
            if layouts is not None:
                call.pinned, stage.pinned[layouts] = True, call
        tensors += branches
        del output, branches, x
        tensors += ops.run(call, [tensors[place] for place in stage.operands])
        for place in stage.released:
            tensors[place] = None
    return tensors[result]


class _Recorder(Field):
    def __init__(self, flow: Field, seed: Tensor | None) -> None:
        vars(self).update(vars(flow))
        self.stages: list[_Stage] = []
        self.placeholders: list[Tensor | None] = [seed]  # held, so that their ids stay their own
        self.places = {id(seed): 0}

    def record(self, solve: Solve) -> Recording:
        result = self._place(solve(self, torch.empty(0, device="cpu")))
        last_reader: dict[int, _Stage] = {}
        for stage in self.stages:
            last_reader |= dict.fromkeys(
                [stage.exact, stage.rounded, *stage.released, *stage.operands], stage
            )
            stage.released = []
        for place, stage in last_reader.items():
            if place != result:
                stage.released.append(place)
        return self.stages, result

    def call_model(
        self, guided: Coefficient, exact: Tensor, rounded: Tensor, t: Coefficient
    ) -> Tensor | Guided:
        self.pending = t, guided, self._place(exact), self._place(rounded)
        self.first_new = len(self.placeholders)
        return Guided(cond=self._new(), uncond=self._new()) if guided else self._new()

    def run(self, call: Call, operands: list[Tensor]) -> Sequence[Tensor]:
        outputs = [self._new() for _ in call.outputs[::3]]
        new = list(range(self.first_new, len(self.placeholders)))
        self.stages.append(_Stage(*self.pending, call, [*map(self._place, operands)], new))
        return outputs

    def _new(self) -> Tensor:
        placeholder = torch.empty(0, device="cpu")
        self._place(placeholder)
        return placeholder

    def _place(self, tensor: Tensor) -> int:
        if id(tensor) not in self.places:
            self.places[id(tensor)] = len(self.placeholders)
            self.placeholders.append(tensor)
        return self.places[id(tensor)]
