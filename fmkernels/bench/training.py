"""Training ops: interpolation, the loss and its backward pass, around a free model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import fmkernels as fm
from fmkernels.bench.recipes import RECIPES, Fused, Model, Recipe, plain_meta, uniform
from fmkernels.bench.workload import Case, Run, Workload, four_ways, installed, per_sample


class FreeModel:
    """Returns a fixed prediction. A compiler cannot see through it, as it could not a network."""

    def __init__(self, pred: Tensor) -> None:
        self.pred = pred.requires_grad_()

    def __call__(self, x_t: Tensor, t: Tensor) -> Tensor:
        return _opaque(self.pred, x_t, t) if torch.compiler.is_compiling() else self.pred

    def step(self, loss_of: Callable[..., Tensor], *inputs: Tensor) -> Run:
        def run() -> None:
            loss_of(self, *inputs).backward()
            self.pred.grad = None

        return run

    def with_gradients(self, *losses: Tensor) -> Any:
        return [(loss, *torch.autograd.grad(loss, self.pred)) for loss in losses]


@torch.compiler.disable
def _opaque(pred: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    return pred


def recipe_workload(recipe: Recipe, case: Case) -> Workload:
    x1 = case.tensor()
    model = FreeModel(recipe.output_like(case.tensor()))
    inputs = x1, *[make(x1) for make in recipe.extras]

    def ours(model: Model, *inputs: Tensor) -> Tensor:
        return recipe.fused(model, *inputs)[0]

    return Workload(
        four_ways(case, ours, recipe.drawn_plain, lambda loss_of: model.step(loss_of, *inputs)),
        lambda: model.with_gradients(*recipe.both_forms(model, *inputs)),
        # x1 and x_t, then x1, the prediction and its gradient.
        5 * x1.nbytes,
    )


def drawn_noise(case: Case) -> Workload:
    workload = recipe_workload(RECIPES["meta"], case)
    model, x1 = FreeModel(case.tensor()), case.tensor()
    for name, loss_of in _peers().items():
        workload.contestants[name] = model.step(
            lambda model, x1, loss_of=loss_of: loss_of(model, x1, torch.randn_like(x1)), x1
        )
    return workload


def given_noise(case: Case) -> Workload:
    model, x1, x0 = FreeModel(case.tensor()), case.tensor(), case.tensor()

    def ours(model: Model, x1: Tensor, x0: Tensor) -> Tensor:
        batch = fm.sample_path(x1, x0=x0)
        return batch.loss(model(batch.x_t, batch.t))

    def eager(model: Model, x1: Tensor, x0: Tensor) -> Tensor:
        return plain_meta(model, x1, x0, uniform(x1))

    def verify() -> Any:
        exact = eager(lambda x, t: model(x, t).double(), x1.double(), x0.double())
        return model.with_gradients(ours(model, x1, x0), exact)

    contestants = four_ways(case, ours, eager, lambda loss_of: model.step(loss_of, x1, x0))
    contestants |= {name: model.step(loss_of, x1, x0) for name, loss_of in _peers().items()}
    return Workload(contestants, verify, 7 * x1.nbytes)


def _logit_normal(x1: Tensor) -> Tensor:
    return torch.randn(len(x1), device=x1.device).sigmoid_()


def _plain_cosine(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    angle = t * (math.pi / 2)
    sin, cos = per_sample(angle.sin(), x1), per_sample(angle.cos(), x1)
    pred = model(torch.addcmul(sin * x1, cos, x0), t)
    velocity = (cos * x1).addcmul_(sin, x0, value=-1).mul_(math.pi / 2)
    errors = mse_loss(pred, velocity, reduction="none").mean(list(range(1, x1.ndim)))
    return (errors / torch.addcmul(0.5 - t, t, t)).mean() / math.pi


_COSINE, _LOGIT_NORMAL, _COS_MAP = fm.Cosine(), fm.LogitNormal(), fm.CosMapWeighting()


def _fused_cosine(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, path=_COSINE, t=_LOGIT_NORMAL)
    return batch.loss(model(batch.x_t, batch.t), weight=_COS_MAP), batch


def matcher_loss(matcher: Any, model: Model, x1: Tensor, x0: Tensor) -> Tensor:
    t, x_t, target = matcher.sample_location_and_conditional_flow(x0, x1)
    return mse_loss(model(x_t, t), target)


def prob_path_loss(path: Any, model: Model, x1: Tensor, x0: Tensor) -> Tensor:
    sample = path.sample(x_0=x0, x_1=x1, t=uniform(x1).to(x1.dtype))
    return mse_loss(model(sample.x_t, sample.t), sample.dx_t)


def _peers() -> dict[str, Callable[[Model, Tensor, Tensor], Tensor]]:
    peers: dict[str, Callable[[Model, Tensor, Tensor], Tensor]] = {}
    if installed("torchcfm"):
        from torchcfm import ConditionalFlowMatcher

        peers["torchcfm"] = partial(matcher_loss, ConditionalFlowMatcher())
    if installed("flow_matching"):
        from flow_matching.path import CondOTProbPath

        peers["flow_matching"] = partial(prob_path_loss, CondOTProbPath())
    return peers


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "train": drawn_noise,
    "train-given": given_noise,
    "train-cosine": partial(
        recipe_workload, Recipe(_logit_normal, _plain_cosine, _fused_cosine, ())
    ),
    **{f"recipe-{name}": partial(recipe_workload, recipe) for name, recipe in RECIPES.items()},
}
