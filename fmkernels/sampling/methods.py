"""The solvers by name, each with what the loop needs to know of it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fmkernels.sampling import multistep
from fmkernels.sampling import runge_kutta as rk
from fmkernels.sampling.adaptive import Control, Dopri5
from fmkernels.sampling.stages import Caller, Solver, Stages, Stepper

DEFAULT_STEPS = 50


class Method(NamedTuple):
    """`stepper` solves the ODE. `sde` is the solver for an SDE, if the method has one."""

    stepper: Callable[[Caller, Control, Tensor], Stepper]
    sde: Solver | None = None
    kinds: tuple[str, ...] = ("velocity",)  # the prediction types that it asks for
    is_adaptive: bool = False

    @property
    def default_steps(self) -> int:
        return 1 if self.is_adaptive else DEFAULT_STEPS


def _fixed(solver: Solver) -> Callable[[Caller, Control, Tensor], Stepper]:
    return lambda caller, control, like: Stages(caller, solver)


# The second tableau replaces the first in a step that ends at a pole. It has no stage at the end,
# and loses at most one order, which a single step may.
METHODS = {
    "euler": Method(_fixed(rk.RungeKutta(rk.EULER)), rk.RungeKutta(rk.EULER)),
    "midpoint": Method(_fixed(rk.RungeKutta(rk.MIDPOINT))),
    "heun": Method(_fixed(rk.RungeKutta(rk.HEUN, rk.MIDPOINT)), rk.RungeKutta(rk.HEUN, rk.EULER)),
    "heun3": Method(_fixed(rk.RungeKutta(rk.HEUN3))),
    "rk4": Method(_fixed(rk.RungeKutta(rk.RK4, rk.RALSTON3))),
    "rk38": Method(_fixed(rk.RungeKutta(rk.RK38, rk.RALSTON3))),
    "dpmpp_2m": Method(_fixed(multistep.Multistep(corrects=False)), kinds=multistep.KINDS),
    "unipc": Method(_fixed(multistep.Multistep(corrects=True)), kinds=multistep.KINDS),
    "dopri5": Method(Dopri5, is_adaptive=True),
}
