"""The solvers by name, each with what the loop needs to know of it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fmkernels.sampling import multistep
from fmkernels.sampling import runge_kutta as rk
from fmkernels.sampling.adaptive import Control, Dopri5
from fmkernels.sampling.flow_map import FlowMap
from fmkernels.sampling.stages import Caller, Solver, Stages, Stepper


class Method(NamedTuple):
    """`stepper` solves the ODE. `sde` is the solver for an SDE, if the method has one."""

    stepper: Callable[[Caller, Control, Tensor], Stepper]
    sde: Solver | None = None
    kinds: tuple[str, ...] = ("velocity",)  # the prediction types that it asks for
    is_adaptive: bool = False
    calls: int = 1  # of the model in a step
    default_steps: int = 50


def fixed(solver: Solver) -> Callable[[Caller, Control, Tensor], Stepper]:
    return lambda caller, control, like: Stages(caller, solver)


def _runge_kutta(*tableaus: rk.Tableau, takes_noise: bool = False) -> Method:
    solver = rk.RungeKutta(*tableaus)
    return Method(fixed(solver), solver if takes_noise else None, calls=len(tableaus[0].nodes))


UNIPC = multistep.Multistep(corrects=True)

# The second tableau replaces the first in a step that ends at a pole. It has no stage at the end,
# and loses at most one order, which a single step may. A third is for such a step of an SDE.
METHODS = {
    "euler": _runge_kutta(rk.EULER, takes_noise=True),
    "midpoint": _runge_kutta(rk.MIDPOINT),
    "heun": _runge_kutta(rk.HEUN, rk.MIDPOINT, rk.EULER, takes_noise=True),
    "heun3": _runge_kutta(rk.HEUN3),
    "rk4": _runge_kutta(rk.RK4, rk.RALSTON3),
    "rk38": _runge_kutta(rk.RK38, rk.RALSTON3),
    "dpmpp_2m": Method(fixed(multistep.Multistep(corrects=False)), kinds=multistep.KINDS),
    "unipc": Method(fixed(UNIPC), kinds=multistep.KINDS),
    "dopri5": Method(Dopri5, is_adaptive=True, default_steps=1),
}
# It takes another kind of model, and solves no equation.
FLOW_MAP = Method(FlowMap, default_steps=1)
