"""Losses and draws on logits, and whole jobs with a small transformer. Shapes are [B, L, V]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fmkernels as fm
from fmkernels.bench.workload import OURS, Case, Run, Workload, compiled, installed, stepping

_WIDTH, _LAYERS, _SAMPLING_STEPS = 256, 4, 32


class _Batch:
    """Tokens under a masked source, whose mask token is the vocabulary's last."""

    def __init__(self, case: Case) -> None:
        *shape, self.size = case.shape
        self.source = fm.discrete.Masked(self.size - 1)
        self.x1 = torch.randint(max(self.size - 1, 1), shape, device=case.device)
        self.t = (torch.arange(shape[0], device=case.device) + 0.5) / shape[0]
        self.x_t = fm.discrete.sample_path(self.x1, self.source, t=self.t).x_t


def plain_kl(logits: Tensor, x1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    picked = logits.gather(-1, torch.stack([x1, x_t], -1)) - logits.logsumexp(-1, keepdim=True)
    each = torch.where(x1 == x_t, 1, -picked[..., 0]) - picked[..., 1].exp()
    return (each / (1 - t)[:, None]).mean()


def plain_cross_entropy(logits: Tensor, x1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), x1.flatten())


def plain_masked(logits: Tensor, x1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    each = functional.cross_entropy(logits.flatten(0, 1), x1.flatten(), reduction="none")
    return (each.view_as(x1) * (x1 != x_t) / (1 - t)[:, None]).mean()


_PLAIN = {"kl": plain_kl, "masked": plain_masked, "cross_entropy": plain_cross_entropy}


def meta_path() -> Any:
    from flow_matching.path import MixtureDiscreteProbPath
    from flow_matching.path.scheduler import PolynomialConvexScheduler

    return MixtureDiscreteProbPath(PolynomialConvexScheduler(1.0))


def meta_kl() -> Any:
    from flow_matching.loss import MixturePathGeneralizedKL

    return MixturePathGeneralizedKL(meta_path())


def meta_sampling(logits_of: Callable[..., Tensor], x0: Tensor, size: int, steps: int) -> Run:
    from flow_matching.solver import MixtureDiscreteEulerSolver

    solver = MixtureDiscreteEulerSolver(lambda x, t: logits_of(x, t).softmax(-1), meta_path(), size)
    return partial(solver.sample, x0, 1 / steps)


def loss_on_logits(objective: str, case: Case) -> Workload:
    batch, logits = _Batch(case), case.tensor().requires_grad_()

    def with_gradient(loss_of: Callable[..., Tensor], rows: Any = None, wide: bool = False) -> Any:
        inputs = [logits, batch.x1, batch.x_t, batch.t]
        inputs = inputs if rows is None else [x[rows] for x in inputs]
        loss = loss_of(inputs[0].double() if wide else inputs[0], *inputs[1:])
        return loss, torch.autograd.grad(loss, inputs[0])

    ours, plain = partial(fm.discrete.loss, objective=objective), _PLAIN[objective]
    losses: dict[str, Any] = {
        OURS: ours,
        "cross_entropy": plain_cross_entropy,
        "compiled": compiled(plain, case),
    }
    if objective == "kl" and installed("flow_matching"):
        losses["flow_matching"] = meta_kl()
    return Workload(
        {name: partial(with_gradient, loss_of) for name, loss_of in losses.items()},
        lambda: (with_gradient(ours, slice(1)), with_gradient(plain, slice(1), True)),
        2 * logits.nbytes,
    )


def draw(case: Case) -> Workload:
    logits = case.tensor()

    def eager() -> Tensor:
        return torch.multinomial(logits.flatten(0, 1).softmax(-1, dtype=torch.float32), 1)

    def by_running_sum(logits: Tensor) -> Tensor:
        running = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
        return torch.searchsorted(running, torch.rand_like(running[..., :1]) * running[..., -1:])

    def verify() -> tuple[Tensor, Tensor]:
        tokens = fm.discrete.categorical(logits[:1], top_k=1)
        return logits[:1].gather(-1, tokens[..., None])[..., 0], logits[:1].amax(-1).double()

    contestants: dict[str, Run] = {
        OURS: partial(fm.discrete.categorical, logits),
        "multinomial": eager,
        "searchsorted": partial(by_running_sum, logits),
    }
    return Workload(contestants, verify, logits.nbytes)


def noising(case: Case) -> Workload:
    """Of as many tokens as the case has elements."""
    x1 = torch.randint(1000, case.shape, device=case.device)
    t, source = torch.rand(len(x1), device=x1.device), fm.discrete.Masked(1000)

    def ours() -> Tensor:
        return fm.discrete.sample_path(x1, source, t=t).x_t

    def eager() -> Tensor:
        kept = torch.rand(x1.shape, device=x1.device) < t.view(-1, *[1] * (x1.ndim - 1))
        return x1.where(kept, 1000)

    return Workload(
        {OURS: ours, "eager": eager},
        lambda: ((ours() == x1).double().mean() + 1, t.double().mean() + 1),
        2 * x1.nbytes,
        tolerance=3 / x1.numel() ** 0.5,
    )


class Transformer(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        _, length, size = case.shape
        self.embedding, self.places = nn.Embedding(size, _WIDTH), nn.Embedding(length, _WIDTH)
        self.layers = nn.Sequential(
            *[
                nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0, batch_first=True)
                for _ in range(_LAYERS)
            ]
        )
        self.head = nn.Linear(_WIDTH, size, bias=False)
        self.to(case.device, getattr(torch, case.dtype))

    def hidden(self, x: Tensor) -> Tensor:
        return self.layers(self.embedding(x) + self.places.weight)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.head(self.hidden(x))

    def projection(self, x: Tensor, t: Tensor) -> fm.discrete.Projection:
        return fm.discrete.Projection(self.hidden(x), self.head.weight)


def training_step(objective: str, case: Case) -> Workload:
    """From the noising to the optimiser's step."""
    batch, model = _Batch(case), Transformer(case)
    x1, t, masks = batch.x1, batch.t, torch.full_like(batch.x1, batch.source.token)

    def ours() -> Tensor:
        own = fm.discrete.sample_path(x1, batch.source, t=t)
        return own.loss(model.projection(own.x_t, t), objective=objective)

    def noised() -> Tensor:
        return torch.where(torch.rand(x1.shape, device=x1.device) < t[:, None], x1, masks)

    def on_all_rows(loss_of: Callable[..., Tensor]) -> Tensor:
        x_t = noised()
        return loss_of(model(x_t, t), x1, x_t, t)

    def on_selected_rows(loss_of: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        x_t = noised()
        selected = x_t != x1
        each = loss_of(model.hidden(x_t)[selected], x1[selected])
        return (each / (1 - t)[:, None].expand_as(x1)[selected]).sum() / x1.numel()

    losses: dict[str, Any] = {OURS: ours, "eager": partial(on_all_rows, _PLAIN[objective])}
    if objective == "masked":
        losses["selected rows"] = partial(
            on_selected_rows,
            lambda h, y: functional.cross_entropy(model.head(h), y, reduction="none"),
        )
        if fused := getattr(functional, "linear_cross_entropy", None):
            # Its own choice of chunks is fifteen times as slow.
            chunks = vars(nn)["LinearCrossEntropyOptions"](batch_chunk_size=256)
            options = {"reduction": "none", "options": chunks}
            losses["linear_cross_entropy"] = partial(
                on_selected_rows, lambda h, y: fused(h, model.head.weight, y, **options)
            )
    elif installed("flow_matching"):
        losses["flow_matching"] = partial(on_all_rows, meta_kl())

    def verify() -> tuple[Tensor, Tensor]:
        inputs = x1[:1], batch.x_t[:1], t[:1]
        found = fm.discrete.loss(model.projection(*inputs[1:]), *inputs, objective=objective)
        return found, _PLAIN[objective](model(*inputs[1:]).double(), *inputs)

    return Workload(stepping(model, losses), verify)


def sampling(with_projection: bool, case: Case) -> Workload:
    batch, model = _Batch(case), Transformer(case).eval()
    x0 = torch.full_like(batch.x1, batch.source.token)
    ours = partial(
        fm.discrete.sample, model.projection if with_projection else model, x0, batch.source
    )
    contestants: dict[str, Run] = {OURS: partial(ours, steps=_SAMPLING_STEPS)}
    if installed("flow_matching"):
        contestants["flow_matching"] = meta_sampling(model, x0, batch.size, _SAMPLING_STEPS)

    @torch.no_grad()
    def verify() -> tuple[Tensor, Tensor]:
        tokens, logits = ours(steps=1, temperature=0), model(x0, batch.t)
        return logits.gather(-1, tokens[..., None])[..., 0], logits[..., :-1].amax(-1).double()

    return Workload(contestants, verify)


ON_LOGITS: dict[str, Callable[[Case], Workload]] = {
    "token-kl": partial(loss_on_logits, "kl"),
    "token-cross-entropy": partial(loss_on_logits, "cross_entropy"),
    "token-masked": partial(loss_on_logits, "masked"),
    "categorical": draw,
}
WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    **ON_LOGITS,
    "tokens-path": noising,
    "tokens-train-kl": partial(training_step, "kl"),
    "tokens-train-masked": partial(training_step, "masked"),
    "tokens-sample-logits": partial(sampling, False),
    "tokens-sample": partial(sampling, True),
}
