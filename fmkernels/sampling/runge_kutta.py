"""Explicit Runge-Kutta methods on a fixed grid, for the ODE and for the SDE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._runtime.recorder import constant_type
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.poles import step_variance
from fmkernels.sampling.stages import Memory, Step


@dataclass(frozen=True, eq=False)
class Tableau:
    """Row i weighs the slopes up to the i-th, and gives the next stage or, last, the result.

    Rows past that one are further sums for the caller.
    """

    nodes: Sequence[Coefficient]
    rows: Sequence[Sequence[Coefficient]]

    def users(self, stage: int) -> list[int]:
        """The rows after the stage's own that weigh its slope."""
        rows = self.rows
        return [row for row in range(stage + 1, len(rows)) if not cf.is_zero(rows[row][stage])]

    def unless(self, flag: Coefficient, other: Tableau) -> Tableau:
        """This tableau, or `other`, which has no more stages, where the flag is set."""
        if not isinstance(flag, Affine):
            return other if flag else self
        # Stages that `other` lacks get no weight, and are run in the middle, far from any pole.
        spare = [0.0] * (len(self.nodes) - len(other.nodes))
        idle = [[0.0] * (len(other.nodes) + k) for k in range(len(spare))]
        theirs = [
            [*other.nodes, *[0.5] * len(spare)],
            *other.rows[:-1],
            *idle,
            [*other.rows[-1], *spare],
        ]
        nodes, *rows = [
            [cf.select(flag, b, a) for a, b in zip(mine, padded)]
            for mine, padded in zip([self.nodes, *self.rows], theirs)
        ]
        return Tableau(nodes, rows)


EULER = Tableau([0.0], [[1.0]])
MIDPOINT = Tableau([0.0, 0.5], [[0.5], [0.0, 1.0]])
HEUN = Tableau([0.0, 1.0], [[1.0], [0.5, 0.5]])
RALSTON3 = Tableau([0.0, 0.5, 0.75], [[0.5], [0.0, 0.75], [2 / 9, 1 / 3, 4 / 9]])
HEUN3 = Tableau([0.0, 1 / 3, 2 / 3], [[1 / 3], [0.0, 2 / 3], [1 / 4, 0.0, 3 / 4]])
RK38 = Tableau(
    [0.0, 1 / 3, 2 / 3, 1.0],
    [[1 / 3], [-1 / 3, 1.0], [1.0, -1.0, 1.0], [1 / 8, 3 / 8, 3 / 8, 1 / 8]],
)
RK4 = Tableau(
    [0.0, 0.5, 0.5, 1.0], [[0.5], [0.0, 0.5], [0.0, 0.0, 1.0], [1 / 6, 1 / 3, 1 / 3, 1 / 6]]
)


@constant_type
@dataclass(frozen=True, eq=False)
class RungeKutta:
    """Within a step, its memory is the step's first state and what each stage so far has saved."""

    tableau: Tableau
    at_pole: Tableau | None = None  # for a step that ends at one
    at_pole_with_noise: Tableau | None = None

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return stage_time(self._tableau(field, step, x), step, max(len(memory) - 1, 0))

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State, Memory, bool]:
        tableau, (start, end) = self._tableau(field, step, x), step.times()
        first_state, *saved = memory or (x,)
        size, stage, stages = end - start, len(saved), len(tableau.nodes)
        kick: Form = ()
        if field.diffusion is None:
            slope = field.slope(prediction, first_state if stage else None)
        else:
            times = [stage_time(tableau, step, k) for k in range(stages)]
            variances = [
                step_variance(field, t, size, x, prediction.schedule if k == stage else None)
                for k, t in enumerate(times)
            ]
            slope = field.drift(prediction, variances[stage], size)
            mean = sum(weight * part for weight, part in zip(tableau.rows[-1], variances))
            kick = step.kick(cf.floored_sqrt(mean * cf.absolute(size)))
        sums = Sums(tableau, first_state, size, kick, saved, field.origin(first_state))
        if stage == stages - 1:
            # A half-precision model never sees the exact state. Samples that rest keep theirs.
            is_private = first_state.dtype is not field.dtype and step.moving is None
            spent = first_state if is_private else None
            for earlier in saved:
                spent = spent if earlier is None else earlier
            state = field.write(first_state, sums.row(stage, slope), not step.last, spent=spent)[0]
            return state, (), True
        state, saved = sums.write(field, slope, field.uses_schedule, spends=True)
        return state, (first_state, *saved), False

    def _tableau(self, field: Field, step: Step, x: Tensor) -> Tableau:
        if self.at_pole is None:
            return self.tableau
        at_pole = self.at_pole
        if self.at_pole_with_noise is not None:
            at_pole = at_pole.unless(field.is_noisy(x), self.at_pole_with_noise)
        return self.tableau.unless(step.poles()[1], at_pole)


def stage_time(tableau: Tableau, step: Step, stage: int) -> Coefficient:
    if stage == 0:
        return off_pole(step)
    (start, end), node = step.times(), tableau.nodes[stage]
    return (1.0 - node) * start + node * end


def off_pole(step: Step) -> Coefficient:
    """When to call the model for a step's start: at a pole, half a step in.

    Any nearer, and the conversion would magnify the model's error by more than later steps do.
    """
    (start, end), pole = step.times(), step.poles()[0]
    return start if cf.is_zero(pole) else start + pole * (end - start) * 0.5


@dataclass
class Sums:
    """A tableau's rows over the slopes so far. There is one pass per stage.

    The model may overwrite its output, so a pass saves what later rows need of its slope: the
    running sum if there is one such row, and otherwise the slope.
    """

    tableau: Tableau
    x: Tensor
    size: Coefficient
    kick: Form  # an SDE's noise over the step
    saved: Sequence[Tensor | None]  # by stage
    origin: Form | None = None  # by default x

    def row(self, row: int, slope: Form = ()) -> Form:
        """With `slope` as that of the next stage."""
        tableau, stages = self.tableau, len(self.tableau.nodes)
        form: Form = ()
        if row < stages:
            share = tableau.nodes[row + 1] if row + 1 < stages else 1.0
            form = cf.plus(
                [(1.0, self.x)] if self.origin is None else self.origin, share, self.kick
            )
        for stage, saved in enumerate(self.saved):
            users = tableau.users(stage)
            if users == [row]:
                form = [(1.0, saved)]
            elif row in users or row == stage:
                form = cf.plus(form, self.size * tableau.rows[row][stage], [(1.0, saved)])
        if not slope:
            return form
        # The small terms come first, so that they are rounded to the state's size only once.
        return cf.plus(
            cf.plus((), self.size * tableau.rows[row][len(self.saved)], slope), 1.0, form
        )

    def write(
        self, field: Field, slope: Form, exact: bool, spends: bool = False
    ) -> tuple[State, list[Tensor | None]]:
        """The next stage's state, and what is saved from then on.

        A running sum takes the place of the one before it, and if it `spends` that, its memory too.
        """
        stage = len(self.saved)
        users = self.tableau.users(stage)
        wanted = self.row(users[0], slope) if len(users) == 1 else slope if users else None
        kept, spent = list(self.saved), None
        for k, saved in enumerate(self.saved):
            if len(users) == 1 and self.tableau.users(k) == users and saved is not None:
                kept[k], spent = None, saved if spends else None
        state, new, _ = field.write(self.x, self.row(stage, slope), exact, wanted, spent=spent)
        return state, [*kept, new]
