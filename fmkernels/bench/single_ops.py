"""Each public op alone, and with its backward pass."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import fmkernels as fm
from fmkernels._runtime.torch_private import tree_leaves
from fmkernels.bench.workload import (
    OURS,
    Case,
    Run,
    Workload,
    compiled,
    four_ways,
    in_float64,
    per_sample,
)


@dataclass(frozen=True)
class Op:
    # One letter per input: x is data, t a time per sample, T one per token, m a mask of tokens.
    inputs: str
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    writes: int = 1  # tensors of the data's size
    draws: bool = False  # then `eager` takes the noise last, and `ours` a seed


def _interpolate(x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    return torch.lerp(x0, x1, per_sample(t, x1))


def _guided_euler(v: Tensor, u: Tensor, x: Tensor) -> Tensor:
    return torch.add(x, v, alpha=0.3).add_(u, alpha=-0.2)


def _masked_loss(pred: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    error = mse_loss(pred, target, reduction="none") * per_sample(mask, pred)
    total = error.sum(dtype=torch.promote_types(pred.dtype, torch.float32))
    return total / (mask.sum().clamp_min(1) * (pred.numel() // mask.numel()))


def _rescaled(cond: Tensor, uncond: Tensor) -> Tensor:
    guided, axes = torch.lerp(uncond, cond, 3.0), list(range(1, cond.ndim))
    return guided.mul(0.3 + 0.7 * cond.std(axes, keepdim=True) / guided.std(axes, keepdim=True))


def _projection(of: Tensor, onto: Tensor) -> Tensor:
    axes = list(range(1, of.ndim))
    return (of * onto).mean(axes, keepdim=True) / onto.square().mean(axes, keepdim=True)


def _zero_star(cond: Tensor, uncond: Tensor) -> Tensor:
    return torch.addcmul(3 * cond, uncond, _projection(cond, uncond), value=-2)


def _projected(cond: Tensor, uncond: Tensor) -> Tensor:
    difference = cond - uncond
    return (cond * (1 - 2 * _projection(difference, cond))).add_(difference, alpha=2)


def _guided_by(rule: fm.Guidance) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda cond, uncond: fm.guide(fm.Guided(cond=cond, uncond=uncond), cond, 0.5, rule)


def _sde_step(v: Tensor, x: Tensor, noise: Tensor) -> Tensor:
    """At t = 0.4, with dt = 0.1 and σ = 1; the score is (t v − x) / (1 − t)."""
    return torch.mul(x, 1 - 0.05 / 0.6).add_(v, alpha=0.1 + 0.02 / 0.6).add_(noise, alpha=0.1**0.5)


OPS = {
    "interpolate": Op("xxt", lambda x1, x0, t: fm.interpolate(x0, x1, t), _interpolate),
    "interpolate-tokens": Op("xxT", lambda x1, x0, t: fm.interpolate(x0, x1, t), _interpolate),
    "interpolate-drawn": Op(
        "xt",
        lambda x1, t, seed: fm.interpolate(fm.noise_like(x1, seed=seed), x1, t),
        lambda x1, t, noise: _interpolate(x1, noise, t),
        draws=True,
    ),
    "with-target": Op(
        "xxt",
        lambda x1, x0, t: fm.interpolate_with_target(x0, x1, t),
        lambda x1, x0, t: (_interpolate(x1, x0, t), x1 - x0),
        writes=2,
    ),
    "cfm-loss": Op(
        "xxxt",
        lambda pred, x0, x1, t: fm.cfm_loss(pred, x0, x1, t),
        lambda pred, x0, x1, t: mse_loss(pred, x1 - x0),
        writes=0,
    ),
    "regression-loss": Op("xx", fm.regression_loss, mse_loss, writes=0),
    "huber-loss": Op(
        "xx",
        partial(fm.regression_loss, penalty=fm.PseudoHuber(0.5)),
        lambda pred, y: ((pred - y).square() + 0.25).sqrt().mean() - 0.5,
        writes=0,
    ),
    "masked-loss": Op(
        "xxm", lambda pred, y, mask: fm.regression_loss(pred, y, mask=mask), _masked_loss, writes=0
    ),
    "convert": Op(
        "xxt",
        lambda v, x_t, t: fm.convert(v, x_t, t, source="velocity", to="data"),
        lambda v, x_t, t: torch.addcmul(x_t, per_sample(1 - t, v), v),
    ),
    "euler": Op(
        "xx", lambda v, x: fm.euler_step(x, v, 0.1), lambda v, x: torch.add(x, v, alpha=0.1)
    ),
    "guided-euler": Op(
        "xxx", lambda v, u, x: fm.euler_step(x, v, 0.1, v_uncond=u, guidance=3.0), _guided_euler
    ),
    "cfg-rescale": Op("xx", _guided_by(fm.CFG(3.0, rescale=0.7)), _rescaled),
    "cfg-zero-star": Op("xx", _guided_by(fm.CFGZeroStar(3.0)), _zero_star),
    "apg": Op("xx", _guided_by(fm.APG(3.0, space=None)), _projected),
    "sde-step": Op(
        "xx",
        lambda v, x, seed: fm.sde_step(
            x, v, 0.4, 0.1, diffusion=1.0, noise=fm.noise_like(x, seed=seed)
        ),
        _sde_step,
        draws=True,
    ),
    "langevin-step": Op(
        "xx",
        lambda score, x, seed: fm.langevin_step(x, score, 0.02, noise=fm.noise_like(x, seed=seed)),
        lambda score, x, noise: torch.add(x, score, alpha=0.02).add_(noise, alpha=0.2),
        draws=True,
    ),
}


def op_workload(op: Op, backward: bool, case: Case) -> Workload:
    makers = {
        "x": case.tensor,
        "t": lambda: torch.rand(case.shape[:1], device=case.device),
        "T": lambda: torch.rand(case.shape[:2], device=case.device),
        "m": lambda: torch.rand(case.shape[:2], device=case.device) > 0.3,
    }
    inputs = [makers[letter]() for letter in op.inputs]
    first = inputs[0].requires_grad_(backward)
    seed = [None] if op.draws else []
    upstream = [torch.ones_like(result) for result in tree_leaves(op.ours(*inputs, *seed))]

    def finish(results: Any) -> Sequence[Tensor]:
        results = tree_leaves(results)
        grads = [grad.to(result.dtype) for grad, result in zip(upstream, results)]
        return [*results, *torch.autograd.grad(results, first, grads)]

    def runner(function: Callable[..., Any]) -> Run:
        return (lambda: finish(function(*inputs))) if backward else partial(function, *inputs)

    def verify() -> tuple[Any, Any]:
        noise = [fm.noise_like(first, seed=1).materialize(torch.float64)] if op.draws else []
        results = op.ours(*inputs, *[1] * op.draws), op.eager(*in_float64(inputs), *noise)
        return (finish(results[0]), finish(results[1])) if backward else results

    ours, eager = op.ours, op.eager
    if op.draws:
        ours = lambda *inputs: op.ours(*inputs, None)  # noqa: E731
        eager = lambda *inputs: op.eager(*inputs, torch.randn_like(inputs[0]))  # noqa: E731
    passes = op.inputs.count("x") + op.writes + backward * (op.writes + 1)
    return Workload(four_ways(case, ours, eager, runner), verify, passes * first.nbytes)


def changing_step(case: Case) -> Workload:
    """A guided Euler step with a `dt` that no earlier call had."""
    x, v, u = (case.tensor() for _ in range(3))
    sizes = itertools.count(0.1, 1e-12)

    def ours() -> Tensor:
        return fm.euler_step(x, v, next(sizes), v_uncond=u, guidance=3.0)

    def eager() -> Tensor:
        dt = next(sizes)
        return torch.add(x, v, alpha=3 * dt).add_(u, alpha=-2 * dt)

    def verify() -> tuple[Tensor, Tensor]:
        return ours(), _guided_euler(*in_float64([v, u, x]))

    return Workload({OURS: ours, "eager": eager}, verify, 4 * x.nbytes)


def interpolation_with_tangent(case: Case) -> Workload:
    """`torch.func.jvp` in t, with drawn noise."""
    x1, t = case.tensor(), torch.rand(case.shape[:1], device=case.device)
    ones = torch.ones_like(t)

    def ours(seed: int | None = None) -> Any:
        noise = fm.noise_like(x1, seed=seed)
        return torch.func.jvp(lambda t: fm.interpolate(noise, x1, t), (t,), (ones,))

    def eager() -> Any:
        return torch.func.jvp(partial(_interpolate, x1, torch.randn_like(x1)), (t,), (ones,))

    def verify() -> tuple[Any, Any]:
        x0 = fm.noise_like(x1, seed=1).materialize(torch.float64)
        return ours(1), (_interpolate(x1.double(), x0, t), x1 - x0)

    return Workload(
        {OURS: ours, "eager": eager, "compiled": compiled(eager, case)}, verify, 3 * x1.nbytes
    )


SWEPT: dict[str, Callable[[Case], Workload]] = {
    name + suffix: partial(op_workload, op, bool(suffix))
    for name, op in OPS.items()
    for suffix in ("", "+backward")
}
WORKLOADS = SWEPT | {
    "guided-euler-new-dt": changing_step,
    "interpolate-drawn+jvp": interpolation_with_tangent,
}
