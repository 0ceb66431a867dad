"""Log-likelihood by the change of variables along the ODE."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.torch_private import is_func_active
from fmkernels.checks import check_choice, check_count, check_data, check_data_like
from fmkernels.manifolds import Manifold
from fmkernels.noise import Seed, noise_like
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.adaptive import Control
from fmkernels.sampling.field import Field, State
from fmkernels.sampling.grids import Grid, check_on_path, resolve_times
from fmkernels.sampling.loop import grad_mode, integrate, steps_between
from fmkernels.sampling.methods import METHODS
from fmkernels.sampling.on_manifold import check_on_manifold, settled
from fmkernels.sampling.poles import pole_flags
from fmkernels.sampling.stages import Caller, OdeintModel, check_model

_FEWEST_FOR_SPREAD = 8
_NAMES = tuple(name for name, method in METHODS.items() if method.kinds == ("velocity",))


def log_likelihood(
    model: Callable[[Tensor, Tensor], Tensor],
    x1: Tensor,
    *,
    steps: int | None = None,
    method: str | None = None,
    exact: bool = False,
    path: Path = LINEAR,
    predict: str = "velocity",
    times: Sequence[float] | Tensor | None = None,
    grid: Grid | None = None,
    source_log_density: Callable[[Tensor], Tensor] | None = None,
    probes: int = 1,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
    differentiable: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-5,
    max_steps: int = 1000,
    progress: bool = False,
    callback: Callable[[int, float | Tensor, Tensor], object] | None = None,
    manifold: Manifold | None = None,
) -> Tensor:
    """log p(x1) = log p₀(x0) − ∫ div u dt for each sample, in nats: `[B]`, float32 or float64.

    The model must treat samples independently. `sample` describes the arguments not listed here.

    Args:
        method: Any of `sample`'s but the two multistep ones. By default it is "dopri5", or
            "midpoint" if `steps`, `times` or `grid` is given.
        rtol, atol: "dopri5" also holds the log-density to these, per element of a sample.
        exact: Take the divergence with one backward pass per element of a sample. Otherwise it is
            Hutchinson's unbiased estimate from `probes` random sign vectors, fixed for the run.
        times: A grid from the data to the source; `steps` and `grid` give `sample`'s, reversed.
        source_log_density: Maps x0 to `[B]`; by default that of the path's own noise, which is
            the standard normal on most paths.
        callback: Called as `callback(step, t, x)` after each step, with a copy of the state.
        manifold: The density is then per unit of its volume, and by default the source is uniform.
    """
    check_model("model", model)
    check_data("x1", x1)
    if x1.ndim == 0:
        raise ValueError("x1 needs a batch axis")
    if method is None:
        method = "dopri5" if steps is None and times is None and grid is None else "midpoint"
    check_choice("method", method, _NAMES)
    check_count("probes", probes)
    size, dtype = math.prod(x1.shape[1:]), arithmetic_dtype(x1.dtype)
    if manifold is not None:
        check_on_manifold(manifold, "x1", x1, path, predict)
        source_log_density = source_log_density or _uniform_law(manifold, x1)

    def points_of(packed: Tensor) -> Tensor:
        x = packed[:, :-1].reshape(x1.shape)
        return x if manifold is None else manifold.project(x)

    with grad_mode(differentiable):
        start = x1.to(dtype) if manifold is None else settled(manifold, "x1", x1, dtype)
        flat = start.reshape(len(x1), size)
        packed = torch.nn.functional.pad(flat, (0, 1))
        field, chosen = Field(packed.dtype, path, predict), METHODS[method]
        caller = (_DivergenceCaller if manifold is None else _OnManifold)(
            field, packed, model, None
        )
        grid_times = resolve_times(x1, path, steps, times, grid, None, chosen.default_steps)
        check_on_path(field, grid_times)
        if times is not None:
            _check_direction(path, grid_times[0], grid_times[-1])
        caller.data, caller.manifold = x1, manifold
        if not exact:
            drawn = noise_like(flat, seed=seed, generator=generator)
            normals = [drawn.following(k * drawn.extent).materialize() for k in range(probes)]
            caller.probes = torch.ones_like(flat).copysign(torch.stack(normals))
        grid_times = grid_times[::-1] if times is None else grid_times
        norm = None if isinstance(model, OdeintModel) else partial(_error_norm, rtol, atol)
        control = Control(rtol, atol, max_steps, None, grid_times[-1], False, norm)
        stepper = chosen.stepper(caller, control, packed)
        run = steps_between(
            grid_times, None if chosen.is_adaptive else pole_flags(field, grid_times, packed)
        )

        def observe(step: int, t: float | Tensor, packed: Tensor) -> None:
            assert callback is not None
            callback(step, t, points_of(packed).to(x1.dtype, copy=True))

        packed = integrate(stepper, packed, run, progress, callback and observe)

        x0, change = packed[:, :-1], packed[:, -1]
        if source_log_density is None:
            # Whatever a path leaves of the data at its noise end counts as of unit variance.
            s = field.schedule(path.noise_level(1.0), packed)
            variance = s.alpha * s.alpha + s.beta * s.beta + s.gamma * s.gamma
            constant = cf.value_of(size * cf.log(2 * math.pi * variance))
            return change - 0.5 * (x0.square().sum(1) / cf.value_of(variance) + constant)
        log_density = source_log_density(points_of(packed))
        check_data_like("source_log_density's result", log_density, "the batch", change)
        return change + log_density


def _uniform_law(manifold: Manifold, x1: Tensor) -> Callable[[Tensor], Tensor]:
    volume = manifold.log_volume(x1) * math.prod(x1.shape[1 : -manifold.point_axes])
    return lambda x0: x0.new_full(x0.shape[:1], -volume)


def _error_norm(rtol: float, atol: float, error: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The worst sample's error over the tolerance, in its state or in its log-density.

    The divergence's error counts alone, not as one element among thousands. An error in x moves the
    log-density too, by its product with the score, for which that of the normal law of x's own
    spread stands in: so data on a small scale is held to a tolerance on that scale.
    """
    if error.shape[1] == 1 or not len(error):
        return error.new_zeros(())
    x, x_error = after[:, :-1], error[:, :-1]
    scaled = x_error / (atol + rtol * torch.maximum(before[:, :-1].abs(), x.abs()) + 1e-30)
    centred = x - x.mean(1, keepdim=True) if x.shape[1] >= _FEWEST_FOR_SPREAD else 0 * x
    moved = (x_error * centred).sum(1) / (centred.square().mean(1) + atol**2 + 1e-30)
    nats = (error[:, -1].abs() + moved.abs()) / (atol + rtol * x.shape[1])
    return torch.maximum(scaled.square().mean(1).sqrt(), nats).max()


def _check_direction(path: Path, first: Any, last: Any) -> None:
    rise = 1.0 if isinstance(first, Tensor) else path.noise_level(last) - path.noise_level(first)
    if not cf.positive(rise):
        raise ValueError(
            f"times must run from the data to the noise of {path}, not from {first} to {last}"
        )


class _DivergenceCaller(Caller):
    """The velocity of rows that hold a flat sample and, last, the integral of the divergence."""

    data: Tensor
    manifold: Any
    probes: Tensor | None = None

    def __call__(self, state: State, t: Any, guided: bool) -> tuple[Tensor, Sequence[Tensor]]:
        packed, create_graph = state[0], torch.is_grad_enabled()
        if is_func_active():
            flat = packed[:, :-1].clone()
            output, pull_back = torch.func.vjp(lambda flat: self._output(flat, t), flat)[:2]
            divergence = self._trace(flat, lambda probe: pull_back(probe)[0])
        else:
            with torch.inference_mode(False), torch.enable_grad():
                flat = packed[:, :-1].clone()
                if not flat.requires_grad:
                    flat.requires_grad_()
                output = self._output(flat, t)
                row = partial(self._row, output, flat, t, create_graph)
                divergence = self._trace(flat, row)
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

    def _trace(self, flat: Tensor, row: Callable[[Tensor], Tensor | None]) -> Tensor:
        """Of the Jacobian, whose product with a probe `row` gives, or None if it is zero."""
        total = flat.new_zeros(len(flat))
        for index in range(flat.shape[1] if self.probes is None else len(self.probes)):
            if self.probes is None:
                probe = torch.zeros_like(flat)
                probe[:, index] = 1
            else:
                probe = self.probes[index].clone()
            product = row(probe)
            if product is None:
                return total
            total = total + (product * probe).sum(1)
        return total if self.probes is None else total / len(self.probes)

    def _row(
        self, output: Tensor, flat: Tensor, t: Tensor, create_graph: bool, probe: Tensor
    ) -> Tensor | None:
        row = None
        if output.requires_grad:
            (row,) = torch.autograd.grad(
                output, flat, probe, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        # The first copy guards against a model that reuses its output buffer.
        if row is None and not torch.equal(output.clone(), self._output(flat + 1, t)):
            raise RuntimeError("the model's output depends on x, but has no gradient for it")
        return row


class _OnManifold(_DivergenceCaller):
    """Its output changes along tangents alone, and only by tangents. So the trace of its Jacobian
    is the divergence on the manifold.
    """

    def __call__(self, state: State, t: Any, guided: bool) -> tuple[Tensor, Sequence[Tensor]]:
        self.entries = state[0][:, :-1]
        return super().__call__(state, t, guided)

    def _output(self, flat: Tensor, t: Tensor) -> Tensor:
        manifold, shape = self.manifold, self.data.shape
        point = manifold.project(self.entries.reshape(shape).clone())
        # Zero, but it carries the derivative.
        change = manifold._tangent_of_change(point, (flat - self.entries).reshape(shape))
        x = point + manifold._embedded(point, change)
        given = x.to(self.data.dtype, copy=True)
        _, (output,) = Caller.__call__(self, (given, given), t.clone(), False)
        predicts_data = self.field.predict == "data"
        like = x if predicts_data else manifold._tangent_like(x)
        check_data_like("the model's output", output, "its target", like)
        tangent = (
            manifold._toward(x, output, 1.0) if predicts_data else manifold._tangent_part(x, output)
        )
        result = manifold._embedded(point, manifold._tangent_part(point, tangent)).reshape(
            flat.shape
        )
        return flat + result if predicts_data else result.to(flat.dtype)
