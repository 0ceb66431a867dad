"""`ODESolver`, on the grids that torchdiffeq would choose."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fmkernels as fm
from fmkernels.checks import check_choice, check_number
from fmkernels.integrations._shared import broadcast
from fmkernels.sampling.stages import OdeintModel

# torchdiffeq's names, and ours.
_METHODS = {
    "euler": "euler",
    "midpoint": "midpoint",
    "heun2": "heun",
    "heun3": "heun3",
    "rk4": "rk38",
    # Another adaptive method promises no more than the tolerance, and Adams' no more than order 4.
    **dict.fromkeys(["dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"], "dopri5"),
    "scipy_solver": "dopri5",
    **dict.fromkeys(["explicit_adams", "implicit_adams", "fixed_adams"], "rk38"),
}
FORWARDS, _BACKWARDS = torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0])
_MOST_ADAPTIVE_STEPS = 100_000


class Solver(ABC, nn.Module):
    @abstractmethod
    def sample(self, *arguments: Any, **options: Any) -> Tensor: ...


class ODESolver(Solver):
    """Integrates `velocity_model(x=x, t=t, **model_extras)`, where `t` is a scalar tensor."""

    def __init__(self, velocity_model: Callable[..., Tensor]) -> None:
        super().__init__()
        self.velocity_model = velocity_model

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        method: str = "euler",
        atol: float = 1e-5,
        rtol: float = 1e-5,
        time_grid: Tensor = FORWARDS,
        return_intermediates: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> Tensor:
        """The state at the end of `time_grid`, or with `return_intermediates` at all its times."""
        if isinstance(time_grid, Tensor) and time_grid.shape == (1,):
            return x_init[None].clone() if return_intermediates else x_init.clone()
        options = _options(step_size, method, atol, rtol, time_grid, enable_grad)
        states = States(x_init, time_grid) if return_intermediates else None
        with torch.set_grad_enabled(enable_grad):
            result = fm.sample(self._model(model_extras), x_init, callback=states, **options)
            return result if states is None else torch.stack(states.found)

    def compute_likelihood(
        self,
        x_1: Tensor,
        log_p0: Callable[[Tensor], Tensor],
        step_size: float | None,
        method: str = "euler",
        atol: float = 1e-5,
        rtol: float = 1e-5,
        time_grid: Tensor = _BACKWARDS,
        return_intermediates: bool = False,
        exact_divergence: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> tuple[Tensor, Tensor]:
        """The source point, or the states at all of `time_grid`, and the log-density of `x_1`."""
        options = _options(step_size, method, atol, rtol, time_grid, enable_grad)
        if time_grid[0] != 1 or time_grid[-1] != 0:
            raise ValueError(f"time_grid must run from 1 to 0, got {time_grid.tolist()}")
        states = States(x_1, time_grid if return_intermediates else _BACKWARDS)
        with torch.set_grad_enabled(enable_grad):
            change = fm.log_likelihood(
                self._model(model_extras),
                x_1,
                exact=exact_divergence,
                source_log_density=lambda x: x.new_zeros(len(x)),
                callback=states,
                **options,
            )
            found = torch.stack(states.found) if return_intermediates else states.found[-1]
        return found, log_p0(states.found[-1]) + change

    def _model(self, extras: dict[str, Any]) -> OdeintModel:
        model = self.velocity_model
        return OdeintModel(lambda x, t: broadcast(model(x=x, t=t, **extras), x)[0])


def _options(
    step_size: float | None,
    method: str,
    atol: float,
    rtol: float,
    time_grid: Tensor,
    enable_grad: bool,
) -> dict[str, Any]:
    method = method or "dopri5"
    check_choice("method", method, tuple(_METHODS))
    if not isinstance(time_grid, Tensor) or time_grid.ndim != 1 or len(time_grid) < 2:
        raise ValueError("time_grid must be a flat tensor of at least two times")
    learned = enable_grad and time_grid.requires_grad
    times: Any = time_grid if learned else time_grid.detach().cpu()
    if step_size is not None and _METHODS[method] != "dopri5":
        times = even_steps(time_grid, step_size)
        if learned:  # all but the last time move with the first
            first = time_grid[0]
            times = torch.cat(
                [first + (time_grid.new_tensor(times[:-1]) - times[0]), time_grid[-1:]]
            )
    return {
        "times": times,
        "method": _METHODS[method],
        "atol": atol,
        "rtol": rtol,
        "max_steps": _MOST_ADAPTIVE_STEPS,
        "differentiable": enable_grad,
    }


def even_steps(time_grid: Tensor, step_size: Any) -> list[float]:
    """From the first time to the last, with a shorter step at the end where one is left."""
    step_size = step_size.item() if isinstance(step_size, Tensor) else step_size
    check_number("step_size", step_size, above=0)
    start, *_, end = wanted = time_grid.tolist()
    if wanted != sorted(set(wanted), reverse=end < start):
        raise ValueError("time_grid must be strictly rising or falling")
    steps = abs(end - start) / step_size
    count = max(math.ceil(steps * (1 - 1e-6)), 1)  # a remainder within rounding is no step
    return [start + math.copysign(step_size, end - start) * k for k in range(count)] + [end]


class States:
    """A callback that keeps the states at the wanted times: between two steps, on a geodesic."""

    def __init__(self, x: Tensor, times: Tensor, between: Any = fm.interpolate) -> None:
        self.between = between
        grid: list[Any] = list(times.unbind()) if times.requires_grad else times.tolist()
        self.time, self.wanted = grid[0], grid[1:]
        self.state, self.found = x, [x]

    def __call__(self, step: int, t: Any, x: Tensor) -> None:
        time = t.item() if isinstance(t, Tensor) and not t.requires_grad else t
        while self.wanted and (share := (self.wanted[0] - self.time) / (time - self.time)) <= 1:
            on_step = not isinstance(share, Tensor) and share == 1
            self.found.append(x if on_step else self.between(self.state, x, share))
            del self.wanted[0]
        self.time, self.state = time, x
