"""Log-likelihood by the change of variables along the ODE."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels.checks import (
    arithmetic_dtype,
    check_choice,
    check_count,
    check_data,
    check_data_like,
)
from fmkernels.noise import noise_like
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.adaptive import Tolerances
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.grids import Grid, resolve_times
from fmkernels.sampling.methods import METHODS
from fmkernels.sampling.sampler import check_on_path, grad_mode, integrate, steps_between
from fmkernels.sampling.stages import Caller, check_model

_NAMES = tuple(name for name, method in METHODS.items() if method.kinds == ("velocity",))


def log_likelihood(
    model: Callable[[Tensor, Tensor], Tensor],
    x1: Tensor,
    *,
    steps: int | None = None,
    method: str = "midpoint",
    exact: bool = False,
    path: Path = LINEAR,
    predict: str = "velocity",
    times: Sequence[float] | Tensor | None = None,
    grid: Grid | None = None,
    source_log_density: Callable[[Tensor], Tensor] | None = None,
    probes: int = 1,
    seed: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    differentiable: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-5,
    max_steps: int = 1000,
    progress: bool = False,
    callback: Callable[[int, float | Tensor, Tensor], object] | None = None,
) -> Tensor:
    """log p(x1) = log p₀(x0) − ∫ div u dt for each sample, in nats: `[B]`, float32 or float64.

    The model must treat samples independently. `sample` describes the arguments not listed here.

    Args:
        method: Any of `sample`'s but the two multistep ones.
        exact: Take the divergence with one backward pass per element of a sample. Otherwise it is
            Hutchinson's unbiased estimate from `probes` random sign vectors, fixed for the run.
        times: A grid from the data to the source; `steps` and `grid` give `sample`'s, reversed.
        source_log_density: Maps x0 to `[B]`; by default that of the standard normal.
        callback: Called as `callback(step, t, x)` after each step, with a copy of the state.
    """
    check_model("model", model)
    check_data("x1", x1)
    if x1.ndim == 0:
        raise ValueError("x1 needs a batch axis")
    check_choice("method", method, _NAMES)
    check_count("probes", probes)
    size = math.prod(x1.shape[1:])
    with grad_mode(differentiable):
        flat = x1.reshape(len(x1), size).to(arithmetic_dtype(x1.dtype))
        packed = torch.nn.functional.pad(flat, (0, 1))
        field, chosen = Field(packed.dtype, path, predict), METHODS[method]
        caller = _DivergenceCaller(field, packed, model, None)
        grid_times = resolve_times(x1, path, steps, times, grid, None, chosen.default_steps)
        check_on_path(field, grid_times)
        if times is not None:
            _check_direction(path, grid_times[0], grid_times[-1])
        caller.data = x1
        if not exact:
            noise = noise_like(flat.expand(probes, -1, -1), seed=seed, generator=generator)
            caller.probes = torch.ones_like(flat).copysign(noise.materialize())
        stepper = chosen.stepper(caller, Tolerances(rtol, atol, max_steps))

        def observe(step: int, t: float | Tensor, packed: Tensor) -> None:
            assert callback is not None
            callback(step, t, packed[:, :-1].reshape(x1.shape).to(x1.dtype, copy=True))

        grid_times = grid_times[::-1] if times is None else grid_times
        packed = integrate(
            stepper, packed, steps_between(grid_times), progress, callback and observe
        )

        x0, change = packed[:, :-1], packed[:, -1]
        if source_log_density is None:
            return change - 0.5 * (x0.square().sum(1) + size * math.log(2 * math.pi))
        log_density = source_log_density(x0.reshape(x1.shape))
        check_data_like("source_log_density's result", log_density, "the batch", change)
        return change + log_density


def _check_direction(path: Path, first: Any, last: Any) -> None:
    rise = 1.0 if isinstance(first, Tensor) else path.noise_level(last) - path.noise_level(first)
    if not cf.positive(rise):
        raise ValueError(
            f"times must run from the data to the noise of {path}, not from {first} to {last}"
        )


class _DivergenceCaller(Caller):
    """The velocity of rows that hold a flat sample and, last, the integral of the divergence."""

    data: Tensor
    probes: Tensor | None = None

    def __call__(self, state: State, t: Any, guided: bool) -> tuple[Tensor, Sequence[Tensor]]:
        packed, create_graph = state[0], torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            flat = packed[:, :-1].clone()
            if not flat.requires_grad:
                flat.requires_grad_()
            output = self._output(flat, t)
            divergence = self._divergence(output, flat, t, create_graph)
        # A conversion a y + b x has divergence a div y + b n, so n takes the place of x.
        y = torch.cat([output, divergence[:, None]], dim=1)
        if not self.field.uses_schedule:
            return packed, [y]
        return torch.nn.functional.pad(packed[:, :-1], (0, 1), value=flat.shape[1]), [y]

    def _output(self, flat: Tensor, t: Tensor) -> Tensor:
        x = flat.reshape(self.data.shape).to(self.data.dtype)
        _, (output,) = super().__call__((x, x), t.clone(), False)
        check_data_like("the model's output", output, "x1", self.data)
        return output.reshape(flat.shape).to(flat.dtype)

    def _divergence(self, output: Tensor, flat: Tensor, t: Tensor, create_graph: bool) -> Tensor:
        total = flat.new_zeros(len(flat))
        for index in range(flat.shape[1] if self.probes is None else len(self.probes)):
            if self.probes is None:
                probe = torch.zeros_like(flat)
                probe[:, index] = 1
            else:
                probe = self.probes[index].clone()
            row = None
            if output.requires_grad:
                (row,) = torch.autograd.grad(
                    output,
                    flat,
                    probe,
                    retain_graph=True,
                    create_graph=create_graph,
                    allow_unused=True,
                )
            if row is None:
                # The first copy guards against a model that reuses its output buffer.
                if torch.equal(output.clone(), self._output(flat + 1, t)):
                    return total
                raise RuntimeError("the model's output depends on x, but has no gradient for it")
            total = total + (row * probe).sum(1)
        return total if self.probes is None else total / len(self.probes)
