"""The geodesic path, and the solver that steps in the embedding space and projects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.program import aligned
from fmkernels.checks import check_choice, check_data
from fmkernels.integrations._shared import broadcast, promoted
from fmkernels.integrations.flow_matching.manifolds import Adapted, as_ours
from fmkernels.integrations.flow_matching.paths import PathSample, ProbPath
from fmkernels.integrations.flow_matching.schedulers import path_of
from fmkernels.integrations.flow_matching.solver import FORWARDS, Solver, States, even_steps
from fmkernels.paths import LINEAR, as_time
from fmkernels.sampling import runge_kutta as rk
from fmkernels.sampling.grids import checked_times
from fmkernels.sampling.loop import integrate, steps_between
from fmkernels.sampling.on_manifold import EmbeddedField
from fmkernels.sampling.stages import Caller, OdeintModel, Stages
from fmkernels.training.geodesics import on_geodesic
from fmkernels.training.path_point import PathInputs

_SOLVERS = {
    "euler": rk.RungeKutta(rk.EULER),
    "midpoint": rk.RungeKutta(rk.MIDPOINT),
    "rk4": rk.RungeKutta(rk.RK38),
}


class GeodesicProbPath(ProbPath):
    """x_t = exp(x_0, α log(x_0, x_1)). The sample's `t` has the shape `[B, ..., 1]`."""

    def __init__(self, scheduler: Any, manifold: Any) -> None:
        self.scheduler, self.manifold = scheduler, manifold

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> PathSample:
        self.assert_sample_shape(x_0, x_1, t)
        manifold, path = as_ours(self.manifold), path_of(self.scheduler)
        start, end = broadcast(x_0, x_1)
        times = aligned(t, x_1.ndim).expand(*x_1.shape[:-1], 1).clone()
        if not isinstance(manifold, Adapted):
            inputs = PathInputs(start, end, t, path, None)
            return PathSample(
                x_1, x_0, times, *on_geodesic(manifold, inputs, promoted(end, start, t), True)
            )
        # The original asks nothing of a manifold here but its two maps.
        s, velocity = path.schedule(as_time(path, times, end)), manifold.log(start, end)
        x_t, dx_t = torch.func.jvp(
            lambda u: manifold.exp(start, u),
            (cf.value_of(s.alpha) * velocity,),
            (cf.value_of(s.alpha_dot) * velocity,),
        )[:2]
        return PathSample(x_1, x_0, times, x_t, dx_t)


class RiemannianODESolver(Solver):
    """Integrates `velocity_model(x=x, t=t, **model_extras)`, where `t` is a scalar tensor."""

    def __init__(self, manifold: Any, velocity_model: Callable[..., Tensor]) -> None:
        super().__init__()
        self.manifold, self.velocity_model = manifold, velocity_model

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        projx: bool = True,
        proju: bool = True,
        method: str = "euler",
        time_grid: Tensor = FORWARDS,
        return_intermediates: bool = False,
        verbose: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> Tensor:
        """From the least time of `time_grid` to the greatest: the last state, or those at all."""
        check_data("x_init", x_init)
        check_choice("method", method, tuple(_SOLVERS))
        time_grid, geometry = time_grid.detach().sort().values, as_ours(self.manifold)
        times = time_grid.tolist() if step_size is None else even_steps(time_grid, step_size)
        steps = steps_between(checked_times(times, "time_grid"), None)
        if not (projx and proju):  # states are then off the manifold, where the kernels refuse them
            geometry = Adapted(self.manifold, projx, proju)

        def between(x: Tensor, y: Tensor, share: float) -> Tensor:
            x, y = (x, y) if projx else (self.manifold.projx(x), self.manifold.projx(y))
            return geometry.exp(x, share * geometry.log(x, y))

        velocity = self.velocity_model
        model = OdeintModel(lambda x, t: broadcast(velocity(x=x, t=t, **model_extras), x)[0])
        field = EmbeddedField(geometry, x_init.dtype, LINEAR, "velocity", None)
        stages = Stages(Caller(field, x_init, model, None), _SOLVERS[method])
        states = States(x_init, time_grid, between) if return_intermediates else None
        with torch.set_grad_enabled(enable_grad):
            exact = x_init.to(field.exact_dtype)
            result = integrate(stages, x_init, steps, verbose, states, exact=exact)
            return result if states is None else torch.stack(states.found)
