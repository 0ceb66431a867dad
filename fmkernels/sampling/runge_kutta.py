"""Explicit Runge-Kutta methods on a fixed grid, for the ODE and for the SDE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fmkernels import coefficients as cf
from fmkernels.noise import Noise
from fmkernels.ops import Affine, Coefficient, Form
from fmkernels.sampling.field import Field, State


@dataclass(frozen=True)
class Tableau:
    """Row i weighs the slopes up to the i-th, and gives the next stage or, last, the result.

    Rows past that one are further sums for the caller.
    """

    nodes: Sequence[Coefficient]
    rows: Sequence[Sequence[Coefficient]]

    def unless(self, flag: Coefficient, other: Tableau) -> Tableau:
        """This tableau, or `other`, which has no more stages, where the flag is set."""
        if not isinstance(flag, Affine):
            return other if flag else self
        # Stages that `other` lacks are run at the start of the step, and get no weight.
        spare = [0.0] * (len(self.nodes) - len(other.nodes))
        idle = [[0.0] * (len(other.nodes) + k) for k in range(len(spare))]
        theirs = [[*other.nodes, *spare], *other.rows[:-1], *idle, [*other.rows[-1], *spare]]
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

# Each method, and what replaces it in a step that ends at a pole. That one has no stage at the end,
# and loses at most one order, which a single step may.
ODE_METHODS = {
    "euler": (EULER, EULER),
    "midpoint": (MIDPOINT, MIDPOINT),
    "heun": (HEUN, MIDPOINT),
    "heun3": (HEUN3, HEUN3),
    "rk4": (RK4, RALSTON3),
    "rk38": (RK38, RALSTON3),
}
SDE_METHODS = {"euler": (EULER, EULER), "heun": (HEUN, EULER)}


class RungeKutta:
    def __init__(self, field: Field, method: str, noise: Noise | None, denoise_last: bool) -> None:
        self.field, self.noise, self.denoise_last = field, noise, denoise_last
        self.tableau, self.at_pole = (ODE_METHODS if noise is None else SDE_METHODS)[method]

    def step(
        self, state: State, start: Coefficient, end: Coefficient, first: bool, last: bool
    ) -> State:
        field, tableau = self.field, self.tableau
        if last and self.at_pole is not tableau:
            tableau = tableau.unless(field.pole(end), self.at_pole)
        step = end - start
        times = stage_times(tableau, start, end)
        if first:
            times[0] = off_pole(field, start, step)
        kick: Form = ()
        variances: Sequence[Coefficient] = ()
        if self.noise is not None:
            variances = [field.variance(t) for t in times]
            mean = sum(weight * variance for weight, variance in zip(tableau.rows[-1], variances))
            if not (last and self.denoise_last):
                kick = [(cf.floored_sqrt(mean * cf.absolute(step)), self.noise)]
            self.noise = self.noise.following()
        return run_stages(field, tableau, state, times, step, None, kick, variances, not last)[0]


def stage_times(tableau: Tableau, start: Coefficient, end: Coefficient) -> list[Coefficient]:
    return [start, *[(1.0 - node) * start + node * end for node in tableau.nodes[1:]]]


def off_pole(field: Field, start: Coefficient, step: Coefficient) -> Coefficient:
    """When to call the model for a step's start: at a pole, half a step in.

    Any nearer, and the conversion would magnify the model's error by more than later steps do.
    """
    return start + field.pole(start) * step * 0.5


def run_stages(
    field: Field,
    tableau: Tableau,
    state: State,
    times: Sequence[Coefficient],
    step: Coefficient,
    first_slope: Form | None = None,
    kick: Form = (),
    variances: Sequence[Coefficient] = (),
    exact: bool = True,
) -> tuple[State, Sequence[Form]]:
    """The state after one step, and the tableau's further sums. There is one pass per stage.

    `kick` is an SDE's noise over the step, and `variances` its σ² at each stage. `exact` says
    whether the result is needed at full precision.
    """
    x, rows, stages = state.exact, tableau.rows, len(times)
    sums: list[Form] = [((1.0, x),)] * stages + [()] * (len(rows) - stages)
    if kick:
        sums = [cf.plus(form, node, kick) for form, node in zip(sums, [*tableau.nodes[1:], 1.0])]
    for stage, t in enumerate(times):
        if stage == 0 and first_slope is not None:
            slope, borrowed = first_slope, False
        else:
            prediction, borrowed = field(state, t), True
            slope = (
                field.drift(prediction, variances[stage], step)
                if variances
                else prediction.to("velocity")
            )
        form = cf.plus(sums[stage], step * rows[stage][stage], slope)
        users = [row for row in range(stage + 1, len(rows)) if not cf.is_zero(rows[row][stage])]
        needs_exact = exact if stage == stages - 1 else field.uses_schedule

        # The model may overwrite its output, so this pass saves what later rows need of it: the
        # running sum if there is one such row, and otherwise the slope.
        if borrowed and len(users) == 1:
            running = cf.plus(sums[users[0]], step * rows[users[0]][stage], slope)
            state, saved = field.write(x, form, running, needs_exact)
            sums[users[0]] = ((1.0, saved),)
        else:
            state, saved = field.write(x, form, slope if borrowed and users else None, needs_exact)
            for row in users:
                own = ((1.0, saved),) if borrowed else slope
                sums[row] = cf.plus(sums[row], step * rows[row][stage], own)
    return state, sums[stages:]
