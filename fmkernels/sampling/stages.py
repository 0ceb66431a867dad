"""Alternates a model's calls with a solver's passes. All between two calls is one planned call.

A solver holds no state of its own, and times are arguments, so the steps of a run share their plans
with each other and with every later run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import store
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import record_type
from fmkernels._runtime.torch_private import count_edits
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.guidance import branches_of
from fmkernels.sampling.parts import Parts, Structure, each_part, first_part, part, partwise

Model: TypeAlias = Callable[..., Any]
# Tensors, numbers and tuples of them, which a solver hands from one model call to the next.
Memory: TypeAlias = tuple[Any, ...]

_EDITED = "the model modified x in place, and x is the sampler's state"


class OdeintModel(partial[Tensor]):
    """A model that is treated as torchdiffeq treats it: a batch has one time and one error."""


@record_type
class Step(NamedTuple):
    """The two flags say whether each end is near a pole; see poles.py.

    Where grids differ in length, `moving` selects the samples that take this step, and `noisy`
    those that get its noise. A fitted solver's step has `weights`, and leaves `held` outputs.
    """

    start: float | Tensor
    end: float | Tensor
    starts_at_pole: bool | Tensor = False
    ends_at_pole: bool | Tensor = False
    last: bool = False
    noise: Any = None
    moving: Tensor | None = None
    noisy: Tensor | None = None
    weights: Sequence[float | Tensor] = ()
    held: int = 0

    def times(self) -> tuple[Coefficient, Coefficient]:
        return cf.coefficient_of(self.start), cf.coefficient_of(self.end)

    def poles(self) -> tuple[Coefficient, Coefficient]:
        return 1.0 * cf.coefficient_of(self.starts_at_pole), 1.0 * cf.coefficient_of(
            self.ends_at_pole
        )

    def kick(self, std: Coefficient) -> Form:
        if self.noise is None:
            return ()
        return [(std if self.noisy is None else std * Affine(self.noisy), self.noise)]


class Solver(Protocol):
    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        """When the model is called next. A run begins with an empty memory."""

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State | None, Memory, bool]:
        """From the prediction at `x`: the next state, if new, and whether it ends the step."""


class Stepper(Protocol):
    def step(self, state: State, step: Step, following: Step | None) -> State:
        """The state at the end of `step`."""


class Caller:
    """Calls a model, or where guidance does not apply the unguided one."""

    def __init__(self, field: Field, like: Tensor, model: Model, unguided: Model | None) -> None:
        if unguided is not None:
            if field.guidance is None:
                raise ValueError("unguided needs guidance")
            check_model("unguided", unguided)
        self.field, self.model = field, model
        self.fields: Any = field  # for a state in parts, one for each
        self.unguided = model if unguided is None else unguided
        self.detaches = False
        self.later_arguments: tuple[Any, ...] = ()  # of the model, after x and t
        self.time_shape = like.shape[: 0 if isinstance(model, OdeintModel) else 1]

    def __call__(self, state: State, t: Any, guided: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """The x that conversions use, and the model's one or two outputs."""
        exact, given = state[0], _lent(*state)
        edits = count_edits(exact) if given is exact else 0
        output = (self.model if guided else self.unguided)(given, t, *self.later_arguments)
        branches = branches_of(output, self.field.guidance, guided)
        if given is exact and count_edits(exact) != edits:
            raise RuntimeError(_EDITED)
        return exact, [y.detach() for y in branches] if self.detaches else branches


class CallerOfParts(Caller):
    """For a model that takes and returns a tuple or a dict."""

    def __init__(
        self,
        fields: Parts,
        structure: Structure,
        like: Tensor,
        model: Model,
        unguided: Model | None,
    ) -> None:
        super().__init__(first_part(fields), like, model, unguided)
        self.fields, self.structure = fields, structure

    def __call__(self, state: State, t: Any, guided: bool) -> tuple[Any, Sequence[Any]]:
        exact, given = state[0], each_part(_lent, *state)
        watched = [x for x, own in zip(exact.items, given.items) if own is x]
        edits = [count_edits(x) for x in watched]
        model = self.model if guided else self.unguided
        output = model(self.structure.joined(given), t, *self.later_arguments)
        branches = branches_of(output, self.field.guidance, guided, self.structure)
        if [count_edits(x) for x in watched] != edits:
            raise RuntimeError(_EDITED)
        return exact, [each_part(Tensor.detach, y) for y in branches] if self.detaches else branches


def caller_for(
    fields: Any, structure: Structure, like: Tensor, model: Model, unguided: Model | None
) -> Caller:
    check_model("model", model)
    if isinstance(fields, Parts):
        return CallerOfParts(fields, structure, like, model, unguided)
    return Caller(fields, like, model, unguided)


def _lent(exact: Tensor, given: Tensor) -> Tensor:
    """What the model gets. Where torch does not count edits, that cannot be the state itself."""
    if given is exact and (is_compiling() or exact.is_inference()):
        return exact.clone()
    return given


class Stages:
    """Takes a solver's steps."""

    def __init__(self, caller: Caller, solver: Solver) -> None:
        self.caller = caller
        self.memory: Memory = ()
        self._run = Run(solver, caller.fields, caller.time_shape)
        self._running: Sequence[Tensor] = ()  # guidance's own memory
        self._upcoming: Any = None

    def step(self, state: State, step: Step, following: Step | None) -> State:
        run, memory, running, upcoming = self._run, self.memory, self._running, self._upcoming
        self.memory = ()
        finished = False
        while not finished:
            t, guided = upcoming or next_call(run, step, state[0], memory)
            x, branches = self.caller(state, t, guided)
            moved, memory, running, finished, upcoming = advance(
                run, step, following, state[0], x, branches, memory, running
            )
            state = moved or state
            del x, branches  # the model's next call should not find them in its memory
        self.memory, self._running, self._upcoming = memory, running, upcoming
        return state


@record_type
class Run(NamedTuple):
    solver: Solver
    field: Any  # or one for each part
    time_shape: torch.Size


@planned
def next_call(run: Run, step: Step, x: Tensor, memory: Memory) -> tuple[Tensor, bool]:
    """The model's t, and whether guidance may apply there."""
    solver, field, shape = run.solver, first_part(run.field), run.time_shape
    x, memory = first_part(x), part(memory, 0)
    t = solver.call_time(field, step, x, memory)
    return store(x, Stored(t, field.exact_dtype, shape))[0], field.may_be_guided(t, x)


@planned
def advance(
    run: Run,
    step: Step,
    following: Step | None,
    exact: Tensor,
    x: Tensor,
    branches: Sequence[Tensor],
    memory: Memory,
    running: Sequence[Tensor],
) -> tuple[State | None, Memory, Sequence[Tensor], bool, tuple[Tensor, bool] | None]:
    state, memory, running, finished = _advance_part(
        run.solver, run.field, step, exact, x, branches, memory, running
    )
    ahead = following if finished else step
    upcoming = None if ahead is None else next_call(run, ahead, exact, memory)
    return state, memory, running, finished, upcoming


@partwise
def _advance_part(
    solver: Solver,
    field: Field,
    step: Step,
    exact: Tensor,
    x: Tensor,
    branches: Sequence[Tensor],
    memory: Memory,
    running: Sequence[Tensor],
) -> tuple[State | None, Memory, Sequence[Tensor], bool]:
    running = list(running)
    prediction = field.interpret(branches, x, solver.call_time(field, step, x, memory), running)
    state, memory, finished = solver.advance(field, step, exact, prediction, memory)
    return state, memory, tuple(running), finished


def check_model(name: str, model: Any) -> None:
    if not callable(model):
        raise TypeError(f"{name} must be callable as {name}(x, t), got {type(model).__name__}")
