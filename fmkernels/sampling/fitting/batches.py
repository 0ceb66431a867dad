"""Runs candidate solvers on the caller's batches, and measures them against a fine solution."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Coefficient
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.recorder import record_type
from fmkernels.paths import Path
from fmkernels.sampling import multistep
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.fitted import Fitted, fitted_steps
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.loop import steps_between
from fmkernels.sampling.methods import UNIPC
from fmkernels.sampling.parts import Structure, Structured, each_part, first_part, parts_of
from fmkernels.sampling.poles import pole_flags
from fmkernels.sampling.stages import (
    Memory,
    Model,
    Run,
    Solver,
    Stages,
    Step,
    advance,
    caller_for,
    next_call,
)

_HELD_OUT_SHARE = _FEWEST_SAMPLES = 4
# A sketch of a sample is a random choice of so many of its elements, as far as it has them.
_FEWEST_IN_SKETCH, _MOST_IN_SKETCH = 64, 8192


class Candidate(NamedTuple):
    """What `FittedSolver` steps by. While a gradient is wanted, the numbers are tensors."""

    times: Sequence[Any]
    weights: Sequence[Sequence[Any]]
    space: str = "data"


class Position(NamedTuple):
    """A run before its step `index`, with the model's outputs there if they are known."""

    index: int  # type: ignore[assignment]
    state: State
    memory: Memory = ()
    running: Sequence[Tensor] = ()
    outputs: Sequence[Any] = ()


class Batch:
    """One model with its starting points. The model always gets all of them at once."""

    goal: Tensor  # the fine solution, as rows
    held_out: Tensor  # which samples are, on the host
    sketched: Tensor  # the samples that a sketch has
    columns: Tensor  # and their elements

    def __init__(
        self, model: Model, x0: Structured, path: Path, predict: str, guidance: Guidance | None
    ) -> None:
        structure = Structure("x0", x0)
        self.x0 = structure.split("x0", x0)
        self.like = first_part(self.x0)
        self.size = sum(math.prod(x.shape[1:]) for x in parts_of(self.x0))
        if self.like.ndim == 0 or not len(self.like) or not self.size:
            raise ValueError(
                f"x0 must be a batch of samples, but has shape {list(self.like.shape)}"
            )
        fields = each_part(
            lambda x: Field(x.dtype, path, predict, multistep.KINDS, guidance), self.x0
        )
        self.caller = caller_for(fields, structure, self.like, model, None)

    def start(self) -> Position:
        return Position(0, (each_part(lambda x: x.detach().clone(), self.x0),) * 2)

    def called(self, candidate: Candidate, position: Position) -> Position:
        """With copies of the model's outputs, so that several runs can go on from here."""
        outputs = self._call(self._run(candidate), self._steps(candidate), position)
        return position._replace(outputs=[each_part(Tensor.clone, y) for y in outputs])

    def run(self, candidate: Candidate, position: Position, end: int | None = None) -> Position:
        """Up to the step `end`, by default past the last. The result is not rounded to half."""
        run, steps = self._run(candidate), self._steps(candidate)
        for index in range(position.index, len(steps) if end is None else end):
            outputs = position.outputs or self._call(run, steps, position)
            exact, (_, _, memory, running, _) = position.state[0], position
            state, memory, running, *_ = advance(
                run, steps[index], None, exact, exact, outputs, memory, running
            )
            assert state is not None
            position = Position(index + 1, state, memory, running)
            del outputs, exact
        return position

    def deviation(self, candidate: Candidate, position: Position | None = None) -> Tensor:
        """Of the run's result from the goal."""
        return self.rows(self.run(candidate, position or self.start()).state[0]) - self.goal

    def solve_finely(
        self, times: Sequence[float], observe: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Finds the goal. `observe` gets each step's predicted data and result, as rows."""
        stages, state = Stages(self.caller, _Observed(UNIPC)), self.start().state
        for step in steps_between(times, pole_flags(self.caller.field, times, self.like)):
            state = stages.step(state, step._replace(last=False), None)
            self.goal = self.rows(state[0])
            observe(self.rows(stages.memory[0]), self.goal)
        if not self.goal.isfinite().all():
            raise ValueError(
                "the model's fine solution holds NaN or infinity; check x0, path and predict"
            )

    def rows(self, value: Any) -> Tensor:
        flat = [x.reshape(len(x), -1) for x in parts_of(value)]
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)

    def sketch(self, rows: Tensor) -> Tensor:
        return rows[self.sketched[:, None], self.columns].to("cpu", torch.float32)

    def _run(self, candidate: Candidate) -> Run:
        return Run(Fitted(candidate.space), self.caller.fields, self.caller.time_shape)

    def _steps(self, candidate: Candidate) -> list[Step]:
        return [step._replace(last=False) for step in fitted_steps(*candidate[:2])]

    def _call(self, run: Run, steps: Sequence[Step], position: Position) -> Sequence[Any]:
        t, guided = next_call(run, steps[position.index], position.state[0], position.memory)
        # A model may edit the rounded state, which several runs share.
        state = each_part(_with_own_rounding, *position.state)
        outputs = self.caller(state, t, guided)[1]
        if position.index and t.requires_grad and not first_part(outputs[0]).requires_grad:
            raise ValueError("refine needs gradients, but the model's output has none")
        return outputs


def _with_own_rounding(exact: Tensor, rounded: Tensor) -> State:
    return exact, rounded if rounded is exact else rounded.clone()


@record_type
class _Observed(NamedTuple):
    """A solver whose memory begins with the last prediction of the data."""

    solver: Solver

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return self.solver.call_time(field, step, x, memory[1:])

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State | None, Memory, bool]:
        (data,) = combine(x, (prediction.to("data"), field.exact_dtype))
        state, memory, finished = self.solver.advance(field, step, x, prediction, memory[1:])
        return state, (data, *memory), finished


class Samples:
    """All batches, split into the samples that are fitted on and those that are held out.

    Half of `memory` is for `vectors` sketches of one batch, and half for a matrix over the
    `parameters` for each sketched sample.
    """

    def __init__(
        self, batches: Sequence[Batch], parameters: int, vectors: int, memory: int
    ) -> None:
        self.batches, self.field = batches, batches[0].caller.field
        counts = [len(batch.like) for batch in batches]
        if sum(counts) < _FEWEST_SAMPLES:
            raise ValueError(f"x0 must hold at least {_FEWEST_SAMPLES} samples, got {sum(counts)}")
        generator = torch.Generator().manual_seed(0)

        def shuffled(count: int) -> Tensor:
            return torch.randperm(count, generator=generator, device="cpu")

        held_out = shuffled(sum(counts)) < sum(counts) // _HELD_OUT_SHARE
        # A sketch is float32, and is widened to float64 for a product.
        elements = memory // 2 // (12 * max(vectors, parameters + 1))
        room = max(memory // 2 // (8 * (parameters + 1) ** 2), 1)
        for batch, own in zip(batches, held_out.split(counts)):
            rows = (~own).nonzero().flatten()[:room]
            width = max(elements // max(len(rows), 1), _FEWEST_IN_SKETCH)
            width = min(width, _MOST_IN_SKETCH, batch.size)
            rows = rows[: elements // width]
            room -= len(rows)
            batch.held_out, batch.sketched = own, rows.to(batch.like.device)
            columns = torch.randint(batch.size, (width,), generator=generator, device="cpu")
            columns = torch.arange(width, device="cpu") if width == batch.size else columns
            batch.columns = columns.to(batch.like.device)
        self.fitted_on = [batch for batch in batches if not batch.held_out.all()]
        self.sketched = [batch for batch in batches if len(batch.sketched)]

    def loss(self, candidate: Candidate, floor: float) -> float:
        """The geometric mean of the errors, which no few hard samples dominate."""
        errors = [_errors(batch, candidate)[~batch.held_out] for batch in self.fitted_on]
        return torch.cat(errors).clamp_min(floor).log().mean().exp().item()

    def held_out_error(self, candidate: Candidate) -> float:
        """The median, or infinity if any sample overflows."""
        batches = [batch for batch in self.batches if batch.held_out.any()]
        errors = torch.cat([_errors(batch, candidate)[batch.held_out] for batch in batches])
        return errors.median().item() if errors.isfinite().all() else math.inf


def _errors(batch: Batch, candidate: Candidate) -> Tensor:
    """Each sample's root mean square."""
    norms = torch.linalg.vector_norm(batch.deviation(candidate), dim=1).cpu().double()
    return norms.nan_to_num(math.inf, math.inf) / math.sqrt(batch.size)
